/* spread.h: the placement of ranks that have a process each. */
#ifndef DC_SPREAD_H
#define DC_SPREAD_H

#include "engine/placement.h"

/* Every process calls this with its one device open and its host's number of GPUs, or 0 on the
 * CPU. They learn of each other and agree on collectives: NCCL if each has a GPU, or else MPI's. */
dc_status dc_spread_connect(dc_placement *placement, int n_gpus, const dc_engine_settings *settings,
                            dc_error *err);

#endif
