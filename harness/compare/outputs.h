/* outputs.h: two outputs of one prompt, as a caller sees them, whatever made them. */
#ifndef DC_OUTPUTS_H
#define DC_OUTPUTS_H

#include "harness/result/finding.h"
#include "harness/result/output.h"

/* What is compared beyond the tokens and their logprobs, unless `compare` narrows it. */
enum { DC_FIELD_TEXT = 1, DC_FIELD_FINISH = 2, DC_FIELD_MARGINS = 4, DC_ALL_FIELDS = 7 };

typedef struct {
    dc_compare compare;
    unsigned skipped;              /* fields that the two need not share */
    const dc_tokenizer *tokenizer; /* that spells both sides' ids, or NULL */
} dc_rule;

unsigned dc_output_lacks(const dc_output *output); /* fields */

/* The rule's level. One that was not given is that of a check's poorest output, so a pair that has
 * more is compared on that, up to its logprobs. */
int dc_level_of(const dc_rule *rule, const dc_output *a, const dc_output *b);

/* Outputs of unequal length differ, and so does a value that only one of them has. */
bool dc_outputs_differ(const dc_rule *rule, const dc_output *a, const dc_output *b);

/* In more than their numbers: in a token, a text, a reasoning or a tool call. */
bool dc_outputs_read_differently(const dc_rule *rule, const dc_output *a, const dc_output *b);

/* Of the first logprob or token that differs, counted from the start of the prompt; or -1. */
int dc_first_other_position(const dc_rule *rule, const dc_output *a, const dc_output *b);

bool dc_are_cut_differently(const dc_output *a, const dc_output *b); /* their prompts */

/* The first index at which their tokens differ; -1 if one begins with the other, or if their
 * prompts were cut differently. */
int dc_first_other_token(const dc_output *a, const dc_output *b);

/* The side that has only a beginning of the other's tokens, or of its text; or -1. */
int dc_shorter_side(const dc_output *a, const dc_output *b);

/* Over the indices that both have, up to `n`. */
typedef struct {
    int first;      /* at which they are further apart than the tolerance, or -1 */
    double largest; /* of the finite gaps */
} dc_gaps;

/* Of the logprobs up to the token where the outputs part, since after it they are of other tokens.
 * Prompts that were cut differently share only their own logprobs. */
dc_gaps dc_logprob_gaps(const dc_output *a, const dc_output *b, double tolerance);

/* Adds where they part to a finding, and a position unless it has a place. */
void dc_outputs_describe(dc_finding *finding, const dc_rule *rule, const dc_output *a,
                         const dc_output *b);

#endif
