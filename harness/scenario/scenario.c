#include "harness/scenario/scenario.h"

#include "base/file.h"
#include "base/text_file.h"
#include "harness/scenario/foreign.h"
#include "harness/scenario/overrides.h"
#include "harness/scenario/probing.h"
#include "harness/scenario/yaml.h"

#include <string.h>

const char *const dc_compare_names[] = { "logits", "logprobs", "tokens", "text", NULL };

const char *const dc_target_names[] = { "engine", "server", "command", "torch", NULL };

static dc_status read_root(dc_node **root, dc_scenario *s, const dc_text *text,
                           const dc_strings *sets, dc_error *err)
{
    static const char *const keys[] = { "name",    "model",     "engine",  "server",   "command",
                                        "vars",    "reference", "prompts", "generate", "vary",
                                        "combine", "each",      "compare", "audit",    "diagnose",
                                        "golden",  "expect",    "torch",   "optional", NULL };
    DC_TRY(dc_yaml_parse(root, &s->document, text->bytes, text->size, s->path, true, err));
    if (dc_node_is_null(*root)) return dc_fail(err, "%s: the file is empty", s->path);
    DC_TRY(dc_node_check_keys(*root, "a scenario", keys, err));
    for (int i = 0; sets && i < sets->n; i++)
        DC_TRY(dc_override_apply(root, &s->document, sets->at[i], err));
    return dc_node_check_keys(*root, "a scenario", keys, err);
}

/* It names the report's folder. */
static dc_status read_name(dc_scenario *s, const dc_node *node, dc_error *err)
{
    const char *name = NULL;
    DC_TRY(dc_node_string(&name, node, "name", err));
    if (name && (strchr(name, '/') || name[0] == '.'))
        return dc_node_fail(err, node, "name cannot hold a slash or start with a dot");
    s->name = name ? dc_strdup(name) : dc_path_stem(s->path);
    return DC_OK;
}

static dc_status read_compare(dc_compare *out, const dc_node *node, dc_error *err)
{
    static const char *const keys[] = { "on", "tolerance", "allow_rounding", NULL };
    out->is_given = node && (node->kind == DC_NODE_SCALAR || dc_node_get(node, "on"));
    if (node && node->kind == DC_NODE_SCALAR)
        return dc_node_choice(&out->on, node, "compare", dc_compare_names, err);
    DC_TRY(dc_node_check_keys(node, "compare", keys, err));
    DC_TRY(dc_node_bool(&out->allows_rounding, dc_node_get(node, "allow_rounding"),
                        "compare.allow_rounding", err));
    const dc_node *tolerance = dc_node_get(node, "tolerance");
    DC_TRY(dc_node_number(&out->tolerance, tolerance, "compare.tolerance", 0, 1000, err));
    out->is_given |= out->tolerance > 0;
    out->on = out->tolerance > 0 ? DC_ON_LOGPROBS : DC_ON_LOGITS;
    DC_TRY(dc_node_choice(&out->on, dc_node_get(node, "on"), "compare.on", dc_compare_names, err));
    if (out->tolerance > 0 && out->on != DC_ON_LOGPROBS)
        return dc_node_fail(err, tolerance,
                            "a tolerance applies to logprobs only; %s are compared exactly",
                            dc_compare_names[out->on]);
    return DC_OK;
}

static dc_status read_diagnose(dc_diagnosis *out, const dc_node *node, dc_error *err)
{
    static const char *const keys[] = { "audit",  "fix",      "threshold", "shrink",
                                        "budget", "coverage", "remedies",  NULL };
    bool *steps[] = { &out->audit, &out->fix, &out->threshold, &out->shrink }, is_on = true;
    bool is_flag = node && node->kind == DC_NODE_SCALAR;
    DC_TRY(is_flag ? dc_node_bool(&is_on, node, "diagnose", err)
                   : dc_node_check_keys(node, "diagnose", keys, err));
    for (int i = 0; i < DC_COUNT(steps); i++) {
        *steps[i] = is_on;
        DC_TRY(dc_node_bool(steps[i], dc_node_get(node, keys[i]), keys[i], err));
    }
    out->remedies = dc_node_get(node, "remedies");
    DC_TRY(dc_node_number(&out->budget, dc_node_get(node, "budget"), "diagnose.budget", 0.001, 1e7,
                          err));
    return dc_node_number(&out->coverage, dc_node_get(node, "coverage"), "diagnose.coverage", 1e-6,
                          1, err);
}

