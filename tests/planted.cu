/* Kernels with the classic mistakes, for the simulator to catch, and correct ones beside them.
 * Each is launched with two blocks of 64 threads, on 128 floats of x and out. */
struct arguments {
    float *out;
    const float *x;
};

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
