/* Caches, traffic, history and schedules: harmless under invariant numerics, and located under
 * tuned. */
#include "base/random.h"
#include "engine/load/checkpoint.h"
#include "engine/serve/kv_pool.h"
#include "tests/live.h"

#define SHARING \
    "prompts: [{random: {length: 60, count: 3, shared_prefix: 40}}]\ngenerate: {max_tokens: 30}\n"

static const char *const builtins[] = { "builtin:tiny-llama", "builtin:tiny-moe",
                                        "builtin:tiny-neox" };

START_TEST(a_cached_page_is_known_by_all_that_came_before_it)
{
    const int a[DC_PAGE] = { 1 }, b[DC_PAGE] = { 2 };
    dc_kv_pool *pool = dc_kv_pool_new(3);
    int first = dc_kv_pool_take(pool), second = dc_kv_pool_take(pool);
    dc_kv_pool_publish(pool, first, -1, a);
    dc_kv_pool_publish(pool, second, first, b);
    dc_kv_pool_give_back(pool, second);
    dc_kv_pool_give_back(pool, first);
    ck_assert_int_eq(dc_kv_pool_take_cached(pool, -1, b), -1);
    ck_assert_int_eq(dc_kv_pool_take(pool), 2);      /* the empty one, */
    ck_assert_int_eq(dc_kv_pool_take(pool), second); /* and then the longest free */
    ck_assert_int_eq(dc_kv_pool_take_cached(pool, -1, a), first);
    ck_assert_int_eq(dc_kv_pool_take_cached(pool, first, b), -1);
    ck_assert_int_eq(dc_kv_pool_n_free(pool), 0);
    dc_kv_pool_free(pool);
}
END_TEST

/* The pool's rules, by looking at every page. Pages are told apart by their first token. */
enum { N_PLAIN_PAGES = 40 };

typedef struct {
    int n_holders, token;
    long serial, previous_serial, freed_at;
} plain_page;

static int plain_take(const plain_page *pages)
{
    int oldest = -1;
    for (int i = 0; i < N_PLAIN_PAGES; i++) {
        if (pages[i].n_holders) continue;
        if (!pages[i].serial) return i;
        if (oldest < 0 || pages[i].freed_at < pages[oldest].freed_at) oldest = i;
    }
    return oldest;
}

static int plain_find(const plain_page *pages, long previous_serial, int token)
{
    for (int i = 0; i < N_PLAIN_PAGES; i++)
        if (pages[i].serial && pages[i].previous_serial == previous_serial &&
            pages[i].token == token)
            return i;
    return -1;
}

START_TEST(the_pool_hands_out_the_pages_that_a_search_of_all_would)
{
    dc_kv_pool *pool = dc_kv_pool_new(N_PLAIN_PAGES);
    plain_page pages[N_PLAIN_PAGES] = { 0 };
    dc_random random = { 1 };
    int n_evicted = 0, n_hits = 0, n_wrong = 0;
    for (long now = 1; now < 100000 && !n_wrong; now++) {
        int page = dc_random_int(&random, 0, N_PLAIN_PAGES - 1),
            action = dc_random_int(&random, 0, 9);
        int previous = pages[page / 8].n_holders && page % 2 ? page / 8 : -1;
        const int tokens[DC_PAGE] = { dc_random_int(&random, 0, 2) };
        long previous_serial = previous < 0 ? 0 : pages[previous].serial;
        if (action == 0 && (page = plain_take(pages)) >= 0) {
            n_wrong += dc_kv_pool_take(pool) != page;
            n_evicted += pages[page].serial > 0;
            pages[page] = (plain_page){ 1 };
        } else if (action == 1) {
            page = plain_find(pages, previous_serial, *tokens);
            n_wrong += dc_kv_pool_take_cached(pool, previous, tokens) != page;
            if (page < 0) continue;
            pages[page].n_holders++;
            n_hits++;
            dc_kv_pool_give_back(pool, page);
            pages[page].n_holders--;
            pages[page].freed_at = now;
        } else if (action > 1 && action < 6 && pages[page].n_holders && !pages[page].serial) {
            dc_kv_pool_publish(pool, page, previous, tokens);
            pages[page] = (plain_page){ pages[page].n_holders, *tokens, now, previous_serial };
        } else if (action >= 6 && pages[page].n_holders) {
            dc_kv_pool_give_back(pool, page);
            pages[page].n_holders--;
            pages[page].freed_at = now;
        }
    }
    ck_assert_int_eq(n_wrong, 0);
    ck_assert_int_eq(dc_kv_pool_n_evicted(pool), n_evicted);
    ck_assert(n_evicted > 1000 && n_hits > 1000);
    dc_kv_pool_free(pool);
}
END_TEST

