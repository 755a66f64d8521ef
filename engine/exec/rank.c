#include "engine/exec/rank.h"

#include "engine/exec/rope.h"
#include "kernels/fingerprint.h"
#include "kernels/latent.h"

/* Neither may need a collective, or a copy of its input. */
static bool are_siblings(const dc_tap *taps, int first, int other)
{
    const dc_tap *a = &taps[first], *b = &taps[other];
    if (a->op != b->op || b->inputs[0] >= first) return false;
    if (dc_tap_is_output(a) || dc_tap_is_output(b)) return false;
    if (a->op == DC_OP_ROPE) return true;
    return a->op == DC_OP_MATMUL && a->inputs[0] == b->inputs[0] && a->inputs[1] == b->inputs[1] &&
           taps[a->inputs[0]].shard == DC_SHARD_REPLICATED && a->shard != DC_SHARD_SUMMED &&
           b->shard != DC_SHARD_SUMMED;
}

int dc_siblings_end(const dc_graph *graph, int first)
{
    int end = first + 1;
    while (end < graph->taps.n && are_siblings(graph->taps.at, first, end))
        end++;
    return end;
}

/* A tap takes over the buffer of one that is as wide and that nothing reads any more, not even a
 * sibling. The output taps outlast the pass, so each has its own. */
static void assign_buffers(dc_rank *rank, const dc_graph *graph)
{
    const dc_tap *taps = graph->taps.at;
    int *last_reader = dc_alloc(graph->taps.n, sizeof *last_reader),
        *holder = dc_alloc(graph->taps.n, sizeof *holder); /* by buffer */
    for (int t = 0; t < graph->taps.n; t++) {
        for (int i = 0; i < DC_MAX_INPUTS && taps[t].inputs[i] >= 0; i++)
            last_reader[taps[t].inputs[i]] = dc_siblings_end(graph, t) - 1;
        if (taps[t].op == DC_OP_MOE && taps[t].moe.routing >= 0)
            last_reader[taps[t].moe.routing] = t;
    }
    for (int t = 0; t < graph->taps.n; t++) {
        int b = dc_tap_is_output(&taps[t]) ? rank->buffers.n : 0;
        while (b < rank->buffers.n &&
               (last_reader[holder[b]] >= t || taps[holder[b]].width != taps[t].width))
            b++;
        if (b == rank->buffers.n) DC_PUSH(rank->buffers, (dc_buffer){ 0 });
        holder[b] = t;
        rank->taps[t].buffer = b;
    }
    free(holder);
    free(last_reader);
}

/* The same `part` of each of `n_runs` equal runs. */
static float *load_runs(dc_device *device, const dc_weights *vector, int n_runs, dc_span part,
                        dc_dtype dtype, bool adds_one)
{
    if (!vector->bytes) return NULL;
    size_t n = (size_t)n_runs * part.count;
    float *values = dc_alloc(n, sizeof *values), *value = values;
    for (int first = part.first; value < values + n; first += vector->n / n_runs) {
        for (int i = first; i < first + part.count; i++, value++) {
            *value = dc_round(dc_weights_element(vector, i), dtype);
            if (adds_one) *value += 1;
        }
    }
    float *loaded = dc_device_clone(device, values, n * sizeof *values);
    free(values);
    return loaded;
}

static float *load_vector(dc_device *device, const dc_weights *vector, dc_span part, dc_dtype dtype)
{
    return load_runs(device, vector, 1, part, dtype, false);
}

static uint64_t *load_fingerprint_keys(dc_device *device, const dc_graph *graph)
{
    int widest = 0;
    for (int i = 0; i < graph->taps.n; i++)
        widest = DC_MAX(widest, graph->taps.at[i].width);
    uint64_t *keys = dc_alloc(widest, sizeof *keys);
    for (int column = 0; column < widest; column++)
        keys[column] = dc_fingerprint_key(column);
    uint64_t *loaded = dc_device_clone(device, keys, widest * sizeof *keys);
    free(keys);
    return loaded;
}

static void load_table(dc_rank_tap *out, dc_device *device, const dc_tap *tap,
                       const dc_rank_options *o)
{
    if (tap->op == DC_OP_ROPE) {
        out->angles = dc_rope_load(device, &tap->rope, o->n_positions);
        return;
    }
    out->matrix = dc_matrix_load(device, &tap->weight, o->dtype);
    if (tap->embed.n_positions)
        out->positions = dc_matrix_load(device, &tap->embed.positions, o->dtype);
}

