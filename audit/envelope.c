#include "audit/envelope.h"

#include "kernels/quantize.h"

/* In fp32, four roundings' worth, since libraries approximate their functions. */
double dc_rounding_unit(dc_dtype dtype)
{
    return dc_formats[dtype].unit * (dtype == DC_FP32 ? 4 : 1);
}

dc_quantiser dc_quantiser_of(int format, double scale)
{
    if (!dc_format_is_fp8(format)) return (dc_quantiser){ 0 };
    return (dc_quantiser){ dc_formats[format].unit, dc_formats[format].floor, scale };
}

/* fp32 and bf16 may flush subnormals to zero. */
dc_envelope dc_envelope_of(dc_dtype dtype, int kv_dtype, double kv_scale)
{
    dc_dtype cache = kv_dtype < 0 || dc_format_is_fp8(kv_dtype) ? dtype : (dc_dtype)kv_dtype;
    double floor = 2 * fmax(dc_formats[dtype].floor, dc_formats[cache].floor);
    return (dc_envelope){ .unit = dc_rounding_unit(dtype),
                          .kv_unit = fmax(dc_rounding_unit(dtype), dc_rounding_unit(cache)),
                          .floor = fmax(floor, 0x1p-126),
                          .sums_narrow = cache == DC_FP16,
                          .cache = dc_quantiser_of(kv_dtype, kv_scale) };
}

dc_exact dc_envelope_stored(const dc_envelope *e, dc_exact x)
{
    const dc_quantiser *q = &e->result;
    return (dc_exact){ x.value,
                       x.bound + q->unit * (fabs(x.value) + x.bound) + q->floor * q->scale };
}

double dc_envelope_clipped(const dc_envelope *e, const dc_tap *cache, int part, double x)
{
    double top = dc_top_level(DC_FP8_LEVELS) * cache->cache.scales[part];
    return e->cache.unit > 0 && top > 0 ? fmax(fabs(x) - top, 0) : 0;
}

