#include "harness/scenario/workload.h"

#include "base/random.h"

#include <limits.h>

const char *const dc_order_names[] = { "given", "reversed", "shuffled", NULL };
const char *const dc_memory_names[] = { "untouched", "zeros", "nan", NULL };
static const char *const arrival_names[] = { "staggered", "bursts", "random", "recorded", NULL };

dc_status dc_traffic_read(void *traffic, const dc_node *node, dc_error *err)
{
    static const char *const keys[] = { "prompts", "concurrency", "arrivals", "seed", NULL },
                             *const none[] = { "none", NULL };
    dc_traffic *t = traffic;
    *t = (dc_traffic){ 0 };
    if (node->kind == DC_NODE_SCALAR) {
        if (dc_node_choice(&(int){ 0 }, node, "traffic", none, err) == DC_OK) return DC_OK;
        return dc_node_fail(
            err, node, "traffic must be none or a mapping such as {prompts: [Hi], concurrency: 4}");
    }
    *t = (dc_traffic){ .concurrency = 1,
                       .prompts = dc_node_get(node, "prompts"),
                       .has_own_concurrency = dc_node_get(node, "concurrency"),
                       .has_own_arrivals = dc_node_get(node, "arrivals") };
    DC_TRY(dc_node_check_keys(node, "traffic", keys, err));
    DC_TRY(dc_node_int(&t->concurrency, dc_node_get(node, "concurrency"), "traffic.concurrency", 1,
                       4096, err));
    DC_TRY(dc_node_int(&t->seed, dc_node_get(node, "seed"), "traffic.seed", 0, INT_MAX, err));
    return dc_node_choice(&t->arrivals, dc_node_get(node, "arrivals"), "traffic.arrivals",
                          arrival_names, err);
}

dc_status dc_history_read(void *history, const dc_node *node, dc_error *err)
{
    static const char *const keys[] = { "after", "warm", "memory", NULL }, *const words[] = {
        "cold", "zeros", "nan", "warm", NULL
    };
    dc_history *h = history;
    *h = (dc_history){ .after = dc_node_get(node, "after") };
    if (node->kind == DC_NODE_SCALAR) {
        int word = 0;
        DC_TRY(dc_node_choice(&word, node, "history", words, err));
        *h = (dc_history){ .warm = word == 3, .memory = word % 3 };
        return DC_OK;
    }
    DC_TRY(dc_node_check_keys(node, "history", keys, err));
    DC_TRY(dc_node_bool(&h->warm, dc_node_get(node, "warm"), "history.warm", err));
    return dc_node_choice(&h->memory, dc_node_get(node, "memory"), "history.memory",
                          dc_memory_names, err);
}

json_t *dc_traffic_to_json(const void *traffic)
{
    const dc_traffic *t = traffic;
    if (!t->concurrency) return NULL;
    return json_pack("{si ss si so*}", "concurrency", t->concurrency, "arrivals",
                     arrival_names[t->arrivals], "seed", t->seed, "prompts",
                     t->prompts ? dc_node_to_json(t->prompts) : NULL);
}

json_t *dc_history_to_json(const void *history)
{
    const dc_history *h = history;
    if (!h->warm && !h->memory && !h->after) return NULL;
    return json_pack("{sb ss so*}", "warm", h->warm, "memory", dc_memory_names[h->memory], "after",
                     h->after ? dc_node_to_json(h->after) : NULL);
}

/* Each draw is a statement of its own, since C leaves the order of initialisers open. */
void dc_workload_mix(dc_workload *w, dc_engine_settings *engine, dc_mix_limits limits)
{
    static const int chunks[] = { 0, 0, 1, 5, 16, 37 };
    dc_random random = { dc_random_at(w->schedule, 0) };
    engine->batch = dc_random_int(&random, 1, 6);
    engine->prefill_chunk = chunks[dc_random_int(&random, 0, DC_COUNT(chunks) - 1)];
    engine->prefix_cache = dc_random_int(&random, 0, 2) > 0;
    int n_spare_pages = dc_random_int(&random, 0, 15);
    engine->kv_blocks =
        n_spare_pages < 10 ? DC_CEIL_DIV(limits.longest_sequence, DC_PAGE) + 1 + n_spare_pages : 0;
    w->traffic.concurrency = dc_random_int(&random, 1, 4);
    w->traffic.arrivals = DC_RANDOM_ARRIVALS;
    w->traffic.seed = w->schedule;
    w->history.warm = dc_random_int(&random, 0, 3) == 0;
    w->history.memory = dc_random_int(&random, DC_MEMORY_UNTOUCHED, DC_MEMORY_NAN);
    w->order = dc_random_int(&random, DC_ORDER_GIVEN, DC_ORDER_SHUFFLED);
    int twist = dc_random_int(&random, 0, 9),
        length = dc_random_int(&random, 1, limits.longest_prompt);
    if (twist == 0) w->decode_vs_prefill = true;
    if (twist == 1 && limits.compares_logits && !w->decode_vs_prefill) w->length = length;
}
