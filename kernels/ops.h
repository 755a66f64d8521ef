/* ops.h: every op's arguments and arithmetic, declared once for C and CUDA.
 *
 * Pointers are device addresses, which only the device may follow. Activations are row-major fp32
 * arrays whose values are all exact in the op's `dtype`: an op rounds each result to it. A row's
 * result depends on that row's inputs and on the fields marked "plan", and on nothing else.
 *
 * Two orders of summation appear below.
 *   A chain starts from +0 and folds in its terms in ascending order, one fp32 FMA each.
 *   A sum over L lanes gives term i to the chain of lane i mod L; then, for s = L/2, L/4 ... 1,
 *   each lane l < s adds lane l + s. */
#ifndef DC_OPS_H
#define DC_OPS_H

#include "kernels/codes.h"
#include "kernels/tensor_cores.h"

enum {
    DC_PAGE = 16,  /* positions in a page of the KV cache */
    DC_PANEL = 16, /* columns: a matmul may start at any multiple of this */
    DC_MAX_HEAD_DIM = 256,
    DC_MAX_LATENT_DIM = 1024, /* of the one head that latent attention caches */
    DC_MAX_KEY_SEGMENT = 256,
    DC_MAX_MMA_KEY_SEGMENT = 64, /* on tensor cores */
    DC_MMA_HEAD_UNIT = 8,        /* of which their head_dim must be a multiple */
    DC_SCAN_CHUNK = 64,          /* positions */
    DC_MAX_SCAN_TAPS = 64,
    DC_MAX_RANKS = 64,
    DC_MAX_EXPERTS = 512,
    DC_WARP_LANES = 32, /* a norm's usual lanes, and those of attention's softmax */
    DC_MAX_NORM_LANES = 128,
    DC_TOP_LANES = 256,
};

/* n columns of k weights, laid out as the back end that loaded them likes. Quantised ones stay
 * packed, as packed.h says. Each such weight counts as its value rounded to `dtype`, so every op
 * has the order and the bits that it has on the dequantised matrix. */
typedef struct {
    void *data;
    void *host; /* the back end's own notes, if it has any */
    size_t stride;
    int n, k;
    dc_dtype dtype;
    bool is_packed;
} dc_matrix;

/* out[r] = column tokens[r] of `table`, times `scale` unless that is 0, plus column positions[r] of
 * `learned` if that has data. */
typedef struct {
    float *out; /* [rows, table.k] */
    const int *tokens, *positions;
    dc_matrix table, learned;
    int rows;
    float scale;
} dc_embed_args;

/* With mean = 0 for RMS norm and (sum of x) / width for layer norm, and d = x - mean:
 * out = fma(d * dc_inverse_rms(sum of d * d), weight, bias), or the product alone without a bias.
 */
typedef struct {
    float *out;
    const float *x, *weight, *bias;
    int rows, width;
    bool subtract_mean;
    float epsilon;
    int lanes; /* plan: of both sums; DC_WARP_LANES or DC_MAX_NORM_LANES */
    dc_dtype dtype;
} dc_norm_args;

/* out = x * columns [first, first + n) of w, + bias. K is cut into segments, each one chain. From
 * +0, their sums are added in ascending order, with each sum and each addition rounded to
 * `partial`. The bias, if any, comes last. On `tensor_cores`, which take fp16 and bf16 only, a
 * segment is dc_mma from +0 instead of a chain of FMAs.
 *
 * With `experts`, w holds the columns of each expert in turn, padded to whole panels. Row r of
 * `out` is then row r / fan of x times the columns of expert experts[r]. */
typedef struct {
    float *out;        /* [rows, n] */
    const float *x;    /* [rows, w.k] */
    const float *bias; /* [n] or NULL */
    dc_matrix w;
    int rows, first, n;
    int segment;                  /* plan: a multiple of 16 */
    dc_dtype partial;             /* plan */
    dc_tensor_cores tensor_cores; /* plan */
    const float *experts;         /* [rows] or NULL */
    int n_experts, fan;
    const void *narrow_x; /* x again, packed in the dtype by dc_device_narrow; or NULL */
} dc_matmul_args;

