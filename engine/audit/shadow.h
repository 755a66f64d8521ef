/* shadow.h: what the KV cache should hold. It is a copy on the host, written from the recorded keys
 * and values through each sequence's own page table, and it knows the tokens that led to each slot.
 * So it shows a write that went astray, a later overwrite, and a page that belongs to other text.
 */
#ifndef DC_SHADOW_H
#define DC_SHADOW_H

#include "engine/forward/pass.h"
#include "engine/serve/scheduler.h"

typedef struct dc_shadow dc_shadow;

dc_shadow *dc_shadow_new(const dc_pass *pass, int n_pages);
void dc_shadow_free(dc_shadow *shadow); /* accepts NULL */

/* One rank's cache of one layer, as one slice of the step uses it. */
typedef struct {
    dc_shadow *shadow;
    const dc_rank *rank;
    int layer;
    const dc_slice *slice;
} dc_past;

void dc_shadow_claim_slots(dc_shadow *shadow, const dc_slice *slice); /* once a step */

/* `k` and `v` are the slice's rows, with all heads. */
void dc_shadow_write(dc_past past, const float *k, const float *v);

typedef struct {
    int position;    /* the lowest that is wrong, or -1 */
    bool is_foreign; /* it was written after other tokens */
    int n_wrong;
} dc_mismatch;

/* Compares the device's cache with the shadow, and then takes over what the device has, since that
 * is what attention reads. A wrong row goes to `found` and `wanted`, laid out as the tap is. */
dc_mismatch dc_shadow_check(float *found, float *wanted, dc_past past);

/* [position][head_dim] each, up to the slice's end. */
void dc_shadow_read(float *keys, float *values, dc_past past, int kv_head);

#endif
