/* A fix is never guessed: it is a change under which a trial's runs agreed. */
#include "harness/diagnose/follow.h"

#include <unistd.h>

static const json_t *findings_of(const json_t *result)
{
    return dc_json_at(result, "findings");
}

static bool agrees(const json_t *result)
{
    return result && !json_array_size(findings_of(result));
}

static json_t *try_pins(const dc_session *s, dc_case c, unsigned pins)
{
    for (int i = 0; i < c.n_runs; i++)
        c.runs[i].engine.pin |= pins;
    return dc_case_try(s, &c);
}

/* 0 if the finding's op has no other plan to be pinned to. */
static unsigned pin_for(const json_t *finding)
{
    int op = dc_name_index(dc_pinnable_names, dc_json_string(finding, "op"));
    return op < 0 ? 0 : 1U << op;
}

static double seconds_of_last_run(const json_t *result, const char *id)
{
    size_t i;
    const json_t *run, *last = NULL;
    json_array_foreach (dc_json_at(result, "runs"), i, run)
        if (!id || dc_streq(dc_json_string(run, "id"), id)) last = run;
    return dc_json_number(last, "observed.step_seconds") / dc_json_int(result, "repeats");
}

/* An audit slows the runs that it watches, so those are timed again. */
static json_t *describe_cost(const dc_session *s, const dc_case *c, const json_t *fixed)
{
    json_t *plain = s->options.audited_ops ? dc_case_try(s, c) : NULL;
    double before = plain ? seconds_of_last_run(plain, NULL)
                          : seconds_of_last_run(s->result, c->ids[c->n_runs - 1]),
           after = seconds_of_last_run(fixed, NULL);
    json_decref(plain);
    if (before == 0) return json_null();
    return json_pack("{s[oo] so}", "seconds", dc_json_rounded(before, 3), dc_json_rounded(after, 3),
                     "ratio", dc_json_rounded(after / before, 3));
}

/* How a --set gives `axis` this value, which it takes over. An entry of `each` or `vary` would win
 * over the plain `key`, so where there is one, that is replaced. */
static json_t * override(const dc_session *s, const char *axis, const char *key, json_t *value)
{
    static const char *const sections[] = { "each", "vary" };
    for (int i = 0; i < 2 * DC_COUNT(sections); i++) {
        const char *spelling = i % 2 ? key : axis;
        if (!dc_node_get(dc_node_get(s->scenario->root, sections[i / 2]), spelling)) continue;
        char *path = dc_format("%s.%s", sections[i / 2], spelling);
        json_t *set = json_pack("{s[o]}", path, value);
        free(path);
        return set;
    }
    return json_pack("{so}", key, value);
}

/* Takes `set` and `fixed` over. */
static void confirm(const dc_session *s, const dc_cause *cause, const dc_case *c, unsigned pins,
                    json_t *set, json_t *fixed)
{
    json_t *runs = json_array();
    for (int r = c->n_runs > 1; r < c->n_runs; r++)
        json_array_append_new(runs, json_string(c->ids[r]));
    size_t i;
    const json_t *run, *still_varies = NULL;
    json_array_foreach (dc_json_at(fixed, "runs"), i, run)
        if (!still_varies) still_varies = dc_json_at(run, "still_varies");
    dc_settings pinned = { .engine.pin = pins ? pins | c->runs[c->n_runs - 1].engine.pin : 0 };
    json_t *pin = dc_setting_value(&pinned, dc_setting_find("pin"));
    if (pins) dc_json_extend(set, override(s, "pin", "engine.pin", json_incref(pin)));
    json_object_del(set, "engine.pin"); /* which "pin" says already */
    bool is_bug = dc_finding_is(cause->finding, "bug");
    json_object_set_new(cause->finding, "fix",
                        json_pack("{so so sb sb so sO? so}", "pin", pin, "set", set, "confirmed",
                                  true, "workaround", is_bug, "runs", runs, "still_varies",
                                  is_bug ? NULL : still_varies, "cost",
                                  is_bug ? json_null() : describe_cost(s, c, fixed)));
    json_decref(fixed);
}

static json_t *describe_cause(const json_t *finding)
{
    return json_pack("{sO sO sO sO}", "op", json_object_get(finding, "op"), "tensor",
                     json_object_get(finding, "tensor"), "position",
                     json_object_get(finding, "position"), "cause",
                     json_object_get(finding, "cause"));
}

/* Pins each op that comes first in turn, until the runs agree; then frees those that need no pin.
 */
static void pin_causes(const dc_session *s, const dc_cause *cause, const dc_case *c)
{
    json_t *causes = json_array(), *result = NULL;
    const json_t *next = cause->finding;
    unsigned pins = 0, latest = 0;
    while (next && !dc_finding_is(next, "bug") && (pin_for(next) & ~pins)) {
        json_array_append_new(causes, describe_cause(next));
        pins |= latest = pin_for(next);
        json_decref(result);
        result = try_pins(s, *c, pins);
        next = json_array_get(findings_of(result), 0);
    }
    if (next && pins) json_array_append_new(causes, describe_cause(next));
    json_object_set_new(cause->finding, "causes", causes);
    for (unsigned pin = 1; agrees(result) && pin <= pins; pin <<= 1) {
        json_t *without = pin & pins & ~latest ? try_pins(s, *c, pins & ~pin) : NULL;
        bool is_needless = agrees(without);
        json_decref(is_needless ? result : without);
        if (is_needless) result = without;
        if (is_needless) pins &= ~pin;
    }
    if (agrees(result))
        confirm(s, cause, c, pins, json_object(), result);
    else
        json_decref(result);
}

