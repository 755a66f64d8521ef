/* overlap.h: how many requests a server was seen to serve at once. A request that is in flight may
 * only be queued, so each counts just for the time before its reply that it must have been worked
 * on. */
#ifndef DC_OVERLAP_H
#define DC_OVERLAP_H

#include "base/mem.h"

#include <stdbool.h>

typedef struct {
    double sent, received;
    double work;       /* seconds that it took at least, without any waiting */
    bool is_seen_late; /* such replies bunch up, and are no evidence */
} dc_timing;

typedef DC_LIST(dc_timing) dc_timings;

int dc_overlap(const dc_timings *timings);

#endif
