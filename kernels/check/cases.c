/* Each function makes one op call from a shape, and asks the oracle what it should give. */
#include "kernels/check/trial.h"
#include "kernels/fingerprint.h"

static int *random_ints(dc_trial *t, size_t count, int limit)
{
    int *ints = dc_trial_host(t, count, sizeof *ints);
    for (size_t i = 0; i < count; i++)
        ints[i] = dc_random_int(&t->random, 0, limit - 1);
    return ints;
}

/* rows, width, learned positions, scaled */
static void try_embed(dc_trial *t, const int *shape)
{
    enum { N = 37 };
    size_t rows = shape[0], width = shape[1];
    const float *table = dc_trial_values(t, N * width, 1),
                *learned = dc_trial_values(t, N * width, 1);
    const int *tokens = random_ints(t, rows, N), *positions = random_ints(t, rows, N);
    float *out = dc_trial_output(t, rows * width);
    DC_RUN(t->device, embed, .out = out, .rows = shape[0], .tokens = UPLOAD(tokens, rows),
           .positions = UPLOAD(positions, rows), .table = dc_trial_matrix(t, table, N, shape[1]),
           .learned = shape[2] ? dc_trial_matrix(t, learned, N, shape[1]) : (dc_matrix){ 0 },
           .scale = shape[3] ? 11.25f : 0);
    for (size_t i = 0; i < rows * width; i++) {
        float place = shape[2] ? learned[positions[i / width] * width + i % width] : 0;
        float x = table[tokens[i / width] * width + i % width];
        t->exact[i] =
            shape[3] ? dc_oracle_scale(x, 11.25f, t->dtype) : dc_oracle_add(x, place, t->dtype);
    }
}

/* rows, width, layer norm, lanes */
static void try_norm(dc_trial *t, const int *shape)
{
    size_t rows = shape[0], width = shape[1];
    dc_norm_args host = { .width = shape[1],
                          .subtract_mean = shape[2],
                          .epsilon = 1e-5f,
                          .lanes = shape[3],
                          .dtype = t->dtype };
    host.x = dc_trial_values(t, rows * width, 3);
    host.weight = dc_trial_values(t, width, 2);
    host.bias = shape[2] ? dc_trial_values(t, width, 1) : NULL;
    dc_norm_args args = host;
    args.out = dc_trial_output(t, rows * width);
    args.rows = shape[0];
    args.x = UPLOAD(host.x, rows * width);
    args.weight = UPLOAD(host.weight, width);
    args.bias = UPLOAD(host.bias, width);
    if (!t->device->failed) t->device->ops->norm(t->device, &args);
    for (size_t r = 0; r < rows; r++, host.x += width)
        dc_oracle_norm(t->exact + r * width, &host);
}

enum {
    ALL_ONES = 1, /* which show a lost tail of K exactly */
    FULL_BLOCKS,  /* the largest significands, whose sum on Hopper's tensor cores takes 33 bits */
    CANCELLING,   /* a large product comes and goes, and leaves its truncations in plain sight */
    HUGE_SUMS,    /* which overflow, in bf16 even before they are rounded */
};

/* Element i of a row of x, or of a column of w, in place of a random one. */
static float factor_of(int pattern, float random, size_t i, size_t k, bool is_weight,
                       dc_dtype dtype)
{
    float nearly_two = dtype == DC_FP16 ? 2 - 0x1p-10f : 2 - 0x1p-7f;
    switch (pattern) {
    case ALL_ONES: return 1;
    case FULL_BLOCKS: return is_weight ? -nearly_two : i < 15 ? 0 : i == 15 ? 1 : nearly_two;
    case CANCELLING: return i == 0 ? 512 : i < k - 1 ? random : is_weight ? -512 : 512;
    case HUGE_SUMS: return dc_round(random * (dtype == DC_FP16 ? 0x1p7f : 0x1p63f), dtype);
    default: return random;
    }
}

/* rows, n, k, tuned (2 splits in place, however many rows), first column, bias, a pattern of
 * factors or 0 */
