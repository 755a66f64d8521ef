/* ranks.h: the loops over a pass's ranks. */
#ifndef DC_RANKS_H
#define DC_RANKS_H

#include "engine/forward/pass.h"

/* Those that this process computes; and with those of other processes too. */
#define EACH_RANK(rank, pass)                                     \
    for (dc_rank *rank = (pass)->ranks + (pass)->comm->own.first; \
         rank < (pass)->ranks + (pass)->comm->own.first + (pass)->comm->own.count; rank++)
#define EACH_RANK_ANYWHERE(rank, pass) \
    for (dc_rank *rank = (pass)->ranks; rank < (pass)->ranks + (pass)->sharding.n_ranks; rank++)

/* Those of EACH_RANK that compute the current tap themselves. Their ops may run side by side until
 * dc_ranks_join, which recording the tap calls. */
#define EACH_MAKER(rank, pass) \
    EACH_RANK (rank, pass)     \
        if (dc_rank_fork_if_maker(rank, pass))

static inline bool dc_rank_fork_if_maker(const dc_rank *rank, const dc_pass *p)
{
    bool is_maker = rank->taps[p->tap].source == rank->index;
    if (is_maker && p->comm->own.count > 1) dc_device_fork(rank->device);
    return is_maker;
}

static inline void dc_ranks_join(const dc_pass *p)
{
    EACH_RANK (rank, p)
        dc_device_join(rank->device);
}

#endif