DC_INLINE int dc_expert_first_column(const dc_matmul_args *a, int expert)
{
    return a->first + expert * ((a->n + DC_PANEL - 1) / DC_PANEL * DC_PANEL);
}

/* In each head, element i < n_pairs turns with element i + n_pairs; the rest are copied. */
typedef struct {
    float *out;
    const float *x;      /* [rows, n_heads, head_dim] */
    const float *angles; /* [position][n_pairs cosines, then n_pairs sines] */
    const int *positions;
    int rows, n_heads, head_dim, n_pairs;
    dc_dtype dtype;
} dc_rope_args;

/* One layer's keys and values on one rank. Slot s is position s % DC_PAGE of page s / DC_PAGE. */
typedef struct {
    void *keys;   /* [page, head, head_dim, DC_PAGE]: neighbours in memory are neighbouring keys */
    void *values; /* [page, head, DC_PAGE, head_dim] */
    int n_heads, head_dim;
    dc_dtype dtype;
} dc_kv;

DC_INLINE size_t dc_kv_page_at(const dc_kv *kv, int page, int head)
{
    return ((size_t)page * kv->n_heads + head) * DC_PAGE * kv->head_dim;
}

DC_INLINE size_t dc_kv_key_at(const dc_kv *kv, int slot, int head, int d)
{
    return dc_kv_page_at(kv, slot / DC_PAGE, head) + (size_t)(d * DC_PAGE + slot % DC_PAGE);
}

DC_INLINE size_t dc_kv_value_at(const dc_kv *kv, int slot, int head, int d)
{
    return dc_kv_page_at(kv, slot / DC_PAGE, head) + (size_t)(slot % DC_PAGE * kv->head_dim + d);
}

/* The size of `keys` or `values`, with room for a vector load that starts at the last element. */
DC_INLINE size_t dc_kv_bytes(const dc_kv *kv, int n_pages)
{
    return dc_kv_page_at(kv, n_pages, 0) * dc_dtype_size(kv->dtype) + 64;
}

/* Where the past of each row lies: its sequence's pages start at pages[first_page[row]]. */
typedef struct {
    const int *positions, *first_page, *pages;
} dc_paging;

DC_INLINE int dc_paging_slot(const dc_paging *paging, int row, int position)
{
    return paging->pages[paging->first_page[row] + position / DC_PAGE] * DC_PAGE +
           position % DC_PAGE;
}

typedef struct {
    dc_kv kv;
    const float *k, *v; /* [rows, n_heads, head_dim] */
    const int *slots;
    int rows;
} dc_kv_write_args;

/* Reads each row's own key and value back through the page table, as attention will. */
typedef struct {
    float *out; /* [rows, 2, n_heads, head_dim] */
    dc_kv kv;
    dc_paging paging;
    int rows;
} dc_kv_read_args;

/* Causal attention. Keys are cut into segments at multiples of `segment`, by absolute position.
 * In each segment that has a visible key:
 *   score = (chain over d of q * key) * scale, and then dc_softcap of it if there is a `softcap`;
 *   p = exp(score - the segment's largest score);
 *   p is summed over DC_WARP_LANES lanes, by position in the segment;
 *   each element of the output is a chain of p * value over the keys.
 * Segments are merged in ascending order by dc_softmax_merge, and the sum of p divides last. A
 * head's sink is a segment before all others: one key, with that score and a value of zero.
 *
 * On `tensor_cores`, p is rounded to the dtype, and each of the three sums is dc_mma from +0: that
 * of p as if each value were 1. Sums over keys begin at the segment's first position, and a key
 * that the row does not see has a p and a value of zero. Without them, a head may be as wide as
 * DC_MAX_LATENT_DIM, and q need not be exact in the dtype. */
typedef struct {
    float *out;
    const float *q; /* [rows, n_heads, head_dim] */
    dc_kv kv;
    dc_paging paging;
    int rows, n_heads;
    int group, skew; /* query head h reads KV head (h + skew) / group */
    int window;      /* the number of keys that a row sees, or 0 for all */
    float scale;
    float softcap;                /* or 0 */
    const float *sinks;           /* [n_heads] or NULL */
    int segment;                  /* plan: a multiple of DC_PAGE, up to DC_MAX_KEY_SEGMENT */
    dc_tensor_cores tensor_cores; /* plan */
    bool is_unrounded;            /* plan: the result stays in fp32 */

    /* These choose a kernel and its grid, and change no bit. */
    int n_sequences; /* that the rows belong to */
    int max_keys;    /* more than any row's position */
} dc_attention_args;

