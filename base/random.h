/* random.h: seeded numbers from integer arithmetic alone (SplitMix64). Builtin models, random
 * prompts and fingerprint keys are made from these, so the sequence can never change. */
#ifndef DC_RANDOM_H
#define DC_RANDOM_H

#include <stdint.h>

typedef struct {
    uint64_t state;
} dc_random;

/* Number `index` of the sequence that `seed` starts. */
static inline uint64_t dc_random_at(uint64_t seed, uint64_t index)
{
    uint64_t z = seed + (index + 1) * 0x9e3779b97f4a7c15U;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9U;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebU;
    return z ^ (z >> 31);
}

static inline uint64_t dc_random_next(dc_random *random)
{
    uint64_t value = dc_random_at(random->state, 0);
    random->state += 0x9e3779b97f4a7c15U;
    return value;
}

/* From `low` to `high`, both included. */
static inline int dc_random_int(dc_random *random, int low, int high)
{
    return low + (int)(dc_random_next(random) % (uint64_t)(high - low + 1));
}

#endif
