#include "harness/runner/evidence.h"

#include "engine/serve/sampler.h"
#include "harness/runner/entry.h"

static int length_of(const dc_output *o)
{
    return dc_output_length(o) >= 0 ? dc_output_length(o) : (int)json_string_length(o->text);
}

/* NULL if the axis, a key of `generate`, had an effect on some prompt. */
static const char *why_idle(const dc_runner *r, const dc_run *run, const char *axis)
{
    static const char *const of_draws[] = { "generate.seed", "generate.top_k", "generate.top_p",
                                            NULL };
    const char *why = "no prompt's settings differ";
    for (int i = 0; i < r->inputs->prompts.n; i++) {
        const dc_generate *a = &run->against->generates[i], *b = &run->generates[i];
        if (dc_choose_alike(a, b) && dc_end_alike(a, b)) continue;
        if (dc_name_index(of_draws, axis) >= 0 && !dc_sampler_draws(a) && !dc_sampler_draws(b))
            why = "decoding is greedy, so nothing was drawn";
        else if (dc_choose_alike(a, b) && length_of(dc_runner_output(r, run->against, 0, i)) ==
                                              length_of(dc_runner_output(r, run, 0, i)))
            why = "every output ended at the same place";
        else
            return NULL;
    }
    return why;
}

static bool shows_its_prompts(const dc_run *run)
{
    bool shows = true;
    DC_EACH_OUTPUT (o, run)
        for (int i = 1; i < DC_MAX(o->n_prompt, 2) && !o->trace; i++)
            shows &= i < o->prompt_logprobs.n && o->prompt_logprobs.at[i] != DC_MISSING;
    return shows;
}

static int n_open(const dc_run *run)
{
    return run->settings.engine.batch + run->settings.workload.traffic.concurrency;
}

static bool is_served_in_turn(const dc_run *run)
{
    return n_open(run) > 1 && dc_json_int(run->outcome.observed, "max_batch") < 2;
}

/* NULL unless the run was to be warm, and was not seen to be. */
static const char *why_cold(dc_runner *r, const dc_run *run)
{
    const json_t *observed = run->outcome.observed;
    if (!run->settings.workload.history.warm) return NULL;
    if (run->outcome.outputs.at[0].n_cached >= 0 || dc_json_bool(observed, "counts_cache_hits"))
        return dc_json_int(observed, "cache_hits") ? NULL : "no token came from the cache";
    if (r->target->can.schedules_itself)
        return 2 * dc_json_int(observed, "quick_prefills") >= run->outcome.outputs.n
                   ? NULL
                   : "the server does not say whether a prompt came from its cache (vLLM does with "
                     "--enable-prompt-tokens-details)";
    dc_result_note(
        r->result,
        "the answers do not count cached tokens, so a warm run was not seen to use a cache");
    return NULL;
}

/* An output's last token is never fed back, and a full hit still computes the one before. */
static bool is_scored_from_cache(const dc_run *run)
{
    bool is_so = true;
    DC_EACH_OUTPUT (o, run)
        is_so &= o->n_prompt >= 0 && o->n_cached >= o->n_prompt + DC_MAX(length_of(o) - 2, 0);
    return is_so;
}

/* Of a run and its neighbour, the one that has the load or the cache which their axis is about. An
 * axis may list its values in either order. */
static const dc_run *busier_of(const dc_run *run)
{
    bool is_own = dc_streq(run->spec->axis, "history") ? run->settings.workload.history.warm
                                                       : n_open(run) >= n_open(run->against);
    return is_own ? run : run->against;
}

/* NULL unless a target that shows no steps was seen, or could not be seen, to do less than it was
 * asked. */
static const char *why_not_honoured(dc_runner *r, const dc_run *run, const char *axis)
{
    if ((dc_streq(axis, "batch") || dc_streq(axis, "traffic")) && is_served_in_turn(busier_of(run)))
        return "the requests were served one at a time, or none of the prompts was seen beside "
               "another. If that is intended, list the axis under 'optional'";
    if (dc_streq(axis, "length") && !(shows_its_prompts(run->against) && shows_its_prompts(run)))
        return "prompts of different lengths share only their prompt logprobs, and some of those "
               "are missing";
    if (dc_starts_with(axis, "generate.") &&
        json_equal(dc_json_at(run->outcome.observed, "bodies"),
                   dc_json_at(run->against->outcome.observed, "bodies")))
        return "both runs sent the same requests; see server.body";
    if (dc_streq(axis, "decode_vs_prefill") && is_scored_from_cache(run))
        return "the outputs came from the prefix cache, and were not prefilled again";
    return dc_streq(axis, "history") ? why_cold(r, busier_of(run)) : NULL;
}

/* A run's evidence may be that of only some of its prompts, and a pass speaks for those alone. A
 * server's cold run may have hit a cache that could not be emptied, so only hits beyond its count.
 */
