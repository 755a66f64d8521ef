/* pair.h: two outputs that ought to agree, with their tensors where there are any. What the tensors
 * can prove depends on what they come with: plans (plans.c), modules (modules.c), or all their
 * values (values.c). */
#ifndef DC_PAIR_H
#define DC_PAIR_H

#include "harness/compare/locate.h"
#include "harness/compare/outputs.h"

typedef struct {
    dc_output_id id;
    const dc_output *output;
    dc_track track;              /* where that has no graph, the output's trace stands in */
    const dc_generate *generate; /* as it was asked, or NULL if that is not known */
    bool has_timed_tactics;      /* from a clock or a tuning file */
    bool has_vendor_ranks;       /* several, whose matmuls are a library's */
    const json_t *replay; /* in place of an audit: what the probe's steering.py made of its trace */
    const json_t *opaque; /* in fp64: the `name` of code that may not keep to it, and its `noise` */
} dc_side;

#define DC_FORCED_CHOICES "the choice of tokens, since those of the reference were forced"

/* The same for all pairs of a comparison. */
typedef struct {
    dc_rule rule;
    const char *axis;
    bool only_tensors;  /* the outputs are not compared */
    bool is_forced;     /* the second side was given its tokens, and so its end */
    bool frees_choices; /* and need not have chosen them, unless the first states its sampler */
    bool cuts_prompts;  /* the sides may have been given more and less of one prompt */
    bool is_served;     /* so a recording has all that shared a step, and the outputs are replies */

    const dc_model *model; /* to audit whole tracks against, or NULL */
    double coverage;       /* of that audit, or 0 to choose */
    bool audits_all;       /* even pairs that agree */
    json_t *result;        /* which gets notes, and the totals of those audits */
} dc_terms;

typedef struct {
    const dc_terms *terms;
    dc_side sides[2];
} dc_pair;

/* Of the settings for that op of the sampler. It is YES only of ours, which the settings decide. */
dc_tristate dc_pair_same_sampler(const dc_pair *pair, dc_op op);

/* plans.c */

/* Places the finding at a site of the first side, with each side's plan, and sets the facts. */
void dc_plans_examine(dc_finding *finding, const dc_pair *pair, dc_site site);

/* Adds what the two recordings show beyond that place. */
void dc_plans_describe(dc_finding *finding, const dc_pair *pair);

int dc_first_op_with_other_plans(const dc_track *a, const dc_track *b); /* or -1 */

/* By op that can be pinned: how many tokens are generated until its plans first differ. It lowers
 * what `n_tokens` holds, where 0 is never. Tokens that have parted do not end the search. */
void dc_plans_survey(int n_tokens[DC_N_OPS], const dc_track *a, const dc_track *b);

/* modules.c */

void dc_modules_examine(dc_finding *finding, const dc_pair *pair,
                        dc_site site); /* as that of plans */
void dc_modules_place(dc_finding *finding, const dc_track *track, dc_site site);
dc_site dc_modules_site(const dc_finding *finding, const dc_track *track); /* of its place */

/* values.c */

/* Sweeps both sides, audits them if there is a model, places the finding and sets the facts.
 * *is_found is false if they are equal and sound. Release `location`. Fails if a side does not fit
 * the model. */
dc_status dc_values_examine(bool *is_found, dc_location *location, dc_finding *finding,
                            const dc_pair *pair, unsigned ignored_ops, dc_error *err);

/* The op whose violation is at the earliest tap, among `ops`; or -1. `stats` may be NULL. */
int dc_first_violation(const dc_audit_stats *stats, unsigned ops);

#endif
