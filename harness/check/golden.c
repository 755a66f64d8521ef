#include "harness/check/golden.h"

#include "base/version.h"
#include "harness/check/compare.h"
#include "kernels/fingerprint.h"

#include <string.h>

enum { DIGEST_DIGITS = 16 };

json_t *dc_run_settings_json(const dc_session *s, const dc_settings *settings)
{
    json_t *json = s->subject->model ? dc_settings_to_json(settings, "engine")
                                     : json_pack("{si}", "batch", settings->engine.batch);
    if (settings->vars.n) json_object_set_new(json, "vars", dc_vars_to_json(&settings->vars));
    json_object_del(json, "timeout");
    dc_json_extend(json, dc_settings_to_json(settings, "workload"));
    json_object_set_new(json, "generate", dc_settings_to_json(settings, "generate"));
    return json;
}

static dc_hash prompt_hash(const dc_session *s, int prompt)
{
    const dc_prompt *p = &s->subject->prompts.at[prompt];
    if (!p->given) return dc_sha256(p->ids.at, p->ids.n * sizeof(int));
    char *text = json_dumps(p->given, JSON_COMPACT | JSON_SORT_KEYS | JSON_ENCODE_ANY);
    dc_hash hash = dc_sha256(text, strlen(text));
    free(text);
    return hash;
}

/* Another engine is known only by its kind, since its upgrades are what a golden is there to catch.
 */
static const char *model_name(const dc_session *s)
{
    return s->subject->model ? s->scenario->model->text : dc_target_names[s->scenario->target];
}

/* For each tap up to `token`, SHA-256 of its rows' fingerprints in the first pass, by prompt and
 * position. */
static json_t *tap_digests(const dc_session *s, const dc_recording *recording)
{
    const dc_graph *taps = recording ? &s->subject->model->graph : NULL;
    json_t *digests = json_object();
    for (int tap = 0; taps && tap <= dc_graph_find_role(taps, DC_ROLE_CHOICE); tap++) {
        dc_digest *digest = dc_digest_sha256();
        for (dc_track track = { recording, 0 }; track.request < s->subject->prompts.n;
             track.request++) {
            for (int position = 0; position < dc_track_length(track); position++) {
                dc_cell cell = dc_track_cell(track, (dc_site){ tap, position });
                if (cell.recorded)
                    dc_digest_add(digest, &cell.fingerprint, sizeof cell.fingerprint);
            }
        }
        dc_hash hash = dc_digest_finish(digest);
        json_object_set_new(digests, taps->taps.at[tap].name,
                            json_stringn(hash.hex, DIGEST_DIGITS));
    }
    return digests;
}

/* Even a damaged one starts with its key. Our other files have that too, but with another value. */
static bool looks_like_a_golden(const dc_mapping *file, const char *path)
{
    static const char key[] = "\"detcheck\"";
    json_t *json;
    if (dc_json_load(&json, path, 0, &(dc_error){ "" }) != DC_OK)
        return memmem(file->bytes, DC_MIN(file->size, 100), key, strlen(key));
    bool is_golden = dc_streq(dc_json_string(json, "detcheck"), "golden");
    json_decref(json);
    return is_golden;
}

dc_status dc_golden_check_replaceable(const char *path, dc_error *err)
{
    dc_mapping file;
    dc_status st = dc_file_map(&file, path, err);
    if (st == DC_OK && file.size && !looks_like_a_golden(&file, path))
        st = dc_fail(err, "%s is not a golden, so it is not replaced; remove it first", path);
    dc_file_unmap(&file);
    return st == DC_NOT_FOUND ? DC_OK : st;
}

json_t *dc_golden_new(const dc_session *s)
{
    return json_pack("{ss si si si ss s{so ss} s[]}", "detcheck", "golden", "format",
                     DC_GOLDEN_FORMAT, "arithmetic", DC_ARITHMETIC_VERSION, "fingerprint",
                     DC_FINGERPRINT_VERSION, "version", DC_VERSION, "model", "name",
                     dc_json_from_string(model_name(s)), "sha256", s->subject->model_hash.hex,
                     "baselines");
}

