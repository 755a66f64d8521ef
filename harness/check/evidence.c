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
    const json_t *request = dc_output_json(s, o), *tokens = dc_request_tokens(request);
    return tokens ? json_array_size(tokens) : json_string_length(dc_json_at(request, "text"));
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

static bool shows_its_prompts(const dc_run *run)
{
    bool shows = true;
    size_t i;
    const json_t *request;
    json_array_foreach (dc_json_at(run->outcome.json, "requests"), i, request) {
        for (int position = 1; position < DC_MAX(dc_json_int(request, "prompt_tokens"), 2) &&
                               !dc_json_at(request, "trace");
             position++) {
            const json_t *logprob =
                json_array_get(dc_json_at(request, "prompt_logprobs"), position);
            shows &= logprob && !json_is_null(logprob);
        }
    }
    return shows;
}

/* NULL unless another engine was seen, or could not be seen, to do less than it was asked. */
static const char *why_not_honoured(dc_session *s, const dc_run *against, const dc_run *run,
                                    const char *axis)
{
    const dc_settings *asked = run->settings;
    const json_t *bodies = dc_json_at(run->json, "observed.bodies");
    bool is_concurrent = asked->engine.batch + asked->workload.traffic.concurrency > 1;
    bool counts_hits = dc_json_at(dc_output_json(s, (dc_output){ run }), "cached_tokens");
    if ((dc_streq(axis, "batch") || dc_streq(axis, "traffic")) && is_concurrent &&
        dc_json_int(run->json, "observed.max_batch") < 2)
        return "the requests were served one at a time";
    if (dc_streq(axis, "length") && !(shows_its_prompts(against) && shows_its_prompts(run)))
        return "prompts of different lengths share only their prompt logprobs, and some of those "
               "are missing";
    if (dc_starts_with(axis, "generate.") &&
        json_equal(bodies, dc_json_at(against->json, "observed.bodies")))
        return "both runs sent the same requests; see server.body";
    if (!dc_streq(axis, "history") || !asked->workload.history.warm) return NULL;
    if (!counts_hits)
        dc_session_note(
            s, "the answers do not count cached tokens, so a warm run was not seen to use a cache");
    return counts_hits && !dc_json_int(run->json, "observed.cache_hits")
               ? "no token came from the cache"
               : NULL;
}

void dc_demand_evidence(dc_session *s, const dc_run *against, const dc_run *run, const char *axis)
{
    const dc_setting *setting = dc_setting_find(axis);
    const char *field = setting ? dc_setting_evidence(setting) : "pid";
    const char *why = field ? NULL : why_idle(s, against, run, axis);
    if (!why && !s->subject->model) why = why_not_honoured(s, against, run, axis);
    if (!field || why || (!s->subject->model && dc_streq(axis, "traffic"))) {
        if (why) dc_session_error(s, "%s: the variation did not take place: %s", run->id, why);
        return;
    }
    const json_t *seen = dc_json_at(dc_json_at(run->json, "observed"), field),
                 *before = dc_json_at(dc_json_at(against->json, "observed"), field);
    char *value = json_dumps(seen ? seen : json_null(), JSON_ENCODE_ANY);
    if (dc_streq(axis, "length") && json_integer_value(seen) < run->settings->workload.length)
        dc_session_error(s,
                         "%s: the variation did not take place: the longest prompt has %s tokens",
                         run->id, value);
    else if (seen == before || json_equal(seen, before)) /* both may be absent */
        dc_session_error(s, "%s: the variation did not take place: %s was %s, as in %s", run->id,
                         field, value, against->id);
    else if (dc_streq(axis, "batch") && json_integer_value(seen) < run->settings->engine.batch)
        dc_session_note(s,
                        s->subject->model ? "%s: only %s sequences ever shared a step"
                                          : "%s: only %s requests were seen to be served at once",
                        run->id, value);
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
        { "tensor_cores", false, "null", "observed.tensor_cores", "\"none\"",
          "every matmul is the vendor's" },
        { "collectives", false, "\"auto\"", "observed.ranks", "1", "no run has several ranks" },
        { "hosts", false, "null", "observed.mpirun", "null", "no run has 'collectives: mpi'" },
        { "mpirun", false, "null", "observed.mpirun", "null", "no run has 'collectives: mpi'" },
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

bool dc_demand_outputs(dc_session *s, const dc_run *run)
{
    int weakest = DC_ON_LOGITS, n_missing = 0;
    bool has_texts = true;
    size_t n_empty = 0;
    size_t i;
    const json_t *request;
    json_array_foreach (dc_json_at(run->outcome.json, "requests"), i, request) {
        bool is_empty = dc_request_is_empty(request) && !dc_json_at(request, "trace");
        n_empty += is_empty;
        if (is_empty) continue;
        weakest = DC_MAX(weakest, (int)dc_request_offers(request));
        n_missing += dc_request_n_missing(request);
        has_texts &= dc_json_at(request, "text") != NULL;
    }
    if (!s->compare.is_given && !s->is_compare_settled) {
        s->compare.on = weakest;
        json_object_set_new(s->result, "compared", json_string(dc_compare_names[weakest]));
        if (weakest > DC_ON_LOGPROBS && !dc_json_at(dc_output_json(s, (dc_output){ run }), "trace"))
            dc_session_note(s,
                            "the answers have no logprobs, so only their %s are compared, which "
                            "hide most differences",
                            weakest == DC_ON_TEXT ? "texts" : "tokens");
    }
    s->is_compare_settled = true;
    bool needs_all = s->compare.on == DC_ON_LOGPROBS && n_missing;
    if (n_empty == i)
        dc_session_error(s, "%s: every output is empty, so there is nothing to compare", run->id);
    else if (weakest > s->compare.on || (s->compare.on == DC_ON_TEXT && !has_texts) ||
             (needs_all && s->compare.is_given))
        dc_session_error(
            s, "%s: some answers lack their %s, and what is missing is never taken to be equal",
            run->id, dc_compare_names[s->compare.on]);
    else {
        if (n_empty)
            dc_session_note(s,
                            "%s: %zu of the %zu outputs are empty, and two such are no comparison",
                            run->id, n_empty, i);
        if (needs_all)
            dc_session_note(s, "%s: %d logprobs are missing, so only the tokens are compared there",
                            run->id, n_missing);
        return true;
    }
    return false;
}
