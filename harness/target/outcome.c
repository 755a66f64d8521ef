#include "harness/target/outcome.h"

dc_outcome dc_outcome_of(json_t *json)
{
    return (dc_outcome){ .json = json,
                         .observed = dc_json_at(json, "observed"),
                         .environment = dc_json_at(json, "environment"),
                         .notes = dc_json_at(json, "notes"),
                         .tuning = dc_json_at(json, "tuning"),
                         .tuning_export = dc_json_at(json, "tuning_export"),
                         .outputs = dc_outputs_read(dc_json_at(json, "requests")) };
}

dc_status dc_outcome_open(dc_outcome *out, int result, int recording, dc_error *err)
{
    *out = dc_outcome_of(dc_json_read_fd(result));
    dc_status st = !out->json ? dc_fail(err, "the engine left no result")
                   : dc_json_at(out->json, "error")
                       ? dc_fail(err, "%s", dc_json_string(out->json, "error"))
                       : dc_recording_open(&out->recording, recording, err);
    if (st != DC_OK) dc_outcome_release(out);
    DC_TRY(st);
    out->audit = dc_recording_next(out->recording, DC_RECORD_AUDIT, NULL);
    out->focus = out->audit ? out->audit + 1 : NULL;
    return DC_OK;
}

dc_status dc_outcome_check(const dc_outcome *o, int n_prompts, dc_error *err)
{
    if (o->outputs.n == 0 || o->outputs.n % n_prompts)
        return dc_fail(err, "the engine gave %d outputs for %d prompts", o->outputs.n, n_prompts);
    for (const dc_anomaly_record *a = NULL;
         o->recording && (a = dc_recording_next(o->recording, DC_RECORD_ANOMALY, a));)
        if (a->request >= o->outputs.n)
            return dc_fail(err, "the recording is about request %d, which has no output",
                           a->request);
    const json_t *violation = dc_json_at(o->json, "isolation.violation");
    if (!dc_json_at(violation, "tap")) return DC_OK;
    int tap = dc_json_int(violation, "tap"), request = dc_json_int(violation, "request"),
        n_taps = o->recording ? dc_recording_track(o->recording, 0).graph->taps.n : 0;
    if (tap >= 0 && tap < n_taps && request >= 0 && request < o->outputs.n) return DC_OK;
    return dc_fail(err,
                   "the probe blames a kernel at tap %d of request %d, which it did not record",
                   tap, request);
}

/* That replaces strings, from which the outputs borrow. */
void dc_outcome_hide_secrets(dc_outcome *o, const dc_strings *secrets)
{
    if (!secrets->n) return;
    dc_outputs_release(&o->outputs);
    dc_secrets_hide_in_json(o->json, secrets);
    o->outputs = dc_outputs_read(dc_json_at(o->json, "requests"));
}

void dc_outcome_drop_recording(dc_outcome *o)
{
    dc_recording_free(o->recording);
    o->recording = NULL;
    o->audit = o->focus = NULL;
}

void dc_outcome_drop_outputs(dc_outcome *o)
{
    dc_outcome_drop_recording(o);
    dc_outputs_release(&o->outputs);
    json_object_del(o->json, "requests");
}

void dc_outcome_release(dc_outcome *o)
{
    dc_outcome_drop_outputs(o);
    json_decref(o->json);
    *o = (dc_outcome){ 0 };
}
