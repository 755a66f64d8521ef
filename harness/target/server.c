/* The `server` target: plays a job's passes to a live server, and reports what it saw there. */
#include "base/clock.h"
#include "harness/target/about.h"
#include "harness/target/api.h"
#include "harness/target/asks.h"
#include "harness/target/gateway.h"
#include "harness/target/probe.h"
#include "harness/target/script.h"
#include "harness/target/sender.h"
#include "harness/target/sighting.h"
#include "harness/target/target.h"

#include <math.h>

typedef struct {
    dc_target target;
    dc_link link;
    bool tests_cache; /* in some run of the scenario */
    bool is_used;     /* the process that is up has been sent prompts */
    bool is_reset;    /* its last reset worked */
    dc_probe probe;
} server;

typedef struct {
    server *server;
    dc_link *link;
    const dc_job *job;
    dc_sender sender;
    dc_asks asks;
    dc_sightings sightings; /* under a probe */

    /* Of the compared requests, in all passes: */
    int most_overlap, n_quick_prefills;
    double n_counted_hits; /* by the server's counters, where no reply has its own; or -1 */
    bool lacks_logprobs;   /* some have fewer than they count tokens, beyond an end token */
    double n_tokens, seconds;
} run;

static bool is_concurrent(const dc_job *job)
{
    return job->settings.engine.batch + job->settings.workload.traffic.concurrency > 1;
}

/* See overlap.h. No two of these requests are equal, since a gateway may keep replies. */
static dc_status measure_pace(run *r, dc_error *err)
{
    dc_pace *pace = &r->link->pace;
    dc_sender *s = &r->sender;
    dc_status st = DC_OK;
    int number = 10;
    for (dc_pace_begin(pace); st == DC_OK && !pace->is_settled;) {
        json_t *burst = json_array(), *alone = json_array(), *answers = json_array();
        for (int i = 0; i < pace->burst; i++)
            json_array_append_new(burst, dc_ask_timed(r->job, number++, pace->n_tokens));
        for (int i = 0; i < DC_N_SHORT_ALONE + DC_N_LONG_ALONE; i++)
            json_array_append_new(
                alone, dc_ask_timed(r->job, number++, i < DC_N_SHORT_ALONE ? 1 : pace->n_tokens));
        s->timings.n = 0;
        dc_progress_show(s->watch->progress, "timing the server", 0);
        st = dc_send_wave(answers, s, burst, 0, pace->burst, err);
        if (st == DC_OK) st = dc_send_in_turn(answers, s, alone, err);
        if (st == DC_OK) dc_pace_add_round(pace, &s->timings);
        json_decref(answers);
        json_decref(alone);
        json_decref(burst);
    }
    s->n_retries = 0;
    return st;
}

/* By a route for that, or by a request for the prompt's logprobs. The compared request does not ask
 * for those, since that would keep it from the cache. Without ids, an output is joined to its
 * prompt as text, which the result then says. */
static dc_status add_prompt_ids(json_t *answer, run *r, const json_t *ask, dc_error *err)
{
    const json_t *route = dc_json_at(r->link->api, "tokenize");
    if (!dc_json_at(ask, "prompt") || dc_json_at(answer, "prompt_ids")) return DC_OK;
    json_t *ids = NULL, *reply = NULL;
    if (route) {
        json_t *body = json_pack("{sO}", dc_json_string(route, "field"), dc_json_at(ask, "prompt"));
        json_object_update(body, dc_json_at(route, "always"));
        dc_link_call(&reply, r->link, dc_json_string(route, "path"), body, r->sender.watch, err);
        ids = dc_api_pick(reply, dc_json_at(route, "reply"));
    } else if (r->job->will_be_scored && dc_json_at(r->link->api, "completion.scoring")) {
        json_t *asks = json_pack("[{sO si sb}]", "prompt", dc_json_at(ask, "prompt"), "max_tokens",
                                 1, "prompt_logprobs", true);
        dc_send_in_turn(reply = json_array(), &r->sender, asks, err);
        ids = json_incref(dc_json_at(json_array_get(reply, 0), "prompt_ids"));
        json_decref(asks);
    }
    if (json_array_size(ids) == (size_t)dc_json_int(answer, "prompt_tokens"))
        json_object_set(answer, "prompt_ids", ids);
    json_decref(ids);
    json_decref(reply);
    return dc_watch_check(r->sender.watch, err);
}

