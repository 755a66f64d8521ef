/* Fixes within a target that we can set up ourselves: pins, tactics, and greedy decoding. */
#include "base/file.h"
#include "harness/diagnose/confirm.h"
#include "harness/diagnose/follow.h"
#include "harness/diagnose/merge.h"

#include <string.h>
#include <unistd.h>

static bool is_bug(const dc_finding *f)
{
    return dc_finding_class(f) == DC_BUG;
}

/* The section of the settings that has the target's `pin`. */
static const char *pin_section(const dc_case *c)
{
    return c->runner->scenario->target == DC_TARGET_ENGINE ? "engine" : "torch";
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

/* `c` is the case without the fix, and `fixed` the trial with it. Takes `set` over. */
static void report(const dc_case *c, const dc_pins *pins, json_t *set, const dc_trial *fixed,
                   int held_out)
{
    json_t *fix = dc_fix_describe(c, set, fixed);
    json_object_set_new(fix, "held_out", dc_fix_describe_held_out(c, held_out));
    dc_finding_add(c->finding, pins && c->runner->target->can.probe ? "pinned" : "fix", fix);
    if (!pins) return;
    dc_case pinned = with_pins(*c, pins);
    char *key = dc_format("%s.pin", dc_target_names[c->runner->scenario->target]);
    json_t *pin = dc_settings_get(&pinned.runs[c->n_runs - 1], pin_axis(c));
    json_object_set_new(fix, "pin", pin);
    dc_json_extend(set, dc_fix_set(c, pin_axis(c), key, json_incref(pin)));
    json_object_del(set, "engine.pin"); /* which "pin" says already */
    free(key);
    if (c->runner->scenario->target != DC_TARGET_TORCH) return;
    char *names = json_dumps(pin, 0);
    json_object_set_new(
        fix, "in_python",
        json_sprintf("with detcheck.pin(%.*s):", (int)strlen(names) - 2, names + 1));
    free(names);
}

/* Reports the change that makes `c` into `changed`, if it works on both sets of prompts. */
static bool confirm(const dc_case *c, dc_case changed, const dc_pins *pins, json_t *set)
{
    dc_trial *own = dc_fix_try(changed, 0),
             *other = dc_fix_works(c, own) ? dc_fix_try(changed, 1) : NULL;
    bool holds = dc_fix_works(c, other);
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
    dc_trial *trial = dc_fix_try(with_pins(*p->c, &p->pins), 0);
    while (trial && trial->findings.n) {
        bool goes_on = pin_next(p, trial->findings.at[0]);
        dc_trial_free(trial);
        trial = goes_on ? dc_fix_try(with_pins(*p->c, &p->pins), 0) : NULL;
    }
    for (int i = p->pins.n - 1 - (p->n_latest == 1); trial && i >= p->n_needed; i--) {
        dc_pins others = { 0 };
        for (int j = 0; j < p->pins.n; j++)
            if (j != i) dc_pins_add(&others, p->pins.at[j]);
        dc_trial *without = others.n ? dc_fix_try(with_pins(*p->c, &others), 0) : NULL;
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
                 *other = own ? dc_fix_try(with_pins(*c, &p.pins), held_out) : NULL;
        bool is_idle = c->runner->target->can.probe &&
                       (dc_trial_has_errors(own) || dc_trial_has_errors(other));
        if (dc_trial_agrees(other) && !is_idle) report(c, &p.pins, json_object(), own, held_out);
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
    json_t *set = dc_fix_set(c, "tuning", "engine.tuning",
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
            dc_fix_set(c, "generate.temperature", "generate.temperature", json_integer(0)));
}

static void avoid_bug(const dc_case *c)
{
    int op = c->finding->place.op;
    dc_pins pins = { 0 };
    if (c->finding->violation_pass < 0 || !dc_op_is_pinnable(op) ||
        !dc_is_tuned(dc_engine_numerics(&c->runs[c->n_runs - 1].engine), op))
        return;
    dc_pins_add(&pins, dc_op_names[op]);
    confirm(c, with_pins(*c, &pins), &pins, json_object());
}

/* Pinned runs are slow, so they have one prompt, and fillers. Their agreement then counts only if
 * the held-out prompts differ without the pins. */
void dc_find_pins(const dc_runner *r, dc_finding *f)
{
    dc_case c = dc_case_of(r, f, 2);
    if (!f->was_seen_inside || !dc_may_be_rounding(&f->facts)) return;
    if (dc_setting_find(f->axis))
        c.prompts = (dc_span){ dc_json_int(f->details, "inside.prompt"), 1 };
    pin_causes(&c);
    if (!dc_json_int(f->details, "pinned.held_out.diverged_before"))
        json_object_del(f->details, "pinned");
}

void dc_find_fix(const dc_runner *r, dc_finding *f, const char *tuning_file)
{
    dc_case c = dc_case_of(r, f, DC_MAX_CASE_RUNS);
    const json_t *tuning =
        f->kind == DC_FOUND_DIFFERENCE ? dc_neighbour_of(r, f)->outcome.tuning : NULL;
    bool is_about_tactics =
        tuning && (dc_streq(f->axis, "restarts") || dc_streq(f->axis, "tuning"));
    for (int i = 0; i < c.n_runs && r->target->can.probe; i++)
        c.runs[i] = c.sources[i]->settings; /* a fix is for the server as it is launched */
    if (!r->target->can.pin)
        dc_try_other_launches(&c);
    else if (is_bug(f))
        avoid_bug(&c);
    else if (dc_finding_class(f) == DC_SAMPLING && f->is_tied &&
             !dc_streq(f->axis, "generate.temperature"))
        decode_greedily(&c);
    else if (!is_about_tactics || !import_tactics(&c, tuning, tuning_file))
        pin_causes(&c);
}
