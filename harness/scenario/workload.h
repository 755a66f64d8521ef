/* workload.h: the axes that change what an engine is given, and not how it is set up. */
#ifndef DC_WORKLOAD_H
#define DC_WORKLOAD_H

#include "engine/settings.h"
#include "harness/scenario/node.h"

typedef enum { DC_STAGGERED, DC_BURSTS, DC_RANDOM_ARRIVALS, DC_RECORDED_ARRIVALS } dc_arrivals;
typedef enum { DC_ORDER_GIVEN, DC_ORDER_REVERSED, DC_ORDER_SHUFFLED } dc_order;
typedef enum { DC_MEMORY_UNTOUCHED, DC_MEMORY_ZEROS, DC_MEMORY_NAN } dc_memory;

extern const char *const dc_order_names[], *const dc_memory_names[]; /* NULL ends both */

/* Clients that keep sending requests, which are never compared. */
typedef struct {
    int concurrency; /* 0 for none */
    int arrivals;    /* dc_arrivals */
    int seed;
    const dc_node *prompts;                     /* NULL for fillers */
    bool has_own_concurrency, has_own_arrivals; /* or else timed prompts change the defaults */
} dc_traffic;

typedef struct {
    bool warm;  /* the prompts themselves ran before */
    int memory; /* dc_memory */
    const dc_node *after;
} dc_history;

typedef struct {
    dc_traffic traffic;
    dc_history history;
    int order;  /* dc_order */
    int length; /* at which prompts are cut, or 0 */
    bool decode_vs_prefill;
    int schedule; /* the seed of a random mix, or 0 */
} dc_workload;

dc_status dc_traffic_read(void *traffic, const dc_node *node, dc_error *err);
dc_status dc_history_read(void *history, const dc_node *node, dc_error *err);
json_t *dc_traffic_to_json(const void *traffic); /* NULL for none */
json_t *dc_history_to_json(const void *history); /* NULL for cold */

/* What a mix has to fit. */
typedef struct {
    int longest_prompt, longest_sequence;
    bool compares_logits;
} dc_mix_limits;

/* Turns workload->schedule into settings. A seed's meaning never changes. */
void dc_workload_mix(dc_workload *workload, dc_engine_settings *engine, dc_mix_limits limits);

#endif
