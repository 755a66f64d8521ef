/* limits.h: the statistics of a gap between two sets of logprobs, by name, and the limits that a
 * user sets on them. docs/mismatch.md defines each. */
#ifndef DC_LIMITS_H
#define DC_LIMITS_H

#include "harness/scenario/node.h"

typedef enum {
    DC_STAT_MEAN,
    DC_STAT_MEAN_ABS,
    DC_STAT_MAX_ABS,
    DC_STAT_K1,
    DC_STAT_K3,
    DC_STAT_MULT_ERROR,
    DC_STAT_PROB_GAP,
    DC_STAT_CHI2_TOKEN,
    DC_STAT_CHI2_SEQ,
    DC_STAT_ESS,
    DC_STAT_PEARSON,
    DC_N_STATS
} dc_stat;

typedef struct {
    const char *name;
    double ideal;  /* its value when there is no gap */
    bool is_floor; /* a limit is its least value; otherwise, its largest magnitude */
    struct {
        const char *trainer, *name;
    } logged[2]; /* the names that trainers log it under; zeroed where there are fewer */
} dc_stat_spec;

extern const dc_stat_spec dc_stat_specs[DC_N_STATS];

/* Zeroed is none. */
typedef struct {
    unsigned given; /* bit 1 << stat for each */
    double at[DC_N_STATS];
} dc_limits;

/* `name` is ours or a trainer's. */
dc_status dc_limits_set(dc_limits *limits, const char *name, const char *value, dc_error *err);
dc_status dc_limits_read(dc_limits *limits, const dc_node *map, dc_error *err); /* accepts NULL */

bool dc_limit_holds(const dc_limits *limits, dc_stat stat, double value); /* never for a NaN */

#endif
