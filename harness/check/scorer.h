/* scorer.h: scores rollouts as a trainer does, each in one prefill: with our engine, or with
 * transformers in the user's Python. */
#ifndef DC_SCORER_H
#define DC_SCORER_H

#include "harness/mismatch/summary.h"
#include "harness/runner/runner.h"
#include "harness/target/python.h"

typedef enum { DC_ANY_SCORER, DC_ENGINE_SCORER, DC_TRANSFORMERS_SCORER } dc_scorer_kind;

/* Set the first six fields, and zero the rest. */
typedef struct {
    const char *model;   /* as the user named it */
    dc_scorer_kind kind; /* any is our engine if it reads the model; opening settles it */
    int dtype;           /* -1 for the checkpoint's; opening or scoring settles it */
    const char *folder;  /* for logs */
    const dc_progress *progress;
    json_t *result; /* which gets the model and notes */

    dc_inputs inputs;
    dc_scenario *scenario;
    dc_inputs scenario_inputs;
    dc_runner runner;
    dc_python python;
} dc_scorer;

/* Close it whether or not this succeeds. */
dc_status dc_scorer_open(dc_scorer *scorer, dc_error *err);
void dc_scorer_close(dc_scorer *scorer);

/* Gives every rollout the logprobs of that side, which it lacks. */
dc_status dc_scorer_score(dc_scorer *scorer, dc_rollouts *rollouts, int side, dc_error *err);

/* The model's logits at the start of a few rollouts, which have both logprobs. */
dc_status dc_scorer_sample(dc_fit_rows *out, dc_scorer *scorer, const dc_rollouts *rollouts,
                           dc_error *err);

/* Gives a summary's worst tokens their text, if that takes transformers' tokenizer. */
dc_status dc_scorer_spell(dc_scorer *scorer, json_t *worst, dc_error *err);

/* From a track that has captured logits along that rollout. */
void dc_fit_rows_add_track(dc_fit_rows *rows, const dc_track *track, const dc_rollout *rollout,
                           int n_tokens);

#endif
