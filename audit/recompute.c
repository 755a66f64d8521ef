#include "audit/recompute.h"

#include "audit/choice.h"
#include "kernels/quantize_oracle.h"

#include <string.h>

dc_call dc_call_of(const dc_graph *graph, int tap, dc_plan plan, dc_dtype weights)
{
    const dc_tap *t = &graph->taps.at[tap];
    return (dc_call){ graph, t, plan, weights, .mixing = DC_FP32, .terms = { 0, t->weight.k } };
}

static const dc_tap *input_of(const dc_call *call, int i)
{
    return &call->graph->taps.at[call->tap->inputs[i]];
}

bool dc_operands_are_sound(const dc_call *call, const dc_operands *row)
{
    bool sound = true;
    for (int i = 0; i < DC_MAX_INPUTS && row->inputs[i]; i++) {
        const dc_tap *input = input_of(call, i);
        const float *x = row->inputs[i];
        for (int j = 0; j < input->width; j++)
            sound &= dc_is_finite(x[j]);
        float limit = input->roles & DC_ROLE_ROUTING ? (float)input->router.n_experts : 0x1p30f;
        for (int j = 0; input->roles & DC_ROLE_INTEGER && j < input->width; j++)
            sound &= x[j] >= 0 && x[j] < limit;
    }
    if (call->tap->op == DC_OP_LOGPROB)
        sound &= row->next_token >= 0 && row->next_token < input_of(call, 0)->width;
    return sound;
}

/* A vector of the checkpoint, as an engine holds it in `dtype`; NULL if there is none. */
static float *load_vector(const dc_weights *vector, dc_dtype dtype)
{
    if (!vector->bytes) return NULL;
    float *values = dc_alloc(vector->n, sizeof *values);
    for (int i = 0; i < vector->n; i++)
        values[i] = dc_round(dc_weights_element(vector, i), dtype);
    return values;
}

/* Of the request's own token, whatever the engine fed in. */
static void embed(dc_exact *out, const dc_call *call, const dc_operands *row)
{
    const dc_tap *tap = call->tap;
    float *token = dc_alloc(2 * (size_t)tap->width, sizeof *token), *place = token + tap->width;
    dc_weights_column(token, DC_FP32, &tap->weight, row->request->tokens->at[row->position]);
    if (tap->embed.n_positions)
        dc_weights_column(place, DC_FP32, &tap->embed.positions, row->position);
    for (int i = 0; i < tap->width; i++) {
        float x = dc_round(token[i], call->weights);
        out[i] = tap->embed.n_positions
                     ? dc_oracle_add(x, dc_round(place[i], call->weights), call->plan.dtype)
                     : (dc_exact){ x, 0 };
        if (tap->embed.scale != 0)
            out[i] =
                dc_oracle_scale(x, dc_round(tap->embed.scale, call->weights), call->plan.dtype);
    }
    free(token);
}

static void norm(dc_exact *out, const dc_call *call, const float *x)
{
    const dc_tap *tap = call->tap;
    float *weight = load_vector(&tap->weight, call->weights),
          *bias = load_vector(&tap->bias, call->weights);
    for (int i = 0; tap->norm.adds_one && i < tap->norm.width; i++)
        weight[i] += 1;
    dc_norm_args args = { .weight = weight,
                          .bias = bias,
                          .width = tap->norm.width,
                          .subtract_mean = tap->norm.subtract_mean,
                          .epsilon = tap->norm.epsilon,
                          .lanes = call->plan.lanes,
                          .dtype = call->plan.dtype };
    for (int first = 0; first < tap->width; first += args.width) {
        args.x = x + first;
        dc_oracle_norm(out + first, &args);
    }
    free(weight);
    free(bias);
}

