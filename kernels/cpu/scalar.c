/* The reference: each op of ops.h as the plainest loop that has its order. Every other kernel must
 * give these bits. A matrix is stored column after column. */
#include "kernels/cpu/internal.h"
#include "kernels/latent_elements.h"
#include "kernels/quantize.h"
#include "kernels/routing.h"
#include "kernels/scan_chunk.h"

static size_t scalar_load_matrix(dc_device *device, dc_matrix *out, const dc_weights *weights)
{
    size_t column_size = out->k * dc_dtype_size(out->dtype);
    out->stride = out->k;
    out->data = dc_device_alloc(device, out->n * column_size);
    for (int j = 0; out->data && j < out->n; j++)
        dc_weights_column((char *)out->data + j * column_size, out->dtype, weights, j);
    return out->n * column_size;
}

static __attribute__((noinline)) float packed_weight_at(const dc_matrix *w, int column, int k)
{
    return dc_packed_weight(w, column, k);
}

DC_INLINE float weight_at(const dc_matrix *w, int column, int k)
{
    if (w->is_packed) return packed_weight_at(w, column, k);
    return dc_load(w->data, column * w->stride + k, w->dtype);
}

static void scalar_embed(dc_device *device, const dc_embed_args *a)
{
    for (size_t r = 0; r < (size_t)a->rows; r++) {
        for (int i = 0; i < a->table.k; i++) {
            float x = weight_at(&a->table, a->tokens[r], i);
            if (a->scale != 0) x *= a->scale;
            if (a->learned.data) x += weight_at(&a->learned, a->positions[r], i);
            a->out[r * a->table.k + i] = dc_round(x, a->table.dtype);
        }
    }
}

static void norm_row(float *out, const float *x, const dc_norm_args *a)
{
    float sums[DC_MAX_NORM_LANES] = { 0 }, squares[DC_MAX_NORM_LANES] = { 0 };
    for (int i = 0; i < a->width; i++)
        sums[i % a->lanes] += x[i];
    float mean = a->subtract_mean ? dc_fold_lanes(sums, a->lanes) / (float)a->width : 0.0f;
    for (int i = 0; i < a->width; i++)
        squares[i % a->lanes] = fmaf(x[i] - mean, x[i] - mean, squares[i % a->lanes]);
    float scale = dc_inverse_rms(dc_fold_lanes(squares, a->lanes), a->width, a->epsilon);
    for (int i = 0; i < a->width; i++) {
        float y = (x[i] - mean) * scale;
        out[i] = dc_round(a->bias ? fmaf(y, a->weight[i], a->bias[i]) : y * a->weight[i], a->dtype);
    }
}

static void scalar_norm(dc_device *device, const dc_norm_args *a)
{
    for (size_t r = 0; r < (size_t)a->rows; r++)
        norm_row(a->out + r * a->width, a->x + r * a->width, a);
}

static float fma_chain(const float *x, int column, int begin, int end, const dc_matmul_args *a)
{
    float chain = 0.0f;
    for (int k = begin; k < end; k++)
        chain = fmaf(x[k], weight_at(&a->w, column, k), chain);
    return chain;
}

static float mma_chain(const float *x, int column, int begin, int end, const dc_matmul_args *a)
{
    float chain = 0.0f, w[DC_MAX_MMA_BLOCK];
    for (int k = begin; k < end; k += DC_MAX_MMA_BLOCK) {
        int n = DC_MIN(DC_MAX_MMA_BLOCK, end - k);
        for (int i = 0; i < n; i++)
            w[i] = weight_at(&a->w, column, k + i);
        chain = dc_mma(chain, x + k, w, n, a->w.dtype, a->tensor_cores);
    }
    return chain;
}

static float dot(const float *x, int column, const dc_matmul_args *a)
{
    float total = 0.0f;
    for (int start = 0; start < a->w.k; start += a->segment) {
        int end = DC_MIN(start + a->segment, a->w.k);
        float chain = (a->tensor_cores ? mma_chain : fma_chain)(x, column, start, end, a);
        total = dc_round(total + dc_round(chain, a->partial), a->partial);
    }
    return total;
}

static void scalar_matmul(dc_device *device, const dc_matmul_args *a)
{
    for (size_t r = 0; r < (size_t)a->rows; r++) {
        const float *x = a->x + (a->experts ? r / a->fan : r) * a->w.k;
        int first = dc_expert_first_column(a, a->experts ? (int)a->experts[r] : 0);
        for (int j = 0; j < a->n; j++) {
            float y = dot(x, first + j, a);
            a->out[r * a->n + j] = dc_round(a->bias ? y + a->bias[j] : y, a->w.dtype);
        }
    }
}

