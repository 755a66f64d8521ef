/* Ops as a forward pass queues them, which a back end may fuse: side by side, and each followed by
 * the fingerprint of its result. The reference runs them one by one. */
#include "kernels/check/trial.h"
#include "kernels/fingerprint.h"

enum { N_SIBLINGS = 3, N_RESULTS = 2 + 2 * N_SIBLINGS, SUM_WORDS = 4 };

/* Results lie one after another in the trial's output, behind the sums of all their rows. */
typedef struct {
    dc_trial *trial;
    int rows;
    const uint64_t *keys;
    dc_row_sums *sums; /* of the next result to be fingerprinted */
    float *vacant;
} results;

static float *take(results *r, int width)
{
    float *out = r->vacant;
    r->vacant += (size_t)r->rows * width;
    return out;
}

static void fingerprint(results *r, const float *x, int width)
{
    DC_RUN(r->trial->device, fingerprint, r->sums, x, r->keys, r->rows, width, width);
    r->sums += r->rows;
}

/* rows, k, the heads of 6 columns in the widest sibling. An add and a norm feed three matmuls, and
 * each of those a RoPE. */
void dc_try_fusion(dc_trial *t, const int *shape)
{
    enum { HEAD = 6 };
    int rows = shape[0], k = shape[1], widths[N_SIBLINGS] = { HEAD, shape[2] * HEAD, 2 * HEAD };
    size_t n = (size_t)rows * k, n_keys = DC_MAX(k, widths[1]), n_sums = (size_t)N_RESULTS * rows;
    uint64_t *keys = dc_trial_host(t, n_keys, sizeof *keys);
    for (size_t i = 0; i < n_keys; i++)
        keys[i] = dc_fingerprint_key((int)i);
    float *out = dc_trial_output(t, n_sums * SUM_WORDS + 2 * n +
                                        (size_t)2 * rows * (widths[0] + widths[1] + widths[2]));
    results r = { t, rows, UPLOAD(keys, n_keys), (dc_row_sums *)out, out + n_sums * SUM_WORDS };
    dc_device_fill(t->device, r.sums, 0, n_sums * sizeof *r.sums);
    const float *a = UPLOAD(dc_trial_values(t, n, 1), n),
                *scale = UPLOAD(dc_trial_values(t, k, 1), k),
                *angles = UPLOAD(dc_trial_values(t, HEAD, 1), HEAD);
    const int *positions = UPLOAD((int *)dc_trial_host(t, rows, sizeof(int)), rows);
    dc_matrix w[N_SIBLINGS];
    for (int i = 0; i < N_SIBLINGS; i++)
        w[i] = dc_trial_matrix(t, dc_trial_values(t, (size_t)widths[i] * k, 1), widths[i], k);
    dc_buffer narrow = { dc_trial_dirty(t, n * sizeof(float)), n * sizeof(float) };

    float *sum = take(&r, k), *x = take(&r, k), *products[N_SIBLINGS], *turned[N_SIBLINGS];
    DC_RUN(t->device, add, .out = sum, .a = a, .b = a, .n = n, .dtype = t->dtype);
    fingerprint(&r, sum, k);
    DC_RUN(t->device, norm, .out = x, .x = sum, .weight = scale, .rows = rows, .width = k,
           .epsilon = 1e-5f, .lanes = DC_WARP_LANES, .dtype = t->dtype);
    fingerprint(&r, x, k);
    const void *narrow_x =
        t->tensor_cores ? dc_device_narrow(t->device, &narrow, x, n, t->dtype) : NULL;
    for (int i = 0; i < N_SIBLINGS; i++) {
        dc_plan plan = dc_plan_matmul((dc_numerics){ 0, t->dtype, t->tensor_cores }, rows, k);
        products[i] = take(&r, widths[i]);
        dc_device_fork(t->device);
        dc_device_matmul(t->device,
                         (dc_matmul_args){ products[i], x, .w = w[i], .rows = rows, .n = widths[i],
                                           .narrow_x = narrow_x },
                         &plan, false);
    }
    dc_device_join(t->device);
    for (int i = 0; i < N_SIBLINGS; i++)
        fingerprint(&r, products[i], widths[i]);
    dc_device_fork(t->device);
    for (int i = 0; i < N_SIBLINGS; i++) {
        turned[i] = take(&r, widths[i]);
        DC_RUN(t->device, rope, .out = turned[i], .x = products[i], .angles = angles,
               .positions = positions, .rows = rows, .n_heads = widths[i] / HEAD, .head_dim = HEAD,
               .n_pairs = HEAD / 2, .dtype = t->dtype);
    }
    dc_device_join(t->device);
    for (int i = 0; i < N_SIBLINGS; i++)
        fingerprint(&r, turned[i], widths[i]);
}
