/* One tensor-core instruction on each tile, with nothing before or after it. It is mma.sync, but
 * wgmma where this is compiled for sm_90a. Launch <<<tiles, DC_PROBE_THREADS>>>. */
#include "kernels/cuda/device/common.cuh"
#include "kernels/mma_tile.h"

#define RESULTS "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])

/* Two neighbours in k, which a register holds together. */
DC_INLINE uint32_t pair_at(const uint16_t *factors, int index)
{
    return factors[index] | (uint32_t)factors[index + 1] << 16;
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define MULTIPLY(type)                                                          \
    asm volatile("wgmma.fence.sync.aligned;\n"                                  \
                 "wgmma.mma_async.sync.aligned.m64n8k16.f32." type "." type " " \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, %8, 1, 1, 1, 0;\n"        \
                 "wgmma.commit_group.sync.aligned;\n"                           \
                 "wgmma.wait_group.sync.aligned 0;"                             \
                 : RESULTS                                                      \
                 : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "l"(descriptor)  \
                 : "memory")

/* b goes to shared memory unswizzled, as two matrices of 8 columns by 8 k, 128 bytes apart. A
 * descriptor has the address and both strides, in units of 16 bytes. */
template <dc_dtype T>
DC_INLINE void multiply(float (&d)[4], const uint32_t (&x)[4], const dc_mma_tile &tile)
{
    __shared__ __align__(128) uint16_t b[2][DC_PROBE_COLUMNS][8];
    int column = threadIdx.x / DC_PROBE_K, k = threadIdx.x % DC_PROBE_K;
    b[k / 8][column][k % 8] = tile.b[column][k];
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    uint64_t apart = sizeof b[0] / 16,
             descriptor = (__cvta_generic_to_shared(b) & 0x3ffff) / 16 | apart << 16 | apart << 32;
    if constexpr (T == DC_FP16) MULTIPLY("f16");
    if constexpr (T == DC_BF16) MULTIPLY("bf16");
}
#else
#define MULTIPLY(type)                                                             \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "    \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : RESULTS                                                         \
                 : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(low), "r"(high))

template <dc_dtype T>
DC_INLINE void multiply(float (&d)[4], const uint32_t (&x)[4], const dc_mma_tile &tile)
{
    const uint16_t *column = tile.b[lane_id() / 4];
    uint32_t low = pair_at(column, lane_id() % 4 * 2),
             high = pair_at(column, lane_id() % 4 * 2 + 8);
    if constexpr (T == DC_FP16) MULTIPLY("f16");
    if constexpr (T == DC_BF16) MULTIPLY("bf16");
}
#endif

/* Under both instructions a warp has 16 rows, and a lane two neighbours in every eight of two. */
template <dc_dtype T> DC_INLINE void probe(dc_mma_tile &tile)
{
    int row = warp_id() * 16 + lane_id() / 4, first = lane_id() % 4 * 2;
    uint32_t x[4];
    float d[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        x[i] = pair_at(tile.a[row + i % 2 * 8], first + i / 2 * 8);
        d[i] = tile.c[row + i / 2 * 8][first + i % 2];
    }
    multiply<T>(d, x, tile);
#pragma unroll
    for (int i = 0; i < 4; i++)
        tile.d[row + i / 2 * 8][first + i % 2] = d[i];
}

KERNEL(probe_fp16, dc_probe_args, DC_PROBE_THREADS)
{
    probe<DC_FP16>(a.tiles[blockIdx.x]);
}

KERNEL(probe_bf16, dc_probe_args, DC_PROBE_THREADS)
{
    probe<DC_BF16>(a.tiles[blockIdx.x]);
}