static void try_matmul(dc_trial *t, const int *shape)
{
    size_t rows = shape[0], n = shape[1], k = shape[2], first = shape[4];
    float *x = dc_trial_values(t, rows * k, 1), *w = dc_trial_values(t, (first + n) * k, 1);
    for (size_t i = 0; shape[6] && i < rows * k; i++)
        x[i] = factor_of(shape[6], x[i], i % k, k, false, t->dtype);
    for (size_t i = 0; shape[6] && i < (first + n) * k; i++)
        w[i] = factor_of(shape[6], w[i], i % k, k, true, t->dtype);
    const float *bias = shape[5] ? dc_trial_values(t, n, 1) : NULL;
    dc_numerics numerics = { shape[3] ? ~0U : 0, t->dtype, t->tensor_cores };
    dc_plan plan = dc_plan_matmul(numerics, shape[0], shape[2]);
    if (shape[3] == 2) plan = dc_plan_matmul_by(DC_SPLIT_2_IN_PLACE, numerics, shape[0], shape[2]);
    float *out = dc_trial_output(t, rows * n);
    dc_matmul_args args = {
        out,          UPLOAD(x, rows * k), UPLOAD(bias, n), .rows = shape[0], .first = shape[4],
        .n = shape[1]
    };
    args.w = dc_trial_matrix(t, w, shape[4] + shape[1], shape[2]);
    dc_device_matmul(t->device, args, &plan, t->flags & DC_CASE_VENDOR);
    for (size_t i = 0; i < rows * n && !t->device->failed; i++) {
        t->exact[i] =
            dc_oracle_dot(x + i / n * k, w + (first + i % n) * k, bias ? bias[i % n] : 0, &plan);
        if (shape[6] == ALL_ONES && (t->dtype == DC_FP32 || k <= 256)) t->exact[i].bound = 0;
    }
}

/* rows, heads, head_dim, pairs */
static void try_rope(dc_trial *t, const int *shape)
{
    enum { N_POSITIONS = 9 };
    size_t rows = shape[0], head_dim = shape[2], width = shape[1] * head_dim, n = shape[3];
    const float *x = dc_trial_values(t, rows * width, 4);
    const float *angles = dc_trial_values(t, 2 * n * N_POSITIONS, 1);
    const int *positions = random_ints(t, rows, N_POSITIONS);
    float *out = dc_trial_output(t, rows * width);
    DC_RUN(t->device, rope, .out = out, .x = UPLOAD(x, rows * width),
           .angles = UPLOAD(angles, 2 * n * N_POSITIONS), .positions = UPLOAD(positions, rows),
           .rows = shape[0], .n_heads = shape[1], .head_dim = shape[2], .n_pairs = shape[3],
           .dtype = t->dtype);
    for (size_t i = 0; i < rows * width; i++) {
        size_t d = i % head_dim;
        const float *cosine = angles + 2 * n * positions[i / width] + d % n;
        t->exact[i] = d >= 2 * n ? (dc_exact){ x[i], 0 }
                                 : dc_oracle_rotate(x[i], d < n ? -x[i + n] : x[i - n],
                                                    (dc_turn){ cosine[0], cosine[n] }, t->dtype);
    }
}

/* n, kind, gated */
static void try_activate(dc_trial *t, const int *shape)
{
    size_t n = shape[0];
    const float *gate = shape[2] ? dc_trial_values(t, n, 12) : NULL,
                *up = dc_trial_values(t, n, 12);
    dc_activate_args host = { NULL, gate, up, n, shape[1], t->dtype, .limit = 7, .alpha = 1.702f };
    float *out = dc_trial_output(t, n);
    DC_RUN(t->device, activate, .out = out, .gate = UPLOAD(gate, n), .up = UPLOAD(up, n), .n = n,
           .kind = shape[1], .dtype = t->dtype, .limit = host.limit, .alpha = host.alpha);
    for (size_t i = 0; i < n; i++)
        t->exact[i] = dc_oracle_activated(&host, i);
}

/* n */
static void try_add(dc_trial *t, const int *shape)
{
    size_t n = shape[0];
    const float *a = dc_trial_values(t, n, 8), *b = dc_trial_values(t, n, 1);
    float *out = dc_trial_output(t, n);
    DC_RUN(t->device, add, .out = out, .a = UPLOAD(a, n), .b = UPLOAD(b, n), .n = n,
           .dtype = t->dtype);
    for (size_t i = 0; i < n; i++)
        t->exact[i] = dc_oracle_add(a[i], b[i], t->dtype);
}

/* rows, width, picked */
static void try_copy(dc_trial *t, const int *shape)
{
    size_t rows = shape[0], width = shape[1], x_stride = width + 3, out_stride = width + 5;
    const float *x = dc_trial_values(t, rows * x_stride, 1);
    const int *pick = shape[2] ? random_ints(t, rows, shape[0]) : NULL;
    float *out = dc_trial_output(t, rows * out_stride);
    DC_RUN(t->device, copy, .out = out, .x = UPLOAD(x, rows * x_stride), .pick = UPLOAD(pick, rows),
           .rows = shape[0], .width = shape[1], .out_stride = (int)out_stride,
           .x_stride = (int)x_stride);
    for (size_t r = 0; r < rows; r++)
        for (size_t i = 0; i < width; i++)
            t->exact[r * out_stride + i] =
                (dc_exact){ x[(pick ? (size_t)pick[r] : r) * x_stride + i], 0 };
}

