/* A fix is never guessed: it is a change under which a trial's runs agreed. One that a search has
 * found may fit only the prompts that it was found on, so it must also hold on others. */
#include "base/file.h"
#include "harness/diagnose/follow.h"
#include "harness/diagnose/merge.h"

#include <string.h>
#include <unistd.h>

static bool is_bug(const dc_finding *f)
{
    return dc_finding_class(f) == DC_BUG;
}

/* Another kernel may not have a bug. That avoids it, and does not clear it. */
static bool works(const dc_case *c, const dc_trial *trial)
{
    bool avoids = is_bug(c->finding) && c->runner->target->can.pin;
    return avoids ? trial && !dc_case_shown_in(c, trial) : dc_trial_agrees(trial);
}

/* The section of the scenario that has the target's `pin`. */
static const char *pin_section(const dc_case *c)
{
    return dc_target_names[c->runner->scenario->target];
}

static const char *pin_axis(const dc_case *c)
{
    return c->runner->scenario->target == DC_TARGET_ENGINE ? "pin" : "torch.pin";
}

static dc_case with_pins(dc_case c, const dc_pins *pins)
{
    for (int i = 0; i < c.n_runs; i++) {
        json_t *names = dc_settings_get(&c.runs[i], pin_axis(&c)),
               *section = json_pack("{so}", "pin", names);
        for (int j = 0; j < pins->n; j++)
            json_array_append_new(names, json_string(pins->at[j]));
        dc_settings_read_json(&c.runs[i], pin_section(&c), section, "", &(dc_error){ "" });
        json_decref(section);
    }
    return c;
}

static dc_trial *try_on(dc_case c, int held_out)
{
    c.held_out = c.runner->target->can.reprompt ? held_out : 0;
    return dc_case_try(&c, DC_TO_LOCATE);
}

static double seconds_of(const dc_runner *r, const dc_run *run)
{
    return dc_json_number(run->outcome.observed, "step_seconds") / r->scenario->matrix.repeats;
}

static double seconds_of_last_run(const dc_trial *t)
{
    return seconds_of(&t->runner, t->runner.runs.at[t->scenario->matrix.runs.n - 1]);
}

/* An audit slows the runs that it watches, so those are timed again. */
static json_t *describe_cost(const dc_case *c, const dc_trial *fixed)
{
    dc_trial *plain = c->runner->audited_ops ? try_on(*c, 0) : NULL;
    double before = plain ? seconds_of_last_run(plain)
                          : seconds_of(c->runner, c->sources[c->n_runs - 1]),
           after = seconds_of_last_run(fixed);
    dc_trial_free(plain);
    if (before == 0) return json_null();
    return json_pack("{s[oo] so}", "seconds", dc_json_rounded(before, 3), dc_json_rounded(after, 3),
                     "ratio", dc_json_rounded(after / before, 3));
}

/* Other prompts prove little unless they show the finding without the fix. */
static json_t *describe_held_out(const dc_case *c, int held_out)
{
    if (!c->runner->target->can.reprompt) return json_null();
    dc_trial *before = try_on(*c, held_out);
    int n_diverged = before && !works(c, before) ? DC_MAX(before->findings.at[0]->n_prompts, 1) : 0;
    json_t *json =
        json_pack("{si si}", "prompts", c->prompts.count + 1, "diverged_before", n_diverged);
    dc_trial_free(before);
    return json;
}

/* How a --set gives `axis` this value, which it takes over. An entry of `each` or `vary` would win
 * over the plain `key`, so where there is one, that is replaced. */
static json_t *set_for(const dc_case *c, const char *axis, const char *key, json_t *value)
{
    static const char *const sections[] = { "each", "vary" };
    for (int i = 0; i < 2 * DC_COUNT(sections); i++) {
        const char *spelling = i % 2 ? key : axis;
        if (!dc_node_get(dc_node_get(c->runner->scenario->root, sections[i / 2]), spelling))
            continue;
        char *path = dc_format("%s.%s", sections[i / 2], spelling);
        json_t *set = json_pack("{s[o]}", path, value);
        free(path);
        return set;
    }
    return json_pack("{so}", key, value);
}

