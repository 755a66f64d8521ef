# The CUDA back end and its simulator. Without nvcc (or with NVCC=) the build is for the CPU only.

NVCC ?= $(shell command -v nvcc || command -v $(or $(CUDA_HOME),/usr/local/cuda)/bin/nvcc)
CUDA_RELEASE := $(if $(NVCC),$(shell $(NVCC) --version | sed -n 's/.*release \([0-9]*\).*/\1/p'))
CUDA_SOURCES := $(addprefix kernels/cuda/,driver.c graphs.c ops.c queue.c cublas.c nccl.c probe.c)

.PHONY: gpusim check-kernels bench-counts
ifeq ($(filter-out 9 10 11,$(CUDA_RELEASE)),)

WITHOUT := $(CUDA_SOURCES) $(wildcard tools/gpusim/*.c)
BUILD_NOTE := Built for the CPU only: there is no nvcc of CUDA 12 or later.
check-kernels:
gpusim bench-counts:
	@echo "The simulator needs nvcc, of CUDA 12 or later." >&2; exit 1

else

CUDA_ROOT := $(realpath $(dir $(realpath $(NVCC)))..)
CUDA_INCLUDE := $(patsubst %/cuda.h,%,$(firstword $(wildcard $(CUDA_ROOT)/include/cuda.h $(CUDA_ROOT)/targets/*/include/cuda.h)))
header = $(firstword $(wildcard $(CUDA_INCLUDE)/$(1) /usr/include/$(1)))
CUBLAS_H := $(call header,cublasLt.h)
NCCL_H := $(call header,nccl.h)
WITHOUT := $(if $(CUBLAS_H),,kernels/cuda/cublas.c tools/gpusim/cublaslt.c) \
	$(if $(NCCL_H),,kernels/cuda/nccl.c tools/gpusim/nccl.c)
BUILD_NOTE := $(if $(CUBLAS_H),,Built without cuBLAS: there is no cublasLt.h.) \
	$(if $(NCCL_H),,Built without NCCL: there is no nccl.h.)

# Device code does not depend on the host's compiler or flags, so all builds share it.
IMAGES ?= build/cuda
CUDA_FLAGS := -DDC_HAVE_CUDA $(if $(CUBLAS_H),-DDC_HAVE_CUBLAS) $(if $(NCCL_H),-DDC_HAVE_NCCL) \
	-DDC_IMAGES=\"$(IMAGES)\" -I$(IMAGES) $(addprefix -isystem ,$(filter-out /usr/include,$(CUDA_INCLUDE)))

