#include "harness/run/job.h"

static json_t *request_to_json(const dc_request *r)
{
    return json_pack("{so so so}", "ids", dc_json_from_ints(r->ids.at, r->ids.n), "forced",
                     dc_json_from_ints(r->forced.at, r->forced.n), "generate",
                     dc_settings_to_json(&(dc_settings){ .generate = r->generate }, "generate"));
}

json_t *dc_job_to_json(const dc_job *job)
{
    json_t *requests = json_array();
    for (int i = 0; i < job->requests.n; i++)
        json_array_append_new(requests, request_to_json(&job->requests.at[i]));
    const dc_probe *probe = &job->probe;
    return json_pack("{so so so si s{si si si sb}}", "model", dc_json_from_string(job->model),
                     "engine", dc_settings_to_json(&job->settings, "engine"), "requests", requests,
                     "passes", job->n_passes, "probe", "tap", probe->tap, "request", probe->request,
                     "position", probe->position, "then_stop", probe->then_stop);
}

static dc_status read_section(dc_settings *settings, const json_t *json, const char *section,
                              dc_error *err)
{
    dc_document document = { 0 };
    dc_status st = dc_settings_read(
        settings, section, dc_node_from_json(&document, dc_json_at(json, section), "the job", 0),
        err);
    dc_document_release(&document);
    return st;
}

dc_status dc_job_from_json(dc_job *out, const json_t *json, dc_error *err)
{
    *out = (dc_job){ .model = dc_strdup(dc_json_string(json, "model")),
                     .settings = dc_settings_default(),
                     .n_passes = dc_json_int(json, "passes"),
                     .probe = { dc_json_int(json, "probe.tap"), dc_json_int(json, "probe.request"),
                                dc_json_int(json, "probe.position"),
                                dc_json_bool(json, "probe.then_stop") } };
    DC_TRY(read_section(&out->settings, json, "engine", err));
    size_t i;
    const json_t *request;
    json_array_foreach (dc_json_at(json, "requests"), i, request) {
        dc_settings own = dc_settings_default();
        DC_TRY(read_section(&own, request, "generate", err));
        DC_PUSH(out->requests,
                (dc_request){ dc_json_to_ints(dc_json_at(request, "ids")), own.generate,
                              dc_json_to_ints(dc_json_at(request, "forced")) });
    }
    return DC_OK;
}

void dc_job_release(dc_job *job)
{
    for (int i = 0; i < job->requests.n; i++) {
        free(job->requests.at[i].ids.at);
        free(job->requests.at[i].forced.at);
    }
    free(job->requests.at);
    free(job->model);
}
