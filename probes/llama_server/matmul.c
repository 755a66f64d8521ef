#include "probes/llama_server/reference.h"
#include "probes/llama_server/vectors.h"

#include <math.h>

enum { WEIGHT_ROWS = 32 }; /* decoded at a time, to stay in the processor's cache */

/* Covers a processor that flushes subnormal inputs to zero. */
static const float flushed = 0x1p-80f;

/* Activations become 8-bit integers times a scale, which is a block's largest magnitude over 127.
 * Blocks of 32 keep the scale in fp16. Those of 256, for weights in such blocks, keep it in fp32.
 */
static void allow_for_quantising(float *slack, const float *x, int n, int block)
{
    for (int start = 0; start < n; start += block) {
        int end = start + block < n ? start + block : n;
        float half_step = dc_largest_magnitude(x + start, end - start) / 254;
        for (int i = start; i < end; i++) {
            double reach = fabsf(x[i]) + half_step;
            slack[i] = half_step + 4 * DC_FP32_UNIT * reach;
            if (block == 32) slack[i] += DC_FP16_UNIT * reach + 127 * DC_FP16_TINY;
        }
    }
}

float dc_allow_for_rounding(float *slack, const float *x, int n, int type)
{
    const dc_type_traits *traits = dc_host.ggml_get_type_traits(type);
    bool is_fp16 = dc_streq(traits->name, "f16");
    float unit = is_fp16 ? DC_FP16_UNIT : dc_streq(traits->name, "bf16") ? DC_BF16_UNIT : 0;
    for (int i = 0; i < n; i++)
        slack[i] = unit * fabsf(x[i]) + (is_fp16 ? (float)DC_FP16_TINY : flushed);
    if (traits->is_quantized) allow_for_quantising(slack, x, n, traits->block < 256 ? 32 : 256);

    /* In any order, a term meets at most n - 1 additions, and a few products with scales. The
     * slack is summed in fp32 too. */
    float summing = expm1((n + 4) * DC_FP32_UNIT), total = 0;
    for (int i = 0; i < n; i++) {
        float reach = fabsf(x[i]) + slack[i];
        slack[i] = (slack[i] + summing * reach) * (1 + summing);
        total += reach;
    }
    if (!traits->is_quantized) return 0;

    /* Some types store a weight as a step count and an offset, and sum the two apart. Together
     * those are at most 3 times the largest weight. Two types keep the sum for the offset in fp16.
     */
    bool has_fp16_sums = dc_is_among(traits->name, "q4_1 q5_1");
    return 3 * total * (summing + (has_fp16_sums ? DC_FP16_UNIT : 0));
}

/* One row of the result. */
typedef struct {
    int input, matrix;
} job;

/* With experts, the result is [width, chosen experts, tokens], and the input has one row for each
 * token or one for each of its experts. */
static job *list_jobs(dc_recorder *r, const dc_node *node)
{
    const dc_tensor *t = node->tensor, *x = t->src[1], *ids = t->src[2];
    job *jobs = dc_grow(NULL, dc_n_rows(t) * sizeof *jobs);
    const char *chosen = node->kernel == DC_MUL_MAT_ID
                             ? dc_fetch(&r->scratch.bytes, ids, 0, dc_host.ggml_nbytes(ids))
                             : NULL;
    for (int row = 0; row < dc_n_rows(t); row++) {
        jobs[row].input = row;
        if (!chosen) continue;
        int choice = row % t->ne[1], token = row / t->ne[1];
        jobs[row].input = token * x->ne[1] + choice % x->ne[1];
        memcpy(&jobs[row].matrix, chosen + choice * ids->nb[0] + token * ids->nb[1], sizeof(int));
        if (jobs[row].matrix < 0 || jobs[row].matrix >= t->src[0]->ne[2])
            dc_give_up("the node %s uses an expert that does not exist", t->name);
    }
    return jobs;
}

/* The columns from `first` on, of all rows that use this matrix. */
static void multiply(dc_scratch *s, const dc_tensor *t, const job *jobs, const float *offset_slack,
                     int matrix, int first)
{
    const dc_tensor *w = t->src[0];
    size_t depth = w->ne[0], width = w->ne[1];
    size_t n = width - first < WEIGHT_ROWS ? width - first : WEIGHT_ROWS;
    const void *stored = dc_fetch(&s->bytes, w, matrix * w->nb[2] + first * w->nb[1], n * w->nb[1]);
    const float *weights = stored;
    if (!dc_is_type(w->type, "f32")) {
        dc_decode(s->weights, stored, n * depth, w->type);
        weights = s->weights;
    }
    float largest[WEIGHT_ROWS] = { 0 };
    for (size_t i = 0; dc_host.ggml_get_type_traits(w->type)->is_quantized && i < n; i++)
        largest[i] = dc_largest_magnitude(weights + i * depth, depth);

    for (int64_t row = 0; row < dc_n_rows(t); row++) {
        size_t input = jobs[row].input, at = row * width + first;
        for (size_t i = 0; jobs[row].matrix == matrix && i < n; i++) {
            dc_dot_result dot = dc_dot(weights + i * depth, s->wide + input * depth,
                                       s->slack + input * depth, depth);
            s->exact[at + i] = dot.value;
            s->bound[at + i] = dot.slack + largest[i] * offset_slack[input];
        }
    }
}

void dc_reference_matmul(dc_recorder *r, const dc_node *node)
{
    dc_scratch *s = &r->scratch;
    const dc_tensor *t = node->tensor, *w = t->src[0], *x = t->src[1];
    size_t depth = w->ne[0], n_inputs = dc_n_rows(x);
    dc_read(&s->inputs, &s->bytes, x);
    s->wide = dc_grow(s->wide, n_inputs * depth * sizeof *s->wide);
    s->slack = dc_grow(s->slack, n_inputs * depth * sizeof *s->slack);
    s->weights = dc_grow(s->weights, WEIGHT_ROWS * depth * sizeof *s->weights);
    float *offset_slack = dc_grow(NULL, n_inputs * sizeof *offset_slack);
    for (size_t i = 0; i < n_inputs * depth; i++)
        s->wide[i] = s->inputs[i];
    for (size_t i = 0; i < n_inputs; i++)
        offset_slack[i] =
            dc_allow_for_rounding(s->slack + i * depth, s->inputs + i * depth, depth, w->type);

    job *jobs = list_jobs(r, node);
    for (int matrix = 0; matrix < w->ne[2]; matrix++) {
        bool is_used = false;
        for (int64_t row = 0; row < dc_n_rows(t); row++)
            is_used |= jobs[row].matrix == matrix;
        for (int first = 0; is_used && first < w->ne[1]; first += WEIGHT_ROWS)
            multiply(s, t, jobs, offset_slack, matrix, first);
    }
    dc_release(jobs);
    dc_release(offset_slack);
}
