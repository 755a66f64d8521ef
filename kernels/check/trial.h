/* trial.h: one case on one device. It makes the same seeded inputs on every device and owns all
 * the memory that it hands out. */
#ifndef DC_TRIAL_H
#define DC_TRIAL_H

#include "base/mem.h"
#include "base/random.h"
#include "kernels/check/check.h"
#include "kernels/oracle.h"

struct dc_trial {
    dc_device *device;
    dc_dtype dtype;
    dc_tensor_cores tensor_cores;
    unsigned flags;
    dc_random random;
    DC_LIST(void *) host_memory, device_memory;

    float *out; /* on the device; compared as 32-bit words */
    size_t n_out;
    dc_exact *exact; /* what the oracle says of each word; an infinite bound says nothing */
};

void *dc_trial_host(dc_trial *trial, size_t count, size_t size);        /* zeroed */
float *dc_trial_values(dc_trial *trial, size_t count, float amplitude); /* random, on the host */
void *dc_trial_upload(dc_trial *trial, const void *host, size_t count, size_t size);
void *dc_trial_dirty(dc_trial *trial, size_t size); /* device memory full of NaNs */
dc_matrix dc_trial_matrix(dc_trial *trial, const float *columns, int n, int k);
float *dc_trial_output(dc_trial *trial, size_t n_words); /* once a trial; sets `out` and `exact` */

#define UPLOAD(host, count) dc_trial_upload(t, host, count, sizeof *(host)) /* to the trial `t` */

void dc_try_fusion(dc_trial *t, const int *shape); /* fusion.c */

/* The cases of attention.c. */
void dc_try_kv(dc_trial *t, const int *shape);
void dc_try_attention(dc_trial *t, const int *shape);
void dc_try_latent_attention(dc_trial *t, const int *shape);
void dc_try_scan(dc_trial *t, const int *shape);

/* The cases of quantised.c. */
void dc_try_packed_matmul(dc_trial *t, const int *shape);
void dc_try_packed_embed(dc_trial *t, const int *shape);
void dc_try_find_scales(dc_trial *t, const int *shape);
void dc_try_quantize(dc_trial *t, const int *shape);

/* The cases of experts.c. */
void dc_try_routing(dc_trial *t, const int *shape);
void dc_try_expert_matmul(dc_trial *t, const int *shape);
void dc_try_scores(dc_trial *t, const int *shape);
void dc_try_add_bias(dc_trial *t, const int *shape);
void dc_try_combine(dc_trial *t, const int *shape);

#endif