/* YaRN's ramp goes by the pair's number, from which fp32 subtracts that of its start. */
static dc_exact yarn_frequency(const dc_rope *rope, int pair, dc_exact plain)
{
    double pairs_per_log = rope->n_pairs / log(rope->theta),
           turns = rope->original_context / (2 * M_PI);
    double first = pairs_per_log * log(turns / rope->high_factor),
           last = pairs_per_log * log(turns / rope->low_factor);
    first = fmax(rope->has_whole_ramp ? floor(first) : first, 0);
    last = fmin(rope->has_whole_ramp ? ceil(last) : last, 2 * rope->n_pairs - 1);
    double length = last == first ? 0.001 : last - first, ramp = (pair - first) / length,
           ramp_error = (6 + first / fabs(length)) * 0x1p-24,
           share = 1 - fmin(fmax(ramp, 0), 1) * (1 - 1 / rope->factor);
    bool is_blended = ramp > -ramp_error && ramp < 1 + ramp_error;
    return (dc_exact){ plain.value * share,
                       plain.bound * share + (is_blended ? plain.value * ramp_error : 0) };
}

/* Tables are made in fp32, as models were trained. Rounding the exponent moves the frequency by
 * ln(1 / frequency) roundings, and six more follow, so the angle's error grows with the position.
 * Where llama3 blends two frequencies, its weight passes that error on once more. */
dc_exact dc_rope_frequency(const dc_rope *rope, int table, int pair)
{
    double plain = pow(rope->theta, -(double)pair / rope->n_pairs), frequency = plain;
    double error = plain * (fabs(log(plain)) + 6) * 0x1p-24;
    if (rope->scaling == DC_ROPE_YARN)
        return yarn_frequency(rope, pair, (dc_exact){ plain, error });
    if (rope->scaling == DC_ROPE_LINEAR || rope->scaling == DC_ROPE_LONG) {
        double divisor =
            rope->divisors ? rope->divisors[table * rope->n_pairs + pair] : rope->factor;
        frequency /= divisor;
        error /= divisor;
    } else if (rope->scaling == DC_ROPE_LLAMA3) {
        double band = rope->high_factor - rope->low_factor;
        double blend = (rope->original_context * plain / (2 * M_PI) - rope->low_factor) / band;
        blend = fmin(fmax(blend, 0), 1);
        frequency = (1 - blend) * plain / rope->factor + blend * plain;
        if (band > 0) error *= 1 + rope->high_factor / band;
    }
    return (dc_exact){ frequency, error };
}

static dc_turn turn_of(const dc_rope *rope, int table, int pair, int position)
{
    dc_exact frequency = dc_rope_frequency(rope, table, pair);
    double angle = position * frequency.value, size = rope->magnitude,
           n_roundings = size == 1 ? 1 : 3;
    return (dc_turn){ size * cos(angle), size * sin(angle),
                      size * (position * frequency.bound + n_roundings * 0x1p-24) };
}

static void rotate_by(dc_exact *out, const dc_call *call, const dc_operands *row, int table)
{
    const dc_tap *tap = call->tap;
    const float *x = row->inputs[0];
    int n = tap->rope.n_pairs, width = tap->width;
    for (int i = 0; i < width; i++)
        out[i] = (dc_exact){ x[i], 0 };
    for (int pair = 0; pair < n; pair++) {
        dc_turn turn = turn_of(&tap->rope, table, pair, row->position);
        for (int i = pair; i < width; i += tap->heads.dim) {
            out[i] = dc_oracle_rotate(x[i], -x[i + n], turn, call->plan.dtype);
            out[i + n] = dc_oracle_rotate(x[i + n], x[i], turn, call->plan.dtype);
        }
    }
}

static double distance(const dc_exact *exact, const float *result, int n)
{
    double sum = 0;
    for (int i = 0; i < n; i++)
        sum += fabs(result[i] - exact[i].value);
    return sum;
}

/* Other engines choose LongRoPE's table by the length so far, or once for all requests. So where
 * the request's settings are unknown, a row within the original context may have either. */