static dc_status check_choices(const dc_node *node, const char *what, const char *const *names,
                               dc_error *err)
{
    for (int i = 0; i < dc_node_count(node); i++)
        DC_TRY(dc_node_choice(&(int){ 0 }, dc_node_at(node, i), what, names, err));
    return DC_OK;
}

static dc_status check_axes(const dc_node *node, const char *what, dc_error *err)
{
    static const char *const others[] = { "restarts", "repeats", "copies", "reference", NULL };
    for (int i = 0; i < dc_node_count(node); i++) {
        const dc_node *name = dc_node_at(node, i);
        if (!dc_setting_find(name->text) && dc_name_index(others, name->text) < 0)
            return dc_node_fail(err, name, "%s: there is no axis '%.60s'", what, name->text);
    }
    return DC_OK;
}

static dc_status read_expect(json_t **out, const dc_node *node, dc_error *err)
{
    static const char *const verdicts[] = { "identical", "diverged", NULL };
    static const char *const classes[] = { "reordering", "bug", "sampling", "unknown", NULL };
    static const char *const keys[] = { "verdict",   "kind",     "axis",   "class", "op",  "tensor",
                                        "layer",     "position", "prompt", "rank",  "run", "side",
                                        "threshold", "fix",      "module", NULL };
    bool is_map = node && node->kind == DC_NODE_MAP;
    const dc_node *given = is_map ? dc_node_get(node, "verdict") : node;
    bool describes_findings = is_map && node->keys.n > (given != NULL);
    int verdict = describes_findings;
    if (is_map) DC_TRY(dc_node_check_keys(node, "expect", keys, err));
    DC_TRY(dc_node_choice(&verdict, given, "expect", verdicts, err));
    DC_TRY(check_axes(dc_node_get(node, "axis"), "expect.axis", err));
    DC_TRY(check_choices(dc_node_get(node, "class"), "expect.class", classes, err));
    DC_TRY(check_choices(dc_node_get(node, "op"), "expect.op", dc_op_names, err));
    if (describes_findings && !verdict)
        return dc_node_fail(err, node, "an identical result has no findings to describe");
    *out = is_map ? dc_node_to_json(node) : json_object();
    json_object_set_new(*out, "verdict", json_string(verdicts[verdict]));
    return DC_OK;
}

/* Threads and instruction sets mean nothing to a GPU, so a scenario that sets them is about the
 * CPU. */
static void settle_backend(dc_scenario *s)
{
    dc_run_spec *runs = s->matrix.runs.at;
    bool is_about_cpu = false;
    for (int i = 0; i < s->matrix.runs.n; i++)
        is_about_cpu |= runs[i].settings.engine.threads || runs[i].settings.engine.isa;
    if (is_about_cpu && runs[0].settings.engine.backend == DC_BACKEND_AUTO)
        s->why_cpu = "the scenario sets threads or isa";
    for (int i = 0; is_about_cpu && i < s->matrix.runs.n; i++)
        if (runs[i].settings.engine.backend == DC_BACKEND_AUTO)
            runs[i].settings.engine.backend = DC_BACKEND_CPU;
}

static dc_status substitute_vars(dc_node **root, dc_document *document, const dc_vars *vars,
                                 dc_error *err)
{
    static const char *const kept[] = { "report", NULL };
    for (const char *const *key = dc_keys_with_vars; vars->n && *key; key++) {
        dc_node *value;
        DC_TRY(dc_vars_substitute(&value, document, dc_node_get(*root, *key), vars, kept, err));
        if (value) *root = dc_override_key(document, *root, *key, value);
    }
    return DC_OK;
}