DC_INLINE dc_dtype dc_attention_dtype(const dc_attention_args *a)
{
    return a->is_unrounded ? DC_FP32 : a->kv.dtype;
}

DC_INLINE float dc_attention_score(const dc_attention_args *a, float chain)
{
    return a->softcap ? dc_softcap(chain * a->scale, a->softcap) : chain * a->scale;
}

/* A head's softmax before its first key. */
DC_INLINE dc_softmax dc_attention_start(const dc_attention_args *a, int head)
{
    dc_softmax start = { a->sinks ? a->sinks[head] : -INFINITY, a->sinks ? 1.0f : 0.0f };
    return start;
}

DC_INLINE int dc_first_visible_key(int position, int window)
{
    return window && position >= window ? position + 1 - window : 0;
}

/* A linear layer for each head. A head of x is `n_rotary` elements and then k more; each of its n
 * results is a chain over those k. The rotary ones are dropped, or copied in front of the results.
 */
typedef struct {
    float *out;           /* [rows, n_heads, dc_projected_dim] */
    const float *x;       /* [rows, n_heads, n_rotary + k] */
    const float *weights; /* [n_heads, k, n] */
    int rows, n_heads, k, n;
    int n_rotary;
    bool keeps_rotary;
    dc_dtype dtype;
} dc_project_heads_args;

DC_INLINE int dc_projected_dim(const dc_project_heads_args *a)
{
    return (a->keeps_rotary ? a->n_rotary : 0) + a->n;
}

/* Latent attention caches one head: a rotary key that all heads share, and then a latent vector.
 * A head's key is that rotary key and then a linear function of the latent; so is its value. */
typedef struct {
    int rope_dim, rank;     /* the two parts of the cached head */
    int own_dim, value_dim; /* of a head's key without its rotary part, and of its value */
} dc_latent_shape;

/* Page i of `out` gets the keys and values of all positions of page pages[i] of `latents`. Each
 * element is a chain over the latent. Values are padded with zeros to the size of the keys. */
typedef struct {
    dc_kv out;
    int *out_pages; /* gets 0, 1, 2 ...: the page table by which to read `out` */
    dc_kv latents;
    const int *pages;
    int n_pages;
    const float *key_weights;   /* [head, own_dim, rank] */
    const float *value_weights; /* [head, rank, value_dim] */
    dc_latent_shape shape;
} dc_expand_latents_args;

/* A gated delta net's shape. A head is one query and key, with the `group` values that share them.
 * Its inputs at a position lie in a KV cache: the key's place has q, the group's a and the first
 * half of the values; the value's place has k, the group's b and the second half. */
typedef struct {
    int n_heads; /* of the whole model */
    int group, key_dim, value_dim;
    int n_taps; /* of the convolution */
} dc_scan_shape;

/* One sequence's part of a step. */
typedef struct {
    int row, n_rows;
    int n_copies; /* of its last row, which follow it as padding */
    int state;    /* its slot, which has taken in the positions before `start` */
    int start;    /* at most the position of its first row */
    int is_blank; /* the slot counts as zeros */
    int keep;     /* positions from here on go into the slot `scratch`, and leave its own alone */
    int scratch;
    int is_prefill; /* then it keeps all its positions */
} dc_scan_sequence;

