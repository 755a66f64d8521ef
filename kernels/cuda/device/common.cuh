/* common.cuh: how kernels are declared, and the warp's part of a sum over lanes.
 * The build passes -fmad=false, so the only FMAs are those that are spelt out. */
#ifndef DC_COMMON_CUH
#define DC_COMMON_CUH

#include "base/status.h"
#include "kernels/cuda/launch.h"

#define KERNEL(name, type, threads)                          \
    extern "C" __global__ void __launch_bounds__(threads, 1) \
        name##_kernel(const __grid_constant__ type a)

/* One kernel for each dtype, from a template whose first parameter is the dtype. */
#define TYPED_KERNEL(name, suffix, dtype, type, threads, body, ...) \
    KERNEL(name##_##suffix, type, threads)                          \
    {                                                               \
        body<dtype, __VA_ARGS__>(a);                                \
    }
#define TYPED_KERNELS(name, ...)                   \
    TYPED_KERNEL(name, fp32, DC_FP32, __VA_ARGS__) \
    TYPED_KERNEL(name, fp16, DC_FP16, __VA_ARGS__) \
    TYPED_KERNEL(name, bf16, DC_BF16, __VA_ARGS__)
#define NARROW_KERNELS(name, ...)                  \
    TYPED_KERNEL(name, fp16, DC_FP16, __VA_ARGS__) \
    TYPED_KERNEL(name, bf16, DC_BF16, __VA_ARGS__)

constexpr int WARP = DC_WARP_LANES;
constexpr unsigned ALL_LANES = 0xffffffffU;

/* As many bytes as the launch asked for. */
extern __shared__ __align__(128) char dynamic_shared[];

DC_INLINE int lane_id()
{
    return threadIdx.x % WARP;
}

DC_INLINE int warp_id()
{
    return threadIdx.x / WARP;
}

DC_INLINE size_t flat_index()
{
    return (size_t)blockIdx.x * DC_FLAT_THREADS + threadIdx.x;
}

/* Lane l adds lane l + s, for s = 16 down to 1. Addition commutes, so exchanging both ways leaves
 * lane 0's result in every lane. */
template <typename T> DC_INLINE T warp_sum(T x)
{
#pragma unroll
    for (int s = WARP / 2; s > 0; s /= 2)
        x += __shfl_xor_sync(ALL_LANES, x, s);
    return x;
}

/* Of each LANES neighbours. `x` is not a NaN. Lanes may disagree on the sign of a zero. */
template <int LANES = WARP> DC_INLINE float warp_max(float x)
{
#pragma unroll
    for (int s = LANES / 2; s > 0; s /= 2)
        x = dc_max(x, __shfl_xor_sync(ALL_LANES, x, s));
    return x;
}

DC_INLINE void prefetch(const void *line)
{
    asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

/* All threads of `n_blocks` call this once they have stored their parts of a result. The first
 * fence puts those before the count, and the second puts the count before the last block's loads.
 */
DC_INLINE bool is_last_to_arrive(unsigned *arrivals, int n_blocks)
{
    __shared__ unsigned n_earlier;
    if (n_blocks > 1) __threadfence();
    __syncthreads();
    if (n_blocks == 1) return true;
    if (threadIdx.x == 0) n_earlier = atomicAdd(arrivals, 1);
    __syncthreads();
    if (n_earlier + 1 < n_blocks) return false;
    __threadfence();
    if (threadIdx.x == 0) *arrivals = 0;
    return true;
}

#endif
