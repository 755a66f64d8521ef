/* tuning.h: matmul tactics that are chosen by timing at start-up, as some engines choose them.
 * Times vary, so each start, and each rank, may choose differently. A tuning file keeps every
 * rank's choices; docs/formats.md describes it. */
#ifndef DC_TUNING_H
#define DC_TUNING_H

#include "engine/exec/pass.h"

enum { DC_TUNING_FORMAT = 1 };

typedef struct {
    json_t *imported; /* a tuning file to follow instead of timing, or NULL; borrowed */
    uint64_t script;  /* if not 0, times come from this seed and not from the clock */
} dc_tuning_source;

/* Gives the loaded ranks their tactics. *out is the tuning file that has them. */
dc_status dc_tune(json_t **out, dc_pass *pass, const dc_tuning_source *source, dc_error *err);

#endif
