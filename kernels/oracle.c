/* The bounds: how far correct arithmetic can lie from the exact result of one op.
 *
 * A finding is a `bug` when an element is outside its bound. So a bound must admit every correct
 * result, or detcheck accuses a sound kernel; and it should admit little else, or a bug passes as
 * rounding. A tolerance such as "within 1%" can do neither: a sum that cancels may be all error,
 * and a sum that does not may be right to the last bit. So no bound here is tuned. Each is derived
 * from the operations that ops.h lists, for the very inputs that the kernel had.
 *
 * Every function returns a dc_exact: the value in fp64, and the bound. It walks through the op as
 * the kernel would, and carries both along. There is one rule. Rounding x to a type moves it by at
 * most that type's `unit` times |x|, or by its `floor` if x is subnormal; and since the kernel
 * rounds its own x, and not ours, |x| is taken as |value| + bound. Bounds of terms add. A function
 * passes an error on through its slope. fp64's own rounding is 2^29 times finer, and is ignored.
 *
 * Take 1 + 2^-24 - 1 as a chain in fp32. Its partial sums are 1, 1 and 2^-24, so the bound is about
 * 2 * 2^-24, twice the value. That admits the 0 that the chain gives. For 1 + 1 + 1 the same rule
 * gives 6 * 2^-24, about a ten-millionth of the value. The bound follows the data.
 *
 * It also follows the plan, which records the order that the kernel used: its segments, its lanes,
 * and the type in which it added partial sums. Where a vendor's library hides its order, the bound
 * is that of the worst order, which is wider, and the finding says by how much.
 *
 * Each op is judged from its own inputs, as the run recorded them. So errors never compound from
 * op to op, and a bound is as tight in the last layer as in the first. What this cannot see is a
 * bug smaller than the last rounding to bf16, which is why a `reordering` is also run again in
 * fp32.
 *
 * scan_oracle.c, latent_oracle.c and quantize_oracle.c do the same for their ops. audit/envelope.c
 * widens these bounds for engines whose plans are unknown. The suite `bounds` feeds the real
 * kernels inputs that round badly at every step, and fails if a bound grows or shrinks by a fifth.
 */
#include "kernels/oracle.h"

#include "kernels/formats.h"

/* One fp32 rounding changes a normal number by at most U times its size. */
static const double U = 0x1p-24;

/* dc_exp(x) is within 2U of exp(x), or 0 where that is below 2^-125. */
static const double EXP_FLOOR = 0x1p-125;

/* What `x` becomes when it is rounded to `dtype` once more. */
static dc_exact rounded(dc_exact x, dc_dtype dtype)
{
    double error = (fabs(x.value) + x.bound) * dc_formats[dtype].unit;
    x.bound += DC_MAX(dc_formats[dtype].floor, error);
    return x;
}

/* An fp32 addition or FMA, whose result is then stored in `dtype`. */
static dc_exact plus(dc_exact a, dc_exact b, dc_dtype dtype)
{
    dc_exact sum = rounded((dc_exact){ a.value + b.value, a.bound + b.bound }, DC_FP32);
    return dtype == DC_FP32 ? sum : rounded(sum, dtype);
}

/* A chain of n FMAs. Each rounds a partial sum, so the error is at most U times the sum of the
 * partial sums' sizes; the divisor covers the errors' effect on those. */
static dc_exact chain_of(const float *x, const float *y, int n)
{
    double sum = 0, sizes = 0;
    for (int i = 0; i < n; i++) {
        sum += (double)x[i] * y[i];
        sizes += fabs(sum);
    }
    return (dc_exact){ sum, (U * sizes + n * 0x1p-150) / (1 - n * U) };
}

/* The same products on tensor cores. A block truncates each of its terms, the accumulator too, by
 * less than 2^(E - fraction_bits), and then its sum by less than 2U of it. 2^E is at most the
 * largest term, if subnormals are counted as the smallest normal number. */
