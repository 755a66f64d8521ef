/* runner.h: makes a scenario's runs on its target, keeps them, and compares them. A check has one
 * runner, and so has each trial of its diagnosis. */
#ifndef DC_RUNNER_H
#define DC_RUNNER_H

#include "harness/compare/comparison.h"
#include "harness/target/target.h"

typedef enum {
    DC_AS_WRITTEN,
    DC_CONTROL,  /* the same again, in a fresh process */
    DC_REPLAY,   /* the same again, step for step, to look inside it */
    DC_PINNED,   /* with some ops, or all, in their invariant order */
    DC_WIDENED,  /* in fp32 */
    DC_RECORDED, /* the same again, with a probe in its server */
} dc_run_role;

typedef struct dc_run dc_run;
struct dc_run {
    char *id;
    int index; /* in the runner */
    dc_run_role role;
    const dc_run_spec *spec;
    dc_settings settings;
    dc_generate *generates; /* by prompt, once it has run */
    dc_run *against;        /* or NULL */
    dc_run *scored;         /* under `decode_vs_prefill`, the run whose outputs it scores */
    bool restarts;          /* its target, as the control did that it is a variant of */

    dc_outcome outcome; /* zeroed unless it ran */
    json_t *entry;      /* in the result, if it has one */
    bool is_unsteady;   /* it disagreed with one of its repeats, restarts or controls */
    int still_varies;   /* in a trial: an op whose plans differ though the outputs agree; or -1 */

    /* What a diagnosis has made of it, or NULL: */
    dc_run *audited; /* itself, or the replay that has its audit */
    dc_run *latest_replay, *pinned, *widened, *recorded;

    /* Of a pinned run: bit 1 << op for each pin that it adds, and the next such run of its origin.
     */
    unsigned pins;
    dc_run *sibling;
    dc_hash offered_job; /* see dc_runner_offer; "" for none */

    /* Of a replay: the row that it judged in full, and the request that it captured, or -1. */
    dc_row_id focus;
    int captured;
};

#define DC_EACH_OUTPUT(output, run)                           \
    for (const dc_output *output = (run)->outcome.outputs.at; \
         output < (run)->outcome.outputs.at + (run)->outcome.outputs.n; output++)

/* How far differences are looked into. */
typedef enum { DC_TO_LOCATE, DC_TO_CLASSIFY, DC_TO_EXPLAIN } dc_depth;

typedef struct dc_runner dc_runner;
struct dc_runner {
    const dc_scenario *scenario;
    const dc_inputs *inputs;
    dc_target *target;
    const char *folder; /* of the report */
    const dc_progress *progress;
    dc_depth depth;
    unsigned audited_ops; /* in every run; bit 1 << op for each */
    double deadline;      /* by dc_seconds, or 0 */
    json_t *result;
    dc_worker_choice worker; /* for the runs as written */
    const dc_runner *outer;  /* of a trial: the one whose finding it follows up */

    dc_compare compare; /* the scenario's, or the strongest that its target was seen to offer */
    bool is_compare_settled;
    DC_LIST(dc_run *) runs;
    json_t *idle; /* by id, the runs whose variation did not take place: {axis, why}; or NULL */
    int n_launches, n_offers;
    double run_seconds;
};

void dc_runner_release(dc_runner *runner); /* its runs */
bool dc_runner_has_time(const dc_runner *runner);

/* A run that has not been made yet. The second has the spec, settings and neighbours of `like`. */
dc_run *dc_runner_add(dc_runner *runner, const dc_run_spec *spec, dc_run *against);
dc_run *dc_runner_add_like(dc_runner *runner, const dc_run *like, dc_run_role role);

/* A run's job. If the run has been made, this is its replay, with the tactics that it had. */
dc_job dc_runner_job(const dc_runner *runner, const dc_run *run, int n_passes);

/* Makes the run by a job, which it releases. `purpose` starts the label of its progress. */
dc_status dc_runner_launch(dc_runner *runner, dc_run *run, dc_job *job, const char *purpose,
                           dc_error *err);

/* The run is about to be made by this job. A trial that would give the shared worker the same job
 * then takes its outcome over, once. */
void dc_runner_offer(dc_runner *runner, dc_run *run, const dc_job *job);

/* Of the runs from `first` on, but for those on offer. */
void dc_runner_drop_outputs(dc_runner *runner, int first);

int dc_runner_n_passes(const dc_runner *runner, const dc_run *run); /* 0 unless it ran */
dc_output_id dc_runner_id(const dc_runner *runner, const dc_run *run, int request);
int dc_runner_request(const dc_runner *runner, dc_output_id id);
const dc_output *dc_runner_output(const dc_runner *runner, const dc_run *run, int pass, int prompt);
dc_side dc_runner_side(const dc_runner *runner, const dc_run *run, int pass, int prompt);

/* Only runs of the scenario, and their controls, count in the result. */
dc_terms dc_runner_terms(const dc_runner *runner, const dc_run *against, const dc_run *run,
                         const char *axis);

/* As dc_comparison_add, once the target has judged what traces it can. */
dc_status dc_runner_add_pair(dc_comparison *comparison, const dc_runner *runner, dc_side against,
                             dc_side run, dc_error *err);

/* With itself, a run is compared on the axis `repeats` or `copies`. The finding may be hidden. */
dc_finding *dc_runner_compare(dc_runner *runner, const dc_run *against, const dc_run *run,
                              const char *axis);

static inline dc_run *dc_runner_run_of(const dc_runner *runner, const dc_finding *finding, int side)
{
    return finding->ids[side].run ? runner->runs.at[finding->ids[side].index] : NULL;
}

/* The output that a finding has on that side. */
static inline dc_side dc_runner_side_of(const dc_runner *runner, const dc_finding *finding,
                                        int side)
{
    return dc_runner_side(runner, dc_runner_run_of(runner, finding, side), finding->ids[side].pass,
                          finding->ids[side].prompt);
}

#endif