static void borrow_table(dc_rank_tap *out, const dc_rank_tap *lender)
{
    out->borrows = true;
    out->matrix = lender->matrix;
    out->positions = lender->positions;
    out->angles = lender->angles;
}

/* An earlier tap with the same angles, or NULL. */
static const dc_rank_tap *same_table(const dc_rank *rank, const dc_tap *taps, int index)
{
    for (int i = 0; taps[index].op == DC_OP_ROPE && i < index; i++)
        if (taps[i].op == DC_OP_ROPE && dc_rope_equal(&taps[i].rope, &taps[index].rope))
            return &rank->taps[i];
    return NULL;
}

static dc_matrix load_experts(dc_device *device, const dc_tap *tap, dc_span columns, dc_span terms,
                              dc_dtype dtype)
{
    int n_experts = tap->matmul.n_experts;
    dc_weights *parts = dc_alloc(n_experts, sizeof *parts);
    for (int e = 0; e < n_experts; e++)
        parts[e] = dc_weights_slice(tap->weight.parts[e], columns.first, columns.count, terms.first,
                                    terms.count);
    dc_weights padded = dc_weights_join(parts, n_experts, DC_ROUND_UP(columns.count, DC_PANEL));
    dc_matrix matrix = dc_matrix_load(device, &padded, dtype);
    free(parts);
    return matrix;
}

/* A summed layer has the weights for the rank's own columns of its input, and its bias once. */
static void load_linear(dc_rank_tap *out, const dc_rank *rank, const dc_tap *tap, dc_dtype dtype)
{
    dc_span columns = out->shard.held, terms = { 0, tap->weight.k };
    if (out->shard.summed) terms = rank->taps[tap->inputs[0]].shard.held;
    if (tap->matmul.is_tied) {
        borrow_table(out, &rank->taps[0]);
        out->first = columns.first;
    } else if (dc_tap_is_routed(tap)) {
        out->matrix = load_experts(rank->device, tap, columns, terms, dtype);
    } else {
        dc_weights part =
            dc_weights_slice(tap->weight, columns.first, columns.count, terms.first, terms.count);
        out->matrix = dc_matrix_load(rank->device, &part, dtype);
    }
    if (!out->shard.summed || rank->index == 0)
        out->bias = load_vector(rank->device, &tap->bias, columns, dtype);
}

/* Its weights are few, so each rank has all. The rates stay in fp32, as checkpoints have them. */
static void load_scan(dc_rank_tap *out, dc_device *device, const dc_tap *tap,
                      const dc_rank_options *o)
{
    dc_span heads = { 0, tap->scan.log_rates.n };
    out->scale = load_vector(device, &tap->weight, (dc_span){ 0, tap->weight.n }, o->dtype);
    out->log_rates = load_vector(device, &tap->scan.log_rates, heads, DC_FP32);
    out->bias = load_vector(device, &tap->scan.step_biases, heads, DC_FP32);
    out->states = dc_device_alloc(device, sizeof(float) * o->n_states * out->shard.held.count *
                                              tap->scan.shape.key_dim);
}

static void load_latent(dc_rank_tap *out, dc_device *device, const dc_tap *tap, dc_dtype dtype)
{
    dc_latent_shape s = tap->attention.latent;
    size_t n_heads = out->shard.held.count / s.value_dim, n_keys = (size_t)s.own_dim * s.rank,
           n_values = (size_t)s.value_dim * s.rank;
    float *keys = dc_alloc(n_heads * (n_keys + n_values), sizeof *keys),
          *values = keys + n_heads * n_keys;
    for (size_t h = 0; h < n_heads; h++) {
        float *columns =
            dc_tap_latent_weights(tap, out->shard.held.first / s.value_dim + (int)h, dtype);
        dc_latent_lay_out(keys + h * n_keys, values + h * n_values, columns, s);
        free(columns);
    }
    out->key_weights = dc_device_clone(device, keys, n_heads * n_keys * sizeof *keys);
    out->value_weights = dc_device_clone(device, values, n_heads * n_values * sizeof *values);
    free(keys);
}

