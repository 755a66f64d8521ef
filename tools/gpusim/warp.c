/* Runs blocks and warps in a shuffled order, and the instructions that steer them. */
#include "tools/gpusim/warp.h"

#include "base/random.h"

#include <assert.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>

void warp_fault(const warp *w, const instruction *in, int lane, CUresult code, const char *format,
                ...)
{
    char cause[256];
    va_list args;
    va_start(args, format);
    vsnprintf(cause, sizeof cause, format, args);
    va_end(args);
    block *b = w->block;
    gpusim_fail(code, "%s, PTX line %d (%s), block (%u, %u, %u), thread %d: %s",
                b->launch->kernel->name, in->line, in->spelling, b->index[0], b->index[1],
                b->index[2], w->index * WARP + lane, cause);
    longjmp(b->abandon, (int)code);
}

uint32_t block_random(block *b, uint32_t limit)
{
    return (uint32_t)(dc_random_at(b->random++, 0) % limit);
}

/* Takes lanes out of the active ones; they will go on at `pc`. */
static void park(warp *w, uint32_t mask, int pc)
{
    EACH_LANE (lane)
        w->pcs[lane] = HAS(mask, lane) ? pc : w->pcs[lane];
    w->active &= ~mask;
    w->rejoin = 0;
}

/* The lanes that are furthest behind go first, which brings a warp together again. */
static void choose_lanes(warp *w)
{
    park(w, w->active, w->pc);
    uint32_t ready = w->live & ~w->waiting;
    if (!ready) {
        int lane = __builtin_ctz(w->live);
        warp_fault(w, &w->block->launch->kernel->code.at[w->pcs[lane]], lane,
                   CUDA_ERROR_LAUNCH_FAILED,
                   "a divergent barrier: the warp's lanes wait for each other in different places");
    }
    int pc = INT_MAX, rejoin = INT_MAX;
    uint32_t here = 0;
    EACH_LANE (lane) {
        int own = HAS(ready, lane) ? w->pcs[lane] : INT_MAX;
        pc = DC_MIN(pc, own);
    }
    EACH_LANE (lane) {
        int later = HAS(ready, lane) && w->pcs[lane] > pc ? w->pcs[lane] : INT_MAX;
        rejoin = DC_MIN(rejoin, later);
        here |= (uint32_t)(w->pcs[lane] == pc) << lane;
    }
    w->pc = pc;
    w->rejoin = rejoin;
    w->active = here & w->live;
    w->waiting &= ~w->active;
}

/* Blocks run one after another, and every store is seen at once. */
void run_fence(warp *w, const instruction *in)
{
}

void run_branch(warp *w, const instruction *in)
{
    if (w->enabled == w->active)
        w->pc = in->target;
    else
        park(w, w->enabled, in->target);
}

void run_return(warp *w, const instruction *in)
{
    w->live &= ~w->enabled;
    w->active &= ~w->enabled;
    w->waiting = 0; /* they may have been waiting for these */
    w->rejoin = 0;
}

bool warp_converge(warp *w, uint32_t members)
{
    int pc = w->pc - 1;
    uint32_t absent = members & w->live & ~w->enabled;
    if (!absent) return true;
    if (!(absent & ~w->waiting)) { /* they may be waiting right here */
        uint32_t here = 0;
        EACH_LANE (lane)
            here |= (uint32_t)(w->pcs[lane] == pc) << lane;
        if (!(absent & ~here)) {
            w->waiting &= ~absent;
            w->active |= absent;
            w->enabled |= absent;
            return true;
        }
    }
    w->waiting |= w->enabled;
    park(w, w->enabled, pc);
    return false;
}

bool warp_align(warp *w, const instruction *in)
{
    if (w->live != UINT32_MAX)
        warp_fault(w, in, __builtin_ctz(w->enabled), CUDA_ERROR_LAUNCH_FAILED,
                   "it needs the whole warp, and lane %d is gone", __builtin_ctz(~w->live));
    return warp_converge(w, UINT32_MAX);
}

void run_block_barrier(warp *w, const instruction *in)
{
    if (warp_converge(w, UINT32_MAX)) w->barrier = w->pc - 1;
}

static bool converge_whole_warp(warp *w, const instruction *in, int mask_operand)
{
    int lane = __builtin_ctz(w->enabled);
    if (source(w, in, mask_operand)->low[lane] != UINT32_MAX)
        warp_fault(w, in, lane, CUDA_ERROR_NOT_SUPPORTED, "only the full member mask is simulated");
    return warp_converge(w, UINT32_MAX);
}

void run_warp_barrier(warp *w, const instruction *in)
{
    if (converge_whole_warp(w, in, 0)) w->epoch++;
}

/* shfl.sync.MODE.b32 d|p, a, b, c, members. It orders no memory. */
void run_shuffle(warp *w, const instruction *in)
{
    if (!converge_whole_warp(w, in, 3)) return;
    const uint32_t *a = source(w, in, 0)->low, *b = source(w, in, 1)->low,
                   *c = source(w, in, 2)->low;
    char mode = in->spelling[strlen("shfl.sync.")];
    uint32_t values[WARP], in_range = 0;
    EACH_LANE (lane) {
        int step = (int)(b[lane] & 31), segment = (int)(c[lane] >> 8 & 31), first = lane & segment;
        int bound = first | ((int)(c[lane] & 31) & ~segment);
        int from = mode == 'u'   ? lane - step
                   : mode == 'd' ? lane + step
                   : mode == 'b' ? lane ^ step
                                 : first | (step & ~segment);
        bool valid = mode == 'u' ? from >= bound : from <= bound;
        if (!valid) from = lane;
        if (HAS(w->enabled, lane) && !HAS(w->enabled, from))
            warp_fault(w, in, lane, CUDA_ERROR_LAUNCH_FAILED,
                       "it reads lane %d, which has returned", from);
        values[lane] = a[from];
        in_range |= (uint32_t)valid << lane;
    }
    commit(w, w->registers[in->to[0].row].low, values);
    if (in->n_to > 1) commit_predicate(w, in->to[1], in_range);
}