dc_call dc_envelope_call(const dc_graph *graph, int tap)
{
    return dc_call_of(graph, tap,
                      (dc_plan){ .op = graph->taps.at[tap].op, .dtype = DC_FP32, .lanes = 1 },
                      DC_FP32);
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
dc_exact dc_envelope_product(const dc_envelope *e, dc_factors f, const float *doubts, int n_terms)
{
    terms t = terms_of(f.x, f.weights, n_terms);
    double partials = fabs(t.sum) + sqrt(t.squares) + fabs((double)f.bias),
           in_doubt = doubts ? terms_of(doubts, f.weights, n_terms).sizes : 0;
    return (dc_exact){ t.sum + f.bias, spread_of(t, n_terms, e->unit) + 4 * e->unit * partials +
                                           e->floor * n_terms + in_doubt };
}

/* What rounding both to fp8 does to the product of a query and a key: the worst case, or else 4.5
 * standard deviations. Only differences of scores count, and two of those make over six. One
 * rounding has 0.42 of its unit, and a subnormal's 0.58 of its floor. */
static double spread_in_fp8(const dc_quantiser *fp8, terms t, const float *q, const float *k, int n)
{
    if (fp8->unit == 0) return 0;
    double lengths = sqrt(terms_of(q, q, n).sum + terms_of(k, k, n).sum);
    return fp8->unit * fmin((2 + fp8->unit) * t.sizes, 4.5 * 0.42 * sqrt(2 * t.squares)) +
           4.5 * 0.58 * fp8->floor * fp8->scale * lengths;
}

/* A sink counts as one more key, whose value is 0. */
static int count_keys(const dc_head *head)
{
    return head->n_keys + (head->sink != NULL);
}

static double value_of(const dc_head *head, int key, int d)
{
    return key < head->n_keys ? head->values[key * head->stride + d] : 0;
}

/* A soft cap has no slope above 1, and may round its quotient, its tanh and its product. */
static dc_exact score_of(const dc_envelope *e, const dc_head *head, int j)
{
    if (j == head->n_keys) return (dc_exact){ *head->sink, 2 * e->unit * fabsf(*head->sink) };
    const float *key = head->keys + j * head->stride;
    terms t = terms_of(head->q, key, head->head_dim);
    double error = spread_of(t, head->head_dim, e->kv_unit) + 2 * e->unit * fabs(t.sum) +
                   spread_in_fp8(&e->cache, t, head->q, key, head->head_dim);
    dc_exact score = { t.sum * head->scale, error * head->scale };
    if (head->softcap == 0) return score;
    double capped = head->softcap * tanh(score.value / head->softcap);
    return (dc_exact){ capped,
                       score.bound + 3 * e->unit * fabs(capped) + 7 * 0x1p-24 * head->softcap };
}

/* How far column d's mean can move in the direction `sign`, if each weight may grow by its bound or
 * shrink by the same factor. It moves most when those beyond the moved mean grow and all others
 * shrink, so each round gets farther until that holds (Dinkelbach). */
static double reach_of_mean(const dc_exact *weights, const dc_head *head, int d, double mean,
                            int sign)
{
    for (double reach = 0;;) {
        double moment = 0, sum = 0;
        for (int j = 0; j < count_keys(head); j++) {
            double distance = sign * (value_of(head, j, d) - mean), p = weights[j].value,
                   grown = p + weights[j].bound,
                   weight = distance > reach || grown == 0 ? grown : p * p / grown;
            moment += weight * distance;
            sum += weight;
        }
        if (!isfinite(moment / sum)) return INFINITY;
        if (moment / sum <= reach) return reach;
        reach = moment / sum;
    }
}

/* If score j errs by d, its weight p becomes p * exp(d), and the output moves by the sum of
 * p * (exp(d) - 1) * (value - output), over the new sum of weights. Scores may be rounded twice,
 * weights and values once each, and a narrow running sum once a key. In fp8, a weight is rounded as
 * a share of the largest, and a small one may be lost; the sum of the weights may be of those. */
void dc_envelope_attention(dc_exact *out, const dc_envelope *e, const dc_head *head)
{
    int n = count_keys(head);
    dc_exact *weights = dc_alloc(n, sizeof *weights);
    double max = -INFINITY, sum = 0, least_sum = 0;
    for (int j = 0; j < n; j++) {
        weights[j] = score_of(e, head, j);
        max = fmax(max, weights[j].value);
    }
    for (int j = 0; j < n; j++) {
        double p = exp(weights[j].value - max);
        sum += p;
        least_sum += exp(weights[j].value - max - weights[j].bound);
        weights[j] = (dc_exact){ p, exp(weights[j].value - max + weights[j].bound) - p };
    }
    double relative = e->kv_unit * (4 + (e->sums_narrow ? 4 * sqrt(n) : 0)) + 0x1p-23 * n +
                      e->cache.unit * (2 + e->cache.unit);
    for (int d = 0; d < head->head_dim; d++) {
        double mean = 0, sizes = 0, moved = 0, lost = 0, farthest = 0, largest = 0;
        for (int j = 0; j < n; j++)
            mean += weights[j].value / sum * value_of(head, j, d);
        for (int j = 0; j < n; j++) {
            double value = value_of(head, j, d), distance = fabs(value - mean);
            sizes += weights[j].value / sum * fabs(value);
            moved += weights[j].bound * distance;
            lost += DC_MIN(weights[j].value, e->cache.floor) * DC_MAX(distance, fabs(value));
            farthest = DC_MAX(farthest, distance);
            largest = DC_MAX(largest, fabs(value));
        }
        moved /= least_sum;
        if (e->cache.unit > 0) /* errors are then too large for that estimate to be of use */
            moved = fmax(reach_of_mean(weights, head, d, mean, 1),
                         reach_of_mean(weights, head, d, mean, -1));
        double in_fp8 = lost / sum + e->cache.unit * fabs(mean) + e->cache.floor * e->cache.scale;
        out[d] = (dc_exact){ mean, fmin(moved, farthest) + relative * sizes +
                                       e->floor * (1 + n * largest) + in_fp8 };
    }
    free(weights);
}

/* A softmax in a narrow type can tie experts whose logits are this close. */
static void admit_near_ties(dc_exact *out, const dc_envelope *e, const dc_tap *tap,
                            const float *logits, const float *result)
{
    for (int slot = 0; slot < tap->width; slot++) {
        bool is_new = result[slot] >= 0 && result[slot] < (float)tap->router.n_experts;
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

/* A weight that is rounded before 1 is added to it errs by its own size, which that may cancel. */
static double size_before_one(const dc_tap *tap, double exact, int i)
{
    double weight = dc_weights_element(&tap->weight, i % tap->norm.width);
    return weight == -1 ? 0 : fabs(exact * weight / (1 + weight));
}

/* The size of what the op may round on its way to element i, besides that element. */
static double size_of_intermediates(const dc_call *call, const dc_operands *row, int i,
                                    double exact)
{
    const dc_tap *tap = call->tap;
    const float *a = row->inputs[0], *b = row->inputs[1];
    if (tap->op == DC_OP_NORM && tap->bias.bytes)
        return fabsf(dc_weights_element(&tap->bias, i % tap->bias.n));
    if (tap->op == DC_OP_NORM && tap->norm.adds_one) return size_before_one(tap, exact, i);
    if (tap->op == DC_OP_ACTIVATION && tap->activation.kind == DC_CLAMPED_SWIGLU)
        return (fabsf(a[i]) + 1) * fabsf(b[i]);
    if (tap->op == DC_OP_ACTIVATION) return fabsf(a[i] * (b ? b[i] : 1)); /* 1 + tanh cancels */
    if (tap->op == DC_OP_ADD) return fabsf(a[i]);
    if (tap->op == DC_OP_ROPE) {
        int in_head = i % tap->heads.dim, n = tap->rope.n_pairs;
        return in_head < 2 * n
                   ? tap->rope.magnitude * (fabsf(a[i]) + fabsf(a[in_head < n ? i + n : i - n]))
                   : 0;
    }
    if (tap->op != DC_OP_MOE || tap->moe.logistic) return 0;
    int n = call->graph->taps.at[tap->inputs[0]].n_parts;
    float size = 0;
    for (int slot = 0; slot < n; slot++)
        size += fabsf(a[slot * tap->width + i] * b[slot]) * (float)n / 2;
    return size;
}

/* An engine may get each pair's angle by multiplying that of the pair before, as llama.cpp does.
 * Each such step adds the ratio's error and a rounding. */
static void allow_for_chained_angles(dc_exact *exact, const dc_tap *tap, const dc_operands *row)
{
    const dc_rope *rope = &tap->rope;
    const float *x = row->inputs[0];
    for (int pair = 0, n = rope->n_pairs; pair < n; pair++) {
        double frequency = fmax(dc_rope_frequency(rope, 0, pair).value,
                                dc_rope_frequency(rope, dc_rope_n_tables(rope) - 1, pair).value),
               error = rope->magnitude * row->position * frequency * pair * 0x1p-23;
        for (int i = pair; i < tap->width; i += tap->heads.dim) {
            exact[i].bound += error * hypotf(x[i], x[i + n]);
            exact[i + n].bound += error * hypotf(x[i], x[i + n]);
        }
    }
}

/* The logits may be summed one by one in fp32, and the logarithm taken before the subtraction. */
static double logprob_slack(const dc_call *call, const dc_operands *row)
{
    int vocab = call->graph->taps.at[call->tap->inputs[0]].width;
    double logit = fabsf(row->inputs[0][row->next_token]);
    return 0x1p-24 * vocab + 4 * dc_rounding_unit(DC_FP32) * logit;
}

void dc_envelope_widen(dc_exact *exact, const dc_envelope *e, const dc_call *call,
                       const dc_operands *row, const float *result)
{
    const dc_tap *tap = call->tap;
    if (tap->roles & DC_ROLE_ROUTING) admit_near_ties(exact, e, tap, row->inputs[0], result);
    if (tap->roles & DC_ROLE_INTEGER) return;
    double unit = tap->op == DC_OP_KV_WRITE ? e->kv_unit : e->unit, slack = 4 * e->floor;
    if (tap->op == DC_OP_EMBED && tap->embed.n_positions)
        slack += 4 * unit * largest_of(exact, tap->width);
    if (tap->op == DC_OP_LOGPROB) slack += logprob_slack(call, row);
    for (int i = 0; i < tap->width; i++)
        exact[i].bound =
            2 * exact[i].bound + slack +
            4 * unit * (fabs(exact[i].value) + size_of_intermediates(call, row, i, exact[i].value));
    for (int i = 0; tap->op == DC_OP_KV_WRITE && i < tap->width; i++)
        exact[i].bound += dc_envelope_clipped(e, tap, i / dc_tap_part_width(tap), exact[i].value);
    if (tap->op == DC_OP_ROPE) allow_for_chained_angles(exact, tap, row);
}
