/* Kernels with the classic mistakes, for the simulator to catch, and correct ones beside them.
 * Each is launched with two blocks of 64 threads, on 128 floats of x and out. */
#include "kernels/cuda/device/mma.cuh"

struct arguments {
    float *out;
    const float *x;
};

#undef KERNEL
#define KERNEL(name) extern "C" __global__ void __launch_bounds__(64) name(arguments a)
#define T threadIdx.x
#define I (blockIdx.x * 64 + threadIdx.x)

KERNEL(correct_reversal)
{
    __shared__ float s[64];
    s[T] = a.x[I];
    __syncthreads();
    a.out[I] = s[63 - T];
}

KERNEL(correct_within_a_warp)
{
    __shared__ float s[64];
    for (unsigned i = 0; i < T % 5; i++) /* the lanes part, and must meet again */
        a.out[I] = __fadd_rn(a.x[i], a.out[I]);
    s[T] = a.x[I];
    __syncwarp();
    a.out[I] = __shfl_xor_sync(0xffffffffU, s[T ^ 1], 2);
}

KERNEL(no_barrier_before_a_read)
{
    __shared__ float s[64];
    s[T] = 0;
    __syncthreads();
    s[T] = a.x[I];
    a.out[I] = s[63 - T];
}

KERNEL(no_barrier_before_a_write)
{
    __shared__ float s[64];
    s[T] = a.x[I];
    __syncthreads();
    a.out[I] = s[T ^ 1];
    s[T] = 0;
}

KERNEL(no_warp_barrier)
{
    __shared__ float s[64];
    s[T] = a.x[I];
    a.out[I] = s[T ^ 1];
}

KERNEL(a_warp_barrier_between_warps)
{
    __shared__ float s[64];
    s[T] = 0;
    __syncthreads();
    s[T] = a.x[I];
    __syncwarp();
    a.out[I] = s[T ^ 32];
}

/* Each thread copies a chunk, in a group of its own, and reads another warp's. */
template <int N_SPARED, bool MEETS> DC_INLINE void copy_and_read(const arguments &a)
{
    __shared__ float4 s[64];
    copy_async(__cvta_generic_to_shared(&s[T]), (const float4 *)a.x + T % 32, T < 32);
    commit_copies();
    if (!MEETS) __syncthreads();
    await_copies<N_SPARED>();
    if (MEETS) __syncthreads();
    a.out[I] = s[T ^ 32].y;
}

KERNEL(correct_copy)
{
    copy_and_read<0, true>(a);
}

KERNEL(too_short_a_wait_for_a_copy)
{
    copy_and_read<1, true>(a);
}

KERNEL(a_barrier_before_the_wait)
{
    copy_and_read<0, false>(a);
}

KERNEL(a_bank_conflict)
{
    __shared__ float4 s[64];
    s[T] = {};
    __syncthreads();
    a.out[I] = __uint_as_float(load_fragment(__cvta_generic_to_shared(&s[T % 32 << 1])).words[0]);
}

KERNEL(mma_by_half_a_warp)
{
    float c[4] = {};
    if (T % 32 >= 16) return;
    multiply_add<DC_BF16>(c, {}, {}, 0);
    a.out[I] = c[0];
}

KERNEL(past_the_end)
{
    a.out[I] = a.x[I + 1];
}

KERNEL(before_the_start)
{
    a.out[(int)I - 1] = 1;
}

KERNEL(past_shared_memory)
{
    __shared__ float s[64];
    s[T + 1] = a.x[I];
    __syncthreads();
    a.out[I] = s[T | 1];
}

KERNEL(misaligned)
{
    ((float4 *)a.out)[T % 8] = *(const float4 *)(a.x + 1);
}

KERNEL(uninitialised_shared)
{
    __shared__ float s[64];
    if (blockIdx.x == 0 || T > 0) s[T] = a.x[I];
    __syncthreads();
    a.out[I] = s[63 - T];
}

KERNEL(divergent_barrier)
{
    if (T < 48) __syncthreads();
    a.out[I] = 1;
}

KERNEL(barrier_after_a_return)
{
    if (T >= 32) return;
    __syncthreads();
    a.out[I] = 1;
}

KERNEL(contracted)
{
    a.out[I] = a.x[I] * a.x[I] + a.x[0];
}

KERNEL(fusable)
{
    a.out[I] = a.x[I] * a.x[0];
}

KERNEL(approximate)
{
    a.out[I] = rsqrtf(a.x[I]);
}

KERNEL(local_array)
{
    float table[40];
    for (int i = 0; i < 40; i++)
        table[i] = a.x[i];
    table[T % 40] = 0;
    a.out[I] = table[T % 37];
}

KERNEL(float_atomics)
{
    atomicAdd(a.out, a.x[I]);
}