/* The server's counters speak of this wave only if it looked up no other tokens meanwhile. */
static dc_status send_counted_wave(json_t *answers, run *r, int first, int n, dc_error *err)
{
    const dc_watch *watch = r->sender.watch;
    dc_cache_counters before = { NAN, NAN };
    if (r->job->earlier.n) before = dc_about_cache(r->link, watch);
    double start = dc_seconds(), n_sent = 0;
    DC_TRY(dc_send_wave(answers, &r->sender, r->asks.asks, first, n, err));
    r->seconds += dc_seconds() - start;
    json_t *own = json_array_get(answers, first);
    if (isnan(before.n_hits) || dc_json_at(own, "cached_tokens")) return DC_OK;
    dc_cache_counters after = dc_about_cache(r->link, watch);
    for (int i = first; i < first + n; i++)
        n_sent += dc_json_number(json_array_get(answers, i), "prompt_tokens");
    double n_hits = after.n_hits - before.n_hits;
    if (!(after.n_queried - before.n_queried <= n_sent && n_hits >= 0 && n_hits <= n_sent))
        return DC_OK;
    r->n_counted_hits = fmax(r->n_counted_hits, 0) + (n > 1 ? n_hits : 0);
    if (n == 1) json_object_set_new(own, "cached_tokens", json_integer((json_int_t)n_hits));
    return DC_OK;
}

/* The longest that the server has said this prompt's prefill took while it `was_alone`. */
static double time_prefill(run *r, const json_t *ask, const json_t *answer, bool was_alone)
{
    json_t *key = dc_json_digest(ask);
    double longest = json_number_value(json_object_get(r->link->prefills, json_string_value(key)));
    if (was_alone) longest = fmax(longest, dc_json_number(answer, "prompt_milliseconds"));
    json_object_set_new(r->link->prefills, json_string_value(key), json_real(longest));
    json_decref(key);
    return longest;
}

/* Marks each answer with the requests that were seen beside it. A prefill that takes a third of its
 * earlier time shows a cache where nothing counts its hits. */
static void add_evidence(json_t *answers, run *r, const json_t *earlier)
{
    const dc_timings *timings = &r->sender.timings;
    for (size_t i = 0; i < json_array_size(earlier); i++)
        time_prefill(r, json_array_get(r->asks.earlier, i), json_array_get(earlier, i), true);
    for (const dc_timing *t = timings->at; t < timings->at + timings->n; t++) {
        r->n_tokens += t->n_tokens;
        if (t->ask < 0 || r->asks.prompts.at[t->ask] < 0) continue;
        json_t *answer = json_array_get(answers, t->ask);
        int n_logprobs = (int)json_array_size(dc_json_at(answer, "logprobs"));
        r->lacks_logprobs |= n_logprobs && n_logprobs + 1 < dc_json_int(answer, "output_tokens");
        int overlap = dc_overlap(&r->link->pace, timings, t);
        r->most_overlap = DC_MAX(r->most_overlap, overlap);
        if (is_concurrent(r->job)) json_object_set_new(answer, "batch", json_integer(overlap));
        double now = dc_json_number(answer, "prompt_milliseconds"),
               then = time_prefill(r, json_array_get(r->asks.asks, t->ask), answer,
                                   !is_concurrent(r->job));
        r->n_quick_prefills += r->job->settings.workload.history.warm &&
                               !dc_json_at(answer, "cached_tokens") && now > 0 && 3 * now < then;
    }
}

static dc_status send_waves(json_t *answers, run *r, int pass, dc_error *err)
{
    dc_sender *s = &r->sender;
    int batch = r->job->settings.engine.batch, n = r->asks.prompts.n;
    s->timings.n = 0;
    dc_traffic_begin(s);
    for (int first = 0; first < n; first += batch) {
        DC_TRY(send_counted_wave(answers, r, first, batch, err));
        dc_progress_show(s->watch->progress, s->watch->label,
                         (pass + (double)(first + batch) / n) / r->job->n_passes);
    }
    double start = dc_seconds();
    DC_TRY(dc_traffic_end(s, err));
    r->seconds += dc_seconds() - start;
    return DC_OK;
}

static dc_status mark(int *out, run *r, dc_error *err)
{
    return r->job->settings.probing
               ? dc_probe_mark(out, &r->server->probe, r->link, r->sender.watch, err)
               : DC_OK;
}

/* Of several requests for one output, the first has all its positions. */
static void add_sightings(run *r, const json_t *answers, int first, int end)
{
    for (int prompt = 0; r->job->settings.probing && prompt < r->job->requests.n; prompt++) {
        int i = 0;
        while (r->asks.prompts.at[i] != prompt)
            i++;
        DC_PUSH(r->sightings, (dc_sighting){ json_incref(json_array_get(answers, i)), first, end });
    }
}

