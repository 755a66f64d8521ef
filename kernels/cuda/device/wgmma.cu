/* The large matmul of mma.cu with Hopper's own instructions, which sum as mma.sync does. It is
 * compiled for sm_90a alone, and the simulator does not run it.
 *
 * A block stays on its SM and takes tile after tile. One thread has the copy engine fill a ring of
 * slabs, with zeros beyond the matrices, and two warpgroups each multiply half of a tile's rows. */
#include "kernels/cuda/device/outputs.cuh"

constexpr int CLUSTER = DC_WGMMA_CLUSTER, BAND = 8; /* clusters, one below the other */
constexpr int TILE = DC_LARGE_TILE, BOX = DC_WGMMA_BOX, GROUP = 4 * WARP;
constexpr int BOX_SIZE = BOX * BOX * sizeof(uint16_t), SLAB_SIZE = 4 * BOX_SIZE,
              W_AT = 2 * BOX_SIZE;
constexpr int STAGES = DC_WGMMA_RING / SLAB_SIZE, SWIZZLE_SPAN = 1024;

using sums = float[TILE / 8][4];

DC_INLINE void await(unsigned barrier, unsigned phase)
{
    asm volatile("{ .reg .pred done;\n"
                 "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra again; }" ::"r"(barrier),
                 "r"(phase)
                 : "memory");
}

DC_INLINE void sync_cluster()
{
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/* A place in the ring. Each slab has a barrier that says it is full, and one that says it is free.
 */
struct ring {
    unsigned slabs, barriers, stage, phase;

    __device__ __forceinline__ unsigned slab() const
    {
        return slabs + stage * SLAB_SIZE;
    }

    __device__ __forceinline__ unsigned full() const
    {
        return barriers + stage * 16;
    }

    __device__ __forceinline__ unsigned free() const
    {
        return full() + 8;
    }

    __device__ __forceinline__ void advance()
    {
        if (++stage < STAGES) return;
        stage = 0;
        phase ^= 1;
    }
};

/* A cluster's blocks have tiles one below the other, and so share their weights. Tiles go down a
 * band of rows before they go right, so that those in flight find each other's slabs in L2. */
template <typename F> DC_INLINE void each_tile(const dc_matmul_args &m, F visit)
{
    int down = DC_CEIL_DIV(m.rows, CLUSTER * TILE), across = DC_CEIL_DIV(m.n, TILE);
    for (int i = blockIdx.x / CLUSTER; i < down * across; i += gridDim.x / CLUSTER) {
        int top = i / (BAND * across) * BAND, height = min(down - top, BAND), at = i - top * across;
        visit(((top + at % height) * CLUSTER + blockIdx.x % CLUSTER) * TILE, at / height * TILE);
    }
}

#define COPY_BOX "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"

DC_INLINE void fetch_slabs(const dc_wgmma_args &a, ring r)
{
    each_tile(a.matmul, [&](int row, int column) {
        for (int k = 0; k < a.matmul.w.k; k += BOX, r.advance()) {
            await(r.free(), r.phase ^ 1);
            asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(r.full()),
                         "n"(SLAB_SIZE)
                         : "memory");
            asm volatile(COPY_BOX " [%0], [%1, {%2, %3}], [%4];" ::"r"(r.slab()), "l"(&a.x), "r"(k),
                         "r"(row), "r"(r.full())
                         : "memory");
            int half = blockIdx.x % CLUSTER;
            asm volatile(COPY_BOX ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(
                             r.slab() + W_AT + half * BOX_SIZE),
                         "l"(&a.w), "r"(column + half * BOX), "r"(k), "r"(r.full()),
                         "h"((uint16_t)3)
                         : "memory");
        }
    });
}

/* Of an operand in shared memory, in rows of 128 bytes that are swizzled in groups of eight. Boxes
 * that stand side by side are BOX_SIZE apart. */
DC_INLINE uint64_t descriptor(unsigned address)
{
    return (address & 0x3ffff) / 16 | (uint64_t)BOX_SIZE / 16 << 16 |
           (uint64_t)SWIZZLE_SPAN / 16 << 32 | 1ULL << 62;
}