static void scalar_rope(dc_device *device, const dc_rope_args *a)
{
    int n = a->n_pairs;
    for (size_t head = 0; head < (size_t)a->rows * a->n_heads; head++) {
        const float *cosine = a->angles + (size_t)a->positions[head / a->n_heads] * 2 * n;
        const float *sine = cosine + n, *x = a->x + head * a->head_dim;
        float *out = a->out + head * a->head_dim;
        for (int i = 0; i < n; i++) {
            out[i] = dc_round(dc_rotate(x[i], -x[i + n], cosine[i], sine[i]), a->dtype);
            out[i + n] = dc_round(dc_rotate(x[i + n], x[i], cosine[i], sine[i]), a->dtype);
        }
        for (int i = 2 * n; i < a->head_dim; i++)
            out[i] = x[i];
    }
}

static void scalar_kv_write(dc_device *device, const dc_kv_write_args *a)
{
    const dc_kv *kv = &a->kv;
    size_t i = 0;
    for (int r = 0; r < a->rows; r++) {
        for (int h = 0; h < kv->n_heads; h++) {
            for (int d = 0; d < kv->head_dim; d++, i++) {
                dc_store(kv->keys, dc_kv_key_at(kv, a->slots[r], h, d), a->k[i], kv->dtype);
                dc_store(kv->values, dc_kv_value_at(kv, a->slots[r], h, d), a->v[i], kv->dtype);
            }
        }
    }
}

static void scalar_kv_read(dc_device *device, const dc_kv_read_args *a)
{
    const dc_kv *kv = &a->kv;
    size_t width = (size_t)kv->n_heads * kv->head_dim;
    for (int r = 0; r < a->rows; r++) {
        int slot = dc_paging_slot(&a->paging, r, a->paging.positions[r]);
        float *out = a->out + 2 * width * r;
        for (int h = 0; h < kv->n_heads; h++) {
            for (int d = 0; d < kv->head_dim; d++, out++) {
                out[0] =
                    dc_round(dc_load(kv->keys, dc_kv_key_at(kv, slot, h, d), kv->dtype), DC_FP32);
                out[width] = dc_round(
                    dc_load(kv->values, dc_kv_value_at(kv, slot, h, d), kv->dtype), DC_FP32);
            }
        }
    }
}

/* Keys [begin, end) of one segment, for one query. */
static dc_softmax attend_segment(float *out, const dc_attention_args *a, int row, int head,
                                 int begin, int end)
{
    const dc_kv *kv = &a->kv;
    const float *q = a->q + ((size_t)row * a->n_heads + head) * kv->head_dim;
    int kv_head = (head + a->skew) / a->group;
    float scores[DC_MAX_KEY_SEGMENT], lanes[DC_WARP_LANES] = { 0 }, max = -INFINITY;
    for (int j = begin; j < end; j++) {
        int slot = dc_paging_slot(&a->paging, row, j);
        float chain = 0.0f;
        for (int d = 0; d < kv->head_dim; d++)
            chain =
                fmaf(q[d], dc_load(kv->keys, dc_kv_key_at(kv, slot, kv_head, d), kv->dtype), chain);
        scores[j - begin] = dc_attention_score(a, chain);
        max = dc_max(max, scores[j - begin]);
    }
    for (int j = begin; j < end; j++) {
        int slot = dc_paging_slot(&a->paging, row, j);
        float p = dc_exp(scores[j - begin] - max);
        lanes[j % a->segment % DC_WARP_LANES] += p;
        for (int d = 0; d < kv->head_dim; d++)
            out[d] = fmaf(p, dc_load(kv->values, dc_kv_value_at(kv, slot, kv_head, d), kv->dtype),
                          out[d]);
    }
    return (dc_softmax){ max, dc_fold_lanes(lanes, DC_WARP_LANES) };
}

