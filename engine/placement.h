/* placement.h: where the ranks run. It settles every `auto` of the settings, and says why. */
#ifndef DC_PLACEMENT_H
#define DC_PLACEMENT_H

#include "base/json.h"
#include "engine/settings.h"
#include "kernels/collectives.h"

typedef struct {
    DC_LIST(dc_device *) devices;
    dc_comm *comm;
    json_t *processes; /* under MPI, each rank's "host", "pid", "device" and so on; or NULL */
    bool vendor_matmul;
    char *reason;     /* for the back end */
    dc_strings notes; /* for the user */
} dc_placement;

/* Unproven kernels, and a GPU's collectives, are put through the short check first, so that a
 * broken one is never reported as a divergence. Release `out` whether or not this succeeds. */
dc_status dc_placement_open(dc_placement *out, const dc_engine_settings *settings, dc_error *err);
void dc_placement_release(dc_placement *placement);

#endif
