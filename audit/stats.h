/* stats.h: how much an audit has judged, and what it found outside its bounds. Plain data with no
 * pointers, so that a worker can send it as bytes. */
#ifndef DC_AUDIT_STATS_H
#define DC_AUDIT_STATS_H

#include "graph/row_id.h"
#include "kernels/oracle.h"

/* The three kinds of work that an audit divides its effort among. */
typedef enum { DC_WORK_MATMUL, DC_WORK_ATTENTION, DC_WORK_OTHER, DC_N_WORKS } dc_work;
extern const char *const dc_work_names[]; /* NULL ends it */
dc_work dc_work_of(dc_op op);

/* What was wrong: an element of the tap, a number that is reported beside `token`, or the frequency
 * of RoPE's pair `column`. */
typedef enum { DC_ASPECT_ELEMENT, DC_ASPECT_MARGIN, DC_ASPECT_TIES, DC_ASPECT_FREQUENCY } dc_aspect;

/* An op's first violation: at the earliest tap, and there the earliest in time. */
typedef struct {
    long n_elements; /* of the op, at any tap; 0 if it has no violation */
    dc_row_id at;
    int column;
    float value;
    dc_exact exact;
    dc_plan plan;
    bool is_foreign; /* a cached row that was written after other tokens */
    dc_aspect aspect;
    dc_dtype frequencies; /* to which those of RoPE were rounded; DC_FP32 if that was not seen */
} dc_violation;

typedef struct {
    int favourite; /* the request whose violations come first, or -1 */
    long n_computed[DC_N_WORKS], n_judged[DC_N_WORKS]; /* elements */

    /* The two sums are over what was judged. Side by side, gcc adds them as one vector, whose load
     * stalls on every element. */
    double squared_bounds;
    double worst; /* the largest error that was admitted, as a share of its bound */
    double squared_values;
    dc_violation violations[DC_N_OPS];
} dc_audit_stats;

/* Counts one element. Where fp64 itself overflows or meets a NaN, it is admitted and not counted.
 */
bool dc_audit_admits(dc_audit_stats *stats, dc_op op, dc_exact exact, float value);

/* The RMS of the bounds as a share of that of the fp64 values; 0 if those are all 0. */
double dc_audit_width(const dc_audit_stats *stats);

/* True if this is now the op's first violation. */
bool dc_audit_record_violation(dc_audit_stats *stats, dc_op op, const dc_violation *violation);

#endif
