/* clock.h: elapsed time, for progress, deadlines and benchmarks. */
#ifndef DC_CLOCK_H
#define DC_CLOCK_H

#include <time.h>

static inline double dc_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

#endif