# All SASS is compiled from one PTX, the very one that the simulator runs.
ARCHS := $(filter sm_80 sm_89 sm_90 sm_100,$(shell $(NVCC) --list-gpu-code))
NVCC_FLAGS := -std=c++17 -I. -O3 -arch=compute_80 $(if $(WERROR),-Werror all-warnings)
KERNELS := $(notdir $(basename $(wildcard kernels/cuda/device/*.cu)))
DEVICE_HEADERS := $(wildcard kernels/cuda/device/*.cuh) kernels/cuda/launch.h kernels/ops.h \
	kernels/arith.h kernels/codes.h kernels/dtype.h kernels/packed.h kernels/quantize.h kernels/routing.h kernels/tensor_cores.h \
	kernels/latent_elements.h kernels/scan.h kernels/scan_chunk.h

$(IMAGES)/%.ptx: kernels/cuda/device/%.cu $(DEVICE_HEADERS) $(NVCC)
	@echo "  NVCC  $<"
	@mkdir -p $(@D)
	@$(NVCC) $(NVCC_FLAGS) -fmad=false -ptx -o $@ $<

$(IMAGES)/%.fatbin: $(IMAGES)/%.ptx
	@echo "  PTXAS $< ($(ARCHS))"
	@$(NVCC) -arch=compute_80 $(addprefix -code=,$(ARCHS) compute_80) -fmad=false -no-compress \
		-Xptxas -v -fatbin -o $@ $< 2>$(@:.fatbin=.log) || { cat $(@:.fatbin=.log) >&2; exit 1; }

# Only sm_90a has wgmma, and the simulator does not run it.
$(IMAGES)/%-sm_90a.cubin: kernels/cuda/device/%.cu $(DEVICE_HEADERS) $(NVCC)
	@echo "  NVCC  $< (sm_90a)"
	@mkdir -p $(@D)
	@$(NVCC) $(subst compute_80,sm_90a,$(NVCC_FLAGS)) -cubin -o $@ $<
$(IMAGES)/probe.ptx $(IMAGES)/probe-sm_90a.cubin: kernels/mma_tile.h
$(BUILD)/obj/kernels/cuda/probe.o: $(IMAGES)/probe.fatbin $(IMAGES)/probe-sm_90a.cubin

$(IMAGES)/cublas_tiles.inc: $(CUBLAS_H)
	@mkdir -p $(@D)
	@sed -n 's/^ *CUBLASLT_MATMUL_TILE_\([0-9]*\)x\([0-9]*\) *=.*/TILE(\1, \2)/p' $< >$@

# These are wrong on purpose, and are compiled with nvcc's default contraction.
$(IMAGES)/planted.ptx: tests/planted.cu $(DEVICE_HEADERS) $(NVCC)
	@echo "  NVCC  $<"
	@mkdir -p $(@D)
	@$(NVCC) $(NVCC_FLAGS) -ptx -o $@ $<

$(BUILD)/obj/kernels/cuda/driver.o: $(KERNELS:%=$(IMAGES)/%.fatbin)
$(BUILD)/obj/kernels/cuda/cublas.o tidy/kernels/cuda/cublas.c: $(IMAGES)/cublas_tiles.inc
$(BUILD)/obj/tests/test_simulator.o: $(IMAGES)/planted.ptx

# The simulator is for tests on this machine, and is never installed.
SIM := $(BUILD)/gpusim
sim_objects = $(patsubst %,$(BUILD)/obj/%.sim.o,$(1))
SIM_BASE_NAMES := base/mem base/status base/text
SIM_DRIVER_NAMES := $(addprefix tools/gpusim/,access driver graph memory mma opcodes parse warp)
SIM_BASE := $(call sim_objects,$(SIM_BASE_NAMES))
SIM_LINK = $(LINK) -shared -Wl,-soname,$(@F),-rpath,'$$ORIGIN' -o $@ $^ $(call flags_of,--libs libutf8proc) -lm

$(BUILD)/obj/%.sim.o: %.c $(BUILD)/flags
	@echo "  CC    $< (simulator)"
	@mkdir -p $(@D)
	@$(COMPILE) -O3 -march=native -fPIC -fvisibility=hidden $(SIM_FLAGS) -c -o $@ $<

# Under a sanitizer, the interpreter's inner loops would make the suite ten times slower.
$(call sim_objects,$(addprefix tools/gpusim/,access mma opcodes warp)): SIM_FLAGS := -fno-sanitize=all

$(SIM)/libcuda.so.1: $(SIM_BASE) $(call sim_objects,$(SIM_DRIVER_NAMES))
	@mkdir -p $(@D)
	@$(SIM_LINK)
$(SIM)/libcublasLt.so.$(CUDA_RELEASE): $(call sim_objects,tools/gpusim/cublaslt kernels/tensor_cores) $(SIM_BASE) $(SIM)/libcuda.so.1
	@$(SIM_LINK)
$(SIM)/libnccl.so.2: $(call sim_objects,tools/gpusim/nccl tools/gpusim/fabric) $(SIM_BASE) $(SIM)/libcuda.so.1
	@$(SIM_LINK)
$(SIM)/check-ptx: $(call sim_objects,tools/gpusim/check_ptx base/file) $(SIM_BASE) $(SIM)/libcuda.so.1
	@$(LINK) -Wl,--disable-new-dtags,-rpath,'$$ORIGIN' -o $@ $^ $(call flags_of,--libs libutf8proc)

gpusim: $(SIM)/libcuda.so.1 $(if $(CUBLAS_H),$(SIM)/libcublasLt.so.$(CUDA_RELEASE)) $(if $(NCCL_H),$(SIM)/libnccl.so.2)

HAS_SASS_TOOLS := $(and $(shell command -v cuobjdump),$(shell command -v nvdisasm))
$(IMAGES)/sass.checked: $(IMAGES)/gemv.fatbin $(IMAGES)/matmul.fatbin $(IMAGES)/mma.fatbin tools/check-sass.sh
	@tools/check-sass.sh $(filter %.fatbin,$^) && touch $@

# Every opcode must be in the simulator's table, and no kernel may spill on any architecture.
PTXAS_LOGS := $(patsubst %,$(IMAGES)/%.log,$(KERNELS))
check-kernels: gpusim $(SIM)/check-ptx $(KERNELS:%=$(IMAGES)/%.fatbin) $(if $(HAS_SASS_TOOLS),$(IMAGES)/sass.checked)
	@$(if $(HAS_SASS_TOOLS),,echo "Skipping the check of the SASS: it needs cuobjdump and nvdisasm.")
	@$(SIM)/check-ptx $(KERNELS:%=$(IMAGES)/%.ptx)
	@for log in $(PTXAS_LOGS); do grep -q ' 0 bytes spill' $$log || exit 1; done
	@! grep -B1 -E '[1-9][0-9]* bytes (spill|stack)' $(PTXAS_LOGS)

bench-counts: check-kernels $(BUILD)/bench-counts
	@LD_LIBRARY_PATH=$(SIM) GPUSIM_CAPABILITY=80 $(BUILD)/bench-counts

# clang 14 needs a little help to read the headers of a newer toolkit.
tidy: $(patsubst %,tidy-cuda/%,$(wildcard kernels/cuda/device/*.cu tests/*.cu))
tidy-cuda/%:
	@mkdir -p $(BUILD)/tidy && touch $(BUILD)/tidy/texture_fetch_functions.h
	@$(TIDY) $* -- -x cuda -std=c++17 -I. -I$(BUILD)/tidy --cuda-path=$(CUDA_ROOT) --cuda-gpu-arch=sm_80 \
		-nocudalib -Wno-unknown-cuda-version -Wno-unknown-attributes -D__CLANG_CUDA_TEXTURE_INTRINSICS_H__ \
		-D__ldcg=__ldg '-D__stwb(at, x)=(*(at) = (x))' -fno-caret-diagnostics

endif
