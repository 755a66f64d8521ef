/* answer.h: what another engine said to one request, checked and in the form of a result's request:
 * any of "text", "output_ids", "pieces" (each token's text), "logprobs", "margins", "finish",
 * "prompt_tokens", "prompt_ids", "prompt_logprobs", "cached_tokens" and "logits_sha256". */
#ifndef DC_ANSWER_H
#define DC_ANSWER_H

#include "base/json.h"

/* Keeps the known keys, and fails if one has the wrong type or there is no output. A logprob that
 * is missing, or is a server's floor of -9999, becomes null. */
dc_status dc_answer_read(json_t **out, const json_t *given, dc_error *err);

/* Adds "tokens_sha256" (of the text, where there are no ids) and "logprobs_sha256"; and to a
 * server's answer "reply_sha256", of all of it. */
void dc_answer_seal(json_t *answer);

/* A JSONL file of objects, as an array. */
dc_status dc_jsonl_load(json_t **out, const char *path, dc_error *err);

/* Such a file of answers, each with its "id". They are in the order of those if they count from 0,
 * and else as they come. `source` is for a message. Release `out` whether or not this succeeds. */
dc_status dc_answers_load(json_t **out, const char *path, const char *source, dc_error *err);

#endif
