/* The ops that reduce a row. */
#include "kernels/cuda/device/epilogue.cuh"

/* Calls use(i, load(i)) for the thread's i below n, in ascending order, with DEPTH loads in flight.
 */
template <int DEPTH, typename LOAD, typename USE>
DC_INLINE void each_batch(int n, int n_threads, LOAD load, USE use)
{
#pragma unroll 1
    for (int first = threadIdx.x; first < n; first += DEPTH * n_threads) {
        decltype(load(0)) loaded[DEPTH];
#pragma unroll
        for (int j = 0; j < DEPTH; j++)
            loaded[j] = load(min(first + j * n_threads, n - 1));
#pragma unroll
        for (int j = 0; j < DEPTH; j++)
            if (first + j * n_threads < n) use(first + j * n_threads, loaded[j]);
    }
}

struct keyed {
    float x;
    row_writer::word key;
};

/* The sum of x - mean, or of its square, over 32 or 128 lanes. The block loads a chunk of the row,
 * and its first warp runs the chains from shared memory. With 128 lanes, a thread is four of them,
 * 32 apart, and folds them itself before the warp does. */
template <bool SQUARED>
DC_INLINE float sum_in_lanes(const float *x, const dc_norm_args &a, float mean)
{
    __shared__ float sum;
    float *terms = (float *)dynamic_shared, lanes[DC_MAX_NORM_LANES / WARP] = {};
    auto extend = [&](float &lane, int i) {
        lane = SQUARED ? fmaf(terms[i], terms[i], lane) : lane + terms[i];
    };
    for (int first = 0; first < a.width; first += DC_NORM_CHUNK) {
        int n = min(a.width - first, DC_NORM_CHUNK);
        if (first > 0) __syncthreads();
        each_batch<8>(
            n, blockDim.x, [&](int i) { return __ldg(x + first + i); },
            [&](int i, float term) { terms[i] = term - mean; });
        __syncthreads();
        if (warp_id() > 0) continue;
        if (a.lanes == WARP) {
#pragma unroll 32
            for (int i = lane_id(); i < n; i += WARP)
                extend(lanes[0], i);
            continue;
        }
        for (int i = lane_id(); i < n; i += DC_MAX_NORM_LANES) {
#pragma unroll
            for (int l = 0; l < DC_MAX_NORM_LANES / WARP; l++)
                if (i + l * WARP < n) extend(lanes[l], i + l * WARP);
        }
    }
    if (warp_id() == 0) {
        float all =
            warp_sum(a.lanes == WARP ? lanes[0] : (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]));
        if (lane_id() == 0) sum = all;
    }
    __syncthreads();
    return sum;
}

/* A block of whole warps to a row. */
KERNEL(norm, call<dc_norm_args>, DC_NORM_THREADS)
{
    size_t first = (size_t)blockIdx.x * a.width;
    const float *x = a.x + first;
    for (int i = threadIdx.x * WARP; i < a.width; i += blockDim.x * WARP)
        prefetch(a.weight + i);
    float mean = a.subtract_mean ? sum_in_lanes<false>(x, a, 0.0f) / (float)a.width : 0.0f;
    float scale = dc_inverse_rms(sum_in_lanes<true>(x, a, mean), a.width, a.epsilon);
    row_writer writer(a.out, a.epilogue, first);
    each_batch<8>(
        a.width, blockDim.x,
        [&](int i) {
            float y = (__ldg(x + i) - mean) * scale, weight = __ldg(a.weight + i);
            return keyed{ dc_round(a.bias ? fmaf(y, weight, __ldg(a.bias + i)) : y * weight,
                                   a.dtype),
                          writer.key_at(i) };
        },
        [&](int i, keyed y) { writer.put(i, y.x, y.key); });
    writer.finish<WARP>();
}

/* Lane l joins lane l + s, for s = 128 down to 1; every thread gets the result. */
template <typename T, typename F> DC_INLINE T block_fold(T x, F join)
{
    __shared__ T lanes[DC_TOP_LANES];
    lanes[threadIdx.x] = x;
    for (int s = DC_TOP_LANES / 2; s > 0; s /= 2) {
        __syncthreads();
        if (threadIdx.x < s) lanes[threadIdx.x] = join(lanes[threadIdx.x], lanes[threadIdx.x + s]);
    }
    __syncthreads();
    x = lanes[0];
    __syncthreads();
    return x;
}

struct tally {
    float sum, second;
    int token, n_ties;
};

/* A block to a row, and a thread to a lane. */
KERNEL(top, dc_top_args, DC_TOP_LANES)
{
    const float *x = a.logits + (size_t)blockIdx.x * a.width;
    float best = -INFINITY;
    auto each_logit = [&](auto use) {
        each_batch<32>(
            a.width, DC_TOP_LANES, [&](int i) { return __ldg(x + i); }, use);
    };
    each_logit([&](int, float logit) { best = dc_max(best, logit); });
    best = block_fold(best, [](float left, float right) { return dc_max(left, right); });

    tally own = { 0.0f, -INFINITY, a.width, 0 };
    each_logit([&](int i, float logit) {
        own.sum += dc_exp(logit - best);
        if (logit < best) own.second = dc_max(own.second, logit);
        if (logit == best) own.token = min(own.token, i);
        own.n_ties += logit == best;
    });
    tally all = block_fold(own, [](tally l, tally r) {
        return tally{ l.sum + r.sum, dc_max(l.second, r.second), min(l.token, r.token),
                      l.n_ties + r.n_ties };
    });
    if (threadIdx.x > 0) return;
    a.out[blockIdx.x] = { best > -INFINITY ? all.token : 0, all.n_ties,
                          all.n_ties == 1 ? dc_round(best - all.second, DC_FP32) : 0.0f,
                          dc_round(dc_log(all.sum), DC_FP32) };
}

/* A block of whole warps to a row. Integer sums have no order, so atomics do no harm. */
KERNEL(fingerprint, dc_fingerprint_args, DC_FLAT_THREADS)
{
    const float *x = a.x + (size_t)blockIdx.x * a.stride;
    using word = unsigned long long;
    word sum = 0, n_not_finite = 0;
    for (int i = threadIdx.x; i < a.width; i += blockDim.x) {
        sum += dc_bits(x[i]) * a.keys[i];
        n_not_finite += !dc_is_finite(x[i]);
    }
    sum = warp_sum(sum);
    if (lane_id() == 0) atomicAdd((word *)&a.sums[blockIdx.x].fingerprint, sum);
    if (n_not_finite) atomicAdd((word *)&a.sums[blockIdx.x].n_not_finite, n_not_finite);
}
