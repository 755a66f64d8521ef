/* fuzz.h: what libFuzzer feeds. A target saves its input as the file that a user would have, in the
 * working directory, and takes it as far into detcheck as it will go. An error is a fine outcome; a
 * crash, a leak or a hang is a finding. */
#ifndef DC_FUZZ_H
#define DC_FUZZ_H

#include "base/file.h"
#include "base/json.h"
#include "engine/model/model.h"

#include <stdint.h>

/* clang-format off */
#define EACH_TARGET(X) \
    X(scenario) X(options) X(prompts) X(rollouts) X(reference) \
    X(safetensors) X(gguf) X(config) X(quantised) X(tokenizer) X(tiktoken) \
    X(golden) X(tuning) X(result) X(history) X(trace) X(recording) X(probe) \
    X(reply) X(about) X(hub) X(wire) X(job) X(log) X(json) X(cgroup)
/* clang-format on */
#define DECLARE_TARGET(name) void fuzz_##name(const char *bytes, size_t size);
EACH_TARGET(DECLARE_TARGET)

extern dc_error ignored;

void save(const char *path, const char *bytes, size_t size);
void must(dc_status st);           /* of a step that sets the stage; aborts with `ignored` */
void render(const json_t *result); /* in every form */
void take_a_step(const dc_model *model);

size_t LLVMFuzzerMutate(uint8_t *bytes, size_t size, size_t max_size);
size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t max_size, unsigned seed);
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

#endif