/* `c` is the case without the fix, and `fixed` the trial with it. Takes `set` over. */
static void report(const dc_case *c, const dc_pins *pins, json_t *set, const dc_trial *fixed,
                   int held_out)
{
    json_t *runs = json_array();
    for (int i = c->n_runs > 1; i < c->n_runs; i++)
        json_array_append_new(runs, json_string(c->sources[i]->id));
    int varies = -1;
    for (int i = 0; i < fixed->runner.runs.n && varies < 0 && !is_bug(c->finding); i++)
        varies = fixed->runner.runs.at[i]->still_varies;
    json_t *pin = json_array();
    if (pins) {
        dc_case pinned = with_pins(*c, pins);
        char *key = dc_format("%s.pin", pin_section(c));
        json_decref(pin);
        pin = dc_settings_get(&pinned.runs[c->n_runs - 1], pin_axis(c));
        dc_json_extend(set, set_for(c, pin_axis(c), key, json_incref(pin)));
        free(key);
    }
    json_object_del(set, "engine.pin"); /* which "pin" says already */
    dc_finding_add(c->finding, "fix",
                   json_pack("{so so sb sb so ss? so so}", "pin", pin, "set", set, "confirmed",
                             true, "workaround", is_bug(c->finding), "runs", runs, "still_varies",
                             varies < 0 ? NULL : dc_op_names[varies], "cost",
                             is_bug(c->finding) ? json_null() : describe_cost(c, fixed), "held_out",
                             describe_held_out(c, held_out)));
    if (pins && c->runner->scenario->target == DC_TARGET_TORCH) {
        char *names = json_dumps(pin, 0);
        json_object_set_new(
            dc_json_at(c->finding->details, "fix"), "in_python",
            json_sprintf("with detcheck.pin(%.*s):", (int)strlen(names) - 2, names + 1));
        free(names);
    }
}

/* Reports the change that makes `c` into `changed`, if it works on both sets of prompts. */
static bool confirm(const dc_case *c, dc_case changed, const dc_pins *pins, json_t *set)
{
    dc_trial *own = try_on(changed, 0), *other = works(c, own) ? try_on(changed, 1) : NULL;
    bool holds = works(c, other);
    if (holds) report(c, pins, json_incref(set), own, 1);
    dc_trial_free(other);
    dc_trial_free(own);
    json_decref(set);
    return holds;
}

typedef struct {
    const dc_case *c;
    dc_pins pins;
    int n_needed; /* of the first, which are known to be */
    int n_latest; /* of the last, which were added together */
    json_t *causes;
} pinning;

/* Adds the narrowest of the finding's pins that are new. False if there are none. */
static bool add_pins(pinning *p, const dc_finding *f)
{
    int n_before = p->pins.n;
    for (size_t i = 0; i < json_array_size(f->pins) && p->pins.n == n_before && !is_bug(f); i++) {
        const json_t *names = json_array_get(f->pins, i);
        for (size_t j = 0; j < json_array_size(names); j++)
            if (json_is_string(json_array_get(names, j)))
                dc_pins_add(&p->pins, json_string_value(json_array_get(names, j)));
    }
    p->n_latest = p->pins.n - n_before;
    return p->n_latest > 0;
}

/* Lists the finding as a cause, and pins its op. False if that cannot help. */
static bool pin_next(pinning *p, const dc_finding *f)
{
    bool helps = add_pins(p, f);
    const json_t *last = json_array_get(p->causes, json_array_size(p->causes) - 1);
    if (p->pins.n && !(helps && dc_streq(dc_json_string(last, "tensor"), f->place.tensor) &&
                       !dc_json_at(f->details, "cause")))
        json_array_append_new(p->causes,
                              json_pack("{ss? ss? si sO? sO*}", "op",
                                        f->place.op < 0 ? NULL : dc_op_names[f->place.op], "tensor",
                                        f->place.tensor, "position", f->place.position, "cause",
                                        dc_json_at(f->details, "cause"), "module",
                                        dc_json_at(f->details, "module")));
    return helps;
}

/* Pins each op that comes first in turn, until the runs agree; then frees those that need no pin.
 * Returns the trial in which they agreed, or NULL. */
static dc_trial *search_pins(pinning *p)
{
    dc_trial *trial = try_on(with_pins(*p->c, &p->pins), 0);
    while (trial && trial->findings.n) {
        bool goes_on = pin_next(p, trial->findings.at[0]);
        dc_trial_free(trial);
        trial = goes_on ? try_on(with_pins(*p->c, &p->pins), 0) : NULL;
    }
    for (int i = p->pins.n - 1 - (p->n_latest == 1); trial && i >= p->n_needed; i--) {
        dc_pins others = { 0 };
        for (int j = 0; j < p->pins.n; j++)
            if (j != i) dc_pins_add(&others, p->pins.at[j]);
        dc_trial *without = others.n ? try_on(with_pins(*p->c, &others), 0) : NULL;
        bool is_needless = dc_trial_agrees(without);
        dc_trial_free(is_needless ? trial : without);
        if (is_needless) trial = without;
        if (is_needless) p->pins = others;
    }
    return trial;
}

/* Held-out prompts that need one more pin have taken part in the search, so new ones follow. */
static void pin_causes(const dc_case *c)
{
    pinning p = { c, .causes = json_array() };
    bool goes_on = pin_next(&p, c->finding);
    for (int held_out = 1; goes_on; held_out++) {
        dc_trial *own = search_pins(&p),
                 *other = own ? try_on(with_pins(*c, &p.pins), held_out) : NULL;
        if (dc_trial_agrees(other)) report(c, &p.pins, json_object(), own, held_out);
        goes_on = other && other->findings.n && pin_next(&p, other->findings.at[0]);
        p.n_needed = p.pins.n;
        dc_trial_free(other);
        dc_trial_free(own);
    }
    dc_finding_add(c->finding, "causes", p.causes);
}