static dc_exact mma_chain_of(const float *x, const float *y, int n, dc_dtype dtype,
                             dc_tensor_cores family)
{
    dc_mma_rules rules = dc_mma_rules_of(family);
    double normal = ldexp(1, dc_lowest_normal_exponent(dtype)),
           unit = ldexp(1, -rules.fraction_bits);
    dc_exact sum = { 0, 0 };
    for (int start = 0; start < n; start += rules.block) {
        double largest = DC_MAX(fabs(sum.value) + sum.bound, 0x1p-126);
        int n_terms = 1;
        for (int i = start; i < DC_MIN(start + rules.block, n); i++) {
            if (x[i] == 0 || y[i] == 0) continue;
            double size = DC_MAX(fabsf(x[i]), normal) * DC_MAX(fabsf(y[i]), normal);
            largest = DC_MAX(largest, size);
            sum.value += (double)x[i] * y[i];
            n_terms++;
        }
        sum.bound += n_terms * largest * unit;
        sum.bound += DC_MAX(2 * U * (fabs(sum.value) + sum.bound), 0x1p-149);
    }
    return sum;
}

bool dc_exact_admits(dc_exact exact, float result)
{
    return fabs(result - exact.value) <= exact.bound;
}

dc_exact dc_oracle_add(float a, float b, dc_dtype dtype)
{
    return plus((dc_exact){ a, 0 }, (dc_exact){ b, 0 }, dtype);
}

dc_exact dc_oracle_round(dc_exact x, dc_dtype dtype)
{
    return rounded(x, dtype);
}

dc_exact dc_oracle_rotate(float x, float partner, dc_turn turn, dc_dtype dtype)
{
    dc_exact turned = { partner * turn.sine,
                        turn.error * (fabs((double)x) + fabs((double)partner)) };
    return plus(rounded((dc_exact){ x * turn.cosine, 0 }, DC_FP32), turned, dtype);
}

/* The exponential errs by 2U, and the sum, the division and the product by U each. */
dc_exact dc_oracle_gate(float logit, float y, dc_dtype dtype)
{
    double gated = y / (1 + exp(-(double)logit));
    return rounded((dc_exact){ gated, 6 * U * fabs(gated) + fabs((double)y) * EXP_FLOOR }, dtype);
}

/* Each kind is x times a function of exp(-t). Up to 5 roundings in t become a relative error of
 * 5U|t| in the exponential; the polynomials, the divisions and the factor add fewer than 16. */
dc_exact dc_oracle_activate(float x, float factor, dc_activation kind, dc_dtype dtype)
{
    double t = 0, y = fmax(x, 0);
    if (kind == DC_SILU || kind == DC_GELU_TANH) {
        t = kind == DC_SILU ? x : 2 * sqrt(2 / M_PI) * (x + 0.044715 * x * x * x);
        y = x / (1 + exp(-t));
    } else if (kind == DC_GELU) {
        t = 0.5 * x * x;
        y = 0.5 * x * erfc(-x * M_SQRT1_2);
    }
    double error = fabs(y) * (16 + 5 * fabs(t)) * U + fabs((double)x) * EXP_FLOOR;
    return rounded((dc_exact){ y * factor, error * fabs((double)factor) }, dtype);
}

dc_exact dc_oracle_activated(const dc_activate_args *a, size_t i)
{
    float up = a->up[i];
    double limit = a->limit;
    if (a->kind == DC_SOFTCAP)
        return rounded((dc_exact){ limit * tanh(up / limit), 7 * U * limit }, a->dtype);
    if (a->kind == DC_LOGISTIC)
        return dc_oracle_gate(a->gate ? a->gate[i] : up, a->gate ? up : 1, a->dtype);
    if (a->kind != DC_CLAMPED_SWIGLU)
        return dc_oracle_activate(a->gate ? a->gate[i] : up, a->gate ? up : 1, a->kind, a->dtype);
    double x = fmin(a->gate[i], limit), factor = fmax(fmin(up, limit), -limit) + 1,
           t = a->alpha * x, y = x / (1 + exp(-t));
    double error = fabs(y) * (7 + fabs(t)) * U + fabs(x) * EXP_FLOOR;
    return rounded((dc_exact){ y * factor, error * fabs(factor) }, a->dtype);
}

dc_exact dc_oracle_scale(float x, float scale, dc_dtype dtype)
{
    return plus((dc_exact){ (double)x * scale, 0 }, (dc_exact){ 0, 0 }, dtype);
}

/* The error of a sum of n terms in any order, as a share of its largest partial sum. An FMA costs
 * U. A block of tensor cores costs U for each value but the largest, which alignment leaves whole,
 * and 2U for the result. No family from Ampere on has blocks of fewer than 8 products. */
static double any_order(int n)
{
    return expm1(U * (n + 2 * ceil(n / 8.0)));
}