void dc_golden_add(json_t *golden, const dc_session *s, const dc_run *baseline)
{
    static const char *const kept[] = { "output_ids",    "logprobs",       "tokens_sha256",
                                        "logits_sha256", "tensors_sha256", "text",
                                        "pieces" };
    json_t *requests = json_array();
    for (int prompt = 0; prompt < s->subject->prompts.n; prompt++) {
        dc_hash hash = prompt_hash(s, prompt);
        json_t *request = json_pack("{ss}", "prompt_sha256", hash.hex);
        for (int i = 0; i < DC_COUNT(kept); i++) {
            json_t *value =
                dc_json_at(dc_output_json(s, (dc_output){ baseline, 0, prompt }), kept[i]);
            if (value) json_object_set(request, kept[i], value);
        }
        json_array_append_new(requests, request);
    }
    json_array_append_new(dc_json_at(golden, "baselines"),
                          json_pack("{ss so sO so so}", "id", baseline->id, "settings",
                                    dc_run_settings_json(s, baseline->settings), "environment",
                                    dc_json_at(baseline->outcome.json, "environment"), "requests",
                                    requests, "taps", tap_digests(s, baseline->outcome.recording)));
}

static const json_t *find_baseline(const json_t *golden, const char *id)
{
    size_t i;
    const json_t *entry;
    json_array_foreach (dc_json_at(golden, "baselines"), i, entry)
        if (dc_streq(dc_json_string(entry, "id"), id)) return entry;
    return NULL;
}

static bool is_whole(const dc_session *s, const json_t *request, int prompt, int cut)
{
    if (!s->subject->model) return strlen(dc_json_string(request, "tokens_sha256")) == 64;
    const dc_config *config = &s->subject->model->config;
    const json_t *ids = dc_json_at(request, "output_ids"), *id;
    size_t i;
    json_array_foreach (ids, i, id)
        if (!json_is_integer(id) || json_integer_value(id) < 0 ||
            json_integer_value(id) >= config->vocab)
            return false;
    int n_prompt = s->subject->prompts.at[prompt].ids.n;
    return i > 0 && (cut ? DC_MIN(cut, n_prompt) : n_prompt) + i <= (size_t)config->context &&
           strlen(dc_json_string(request, "logits_sha256")) == 64;
}

static dc_status check_baseline(const dc_session *s, const json_t *entry, const dc_run_spec *run,
                                dc_error *err)
{
    const json_t *requests = dc_json_at(entry, "requests");
    int n = s->subject->prompts.n;
    if (!entry) return dc_fail(err, "has no baseline '%s'", run->id);
    if (json_array_size(requests) != (size_t)n)
        return dc_fail(err, "was made for other prompts: it has %zu, and the scenario has %d",
                       json_array_size(requests), n);
    for (int prompt = 0; prompt < n; prompt++) {
        const json_t *request = json_array_get(requests, prompt);
        dc_hash hash = prompt_hash(s, prompt);
        if (!dc_streq(dc_json_string(request, "prompt_sha256"), hash.hex))
            return dc_fail(err, "was made for other prompts: prompt %d has changed", prompt);
        if (!is_whole(s, request, prompt, run->settings.workload.length))
            return dc_fail(err, "is damaged: the output of prompt %d is not valid", prompt);
    }
    return DC_OK;
}

static dc_status check_fit(const dc_session *s, const json_t *golden, dc_error *err)
{
    if (!dc_streq(dc_json_string(golden, "model.sha256"), s->subject->model_hash.hex))
        return dc_fail(err, "was made for another model: %s (%.12s), not %s (%.12s)",
                       dc_json_string(golden, "model.name"), dc_json_string(golden, "model.sha256"),
                       model_name(s), s->subject->model_hash.hex);
    for (int i = 0; i < s->scenario->matrix.runs.n; i++) {
        const dc_run_spec *run = &s->scenario->matrix.runs.at[i];
        if (run->against < 0) DC_TRY(check_baseline(s, find_baseline(golden, run->id), run, err));
    }
    return DC_OK;
}

