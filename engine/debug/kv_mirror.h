/* kv_mirror.h: what the KV cache should hold. It is a copy on the host, written from the recorded
 * keys and values through each sequence's own page table, and it knows the tokens that led to each
 * slot. So it shows a write that went astray, a later overwrite, and a page that belongs to other
 * text.
 */
#ifndef DC_KV_MIRROR_H
#define DC_KV_MIRROR_H

#include "engine/exec/pass.h"
#include "engine/serve/scheduler.h"

typedef struct dc_kv_mirror dc_kv_mirror;

dc_kv_mirror *dc_kv_mirror_new(const dc_pass *pass, int n_pages);
void dc_kv_mirror_free(dc_kv_mirror *mirror); /* accepts NULL */

/* One rank's cache of one layer, as one slice of the step uses it. */
typedef struct {
    dc_kv_mirror *mirror;
    const dc_rank *rank;
    int tap; /* the cache's */
    const dc_slice *slice;
} dc_past;

void dc_kv_mirror_claim_slots(dc_kv_mirror *mirror, const dc_slice *slice); /* once a step */

/* `k` and `v` are the slice's rows, with all heads. */
void dc_kv_mirror_write(dc_past past, const float *k, const float *v);

typedef struct {
    int position;    /* the lowest that is wrong, or -1 */
    bool is_foreign; /* it was written after other tokens */
    int n_wrong;
} dc_mismatch;

/* Compares the device's cache with the mirror, and then takes over what the device has, since that
 * is what attention reads. A wrong row goes to `found` and `wanted`, laid out as the tap is. */
dc_mismatch dc_kv_mirror_check(float *found, float *wanted, dc_past past);

/* [position][head_dim] each, at positions [0, n). */
void dc_kv_mirror_read(float *keys, float *values, dc_past past, int kv_head, int n);

#endif