/* A vendor tells how many splits it makes and in which type it adds them, but neither their terms
 * nor their order. The bias counts as a term, and a subnormal factor as the smallest normal one.
 *
 * No partial sum exceeds `one_sign`, the sum of all terms of one sign. The splits' largest partial
 * sums add up to `sizes` at most, since each term is in one split. A split is taken to have no more
 * than its even share of the terms, rounded up to whole tiles. */
static dc_exact hidden_dot(const float *x, const float *w, float bias, const dc_plan *plan)
{
    enum { DEEPEST_TILE = 256, SCHEME_COMPUTE_TYPE = 2 /* of cublasLtReductionScheme_t */ };
    double normal = ldexp(1, dc_lowest_normal_exponent(plan->dtype)), sum = 0, by_sign[2] = { 0 };
    by_sign[bias < 0] = fabs((double)bias);
    for (int k = 0; k < plan->terms; k++) {
        double term = (double)x[k] * w[k];
        sum += term;
        if (term != 0)
            by_sign[term < 0] += DC_MAX(fabsf(x[k]), normal) * DC_MAX(fabsf(w[k]), normal);
    }
    double sizes = by_sign[0] + by_sign[1], one_sign = fmax(by_sign[0], by_sign[1]);
    int n_splits = dc_plan_splits(plan), share = DC_CEIL_DIV(plan->terms, n_splits);
    double bound = fmin(any_order(plan->terms + 1) * one_sign,
                        any_order(DC_ROUND_UP(share, DEEPEST_TILE) + 1) * sizes);
    bound += U * sizes + plan->terms * 0x1p-149; /* products that are rounded, and underflow */

    /* Each split's sum is rounded, and each addition of two. The last of those is the result's. */
    dc_dtype partial = plan->vendor.scheme == SCHEME_COMPUTE_TYPE ? DC_FP32 : plan->dtype;
    if (n_splits > 1)
        bound = rounded((dc_exact){ sizes, bound }, partial).bound +
                n_splits * dc_formats[partial].floor;
    for (int added = 2; added < n_splits; added++)
        bound = plus((dc_exact){ one_sign, bound }, (dc_exact){ 0, 0 }, partial).bound;

    /* A kernel may store the sum before it adds the bias. */
    dc_exact total = { sum, bound };
    if (bias != 0) total = plus(total, (dc_exact){ 0, 0 }, plan->dtype);
    return plus(total, (dc_exact){ bias, 0 }, plan->dtype);
}

/* A running bound: every rounding that the plan makes is charged at the size of the partial sum
 * that it rounds. */
dc_exact dc_oracle_dot(const float *x, const float *w, float bias, const dc_plan *plan)
{
    if (plan->vendor.library) return hidden_dot(x, w, bias, plan);
    dc_exact total = { 0, 0 };
    for (int start = 0; start < plan->terms; start += plan->segment) {
        int n = DC_MIN(plan->segment, plan->terms - start);
        dc_exact chain = plan->tensor_cores ? mma_chain_of(x + start, w + start, n, plan->dtype,
                                                           plan->tensor_cores)
                                            : chain_of(x + start, w + start, n);
        total = plus(total, rounded(chain, plan->partial), plan->partial);
    }
    return plus(total, (dc_exact){ bias, 0 }, plan->dtype);
}

/* Whatever the order, no partial sum is larger than that of all the parts of one sign. */
dc_exact dc_oracle_reduce(const float *parts, int n, dc_dtype dtype)
{
    double sums[2] = { 0, 0 };
    for (int i = 0; i < n; i++)
        sums[parts[i] < 0] += parts[i];
    dc_exact largest = { fmax(sums[0], -sums[1]), 0 };
    for (int hop = 1; hop < n; hop++)
        largest = plus(largest, (dc_exact){ 0, 0 }, dtype);
    return (dc_exact){ sums[0] + sums[1], largest.bound };
}

/* exp(logits[i]) over the sum of exp of all n. Each exponential errs by 2U and by the rounding of
 * its argument; the sum and the division add n.
 */
static dc_exact softmax(const float *logits, int n, int i, dc_dtype dtype)
{
    double max = -INFINITY, sum = 0, error = 0;
    for (int j = 0; j < n; j++)
        max = fmax(max, logits[j]);
    for (int j = 0; j < n; j++) {
        sum += exp(logits[j] - max);
        error += exp(logits[j] - max) * (max - logits[j] + 2) * U;
    }
    double p = exp(logits[i] - max) / sum;
    return rounded((dc_exact){ p, p * (error / sum + (max - logits[i] + 2 + n) * U) + EXP_FLOOR },
                   dtype);
}

