#include "harness/check/evidence.h"

#include "engine/serve/sampler.h"
#include "harness/check/compare.h"

static bool draws(const dc_session *s, dc_output o)
{
    dc_settings settings = dc_prompt_settings(&s->subject->prompts.at[o.prompt], o.run->settings);
    return dc_sampler_draws(&settings.generate);
}

static size_t length_of(const dc_session *s, dc_output o)
{
    return json_array_size(dc_json_at(dc_output_json(s, o), "output_ids"));
}

/* NULL if the axis, a key of `generate`, had an effect on some prompt. */
static const char *why_idle(const dc_session *s, const dc_run *against, const dc_run *run,
                            const char *axis)
{
    static const char *const of_draws[] = { "generate.seed", "generate.top_k", "generate.top_p",
                                            NULL };
    static const char *const of_endings[] = { "generate.max_tokens", "generate.ignore_eos",
                                              "generate.stop", "generate.stop_ids", NULL };
    const char *why = "no prompt's settings differ";
    for (int i = 0; i < s->subject->prompts.n; i++) {
        dc_output a = { against, 0, i }, b = { run, 0, i };
        if (!dc_settings_differ(s, a, b)) continue;
        if (dc_name_index(of_draws, axis) >= 0 && !draws(s, a) && !draws(s, b))
            why = "decoding is greedy, so nothing was drawn";
        else if (dc_name_index(of_endings, axis) >= 0 && length_of(s, a) == length_of(s, b))
            why = "every output ended at the same place";
        else
            return NULL;
    }
    return why;
}

void dc_demand_evidence(dc_session *s, const dc_run *against, const dc_run *run, const char *axis)
{
    const dc_setting *setting = dc_setting_find(axis);
    const char *field = setting ? dc_setting_evidence(setting) : "pid";
    if (!field) {
        const char *why = why_idle(s, against, run, axis);
        if (why) dc_session_error(s, "%s: the variation did not take place: %s", run->id, why);
        return;
    }
    const json_t *seen = dc_json_at(dc_json_at(run->json, "observed"), field);
    char *value = json_dumps(seen, JSON_ENCODE_ANY);
    if (dc_streq(axis, "length") && json_integer_value(seen) < run->settings->workload.length)
        dc_session_error(s,
                         "%s: the variation did not take place: the longest prompt has %s tokens",
                         run->id, value);
    else if (json_equal(seen, dc_json_at(dc_json_at(against->json, "observed"), field)))
        dc_session_error(s, "%s: the variation did not take place: %s was %s, as in %s", run->id,
                         field, value, against->id);
    else if (dc_streq(axis, "batch") && json_integer_value(seen) < run->settings->engine.batch)
        dc_session_note(s, "%s: only %s sequences ever shared a step", run->id, value);
    free(value);
}

/* Of the runs that were made, with `value` as JSON: whether one has it at `path`, or one has not.
 */
static bool some_run(const dc_session *s, const char *path, bool has, const char *value)
{
    json_t *wanted = json_loads(value, JSON_DECODE_ANY, NULL);
    bool found = false;
    size_t i;
    const json_t *run;
    json_array_foreach (dc_json_at(s->result, "runs"), i, run) {
        const json_t *own = dc_json_at(run, path);
        found |= dc_json_at(run, "observed") && json_equal(own ? own : json_null(), wanted) == has;
    }
    json_decref(wanted);
    return found;
}

void dc_note_idle_settings(dc_session *s)
{
    /* A setting is given if it has, or has not, a value; it is idle if every run observed another.
     */
    static const struct {
        const char *setting;
        bool has;
        const char *value, *observation, *idle, *why;
    } rules[] = {
        { "autotune", true, "true", "observed.tactics", "\"usual\"", "no run has tuned matmuls" },
        { "tuning", false, "null", "observed.tactics", "\"usual\"",
          "no run has timed or imported tactics" },
        { "matmul", true, "\"vendor\"", "observed.matmul", "\"own\"", "no run has tuned matmuls" },
        { "collectives", false, "\"auto\"", "observed.ranks", "1", "no run has several ranks" },
        { "prefix_cache", true, "true", "observed.cache_hits", "0",
          "no prompt found a block in the cache" },
        { "kv_blocks", false, "\"auto\"", "observed.pool_shortages", "0",
          "the pool never ran short" },
        { "threads", false, "\"auto\"", "observed.backend", "\"cuda\"", "no run is on the CPU" },
        { "isa", false, "\"auto\"", "observed.backend", "\"cuda\"", "no run is on the CPU" },
    };
    for (int i = 0; i < DC_COUNT(rules); i++) {
        char path[48];
        snprintf(path, sizeof path, "settings.%s", rules[i].setting);
        if (some_run(s, path, rules[i].has, rules[i].value) &&
            !some_run(s, rules[i].observation, false, rules[i].idle))
            dc_session_note(s, "engine.%s had no effect: %s", rules[i].setting, rules[i].why);
    }
}
