#include "harness/check/result.h"

#include "base/version.h"

#include "harness/check/golden.h"
#include "harness/check/outputs.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <sys/utsname.h>
#include <time.h>
#include <utf8proc.h>

#ifdef __clang__
#define COMPILER "clang " __clang_version__
#else
#define COMPILER "gcc " __VERSION__
#endif

/* The Unicode tables are listed because they decide how a text is tokenized. */
static json_t *host_environment(void)
{
    struct utsname system = { .sysname = "" };
    char unicode[32] = "";
    uname(&system);
    pcre2_config(PCRE2_CONFIG_UNICODE_VERSION, unicode);
    return json_pack("{sn sn sb ss ss so s{ss ss}}", "backend", "device", "simulated", false,
                     "detcheck", DC_VERSION, "compiler", COMPILER, "system",
                     json_sprintf("%s %s %s", system.sysname, system.release, system.machine),
                     "unicode", "pcre2", unicode, "utf8proc", utf8proc_unicode_version());
}

json_t *dc_result_blank(const char *name, const char *command, dc_compare compare)
{
    char started[32];
    struct tm now;
    strftime(started, sizeof started, "%Y-%m-%dT%H:%M:%SZ",
             gmtime_r(&(time_t){ time(NULL) }, &now));
    json_t *result =
        json_pack("{si so sn sn ss sf si si s[] s[] sn}", "format", DC_RESULT_FORMAT, "scenario",
                  dc_json_from_string(name), "verdict", "exit_status", "compared",
                  dc_compare_names[compare.on], "tolerance", compare.tolerance, "comparisons", 0,
                  "repeats", 1, "errors", "notes", "expect");
    dc_json_extend(result,
                   json_pack("{s{ss sn} so ss sf so sn s[] s[] s[] s[]}", "golden", "status",
                             "none", "path", "command", dc_json_from_string(command), "started",
                             started, "seconds", 0.0, "environment", host_environment(), "model",
                             "findings", "controls", "prompts", "runs"));
    return result;
}

void dc_result_set_model(json_t *result, const char *name, const dc_subject *subject)
{
    const dc_model *model = subject->model;
    json_object_set_new(result, "model",
                        json_pack("{so ss ss si si}", "name", dc_json_from_string(name), "sha256",
                                  subject->model_hash.hex, "family",
                                  model->config.family->model_type, "layers",
                                  model->config.n_layers, "taps", model->graph.taps.n));
}

static json_t *describe_prompt(const dc_subject *subject, const dc_prompt *p)
{
    if (!p->given)
        return json_pack("{so si}", "text", dc_subject_text(subject, p->ids.at, p->ids.n), "tokens",
                         p->ids.n);
    if (json_is_string(p->given)) return json_pack("{sO sn}", "text", p->given, "tokens");
    return json_pack("{sO? sn sO}", "text",
                     dc_json_at(json_array_get(p->given, json_array_size(p->given) - 1), "content"),
                     "tokens", "messages", p->given);
}

json_t *dc_result_new(const dc_scenario *scenario, const dc_subject *subject, const char *command)
{
    json_t *result = dc_result_blank(scenario->name, command, scenario->compare);
    for (int i = 0; i < scenario->notes.n; i++)
        dc_json_add_line(dc_json_at(result, "notes"), "%s", scenario->notes.at[i]);
    for (int i = 0; i < subject->notes.n; i++)
        json_array_append_new(dc_json_at(result, "notes"),
                              dc_json_from_string(subject->notes.at[i]));
    for (int i = 0; i < subject->prompts.n; i++)
        json_array_append_new(dc_json_at(result, "prompts"),
                              describe_prompt(subject, &subject->prompts.at[i]));
    dc_json_extend(result, json_pack("{si s{ss so}}", "repeats", scenario->matrix.repeats, "golden",
                                     "status", scenario->golden ? "unchecked" : "none", "path",
                                     dc_json_from_string(scenario->golden)));

    if (subject->model) dc_result_set_model(result, scenario->model->text, subject);
    return result;
}

void dc_result_add_run(dc_session *s, dc_run *run, const char *against, const char *axis)
{
    run->json = json_pack("{ss ss? ss? ss so sn s[]}", "id", run->id, "against", against, "axis",
                          axis, "status", "skipped", "settings",
                          dc_run_settings_json(s, run->settings), "observed", "requests");
    json_array_append_new(dc_json_at(s->result, "runs"), run->json);
}