static bool beats(const float *x, int i, int j)
{
    return x[i] > x[j] || (x[i] == x[j] && i < j);
}

/* An expert's slot is the number of those that beat it, in the groups that few enough beat. */
void dc_oracle_select_experts(dc_exact *out, const dc_select_experts_args *a)
{
    bool counts[DC_MAX_EXPERTS];
    for (int e = 0; e < a->n_experts; e++) {
        int n_better = 0;
        for (int group = 0; a->groups && group < a->n_groups; group++)
            n_better += beats(a->groups, group, e * a->n_groups / a->n_experts);
        counts[e] = !a->groups || n_better < a->n_kept;
    }
    for (int e = 0; e < a->n_experts; e++) {
        int slot = 0;
        for (int other = 0; other < a->n_experts; other++)
            slot += counts[other] && beats(a->logits, other, e);
        if (counts[e] && slot < a->n_slots) out[slot] = (dc_exact){ e, 0 };
    }
}

/* A logistic function errs by 5U, above and below the line; their sum adds n, and three follow. */
void dc_oracle_weigh_experts(dc_exact *out, const dc_weigh_experts_args *a)
{
    int n = a->n_slots;
    float chosen[DC_MAX_EXPERTS];
    double sum = a->among_chosen ? 1e-20 : 1;
    for (int slot = 0; slot < n; slot++) {
        chosen[slot] = a->logits[(int)a->experts[slot]];
        if (a->among_chosen) sum += 1 / (1 + exp(-(double)chosen[slot]));
    }
    for (int slot = 0; slot < n; slot++) {
        double weight = a->scale / (1 + exp(-(double)chosen[slot])) / sum;
        out[slot] =
            a->scale != 0
                ? rounded((dc_exact){ weight, weight * (13 + n) * U + a->scale * EXP_FLOOR / sum },
                          a->dtype)
            : a->among_chosen ? softmax(chosen, n, slot, a->dtype)
                              : softmax(a->logits, a->n_experts, (int)a->experts[slot], a->dtype);
    }
}

dc_exact dc_oracle_expert_score(float logit, float bias)
{
    return plus(dc_oracle_gate(logit, 1, DC_FP32), (dc_exact){ bias, 0 }, DC_FP32);
}

dc_exact dc_oracle_group_score(const float *scores, int n)
{
    int best = 0, second = -1;
    for (int i = 0; i < n; i++)
        best = scores[i] > scores[best] ? i : best;
    for (int i = 0; i < n; i++)
        if (i != best && (second < 0 || scores[i] > scores[second])) second = i;
    return dc_oracle_add(scores[best], scores[second], DC_FP32);
}

dc_exact dc_oracle_mix(const float *weights, const float *y, size_t y_stride, int n,
                       dc_dtype partial, dc_dtype dtype)
{
    dc_exact sizes = { 0, 0 };
    double sum = 0;
    for (int i = 0; i < n; i++) {
        double term = (double)weights[i] * y[i * y_stride];
        sum += term;
        sizes.value += fabs(term);
        sizes.bound += plus((dc_exact){ term, 0 }, (dc_exact){ 0, 0 }, partial).bound;
    }
    for (int i = 1; i < n; i++)
        sizes = plus(sizes, (dc_exact){ 0, 0 }, partial);
    return rounded((dc_exact){ sum, sizes.bound }, dtype);
}

/* The most roundings that one term meets in a sum over lanes. */
static double lane_depth(int n, int lanes)
{
    return ceil((double)n / lanes) + log2(lanes);
}

dc_exact dc_oracle_log_sum(const float *logits, int n)
{
    double max = -INFINITY, sum = 0, error = 0;
    for (int i = 0; i < n; i++)
        max = fmax(max, logits[i]);
    for (int i = 0; i < n; i++) {
        double p = exp(logits[i] - max);
        sum += p;
        if (p > 0) error += p * (max - logits[i] + 2 + lane_depth(n, DC_TOP_LANES)) * U;
    }
    return (dc_exact){ log(sum), error / sum + 4 * U * log(sum) };
}

