#include "engine/audit/recompute.h"

static const dc_tap *tap_of(const dc_call *call)
{
    return &call->model->taps.at[call->tap];
}

const dc_weights *dc_call_weights(const dc_call *call)
{
    const dc_weights *own = &call->model->parameters[call->tap].weight;
    return own->bytes ? own : &call->model->parameters[0].weight; /* a tied head */
}

dc_call dc_call_of(const dc_model *model, int tap, dc_plan plan)
{
    dc_call call = { model, tap, plan };
    call.terms.count = dc_call_weights(&call)->k;
    return call;
}

bool dc_operands_are_sound(const dc_call *call, const dc_operands *row)
{
    bool sound = true;
    for (int i = 0; i < DC_MAX_INPUTS && row->inputs[i]; i++) {
        const dc_tap *input = &call->model->taps.at[tap_of(call)->inputs[i]];
        const float *x = row->inputs[i];
        for (int j = 0; j < input->width; j++)
            sound &= dc_is_finite(x[j]);
        for (int j = 0; input->kind == DC_TAP_ROUTER_EXPERTS && j < input->width; j++)
            sound &= x[j] >= 0 && x[j] < (float)call->model->config.n_experts;
    }
    return sound;
}

/* A vector of the checkpoint, as an engine holds it in `dtype`; NULL if there is none. */
static float *load_vector(const dc_weights *vector, dc_dtype dtype)
{
    if (!vector->bytes) return NULL;
    dc_weights as_column = { vector->bytes, vector->dtype, 1, vector->n, 0, vector->n_stride };
    float *values = dc_alloc(vector->n, sizeof *values);
    dc_weights_column(values, DC_FP32, &as_column, 0);
    for (int i = 0; i < vector->n; i++)
        values[i] = dc_round(values[i], dtype);
    return values;
}

static void embed(dc_exact *out, const dc_call *call, const dc_operands *row)
{
    const dc_model *model = call->model;
    int width = tap_of(call)->width;
    dc_dtype dtype = call->plan.dtype;
    float *token = dc_alloc(2 * (size_t)width, sizeof *token), *place = token + width;
    dc_weights_column(token, DC_FP32, dc_call_weights(call), row->token);
    if (model->position_table.bytes)
        dc_weights_column(place, DC_FP32, &model->position_table, row->position);
    for (int i = 0; i < width; i++)
        out[i] = model->position_table.bytes
                     ? dc_oracle_add(dc_round(token[i], dtype), dc_round(place[i], dtype), dtype)
                     : (dc_exact){ dc_round(token[i], dtype), 0 };
    free(token);
}

static void norm(dc_exact *out, const dc_call *call, const float *x)
{
    const dc_config *c = &call->model->config;
    const dc_parameters *p = &call->model->parameters[call->tap];
    float *weight = load_vector(&p->weight, call->plan.dtype),
          *bias = load_vector(&p->bias, call->plan.dtype);
    dc_norm_args args = { .weight = weight,
                          .bias = bias,
                          .width = p->weight.n,
                          .subtract_mean = c->family->layer_norm,
                          .epsilon = c->norm_epsilon,
                          .lanes = call->plan.lanes,
                          .dtype = call->plan.dtype };
    for (int first = 0; first < tap_of(call)->width; first += args.width) {
        args.x = x + first;
        dc_oracle_norm(out + first, &args);
    }
    free(weight);
    free(bias);
}

/* Tables are made in fp32, as models were trained. Rounding the exponent moves the frequency by
 * ln(1 / frequency) roundings, and six more follow, so the angle's error grows with the position.
 * Where llama3 blends two frequencies, its weight passes that error on once more. */
static dc_turn turn_of(const dc_rope *rope, int pair, int position)
{
    double plain = pow(rope->theta, -(double)pair / rope->n_pairs), frequency = plain;
    double error = plain * (fabs(log(plain)) + 6) * 0x1p-24;
    if (rope->scaling == DC_ROPE_LINEAR) {
        frequency /= rope->factor;
        error /= rope->factor;
    } else if (rope->scaling == DC_ROPE_LLAMA3) {
        double band = rope->high_factor - rope->low_factor;
        double blend = (rope->original_context * plain / (2 * M_PI) - rope->low_factor) / band;
        blend = fmin(fmax(blend, 0), 1);
        frequency = (1 - blend) * plain / rope->factor + blend * plain;
        if (band > 0) error *= 1 + rope->high_factor / band;
    }
    return (dc_turn){ cos(position * frequency), sin(position * frequency),
                      position * error + 0x1p-24 };
}

static void rotate(dc_exact *out, const dc_call *call, const dc_operands *row)
{
    const dc_config *c = &call->model->config;
    const float *x = row->inputs[0];
    int n = c->rope.n_pairs, width = tap_of(call)->width;
    for (int i = 0; i < width; i++)
        out[i] = (dc_exact){ x[i], 0 };
    for (int pair = 0; pair < n; pair++) {
        dc_turn turn = turn_of(&c->rope, pair, row->position);
        for (int i = pair; i < width; i += c->head_dim) {
            out[i] = dc_oracle_rotate(x[i], -x[i + n], turn, call->plan.dtype);
            out[i + n] = dc_oracle_rotate(x[i + n], x[i], turn, call->plan.dtype);
        }
    }
}