static const struct {
    const char *engine, *axis, *values, *evidence;
} axes[] = {
    { "", "prefix_cache", "[false, true]", "observed.cache_hits" },
    { "batch: 3", "kv_blocks", "[auto, 13]", "observed.preemptions" },
    { "", "traffic",
      "[none, {prompts: [{text: Hi, generate: {presence_penalty: 1}}], concurrency: 4}]",
      "observed.mixed_steps" },
    { "", "traffic", "[none, {concurrency: 4, arrivals: bursts}]", "observed.mixed_steps" },
    { "", "traffic", "[none, {concurrency: 4, arrivals: random}]", "observed.cancellations" },
    { "prefix_cache: true", "history", "[cold, warm]", "observed.history.requests" },
    { "prefix_cache: true", "history", "[cold, {after: [{random: {length: 50}}]}]",
      "observed.history.requests" },
    { "prefix_cache: true", "order", "[given, reversed]", "observed.cache_hits" },
    { "prefix_cache: true", "order", "[given, shuffled]", "observed.cache_hits" },
    { "", "decode_vs_prefill", "true", "observed.rescored_rows" },
    { "", "length", "{from: 3, to: 50}", "observed.max_prompt" },
};

START_TEST(an_axis_changes_nothing_under_invariant_and_is_located_under_tuned)
{
    const char *scenario =
        FORMAT("model: %s\n" SHARING "engine: {%s}\nvary: {%s: %s}\n", builtins[_i % 3],
               axes[_i].engine, axes[_i].axis, axes[_i].values);
    command c = run_scenario(scenario, "");
    EXITS(c, 0);
    ck_assert_ptr_null(strstr(c.out, "tensors differ"));
    ck_assert_int_gt(dc_json_int(item(c.result, "runs", 1), axes[_i].evidence), 0);

    c = run_scenario(scenario,
                     "--set engine.numerics=tuned --set engine.dtype=fp32 --set engine.tp=3");
    EXITS(c, 1);
    const json_t *finding = item(c.result, "findings", 0);
    ck_assert_str_eq(dc_json_string(finding, "axis"), axes[_i].axis);
    ck_assert(dc_json_bool(finding, "plans_differ"));
    ck_assert_int_gt(dc_json_int(finding, "elements.differing"),
                     0); /* also for an inherited or recomputed row */
}
END_TEST

START_TEST(unused_memory_is_never_read)
{
    command c = run_scenario(
        FORMAT("model: %s\n" SHARING
               "engine: {numerics: tuned, tp: 2}\nvary: {history: [cold, zeros, nan]}\n",
               builtins[_i]),
        "");
    EXITS(c, 0);
    ck_assert_str_eq(dc_json_string(item(c.result, "runs", 2), "observed.history.memory"), "nan");
}
END_TEST

START_TEST(rescoring_reports_the_models_own_choices)
{
    command c = run_scenario(TINY "prompts: [{random: {length: 20, count: 4}}]\ngenerate: "
                                  "{max_tokens: 60}\nengine: {numerics: tuned}\n"
                                  "vary: {decode_vs_prefill: true}\ncompare: tokens\n",
                             "");
    EXITS(c, 1);
    ck_assert_int_eq(dc_json_int(item(c.result, "runs", 1), "observed.steps"), 4);
}
END_TEST

static long total(const json_t *result, const char *field)
{
    long sum = 0;
    for (int i = 1; i < count(result, "runs"); i++)
        sum += dc_json_int(item(result, "runs", i), field);
    return sum;
}

static command run_schedules(const char *model, const char *arguments)
{
    return detcheck(FORMAT("run '%s' --out out --set model=%s %s",
                           in_project("scenarios/schedules.yaml"), model, arguments));
}

START_TEST(random_schedules_change_no_bit_and_each_can_be_replayed)
{
    command c = run_schedules(builtins[_i], "--set vary.schedules=30");
    EXITS(c, 0);
    ck_assert_ptr_null(strstr(c.out, "tensors differ"));
    static const char *const events[] = { "observed.cache_hits",    "observed.preemptions",
                                          "observed.evictions",     "observed.mixed_steps",
                                          "observed.cancellations", "observed.rescored_rows",
                                          "settings.length" };
    for (int i = 0; i < DC_COUNT(events); i++)
        ck_assert_msg(total(c.result, events[i]) > 0, "no %s", events[i]);
    command again = run_schedules(builtins[_i], "--set vary.schedules=[17]");
    ck_assert_str_eq(dc_json_string(item(again.result, "runs", 1), "observed.steps_digest"),
                     dc_json_string(item(c.result, "runs", 17), "observed.steps_digest"));
}
END_TEST

/* With most ops pinned, the first difference comes late, where a wrong account of inputs would
 * show. */
