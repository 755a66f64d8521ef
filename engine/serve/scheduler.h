/* scheduler.h: continuous batching. Decides which positions of which sequences share the next step,
 * first come, first served, with prefill and decode mixed. It reads no clock and touches no tensor,
 * so the same arrivals give the same steps. */
#ifndef DC_SCHEDULER_H
#define DC_SCHEDULER_H

#include "base/status.h"
#include "engine/serve/kv_pool.h"
#include "engine/serve/sequence.h"
#include "kernels/plan.h"

/* A prefill that would take a step past this many rows waits for the next, unless it is first. */
enum { DC_MAX_PREFILL_ROWS = 8192 };

typedef DC_LIST(dc_sequence *) dc_sequences;

/* Positions [first, first + n_rows) of a sequence. */
typedef struct {
    dc_sequence *sequence;
    int first, n_rows;
    bool inherits;  /* the positions before `first` have just come from the prefix cache */
    int n_drafts;   /* the last so many rows are of guessed tokens */
    int n_rejected; /* after the step: the last so many of those are void */

    /* A recurrent state never takes in a draft, and is not cached. So it may lag behind `first`,
     * and then catches up from the inputs that the pages hold. */
    dc_scan_history scan;
} dc_slice;

static inline int dc_slice_end(const dc_slice *slice)
{
    return slice->first + slice->n_rows - slice->n_rejected;
}

typedef struct {
    int max_batch;
    int prefill_chunk; /* 0 for whole prompts */
    bool prefix_cache;
    dc_kv_pool *pool;
    int max_drafts;      /* of a decoding sequence */
    dc_ints free_states; /* slots that were given back, */
    int n_states;        /* of so many that were ever lent: at most `max_batch` */
    dc_sequences queue;  /* in order of arrival; the first `max_batch` run */
    DC_LIST(dc_slice) step;
    int n_preemptions, n_stalls;      /* for want of pages */
    int (*key_of_previous)(int page); /* a hook for a planted fault, or NULL */
} dc_scheduler;

/* Fills in `step`, and gives its sequences the pages that it needs. The first in the queue always
 * runs, so every sequence finishes if the pool can hold it alone. */
dc_status dc_scheduler_plan(dc_scheduler *scheduler, dc_error *err);

/* After the step: counts its rows as cached, but for the rejected ones, and lets go of the
 * sequences that have finished. */
void dc_scheduler_advance(dc_scheduler *scheduler);
void dc_scheduler_sweep(dc_scheduler *scheduler); /* only the letting go */

void dc_scheduler_release(dc_scheduler *scheduler);

#endif