/* Until it stands at a block barrier, or has returned. */
static void run_warp(warp *w)
{
    const instruction *code = w->block->launch->kernel->code.at;
    for (w->barrier = -1; w->live && w->barrier < 0;) {
        if (w->pc >= w->rejoin) choose_lanes(w);
        const instruction *in = &code[w->pc++];
        w->enabled = w->active;
        if (in->guard >= 0)
            w->enabled &= w->registers[in->guard].low[0] ^ (0 - (uint32_t)in->guard_negated);
        if (w->enabled) in->run(w, in);
    }
}

static void start_warp(warp *w, unsigned n_threads)
{
    const launch *l = w->block->launch;
    unsigned n_lanes = DC_MIN(n_threads - w->index * WARP, WARP);
    w->pc = 0;
    w->live = w->active = (uint32_t)((1ULL << n_lanes) - 1);
    w->waiting = 0;
    w->rejoin = INT_MAX;
    w->copies.n = 0;
    for (int axis = 0; axis < 3; axis++)
        EACH_LANE (lane)
            w->registers[CTAID + axis].low[lane] = w->block->index[axis];
    if (w->block->first_epoch > 1) return; /* the rest is as it was in the launch's first block */
    EACH_LANE (lane) {
        for (unsigned axis = 0, thread = w->index * WARP + lane; axis < 3;
             thread /= l->size[axis++]) {
            w->registers[TID + axis].low[lane] = thread % l->size[axis];
            w->registers[NTID + axis].low[lane] = l->size[axis];
            w->registers[NCTAID + axis].low[lane] = l->grid[axis];
        }
    }
}

/* All threads of the block must stand at the same barrier. False if all have returned. */
static bool pass_barrier(warp *warps, int n_warps, unsigned n_threads)
{
    warp *first = NULL;
    unsigned n_there = 0;
    for (warp *w = warps; w < warps + n_warps; w++) {
        if (!first && w->live) first = w;
        if (first && w->barrier == first->barrier) n_there += __builtin_popcount(w->live);
    }
    if (first && n_there < n_threads)
        warp_fault(first, &first->block->launch->kernel->code.at[first->barrier], 0,
                   CUDA_ERROR_LAUNCH_FAILED, "a divergent barrier: %u of %u threads reach it",
                   n_there, n_threads);
    return first;
}

/* A seeded order of [0, n) that needs no memory: steps of a size that has no factor in common. */
typedef struct {
    uint64_t at, step, n;
} shuffle;

static shuffle shuffle_of(block *b, uint64_t n)
{
    assert(n > 0);
    static const uint64_t primes[] = { 2147483647, 2147483629, 2147483587, 2147483579,
                                       2147483563, 2147483549, 2147483543 };
    return (shuffle){ block_random(b, UINT32_MAX) % n,
                      primes[block_random(b, DC_COUNT(primes))] % n, n };
}

static uint64_t shuffle_next(shuffle *s)
{
    return s->at = (s->at + s->step) % s->n;
}

static void run_blocks(block *b, warp *warps, int n_warps, unsigned n_threads)
{
    const unsigned *grid = b->launch->grid;
    shuffle blocks = shuffle_of(b, (uint64_t)grid[0] * grid[1] * grid[2]);
    for (uint64_t i = 0; i < blocks.n; i++) {
        for (uint64_t axis = 0, index = shuffle_next(&blocks); axis < 3; index /= grid[axis++])
            b->index[axis] = (unsigned)(index % grid[axis]);
        b->first_epoch = b->epoch + 1;
        for (int w = 0; w < n_warps; w++)
            start_warp(&warps[w], n_threads);
        do {
            b->epoch++;
            shuffle order = shuffle_of(b, n_warps);
            for (int w = 0; w < n_warps; w++)
                run_warp(&warps[shuffle_next(&order)]);
        } while (pass_barrier(warps, n_warps, n_threads));
    }
}

static CUresult run_until_fault(block *b, warp *warps, int n_warps, unsigned n_threads)
{
    if (setjmp(b->abandon)) return CUDA_ERROR_LAUNCH_FAILED;
    run_blocks(b, warps, n_warps, n_threads);
    return CUDA_SUCCESS;
}

CUresult launch_run(const launch *l, uint64_t seed)
{
    /* Kept between launches: registers start with whatever was left in them, as on a GPU. */
    static lanes *registers;
    static size_t capacity;
    unsigned n_threads = l->size[0] * l->size[1] * l->size[2];
    int n_warps = (int)DC_CEIL_DIV(n_threads, WARP);
    size_t needed = (size_t)n_warps * l->kernel->n_registers;
    if (!registers || needed > capacity) {
        free(registers);
        capacity = needed;
        registers = aligned_alloc(_Alignof(lanes), capacity * sizeof *registers);
        memset(registers, 0xa5, capacity * sizeof *registers);
    }
    shared_variable last = shared_variable_of(l, DYNAMIC_VARIABLE);
    block b = { l, .shared = dc_alloc(last.first_word + last.size / 4, sizeof(shared_word)),
                .random = seed };
    warp warps[WARP];
    for (int w = 0; w < n_warps; w++)
        warps[w] = (warp){ &b, w, registers + (size_t)w * l->kernel->n_registers };
    CUresult result = run_until_fault(&b, warps, n_warps, n_threads);
    for (int w = 0; w < n_warps; w++)
        free(warps[w].copies.at);
    free(b.shared);
    return result;
}