/* n, ranks */
static void try_ring_sum(dc_trial *t, const int *shape)
{
    size_t n = shape[0];
    const float *parts[DC_MAX_RANKS];
    dc_ring_sum_args args = { dc_trial_output(t, n), .n = n, .n_ranks = shape[1],
                              .dtype = t->dtype };
    for (int rank = 0; rank < args.n_ranks; rank++) {
        parts[rank] = dc_trial_values(t, n, 1);
        args.parts[rank] = UPLOAD(parts[rank], n);
    }
    if (!t->device->failed) t->device->ops->ring_sum(t->device, &args);
    for (size_t i = 0; i < n; i++) {
        float terms[DC_MAX_RANKS];
        for (int rank = 0; rank < shape[1]; rank++)
            terms[rank] = parts[rank][i];
        t->exact[i] = dc_oracle_reduce(terms, shape[1], t->dtype);
    }
}

/* rows, width. Every other row has a tie for the top. */
static void try_top(dc_trial *t, const int *shape)
{
    size_t rows = shape[0], width = shape[1], words = sizeof(dc_top) / sizeof(float);
    float *logits = dc_trial_values(t, rows * width, 20);
    for (size_t r = 1; r < rows; r += 2)
        logits[r * width + width / 3] = logits[r * width + width - 1] = 21;
    dc_top *out = (dc_top *)dc_trial_output(t, rows * words);
    DC_RUN(t->device, top, .out = out, .logits = UPLOAD(logits, rows * width), .rows = shape[0],
           .width = shape[1]);
    for (size_t r = 0; r < rows; r++) {
        const float *x = logits + r * width;
        uint32_t token = 0;
        for (uint32_t i = 0; i < width; i++)
            token = x[i] > x[token] ? i : token;
        t->exact[r * words] = (dc_exact){ dc_from_bits(token), 0 };
        t->exact[r * words + words - 1] = dc_oracle_log_sum(x, shape[1]);
    }
}

/* rows, width. Two calls, as two shards make them. */
static void try_fingerprint(dc_trial *t, const int *shape)
{
    size_t rows = shape[0], width = shape[1];
    int cut = shape[1] / 3;
    uint64_t *keys = dc_trial_host(t, width, sizeof *keys);
    for (int i = 0; i < shape[1]; i++)
        keys[i] = dc_fingerprint_key(i);
    const float *host = dc_trial_values(t, rows * width, 1), *x = UPLOAD(host, rows * width);
    dc_row_sums *sums = (dc_row_sums *)dc_trial_output(t, 4 * rows);
    keys = UPLOAD(keys, width);
    dc_device_fill(t->device, sums, 0, rows * sizeof *sums);
    DC_RUN(t->device, fingerprint, sums, x, keys, shape[0], cut, shape[1]);
    DC_RUN(t->device, fingerprint, sums, x + cut, keys + cut, shape[0], shape[1] - cut, shape[1]);
    for (size_t i = 0; i < 4 * rows; i++) {
        uint64_t sum = i % 4 < 2 ? dc_fingerprint(host + i / 4 * width, shape[1]) : 0;
        float half = dc_from_bits((uint32_t)(sum >> i % 2 * 32));
        if (dc_is_finite(half)) t->exact[i] = (dc_exact){ half, 0 };
    }
}

enum {
    QUICK = DC_CASE_QUICK,
    EXTREME = DC_CASE_EXTREME,
    TINY = DC_CASE_TINY,
    VENDOR = DC_CASE_VENDOR,
    MMA = DC_CASE_MMA,
    SPREAD = DC_CASE_SPREAD,
};