static void rotate(dc_exact *out, const dc_call *call, const dc_operands *row, const float *result)
{
    const dc_request_facts *r = row->request;
    const dc_rope *rope = &call->tap->rope;
    int length = r->generate ? r->n_prompt + DC_MAX(r->generate->max_tokens, r->forced.n)
                             : row->position + 1;
    int table = r->rope_table ? *r->rope_table : dc_rope_table_for(rope, length),
        width = call->tap->width;
    rotate_by(out, call, row, table);
    if (r->rope_table || r->generate || table + 1 == dc_rope_n_tables(rope)) return;
    double from_short = distance(out, result, width);
    rotate_by(out, call, row, 1);
    if (from_short < distance(out, result, width)) rotate_by(out, call, row, 0);
}

static void route(dc_exact *out, const dc_call *call, const float *a, const float *b)
{
    const dc_tap *tap = call->tap;
    int n = tap->router.n_experts, group_size = n / tap->width;
    dc_router_step step = tap->router.step;
    for (int i = 0; step == DC_SCORE_EXPERTS && i < tap->width; i++)
        out[i] = dc_oracle_expert_score(a[i], dc_weights_element(&tap->bias, i));
    for (int i = 0; step == DC_SCORE_GROUPS && i < tap->width; i++)
        out[i] = dc_oracle_group_score(a + (size_t)i * group_size, group_size);
    if (step == DC_CHOOSE_EXPERTS)
        dc_oracle_select_experts(out, &(dc_select_experts_args){ NULL, a, 1, n, tap->width, b,
                                                                 b ? input_of(call, 1)->width : 0,
                                                                 tap->router.n_kept_groups });
    if (step == DC_WEIGH_EXPERTS)
        dc_oracle_weigh_experts(
            out, &(dc_weigh_experts_args){ NULL, a, b, 1, n, tap->width, tap->router.norm_topk_prob,
                                           call->plan.dtype, tap->router.scale });
}

static void mix(dc_exact *out, const dc_call *call, const dc_operands *row)
{
    const dc_tap *tap = call->tap;
    int n = input_of(call, 0)->n_parts;
    float weights[DC_MAX_EXPERTS] = { 0 };
    for (int slot = 0; slot < n; slot++) {
        int own = row->routing ? (int)row->routing[slot] - call->experts.first : 0;
        bool is_added = !row->routing || (own >= 0 && own < call->experts.count);
        weights[slot] = is_added ? row->inputs[1][slot] : 0;
    }
    for (int i = 0; i < tap->width; i++)
        out[i] = tap->moe.logistic ? dc_oracle_gate(*weights, row->inputs[0][i], call->plan.dtype)
                                   : dc_oracle_mix(weights, row->inputs[0] + i, tap->width, n,
                                                   call->mixing, call->plan.dtype);
}

/* In a trace, the rest of the batch is unknown, and may have raised a shared scale. */
static void find_scales(dc_exact *out, const dc_call *call, const float *x, const float *result)
{
    const dc_tap *tap = call->tap;
    int width = dc_tap_part_width(input_of(call, 0)), n = dc_tap_part_width(tap),
        group = tap->quantize.rounding.group ? tap->quantize.rounding.group : width;
    for (int i = 0; i < tap->width; i++) {
        int first = i % n * group;
        double peak =
            dc_oracle_peak(x + (size_t)(i / n) * width + first, DC_MIN(group, width - first));
        out[i] = dc_oracle_find_scale(fmax(peak, call->peak), &tap->quantize.rounding);
        if (!call->is_own && tap->quantize.is_of_batch)
            out[i].value = fmax(out[i].value, result[i]);
    }
}

