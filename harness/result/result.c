#include "harness/result/result.h"

#include "base/version.h"

#include "base/file.h"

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
    json_object_set_new(
        result, "coverage",
        json_pack("{si si si s[]}", "outputs", 0, "tokens", 0, "rows", 0, "switched_off"));
    return result;
}

void dc_result_set_model(json_t *result, const char *name, const dc_inputs *inputs)
{
    const dc_model *model = inputs->model;
    json_object_set_new(result, "model",
                        json_pack("{so ss ss si si}", "name", dc_json_from_string(name), "sha256",
                                  inputs->model_hash.hex, "family",
                                  model->config.family->model_type, "layers",
                                  model->config.n_layers, "taps", model->graph.taps.n));
}

static json_t *describe_prompt(const dc_inputs *inputs, const dc_prompt *p)
{
    if (!p->given)
        return json_pack("{so si}", "text", dc_inputs_text(inputs, p->ids.at, p->ids.n), "tokens",
                         p->ids.n);
    if (json_is_string(p->given)) return json_pack("{sO sn}", "text", p->given, "tokens");
    json_t *messages = dc_given_messages(p->given),
           *json = json_pack(
               "{sO? sn sO}", "text",
               dc_json_at(json_array_get(messages, json_array_size(messages) - 1), "content"),
               "tokens", "messages", messages);
    json_object_update(json, p->given); /* its tools, if it has any */
    return json;
}

json_t *dc_result_new(const dc_scenario *scenario, const dc_inputs *inputs, const char *command)
{
    json_t *result = dc_result_blank(scenario->name, command, scenario->compare);
    for (int i = 0; i < scenario->notes.n; i++)
        dc_json_add_line(dc_json_at(result, "notes"), "%s", scenario->notes.at[i]);
    for (int i = 0; i < inputs->notes.n; i++)
        json_array_append_new(dc_json_at(result, "notes"),
                              dc_json_from_string(inputs->notes.at[i]));
    for (int i = 0; i < inputs->prompts.n; i++)
        json_array_append_new(dc_json_at(result, "prompts"),
                              describe_prompt(inputs, &inputs->prompts.at[i]));
    dc_json_extend(result, json_pack("{si s{ss so}}", "repeats", scenario->matrix.repeats, "golden",
                                     "status", scenario->golden ? "unchecked" : "none", "path",
                                     dc_json_from_string(scenario->golden)));

    if (inputs->model) dc_result_set_model(result, scenario->model->text, inputs);
    return result;
}

static void add_to(json_t *object, const char *key, long long amount)
{
    json_object_set_new(object, key,
                        json_integer((json_int_t)((uint64_t)dc_json_long(object, key) + amount)));
}

static json_t *object_in(json_t *parent, const char *key)
{
    if (!json_is_object(json_object_get(parent, key)))
        json_object_set_new(parent, key, json_object());
    return json_object_get(parent, key);
}

void dc_result_count(json_t *result, json_t *run, dc_coverage c)
{
    json_t *coverage = object_in(result, "coverage");
    add_to(result, "comparisons", c.n_outputs);
    add_to(coverage, "outputs", c.n_outputs);
    add_to(coverage, "tokens", c.n_tokens);
    add_to(coverage, "rows", c.n_rows);
    if (run) dc_result_count(run, NULL, c);
}

static void total_audit(json_t *result, const json_t *audit)
{
    json_t *total = object_in(result, "audit");
    add_to(total, "runs", 1);
    add_to(total, "violations", dc_json_int(audit, "violations"));
    for (int i = 0; i < DC_N_WORKS; i++) {
        const json_t *own = dc_json_at(dc_json_at(audit, "elements"), dc_work_names[i]);
        json_t *sum = object_in(object_in(total, "elements"), dc_work_names[i]);
        add_to(sum, "computed", dc_json_long(own, "computed"));
        add_to(sum, "judged", dc_json_long(own, "judged"));
    }
}

void dc_result_add_audit(json_t *result, json_t *run, const dc_audit_stats *stats)
{
    json_t *elements = json_object();
    int n_violations = 0;
    for (int op = 0; op < DC_N_OPS; op++)
        n_violations += stats->violations[op].n_elements > 0;
    for (int i = 0; i < DC_N_WORKS; i++)
        json_object_set_new(elements, dc_work_names[i],
                            json_pack("{sI sI}", "computed", (json_int_t)stats->n_computed[i],
                                      "judged", (json_int_t)stats->n_judged[i]));
    json_t *audit = json_pack("{so so si}", "elements", elements, "error_over_bound",
                              dc_json_rounded(stats->worst, 3), "violations", n_violations);
    total_audit(result, audit);
    if (dc_json_at(run, "audit"))
        add_to(dc_json_at(result, "audit"), "runs", -1); /* audited again, over more passes */
    json_object_set_new(run, "audit", audit);
}

void dc_result_total_run(json_t *result, const json_t *run)
{
    dc_result_count(result, NULL,
                    (dc_coverage){ dc_json_long(run, "comparisons"),
                                   dc_json_long(run, "coverage.tokens"),
                                   dc_json_long(run, "coverage.rows") });
    if (dc_json_at(run, "audit")) total_audit(result, dc_json_at(run, "audit"));
}

/* A setting that is off is left out, so one that only one side has is a change too. */
void dc_list_changes(json_t *changes, const char *prefix, json_t *was, json_t *is)
{
    json_t *keys = json_object(), *value;
    json_object_update(keys, was);
    json_object_update(keys, is);
    const char *key;
    json_object_foreach (keys, key, value) {
        json_t *old = json_object_get(was, key), *new = json_object_get(is, key);
        if (json_equal(old, new) ||
            (!old && (json_is_false(new) || dc_streq(json_string_value(new), "auto"))))
            continue;
        char *name = dc_format("%s%s%s", prefix, key, json_is_object(value) ? "." : "");
        if (json_is_object(value))
            dc_list_changes(changes, name, old, new);
        else
            json_array_append_new(changes,
                                  json_pack("{ss sO? sO?}", "key", name, "was", old, "is", new));
        free(name);
    }
    json_decref(keys);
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
