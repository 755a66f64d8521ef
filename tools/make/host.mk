# How the C code is compiled, linked and put through clang-tidy.

LIBRARIES := yaml-0.1 jansson libcrypto libpcre2-8 libutf8proc libcurl zlib
flags_of = $(shell pkg-config $(1) 2>/dev/null)

# Bits must not depend on the compiler, so these follow the user's CFLAGS and override them. The
# last two change no value: they only let branch-free loops be vectorised.
EXACT := -fno-fast-math -ffp-contract=off -fno-math-errno -fno-trapping-math
WARNINGS := -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla -Wundef \
	-Wno-unused-parameter -Wno-missing-field-initializers $(if $(WERROR),-Werror)
SANITIZERS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all -DDC_SANITIZED)
LANGUAGE := -std=c11 -D_GNU_SOURCE -I. $(CUDA_FLAGS) $(WARNINGS) $(call flags_of,--cflags $(LIBRARIES))
COMPILE = $(CC) $(LANGUAGE) $(OWN_FLAGS) $(CPPFLAGS) $(CFLAGS) $(EXACT) $(SANITIZERS) -pthread -MMD -MP
LINK = $(CC) $(SANITIZERS) $(LDFLAGS) -pthread
LIBS := $(call flags_of,--libs $(LIBRARIES)) -lcsv -lm -ldl

# kernels/cpu/simd is compiled once for each instruction set, and chosen at run time.
MACHINE := $(shell $(CC) -dumpmachine 2>/dev/null)
ISAS := $(if $(findstring x86_64,$(MACHINE)),avx2 avx512 avx512bf16)$(if $(findstring aarch64,$(MACHINE)),neon)
FLAGS_avx2 := -mavx2 -mfma -mf16c
FLAGS_avx512 := $(FLAGS_avx2) -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512
FLAGS_avx512bf16 := $(FLAGS_avx512) -mavx512bf16

sources_in = $(filter-out $(WITHOUT),$(sort $(shell find $(1) -name '*.c')))
objects_of = $(1:%.c=$(BUILD)/obj/%.o)
SIMD_SOURCES := $(call sources_in,kernels/cpu/simd)
SOURCES := $(filter-out $(SIMD_SOURCES) harness/cli/main.c,$(call sources_in,base kernels graph audit engine harness))
TEST_SOURCES := $(call sources_in,tests)
OBJECTS := $(call objects_of,$(SOURCES)) \
	$(foreach isa,$(ISAS),$(SIMD_SOURCES:%.c=$(BUILD)/obj/%.$(isa).o))

check-packages:
	@tools/packages.sh check build

$(BUILD)/detcheck: $(call objects_of,harness/cli/main.c) $(OBJECTS)
	@echo "  LINK  $@"
	@$(LINK) -o $@ $^ $(LIBS)
	@$(if $(strip $(BUILD_NOTE)),echo "$(strip $(BUILD_NOTE))")

$(BUILD)/detcheck-under-qemu: $(call objects_of,harness/cli/main.c tools/aarch64/exec.c) $(OBJECTS)
	@echo "  LINK  $@"
	@$(LINK) -Wl,--wrap=execvp -o $@ $^ $(LIBS)

$(BUILD)/run-tests: $(call objects_of,$(TEST_SOURCES)) $(OBJECTS)
	@echo "  LINK  $@"
	@$(LINK) -o $@ $^ $(call flags_of,--libs check) $(LIBS)

$(BUILD)/bench-%: $(BUILD)/obj/tools/bench/%.o $(OBJECTS)
	@echo "  LINK  $@"
	@$(LINK) -o $@ $^ $(LIBS)

$(BUILD)/bench-engine $(BUILD)/bench-checkpoint: $(BUILD)/obj/tools/bench/random_llama.o
$(BUILD)/obj/tools/bench/limits.o: private EXACT += -O3 -march=native -ffp-contract=fast

# Holds the compiler's command line, so that another compiler or flag rebuilds everything.
$(BUILD)/flags: check-packages
	@mkdir -p $(@D)
	@echo '$(COMPILE)' | cmp -s - $@ || echo '$(COMPILE)' >$@

$(BUILD)/obj/%.o: %.c $(BUILD)/flags
	@echo "  CC    $<"
	@mkdir -p $(@D)
	@$(COMPILE) -c -o $@ $<

define isa_rule
$(BUILD)/obj/%.$(1).o: %.c $(BUILD)/flags
	@echo "  CC    $$< ($(1))"
	@mkdir -p $$(@D)
	@$$(COMPILE) $(if $(SANITIZE),-O1,-O3) $(FLAGS_$(1)) -DDC_ISA=$(1) -c -o $$@ $$<
endef
$(foreach isa,$(ISAS),$(eval $(call isa_rule,$(isa))))

# The assembler embeds these, which the compiler's own dependency lists do not show.
$(BUILD)/obj/harness/report/assets.o: $(wildcard harness/report/assets/*)
$(BUILD)/obj/harness/target/api.o: harness/target/apis.yaml
$(BUILD)/obj/harness/mismatch/dump.o: harness/mismatch/dump.py
$(BUILD)/obj/harness/target/script.o: probes/server_repro.py
$(BUILD)/obj/harness/cli/starter.o: harness/cli/starters/server.yaml
$(BUILD)/obj/harness/cli/init.o: harness/cli/starters/engine.yaml packaging/scenario.schema.json
$(BUILD)/obj/harness/cli/selftest.o: harness/cli/selftest.yaml
$(BUILD)/obj/engine/load/tokenizer/chat.o: engine/load/tokenizer/chat.py

# The Python package, which the program unpacks and runs. It imports only the modules that it needs.
PROBE_SOURCES := $(filter-out __init__.py,$(patsubst probes/python/detcheck/%,%,$(wildcard probes/python/detcheck/*.py probes/python/detcheck/*/*.py)))
$(BUILD)/probe-sources.txt: $(addprefix probes/python/detcheck/,$(PROBE_SOURCES))
	@mkdir -p $(@D)
	@cd probes/python/detcheck && tail -n +1 $(PROBE_SOURCES) >$(abspath $@)
$(BUILD)/obj/harness/target/python.o: $(BUILD)/probe-sources.txt
$(BUILD)/obj/harness/target/python.o tidy/harness/target/python.c: private OWN_FLAGS = -DDC_PROBE_SOURCES='"$(BUILD)/probe-sources.txt"'
$(BUILD)/obj/harness/target/probe.o: $(BUILD)/llama-server-probe.so
$(BUILD)/obj/harness/target/probe.o tidy/harness/target/probe.c: private OWN_FLAGS = -DDC_LLAMA_PROBE='"$(BUILD)/llama-server-probe.so"'

.SECONDARY:
-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)

# The analyser's own limit of 225,000 states for a function takes too long for CI.
TIDY_STATES ?= 50000
TIDY := clang-tidy --quiet $(addprefix --extra-arg=,-Xclang -analyzer-config -Xclang max-nodes=$(TIDY_STATES))
.PHONY: tidy
tidy: $(addprefix tidy/,$(filter-out $(SIMD_SOURCES),$(call sources_in,base kernels graph audit engine harness tests tools))) \
	$(addprefix tidy-simd/,$(SIMD_SOURCES))
tidy/%:
	@$(TIDY) $* -- $(LANGUAGE) $(OWN_FLAGS) -fno-caret-diagnostics
tidy-simd/%:
	@$(foreach isa,$(filter-out avx512,$(ISAS)),$(TIDY) $* -- $(LANGUAGE) $(FLAGS_$(isa)) -DDC_ISA=$(isa) -fno-caret-diagnostics &&) true
