/* ranks.h: the loops over a pass's ranks. */
#ifndef DC_RANKS_H
#define DC_RANKS_H

#include "engine/exec/pass.h"

/* Those that this process computes; and with those of other processes too. */
#define EACH_RANK(rank, pass)                                     \
    for (dc_rank *rank = (pass)->ranks + (pass)->comm->own.first; \
         rank < (pass)->ranks + (pass)->comm->own.first + (pass)->comm->own.count; rank++)
#define EACH_RANK_ANYWHERE(rank, pass) \
    for (dc_rank *rank = (pass)->ranks; rank < (pass)->ranks + (pass)->sharding.n_ranks; rank++)

/* Between these two, the ops of ranks that share a device may run side by side. */
static inline void dc_ranks_fork(const dc_pass *p, const dc_rank *rank)
{
    if (p->comm->own.count > 1) dc_device_fork(rank->device);
}

static inline void dc_ranks_join(const dc_pass *p)
{
    EACH_RANK (rank, p)
        dc_device_join(rank->device);
}

#endif