/* The gated delta rule. All is in fp32 until the result. At each position, for each value head:
 *   q, k and v are SiLU of a chain over the taps, of weight * input, from the oldest position on;
 *   q and k are each multiplied by 1 / sqrt(their chain of squares + 1e-6);
 *   g = -exp(log_rate) * softplus(a + step_bias), decay = exp(g), and beta = logistic(b);
 *   in each column j of the state S: S = S * decay; delta = (v[j] - chain over d of S * k) * beta;
 *   S = fma(k, delta, S); and the result is (chain over d of S * q) / sqrt(key_dim).
 * So a state is a function of the cache alone, whichever steps brought it there.
 *
 * With `in_chunks`, a prefill goes DC_SCAN_CHUNK positions at a time instead, from its `start`, and
 * S changes only at the end of a chunk. This is the UT transform: a chunk's deltas solve one
 * triangular system, here by substitution. With G[i] the running sum of g in the chunk,
 * D[i, t] = exp(G[i] - G[t]), and x . y a chain over d:
 *   recall(x, i, n) = (S . x) * exp(G[i]), which then goes on as a chain over t < n of
 *                     ((x . k[t]) * D[i, t]) * delta[t];
 *   delta[i] = (v[i] - recall(k[i], i, i)) * beta[i];
 *   the result is recall(q[i], i, i + 1) / sqrt(key_dim);
 *   and S * exp(G[last]) goes on as a chain over t of (k[t] * D[last, t]) * delta[t].
 * The normalised q, and its (q . k[t]) * D[i, t], are rounded to the dtype, as the operands of a
 * matmul are. The state never is. It depends on where all earlier chunks began and ended. */
typedef struct {
    float *out; /* [rows, kv.n_heads, group, value_dim] */
    dc_kv kv;
    dc_paging paging;
    const dc_scan_sequence *sequences;
    int n_sequences, rows;
    float *states; /* [slot, kv.n_heads, group, key_dim, value_dim] */

    /* Of all heads, as a checkpoint has them: [all q, all k, all v][n_taps], and [head, group]. */
    const float *convolution, *log_rates, *step_biases;
    dc_scan_shape shape;
    int first_head; /* of those, that the cache has */
    bool in_chunks; /* plan */
} dc_scan_args;

/* out = activate(gate) * up, or activate(up) without a gate. */
typedef struct {
    float *out;
    const float *gate, *up;
    size_t n;
    dc_activation kind;
    dc_dtype dtype;
    float limit, alpha; /* of dc_softcap, which has no gate, and of dc_clamped_swiglu */
} dc_activate_args;

/* Element i, before it is rounded. */
DC_INLINE float dc_activated(const dc_activate_args *a, size_t i)
{
    dc_activation kind = a->kind;
    if (kind == DC_SOFTCAP) return dc_softcap(a->up[i], a->limit);
    if (kind == DC_CLAMPED_SWIGLU)
        return dc_clamped_swiglu(a->gate[i], a->up[i], a->limit, a->alpha);
    float y = dc_activate((a->gate ? a->gate : a->up)[i], kind);
    return a->gate ? y * a->up[i] : y;
}

typedef struct {
    float *out;
    const float *a, *b;
    size_t n;
    dc_dtype dtype;
} dc_add_args;

/* How activations are rounded to fp8 or fp4, in steps of a scale. */
typedef struct {
    dc_levels levels;
    int group;   /* columns that share a scale, or 0 for all */
    float scale; /* a fixed one; in fp4, what each group's is multiplied by to be rounded to fp8 */
    bool is_power_of_two;
} dc_rounding;

/* The scale that takes each group's largest size to the top level, by dc_scale_for. */
typedef struct {
    float *out;     /* [rows, groups] */
    const float *x; /* [rows, width] */
    int rows;
    size_t width;
    dc_rounding rounding;
} dc_find_scales_args;

/* out = scale times the level nearest to x / scale. A matmul then sums these like any others. */
typedef struct {
    float *out;
    const float *x;      /* [rows, width], which are the columns from `first` on */
    const float *scales; /* [rows, n_scales], or NULL for the fixed one */
    int rows, width, first, n_scales;
    dc_rounding rounding;
    dc_dtype dtype;
} dc_quantize_args;

/* out = the logistic function of each logit, plus its expert's bias, in fp32. */
typedef struct {
    float *out;
    const float *logits, *biases;
    int rows, n_experts;
} dc_score_experts_args;

/* For each of a row's equal groups of experts, the sum of its two highest scores, in fp32. */
typedef struct {
    float *out;
    const float *scores;
    int rows, n_experts, n_groups;
} dc_score_groups_args;