/* The passes of one prompt, grouped by equal logits. */
static json_t *group_passes(const dc_session *s, dc_output output)
{
    json_t *by_hash = json_object(), *groups = json_array();
    for (; dc_output_json(s, output); output.pass++) {
        const json_t *request = dc_output_json(s, output);
        char *key =
            dc_format("%s%s", dc_request_hash(request), dc_json_string(request, "tokens_sha256"));
        if (!json_object_get(by_hash, key)) {
            json_object_set_new(by_hash, key, dc_hash_group_new(request, "passes"));
            json_array_append(groups, json_object_get(by_hash, key));
        }
        json_array_append_new(dc_json_at(json_object_get(by_hash, key), "passes"),
                              json_integer(output.pass));
        free(key);
    }
    json_decref(by_hash);
    return groups;
}

/* For each prompt with copies, how many different outputs they gave in all passes. */
static json_t *count_distinct(const dc_session *s, const dc_run *run)
{
    const dc_prompts *prompts = &s->subject->prompts;
    json_t *counts = json_array();
    for (int first = 0, end; first < prompts->n; first = end) {
        json_t *tokens = json_object(), *logits = json_object();
        for (end = first; end < prompts->n && prompts->at[end].original == first; end++) {
            for (dc_output output = { run, 0, end }; dc_output_json(s, output); output.pass++) {
                json_object_set_new(tokens,
                                    dc_json_string(dc_output_json(s, output), "tokens_sha256"),
                                    json_null());
                json_object_set_new(logits, dc_request_hash(dc_output_json(s, output)),
                                    json_null());
            }
        }
        if (end > first + 1)
            json_array_append_new(counts,
                                  json_pack("{si si si si}", "prompt", first, "outputs",
                                            (end - first) * s->scenario->matrix.repeats,
                                            "distinct_tokens", (int)json_object_size(tokens),
                                            "distinct_logits", (int)json_object_size(logits)));
        json_decref(tokens);
        json_decref(logits);
    }
    return counts;
}

/* An output that ends in at least 24 tokens, and four rounds, of one short cycle. */
static void note_loop(dc_session *s, json_t *request, const dc_ints *ids)
{
    for (int period = 1; period <= 16 && period < ids->n; period++) {
        int start = ids->n - period;
        while (start > 0 && ids->at[start - 1] == ids->at[start - 1 + period])
            start--;
        if (ids->n - start < DC_MAX(24, 4 * period)) continue;
        json_object_set_new(request, "loop",
                            json_pack("{si si}", "start", start, "period", period));
        dc_session_note(s, "an output of prompt %d degenerates into a loop",
                        s->subject->prompts.at[dc_json_int(request, "prompt")].original);
        return;
    }
}

static void add_to(json_t *object, const char *key, long long amount)
{
    json_object_set_new(object, key,
                        json_integer((json_int_t)((uint64_t)dc_json_long(object, key) + amount)));
}

void dc_result_count(json_t *result_or_run, long long n_comparisons)
{
    add_to(result_or_run, "comparisons", n_comparisons);
}

void dc_result_total_audit(json_t *result, const json_t *audit)
{
    if (!dc_json_at(result, "audit"))
        json_object_set_new(result, "audit",
                            json_pack("{si si s{}}", "runs", 0, "violations", 0, "elements"));
    json_t *total = dc_json_at(result, "audit"), *elements = dc_json_at(total, "elements");
    add_to(total, "runs", 1);
    add_to(total, "violations", dc_json_int(audit, "violations"));
    for (int i = 0; i < DC_N_WORKS; i++) {
        const json_t *own = dc_json_at(dc_json_at(audit, "elements"), dc_work_names[i]);
        if (!dc_json_at(elements, dc_work_names[i]))
            json_object_set_new(elements, dc_work_names[i], json_object());
        add_to(dc_json_at(elements, dc_work_names[i]), "computed", dc_json_long(own, "computed"));
        add_to(dc_json_at(elements, dc_work_names[i]), "judged", dc_json_long(own, "judged"));
    }
}

void dc_result_add_audit(json_t *result, json_t *run, const json_t *ledger)
{
    json_t *elements = json_object();
    for (int i = 0; i < DC_N_WORKS; i++)
        json_object_set_new(elements, dc_work_names[i],
                            json_pack("{sO sO}", "computed",
                                      dc_json_at(dc_json_at(ledger, "computed"), dc_work_names[i]),
                                      "judged",
                                      dc_json_at(dc_json_at(ledger, "judged"), dc_work_names[i])));
    json_t *audit = json_pack("{so so si}", "elements", elements, "error_over_bound",
                              dc_json_rounded(dc_json_number(ledger, "worst"), 3), "violations",
                              (int)json_object_size(dc_json_at(ledger, "violations")));
    dc_result_total_audit(result, audit);
    if (dc_json_at(run, "audit"))
        add_to(dc_json_at(result, "audit"), "runs", -1); /* audited again, over more passes */
    json_object_set_new(run, "audit", audit);
}

