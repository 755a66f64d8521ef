/* copies.cuh: copies into shared memory, which a thread starts and later waits for. Shared
 * addresses are 32-bit. */
#ifndef DC_COPIES_CUH
#define DC_COPIES_CUH

#include "kernels/cuda/device/common.cuh"

constexpr int CHUNK_SIZE = 16;

/* Starts to copy 16 bytes into shared memory; or zeros, and then `from` is not read. */
DC_INLINE void copy_async(unsigned to, const void *from, bool exists)
{
    asm volatile("{ .reg .pred absent; setp.eq.u32 absent, %2, 0;"
                 "cp.async.cg.shared.global [%0], [%1], 16, absent; }" ::"r"(to),
                 "l"(from), "r"((unsigned)exists)
                 : "memory");
}

/* The same for 4 bytes. */
DC_INLINE void copy_word_async(unsigned to, const void *from, bool exists)
{
    asm volatile("{ .reg .pred absent; setp.eq.u32 absent, %2, 0;"
                 "cp.async.ca.shared.global [%0], [%1], 4, absent; }" ::"r"(to),
                 "l"(from), "r"((unsigned)exists)
                 : "memory");
}

DC_INLINE void commit_copies()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Until only the thread's latest N groups may be on their way. */
template <int N> DC_INLINE void await_copies()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(N) : "memory");
}

#endif
