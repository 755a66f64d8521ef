/* epilogue.cuh: how a kernel stores its result, and fingerprints and narrows it on the way.
 * Integer sums have no order, so a fingerprint is the same whichever threads add to it. */
#ifndef DC_EPILOGUE_CUH
#define DC_EPILOGUE_CUH

#include "kernels/cuda/device/common.cuh"

template <typename ARGS> struct call : ARGS {
    dc_epilogue epilogue;
};

/* Calls that share a launch take equal parts of the grid's z. Its x and y suit the largest. */
template <typename ARGS> struct calls {
    call<ARGS> at[DC_MAX_CALLS];
};

/* One thread's elements of one row of a result, by their offsets from element `first`. */
struct row_writer {
    using word = unsigned long long;

    const dc_epilogue &epilogue;
    float *out;
    size_t first;
    unsigned row = 0, column = 0, n_not_finite = 0;
    word sum = 0;

    __device__ __forceinline__ row_writer(float *out, const dc_epilogue &epilogue, size_t first)
        : epilogue(epilogue), out(out), first(first)
    {
        if (!epilogue.sums) return;
        row = first / epilogue.width;
        column = first - (size_t)row * epilogue.width;
    }

    /* A key that is asked for early is there when its element is. */
    __device__ __forceinline__ word key_at(int offset) const
    {
        return epilogue.sums ? __ldg((const word *)epilogue.keys + column + offset) : 0;
    }

    __device__ __forceinline__ void add(float x, word key)
    {
        sum += dc_bits(x) * key;
        n_not_finite += !dc_is_finite(x);
    }

    /* For an element that the caller stores itself. */
    __device__ __forceinline__ void fingerprint(int offset, float x)
    {
        if (epilogue.sums) add(x, key_at(offset));
    }

    __device__ __forceinline__ void put(int offset, float x, word key)
    {
        add(x, key);
        out[first + offset] = x;
        if (epilogue.narrow) dc_store(epilogue.narrow, first + offset, x, epilogue.dtype);
    }

    __device__ __forceinline__ void put(int offset, float x)
    {
        put(offset, x, key_at(offset));
    }

    /* The whole warp calls this. Of each LANES neighbours, those that have the row of the first
     * share one atomic. */
    template <int LANES> __device__ __forceinline__ void finish() const
    {
        if (!epilogue.sums) return;
        bool joins = row == __shfl_sync(ALL_LANES, row, 0, LANES);
        word joint = joins ? sum : 0;
#pragma unroll
        for (int s = LANES / 2; s > 0; s /= 2)
            joint += __shfl_xor_sync(ALL_LANES, joint, s);
        word own = !joins ? sum : threadIdx.x % LANES == 0 ? joint : 0;
        if (own) atomicAdd((word *)&epilogue.sums[row].fingerprint, own);
        if (n_not_finite) atomicAdd((word *)&epilogue.sums[row].n_not_finite, (word)n_not_finite);
    }
};

/* A thread to each of n elements. */
template <typename ARGS, typename F>
DC_INLINE void write_elements(const call<ARGS> &a, size_t n, F element)
{
    size_t i = flat_index();
    if (i - lane_id() >= n) return;
    row_writer writer(a.out, a.epilogue, i);
    if (i < n) {
        row_writer::word key = writer.key_at(0);
        writer.put(0, element(i), key);
    }
    writer.finish<WARP>();
}

#endif
