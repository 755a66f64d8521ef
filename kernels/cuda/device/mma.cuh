/* mma.cuh: the instructions that feed tensor cores and run them. */
#ifndef DC_MMA_CUH
#define DC_MMA_CUH

#include "kernels/cuda/device/copies.cuh"

constexpr int CHUNK = DC_MMA_CHUNK, SIDE = 16; /* of a fragment */

/* Where a chunk lies in a shared array of rows of WIDTH elements. Each row's chunks are permuted,
 * so that the eight rows that ldmatrix reads together fall into different banks. */
template <int WIDTH> DC_INLINE unsigned swizzled(unsigned row, unsigned chunk)
{
    constexpr unsigned N = WIDTH / CHUNK;
    return (row * N + (chunk ^ (N >= 8 ? row % 8 : row % 8 / (8 / N)))) * CHUNK_SIZE;
}

/* Hides where a value came from. Otherwise nvcc saves its register by working it out again wherever
 * it is used, which in the inner loop costs more than the register does. */
DC_INLINE unsigned pinned(unsigned x)
{
    asm volatile("" : "+r"(x));
    return x;
}

/* Two neighbours, rounded to the dtype. A NaN gets the GPU's own bits. */
template <dc_dtype T> DC_INLINE uint32_t pack(float first, float second)
{
    uint32_t word;
    if constexpr (T == DC_FP16)
        asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
    if constexpr (T == DC_BF16)
        asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
    return word;
}

/* 16 by 16 elements, spread over a warp. */
struct fragment {
    uint32_t words[4];
};

/* Lane l gives the address of row l % 16, from column l / 16 * 8 on. */
DC_INLINE fragment load_fragment(unsigned row)
{
    fragment f;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.words[0]), "=r"(f.words[1]), "=r"(f.words[2]), "=r"(f.words[3])
                 : "r"(row)
                 : "memory");
    return f;
}

DC_INLINE fragment load_transposed_fragment(unsigned row)
{
    fragment f;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.words[0]), "=r"(f.words[1]), "=r"(f.words[2]), "=r"(f.words[3])
                 : "r"(row)
                 : "memory");
    return f;
}

#define MMA(type)                                                                      \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "        \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"     \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                      \
                 : "r"(x.words[0]), "r"(x.words[1]), "r"(x.words[2]), "r"(x.words[3]), \
                   "r"(w.words[2 * half]), "r"(w.words[2 * half + 1]))

/* c += x times the left or the right half of w, which was loaded transposed. Lane l has c[i] at
 * row l / 4 + i / 2 * 8 and column l % 4 * 2 + i % 2. */
template <dc_dtype T>
DC_INLINE void multiply_add(float (&c)[4], const fragment &x, const fragment &w, size_t half)
{
    if constexpr (T == DC_FP16) MMA("f16");
    if constexpr (T == DC_BF16) MMA("bf16");
}

#endif