START_TEST(rounding_is_never_called_a_bug)
{
    static const char *const pins[] = { "[]", "[matmul,allreduce]",
                                        "[matmul,allreduce,attention,norm]" };
    command c =
        run_schedules("builtin:tiny-moe", FORMAT("--set vary.schedules=12 --set 'engine={numerics: "
                                                 "tuned, tp: 3, pin: %s}' --set expect=diverged",
                                                 pins[_i]));
    EXITS(c, 0);
    if (_i == 2) ck_assert_str_eq(dc_json_string(item(c.result, "findings", 0), "op"), "moe");
}
END_TEST

START_TEST(a_nan_is_a_finding_though_all_runs_agree)
{
    dc_checkpoint *c;
    save_builtin("builtin:tiny-llama", "m", 1);
    OK(dc_checkpoint_open(&c, "builtin:tiny-llama", &err));
    ((float *)dc_checkpoint_find(c, "model.layers.2.mlp.up_proj.weight")->bytes)[300L * 128] = NAN;
    OK(dc_safetensors_save("m/model.safetensors", c->tensors.at, c->tensors.n, &err));
    dc_checkpoint_free(c);
    command run = run_scenario("model: m\nprompts: [{ids: [1, 2]}]\nengine: {tp: 2}\nvary: {batch: "
                               "[1, 3]}\nexpect: diverged\n",
                               "");
    EXITS(run, 1);
    CONTAINS(run.out, "diverged: baseline has a NaN or an infinity, first at layers.2.up");
    CONTAINS(run.out, "position 0 (in the prompt): matmul on rank 1");
    CONTAINS(read_file("out/report.html"), "layers.2.up");
    ck_assert_int_eq(count(run.result, "findings"), 1);
}
END_TEST

static const dc_ops *honest;

/* The third call is rank 2's first. */
static void careless_add(dc_device *device, const dc_add_args *args)
{
    static int n_calls;
    honest->add(device, args);
    dc_device_join(device);
    if (++n_calls == 3) args->out[128 + 5] += 1;
}

START_TEST(ranks_that_disagree_on_a_replicated_tensor_are_seen)
{
    dc_model *model = open_builtin("tiny-llama");
    dc_engine *engine;
    OK(dc_engine_new(
        &engine, model,
        &(dc_engine_options){ { DC_BACKEND_CPU, .tuned = true, .batch = 1, .tp = 3 }, 4, 8 },
        &err));
    dc_device *device = dc_engine_placement(engine)->devices.at[0];
    dc_ops ops = *(honest = device->ops);
    ops.add = careless_add;
    device->ops = &ops;
    dc_sequence *s =
        dc_sequence_new(0, &(dc_ints){ (int[]){ 1, 2 }, 2 }, &(dc_generate){ .max_tokens = 1 });
    dc_engine_submit(engine, s);
    OK(dc_engine_step(engine, &err));
    dc_step step = dc_engine_last_step(engine);
    ck_assert_int_eq(step.n_anomalies, 1);
    dc_anomaly want = { DC_RANKS_DISAGREE, dc_graph_find(&model->graph, "layers.0.attn_residual"),
                        .rank = 2, .row = 1 };
    ck_assert(memcmp(step.anomalies, &want, sizeof want) == 0);
    dc_engine_free(engine);
    dc_sequence_free(s);
    dc_model_free(model);
}
END_TEST

START_TEST(messages_go_through_a_template)
{
    write_file("p.jsonl", "{\"messages\": [{\"role\": \"user\", \"content\": \"深度\"}]}");
    static const char scenario[] = TINY "prompts: [{messages: [{role: user, content: 007}]}, "
                                        "{file: p.jsonl}]\nvary: {restarts: 2}\n";
    command c = run_scenario(scenario, "");
    EXITS(c, 0);
    ck_assert_str_eq(dc_json_string(item(c.result, "prompts", 0), "text"), "user: 007\nassistant:");
    ck_assert_str_eq(dc_json_string(item(c.result, "prompts", 1), "text"),
                     "user: 深度\nassistant:");
    setenv("DETCHECK_PYTHON", "/bin/false", 1);
    c = run_scenario(scenario, "");
    EXITS(c, 2);
    CONTAINS(c.err, "s.yaml:2: chat templates need Python");
}
END_TEST

void serving_suite(TCase *tests)
{
    ADD(a_cached_page_is_known_by_all_that_came_before_it);
    ADD(the_pool_hands_out_the_pages_that_a_search_of_all_would);
    ADD_SAMPLE(an_axis_changes_nothing_under_invariant_and_is_located_under_tuned, DC_COUNT(axes),
               2);
    ADD_TABLE(unused_memory_is_never_read, builtins);
    ADD(rescoring_reports_the_models_own_choices);
    ADD_SAMPLE(random_schedules_change_no_bit_and_each_can_be_replayed, DC_COUNT(builtins), 3);
    ADD_SAMPLE(rounding_is_never_called_a_bug, 3, 3);
    ADD(a_nan_is_a_finding_though_all_runs_agree);
    ADD(ranks_that_disagree_on_a_replicated_tensor_are_seen);
    ADD(messages_go_through_a_template);
}