dc_status dc_golden_load(json_t **out, const dc_session *s, dc_error *err)
{
    const char *path = s->scenario->golden;
    dc_status st = dc_json_load(out, path, JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, err);
    if (st == DC_NOT_FOUND)
        dc_error_set(err, "%s: the golden is missing; --update-golden writes it", path);
    DC_TRY(st);
    int format = dc_json_int(*out, "format");
    if (!dc_streq(dc_json_string(*out, "detcheck"), "golden") || format < 1)
        st = dc_fail(err, "%s: this is not a golden", path);
    else if (format > DC_GOLDEN_FORMAT || dc_json_int(*out, "arithmetic") > DC_ARITHMETIC_VERSION ||
             dc_json_int(*out, "fingerprint") > DC_FINGERPRINT_VERSION)
        st = dc_fail(err,
                     "%s: this golden has a newer format than detcheck " DC_VERSION
                     " reads; it was made by %s",
                     path, dc_json_string(*out, "version"));
    else if (check_fit(s, *out, err) != DC_OK)
        st = dc_fail(err, "%s: this golden %s; --update-golden replaces it", path, err->message);
    if (st != DC_OK) json_decref(*out);
    if (st != DC_OK) *out = NULL;
    return st;
}

/* A digest covers all positions, so it can be compared only on the golden's own tokens. Where the
 * baseline chose others, it runs again with those forced. */
static const dc_tap *first_changed_tap(dc_session *s, const json_t *entry, const dc_run *baseline,
                                       bool same_tokens)
{
    dc_outcome replay = { 0 };
    if (!same_tokens) {
        dc_job job = dc_session_job(s, baseline, 1);
        for (int i = 0; i < job.requests.n; i++)
            job.requests.at[i].forced = dc_json_to_ints(
                dc_json_at(json_array_get(dc_json_at(entry, "requests"), i), "output_ids"));
        dc_error err;
        if (dc_session_run(&replay, s, &job, "following the golden's tokens in", baseline->id,
                           &err) != DC_OK) {
            dc_session_note(s, "the first tensor that left the golden could not be found: %s",
                            err.message);
            return NULL;
        }
    }
    json_t *digests = tap_digests(s, same_tokens ? baseline->outcome.recording : replay.recording);
    const dc_graph *taps = &s->subject->model->graph;
    const dc_tap *first = NULL;
    for (int i = taps->taps.n - 1; i >= 0; i--) {
        const json_t *stored = json_object_get(dc_json_at(entry, "taps"), taps->taps.at[i].name);
        if (stored && !json_equal(stored, json_object_get(digests, taps->taps.at[i].name)))
            first = &taps->taps.at[i];
    }
    json_decref(digests);
    dc_outcome_release(&replay);
    return first;
}

json_t *dc_golden_compare(dc_session *s, const json_t *golden, const dc_run *baseline)
{
    const json_t *entry = find_baseline(golden, baseline->id);
    int first = -1, token = -1;
    bool same_tokens = true;
    for (int prompt = s->subject->prompts.n - 1; prompt >= 0; prompt--) {
        const json_t *was = json_array_get(dc_json_at(entry, "requests"), prompt);
        const json_t *is = dc_output_json(s, (dc_output){ baseline, 0, prompt });
        same_tokens =
            same_tokens && json_equal(dc_json_at(was, "output_ids"), dc_json_at(is, "output_ids"));
        bool has_weakened =
            dc_request_offers(was) < dc_request_offers(is); /* it gave logprobs then, say */
        if (!has_weakened && !dc_requests_differ(s, was, is)) continue;
        first = prompt;
        token = dc_first_other_token(was, is);
    }
    if (first < 0) return NULL;

    json_t *changes = json_array(), *settings = dc_run_settings_json(s, baseline->settings);
    dc_list_changes(changes, "", dc_json_at(entry, "settings"), settings);
    dc_list_changes(changes, "environment.", dc_json_at(entry, "environment"),
                    dc_json_at(baseline->outcome.json, "environment"));
    json_decref(settings);
    const dc_tap *tap =
        s->subject->model ? first_changed_tap(s, entry, baseline, same_tokens) : NULL;
    return json_pack(
        "{ss si so ss? so so}", "run", baseline->id, "prompt", first, "token",
        token < 0 ? json_null() : json_integer(token), "tensor", tap ? tap->name : NULL, "layer",
        tap && tap->layer >= 0 ? json_integer(tap->layer) : json_null(), "changes", changes);
}
