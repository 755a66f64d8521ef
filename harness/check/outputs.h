/* outputs.h: two outputs of one prompt, each as a result's request has it, whatever made them. */
#ifndef DC_OUTPUTS_H
#define DC_OUTPUTS_H

#include "harness/scenario/scenario.h"

const json_t *
dc_request_tokens(const json_t *request); /* its ids, or else its tokens' texts; or NULL */
const char *dc_request_hash(const json_t *request); /* the finest that it has */
dc_compare_on
dc_request_offers(const json_t *request); /* the strongest level at which it can be compared */
bool dc_request_is_empty(const json_t *request); /* it ended at once */
int dc_request_n_missing(const json_t *request); /* logprobs */

json_t *dc_hash_group_new(const json_t *request,
                          const char *list); /* its hashes, and an empty list */

/* The first index at which their tokens differ; -1 if one begins with the other, or if their
 * prompts were cut differently. */
int dc_first_other_token(const json_t *a, const json_t *b);

/* The first index of `list`, below `n`, at which both have a logprob and those are further apart
 * than the tolerance; or -1. */
int dc_first_other_logprob(const json_t *a, const json_t *b, const char *list, size_t n,
                           double tolerance);

/* Outputs of unequal length differ, and so does one that lacks what is to be compared. */
bool dc_outputs_differ(dc_compare compare, const json_t *a, const json_t *b);

/* Adds "token", "logprobs" and "texts" to a finding, and a "position" unless it has one. */
void dc_outputs_describe(json_t *finding, const json_t *a, const json_t *b, double tolerance);

/* Appends each key of two objects that has changed, as {key, was, is}. */
void dc_list_changes(json_t *changes, const char *prefix, json_t *was, json_t *is);

#endif