/* Whether a balancer could deal out the second pass just as it did the first. */
static bool may_take_turns(const run *r)
{
    return r->job->n_passes > 1 && !r->link->launch.start.n && !is_concurrent(r->job) &&
           !r->job->settings.probing;
}

/* Each pass starts from an empty cache, and then has its history. */
static dc_status send_pass(json_t *requests, run *r, int pass, dc_error *err)
{
    dc_sender *s = &r->sender;
    json_t *earlier = json_array(), *answers = json_array();
    long long n_before = r->link->load.n_requests;
    r->server->is_reset = dc_link_reset(r->link, s->watch);
    s->salt = r->job->earlier.n ? ++r->link->n_salts : 0;
    dc_status st = dc_send_in_turn(earlier, s, r->asks.earlier, err);
    s->is_warm = r->job->earlier.n > 0;
    s->prompts = &r->asks.prompts;
    int first = 0, end = 0;
    if (st == DC_OK) st = mark(&first, r, err);
    if (st == DC_OK) st = send_waves(answers, r, pass, err);
    if (st == DC_OK) st = mark(&end, r, err);
    if (st == DC_OK) add_sightings(r, answers, first, end);
    s->salt = s->is_warm = false;
    s->prompts = NULL;
    if (st == DC_OK) add_evidence(answers, r, earlier);
    for (int i = 0; st == DC_OK && pass == 0 && !r->job->scored && i < r->asks.prompts.n; i++)
        if (r->asks.prompts.at[i] >= 0)
            st =
                add_prompt_ids(json_array_get(answers, i), r, json_array_get(r->asks.asks, i), err);
    if (st == DC_OK && !r->job->settings.probing) st = dc_gateway_refuse_replays(s, err);
    if (st == DC_OK && pass == 0 && may_take_turns(r))
        st = dc_gateway_shift_turns(s, n_before, err);
    if (st == DC_OK) st = dc_asks_collect(requests, &r->asks, r->job, answers, err);
    json_decref(answers);
    json_decref(earlier);
    return st;
}

/* Whether each request can be kept from the cache by a field that the scenario leaves to us. */
static bool can_bypass_cache(const dc_link *link)
{
    const char *salt = dc_json_string(link->api, "completion.fields.salt");
    const char *field =
        *salt ? salt
              : json_object_iter_key(json_object_iter(dc_json_at(link->api, "completion.cold")));
    return field && !json_object_get(link->launch.body, field);
}

static json_t *digest_of_bodies(const run *r)
{
    json_t *bodies = json_array(), *ask, *body;
    size_t i;
    json_array_foreach (r->asks.asks, i, ask)
        if (dc_api_encode(&body, r->link->api, ask, &r->link->launch, &(dc_error){ "" }) == DC_OK)
            json_array_append_new(bodies, body);
    json_t *digest = dc_json_digest(bodies);
    json_decref(bodies);
    return digest;
}

static void describe_cache(json_t *json, const run *r, const json_t *first, bool was_fresh)
{
    json_t *observed = dc_json_at(json, "observed");
    bool is_hit = !r->job->earlier.n && dc_json_int(first, "cached_tokens") > 1 &&
                  !r->job->settings.workload.order;
    const char *cache = is_hit                               ? "unverified"
                        : r->server->is_reset                ? "reset"
                        : can_bypass_cache(r->link)          ? "bypassed"
                        : was_fresh && r->job->n_passes == 1 ? "fresh"
                                                             : "unverified";
    if (dc_streq(cache, "unverified"))
        dc_json_add_line(dc_json_at(json, "notes"),
                         "the server's prefix cache could not be emptied, so its state is "
                         "unverified, and a difference may come from a warm cache%s",
                         dc_json_at(r->link->api, "reset") && !r->link->launch.may_reset
                             ? "; --set server.reset=true lets detcheck empty it, for all its users"
                             : "");
    else if (!r->server->tests_cache)
        json_object_set_new(json, "switched_off",
                            json_string("the server's prefix cache, which detcheck kept cold"));
    dc_json_extend(
        observed,
        json_pack("{ss sI sb so*}", "cache", cache, "cache_hits",
                  dc_json_long(observed, "cache_hits") + (json_int_t)fmax(r->n_counted_hits, 0),
                  "counts_cache_hits", dc_json_at(first, "cached_tokens") || r->n_counted_hits >= 0,
                  "quick_prefills",
                  r->n_quick_prefills ? json_integer(r->n_quick_prefills) : NULL));
}

