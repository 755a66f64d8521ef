# Run in vLLM's source, with TORCH naming a conda prefix that has torch and g++. It builds the CPU
# kernels that a dense model needs. The full build needs oneDNN from the network and takes an hour.
# Without oneDNN, vLLM's matmul is torch's F.linear.

# With only AVX2, vLLM has no all-reduce of its own, and uses torch's.
HAS_AVX512 := $(shell grep -m 1 -o avx512f /proc/cpuinfo)
KERNELS := activation block_table cpu_attn cpu_isa input_batch layernorm pos_encoding \
	sampling_kernels topk_topp_sampler torch_bindings utils $(if $(HAS_AVX512),shm)
OBJECTS := $(KERNELS:%=objects/%.o)
INCLUDES := csrc csrc/cpu $(addprefix $(TORCH)/include/,. torch/csrc/api/include python3.13)
DEFINES := VLLM_CPU_EXTENSION VLLM_NUMA_DISABLED VLLM_STANDALONE_CPU_MRV2 TORCH_EXTENSION_NAME=_C Py_LIMITED_API=3
COMPILE := $(TORCH)/bin/g++ -std=gnu++20 -O2 -w -fPIC -fopenmp $(INCLUDES:%=-I%) $(DEFINES:%=-D%) \
	$(addprefix -m,f16c fma avx2 $(if $(HAS_AVX512),avx512f avx512vl avx512bw avx512dq))
LINK = $(TORCH)/bin/g++ -shared -fopenmp -o $@ $^ -L$(TORCH)/lib -Wl,-rpath,$(TORCH)/lib -ltorch_cpu -lc10 -lsleef

.DELETE_ON_ERROR:

# vLLM imports it by this name on a CPU without bf16 instructions.
vllm/_C_$(if $(HAS_AVX512),AVX512,AVX2).abi3.so: vllm/_C.abi3.so
	ln -sf $(<F) $@

vllm/_C.abi3.so: $(OBJECTS) objects/absent.c
	$(subst objects/absent.c,-x c objects/absent.c -x none,$(LINK))

# The bindings also name the kernels that are left out. Each of those becomes a call of abort.
objects/absent.c: objects/partial.so
	ldd -r $< 2>&1 | awk '$$1 == "undefined" && $$3 ~ /^_Z/ { print "void " $$3 "(void) { __builtin_abort(); }" }' >$@

objects/partial.so: $(OBJECTS)
	$(LINK)

objects/%.o: objects/torch.h.gch
	$(COMPILE) -include objects/torch.h -c -o $@ csrc/cpu/$*.cpp

objects/torch.h.gch: objects/patched
	echo '#include <torch/all.h>' >objects/torch.h
	$(COMPILE) -x c++-header -o $@ objects/torch.h

# In turn: no bindings for oneDNN; the sampler in C++, as on Arm; attention for heads of 64 and 128
# only; and the model runner that needs no Triton, also as on Arm.
objects/patched:
	mkdir -p objects
	sed -i '\|^  // Quantization$$|,+1 s/defined(__AVX512F__) || defined(__AVX2__)/0/' csrc/cpu/torch_bindings.cpp
	sed -i '/^#if !defined(__x86_64__) && !defined(_M_X64)$$/c #if 1' csrc/cpu/torch_bindings.cpp
	sed -i -E 's/^(HEAD_DIMS_16|ISA_FOR_FP8) = .*/\1 = []/; s/^(HEAD_DIMS_32) = .*/\1 = [64, 128]/' \
		csrc/cpu/generate_cpu_attn_dispatch.py
	cd csrc/cpu && $(TORCH)/bin/python generate_cpu_attn_dispatch.py
	sed -i '/HAS_TRITON/ s/cls.get_cpu_architecture() \([!=]=\) CpuArchEnum.X86/CpuArchEnum.ARM \1 CpuArchEnum.X86/' \
		vllm/platforms/cpu.py
	touch $@

.SECONDARY:
