/* target.h: whatever a scenario checks, behind one call: our engine, a PyTorch model, a server or a
 * command. */
#ifndef DC_TARGET_H
#define DC_TARGET_H

#include "base/watch.h"
#include "harness/target/job.h"
#include "harness/target/outcome.h"

/* All that the rest of the harness may know of a target. */
typedef struct {
    bool restart;  /* give a run a fresh process */
    bool record;   /* leave a recording of every row, and of the steps that it shared */
    bool replay;   /* repeat a run step for step, in each pass too, and audit or capture it then */
    bool force;    /* follow given tokens, whatever the model would choose */
    bool reprompt; /* take other prompts than the scenario's */
    bool pin;      /* give an op one order of summation */
    bool widen;    /* compute in a wider type */
    bool probe;    /* record, pin and widen once it is launched with a probe, but never replay */
    bool schedules_itself; /* decide alone what shares a step, and what comes from its cache */
} dc_capabilities;

/* Two jobs to be compared, and one that comes between them and may leave its mark, or NULL. */
typedef struct {
    const dc_job *jobs[2], *between;
    const char *labels[2];
} dc_repro_jobs;

/* Two replays, and the step in which each computed its focus. */
typedef struct {
    const dc_outcome *replays[2];
    const char *labels[2];
    int steps[2];
} dc_question;

typedef struct dc_target dc_target;
struct dc_target {
    /* `out` is zeroed before, and again after a failure. */
    dc_status (*run)(dc_outcome *out, dc_target *target, const dc_job *job, const dc_watch *watch,
                     dc_error *err);
    void (*close)(dc_target *target); /* ends every process that it started, and frees it */
    dc_capabilities can;

    /* Only of a target that judges its own ops, since we lack its model: what two replays show of
     * the op before their focus. May give NULL. */
    json_t *(*explain)(dc_target *target, const dc_question *question, const dc_watch *watch);

    /* Only of one whose traces transformers judges, and not our engine: see python.h. */
    dc_status (*judge_trace)(const json_t **out, dc_target *target, const char *path,
                             const dc_watch *watch, dc_error *err);

    /* Only of a server. A Python script that makes those jobs without us. */
    void (*script)(dc_text *out, const dc_target *target, const dc_repro_jobs *script);

    /* What a result says of it in the end: a server's "load" and "known_remedies", and our engine's
     * "workers". May be NULL. */
    json_t *(*sum_up)(const dc_target *target);
};

/* Starts nothing yet, and fails if the target cannot honour a prompt or a setting. The first two
 * must outlive it. Logs go to `folder`. */
dc_status dc_target_open(dc_target **out, const dc_scenario *scenario, const dc_inputs *inputs,
                         const char *folder, dc_error *err);

/* Those that are not ours. */
dc_status dc_torch_open(dc_target **out, const dc_scenario *scenario, const dc_inputs *inputs,
                        const char *folder, dc_error *err);
dc_status dc_server_open(dc_target **out, const dc_scenario *scenario, const dc_inputs *inputs,
                         const char *folder, dc_error *err);
dc_status dc_program_open(dc_target **out, const dc_scenario *scenario, const dc_inputs *inputs,
                          const char *folder, dc_error *err);

#endif
