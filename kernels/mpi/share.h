/* share.h: JSON among the processes of a world. Each call takes `own` over, and its caller owns
 * what it returns. */
#ifndef DC_SHARE_H
#define DC_SHARE_H

#include "base/json.h"
#include "kernels/mpi/world.h"

json_t *dc_share_json(const dc_world *world, int from, json_t *own); /* what rank `from` gave */
json_t *dc_share_all_json(const dc_world *world, json_t *own);       /* what each gave, by rank */

#endif
