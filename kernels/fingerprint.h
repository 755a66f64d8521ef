/* fingerprint.h: 64 bits that stand for one row of a tensor: the sum, mod 2^64, of each element's
 * fp32 bits times an odd key for its column. Any change to one element changes it, permutations
 * and sign flips show, and the fingerprints of a row's shards add up to that of the row. It guards
 * against accidents, not against an adversary. Goldens hold digests of these. */
#ifndef DC_FINGERPRINT_H
#define DC_FINGERPRINT_H

#include "base/random.h"
#include "kernels/dtype.h"

#define DC_FINGERPRINT_VERSION 1

static inline uint64_t dc_fingerprint_key(int column)
{
    return dc_random_at(0x646574636865636bU /* "detcheck" */, (uint64_t)column) | 1;
}

static inline uint64_t dc_fingerprint(const float *row, int width)
{
    uint64_t sum = 0;
    for (int i = 0; i < width; i++)
        sum += dc_bits(row[i]) * dc_fingerprint_key(i);
    return sum;
}

#endif
