#include "engine/audit/envelope.h"

/* In fp32, four roundings' worth, since libraries approximate their functions. */
double dc_rounding_unit(dc_dtype dtype)
{
    return dtype == DC_BF16 ? 0x1p-8 : dtype == DC_FP16 ? 0x1p-11 : 0x1p-22;
}

dc_envelope dc_envelope_of(const dc_model *model, int tap, dc_dtype dtype, int kv_dtype)
{
    /* In fp32, so that weights are as the checkpoint has them; and in one lane, the worst order. */
    dc_call call = dc_call_of(model, tap, (dc_plan){ .dtype = DC_FP32, .lanes = 1 });
    double unit = dc_rounding_unit(dtype);
    return (dc_envelope){ call, unit, kv_dtype < 0 ? unit : fmax(unit, dc_rounding_unit(kv_dtype)),
                          dtype == DC_FP16 || kv_dtype == DC_FP16 ? 0x1p-24 : 0x1p-126,
                          (kv_dtype < 0 ? (int)dtype : kv_dtype) == DC_FP16 };
}

/* A sum of products, with what is needed to bound the effect of rounding each. */
typedef struct {
    double sum, sizes, squares;
} terms;

static terms terms_of(const float *x, const float *y, int n)
{
    terms t = { 0, 0, 0 };
    for (int i = 0; i < n; i++) {
        double product = (double)x[i] * y[i];
        t = (terms){ t.sum + product, t.sizes + fabs(product), t.squares + product * product };
    }
    return t;
}

/* Both factors of each product rounded by `unit`, and n additions in fp32. By Hoeffding's
 * inequality, independent errors of at most e each pass 8 * sqrt(sum of e^2) once in 4e13. */
static double spread_of(terms t, int n, double unit)
{
    return unit * fmin(2 * t.sizes, 8 * sqrt(2 * t.squares)) +
           0x1p-23 * t.sizes * fmin(n, 8 * sqrt(n));
}

/* Partial sums, of splits or of ranks, may be rounded too, and so may the bias and the result. */
dc_exact dc_envelope_product(dc_columns *kept, const dc_envelope *e, const dc_operands *row,
                             int column)
{
    dc_factors f = dc_factors_of(kept, &e->call, row, column);
    terms t = terms_of(f.x, f.weights, e->call.terms.count);
    double partials = fabs(t.sum) + sqrt(t.squares) + fabs((double)f.bias);
    return (dc_exact){ t.sum + f.bias, spread_of(t, e->call.terms.count, e->unit) +
                                           4 * e->unit * partials +
                                           e->floor * e->call.terms.count };
}

/* If score j errs by d, its weight p becomes p * exp(d), and the output moves by the sum of
 * p * (exp(d) - 1) * (value - output), over the new sum of weights. Scores may be rounded twice,
 * weights and values once each, and a narrow running sum once a key. */
void dc_envelope_attention(dc_exact *out, const dc_envelope *e, const dc_head *head)
{
    int n = head->n_keys;
    dc_exact *weights = dc_alloc(n, sizeof *weights);
    double max = -INFINITY, sum = 0, least_sum = 0;
    for (int j = 0; j < n; j++) {
        terms t = terms_of(head->q, head->keys + j * head->stride, head->head_dim);
        weights[j] = (dc_exact){ t.sum * head->scale, (spread_of(t, head->head_dim, e->kv_unit) +
                                                       2 * e->unit * fabs(t.sum)) *
                                                          head->scale };
        max = fmax(max, weights[j].value);
    }
    for (int j = 0; j < n; j++) {
        double p = exp(weights[j].value - max);
        sum += p;
        least_sum += exp(weights[j].value - max - weights[j].bound);
        weights[j] = (dc_exact){ p, exp(weights[j].value - max + weights[j].bound) - p };
    }
    double relative = e->kv_unit * (4 + (e->sums_narrow ? 4 * sqrt(n) : 0)) + 0x1p-23 * n;
    for (int d = 0; d < head->head_dim; d++) {
        double mean = 0, sizes = 0, moved = 0, farthest = 0, largest = 0;
        for (int j = 0; j < n; j++)
            mean += weights[j].value / sum * head->values[j * head->stride + d];
        for (int j = 0; j < n; j++) {
            double value = head->values[j * head->stride + d], distance = fabs(value - mean);
            sizes += weights[j].value / sum * fabs(value);
            moved += weights[j].bound * distance;
            farthest = DC_MAX(farthest, distance);
            largest = DC_MAX(largest, fabs(value));
        }
        out[d] = (dc_exact){ mean, fmin(moved / least_sum, farthest) + relative * sizes +
                                       e->floor * (1 + n * largest) };
    }
    free(weights);
}

