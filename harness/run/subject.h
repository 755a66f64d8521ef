/* subject.h: what a scenario checks: its model and its prompts, fetched, read and found to fit. */
#ifndef DC_SUBJECT_H
#define DC_SUBJECT_H

#include "base/progress.h"
#include "harness/run/job.h"
#include "harness/scenario/prompts.h"
#include "harness/scenario/scenario.h"

typedef struct {
    const dc_node *node;
    dc_prompts prompts;
} dc_prompt_set;

typedef struct {
    dc_model *model; /* NULL for a server or a command */
    dc_hash model_hash;
    dc_tokenizer *tokenizer; /* or NULL */
    dc_prompts prompts;
    DC_LIST(dc_prompt_set) others; /* of `traffic` and `history` */
    dc_strings notes;
    bool borrows_model; /* and its tokenizer */
} dc_subject;

/* Also settles the dtype and the random mixes of the scenario's runs. Release `out` whether or not
 * this succeeds. */
dc_status dc_subject_load(dc_subject *out, dc_scenario *scenario, const dc_progress *progress,
                          dc_error *err);

/* Only a model, named on the command line. */
dc_status dc_subject_load_model(dc_subject *out, const char *name, const dc_progress *progress,
                                dc_error *err);

/* As dc_subject_load, for a scenario about the model that `other`, which must outlive it, has
 * loaded. */
dc_status dc_subject_load_like(dc_subject *out, dc_scenario *scenario, const dc_subject *other,
                               dc_error *err);
void dc_subject_release(dc_subject *subject);

const dc_prompts *dc_subject_others(const dc_subject *subject, const dc_node *node); /* or NULL */

dc_job dc_subject_job(const dc_subject *subject, const dc_settings *settings, int n_passes);

json_t *dc_subject_text(const dc_subject *subject, const int *ids,
                        int n_ids); /* null without a tokenizer */

#endif
