/* The `torch` target: a PyTorch model, which the probe runs. */
#include "base/file.h"
#include "harness/target/python.h"
#include "harness/target/target.h"
#include "harness/target/worker/arrivals.h"

#include <string.h>
#include <unistd.h>

typedef struct {
    dc_target target;
    const dc_scenario *scenario;
    dc_python python;
} torch;

static dc_status run_torch(dc_outcome *out, dc_target *target, const dc_job *job,
                           const dc_watch *watch, dc_error *err)
{
    torch *t = (torch *)target;
    const dc_torch_settings *own = &job->settings.torch;
    json_t *json = dc_job_to_json(job), *settings = dc_settings_to_json(&job->settings, "torch");
    json_object_set_new(
        settings, own->load ? "load" : "model",
        dc_torch_source_to_json(own->load ? own->load : own->model, t->scenario->folder));
    int *order = dc_arrivals_order(job), fds[2];
    dc_json_extend(json, json_pack("{so so}", "torch", settings, "order",
                                   dc_json_from_ints(order, job->requests.n)));
    free(order);
    int dtype = t->scenario->matrix.runs.at[0].settings.torch.dtype;
    if (own->widen && dtype >= 0 && dc_scenario_varies(t->scenario, "torch.dtype"))
        json_object_set_new(json, "weights_dtype", json_string(dc_dtype_names[dtype]));
    if (job->restarts && target->can.restart) dc_python_stop(&t->python);
    dc_status st = dc_python_exchange(fds, &t->python, json, watch, err);
    if (st == DC_OK) st = dc_outcome_open(out, fds[0], fds[1], err);
    for (int i = 0; i < 2; i++)
        if (fds[i] >= 0) close(fds[i]);
    return st;
}

static json_t *explain(dc_target *target, const dc_question *q, const dc_watch *watch)
{
    json_t *job =
        json_pack("{s[O?O?] s[oo]}", "calls", dc_json_at(q->replays[0]->json, "isolation.calls"),
                  dc_json_at(q->replays[1]->json, "isolation.calls"), "labels",
                  dc_json_from_string(q->labels[0]), dc_json_from_string(q->labels[1]));
    return dc_python_ask(&((torch *)target)->python, job, watch, &(dc_error){ "" });
}

static dc_status judge_trace(const json_t **out, dc_target *target, const char *path,
                             const dc_watch *watch, dc_error *err)
{
    torch *t = (torch *)target;
    json_t *model = dc_torch_source_to_json(t->scenario->matrix.runs.at[0].settings.torch.model,
                                            t->scenario->folder);
    dc_status st =
        dc_python_judge_trace(out, &t->python, json_string_value(model), path, watch, err);
    json_decref(model);
    return st;
}

static void close_torch(dc_target *target)
{
    dc_python_release(&((torch *)target)->python);
    free(target);
}

dc_status dc_torch_open(dc_target **out, const dc_scenario *scenario, const dc_inputs *inputs,
                        const char *folder, dc_error *err)
{
    for (int i = 0; i < scenario->matrix.runs.n; i++) {
        for (const dc_prompt *p = inputs->prompts.at; p < inputs->prompts.at + inputs->prompts.n;
             p++) {
            dc_generate g = dc_prompt_settings(p, &scenario->matrix.runs.at[i].settings).generate;
            if (g.stop[0] || g.presence_penalty != 0 || g.frequency_penalty != 0 ||
                g.repetition_penalty != 0)
                return dc_node_fail(
                    err, p->source,
                    "a PyTorch model is run without penalties or stop strings; use stop_ids");
        }
    }
    dc_torch_settings own = scenario->matrix.runs.at[0].settings.torch;
    dc_capabilities can = { .restart = !own.host,
                            .record = true,
                            .replay = true,
                            .force = !own.calls,
                            .reprompt = !own.calls,
                            .pin = true,
                            .widen = true };
    char *program = !own.python               ? NULL
                    : strchr(own.python, '/') ? dc_path_resolve(scenario->folder, own.python)
                                              : dc_strdup(own.python);
    torch t = {
        { run_torch, close_torch, can, explain, own.model && !own.host ? judge_trace : NULL },
        scenario,
        { program, own.host, &scenario->secrets, { dc_path_resolve(folder, "torch.log") }, -1 }
    };
    *out = dc_memdup(&t, 1, sizeof t);
    return DC_OK;
}
