# What tests the tests: fuzzing, ThreadSanitizer, coverage and mutants. Each has a build of its own.

FUZZ_SECONDS ?= 300
FUZZ_TARGETS = $(patsubst X(%),%,$(filter X(%),$(file <tools/fuzz/fuzz.h))) order $(if $(filter tools/gpusim/%,$(call sources_in,tools)),ptx)
MIN_COVERAGE := 85

.PHONY: fuzz fuzzer test-threads coverage mutants

fuzz:
	+@$(SUBMAKE) -k $(addprefix fuzz-,$(FUZZ_TARGETS))

fuzz-%: fuzzer
	@tools/fuzz/run.sh $(BUILD) $(FUZZ_SECONDS) $*

fuzzer:
	@tools/packages.sh install build clang sanitizers
	+@$(SUBMAKE) all
	+@$(SUBMAKE) $(BUILD)/fuzz/run-fuzzer BUILD=$(BUILD)/fuzz CC=clang NVCC= SANITIZE=fuzzer-no-link,address,undefined

# Coverage of the kernels would guide nothing, and makes them ten times as slow.
$(BUILD)/obj/kernels/cpu/%.o: private SANITIZERS += $(if $(findstring fuzzer,$(SANITIZE)),-fno-sanitize=fuzzer-no-link)

$(BUILD)/run-fuzzer: $(call objects_of,$(filter-out %/order.c,$(call sources_in,tools/fuzz))) $(OBJECTS)
	@echo "  LINK  $@"
	@$(LINK) -fsanitize=fuzzer -Wl,--wrap=mmap,--wrap=munmap -o $@ $^ $(LIBS)

# The probe and the simulator are no part of detcheck, so each of their targets is a program.
fuzz-order fuzz-ptx: fuzz-%: $(BUILD)/fuzz/run-%
	@tools/fuzz/run.sh $(BUILD) $(FUZZ_SECONDS) $*

$(BUILD)/fuzz/run-order: tools/fuzz/order.c $(filter-out %/hooks.c,$(LLAMA_PROBE_SOURCES))
$(BUILD)/fuzz/run-ptx: tools/gpusim/fuzz_ptx.c $(addsuffix .c,$(SIM_BASE_NAMES) $(SIM_DRIVER_NAMES))
$(BUILD)/fuzz/run-order $(BUILD)/fuzz/run-ptx:
	@tools/packages.sh install build clang sanitizers
	@mkdir -p $(@D)
	@clang $(LANGUAGE) -O1 -g -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all -o $@ $^ $(LIBS)

test-threads:
	@tools/packages.sh install build test clang sanitizers
	+@$(SUBMAKE) all $(BUILD)/threads/run-tests BUILD=$(BUILD)/threads CC=clang NVCC= SANITIZE=thread
	CK_RUN_SUITE=threads $(BUILD)/threads/run-tests

coverage:
	@tools/packages.sh install build test mpi python
	@tools/venv.sh $(VENV) tools/coverage-requirements.txt
	@! test -d $(BUILD)/coverage || find $(BUILD)/coverage -name '*.gcda' -delete
	+@$(SUBMAKE) test BUILD=$(BUILD)/coverage CC=gcc CFLAGS='-O1 --coverage' LDFLAGS=--coverage
	$(VENV)/bin/gcovr $(BUILD)/coverage $(addprefix --filter ,base/ kernels/ graph/ audit/ engine/ harness/) \
		--merge-mode-functions merge-use-line-min --gcov-ignore-parse-errors all \
		--fail-under-line $(MIN_COVERAGE) --print-summary --txt $(BUILD)/coverage/lines.txt

mutants:
	@tools/packages.sh install build test mpi
	python3 tools/mutants/run.py $(BUILD)/mutants $(MUTANTS)
