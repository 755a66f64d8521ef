# The library that is preloaded into llama-server. It runs in a program that is not sanitised or
# profiled, so it takes none of CFLAGS.

LLAMA_PROBE_SOURCES := $(call sources_in,probes/llama_server)

$(BUILD)/llama-server-probe.so: $(LLAMA_PROBE_SOURCES) $(wildcard probes/llama_server/*.h) \
		kernels/fingerprint.h kernels/dtype.h base/random.h $(BUILD)/flags
	@echo "  CC    $@"
	@$(CC) -std=c11 -D_GNU_SOURCE -I. $(WARNINGS) -O3 $(EXACT) -fPIC -fvisibility=hidden -pthread \
		-shared -s -o $@ $(LLAMA_PROBE_SOURCES) -lm -ldl

tidy: $(addprefix tidy/,$(LLAMA_PROBE_SOURCES))