#define FOUR(j) "+f"(c[j][0]), "+f"(c[j][1]), "+f"(c[j][2]), "+f"(c[j][3])
#define SIXTEEN(j) FOUR(j), FOUR((j) + 1), FOUR((j) + 2), FOUR((j) + 3)
#define CHAINS SIXTEEN(0), SIXTEEN(4), SIXTEEN(8), SIXTEEN(12)
#define TEN(t) \
    "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define WGMMA(type)                                                                             \
    asm volatile("{ .reg .pred adds; setp.ne.u32 adds, %66, 0;\n"                               \
                 "wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {" TEN() TEN(1) \
                     TEN(2) TEN(3) TEN(4) TEN(5) "%60,%61,%62,%63}, "                           \
                                                 "%64, %65, adds, 1, 1, 0, 1; }"                \
                 : CHAINS                                                                       \
                 : "l"(x), "l"(w), "r"((unsigned)(continues || k > 0)))

/* Starts to add a slab's products to the chains, or to +0 unless it `continues` them. */
template <dc_dtype T> DC_INLINE void extend(sums &c, unsigned slab, int half, bool continues)
{
    uint64_t x = descriptor(slab + half * BOX_SIZE), w = descriptor(slab + W_AT);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int k = 0; k < BOX; k += SIDE) {
        if constexpr (T == DC_FP16) WGMMA("f16");
        if constexpr (T == DC_BF16) WGMMA("bf16");
        x += SIDE * sizeof(uint16_t) / 16;
        w += SIDE * BOX * sizeof(uint16_t) / 16;
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Both blocks fill a slab, so each is told that this warp has read it. */
DC_INLINE void release(unsigned barrier)
{
    if (lane_id() >= CLUSTER) return;
    asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;\n"
                 "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(barrier),
                 "r"(lane_id())
                 : "memory");
}

template <dc_dtype T> DC_INLINE void multiply_tiles(const call<dc_wgmma_args> &a, ring r, int half)
{
    const dc_matmul_args &m = a.matmul;
    sums c;
    each_tile(m, [&](int first_row, int first_column) {
        sums totals = {};
        for (int begin = 0; begin < m.w.k; begin += m.segment) {
            unsigned last_read = 0;
            for (int k = begin; k < min(begin + m.segment, m.w.k); k += BOX, r.advance()) {
                await(r.full(), r.phase);
                extend<T>(c, r.slab(), half, k > begin);
                asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
                if (k > begin) release(last_read);
                last_read = r.free();
            }
            asm volatile("wgmma.wait_group.sync.aligned 0;" : CHAINS::"memory");
            release(last_read);
#pragma unroll
            for (int i = 0; i < TILE / 2; i++)
                totals[i / 4][i % 4] += c[i / 4][i % 4];
        }
#pragma unroll
        for (int i = 0; i < 2; i++) {
            int row = first_row + half * BOX + warp_id() % 4 * 16 + i * 8 + lane_id() / 4;
            write_pairs<T>(m, a.epilogue, row < m.rows ? row : -1, first_column, totals, i);
        }
    });
}

/* Launch <<<at most a block an SM, DC_WGMMA_THREADS, DC_WGMMA_RING>>>. */
template <dc_dtype T> DC_INLINE void wgmma(const call<dc_wgmma_args> &a)
{
    __shared__ uint64_t barriers[STAGES][2];
    ring r = { DC_ROUND_UP((unsigned)__cvta_generic_to_shared(dynamic_shared), SWIZZLE_SPAN),
               (unsigned)__cvta_generic_to_shared(barriers) };
    if (threadIdx.x < 2 * STAGES)
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;\n"
                     "fence.mbarrier_init.release.cluster;" ::"r"(r.barriers + threadIdx.x * 8),
                     "r"(threadIdx.x % 2 ? 2 * GROUP / WARP * CLUSTER : 1)
                     : "memory");
    sync_cluster();
    /* The shuffle tells the compiler that a warp agrees on this. */
    int group = __shfl_sync(ALL_LANES, threadIdx.x / GROUP, 0);
    if (group == 0) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (threadIdx.x == 0) fetch_slabs(a, r);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        multiply_tiles<T>(a, r, group - 1);
    }
    sync_cluster(); /* the other block may still release a slab here */
}

#define WGMMA_KERNEL(name, dtype)                                        \
    extern "C" __global__ void __launch_bounds__(DC_WGMMA_THREADS, 1)    \
        __cluster_dims__(CLUSTER, 1, 1)                                  \
            name##_kernel(const __grid_constant__ call<dc_wgmma_args> a) \
    {                                                                    \
        wgmma<dtype>(a);                                                 \
    }

WGMMA_KERNEL(wgmma_fp16, DC_FP16)
WGMMA_KERNEL(wgmma_bf16, DC_BF16)
