/* names.h: the faults that `engine.faults` can plant. docs/audit.md describes each. */
#ifndef DC_FAULT_NAMES_H
#define DC_FAULT_NAMES_H

typedef enum {
    DC_GATE_OVERREAD,
    DC_LONG_PREFILL,
    DC_TUNING_RANK0,
    DC_STALE_PAGE,
    DC_SLOT_OVERFLOW,
    DC_PADDING_WRITE,
    DC_MIXED_STEP_OFFSET,
    DC_LSE_LAYOUT,
    DC_PREFIX_KEY,
    DC_BATCH_ROPE,
    DC_RANK_TIES,
    DC_PENALTY_ORDER,
    DC_RNG_RESET,
    DC_RARE_FLIP,
    DC_ARGMAX_TP,
    DC_ARGMAX_TAIL,
    DC_IDLE_ROW_TOKEN,
    DC_LOGPROB_OFFSET,
    DC_KNORM_SHARD,
    DC_RING_EVICT,
    DC_STALE_INPUT_TOKEN,
    DC_NEIGHBOUR_STOP,
    DC_LONG_NEIGHBOUR,
    DC_KEPT_DRAFT,
    DC_STALE_STATE,
    DC_DRAFT_IN_STATE,
    DC_STATE_GRID,
    DC_N_FAULTS,
} dc_fault;

extern const char *const dc_fault_names[]; /* NULL ends it */
extern const int dc_fault_defaults[];      /* of the parameter; 0 for a fault that has none */

typedef struct {
    unsigned planted; /* bit 1 << fault */
    int parameters[DC_N_FAULTS];
} dc_fault_set;

#endif
