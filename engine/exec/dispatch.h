/* dispatch.h: from a node of the graph to the kernel that computes it on one rank. */
#ifndef DC_DISPATCH_H
#define DC_DISPATCH_H

#include "engine/exec/pass.h"

/* The batch on a rank's device. */
typedef struct {
    const int *tokens, *slots, *outputs, *angles;
    const dc_scan_sequence *scans;
    dc_paging paging;
} dc_device_batch;

void dc_dispatch_upload_batch(const dc_pass *p);
dc_device_batch dc_dispatch_batch(const dc_pass *p, const dc_rank *rank);

/* Picks a plan for the pass's current tap, queues its op, and returns the plan. */
dc_plan dc_dispatch(const dc_pass *p, dc_rank *rank, const float *const inputs[DC_MAX_INPUTS]);

#endif