static bool import_tactics(const dc_case *c, const json_t *tuning, const char *file)
{
    char *path = dc_path_resolve(c->runner->folder, file);
    bool is_saved = dc_json_save(path, tuning, &(dc_error){ "" }) == DC_OK;
    char *absolute = dc_path_absolute(path);
    dc_case imported = *c;
    for (int i = 0; i < c->n_runs; i++)
        imported.runs[i].tuning = (dc_tuning_files){ absolute };
    json_t *set = set_for(c, "tuning", "engine.tuning",
                          json_pack("{so}", "import", dc_json_from_string(absolute)));
    if (json_object_del(set, "engine.tuning") == 0)
        json_object_set_new(set, "engine.tuning.import", dc_json_from_string(absolute));
    bool holds = is_saved && confirm(c, imported, NULL, json_incref(set));
    if (!holds) unlink(path);
    json_decref(set);
    free(absolute);
    free(path);
    return holds;
}

static void decode_greedily(const dc_case *c)
{
    dc_case greedy = *c;
    for (int i = 0; i < c->n_runs; i++)
        greedy.runs[i].generate.temperature = 0;
    confirm(c, greedy, NULL,
            set_for(c, "generate.temperature", "generate.temperature", json_integer(0)));
}

static void avoid_bug(const dc_case *c)
{
    int op = c->finding->place.op;
    dc_pins pins = { 0 };
    if (c->finding->violation_pass < 0 || op >= DC_N_PINNABLE_OPS ||
        !dc_is_tuned(dc_engine_numerics(&c->runs[c->n_runs - 1].engine), op))
        return;
    dc_pins_add(&pins, dc_op_names[op]);
    confirm(c, with_pins(*c, &pins), &pins, json_object());
}

/* Tries one var at the value that another of the scenario's runs has. Timing decides some
 * differences, so it takes as many passes as would show this one 19 times in 20. */
static bool try_var(dc_case c, const char *name, const dc_node *value, bool may_serialise)
{
    enum { LEAST_PASSES = 3, MOST_PASSES = 60 };
    double rate = fmax(c.finding->n_odd, 1) / (fmax(c.finding->n_alike, 1) + 1);
    c.repeats = DC_MAX(c.repeats,
                       (int)fmin(fmax(ceil(log(0.05) / log1p(-rate)), LEAST_PASSES), MOST_PASSES));
    dc_case changed = c;
    for (int i = 0; i < c.n_runs; i++)
        dc_vars_set(&changed.runs[i].vars, name, value, &(dc_error){ "" });
    dc_trial *own = try_on(changed, 0);
    bool is_serial = dc_trial_has_errors(own);
    dc_trial *other = works(&c, own) && (may_serialise || !is_serial) ? try_on(changed, 1) : NULL;
    bool holds = works(&c, other) && (is_serial || !dc_trial_has_errors(other));
    if (holds) {
        char *key = dc_format(DC_VARS_PREFIX "%s", name);
        report(&c, NULL, set_for(&c, key, key, dc_node_to_literal(value)), own, 1);
        dc_json_extend(dc_json_at(c.finding->details, "fix"),
                       json_pack("{sb si}", "prevents_variation", is_serial, "passes", c.repeats));
        free(key);
    }
    dc_trial_free(other);
    dc_trial_free(own);
    return holds;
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
static void try_launches(const dc_case *c)
{
    const dc_run_spec *runs = c->runner->scenario->matrix.runs.at;
    for (int may_serialise = 0; may_serialise < 2; may_serialise++) {
        for (const dc_run_spec *run = runs; run < runs + c->runner->scenario->matrix.runs.n;
             run++) {
            const dc_vars *vars = &run->settings.vars;
            for (int i = 0; i < vars->n; i++) {
                const dc_node *own = dc_vars_get(&c->runs[0].vars, vars->names[i]);
                bool is_axis = own != dc_vars_get(&c->runs[c->n_runs - 1].vars, vars->names[i]);
                if (own != vars->values[i] && !is_axis &&
                    is_first_use(runs, run, vars->names[i], vars->values[i]) &&
                    try_var(*c, vars->names[i], vars->values[i], may_serialise))
                    return;
            }
        }
    }
}

void dc_find_fix(const dc_runner *r, dc_finding *f, const char *tuning_file)
{
    dc_case c = dc_case_of(r, f, DC_MAX_CASE_RUNS);
    const json_t *tuning =
        f->kind == DC_FOUND_DIFFERENCE ? dc_neighbour_of(r, f)->outcome.tuning : NULL;
    bool is_about_tactics =
        tuning && (dc_streq(f->axis, "restarts") || dc_streq(f->axis, "tuning"));
    if (!r->target->can.pin)
        try_launches(&c);
    else if (is_bug(f))
        avoid_bug(&c);
    else if (dc_finding_class(f) == DC_SAMPLING && f->is_tied &&
             !dc_streq(f->axis, "generate.temperature"))
        decode_greedily(&c);
    else if (!is_about_tactics || !import_tactics(&c, tuning, tuning_file))
        pin_causes(&c);
}