static const char *check_each_request(dc_runner *r, const dc_run *pair, const char *axis)
{
    const dc_run *run = r->target->can.record ? pair : busier_of(pair),
                 *other = run == pair ? pair->against : pair;
    const dc_settings *asked = &run->settings;
    bool is_batch = (dc_streq(axis, "batch") && asked->engine.batch > 1) ||
                    (dc_streq(axis, "traffic") && asked->workload.traffic.concurrency),
         is_warm = dc_streq(axis, "history") && asked->workload.history.warm &&
                   r->target->can.schedules_itself,
         is_cache = is_warm || (dc_streq(axis, "prefix_cache") && asked->engine.prefix_cache);
    int n = r->inputs->prompts.n, n_untouched = 0;
    for (int i = 0; i < n; i++) {
        int n_anyway = is_warm && !other->settings.workload.history.warm
                           ? DC_MAX(dc_runner_output(r, other, 0, i)->n_cached, 0)
                           : 0;
        bool is_untouched = true;
        for (int pass = 0; pass < (r->target->can.replay ? 1 : dc_runner_n_passes(r, run));
             pass++) {
            const dc_output *o = dc_runner_output(r, run, pass, i);
            is_untouched &= (is_batch && o->batch == 1) ||
                            (is_cache && o->n_cached >= 0 && o->n_cached <= n_anyway);
        }
        n_untouched += is_untouched;
    }
    int n_drafting = dc_json_int(run->outcome.observed, "drafts.requests");
    if (dc_streq(axis, "speculate") && n_drafting && n_drafting < run->outcome.outputs.n)
        dc_result_note(r->result, "%s: only %d of the %d requests had a draft", run->id, n_drafting,
                       run->outcome.outputs.n);
    if (n_untouched == n && is_batch) return "no compared prompt shared a step";
    if (n_untouched == n && is_warm) return "the cold run took as many tokens from the cache";
    if (n_untouched && n_untouched < n)
        dc_result_note(r->result, "%s: only %d of the %d prompts %s", run->id, n - n_untouched, n,
                       is_batch ? "shared a step" : "took tokens from the cache");
    return NULL;
}

/* NULL if what was observed shows the setting at work; else why not, in `why`. */
static const char *why_not_observed(dc_error *why, dc_runner *r, const dc_run *run,
                                    const char *field)
{
    const char *axis = run->spec->axis;
    const json_t *seen = dc_json_at(run->outcome.observed, field),
                 *before = dc_json_at(run->against->outcome.observed, field);
    char *value = json_dumps(seen ? seen : json_null(), JSON_ENCODE_ANY);
    if (dc_streq(axis, "length") && json_integer_value(seen) < run->settings.workload.length)
        dc_error_set(why, "the longest prompt has %s tokens", value);
    else if (dc_streq(axis, "speculate") && !seen && !before)
        dc_error_set(
            why,
            "nothing was drafted: that needs a token that occurred before, and two more to come");
    else if (dc_streq(axis, "torch.attention") &&
             json_equal(dc_json_at(run->outcome.observed, "work_digest"),
                        dc_json_at(run->against->outcome.observed, "work_digest")))
        dc_error_set(why,
                     "the model ran the same ops as in %s, to the same bits; does its function use "
                     "'attention'?",
                     run->against->id);
    else if (seen == before || json_equal(seen, before)) /* both may be absent */
        dc_error_set(why, "%s was %s, as in %s", field, value, run->against->id);
    else if (dc_streq(axis, "batch") && json_integer_value(seen) < run->settings.engine.batch)
        dc_result_note(r->result, "%s: only %s %s", run->id, value,
                       r->target->can.record ? "sequences ever shared a step"
                                             : "requests were seen to be served at once");
    free(value);
    return *why->message ? why->message : NULL;
}

#define IDLE "%s: the varied setting had no effect: %s"

static bool has_worked(const dc_runner *r, const char *axis)
{
    for (int i = 0; i < r->runs.n; i++) {
        const dc_run *run = r->runs.at[i];
        if (dc_streq(run->spec->axis, axis) && run->outcome.json &&
            !json_object_get(r->idle, run->id))
            return true;
    }
    return false;
}

