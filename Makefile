# make            build build/detcheck; installs nothing
# make demo       install what is missing, build, and find a divergence
# make test       install what is missing, build, and run the tests that need no download.
#                 THOROUGH=1 adds the long cases
# make test-full  compare with transformers on real models; installs Python packages.
#                 QUICK=1 leaves out the slow ones
# make test-engines  install real servers, and check them in a network namespace
# make test-aarch64  cross-build, and hold the NEON kernels to the goldens under qemu-user
# make test-slurm  as root: run the manual's job scripts on Slurm, in network namespaces
# make nightly    run every shipped scenario against its golden, into reports/nightly
# make install    under PREFIX (/usr/local) and DESTDIR; also uninstall, dist, deb and wheel
# make bench      measure speed beside transformers; bench-probes does inside real servers
# make fuzz       fuzz every parser for FUZZ_SECONDS (300); make fuzz-golden takes one
# make test-threads  run the threaded kernels and the engine under ThreadSanitizer
# make coverage   run the tests, and report the lines of C that they reach
# make mutants    plant one-line bugs, and see that the tests find each
# make lint       run the linters
# make bench-counts  count the kernels, waits and reads of an 8B model on the GPU simulator
# make gpusim     build the GPU simulator; LD_LIBRARY_PATH=build/gpusim selects it
# make bundle     pack all that a GPU machine without network or compiler needs
# make test-bundle  run the bundle's GPU suite on the simulator
#
# BUILD=dir keeps builds apart, WERROR=1 makes warnings errors, SANITIZE=address,undefined.

BUILD ?= build
CFLAGS ?= -O2 -g
JOBS := -j$(shell nproc)
SUBMAKE = $(MAKE) --no-print-directory $(if $(findstring -j,$(MAKEFLAGS)),,$(JOBS))
VENV ?= build/venv

.PHONY: all demo test test-full engines test-engines test-slurm test-aarch64 nightly bench bench-probes bundle test-bundle lint format clean check-packages
.DELETE_ON_ERROR:
all: $(BUILD)/detcheck

include tools/make/cuda.mk
include tools/make/mpi.mk
include tools/make/host.mk
include tools/make/probes.mk
include tools/make/install.mk
include tools/make/assurance.mk

demo:
	@tools/packages.sh install build
	+@$(SUBMAKE) all
	@tools/demo.sh $(BUILD)/detcheck

test:
	@tools/packages.sh install build test mpi
	+@$(SUBMAKE) all check-kernels $(BUILD)/run-tests
	$(BUILD)/run-tests

test-full:
	@tools/packages.sh install build python extensions clang browser
	@tools/venv.sh $(VENV) tests/full/requirements.txt
	+@$(SUBMAKE) all $(BUILD)/bench-sensitivity
	+@$(SUBMAKE) all BUILD=$(BUILD)/clang CC=clang NVCC=
	DETCHECK_BUILD=$(BUILD) $(VENV)/bin/pytest -q -n 2 --dist loadfile --no-loadscope-reorder tests/full $(if $(QUICK),-m 'not slow')

ENGINES ?= $(BUILD)/engines
ONLY_LOOPBACK = unshare --net --map-root-user sh -c 'ip link set lo up && exec "$$@"' sh
engines:
	@tools/packages.sh install build python namespaces
	@tools/venv.sh $(VENV) tests/full/requirements.txt
	tests/engines/install.sh $(ENGINES) vllm sglang llama.cpp ollama triton lmdeploy
	$(VENV)/bin/python tests/engines/models.py $(ENGINES)/models
	+@$(SUBMAKE) all

# Each server has one thread, so the files run side by side, each in a namespace of its own.
test-engines: engines
	+@$(SUBMAKE) -k $(patsubst tests/engines/test_%.py,test-engines-%,$(wildcard tests/engines/test_*.py))

test-engines-%:
	DETCHECK_BUILD=$(BUILD) DETCHECK_ENGINES=$(ENGINES) $(ONLY_LOOPBACK) \
		$(VENV)/bin/pytest -q -rP tests/engines/test_$*.py

bench-probes: engines
	$(ONLY_LOOPBACK) $(VENV)/bin/python tools/bench/probes.py $(BUILD)/detcheck $(ENGINES)

test-slurm:
	@tools/packages.sh install build mpi slurm
	+@$(SUBMAKE) all
	DETCHECK_BUILD=$(BUILD) tests/slurm/cluster.sh /usr/bin/python3 -B -m pytest -q -p no:cacheprovider tests/slurm

nightly:
	@tools/packages.sh install build test
	+@$(SUBMAKE) all
	$(BUILD)/detcheck run scenarios/*.yaml --out reports/nightly

AARCH64 = $(abspath $(BUILD))/aarch64
test-aarch64:
	@tools/packages.sh install aarch64
	@tools/packages.sh unpack arm64 $(AARCH64)/root
	@PKG_CONFIG_SYSROOT_DIR=$(AARCH64)/root PKG_CONFIG_LIBDIR=$(AARCH64)/root/usr/lib/aarch64-linux-gnu/pkgconfig \
		$(SUBMAKE) $(AARCH64)/detcheck-under-qemu BUILD=$(AARCH64) CC=aarch64-linux-gnu-gcc NVCC= CFLAGS=-O2 \
		CPPFLAGS="-idirafter $(AARCH64)/root/usr/include" LDFLAGS=-Wl,--allow-shlib-undefined
	tools/aarch64/check.sh $(AARCH64)

bench:
	@tools/packages.sh install build python
	@tools/venv.sh $(VENV) tests/full/requirements.txt tools/bench/peers.txt
	+@$(SUBMAKE) all $(BUILD)/bench-engine $(BUILD)/bench-limits
	$(VENV)/bin/python tools/bench/compare.py $(BUILD)
	$(VENV)/bin/python tools/bench/families.py $(BUILD)
	$(VENV)/bin/python tools/bench/costs.py $(BUILD)
	$(VENV)/bin/python tools/bench/quantised.py $(BUILD)
	$(VENV)/bin/python tools/bench/diagnosis.py $(BUILD)/detcheck
	$(VENV)/bin/python tools/bench/pytorch.py $(BUILD)/detcheck
	$(VENV)/bin/python tools/bench/mismatch.py $(BUILD)/detcheck

bundle:
	@tools/packages.sh install build test
	+@$(SUBMAKE) $(addprefix $(BUILD)/,detcheck run-tests bench-engine bench-kernels bench-checkpoint)
	@tools/bundle/pack.sh $(BUILD)

test-bundle: bundle
	+@$(SUBMAKE) gpusim
	tests/rehearse-bundle.sh $(BUILD)

lint:
	@tools/packages.sh install build test mpi python lint
	@tools/venv.sh $(VENV) tests/full/requirements.txt tools/lint-requirements.txt
	@tools/lint.sh $(VENV)
	+@$(SUBMAKE) -k tidy

format:
	git ls-files -co --exclude-standard '*.c' '*.h' '*.cpp' '*.cu' '*.cuh' | xargs clang-format -i

clean:
	rm -rf $(BUILD)