/* An expert's slot is the number of those that beat it. */
static void select_experts(dc_exact *out, const dc_config *c, const float *logits)
{
    for (int e = 0; e < c->n_experts; e++) {
        int slot = 0;
        for (int other = 0; other < c->n_experts; other++)
            slot += logits[other] > logits[e] || (logits[other] == logits[e] && other < e);
        if (slot < c->n_slots) out[slot] = (dc_exact){ e, 0 };
    }
}

static void weigh_experts(dc_exact *out, const dc_call *call, const float *logits,
                          const float *experts)
{
    const dc_config *c = &call->model->config;
    float chosen[DC_MAX_EXPERTS];
    for (int slot = 0; slot < c->n_slots; slot++)
        chosen[slot] = logits[(int)experts[slot]];
    for (int slot = 0; slot < c->n_slots; slot++)
        out[slot] = c->among_chosen ? dc_oracle_softmax(chosen, c->n_slots, slot, call->plan.dtype)
                                    : dc_oracle_softmax(logits, c->n_experts, (int)experts[slot],
                                                        call->plan.dtype);
}

static dc_exact element(const dc_call *call, const float *a, const float *b, int i)
{
    const dc_tap *tap = tap_of(call);
    const dc_config *c = &call->model->config;
    dc_dtype dtype = call->plan.dtype;
    int half = tap->width / 2;
    if (tap->op == DC_OP_KV_WRITE) return (dc_exact){ i < half ? a[i] : b[i - half], 0 };
    if (tap->op == DC_OP_ACTIVATION)
        return dc_oracle_activate(b ? b[i] : a[i], b ? a[i] : 1, c->activation, dtype);
    if (tap->kind == DC_TAP_EXPERTS)
        return dc_oracle_mix(b, a + i, tap->width, c->n_slots, call->mixing, dtype);
    if (!b) return (dc_exact){ a[i], 0 };
    return tap->kind == DC_TAP_SHARED_EXPERT ? dc_oracle_gate(b[0], a[i], dtype)
                                             : dc_oracle_add(a[i], b[i], dtype);
}

void dc_recompute_row(dc_exact *out, const dc_call *call, const dc_operands *row)
{
    const dc_tap *tap = tap_of(call);
    const float *a = row->inputs[0], *b = row->inputs[1];
    if (tap->op == DC_OP_EMBED)
        embed(out, call, row);
    else if (tap->op == DC_OP_NORM)
        norm(out, call, a);
    else if (tap->op == DC_OP_ROPE)
        rotate(out, call, row);
    else if (tap->kind == DC_TAP_ROUTER_EXPERTS)
        select_experts(out, &call->model->config, a);
    else if (tap->kind == DC_TAP_ROUTER_WEIGHTS)
        weigh_experts(out, call, a, b);
    else
        for (int i = 0; i < tap->width; i++)
            out[i] = element(call, a, b, i);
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
    const dc_weights *all = dc_call_weights(call), *bias = &call->model->parameters[call->tap].bias;
    size_t size = all->k + 1;
    if (!kept->columns) {
        kept->n_kept = size * all->n * call->model->taps.n <= MOST_WEIGHTS_KEPT ? all->n : 1;
        kept->columns = dc_alloc(kept->n_kept, sizeof(int));
        kept->weights = dc_alloc(kept->n_kept * size, sizeof(float));
    }
    int place = kept->n_kept > 1 ? column : 0;
    float *weights = kept->weights + place * size;
    if (kept->columns[place] == column + 1) return weights;
    kept->columns[place] = column + 1;
    dc_weights_column(weights, DC_FP32, all, column);
    if (bias->bytes) dc_weights_column(weights + all->k, DC_FP32, bias, column);
    for (size_t k = (int)all->dtype == call->plan.dtype ? all->k : 0; k < size; k++)
        weights[k] = dc_round(weights[k], call->plan.dtype);
    return weights;
}

dc_factors dc_factors_of(dc_columns *kept, const dc_call *call, const dc_operands *row, int column)
{
    const dc_tap *tap = tap_of(call);
    const float *x = row->inputs[0];
    if (dc_tap_is_routed(tap->kind)) {
        const dc_weights *all = dc_call_weights(call);
        int width = dc_tap_part_width(tap), slot = column / width;
        column = (int)row->inputs[1][slot] * all->part_width + column % width;
        if (tap->kind == DC_TAP_EXPERT_OUT) x += (size_t)slot * all->k;
    }
    const float *weights = column_of(kept, call, column);
    return (dc_factors){ x + call->terms.first, weights + call->terms.first,
                         call->omits_bias ? 0 : weights[dc_call_weights(call)->k] };
}

dc_exact dc_recompute_product(dc_columns *kept, const dc_call *call, const dc_operands *row,
                              int column)
{
    dc_factors f = dc_factors_of(kept, call, row, column);
    return dc_oracle_dot(f.x, f.weights, f.bias, &call->plan);
}

dc_head dc_head_of(const dc_call *call, const dc_operands *row, int head, const float *keys,
                   const float *values)
{
    const dc_config *c = &call->model->config;
    size_t d = c->head_dim;
    int first = dc_first_visible_key(row->position, c->layers[tap_of(call)->layer].window);
    return (dc_head){ row->inputs[0] + head * d, keys + first * d,
                      values + first * d,        d,
                      row->position + 1 - first, c->head_dim,
                      1 / sqrt(c->head_dim),     call->plan.dtype };
}
