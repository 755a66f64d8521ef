/* warp.h: the state of a running kernel. An instruction is run for a whole warp at once; lanes that
 * branch apart wait their turn, and join again where their paths meet. */
#ifndef GPUSIM_WARP_H
#define GPUSIM_WARP_H

#include "tools/gpusim/gpusim.h"
#include "tools/gpusim/ptx.h"

#include <setjmp.h>
#include <string.h>

#define EACH_LANE(lane) for (int lane = 0; lane < WARP; lane++)
#define HAS(mask, lane) ((mask) >> (lane)&1)

/* Who touched a shared word, and between which barriers. */
typedef struct {
    uint32_t epoch, warp_epoch;
    int16_t warp, lane; /* -1 for more than one */
} access;

typedef struct {
    uint32_t value;
    access write, read;
    uint32_t copy_epoch; /* in which a cp.async to it began that nobody has waited for; or 0 */
} shared_word;

/* One lane's cp.async of 16 bytes, until the lane waits for its group. */
typedef struct {
    shared_word *to;
    uint32_t lane, group;
    uint32_t n_words;
} async_copy;

typedef struct {
    const kernel *kernel;
    int device;
    unsigned grid[3], size[3];
    const unsigned char *params;
    bool is_hopper;          /* or else its tensor cores are Ampere's */
    uint32_t dynamic_shared; /* bytes */
} launch;

typedef struct {
    const launch *launch;
    unsigned index[3];
    shared_word *shared;
    uint32_t epoch, first_epoch; /* barriers are counted on through all blocks of a launch */
    uint64_t random;
    jmp_buf abandon;
} block;

struct warp {
    block *block;
    int index;
    lanes *registers;
    uint32_t epoch; /* of its own barriers */

    int pc;
    uint32_t live;    /* lanes that have not returned */
    uint32_t active;  /* at `pc` */
    uint32_t enabled; /* those of them whose guard is true */
    uint32_t waiting; /* of the others, those at a barrier that the rest has yet to reach */
    int pcs[WARP];    /* of the lanes that are not active */
    int rejoin;       /* the lowest pc of a lane that is neither active nor waiting */
    int barrier;      /* the pc of the block barrier at which the warp stands, or -1 */

    DC_LIST(async_copy) copies;
    uint32_t n_groups[WARP]; /* of copies, that each lane has committed */
};

/* Returns the launch's fault, if it has one. `seed` shuffles blocks, warps and atomics. */
CUresult launch_run(const launch *l, uint64_t seed);

/* Abandons the launch. */
_Noreturn void warp_fault(const warp *w, const instruction *in, int lane, CUresult code,
                          const char *format, ...) DC_PRINTF(5, 6);

/* True once all live lanes of `members` are here. Until then, those that are here wait. */
bool warp_converge(warp *w, uint32_t members);

/* For an .aligned instruction, which all 32 lanes must run together; false until they do. */
bool warp_align(warp *w, const instruction *in);

uint32_t block_random(block *b, uint32_t limit);

handler run_fence, run_branch, run_return, run_block_barrier, run_warp_barrier,
    run_shuffle;                                           /* warp.c */
handler run_load, run_store, run_prefetch, run_atomic_add; /* access.c */
handler run_copy_async, run_commit_copies, run_await_copies, run_load_matrices;
handler run_mma; /* mma.c */

static inline const lanes *source(const warp *w, const instruction *in, int i)
{
    return in->from[i].constant ? in->from[i].constant : &w->registers[in->from[i].row];
}

static inline uint64_t wide(const lanes *row, int lane)
{
    return (uint64_t)row->high[lane] << 32 | row->low[lane];
}

/* Its size is 0 if there is no such variable. */
static inline shared_variable shared_variable_of(const launch *l, uint32_t variable)
{
    const kernel *k = l->kernel;
    if (variable < (uint32_t)k->shared.n) return k->shared.at[variable];
    return (shared_variable){ DC_ROUND_UP(k->n_shared_words, WARP),
                              variable == DYNAMIC_VARIABLE ? l->dynamic_shared : 0 };
}

/* Writes the enabled lanes only. */
static inline void commit(const warp *w, uint32_t *restrict to, const uint32_t *restrict values)
{
    uint32_t mask = w->enabled;
    if (mask == UINT32_MAX) {
        memcpy(to, values, WARP * sizeof *to);
        return;
    }
    EACH_LANE (lane) {
        uint32_t chosen = 0 - HAS(mask, lane);
        to[lane] = (values[lane] & chosen) | (to[lane] & ~chosen);
    }
}

static inline void commit_predicate(const warp *w, operand to, uint32_t mask)
{
    uint32_t *predicate = w->registers[to.row].low;
    *predicate = (mask & w->enabled) | (*predicate & ~w->enabled);
}

/* The low bits of `x` as `type` reads them, in 64 bits. */
static inline uint64_t extend(uint64_t x, ptx_type type)
{
    int unused = 64 - type.bits;
    return type.kind == 's' ? (uint64_t)((int64_t)(x << unused) >> unused) : x << unused >> unused;
}

#endif