static void load_tap(dc_rank *rank, int index, const dc_rank *neighbour, const dc_rank_options *o)
{
    const dc_tap *tap = &o->graph->taps.at[index];
    dc_rank_tap *out = &rank->taps[index];
    if (tap->op == DC_OP_EMBED || tap->op == DC_OP_ROPE) {
        const dc_rank_tap *lender =
            neighbour ? &neighbour->taps[index] : same_table(rank, o->graph->taps.at, index);
        if (lender)
            borrow_table(out, lender);
        else
            load_table(out, rank->device, tap, o);
    } else if (tap->op == DC_OP_NORM) {
        dc_span all = { 0, tap->norm.width };
        out->scale = load_runs(rank->device, &tap->weight, 1, all, o->dtype, tap->norm.adds_one);
        out->bias = load_vector(rank->device, &tap->bias, all, o->dtype);
    } else if (tap->op == DC_OP_MATMUL) {
        load_linear(out, rank, tap, o->dtype);
    } else if (tap->op == DC_OP_ADD) {
        out->bias = load_runs(rank->device, &tap->bias, tap->add.n_experts, out->shard.held,
                              o->dtype, false);
    } else if (tap->op == DC_OP_SCAN) {
        load_scan(out, rank->device, tap, o);
    } else if (tap->op == DC_OP_ROUTER) {
        out->bias = load_vector(rank->device, &tap->bias, out->shard.held, DC_FP32);
    } else if (dc_tap_is_latent(tap)) {
        load_latent(out, rank->device, tap, o->dtype);
    } else if (tap->op == DC_OP_ATTENTION) {
        dc_span heads = { out->shard.held.first / tap->heads.dim,
                          out->shard.held.count / tap->heads.dim };
        out->scale = load_vector(rank->device, &tap->weight, heads, o->dtype);
    } else if (tap->op == DC_OP_KV_WRITE) {
        out->kv.keys = dc_device_alloc(rank->device, dc_kv_bytes(&out->kv, o->n_pages));
        out->kv.values = dc_device_alloc(rank->device, dc_kv_bytes(&out->kv, o->n_pages));
    }
    if (tap->op == DC_OP_EMBED || tap->roles & (DC_ROLE_STREAM | DC_ROLE_LOGITS))
        dc_checkpoint_drop_pages(o->checkpoint);
}

void dc_rank_load(dc_rank *rank, int index, dc_device *device, const dc_rank *neighbour,
                  const dc_rank_options *o)
{
    *rank = (dc_rank){ index, device, dc_alloc(o->graph->taps.n, sizeof *rank->taps) };
    assign_buffers(rank, o->graph);
    for (int i = 0; i < o->graph->taps.n; i++) {
        const dc_tap *tap = &o->graph->taps.at[i];
        dc_rank_tap *own = &rank->taps[i];
        own->shard = dc_shard_of(&o->sharding, tap, index);
        if (tap->op == DC_OP_KV_WRITE)
            own->kv = (dc_kv){ .n_heads = own->shard.held.count / tap->heads.dim,
                               .head_dim = tap->heads.dim,
                               .dtype = o->dtype };
        if (device) load_tap(rank, i, neighbour, o);
    }
    if (device) rank->fingerprint_keys = load_fingerprint_keys(device, o->graph);
}

void dc_rank_release(dc_rank *rank, const dc_graph *graph)
{
    dc_device *device = rank->device;
    for (int i = 0; rank->taps && i < graph->taps.n; i++) {
        dc_rank_tap *tap = &rank->taps[i];
        if (!tap->borrows) {
            dc_matrix_release(device, &tap->matrix);
            dc_matrix_release(device, &tap->positions);
            dc_device_release(device, tap->angles);
        }
        void *owned[] = { tap->scale,   tap->bias,      tap->log_rates,   tap->states,
                          tap->kv.keys, tap->kv.values, tap->key_weights, tap->value_weights };
        for (int j = 0; j < DC_COUNT(owned); j++)
            dc_device_release(device, owned[j]);
    }
    for (int i = 0; i < rank->buffers.n; i++)
        dc_device_release(device, rank->buffers.at[i].memory);
    for (int i = 0; i < DC_MAX_INPUTS; i++)
        dc_device_release(device, rank->inputs[i].memory);
    void *owned[] = { rank->picked.memory,  rank->imposed.memory, rank->batch.memory,
                      rank->results.memory, rank->narrow.memory,  rank->fingerprint_keys,
                      rank->latent.memory };
    for (int i = 0; i < DC_COUNT(owned); i++)
        dc_device_release(device, owned[i]);
    free(rank->buffers.at);
    free(rank->taps);
}