void dc_excuse_idle_runs(dc_runner *r)
{
    bool has_finding = false;
    const json_t *finding;
    size_t index;
    json_array_foreach (dc_json_at(r->result, "findings"), index, finding)
        has_finding |= !dc_json_bool(finding, "excused");
    json_t *errors = dc_json_at(r->result, "errors");
    for (int i = 0; i < r->runs.n; i++) {
        const dc_run *run = r->runs.at[i];
        const json_t *idle = run->entry ? json_object_get(r->idle, run->id) : NULL;
        bool agrees = dc_streq(dc_json_string(run->entry, "status"), "identical");
        if (!idle || !(((has_finding || !agrees) && r->target->can.schedules_itself) ||
                       dc_scenario_is_optional(r->scenario, run->spec->axis)))
            continue;
        char *error = dc_format(IDLE, run->id, dc_json_string(idle, "why"));
        for (size_t e = 0; e < json_array_size(errors); e++)
            if (dc_streq(json_string_value(json_array_get(errors, e)), error))
                json_array_remove(errors, e);
        dc_result_note(r->result, "%s: the varied setting had no visible effect: %s", run->id,
                       dc_json_string(idle, "why"));
        free(error);
        if (!agrees) continue;
        const char *axis = run->spec->axis;
        if (!has_worked(r, axis))
            dc_result_switch_off(r->result, "%s",
                                 dc_streq(axis, "history") ? "the prefix cache" : axis);
        dc_entry_set_status(run, "inconclusive");
    }
}

bool dc_took_place(dc_runner *r, const dc_run *run, dc_error *err)
{
    const char *axis = run->spec->axis;
    const dc_setting *setting = dc_setting_find(axis);
    const char *field = setting ? dc_setting_evidence(setting) : "pid",
               *why = field ? NULL : why_idle(r, run, axis);
    bool shows_steps = r->target->can.record;
    dc_error words = { "" };
    if (!why && !shows_steps) why = why_not_honoured(r, run, axis);
    if (!why && field && (shows_steps || !dc_streq(axis, "traffic")))
        why = why_not_observed(&words, r, run, field);
    if (!why) why = check_each_request(r, run, axis);
    if (why) dc_error_set(err, "%s", why);
    return !why;
}

/* As `vary: {batch: [8], repeats: 5}` asks of a baseline. */
static void note_idle_workload(dc_runner *r, const dc_run *baseline)
{
    if (r->target->can.record) return;
    if (is_served_in_turn(baseline))
        dc_result_switch_off(r->result, baseline->settings.engine.batch > 1 ? "batch" : "traffic");
    if (why_cold(r, baseline)) dc_result_switch_off(r->result, "the prefix cache");
}

void dc_demand_evidence(dc_runner *r, const dc_run *run)
{
    dc_error why;
    if (!run->against) note_idle_workload(r, run);
    if (!run->against || dc_took_place(r, run, &why)) return;
    dc_result_error(r->result, IDLE, run->id, why.message);
    if (!r->idle) r->idle = json_object();
    json_object_set_new(r->idle, run->id,
                        json_pack("{ss ss}", "axis", run->spec->axis, "why", why.message));
}

/* Of the runs that were made, with `value` as JSON: whether one has it at `path`, or one has not.
 */
static bool some_run(const json_t *result, const char *path, bool has, const char *value)
{
    json_t *wanted = json_loads(value, JSON_DECODE_ANY, NULL);
    bool found = false;
    size_t i;
    const json_t *run;
    json_array_foreach (dc_json_at(result, "runs"), i, run) {
        const json_t *own = dc_json_at(run, path);
        found |= dc_json_at(run, "observed") && json_equal(own ? own : json_null(), wanted) == has;
    }
    json_decref(wanted);
    return found;
}

void dc_note_idle_settings(json_t *result)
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
        { "cuda_graphs", true, "true", "observed.graphs", "{\"launches\": 0, \"padded_rows\": 0}",
          "no decode step ran on a GPU, and none was padded" },
        { "expert_parallel", true, "true", "observed.expert_parallel", "null",
          "no run has several ranks and experts under a tuned 'moe'" },
        { "fusion", true, "false", "observed.backend", "\"cpu\"", "no run is on a GPU" },
        { "collectives", false, "\"auto\"", "observed.ranks", "1", "no run has several ranks" },
        { "hosts", false, "null", "observed.mpirun", "null", "no run has 'collectives: mpi'" },
        { "mpirun", false, "null", "observed.mpirun", "null", "no run has 'collectives: mpi'" },
        { "prefix_cache", true, "true", "observed.cache_hits", "0",
          "no prompt found a block in the cache" },
        { "speculate", false, "null", "observed.drafts", "null", "nothing was drafted" },
        { "kv_blocks", false, "\"auto\"", "observed.pool_shortages", "0",
          "the pool never ran short" },
        { "threads", false, "\"auto\"", "observed.backend", "\"cuda\"", "no run is on the CPU" },
        { "isa", false, "\"auto\"", "observed.backend", "\"cuda\"", "no run is on the CPU" },
    };
    for (int i = 0; i < DC_COUNT(rules); i++) {
        char path[48];
        snprintf(path, sizeof path, "settings.%s", rules[i].setting);
        if (some_run(result, path, rules[i].has, rules[i].value) &&
            !some_run(result, rules[i].observation, false, rules[i].idle))
            dc_result_note(result, "engine.%s had no effect: %s", rules[i].setting, rules[i].why);
    }
}