/* A trace may be of a run that left its activations alone. */
static void quantize(dc_exact *out, const dc_call *call, const float *x, const float *scales,
                     const float *result)
{
    const dc_tap *tap = call->tap;
    dc_rounding r = tap->quantize.rounding;
    bool rounds = call->is_own
                      ? dc_plan_levels(&call->plan) != DC_INTEGERS
                      : memcmp((const void *)x, (const void *)result, tap->width * sizeof *x) != 0;
    int width = dc_tap_part_width(tap),
        n_scales = scales ? dc_tap_part_width(input_of(call, 1)) : 0;
    for (int i = 0; i < tap->width; i++) {
        float scale =
            scales ? scales[i / width * n_scales + (r.group ? i % width / r.group : 0)] : r.scale;
        out[i] = rounds ? dc_oracle_quantize(x[i], scale, r.levels, call->plan.dtype)
                        : (dc_exact){ x[i], 0 };
    }
}

static float bias_of(const dc_call *call, const float *experts, int column)
{
    int width = dc_tap_part_width(call->tap),
        at = (int)experts[column / width] * width + column % width;
    return dc_round(dc_weights_element(&call->tap->bias, at), call->weights);
}

static dc_exact element(const dc_call *call, const float *a, const float *b, int i)
{
    const dc_tap *tap = call->tap;
    dc_dtype dtype = call->plan.dtype;
    int half = tap->width / 2;
    if (tap->op == DC_OP_KV_WRITE && dc_plan_levels(&call->plan))
        return dc_oracle_quantize(i < half ? a[i] : b[i - half], tap->cache.scales[i >= half],
                                  dc_plan_levels(&call->plan), dtype);
    if (tap->op == DC_OP_KV_WRITE)
        return (dc_exact){ dc_round(i < half ? a[i] : b[i - half], dtype), 0 };
    if (tap->op == DC_OP_ACTIVATION)
        return dc_oracle_activated(&(dc_activate_args){ .gate = b,
                                                        .up = a,
                                                        .kind = tap->activation.kind,
                                                        .dtype = dtype,
                                                        .limit = tap->activation.limit,
                                                        .alpha = tap->activation.alpha },
                                   i);
    int n_first = input_of(call, 0)->width;
    if (tap->op == DC_OP_CONCAT) return (dc_exact){ i < n_first ? a[i] : b[i - n_first], 0 };
    if (!b) return (dc_exact){ a[i], 0 };
    return dc_oracle_add(a[i], tap->add.n_experts ? bias_of(call, b, i) : b[i], dtype);
}

void dc_recompute_row(dc_exact *out, const dc_call *call, const dc_operands *row,
                      const float *result)
{
    const dc_tap *tap = call->tap;
    const float *a = row->inputs[0], *b = row->inputs[1];
    switch (tap->op) {
    case DC_OP_EMBED: embed(out, call, row); break;
    case DC_OP_NORM: norm(out, call, a); break;
    case DC_OP_ROPE: rotate(out, call, row, result); break;
    case DC_OP_ROUTER: route(out, call, a, b); break;
    case DC_OP_QUANTIZE:
        if (tap->quantize.finds_scales)
            find_scales(out, call, a, result);
        else
            quantize(out, call, a, b, result);
        break;
    case DC_OP_MOE: mix(out, call, row); break;
    case DC_OP_SCORES: dc_recompute_scores(out, row, tap->width); break;
    case DC_OP_SAMPLE:
        *out = (dc_exact){ dc_recompute_token(row, input_of(call, 0)->width, *result), 0 };
        break;
    case DC_OP_LOGPROB: *out = dc_recompute_logprob(row, input_of(call, 0)->width); break;
    case DC_OP_APPEND:
        *out = (dc_exact){ dc_recompute_next_token(row->request, row->position, (int)*a), 0 };
        break;
    case DC_OP_STOP: *out = (dc_exact){ dc_recompute_finish(row, &tap->eos, *result), 0 }; break;
    default:
        for (int i = 0; i < tap->width; i++)
            out[i] = element(call, a, b, i);
    }
}

void dc_columns_release(dc_columns *columns)
{
    free(columns->columns);
    free(columns->weights);
    *columns = (dc_columns){ 0 };
}