/* For each row, the ids of the n_slots experts with the highest logits, in descending order and
 * with ties to the lowest id. A NaN counts as -infinity. Ids are floats, like all that is tapped.
 * With `groups`, only the experts of the n_kept groups that lead by the same rule count. */
typedef struct {
    float *out;
    const float *logits;
    int rows, n_experts, n_slots;
    const float *groups; /* [rows, n_groups] or NULL */
    int n_groups, n_kept;
} dc_select_experts_args;

/* The softmax of each chosen expert's logit: among all, summed by id, or among the chosen, by slot.
 * With a `scale`, it is that times the logistic function instead, which among the chosen is first
 * divided by their sum plus 1e-20. */
typedef struct {
    float *out;
    const float *logits, *experts;
    int rows, n_experts, n_slots;
    bool among_chosen;
    dc_dtype dtype;
    float scale; /* or 0 */
} dc_weigh_experts_args;

/* out[r] = x[r] + the bias of expert experts[r]. */
typedef struct {
    float *out;
    const float *x;       /* [rows, width] */
    const float *biases;  /* [expert, width] */
    const float *experts; /* [rows] */
    int rows, width;
    dc_dtype dtype;
} dc_add_bias_args;

/* out[e] = the first index at which `experts` has e, or n. */
typedef struct {
    float *out;
    const float *experts;
    int n, n_experts;
} dc_first_use_args;

/* out[r] = the chain over the slots of weights[r][slot] * y[r][slot]. With `turns`, the slots go in
 * ascending order of turns[their expert] instead, and each product and sum is rounded to `dtype`.
 * A sum that `is_partial` leaves out the experts of other ranks. */
typedef struct {
    float *out;
    const float *y, *weights;
    const float *experts, *turns; /* plan */
    int rows, n_slots, width;
    bool logistic; /* of each weight, in its place */
    dc_dtype dtype;
    bool is_partial;
    int first_expert, end_expert; /* of such a sum */
} dc_combine_args;

/* Row r of `out` = `width` elements of row pick[r] of `x`, or of row r without `pick`. */
typedef struct {
    float *out;
    const float *x;
    const int *pick;
    int rows, width;
    int out_stride, x_stride;
} dc_copy_args;

/* The sum that a ring all-reduce makes. The n elements are cut into n_ranks equal chunks, and
 * chunk c starts at rank c + 1 and goes round, rounded at each hop. So, unlike in any other op, an
 * element's result depends on where its row lies and on how many rows there are. */
typedef struct {
    float *out; /* may be one of the parts */
    const float *parts[DC_MAX_RANKS];
    size_t n;
    int n_ranks;
    dc_dtype dtype;
} dc_ring_sum_args;

typedef struct {
    int token;     /* the lowest id with the highest logit; 0 if no logit exceeds -infinity */
    int n_ties;    /* how many have that logit */
    float margin;  /* its lead over the runner-up; 0 in a tie */
    float log_sum; /* log of the sum over DC_TOP_LANES lanes of exp(logit - highest) */
} dc_top;

typedef struct {
    dc_top *out; /* [rows] */
    const float *logits;
    int rows, width;
} dc_top_args;

typedef struct {
    uint64_t fingerprint; /* the sum, mod 2^64, of bits(x[i]) * keys[i]; see fingerprint.h */
    uint64_t n_not_finite;
} dc_row_sums;

/* Adds to sums[r] those of row r. */
typedef struct {
    dc_row_sums *sums;
    const float *x;
    const uint64_t *keys;
    int rows, width, stride;
} dc_fingerprint_args;

/* The op table's slots, for the code that treats them all alike. */
#define DC_EACH_OP(X) \
    X(embed)          \
    X(norm)           \
    X(matmul)         \
    X(rope)           \
    X(kv_write)       \
    X(kv_read)        \
    X(attention)      \
    X(project_heads)  \
    X(expand_latents) \
    X(scan)           \
    X(activate)       \
    X(add)            \
    X(find_scales)    \
    X(quantize)       \
    X(score_experts)  \
    X(score_groups)   \
    X(select_experts) \
    X(weigh_experts)  \
    X(add_bias)       \
    X(first_use)      \
    X(combine)        \
    X(copy)           \
    X(ring_sum)       \
    X(top)            \
    X(fingerprint)

#endif
