/* What other engines answer: each server's reply, and a command's line. */
#include "harness/target/reply.h"
#include "harness/compare/outputs.h"
#include "harness/target/answer.h"
#include "harness/target/api.h"
#include "tools/fuzz/fuzz.h"

static void compare(json_t *answer)
{
    json_t *sound = json_pack("{ss s[ii] s[ff] si}", "text", "ab", "output_ids", 1, 2, "logprobs",
                              -0.5, -1.0, "prompt_tokens", 3);
    dc_answer_seal(answer);
    dc_output a = dc_output_read(sound), b = dc_output_read(answer);
    dc_rule rule = { { DC_ON_LOGPROBS } };
    dc_finding *finding =
        dc_finding_new(DC_FOUND_DIFFERENCE, NULL, (dc_output_id){ 0 }, (dc_output_id){ 0 });
    dc_outputs_describe(finding, &rule, &a, &b);
    dc_outputs_describe(finding, &rule, &b, &a);
    for (; rule.compare.on <= DC_ON_TEXT; rule.compare.on++) {
        if ((int)dc_output_offers(&b) <= rule.compare.on && b.text &&
            dc_outputs_differ(&rule, &b, &b))
            must(dc_fail(&ignored, "an answer differs from itself"));
        dc_outputs_differ(&rule, &a, &b);
    }
    dc_finding_free(finding);
    dc_output_release(&a);
    dc_output_release(&b);
    json_decref(sound);
    json_decref(answer);
}

void fuzz_reply(const char *bytes, size_t size)
{
    static const char *const names[] = { "openai",   "vllm",   "sglang",    "tgi",
                                         "lmdeploy", "triton", "llama.cpp", "ollama" },
                             *const routes[] = { "completion", "chat" };
    static json_t *apis[DC_COUNT(names)];
    json_t *reply = dc_reply_parse(bytes, size, NULL), *answer, *lines;
    for (int i = 0; i < DC_COUNT(names); i++) {
        if (!apis[i]) must(dc_api_load(&apis[i], names[i], &ignored));
        for (int j = 0; j < DC_COUNT(routes); j++)
            if (dc_reply_read(&answer, dc_json_at(apis[i], routes[j]), reply, &ignored) == DC_OK)
                compare(answer);
    }
    json_decref(reply);
    save("out.jsonl", bytes, size);
    if (dc_jsonl_load(&lines, "out.jsonl", &ignored) == DC_OK &&
        dc_answer_read(&answer, json_array_get(lines, 0), &ignored) == DC_OK)
        compare(answer);
    json_decref(lines);
}