static json_t *importing(const dc_session *s, const char *path)
{
    json_t *set = override(s, "tuning", "engine.tuning",
                           json_pack("{so}", "import", dc_json_from_string(path)));
    if (json_object_del(set, "engine.tuning") == 0)
        json_object_set_new(set, "engine.tuning.import", dc_json_from_string(path));
    return set;
}

static bool import_tactics(const dc_session *s, const dc_cause *cause, const dc_case *c,
                           const char *file)
{
    char *path = dc_path_resolve(s->options.folder, file);
    bool is_saved = dc_json_save(path, cause->tuning, &(dc_error){ "" }) == DC_OK;
    char *absolute = dc_path_absolute(path);
    dc_case imported = *c;
    for (int i = 0; i < c->n_runs; i++)
        imported.runs[i].tuning = (dc_tuning_files){ absolute };
    json_t *result = is_saved ? dc_case_try(s, &imported) : NULL;
    bool works = agrees(result);
    if (works) confirm(s, cause, c, 0, importing(s, absolute), json_incref(result));
    if (!works) unlink(path);
    json_decref(result);
    free(absolute);
    free(path);
    return works;
}

static void decode_greedily(const dc_session *s, const dc_cause *cause, const dc_case *c)
{
    dc_case greedy = *c;
    for (int i = 0; i < c->n_runs; i++)
        greedy.runs[i].generate.temperature = 0;
    json_t *result = dc_case_try(s, &greedy);
    if (agrees(result))
        confirm(s, cause, c, 0,
                override(s, "generate.temperature", "generate.temperature", json_integer(0)),
                json_incref(result));
    json_decref(result);
}

/* Another kernel may not have the bug. That avoids it, and does not clear it. */
static void avoid_bug(const dc_session *s, const dc_cause *cause, const dc_case *c)
{
    unsigned pin =
        pin_for(cause->finding) & dc_engine_numerics(&c->runs[c->n_runs - 1].engine).tuned_ops;
    json_t *result = pin && dc_json_at(cause->finding, "violation") ? try_pins(s, *c, pin) : NULL;
    if (result && !dc_case_shows(c, result))
        confirm(s, cause, c, pin, json_object(), json_incref(result));
    json_decref(result);
}

/* Tries one var at the value that another of the scenario's runs has. Timing decides some
 * differences, so it takes as many passes as would show this one 19 times in 20. */
static bool try_var(const dc_session *s, const dc_cause *cause, dc_case c, const char *name,
                    const dc_node *value, bool may_serialise)
{
    enum { LEAST_PASSES = 3, MOST_PASSES = 60 };
    double rate = fmax(dc_json_int(c.finding, "flaky.differing"), 1) /
                  (fmax(dc_json_int(c.finding, "flaky.of"), 1) + 1);
    c.repeats = DC_MAX(c.repeats,
                       (int)fmin(fmax(ceil(log(0.05) / log1p(-rate)), LEAST_PASSES), MOST_PASSES));
    for (int i = 0; i < c.n_runs; i++)
        dc_vars_set(&c.runs[i].vars, name, value, &(dc_error){ "" });
    json_t *result = dc_case_try(s, &c);
    bool is_serial = json_array_size(dc_json_at(result, "errors")),
         works = agrees(result) && (may_serialise || !is_serial);
    char *key = dc_format(DC_VARS_PREFIX "%s", name);
    if (works)
        confirm(s, cause, &c, 0, override(s, key, key, dc_node_to_literal(value)),
                json_incref(result));
    if (works)
        dc_json_extend(dc_json_at(cause->finding, "fix"),
                       json_pack("{sb si}", "prevents_variation", is_serial, "passes", c.repeats));
    free(key);
    json_decref(result);
    return works;
}

static bool is_first_use(const dc_run_spec *runs, const dc_run_spec *run, const char *name,
                         const dc_node *value)
{
    while (dc_vars_get(&runs->settings.vars, name) != value)
        runs++;
    return runs == run;
}

/* One that keeps the variation from taking place, such as a batch limit of 1, is the last resort.
 */
static void try_launches(const dc_session *s, const dc_cause *cause, const dc_case *c)
{
    const dc_run_spec *runs = s->scenario->matrix.runs.at;
    for (int may_serialise = 0; may_serialise < 2; may_serialise++) {
        for (const dc_run_spec *run = runs; run < runs + s->scenario->matrix.runs.n; run++) {
            const dc_vars *vars = &run->settings.vars;
            for (int i = 0; i < vars->n; i++) {
                const dc_node *own = dc_vars_get(&c->runs[0].vars, vars->names[i]);
                bool is_axis = own != dc_vars_get(&c->runs[c->n_runs - 1].vars, vars->names[i]);
                if (own != vars->values[i] && !is_axis &&
                    is_first_use(runs, run, vars->names[i], vars->values[i]) &&
                    try_var(s, cause, *c, vars->names[i], vars->values[i], may_serialise))
                    return;
            }
        }
    }
}

void dc_find_fix(const dc_session *s, const dc_cause *cause, const char *tuning_file)
{
    const json_t *f = cause->finding;
    const char *axis = dc_json_string(f, "axis");
    dc_case c = dc_case_of(s, cause, DC_MAX_CASE_RUNS);
    bool is_about_tactics =
        cause->tuning && (dc_streq(axis, "restarts") || dc_streq(axis, "tuning"));
    if (!s->subject->model)
        try_launches(s, cause, &c);
    else if (dc_finding_is(f, "bug"))
        avoid_bug(s, cause, &c);
    else if (dc_finding_is(f, "sampling") && dc_json_at(f, "tied") &&
             !dc_streq(axis, "generate.temperature"))
        decode_greedily(s, cause, &c);
    else if (!is_about_tactics || !import_tactics(s, cause, &c, tuning_file))
        pin_causes(s, cause, &c);
}
