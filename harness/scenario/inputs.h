/* inputs.h: what a scenario checks: its model and its prompts, fetched, read and found to fit. */
#ifndef DC_INPUTS_H
#define DC_INPUTS_H

#include "base/digest.h"
#include "base/progress.h"
#include "harness/scenario/prompts.h"
#include "harness/scenario/scenario.h"

typedef struct {
    const dc_node *node;
    dc_prompts prompts;
} dc_prompt_set;

typedef struct {
    dc_model *model;     /* or NULL: that our engine runs, or that traces are audited against */
    char *refused_model; /* the folder of one that was found, and that our engine cannot read */
    dc_hash model_hash;
    dc_tokenizer *tokenizer; /* or NULL, as it is for another engine, which has its own */
    dc_prompts prompts;
    DC_LIST(dc_prompt_set) others; /* of `traffic` and `history` */
    dc_strings notes;
    bool borrows_model; /* and its tokenizer */
} dc_inputs;

/* Also settles the dtype and the random mixes of the scenario's runs. Release `out` whether or not
 * this succeeds. */
dc_status dc_inputs_load(dc_inputs *out, dc_scenario *scenario, const dc_progress *progress,
                         dc_error *err);

/* Only a model, named on the command line. */
dc_status dc_inputs_load_model(dc_inputs *out, const char *name, const dc_progress *progress,
                               dc_error *err);

/* Makes the model a refused one, and says why, if its graph would judge too little of the traces
 * that another engine writes. */
dc_status dc_inputs_take_foreign_traces(dc_inputs *inputs, dc_error *err);

/* As dc_inputs_load, for a scenario about the model that `other`, which must outlive it, has
 * loaded. */
dc_status dc_inputs_load_like(dc_inputs *out, dc_scenario *scenario, const dc_inputs *other,
                              dc_error *err);
void dc_inputs_release(dc_inputs *inputs);

const dc_prompts *dc_inputs_others(const dc_inputs *inputs, const dc_node *node); /* or NULL */

bool dc_inputs_fit_in_memory(const dc_inputs *inputs, const dc_engine_settings *engine);

json_t *dc_inputs_text(const dc_inputs *inputs, const int *ids,
                       int n_ids); /* null without a tokenizer */

#endif