void dc_oracle_norm(dc_exact *out, const dc_norm_args *args)
{
    int n = args->width;
    double depth = lane_depth(n, args->lanes), mean = 0, mean_error = 0, variance = 0;
    for (int i = 0; args->subtract_mean && i < n; i++) {
        mean += (double)args->x[i] / n;
        mean_error += fabs((double)args->x[i]) / n * (depth + 1) * U;
    }
    for (int i = 0; i < n; i++)
        variance += (args->x[i] - mean) * (args->x[i] - mean) / n;
    variance += args->epsilon;
    /* Squares do not cancel, so their sum has a relative error, which the root halves. Deviations
     * add up to 0, so a wrong mean enters only squared. 7 roundings follow or precede. */
    double relative = ((depth + 2) * U + mean_error * mean_error / variance) / 2 + 7 * U;
    for (int i = 0; i < n; i++) {
        double factor = args->weight[i] / sqrt(variance), y = (args->x[i] - mean) * factor;
        dc_exact scaled = { y, fabs(y) * relative + fabs(factor) * mean_error };
        out[i] = plus(scaled, (dc_exact){ args->bias ? args->bias[i] : 0, 0 }, args->dtype);
    }
}

static dc_exact score_of(const dc_head *head, int key)
{
    const float *k = head->keys + key * head->stride;
    dc_exact chain = head->tensor_cores
                         ? mma_chain_of(head->q, k, head->head_dim, head->dtype, head->tensor_cores)
                         : chain_of(head->q, k, head->head_dim);
    if (head->chain_errors) chain.bound += head->chain_errors[key];
    double score = chain.value * head->scale, cap = head->softcap,
           bound = chain.bound * head->scale + 2 * U * fabs(score);
    if (cap)
        return (dc_exact){ cap * tanh(score / cap), bound + 7 * U * cap }; /* no slope exceeds 1 */
    return (dc_exact){ score, bound };
}

double dc_oracle_attention_roundings(int n_keys)
{
    return DC_MIN(n_keys, DC_MAX_KEY_SEGMENT) + 4 * ceil((double)n_keys / DC_PAGE) + 12;
}

/* An error e in a key's weight moves the output by e * |value - output|, at most by
 * e * (|value| + |output|). The weight errs by its score's error, by the rounding of its distance
 * to the maximum, and by the roundings that follow: one for each later key of its segment, and up
 * to four at each merge.
 *
 * Tensor cores take the weight rounded to the dtype, and each of a segment's up to 8 blocks costs
 * 3U more than its keys would in a chain. They count a subnormal factor as the smallest normal. */
void dc_oracle_attention(dc_exact *out, const dc_head *head)
{
    int n = head->n_keys;
    double max = head->sink ? *head->sink : -INFINITY, sum = 0, weight_error = 0;
    double n_roundings = dc_oracle_attention_roundings(n);
    double least_error = EXP_FLOOR, least_value = 0;
    if (head->tensor_cores) {
        n_roundings += dc_formats[head->dtype].unit / U + 3 * 8;
        least_error += 2 * dc_formats[head->dtype].floor;
        least_value = ldexp(1, dc_lowest_normal_exponent(head->dtype));
    }
    for (int j = 0; j < n; j++)
        max = fmax(max, score_of(head, j).value);
    if (head->sink) {
        sum = exp(*head->sink - max);
        weight_error = sum * expm1((max - *head->sink + n_roundings) * U) + EXP_FLOOR;
    }
    for (int d = 0; d < head->head_dim; d++)
        out[d] = (dc_exact){ 0, 0 };
    for (int j = 0; j < n; j++) {
        dc_exact score = score_of(head, j);
        double p = exp(score.value - max);
        double error = p * expm1(score.bound + (max - score.value + n_roundings) * U) + least_error;
        sum += p;
        weight_error += error;
        for (int d = 0; d < head->head_dim; d++) {
            double value = head->values[j * head->stride + d];
            out[d].value += p * value;
            out[d].bound += error * (fabs(value) + least_value);
        }
        for (int d = 0; head->value_errors && d < head->head_dim; d++)
            out[d].bound += (p + error) * head->value_errors[j * head->stride + d];
    }
    for (int d = 0; d < head->head_dim; d++) {
        double value = out[d].value / sum;
        double bound = (out[d].bound + weight_error * fabs(value)) / fmax(sum - weight_error, 0);
        out[d] = rounded((dc_exact){ value, bound }, head->dtype);
    }
}