static const float *column_of(dc_columns *kept, const dc_call *call, int column)
{
    enum { MOST_WEIGHTS_KEPT = 1 << 26 }; /* if every tap had as many as this one */
    const dc_weights *all = &call->tap->weight, *bias = &call->tap->bias;
    size_t size = all->k + 1;
    if (!kept->columns) {
        kept->n_kept = size * all->n * call->graph->taps.n <= MOST_WEIGHTS_KEPT ? all->n : 1;
        kept->columns = dc_alloc(kept->n_kept, sizeof(int));
        kept->weights = dc_alloc(kept->n_kept * size, sizeof(float));
    }
    int place = kept->n_kept > 1 ? column : 0;
    float *weights = kept->weights + place * size;
    if (kept->columns[place] == column + 1) return weights;
    kept->columns[place] = column + 1;
    dc_weights_column(weights, DC_FP32, all, column);
    if (bias->bytes) weights[all->k] = dc_weights_element(bias, column);
    bool is_exact = all->dtype == call->weights || call->weights == DC_FP32;
    for (size_t k = is_exact ? all->k : 0; k < size; k++)
        weights[k] = dc_round(weights[k], call->weights);
    return weights;
}

dc_factors dc_factors_of(dc_columns *kept, const dc_call *call, const dc_operands *row, int column)
{
    const dc_tap *tap = call->tap;
    const float *x = row->inputs[0];
    if (dc_tap_is_routed(tap)) {
        int width = dc_tap_part_width(tap), slot = column / width;
        column = (int)row->inputs[1][slot] * tap->weight.part_width + column % width;
        if (input_of(call, 0)->n_parts > 1) x += (size_t)slot * tap->weight.k;
    }
    const float *weights = column_of(kept, call, column);
    return (dc_factors){ x + call->terms.first, weights + call->terms.first,
                         call->omits_bias ? 0 : weights[tap->weight.k] };
}

dc_head dc_head_of(const dc_call *call, const dc_operands *row, int head, const float *keys,
                   const float *values, float *sink)
{
    const dc_tap *tap = call->tap;
    if (tap->attention.has_sinks)
        *sink = dc_round(dc_weights_element(&tap->weight, head), call->weights);
    size_t dim = tap->heads.dim;
    int window = tap->attention.window, n_keys = row->position + 1;
    int first = window ? DC_MAX(n_keys - window, 0) : 0;
    return (dc_head){ .q = row->inputs[0] + head * dim,
                      .keys = keys + first * dim,
                      .values = values + first * dim,
                      .stride = dim,
                      .n_keys = n_keys - first,
                      .head_dim = tap->heads.dim,
                      .scale = 1 / sqrt((double)tap->attention.scale_base),
                      .softcap = tap->attention.softcap,
                      .sink = tap->attention.has_sinks ? sink : NULL,
                      .dtype = call->plan.dtype,
                      .tensor_cores = call->plan.tensor_cores };
}

dc_exact *dc_recompute_scan(const dc_call *call, const dc_request_facts *request, int head,
                            const float *left, const float *right, int first, int end)
{
    const dc_tap *tap = call->tap;
    float *weights[] = { load_vector(&tap->weight, call->weights),
                         load_vector(&tap->scan.log_rates, DC_FP32),
                         load_vector(&tap->scan.step_biases, DC_FP32) };
    dc_exact *exact = dc_alloc((size_t)(end - first) * tap->heads.dim, sizeof *exact);
    dc_oracle_scan(exact,
                   &(dc_scan_head){ left, right, call->graph->taps.at[tap->past].heads.dim,
                                    weights[0], weights[1], weights[2], tap->scan.shape, head,
                                    call->plan.dtype, call->plan.form == DC_CHUNKED,
                                    request->is_decoding },
                   first, end);
    for (int i = 0; i < DC_COUNT(weights); i++)
        free(weights[i]);
    return exact;
}
