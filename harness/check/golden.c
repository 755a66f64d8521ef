#include "harness/check/golden.h"

#include "base/file.h"
#include "base/version.h"
#include "kernels/fingerprint.h"

#include <string.h>

enum { DIGEST_DIGITS = 16 };

static dc_hash prompt_hash(const dc_runner *r, int prompt)
{
    const dc_prompt *p = &r->inputs->prompts.at[prompt];
    if (!p->given) return dc_sha256(p->ids.at, p->ids.n * sizeof(int));
    char *text = json_dumps(p->given, JSON_COMPACT | JSON_SORT_KEYS | JSON_ENCODE_ANY);
    dc_hash hash = dc_sha256(text, strlen(text));
    free(text);
    return hash;
}

/* Another engine is known only by its kind, since its upgrades are what a golden is there to catch.
 */
static json_t *describe_model(const dc_runner *r)
{
    bool is_ours = r->scenario->target == DC_TARGET_ENGINE;
    return json_pack("{so ss}", "name",
                     dc_json_from_string(is_ours ? r->scenario->model->text
                                                 : dc_target_names[r->scenario->target]),
                     "sha256", is_ours ? r->inputs->model_hash.hex : "");
}

/* For each tap up to `token`, SHA-256 of its rows' fingerprints in the first pass, by prompt and
 * position. */
