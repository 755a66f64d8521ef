/* output.h: what a target gave for one request. Every target, golden and result spells it as the
 * same JSON object, which docs/formats.md calls a request. */
#ifndef DC_OUTPUT_H
#define DC_OUTPUT_H

#include "harness/scenario/scenario.h"

#include <float.h>

#define DC_MISSING DBL_MAX /* in place of a number that is null */

typedef DC_LIST(double) dc_doubles;

/* What it lacks is NULL, empty, or -1 for a count. Strings are borrowed from `json`. */
typedef struct {
    json_t *json;
    int n_prompt;
    dc_ints prompt_ids, ids;
    bool has_ids;
    const json_t *pieces, *text; /* each token's string, and all as one; they may hold NULs */
    dc_doubles logprobs, prompt_logprobs, margins;
    const char *finish;
    const json_t *parts, *top; /* of a server's reply: reasoning, tool calls; the best tokens */
    const char *tokens_hash, *logprobs_hash, *logits_hash, *tensors_hash;
    const char *trace;   /* the path of one */
    int batch, n_cached; /* the most requests in one of its steps; its tokens from a cache */
} dc_output;

typedef DC_LIST(dc_output) dc_outputs;

dc_output dc_output_read(const json_t *json); /* keeps a reference to it */
void dc_output_release(dc_output *output);
dc_outputs dc_outputs_read(const json_t *array);
void dc_outputs_release(dc_outputs *outputs);

int dc_output_length(const dc_output *output);           /* in tokens; -1 if it shows none */
dc_compare_on dc_output_offers(const dc_output *output); /* the strongest level of comparison */
int dc_output_n_missing(const dc_output *output);        /* logprobs */
bool dc_output_is_empty(const dc_output *output);
bool dc_output_ends_at_once(const dc_output *output); /* it is empty, or a lone end token */
bool dc_output_is_void(
    const dc_output *output); /* and has no tensors either, so it proves nothing */

json_t *dc_output_digest(const dc_output *output); /* of all that a caller sees */

/* Sorts outputs into groups of equal ones, in linear time. `groups` is an object, by digest and in
 * order of appearance. A group has its hashes, and its members under `list`. Takes `member` over.
 */
void dc_output_add_to_group(json_t *groups, const dc_output *output, const char *list,
                            json_t *member);

const char *dc_request_hash(const json_t *request); /* the finest that it has, or "" */

#endif