static void add_notes(json_t *notes, const run *r)
{
    if (r->sender.n_retries)
        dc_json_add_line(notes, "the server answered 429 or 503, and requests were sent again, so "
                                "a run with retries had a different batch than planned");
    if (r->lacks_logprobs)
        dc_json_add_line(notes, "some replies have logprobs for only a part of the tokens that "
                                "they count, so the rest is compared as text, if it is shown");
    if (r->link->may_replay)
        dc_json_add_line(notes, "the server refused a test request, so a cache of replies in front "
                                "of the model is not ruled out");
    if (json_object_size(r->link->fingerprints) > 1)
        dc_json_add_line(notes, "the replies differ in their system_fingerprint, so a difference "
                                "may come from unequal replicas behind this URL");
}

static json_t *describe(const run *r, json_t *requests, bool was_fresh)
{
    json_t *launch = json_copy(r->link->description);
    json_object_del(launch, "vars");
    json_object_update(launch, r->link->about);
    json_t *json = dc_asks_outcome(requests, &r->asks, r->job, launch, "server");
    json_decref(launch);
    describe_cache(json, r, json_array_get(requests, 0), was_fresh);
    add_notes(dc_json_at(json, "notes"), r);
    dc_json_extend(dc_json_at(json, "observed"),
                   json_pack("{so si si so* so so}", "bodies", digest_of_bodies(r), "max_batch",
                             r->most_overlap, "retries", r->sender.n_retries, "pid",
                             r->link->process.pid ? json_integer(r->link->process.pid) : NULL,
                             "step_seconds", dc_json_rounded(r->seconds, 4), "tokens_per_second",
                             dc_json_rounded(r->n_tokens / r->seconds, 4)));
    return json;
}

/* What the recording shows takes the place of what clocks and counters suggest. */
static dc_status describe_probed(dc_outcome *out, run *r, json_t *requests, bool was_fresh,
                                 dc_error *err)
{
    dc_recording *recording;
    json_t *report, *request;
    dc_status st =
        dc_probe_end(&recording, &report, &r->server->probe, r->link, r->sender.watch, err);
    if (st == DC_OK)
        st = dc_sightings_settle(recording, requests, dc_json_at(report, "isolation.violation"),
                                 &r->sightings, err);
    if (st != DC_OK) {
        dc_recording_free(recording);
        json_decref(report);
        return st;
    }
    size_t i;
    r->n_counted_hits = 0;
    json_array_foreach (requests, i, request)
        r->most_overlap = DC_MAX(r->most_overlap, dc_json_int(request, "batch"));
    json_t *json = describe(r, requests, was_fresh);
    dc_json_extend(dc_json_at(json, "observed"),
                   json_pack("{sO* sO*}", "probe", dc_json_at(report, "engine"), "pin",
                             dc_json_at(report, "pin")));
    dc_json_extend(json, json_pack("{sO* sO* so}", "weights", dc_json_at(report, "weights"),
                                   "isolation", dc_json_at(report, "isolation"), "probe", report));
    dc_probe_add_notes(json, report, &r->job->settings.torch.pin);
    *out = dc_outcome_of(json);
    out->recording = recording;
    return DC_OK;
}

static dc_status play(dc_outcome *out, run *r, dc_job *job, const dc_watch *watch, dc_error *err)
{
    server *s = r->server;
    pid_t before = r->link->process.pid;
    bool needs_emptying = s->is_used && !can_bypass_cache(r->link) && !s->is_reset;
    DC_TRY(dc_probe_raise(&s->probe, r->link, job, job->restarts || needs_emptying, watch, err));
    if (!r->link->about) r->link->about = dc_about_server(r->link, watch);
    bool is_fresh = r->link->process.pid != before;
    s->is_used = true;
    job->offers_scores = job->scores_prompts && dc_json_at(r->link->api, "completion.scoring");
    job->scores_prompts = job->compares_prompts;
    DC_TRY(dc_asks_plan(&r->asks, job, err));
    if (is_concurrent(job) && !r->link->pace.is_settled && !job->settings.probing)
        DC_TRY(measure_pace(r, err));
    json_t *requests = json_array();
    dc_status st = DC_OK;
    for (int pass = 0; pass < job->n_passes && st == DC_OK; pass++)
        st = send_pass(requests, r, pass, err);
    if (st == DC_OK) st = dc_link_demand_alive(r->link, err);
    if (st == DC_OK && job->settings.probing)
        st = describe_probed(out, r, requests, is_fresh, err);
    else if (st == DC_OK)
        *out = dc_outcome_of(describe(r, requests, is_fresh));
    json_decref(requests);
    return st;
}