/* A softmax in a narrow type can tie experts whose logits are this close. */
static void admit_near_ties(dc_exact *out, const dc_envelope *e, const float *logits,
                            const float *result)
{
    const dc_config *c = &e->call.model->config;
    for (int slot = 0; slot < c->n_slots; slot++) {
        bool is_new = result[slot] >= 0 && result[slot] < (float)c->n_experts;
        for (int earlier = 0; earlier < slot; earlier++)
            is_new &= result[earlier] != result[slot];
        double best = logits[(int)out[slot].value];
        if (is_new && fabs(logits[(int)result[slot]] - best) <= 4 * e->unit * (1 + fabs(best)))
            out[slot].value = result[slot];
    }
}

static double largest_of(const dc_exact *row, int n)
{
    double largest = 0;
    for (int i = 0; i < n; i++)
        largest = fmax(largest, fabs(row[i].value));
    return largest;
}

/* The size of what the op may round on its way to element i, besides that element. */
static double size_of_intermediates(const dc_envelope *e, const dc_operands *row, int i)
{
    const dc_config *c = &e->call.model->config;
    const dc_tap *tap = &e->call.model->taps.at[e->call.tap];
    const float *a = row->inputs[0], *b = row->inputs[1];
    const dc_weights *bias = &e->call.model->parameters[e->call.tap].bias;
    int in_head = i % c->head_dim, n_pairs = c->rope.n_pairs;
    float size = 0;
    if (tap->op == DC_OP_NORM && bias->bytes) dc_weights_column(&size, DC_FP32, bias, i % bias->n);
    if (tap->op == DC_OP_ROPE && in_head < 2 * n_pairs)
        size = fabsf(a[i]) + fabsf(a[in_head < n_pairs ? i + n_pairs : i - n_pairs]);
    if (tap->op == DC_OP_ACTIVATION) return fabsf(a[i] * (b ? b[i] : 1)); /* 1 + tanh cancels */
    if (tap->op == DC_OP_ADD) size = a[i];
    for (int slot = 0; tap->kind == DC_TAP_EXPERTS && slot < c->n_slots; slot++)
        size += fabsf(a[slot * tap->width + i] * b[slot]) * (float)c->n_slots / 2;
    return fabsf(size);
}

void dc_envelope_row(dc_exact *out, const dc_envelope *e, const dc_operands *row,
                     const float *result)
{
    const dc_tap *tap = &e->call.model->taps.at[e->call.tap];
    dc_recompute_row(out, &e->call, row);
    if (tap->kind == DC_TAP_ROUTER_EXPERTS) {
        admit_near_ties(out, e, row->inputs[0], result);
        return;
    }
    double unit = tap->op == DC_OP_KV_WRITE ? e->kv_unit : e->unit;
    double shared = tap->op == DC_OP_EMBED && e->call.model->position_table.bytes
                        ? largest_of(out, tap->width)
                        : 0;
    for (int i = 0; i < tap->width; i++)
        out[i].bound = 2 * out[i].bound +
                       4 * unit * (fabs(out[i].value) + shared + size_of_intermediates(e, row, i)) +
                       4 * e->floor;
}