const dc_case dc_cases[] = {
    { "embed", "tokens alone", try_embed, { 5, 33, 0 }, 0 },
    { "embed", "learned positions", try_embed, { 7, 300, 1 }, QUICK },
    { "embed", "scaled", try_embed, { 3, 70, 0, 1 }, 0 },
    { "embed", "extreme values", try_embed, { 40, 130, 1 }, EXTREME },
    { "norm", "RMS, narrower than a warp", try_norm, { 3, 20, 0, 32 }, 0 },
    { "norm", "RMS", try_norm, { 33, 577, 0, 32 }, 0 },
    { "norm", "RMS, 128 lanes", try_norm, { 2, 300, 0, 128 }, QUICK },
    { "norm", "layer norm", try_norm, { 5, 129, 1, 32 }, QUICK },
    { "norm", "layer norm, 128 lanes", try_norm, { 9, 1000, 1, 128 }, 0 },
    { "norm", "wider than shared memory", try_norm, { 2, 8192 + 70, 1, 128 }, 0 },
    { "norm", "extreme values", try_norm, { 40, 70, 1, 32 }, EXTREME },
    { "matmul", "one element", try_matmul, { 1, 1, 1 }, 0 },
    { "matmul", "an empty K", try_matmul, { 3, 20, 0, 1, 0, 1 }, 0 },
    { "matmul", "an empty K, many rows", try_matmul, { 70, 20, 0, 1, 0, 1 }, 0 },
    { "matmul", "GEMV, K just short of a segment", try_matmul, { 1, 70, 255 }, 0 },
    { "matmul", "GEMV, K of one segment", try_matmul, { 2, 129, 256 }, 0 },
    { "matmul", "GEMV, K just past a segment", try_matmul, { 1, 37, 257, 0, 16, 1 }, QUICK },
    { "matmul", "GEMV, many segments", try_matmul, { 3, 90, 9001 }, 0 },
    { "matmul", "4 rows", try_matmul, { 4, 65, 513, 0, 0, 1 }, 0 },
    { "matmul", "5 rows", try_matmul, { 5, 300, 100 }, 0 },
    { "matmul", "GEMM", try_matmul, { 35, 21, 263, 0, 32, 1 }, QUICK },
    { "matmul", "GEMM, several tiles", try_matmul, { 131, 141, 515, 0, 48, 1 }, 0 },
    { "matmul", "GEMM, one large tile", try_matmul, { 97, 65, 17 }, QUICK },
    { "matmul", "2 K-splits in place, a short K", try_matmul, { 33, 9, 17, 1 }, 0 },
    { "matmul", "4 K-splits", try_matmul, { 3, 50, 301, 1, 0, 1 }, 0 },
    { "matmul", "2 K-splits in place", try_matmul, { 6, 40, 70, 1 }, QUICK },
    { "matmul", "2 K-splits in place, GEMM", try_matmul, { 63, 67, 330, 1, 16, 1 }, 0 },
    { "matmul", "one pass", try_matmul, { 64, 33, 700, 1 }, 0 },
    { "matmul", "subnormal sums", try_matmul, { 7, 70, 300 }, TINY },
    { "matmul", "extreme values", try_matmul, { 9, 70, 41, 1, 0, 1 }, EXTREME },
    { "matmul", "extreme values, GEMM", try_matmul, { 40, 70, 41, 0, 0, 1 }, EXTREME },
    { "matmul", "the vendor's, one row", try_matmul, { 1, 200, 1000, 1, 0, 1 }, VENDOR },
    { "matmul", "the vendor's, a shard", try_matmul, { 5, 37, 131, 1, 16, 1 }, VENDOR | QUICK },
    { "matmul", "the vendor's, many rows", try_matmul, { 130, 64, 264, 1 }, VENDOR },
    { "matmul",
      "the vendor's, all ones",
      try_matmul,
      { 2, 16, 255, 1, 0, 0, ALL_ONES },
      VENDOR | QUICK },
    { "matmul",
      "the vendor's, all ones, a long K",
      try_matmul,
      { 8, 32, 11008 + 8, 1, 0, 0, ALL_ONES },
      VENDOR },
    { "matmul", "fused, one row", dc_try_fusion, { 1, 264, 3 }, QUICK },
    { "matmul", "fused, GEMV", dc_try_fusion, { 5, 300, 45 }, 0 },
    { "matmul", "fused, GEMM", dc_try_fusion, { 35, 20, 12 }, 0 },
    { "matmul", "fused, extreme values, a large tile", dc_try_fusion, { 97, 20, 12 }, EXTREME },
    { "mma", "one element", try_matmul, { 1, 1, 1 }, MMA },
    { "mma", "an empty K", try_matmul, { 3, 20, 0, 1, 0, 1 }, MMA },
    { "mma", "one row, K just past a segment", try_matmul, { 1, 37, 257, 0, 16, 1 }, MMA | QUICK },
    { "mma", "one row, many segments", try_matmul, { 1, 70, 1299 }, MMA },
    { "mma", "small tiles", try_matmul, { 35, 67, 263, 0, 32, 1 }, MMA },
    { "mma", "one large tile", try_matmul, { 97, 65, 17 }, MMA | QUICK },
    { "mma", "large tiles", try_matmul, { 129, 65, 259, 0, 48, 1 }, MMA },
    { "mma", "large tiles, 2 K-splits in place", try_matmul, { 97, 65, 40, 2 }, MMA },
    { "mma", "4 K-splits", try_matmul, { 3, 50, 301, 1, 0, 1 }, MMA },
    { "mma", "2 K-splits in place", try_matmul, { 6, 40, 70, 1 }, MMA },
    { "mma", "2 K-splits in place, within a block", try_matmul, { 33, 20, 70, 1 }, MMA },
    { "mma", "one pass", try_matmul, { 64, 17, 300, 1 }, MMA },
    { "mma", "all ones", try_matmul, { 2, 16, 255, 0, 0, 0, ALL_ONES }, MMA },
    { "mma", "full blocks", try_matmul, { 2, 16, 32, 0, 0, 0, FULL_BLOCKS }, MMA },
    { "mma", "a sum that cancels", try_matmul, { 5, 20, 50, 0, 0, 0, CANCELLING }, MMA | QUICK },
    { "mma",
      "a sum that cancels, large tiles",
      try_matmul,
      { 97, 133, 35, 0, 0, 0, CANCELLING },
      MMA },
    { "mma", "factors of all sizes", try_matmul, { 30, 60, 40 }, MMA | SPREAD },
    { "mma", "subnormal sums", try_matmul, { 7, 70, 300 }, MMA | TINY },
    { "mma", "overflow", try_matmul, { 9, 40, 100, 0, 0, 0, HUGE_SUMS }, MMA | EXTREME },
    { "mma", "extreme values", try_matmul, { 40, 70, 41, 0, 0, 1 }, MMA | EXTREME },
    { "mma", "fused, one row", dc_try_fusion, { 1, 264, 1 }, MMA | QUICK },
    { "mma", "fused, K-splits", dc_try_fusion, { 9, 264, 12 }, MMA },
    { "mma", "fused, a K of ragged chunks", dc_try_fusion, { 33, 20, 2 }, MMA },
    { "mma", "fused, a large tile", dc_try_fusion, { 97, 24, 12 }, MMA },
    { "mma", "by experts", dc_try_expert_matmul, { 5, 3, 2, 9, 20, 1 }, MMA | QUICK },
    { "mma", "by experts, one token", dc_try_expert_matmul, { 1, 9, 3, 21, 300, 1 }, MMA },
    { "mma", "by experts, several tiles each", dc_try_expert_matmul, { 40, 3, 3, 70, 40, 0 }, MMA },
    { "rope", "whole heads", try_rope, { 33, 5, 64, 32 }, 0 },
    { "rope", "part of each head", try_rope, { 3, 2, 20, 5 }, QUICK },
    { "rope", "extreme values", try_rope, { 30, 3, 40, 20 }, EXTREME },
    { "kv_write", "read back", dc_try_kv, { 19, 19, 2, 20 }, QUICK },
    { "kv_write", "extreme values", dc_try_kv, { 70, 70, 3, 64 }, EXTREME },
    { "attention", "one key", dc_try_attention, { 1, 1, 1, 2, 1, 0, 256 }, 0 },
    { "attention",
      "every position of a prompt",
      dc_try_attention,
      { 35, 35, 6, 16, 3, 0, 256 },
      0 },
    { "attention",
      "keys just short of a segment",
      dc_try_attention,
      { 1, 255, 2, 64, 1, 0, 256 },
      0 },
    { "attention", "keys of one segment", dc_try_attention, { 1, 256, 7, 20, 7, 0, 256 }, 0 },
    { "attention", "keys just past a segment", dc_try_attention, { 3, 257, 3, 80, 2, 1, 256 }, 0 },
    { "attention", "split KV", dc_try_attention, { 2, 70, 2, 20, 2, 1, 16 }, QUICK },
    { "attention", "split KV, odd segments", dc_try_attention, { 5, 601, 4, 128, 4, 2, 48 }, 0 },
    { "attention", "split KV, few rows", dc_try_attention, { 3, 201, 2, 128, 4, 3, 48 }, 0 },
    { "attention", "the widest head", dc_try_attention, { 2, 40, 2, 256, 2, 0, 32 }, 0 },
    { "attention", "a window", dc_try_attention, { 9, 600, 2, 24, 1, 0, 256, 77 }, 0 },
    { "attention", "a tile", dc_try_attention, { 4, 20, 2, 8, 2, 0, 16 }, QUICK },
    { "attention", "tiles, wide heads", dc_try_attention, { 12, 140, 3, 130, 3, 0, 256 }, 0 },
    { "attention", "a window, few rows", dc_try_attention, { 3, 300, 1, 24, 1, 0, 256, 77 }, 0 },
    { "attention", "extreme values", dc_try_attention, { 20, 20, 8, 6, 1, 0, 16 }, EXTREME },
    { "attention",
      "extreme values, few rows",
      dc_try_attention,
      { 3, 20, 8, 6, 1, 0, 16 },
      EXTREME },
    { "attention",
      "a cap and sinks, few rows",
      dc_try_attention,
      { 2, 70, 6, 20, 5, 2, 32, 40, 1 },
      0 },
    { "attention",
      "a cap and sinks, tiles",
      dc_try_attention,
      { 9, 70, 3, 20, 2, 1, 32, 40, 1 },
      0 },
    { "attention", "many segments", dc_try_attention, { 1, 300, 2, 136, 2, 0, 16 }, 0 },
    { "mma attention", "one key", dc_try_attention, { 1, 1, 1, 8, 1, 0, 64 }, MMA },
    { "mma attention",
      "every position of a prompt",
      dc_try_attention,
      { 70, 70, 3, 16, 3, 0, 64 },
      MMA },
    { "mma attention", "a tile", dc_try_attention, { 4, 20, 2, 8, 2, 0, 16 }, MMA | QUICK },
    { "mma attention", "split KV", dc_try_attention, { 2, 65, 3, 24, 2, 1, 64 }, MMA },
    { "mma attention", "many segments", dc_try_attention, { 1, 150, 5, 128, 5, 0, 16 }, MMA },
    { "mma attention", "the widest head", dc_try_attention, { 5, 70, 1, 256, 1, 0, 48 }, MMA },
    { "mma attention", "wide heads, few rows", dc_try_attention, { 1, 70, 2, 136, 2, 0, 64 }, MMA },
    { "mma attention",
      "a group wider than a tile",
      dc_try_attention,
      { 2, 9, 70, 8, 70, 0, 64 },
      MMA },
    { "mma attention",
      "a window, a cap and sinks",
      dc_try_attention,
      { 9, 200, 3, 24, 2, 1, 64, 77, 1 },
      MMA },
    { "mma attention",
      "the same, few rows",
      dc_try_attention,
      { 3, 200, 2, 24, 2, 0, 64, 77, 1 },
      MMA },
    { "mma attention",
      "factors of all sizes",
      dc_try_attention,
      { 6, 90, 2, 40, 2, 0, 64 },
      MMA | SPREAD },
    { "mma attention",
      "extreme values",
      dc_try_attention,
      { 20, 20, 8, 16, 1, 0, 16, 7 },
      MMA | EXTREME },
    { "mma attention",
      "extreme values, few rows",
      dc_try_attention,
      { 3, 20, 8, 16, 1, 0, 16, 7 },
      MMA | EXTREME },
    { "latent attention", "absorbed", dc_try_latent_attention, { 2, 20, 2, 2, 5, 3, 4 }, QUICK },
    { "latent attention", "two segments", dc_try_latent_attention, { 5, 260, 2, 4, 17, 9, 13 }, 0 },
    { "latent attention",
      "a wide latent",
      dc_try_latent_attention,
      { 2, 20, 5, 8, 330, 12, 20 },
      0 },
    { "latent attention",
      "wide, split KV",
      dc_try_latent_attention,
      { 1, 40, 2, 8, 260, 6, 5, 1 },
      0 },
    { "latent attention", "split KV", dc_try_latent_attention, { 2, 70, 3, 4, 40, 9, 7, 1 }, 0 },
    { "latent attention", "many rows", dc_try_latent_attention, { 34, 34, 1, 2, 7, 70, 66 }, 0 },
    { "latent attention",
      "expanded",
      dc_try_latent_attention,
      { 2, 5, 2, 2, 5, 3, 4, 1, 1 },
      QUICK },
    { "latent attention",
      "expanded, tiles",
      dc_try_latent_attention,
      { 9, 130, 3, 4, 21, 18, 17, 1, 1 },
      0 },
    { "latent attention",
      "extreme values",
      dc_try_latent_attention,
      { 9, 9, 4, 2, 6, 4, 3 },
      EXTREME },
    { "latent attention",
      "expanded, extreme values",
      dc_try_latent_attention,
      { 9, 9, 4, 2, 6, 4, 3, 1, 1 },
      EXTREME },
    { "scan", "a few positions", dc_try_scan, { 5, 1, 2, 4, 3, 2 }, QUICK },
    { "scan", "several pages", dc_try_scan, { 40, 2, 3, 20, 34, 4 }, 0 },
    { "scan", "keys wider than values", dc_try_scan, { 6, 1, 1, 128, 70, 4 }, 0 },
    { "scan", "extreme values", dc_try_scan, { 6, 9, 2, 3, 5, 2 }, EXTREME },
    { "scan", "several blocks", dc_try_scan, { 70, 1, 1, 5, 86, 3 }, 0 },
    { "scan", "a short chunk", dc_try_scan, { 6, 1, 2, 4, 3, 2, 1 }, QUICK },
    { "scan", "chunks after a recurrence", dc_try_scan, { 69, 1, 1, 7, 82, 4, 1 }, 0 },
    { "scan", "chunks from a blank state", dc_try_scan, { 135, 1, 3, 6, 2, 4, 2 }, 0 },
    { "scan", "a chunk of wide keys", dc_try_scan, { 9, 2, 1, 128, 20, 4, 1 }, 0 },
    { "scan", "a chunk of extreme values", dc_try_scan, { 6, 9, 2, 3, 5, 2, 2 }, EXTREME },
    { "activate", "gated SiLU", try_activate, { 1500, DC_SILU, 1 }, QUICK },
    { "activate", "GELU", try_activate, { 9001, DC_GELU, 0 }, 0 },
    { "activate", "tanh GELU", try_activate, { 9001, DC_GELU_TANH, 0 }, 0 },
    { "activate", "ReLU", try_activate, { 33, DC_RELU, 1 }, 0 },
    { "activate", "SiLU, extreme values", try_activate, { 20000, DC_SILU, 1 }, EXTREME },
    { "activate", "GELU, extreme values", try_activate, { 20000, DC_GELU, 0 }, EXTREME },
    { "activate", "tanh GELU, extreme values", try_activate, { 20000, DC_GELU_TANH, 0 }, EXTREME },
    { "activate", "a logistic gate", try_activate, { 1100, DC_LOGISTIC, 1 }, 0 },
    { "activate", "a soft cap", try_activate, { 1100, DC_SOFTCAP, 0 }, QUICK },
    { "activate", "clamped SwiGLU", try_activate, { 1100, DC_CLAMPED_SWIGLU, 1 }, QUICK },
    { "activate", "a soft cap, extreme values", try_activate, { 3000, DC_SOFTCAP, 0 }, EXTREME },
    { "activate", "clamps, extreme values", try_activate, { 3000, DC_CLAMPED_SWIGLU, 1 }, EXTREME },
    { "add", "ragged", try_add, { 1025 }, QUICK },
    { "add", "extreme values", try_add, { 40001 }, EXTREME },
    { "select_experts", "and their weights", dc_try_routing, { 9, 8, 3, 0 }, QUICK },
    { "select_experts", "weights among the chosen", dc_try_routing, { 300, 61, 4, 1 }, 0 },
    { "select_experts", "in groups, logistic", dc_try_routing, { 9, 24, 5, 1, 1, 6, 2 }, QUICK },
    { "select_experts", "logistic, as they are", dc_try_routing, { 9, 7, 2, 0, 1 }, 0 },
    { "select_experts",
      "groups, extreme values",
      dc_try_routing,
      { 300, 12, 4, 1, 1, 4, 2 },
      EXTREME },
    { "score_experts", "and their groups", dc_try_scores, { 5, 12, 4 }, QUICK },
    { "score_experts", "extreme values", dc_try_scores, { 300, 10, 5 }, EXTREME },
    { "select_experts", "all of them", dc_try_routing, { 5, 3, 3, 1 }, 0 },
    { "select_experts", "extreme values", dc_try_routing, { 900, 9, 8, 0 }, EXTREME },
    { "matmul", "by experts, few rows", dc_try_expert_matmul, { 1, 4, 3, 21, 300, 1 }, 0 },
    { "matmul", "by experts, grouped", dc_try_expert_matmul, { 5, 3, 2, 9, 20, 1 }, QUICK },
    { "matmul",
      "by experts, several tiles each",
      dc_try_expert_matmul,
      { 70, 5, 3, 70, 270, 0 },
      0 },
    { "matmul", "by experts, some idle", dc_try_expert_matmul, { 41, 40, 2, 17, 33, 1 }, 0 },
    { "add_bias", "by experts", dc_try_add_bias, { 7, 5, 3, 37 }, QUICK },
    { "add_bias", "extreme values", dc_try_add_bias, { 20, 4, 2, 70 }, EXTREME },
    { "combine", "by slot", dc_try_combine, { 7, 8, 3, 130, 0 }, 0 },
    { "combine", "by first use", dc_try_combine, { 6, 8, 4, 21, 1 }, QUICK },
    { "combine", "a logistic gate", dc_try_combine, { 33, 1, 1, 70, 2 }, 0 },
    { "combine", "extreme values", dc_try_combine, { 50, 9, 4, 70, 1 }, EXTREME },
    { "combine", "one rank's experts", dc_try_combine, { 9, 8, 4, 300, 1, 3 }, QUICK },
    { "embed", "packed", dc_try_packed_embed, { 0, 290 }, 0 },
    { "matmul", "packed, one row", dc_try_packed_matmul, { 0, 1, 70, 304 }, 0 },
    { "matmul", "packed, a shard in splits", dc_try_packed_matmul, { 0, 1, 17, 176, 272, 1 }, 0 },
    { "matmul", "packed, a ragged shard", dc_try_packed_matmul, { 0, 3, 9, 45, 250, 1 }, 0 },
    { "matmul", "packed, a ragged end", dc_try_packed_matmul, { 0, 6, 18, 37, 16, 1 }, 0 },
    { "matmul", "packed, many rows", dc_try_packed_matmul, { 0, 18, 5, 48 }, 0 },
    { "matmul", "packed, many segments", dc_try_packed_matmul, { DC_Q5_K, 2, 3, 4400 }, 0 },
    { "matmul", "packed, briefly", dc_try_packed_matmul, { DC_Q4_K, 1, 3, 32 }, QUICK },
    { "matmul", "packed, few rows", dc_try_packed_matmul, { DC_Q5_0, 2, 3, 32 }, QUICK },
    { "matmul", "packed, and unpacked", dc_try_packed_matmul, { DC_NVFP4, 17, 3, 16 }, QUICK },
    { "matmul", "packed, by experts", dc_try_packed_matmul, { DC_GPTQ, 4, 21, 70, 0, 0, 3 }, 0 },
    { "matmul",
      "packed, by busy experts",
      dc_try_packed_matmul,
      { DC_MXFP4, 20, 21, 64, 0, 0, 2 },
      0 },
    { "matmul", "packed, extreme values", dc_try_packed_matmul, { 0, 1, 40, 64 }, EXTREME },
    { "matmul", "packed, tiny values", dc_try_packed_matmul, { DC_AWQ, 7, 20, 64 }, DC_CASE_TINY },
    { "mma", "packed", dc_try_packed_matmul, { DC_Q6_K, 3, 20, 70, 16 }, MMA },
    { "mma",
      "packed, by experts",
      dc_try_packed_matmul,
      { DC_SCALED_FP8, 5, 9, 40, 0, 0, 2 },
      MMA },
    { "matmul", "the vendor's, packed", dc_try_packed_matmul, { DC_Q8_0, 3, 20, 64 }, VENDOR },
    { "find_scales", "fp8, by group", dc_try_find_scales, { 3, 150, DC_FP8_LEVELS, 64 }, QUICK },
    { "find_scales", "powers of two", dc_try_find_scales, { 9, 70, DC_FP8_LEVELS, 0, 1 }, 0 },
    { "find_scales", "fp4", dc_try_find_scales, { 9, 70, DC_FP4_LEVELS, 16 }, 0 },
    { "find_scales", "extreme values", dc_try_find_scales, { 9, 300, DC_FP4_LEVELS, 16 }, EXTREME },
    { "quantize", "fp8, a shard", dc_try_quantize, { 3, 150, DC_FP8_LEVELS, 64, 48 }, QUICK },
    { "quantize", "fp8, a fixed scale", dc_try_quantize, { 3, 1500, DC_FP8_LEVELS, -1 }, SPREAD },
    { "quantize", "fp4", dc_try_quantize, { 9, 170, DC_FP4_LEVELS, 16 }, 0 },
    { "quantize", "extreme values", dc_try_quantize, { 90, 70, DC_FP8_LEVELS, 16 }, EXTREME },
    { "copy", "strided", try_copy, { 70, 301, 0 }, 0 },
    { "copy", "picked rows", try_copy, { 5, 19, 1 }, QUICK },
    { "ring_sum", "3 ranks", try_ring_sum, { 100, 3 }, QUICK },
    { "ring_sum", "more ranks than elements", try_ring_sum, { 5, 8 }, 0 },
    { "ring_sum", "extreme values", try_ring_sum, { 20001, 8 }, EXTREME },
    { "top", "a narrow row", try_top, { 2, 5 }, 0 },
    { "top", "a small vocabulary", try_top, { 2, 300 }, QUICK },
    { "top", "a large vocabulary", try_top, { 3, 50257 }, 0 },
    { "top", "extreme values", try_top, { 40, 200 }, EXTREME },
    { "fingerprint", "two shards", try_fingerprint, { 5, 100 }, QUICK },
    { "fingerprint", "extreme values", try_fingerprint, { 9, 5001 }, EXTREME },
};

const int dc_n_cases = DC_COUNT(dc_cases);