static dc_status run_server(dc_outcome *out, dc_target *target, const dc_job *given,
                            const dc_watch *watch, dc_error *err)
{
    server *s = (server *)target;
    dc_job job = *given;
    run r = { s, &s->link, &job, dc_sender_new(&s->link, &job, watch), .n_counted_hits = -1 };
    dc_status st = play(out, &r, &job, watch, err);
    dc_sender_release(&r.sender);
    dc_asks_release(&r.asks);
    dc_sightings_release(&r.sightings);
    if (st != DC_OK) {
        dc_probe_abandon(&s->probe);
        dc_link_explain(&s->link, err);
        dc_link_drop(&s->link); /* whose state is now anybody's guess */
    }
    return st;
}

static void close_server(dc_target *target)
{
    dc_link_release(&((server *)target)->link);
    dc_probe_release(&((server *)target)->probe);
    free(target);
}

static json_t *explain(dc_target *target, const dc_question *question, const dc_watch *watch)
{
    server *s = (server *)target;
    return dc_probe_explain(&s->probe, &s->link, question, watch);
}

static json_t *sum_up(const dc_target *target)
{
    const dc_link *link = &((const server *)target)->link;
    return json_pack("{s{sI sI si} sO*}", "load", "requests", link->load.n_requests,
                     "output_tokens", link->load.n_tokens, "most_at_once", link->load.most_at_once,
                     "known_remedies", dc_json_at(link->api, "remedies"));
}

static void write_script(dc_text *out, const dc_target *target, const dc_repro_jobs *script)
{
    dc_server_script(out, ((const server *)target)->link.scenario, script);
}

static dc_status check_requests(const dc_job *job, const dc_launch *launch, bool has_probe,
                                dc_error *err)
{
    const dc_requests *lists[] = { &job->requests, &job->background, &job->earlier };
    DC_TRY(dc_launch_key(&(const char *){ NULL }, launch, err));
    json_t *api;
    dc_status st = dc_api_load(&api, launch->api, err);
    for (int l = 0; l < DC_COUNT(lists); l++) {
        for (int i = 0; i < lists[l]->n && st == DC_OK; i++) {
            json_t *ask = dc_ask_of(&lists[l]->at[i]), *body;
            st = dc_api_encode(&body, api, ask, launch, err);
            json_decref(body);
            json_decref(ask);
        }
    }
    if (st == DC_OK && job->scores_prompts && !dc_json_at(api, "completion.scoring"))
        st = dc_fail(err,
                     "prompts of different lengths share only their prompt logprobs, which the api "
                     "%s does not give; put length under each",
                     launch->api);
    if (st == DC_OK && has_probe && !dc_json_at(api, "probe"))
        st = dc_fail(err, "server.probe needs the api vllm, sglang or llama.cpp, and this is %s",
                     launch->api);
    json_decref(api);
    return st;
}

dc_status dc_server_open(dc_target **out, const dc_scenario *scenario, const dc_inputs *inputs,
                         const char *folder, dc_error *err)
{
    dc_status st = DC_OK;
    bool can_start = false, tests_cache = false;
    for (const dc_run_spec *spec = scenario->matrix.runs.at;
         st == DC_OK && spec < scenario->matrix.runs.at + scenario->matrix.runs.n; spec++) {
        dc_launch launch;
        dc_job job = dc_job_new(inputs, &spec->settings, 1);
        job.scores_prompts = dc_streq(spec->axis, "length");
        st = dc_launch_read(&launch, scenario, &spec->settings.vars, NULL, err);
        if (st == DC_OK && check_requests(&job, &launch, scenario->has_probe, err) != DC_OK)
            st = dc_node_fail(err, scenario->launch, "%s", err->message);
        can_start = launch.start.n > 0;
        tests_cache |= job.earlier.n > 0;
        dc_launch_release(&launch);
        dc_job_release(&job);
    }
    DC_TRY(st);
    server s = { { run_server,
                   close_server,
                   { .restart = can_start,
                     .reprompt = true,
                     .probe = scenario->has_probe,
                     .schedules_itself = true },
                   scenario->has_probe ? explain : NULL,
                   .script = write_script,
                   .sum_up = sum_up },
                 dc_link_new(scenario, folder),
                 tests_cache };
    *out = dc_memdup(&s, 1, sizeof s);
    return DC_OK;
}
