/* What other engines answer: each server's reply, and a command's line. */
#include "harness/check/outputs.h"
#include "harness/target/answer.h"
#include "harness/target/api.h"
#include "tools/fuzz/fuzz.h"

static void compare(json_t *answer)
{
    json_t *sound = json_pack("{ss s[ii] s[ff] si}", "text", "ab", "output_ids", 1, 2, "logprobs",
                              -0.5, -1.0, "prompt_tokens", 3);
    dc_answer_seal(answer);
    for (int on = DC_ON_LOGPROBS; on <= DC_ON_TEXT; on++) {
        if (dc_request_offers(answer) <= (dc_compare_on)on && dc_json_at(answer, "text") &&
            dc_outputs_differ((dc_compare){ on }, answer, answer))
            must(dc_fail(&ignored, "an answer differs from itself"));
        dc_outputs_differ((dc_compare){ on }, sound, answer);
    }
    json_t *finding = json_object();
    dc_outputs_describe(finding, sound, answer, 0);
    dc_outputs_describe(finding, answer, sound, 0);
    json_decref(finding);
    json_decref(sound);
    json_decref(answer);
}

void fuzz_reply(const char *bytes, size_t size)
{
    static const char *const names[] = { "openai",   "vllm",   "sglang",    "tgi",
                                         "lmdeploy", "triton", "llama.cpp", "ollama" },
                             *const routes[] = { "completion", "chat" };
    static json_t *apis[DC_COUNT(names)];
    json_t *reply = json_loadb(bytes, size, JSON_ALLOW_NUL, NULL), *answer, *lines;
    for (int i = 0; i < DC_COUNT(names); i++) {
        if (!apis[i]) must(dc_api_load(&apis[i], names[i], &ignored));
        for (int j = 0; j < DC_COUNT(routes); j++)
            if (dc_api_decode(&answer, dc_json_at(apis[i], routes[j]), reply, &ignored) == DC_OK)
                compare(answer);
    }
    json_decref(reply);
    save("out.jsonl", bytes, size);
    if (dc_jsonl_load(&lines, "out.jsonl", &ignored) == DC_OK &&
        dc_answer_read(&answer, json_array_get(lines, 0), &ignored) == DC_OK)
        compare(answer);
    json_decref(lines);
}