static json_t *tap_digests(const dc_runner *r, const dc_run *run)
{
    const dc_graph *graph = dc_runner_side(r, run, 0, 0).track.graph;
    json_t *digests = json_object();
    for (int tap = 0; graph && tap <= dc_graph_find_role(graph, DC_ROLE_CHOICE); tap++) {
        dc_digest *digest = dc_digest_sha256();
        for (int prompt = 0; prompt < r->inputs->prompts.n; prompt++) {
            dc_track track = dc_recording_track(run->outcome.recording, prompt);
            for (int position = 0; position < track.tokens.n; position++) {
                dc_row row = dc_track_row(&track, (dc_site){ tap, position });
                if (row.is_recorded)
                    dc_digest_add(digest, &row.fingerprint, sizeof row.fingerprint);
            }
        }
        dc_hash hash = dc_digest_finish(digest);
        json_object_set_new(digests, graph->taps.at[tap].name,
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

json_t *dc_golden_new(const dc_runner *r)
{
    return json_pack("{ss si si si ss so s[]}", "detcheck", "golden", "format", DC_GOLDEN_FORMAT,
                     "arithmetic", DC_ARITHMETIC_VERSION, "fingerprint", DC_FINGERPRINT_VERSION,
                     "version", DC_VERSION, "model", describe_model(r), "baselines");
}

void dc_golden_add(json_t *golden, dc_runner *r, const dc_run *baseline)
{
    static const char *const kept[] = { "output_ids",    "logprobs",       "tokens_sha256",
                                        "logits_sha256", "tensors_sha256", "text",
                                        "pieces" },
                             *const of_replies[] = { "finish", "margins", "top", "parts" };
    json_t *requests = json_array();
    for (int prompt = 0; prompt < r->inputs->prompts.n; prompt++) {
        dc_hash hash = prompt_hash(r, prompt);
        json_t *request = json_pack("{ss}", "prompt_sha256", hash.hex);
        const dc_output *output = dc_runner_output(r, baseline, 0, prompt);
        for (int i = 0; i < DC_COUNT(kept); i++)
            json_object_set(request, kept[i], dc_json_at(output->json, kept[i]));
        for (int i = 0; !r->target->can.record && i < DC_COUNT(of_replies); i++)
            json_object_set(request, of_replies[i], dc_json_at(output->json, of_replies[i]));
        json_array_append_new(requests, request);
    }
    json_array_append_new(dc_json_at(golden, "baselines"),
                          json_pack("{ss so sO so so}", "id", baseline->id, "settings",
                                    dc_scenario_settings_json(r->scenario, &baseline->settings),
                                    "environment", baseline->outcome.environment, "requests",
                                    requests, "taps", tap_digests(r, baseline)));
}

static const json_t *find_baseline(const json_t *golden, const char *id)
{
    size_t i;
    const json_t *entry;
    json_array_foreach (dc_json_at(golden, "baselines"), i, entry)
        if (dc_streq(dc_json_string(entry, "id"), id)) return entry;
    return NULL;
}

static bool is_whole(const dc_runner *r, const json_t *request, int prompt, int cut)
{
    if (!r->target->can.force || !r->inputs->model)
        return strlen(dc_json_string(request, "tokens_sha256")) == 64;
    const dc_config *config = &r->inputs->model->config;
    const json_t *ids = dc_json_at(request, "output_ids"), *id;
    size_t i;
    json_array_foreach (ids, i, id)
        if (!json_is_integer(id) || json_integer_value(id) < 0 ||
            json_integer_value(id) >= config->vocab)
            return false;
    int n_prompt = r->inputs->prompts.at[prompt].ids.n;
    return i > 0 && (cut ? DC_MIN(cut, n_prompt) : n_prompt) + i <= (size_t)config->context &&
           strlen(dc_json_string(request, "logits_sha256")) == 64;
}

static dc_status check_baseline(const dc_runner *r, const json_t *entry, const dc_run_spec *run,
                                dc_error *err)
{
    const json_t *requests = dc_json_at(entry, "requests");
    int n = r->inputs->prompts.n;
    if (!entry) return dc_fail(err, "has no baseline '%s'", run->id);
    if (json_array_size(requests) != (size_t)n)
        return dc_fail(err, "was made for other prompts: it has %zu, and the scenario has %d",
                       json_array_size(requests), n);
    for (int prompt = 0; prompt < n; prompt++) {
        const json_t *request = json_array_get(requests, prompt);
        dc_hash hash = prompt_hash(r, prompt);
        if (!dc_streq(dc_json_string(request, "prompt_sha256"), hash.hex))
            return dc_fail(err, "was made for other prompts: prompt %d has changed", prompt);
        if (!is_whole(r, request, prompt, run->settings.workload.length))
            return dc_fail(err, "is damaged: the output of prompt %d is not valid", prompt);
    }
    return DC_OK;
}

static dc_status check_fit(const dc_runner *r, const json_t *golden, dc_error *err)
{
    json_t *model = describe_model(r);
    bool is_same = json_equal(dc_json_at(golden, "model.sha256"), dc_json_at(model, "sha256"));
    if (!is_same)
        dc_error_set(err, "was made for another model: %s (%.12s), not %s (%.12s)",
                     dc_json_string(golden, "model.name"), dc_json_string(golden, "model.sha256"),
                     dc_json_string(model, "name"), dc_json_string(model, "sha256"));
    json_decref(model);
    if (!is_same) return DC_ERROR;
    for (int i = 0; i < r->scenario->matrix.runs.n; i++) {
        const dc_run_spec *run = &r->scenario->matrix.runs.at[i];
        if (run->against < 0) DC_TRY(check_baseline(r, find_baseline(golden, run->id), run, err));
    }
    return DC_OK;
}

dc_status dc_golden_load(json_t **out, const dc_runner *r, dc_error *err)
{
    const char *path = r->scenario->golden;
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
    else if (check_fit(r, *out, err) != DC_OK)
        st = dc_fail(err, "%s: this golden %s; --update-golden replaces it", path, err->message);
    if (st != DC_OK) json_decref(*out);
    if (st != DC_OK) *out = NULL;
    return st;
}

/* A digest covers all positions, so it can be compared only on the golden's own tokens. Where the
 * baseline chose others, it runs again with those forced. */
static const dc_tap *first_changed_tap(dc_runner *r, const json_t *entry, const dc_outputs *stored,
                                       const dc_run *run, bool same_tokens)
{
    if (!same_tokens) {
        dc_job job = dc_runner_job(r, run, 1);
        for (int i = 0; i < job.requests.n; i++)
            job.requests.at[i].forced = dc_ints_copy(&stored->at[i].ids);
        dc_run *replay = dc_runner_add_like(r, run, DC_REPLAY);
        dc_error err;
        if (dc_runner_launch(r, replay, &job, "following the golden's tokens in", &err) != DC_OK) {
            dc_result_note(r->result,
                           "the first tensor that differs from the golden could not be found: %s",
                           err.message);
            return NULL;
        }
        run = replay;
    }
    json_t *digests = tap_digests(r, run);
    const dc_graph *graph = dc_runner_side(r, run, 0, 0).track.graph;
    const dc_tap *first = NULL;
    for (int i = graph->taps.n - 1; i >= 0; i--) {
        const json_t *was = json_object_get(dc_json_at(entry, "taps"), graph->taps.at[i].name);
        if (was && !json_equal(was, json_object_get(digests, graph->taps.at[i].name)))
            first = &graph->taps.at[i];
    }
    json_decref(digests);
    return first;
}

static void report_mismatch(dc_runner *r, const json_t *entry, const dc_outputs *stored,
                            const dc_run *baseline, int prompt)
{
    bool same_tokens = true;
    for (int i = 0; i < stored->n; i++)
        same_tokens &=
            json_equal(dc_json_at(stored->at[i].json, "output_ids"),
                       dc_json_at(dc_runner_output(r, baseline, 0, i)->json, "output_ids"));
    json_t *changes = json_array(),
           *settings = dc_scenario_settings_json(r->scenario, &baseline->settings);
    dc_list_changes(changes, "", dc_json_at(entry, "settings"), settings);
    dc_list_changes(changes, "environment.", dc_json_at(entry, "environment"),
                    baseline->outcome.environment);
    json_decref(settings);
    const dc_tap *tap = r->target->can.record && r->target->can.force
                            ? first_changed_tap(r, entry, stored, baseline, same_tokens)
                            : NULL;
    int token = dc_first_other_token(&stored->at[prompt], dc_runner_output(r, baseline, 0, prompt));
    dc_json_extend(dc_json_at(r->result, "golden"),
                   json_pack("{ss ss si so ss? so so}", "status", "mismatch", "run", baseline->id,
                             "prompt", prompt, "token",
                             token < 0 ? json_null() : json_integer(token), "tensor",
                             tap ? tap->name : NULL, "layer",
                             tap && tap->layer >= 0 ? json_integer(tap->layer) : json_null(),
                             "changes", changes));
}

static dc_rule rule_for(const dc_runner *r, const dc_output *stored)
{
    return (dc_rule){ r->compare, dc_output_lacks(stored), r->inputs->tokenizer };
}

/* As a finding has it: the old text and the new, and how many outputs have changed. */
static void describe_outputs(dc_runner *r, const dc_output *was, const dc_output *is,
                             json_t *counts)
{
    dc_finding *f =
        dc_finding_new(DC_FOUND_DIFFERENCE, NULL, (dc_output_id){ 0 }, (dc_output_id){ 0 });
    dc_rule rule = rule_for(r, was);
    dc_outputs_describe(f, &rule, was, is);
    json_object_del(f->details, "runs");
    json_object_del(f->details, "plans");
    dc_json_extend(f->details, json_pack("{ss ss so}", "against", "the golden", "run", "now",
                                         "outputs", counts));
    json_object_set(dc_json_at(r->result, "golden"), "difference", f->details);
    dc_finding_free(f);
}

/* The prompt that is shown is the first that reads differently, or else the first that differs. */
void dc_golden_compare(json_t *golden, dc_runner *r, const dc_run *baseline)
{
    const json_t *entry = find_baseline(golden, baseline->id);
    dc_outputs stored = dc_outputs_read(dc_json_at(entry, "requests"));
    dc_coverage coverage = { 0 };
    int first = -1, shown = -1, n_differing = 0, n_reworded = 0;
    for (int prompt = stored.n - 1; prompt >= 0; prompt--) {
        const dc_output *was = &stored.at[prompt], *is = dc_runner_output(r, baseline, 0, prompt);
        dc_rule rule = rule_for(r, was);
        bool has_weakened =
            dc_output_offers(was) < dc_output_offers(is); /* it gave logprobs then, say */
        bool differs = has_weakened || dc_outputs_differ(&rule, was, is),
             is_reworded = differs && dc_outputs_read_differently(&rule, was, is);
        if (differs) first = prompt;
        if (is_reworded || (differs && !n_reworded)) shown = prompt;
        n_differing += differs;
        n_reworded += is_reworded;
        coverage.n_outputs += differs || !dc_output_is_void(is);
        coverage.n_tokens += DC_MAX(dc_output_length(is), 0);
    }
    dc_result_count(r->result, baseline->entry, coverage);
    if (first >= 0 && !dc_streq(dc_json_string(r->result, "golden.status"), "mismatch")) {
        describe_outputs(r, &stored.at[shown], dc_runner_output(r, baseline, 0, shown),
                         json_pack("{si si si si}", "compared", stored.n, "differing", n_differing,
                                   "reworded", n_reworded, "shown", shown));
        report_mismatch(r, entry, &stored, baseline, first);
    }
    dc_outputs_release(&stored);
}
