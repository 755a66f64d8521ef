#include "harness/target/job.h"

static void add_requests(dc_requests *out, const dc_prompts *prompts, const dc_settings *settings,
                         int cut)
{
    for (int i = 0; prompts && i < prompts->n; i++) {
        const dc_prompt *prompt = &prompts->at[i];
        int n = cut ? DC_MIN(prompt->ids.n, cut) : prompt->ids.n;
        DC_PUSH(*out, (dc_request){ dc_ints_copy(&(dc_ints){ prompt->ids.at, n }),
                                    dc_prompt_settings(prompt, settings).generate,
                                    .given = prompt->given, .arrival = prompt->arrival });
    }
}

dc_job dc_job_new(const dc_inputs *s, const dc_settings *settings, int n_passes)
{
    const dc_workload *w = &settings->workload;
    dc_job job = { s->model ? dc_strdup(s->model->checkpoint->source) : NULL, *settings,
                   .n_passes = n_passes, .audit.focus = { -1, -1 } };
    add_requests(&job.requests, &s->prompts, settings, w->length);
    add_requests(&job.background, dc_inputs_others(s, w->traffic.prompts), settings, 0);
    add_requests(&job.earlier, w->history.warm ? &s->prompts : NULL, settings, w->length);
    add_requests(&job.earlier, dc_inputs_others(s, w->history.after), settings, 0);
    return job;
}

double dc_job_arrival(const dc_job *job, int n)
{
    const dc_requests *trace = &job->background;
    double last = trace->at[trace->n - 1].arrival, period = last + last / DC_MAX(trace->n - 1, 1);
    int round = n / trace->n;
    return (round * period + trace->at[n % trace->n].arrival) / 1000;
}

static json_t *requests_to_json(const dc_requests *requests)
{
    json_t *list = json_array();
    for (int i = 0; i < requests->n; i++) {
        const dc_request *r = &requests->at[i];
        json_array_append_new(
            list,
            json_pack("{so* so sO* so so}", "arrival",
                      r->arrival > 0 ? json_integer(r->arrival) : NULL, "ids",
                      dc_json_from_ints(r->ids.at, r->ids.n), "given", r->given, "forced",
                      dc_json_from_ints(r->forced.at, r->forced.n), "generate",
                      dc_settings_to_json(&(dc_settings){ .generate = r->generate }, "generate")));
    }
    return list;
}

json_t *dc_job_to_json(const dc_job *job)
{
    dc_settings settings = job->settings;
    settings.tuning = (dc_tuning_files){ 0 };
    settings.cluster = (dc_cluster){ 0 };
    settings.workload.traffic.prompts = settings.workload.history.after = NULL;
    const dc_row_id *focus = &job->audit.focus;
    json_t *json = json_pack(
        "{so so so so so so sO* sI si}", "model", dc_json_from_string(job->model), "engine",
        dc_settings_to_json(&settings, "engine"), "workload",
        dc_settings_to_json(&settings, "workload"), "requests", requests_to_json(&job->requests),
        "background", requests_to_json(&job->background), "earlier",
        requests_to_json(&job->earlier), "tuning", job->tuning.imported, "script",
        (json_int_t)job->tuning.script, "passes", job->n_passes);
    dc_json_extend(json,
                   json_pack("{sI sf s{si si si si si} s{si si si si}}", "ops",
                             (json_int_t)job->audit.ops, "coverage", job->audit.coverage, "focus",
                             "tap", focus->tap, "request", focus->request, "position",
                             focus->position, "step", focus->step, "row", focus->row, "capture",
                             "scope", job->capture.scope, "request", job->capture.request,
                             "position", job->capture.position, "stride", job->capture.stride));
    return json;
}

static dc_status read_section(dc_settings *settings, const json_t *json, const char *section,
                              dc_error *err)
{
    return dc_settings_read_json(settings, section, dc_json_at(json, section), "the job", err);
}

static dc_status read_requests(dc_requests *out, const json_t *list, dc_error *err)
{
    size_t i;
    const json_t *request;
    json_array_foreach (list, i, request) {
        dc_settings own = dc_settings_default();
        DC_TRY(read_section(&own, request, "generate", err));
        DC_PUSH(*out, (dc_request){ dc_json_to_ints(dc_json_at(request, "ids")), own.generate,
                                    dc_json_to_ints(dc_json_at(request, "forced")),
                                    .arrival = dc_json_int(request, "arrival") });
    }
    return DC_OK;
}

dc_status dc_job_from_json(dc_job *out, const json_t *json, dc_error *err)
{
    *out = (dc_job){
        .model = dc_strdup(dc_json_string(json, "model")),
        .settings = dc_settings_default(),
        .tuning = { json_incref(dc_json_at(json, "tuning")), dc_json_long(json, "script") },
        .n_passes = dc_json_int(json, "passes"),
        .audit = { dc_json_long(json, "ops"),
                   dc_json_number(json, "coverage"),
                   { dc_json_int(json, "focus.tap"), dc_json_int(json, "focus.request"),
                     dc_json_int(json, "focus.position"), .step = dc_json_int(json, "focus.step"),
                     .row = dc_json_int(json, "focus.row") } },
        .capture = { dc_json_int(json, "capture.scope"), dc_json_int(json, "capture.request"),
                     dc_json_int(json, "capture.position"), dc_json_int(json, "capture.stride") }
    };
    DC_TRY(read_section(&out->settings, json, "engine", err));
    DC_TRY(read_section(&out->settings, json, "workload", err));
    DC_TRY(read_requests(&out->requests, dc_json_at(json, "requests"), err));
    DC_TRY(read_requests(&out->background, dc_json_at(json, "background"), err));
    return read_requests(&out->earlier, dc_json_at(json, "earlier"), err);
}

void dc_job_release(dc_job *job)
{
    dc_requests *lists[] = { &job->requests, &job->background, &job->earlier };
    for (int l = 0; l < DC_COUNT(lists); l++) {
        for (int i = 0; i < lists[l]->n; i++) {
            free(lists[l]->at[i].ids.at);
            free(lists[l]->at[i].forced.at);
        }
        free(lists[l]->at);
    }
    json_decref(job->tuning.imported);
    free(job->model);
}