static dc_softmax mma_segment(float *out, const dc_attention_args *a, int row, int head, int begin,
                              int end)
{
    const dc_kv *kv = &a->kv;
    const float *q = a->q + ((size_t)row * a->n_heads + head) * kv->head_dim;
    int kv_head = (head + a->skew) / a->group, start = begin / a->segment * a->segment;
    float p[DC_MAX_MMA_KEY_SEGMENT] = { 0 }, values[DC_MAX_MMA_KEY_SEGMENT] = { 0 },
          max = -INFINITY;
    for (int j = begin; j < end; j++) {
        float key[DC_MAX_HEAD_DIM];
        int slot = dc_paging_slot(&a->paging, row, j);
        for (int d = 0; d < kv->head_dim; d++)
            key[d] = dc_load(kv->keys, dc_kv_key_at(kv, slot, kv_head, d), kv->dtype);
        p[j - start] =
            dc_attention_score(a, dc_mma(0.0f, q, key, kv->head_dim, kv->dtype, a->tensor_cores));
        max = dc_max(max, p[j - start]);
    }
    for (int j = begin; j < end; j++)
        p[j - start] = dc_round(dc_exp(p[j - start] - max), kv->dtype);
    for (int d = 0; d < kv->head_dim; d++) {
        for (int j = begin; j < end; j++) {
            size_t at = dc_kv_value_at(kv, dc_paging_slot(&a->paging, row, j), kv_head, d);
            values[j - start] = dc_load(kv->values, at, kv->dtype);
        }
        out[d] = dc_mma(0.0f, p, values, end - start, kv->dtype, a->tensor_cores);
    }
    return (dc_softmax){ max, dc_mma_sum(p, end - start, kv->dtype, a->tensor_cores) };
}

static void attend(const dc_attention_args *a, int row, int head)
{
    int head_dim = a->kv.head_dim, n_keys = a->paging.positions[row] + 1;
    float total[DC_MAX_LATENT_DIM] = { 0 };
    dc_softmax softmax = dc_attention_start(a, head);
    for (int begin = dc_first_visible_key(n_keys - 1, a->window), end; begin < n_keys;
         begin = end) {
        end = DC_MIN(DC_ROUND_UP(begin + 1, a->segment), n_keys);
        float part[DC_MAX_LATENT_DIM] = { 0 };
        dc_rescale by = dc_softmax_merge(&softmax, (a->tensor_cores ? mma_segment : attend_segment)(
                                                       part, a, row, head, begin, end));
        for (int d = 0; d < head_dim; d++)
            total[d] = dc_rescaled_sum(total[d], part[d], by);
    }
    float *out = a->out + ((size_t)row * a->n_heads + head) * head_dim;
    for (int d = 0; d < head_dim; d++)
        out[d] = dc_round(total[d] / softmax.sum, dc_attention_dtype(a));
}

static void scalar_attention(dc_device *device, const dc_attention_args *a)
{
    for (int row = 0; row < a->rows; row++)
        for (int head = 0; head < a->n_heads; head++)
            attend(a, row, head);
}

static void scalar_project_heads(dc_device *device, const dc_project_heads_args *a)
{
    for (size_t i = 0; i < dc_n_projected(a); i++)
        dc_project_element(a, i);
}

static void scalar_expand_latents(dc_device *device, const dc_expand_latents_args *a)
{
    for (size_t i = 0; i < dc_n_expanded(a); i++)
        dc_expand_element(a, i);
}

static void scan_by_position(const dc_scan_lane *lane)
{
    for (int position = lane->sequence.start; position < lane->end; position++) {
        float q[DC_MAX_HEAD_DIM], k[DC_MAX_HEAD_DIM];
        dc_scan_unit_vector(q, lane, position, DC_SCAN_Q);
        dc_scan_unit_vector(k, lane, position, DC_SCAN_K);
        for (int j = 0; j < lane->args->shape.value_dim; j++)
            dc_scan_column(lane, position, q, k, j);
    }
}

static void scan_by_chunk(const dc_scan_lane *lane)
{
    float *memory = dc_alloc(dc_scan_chunk_size(lane->args->shape), sizeof *memory);
    for (int begin = lane->sequence.start; begin < lane->end; begin += DC_SCAN_CHUNK) {
        dc_scan_chunk chunk = dc_scan_chunk_at(lane, begin, memory);
        for (int stage = 0; stage < DC_N_SCAN_STAGES; stage++)
            for (int i = 0; i < dc_scan_n_items(&chunk, stage); i++)
                dc_scan_item(&chunk, stage, i);
    }
    free(memory);
}

static void scalar_scan(dc_device *device, const dc_scan_args *a)
{
    for (size_t i = 0; i < dc_scan_n_lanes(a); i++) {
        dc_scan_lane lane = dc_scan_lane_of(a, (int)i);
        (dc_scan_is_chunked(&lane) ? scan_by_chunk : scan_by_position)(&lane);
    }
}

static void scalar_activate(dc_device *device, const dc_activate_args *a)
{
    for (size_t i = 0; i < a->n; i++)
        a->out[i] = dc_round(dc_activated(a, i), a->dtype);
}