static dc_status read_target(dc_scenario *s, const dc_node *root, dc_error *err)
{
    const dc_node *server = dc_node_get(root, "server"), *command = dc_node_get(root, "command");
    s->model = dc_node_get(root, "model");
    s->launch = server ? server : command;
    s->target = server ? DC_TARGET_SERVER : command ? DC_TARGET_COMMAND : DC_TARGET_ENGINE;
    const dc_node *torch = dc_node_get(root, "torch");
    if (torch && (s->model || s->launch))
        return dc_node_fail(err, torch, "a scenario has one of model, torch, server and command%s",
                            s->model ? "; a PyTorch model's name goes under torch" : "");
    if (torch) s->target = DC_TARGET_TORCH;
    if (!torch && !s->model && !s->launch)
        return dc_fail(err,
                       "%s: a scenario needs a model, such as 'model: builtin:tiny-llama', or "
                       "torch, a server or a command",
                       s->path);
    if (s->launch && (s->model || (server && command)))
        return dc_node_fail(err, s->launch, "a scenario has one of model, server and command%s",
                            !s->model ? ""
                            : server  ? "; a server's own name for its model goes under server"
                                      : "; a model to audit its traces against goes under command");
    if (command) s->model = dc_node_get(command, "model");
    return dc_node_string(&(const char *){ NULL }, s->model, "model", err);
}

static dc_status read_path(char **out, const dc_scenario *s, const dc_node *node, const char *what,
                           dc_error *err)
{
    const char *name = NULL;
    DC_TRY(dc_node_string(&name, node, what, err));
    if (name) *out = dc_path_resolve(s->folder, name);
    return DC_OK;
}

static dc_status read_reference(dc_scenario *s, const dc_node *node, dc_error *err)
{
    static const char *const keys[] = { "path", "allow_rounding", "limits", NULL };
    if (!node || node->kind != DC_NODE_MAP)
        return read_path(&s->reference, s, node, "reference", err);
    DC_TRY(dc_node_check_keys(node, "reference", keys, err));
    if (!dc_node_get(node, "path")) return dc_node_fail(err, node, "reference needs a path");
    DC_TRY(dc_node_bool(&s->reference_may_round, dc_node_get(node, "allow_rounding"),
                        "allow_rounding", err));
    DC_TRY(dc_limits_read(&s->reference_limits, dc_node_get(node, "limits"), err));
    if (s->reference_limits.given && s->compare.on > DC_ON_LOGPROBS)
        return dc_node_fail(err, node, "limits are on logprobs, and this scenario compares only %s",
                            dc_compare_names[s->compare.on]);
    return read_path(&s->reference, s, dc_node_get(node, "path"), "reference.path", err);
}

static dc_status read_scenario(dc_scenario *s, const dc_text *text, const dc_strings *sets,
                               dc_error *err)
{
    dc_node *root = NULL;
    dc_settings base = dc_settings_default();
    DC_TRY(read_root(&root, s, text, sets, err));
    for (const char *const *key = (const char *const[]){ "server", "command", "vars", NULL }; *key;
         key++)
        dc_secrets_collect(&s->secrets, dc_node_get(root, *key));
    DC_TRY(read_name(s, dc_node_get(root, "name"), err));
    DC_TRY(dc_vars_read(&base.vars, dc_node_get(root, "vars"), err));
    dc_override_note_unused(&s->notes, root);
    DC_TRY(substitute_vars(&root, &s->document, &base.vars, err));
    s->root = root;
    DC_TRY(read_target(s, root, err));
    s->prompts = dc_node_get(root, "prompts");
    if (!dc_node_count(s->prompts))
        return dc_fail(err, "%s: a scenario needs at least one entry in 'prompts'", s->path);

    DC_TRY(dc_settings_read(&base, "engine", dc_node_get(root, "engine"), err));
    DC_TRY(dc_settings_read(&base, "torch", dc_node_get(root, "torch"), err));
    DC_TRY(dc_settings_read(&base, "generate", dc_node_get(root, "generate"), err));
    DC_TRY(dc_probing_read(s, &base, dc_node_get(root, "server"), err));
    DC_TRY(dc_matrix_read(&s->matrix, &s->document, root, &base, err));
    settle_backend(s);
    DC_TRY(read_compare(&s->compare, dc_node_get(root, "compare"), err));
    DC_TRY(dc_node_bool(&s->audits, dc_node_get(root, "audit"), "audit", err));
    DC_TRY(read_diagnose(&s->diagnose, dc_node_get(root, "diagnose"), err));
    DC_TRY(check_axes(dc_node_get(root, "optional"), "optional", err));
    DC_TRY(dc_check_target_keys(s, root, err));
    DC_TRY(read_path(&s->golden, s, dc_node_get(root, "golden"), "golden", err));
    DC_TRY(read_reference(s, dc_node_get(root, "reference"), err));
    return read_expect(&s->expect, dc_node_get(root, "expect"), err);
}