void dc_result_add_outputs(dc_session *s, const dc_run *run)
{
    json_t *environment = dc_json_at(s->result, "environment"),
           *own = dc_json_at(run->outcome.json, "environment");
    if (!dc_json_at(environment, "backend")) {
        json_object_update(environment, own);
        const char *reason = s->scenario->why_cpu
                                 ? s->scenario->why_cpu
                                 : dc_json_string(run->outcome.json, "backend_reason");
        if (*reason) json_object_set_new(environment, "backend_reason", json_string(reason));
    }
    json_object_update_missing(environment, own); /* libraries that only this run opened */
    size_t i;
    const json_t *note;
    json_array_foreach (dc_json_at(run->outcome.json, "notes"), i, note)
        dc_session_note(s, "%s", json_string_value(note));
    if (dc_json_bool(own, "simulated")) json_object_set_new(environment, "simulated", json_true());
    json_object_set(run->json, "observed", dc_json_at(run->outcome.json, "observed"));
    if (dc_json_at(run->outcome.json, "audit"))
        dc_result_add_audit(s->result, run->json, dc_json_at(run->outcome.json, "audit"));
    json_object_set_new(run->json, "copies", count_distinct(s, run));
    if (dc_starts_with(dc_json_string(run->json, "observed.tactics"), "scripted"))
        dc_session_note(
            s, "tactics were timed by a scripted clock (engine.tuning.clock), not by a real one");

    const json_t *first_run =
        dc_json_at(json_array_get(dc_json_at(s->result, "runs"), 0), "requests");
    for (dc_output output = { run, 0, 0 }; output.prompt < s->subject->prompts.n; output.prompt++) {
        const dc_ints *prompt = &s->subject->prompts.at[output.prompt].ids;
        int n_prompt = dc_output_prompt_length(s, output);
        json_t *shared = dc_json_at(json_array_get(first_run, output.prompt),
                                    "prompt_ids"); /* held once, for all runs */
        json_t *request = json_pack("{si so}", "prompt", output.prompt, "prompt_ids",
                                    !prompt->n ? json_null()
                                    : json_array_size(shared) == (size_t)n_prompt
                                        ? json_incref(shared)
                                        : dc_json_from_ints(prompt->at, n_prompt));
        json_object_update(request, dc_output_json(s, output));
        dc_ints ids = dc_json_to_ints(dc_json_at(request, "output_ids"));
        if (!dc_json_at(request, "text"))
            json_object_set_new(request, "text", dc_subject_text(s->subject, ids.at, ids.n));
        json_t *unshown = json_pack("{sn sn sn}", "output_ids", "logprobs", "logits_sha256");
        json_object_update_missing(request, unshown);
        json_decref(unshown);
        json_object_del(request, "trace");
        json_object_del(request, "positions");
        if (s->scenario->matrix.repeats > 1)
            json_object_set_new(request, "repeats", group_passes(s, output));
        note_loop(s, request, &ids);
        json_array_append_new(dc_json_at(run->json, "requests"), request);
        free(ids.at);
    }
}

dc_status dc_result_load(json_t **out, const char *path, dc_error *err)
{
    char *file = dc_path_is_folder(path) ? dc_path_resolve(path, "result.json") : dc_strdup(path);
    dc_status st = dc_json_load(out, file, JSON_ALLOW_NUL, err);
    int format = dc_json_int(*out, "format");
    if (st == DC_OK && format > DC_RESULT_FORMAT && !dc_json_at(*out, "detcheck"))
        st = dc_fail(err, "%s: this result has a newer format than detcheck " DC_VERSION " reads",
                     file);
    else if (st == DC_OK &&
             (format < 1 || !json_is_array(dc_json_at(*out, "runs")) ||
              !json_is_array(dc_json_at(*out, "findings")) ||
              !json_is_array(dc_json_at(*out, "prompts")) || !*dc_json_string(*out, "verdict")))
        st = dc_fail(err, "%s: this is not a result", file);
    if (st != DC_OK) json_decref(*out);
    if (st != DC_OK) *out = NULL;
    free(file);
    return st;
}