static void scalar_add(dc_device *device, const dc_add_args *a)
{
    for (size_t i = 0; i < a->n; i++)
        a->out[i] = dc_round(a->a[i] + a->b[i], a->dtype);
}

static void scalar_find_scales(dc_device *device, const dc_find_scales_args *a)
{
    for (size_t i = 0; i < (size_t)a->rows * dc_n_scales(&a->rounding, (int)a->width); i++)
        dc_find_scale(a, i);
}

static void scalar_quantize(dc_device *device, const dc_quantize_args *a)
{
    for (int row = 0; row < a->rows; row++)
        for (int column = 0; column < a->width; column++)
            dc_quantize_element(a, row, column);
}

static void scalar_score_experts(dc_device *device, const dc_score_experts_args *a)
{
    for (int row = 0; row < a->rows; row++)
        dc_score_experts_row(a, row);
}

static void scalar_score_groups(dc_device *device, const dc_score_groups_args *a)
{
    for (int row = 0; row < a->rows; row++)
        dc_score_groups_row(a, row);
}

static void scalar_select_experts(dc_device *device, const dc_select_experts_args *a)
{
    for (int row = 0; row < a->rows; row++)
        dc_select_experts_row(a, row);
}

static void scalar_weigh_experts(dc_device *device, const dc_weigh_experts_args *a)
{
    for (int row = 0; row < a->rows; row++)
        dc_weigh_experts_row(a, row);
}

static void scalar_add_bias(dc_device *device, const dc_add_bias_args *a)
{
    for (int row = 0; row < a->rows; row++)
        for (int column = 0; column < a->width; column++)
            dc_add_bias_element(a, row, column);
}

static void scalar_first_use(dc_device *device, const dc_first_use_args *a)
{
    for (int expert = 0; expert < a->n_experts; expert++)
        dc_first_use_of(a, expert);
}

static void scalar_combine(dc_device *device, const dc_combine_args *a)
{
    for (int row = 0; row < a->rows; row++)
        for (int column = 0; column < a->width; column++)
            dc_combine_element(a, row, column);
}

static void scalar_copy(dc_device *device, const dc_copy_args *a)
{
    for (int r = 0; r < a->rows; r++) {
        size_t from = a->pick ? a->pick[r] : r;
        for (int i = 0; i < a->width; i++)
            a->out[(size_t)r * a->out_stride + i] = a->x[from * a->x_stride + i];
    }
}

static void scalar_ring_sum(dc_device *device, const dc_ring_sum_args *a)
{
    size_t chunk = DC_CEIL_DIV(a->n, a->n_ranks);
    for (size_t i = 0; i < a->n; i++) {
        size_t start = i / chunk + 1;
        float sum = a->parts[start % a->n_ranks][i];
        for (int hop = 1; hop < a->n_ranks; hop++)
            sum = dc_round(sum + a->parts[(start + hop) % a->n_ranks][i], a->dtype);
        a->out[i] = sum;
    }
}

static dc_top top_of_row(const float *x, int width)
{
    dc_top top = { 0 };
    float best = -INFINITY, second = -INFINITY, lanes[DC_TOP_LANES] = { 0 };
    for (int i = 0; i < width; i++) {
        if (x[i] > best) top.token = i;
        best = dc_max(best, x[i]);
    }
    for (int i = 0; i < width; i++) {
        top.n_ties += x[i] == best;
        if (x[i] < best) second = dc_max(second, x[i]);
        lanes[i % DC_TOP_LANES] += dc_exp(x[i] - best);
    }
    top.margin = top.n_ties == 1 ? dc_round(best - second, DC_FP32) : 0.0f;
    top.log_sum = dc_round(dc_log(dc_fold_lanes(lanes, DC_TOP_LANES)), DC_FP32);
    return top;
}

static void scalar_top(dc_device *device, const dc_top_args *a)
{
    for (size_t r = 0; r < (size_t)a->rows; r++)
        a->out[r] = top_of_row(a->logits + r * a->width, a->width);
}

static void scalar_fingerprint(dc_device *device, const dc_fingerprint_args *a)
{
    for (size_t r = 0; r < (size_t)a->rows; r++) {
        for (int i = 0; i < a->width; i++) {
            a->sums[r].fingerprint += dc_bits(a->x[r * a->stride + i]) * a->keys[i];
            a->sums[r].n_not_finite += !dc_is_finite(a->x[r * a->stride + i]);
        }
    }
}

#define SLOT(name) .name = scalar_##name,
const dc_ops dc_ops_scalar = { DC_EACH_OP(SLOT) SLOT(load_matrix) };
