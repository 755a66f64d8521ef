#include "harness/diagnose/confirm.h"

static bool is_bug(const dc_case *c)
{
    return dc_finding_class(c->finding) == DC_BUG;
}

static dc_trial *try_on(dc_case changed, int held_out)
{
    changed.held_out = changed.runner->target->can.reprompt ? held_out : 0;
    return dc_case_try(&changed, DC_TO_LOCATE);
}

dc_trial *dc_fix_try(dc_case changed, int held_out)
{
    changed.confirms = held_out > 0;
    return try_on(changed, held_out);
}

/* Another kernel may not have a bug. That avoids it, and does not clear it. */
bool dc_fix_works(const dc_case *c, const dc_trial *trial)
{
    bool avoids = is_bug(c) && c->runner->target->can.pin;
    return avoids ? trial && !dc_case_shown_in(c, trial) : dc_trial_agrees(trial);
}

/* An entry of `each` or `vary` would win over the plain `key`, so where there is one, that is
 * replaced. */
json_t *dc_fix_set(const dc_case *c, const char *axis, const char *key, json_t *value)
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
    dc_trial *plain = c->runner->audited_ops ? dc_fix_try(*c, 0) : NULL;
    double before = plain ? seconds_of_last_run(plain)
                          : seconds_of(c->runner, c->sources[c->n_runs - 1]),
           after = seconds_of_last_run(fixed);
    dc_trial_free(plain);
    if (before == 0) return json_null();
    return json_pack("{s[oo] so}", "seconds", dc_json_rounded(before, 3), dc_json_rounded(after, 3),
                     "ratio", dc_json_rounded(after / before, 3));
}

json_t *dc_fix_describe(const dc_case *c, json_t *set, const dc_trial *fixed)
{
    json_t *runs = json_array();
    for (int i = c->n_runs > 1; i < c->n_runs; i++)
        json_array_append_new(runs, json_string(c->sources[i]->id));
    int varies = -1;
    for (int i = 0; i < fixed->runner.runs.n && varies < 0 && !is_bug(c); i++)
        varies = fixed->runner.runs.at[i]->still_varies;
    return json_pack("{s[] so sb sb so ss? so}", "pin", "set", set, "confirmed", true, "workaround",
                     is_bug(c), "runs", runs, "still_varies",
                     varies < 0 ? NULL : dc_op_names[varies], "cost",
                     is_bug(c) || c->is_whole ? json_null() : describe_cost(c, fixed));
}

/* Other prompts prove little unless they show the finding without the fix. */
json_t *dc_fix_describe_held_out(const dc_case *c, int held_out)
{
    if (!c->runner->target->can.reprompt) return json_null();
    dc_trial *before = try_on(*c, held_out);
    int n_diverged =
        before && !dc_fix_works(c, before) ? DC_MAX(before->findings.at[0]->n_prompts, 1) : 0;
    json_t *json =
        json_pack("{si si}", "prompts", before ? before->inputs.prompts.n : c->prompts.count + 1,
                  "diverged_before", n_diverged);
    dc_trial_free(before);
    return json;
}