bool dc_scenario_varies(const dc_scenario *s, const char *axis)
{
    for (int i = 0; i < s->matrix.runs.n; i++)
        if (dc_streq(s->matrix.runs.at[i].axis, axis)) return true;
    return false;
}

bool dc_scenario_is_optional(const dc_scenario *s, const char *axis)
{
    return dc_node_lists(dc_node_get(s->root, "optional"), axis);
}

json_t *dc_scenario_settings_json(const dc_scenario *s, const dc_settings *settings)
{
    json_t *json = s->target == DC_TARGET_ENGINE
                       ? dc_settings_to_json(settings, "engine")
                       : json_pack("{si}", "batch", settings->engine.batch);
    if (s->target == DC_TARGET_TORCH)
        json_object_set_new(json, "torch", dc_settings_to_json(settings, "torch"));
    if (s->target == DC_TARGET_SERVER)
        json_object_set_new(json, "pin", dc_pins_to_json(&settings->torch.pin));
    if (s->target == DC_TARGET_SERVER && settings->torch.widen)
        json_object_set_new(json, "widen", json_true());
    if (settings->vars.n) json_object_set_new(json, "vars", dc_vars_to_json(&settings->vars));
    json_object_del(json, "timeout");
    dc_json_extend(json, dc_settings_to_json(settings, "workload"));
    json_object_set_new(json, "generate", dc_settings_to_json(settings, "generate"));
    return json;
}

char *dc_scenario_path(const dc_scenario *s, const char *report_folder, const char *name)
{
    static const char report[] = "${report}/";
    return dc_starts_with(name, report) ? dc_path_resolve(report_folder, name + strlen(report))
                                        : dc_path_resolve(s->folder, name);
}

dc_status dc_scenario_parse(dc_scenario **out, const char *path, const dc_text *text,
                            const dc_strings *sets, dc_error *err)
{
    dc_scenario *s = dc_alloc(1, sizeof *s);
    s->path = dc_document_name(&s->document, path);
    s->folder = dc_path_folder(path);
    dc_status st = read_scenario(s, text, sets, err);
    if (st != DC_OK) dc_secrets_hide(err->message, strlen(err->message), &s->secrets);
    if (st != DC_OK) dc_scenario_free(s);
    *out = st == DC_OK ? s : NULL;
    return st;
}

dc_status dc_scenario_load(dc_scenario **out, const char *path, const dc_strings *sets,
                           dc_error *err)
{
    dc_text text = { 0 };
    *out = NULL;
    dc_status st = dc_text_file_read(&text, path, DC_MAX_TEXT_FILE, err);
    if (st == DC_OK) st = dc_scenario_parse(out, path, &text, sets, err);
    free(text.bytes);
    return st;
}

char *dc_scenario_peek_name(const char *path, const dc_strings *sets)
{
    dc_scenario s = { .path = path };
    dc_text text = { 0 };
    dc_node *root = NULL;
    dc_error ignored;
    bool is_readable =
        dc_text_file_read(&text, path, DC_MAX_TEXT_FILE, &ignored) == DC_OK &&
        dc_yaml_parse(&root, &s.document, text.bytes, text.size, path, true, &ignored) == DC_OK;
    if (!is_readable) root = NULL;
    for (int i = 0; i < sets->n; i++)
        dc_override_apply(&root, &s.document, sets->at[i], &ignored);
    if (dc_node_get(root, "name")) read_name(&s, dc_node_get(root, "name"), &ignored);
    dc_document_release(&s.document);
    free(text.bytes);
    return s.name;
}

void dc_scenario_free(dc_scenario *s)
{
    if (!s) return;
    dc_matrix_spec_release(&s->matrix);
    dc_document_release(&s->document);
    json_decref(s->expect);
    free(s->probe_folder);
    free(s->golden);
    free(s->reference);
    dc_strings_free(&s->secrets);
    dc_strings_free(&s->notes);
    free(s->name);
    free(s->folder);
    free(s);
}
