#include "engine/forward/rank.h"

#include "kernels/fingerprint.h"

static float *load_vector(dc_device *device, const dc_weights *vector, dc_span part, dc_dtype dtype)
{
    if (!vector->bytes) return NULL;
    float *values = dc_alloc(part.count, sizeof *values);
    for (int i = 0; i < part.count; i++) {
        dc_weights_column(&values[i], DC_FP32, vector, part.first + i);
        values[i] = dc_round(values[i], dtype);
    }
    float *loaded = dc_device_clone(device, values, part.count * sizeof *values);
    free(values);
    return loaded;
}

static dc_tables load_tables(dc_device *device, const dc_rank_options *o)
{
    const dc_model *model = o->model;
    dc_tables tables = { dc_matrix_load(device, &model->parameters[0].weight, o->dtype) };
    if (model->position_table.bytes)
        tables.positions = dc_matrix_load(device, &model->position_table, o->dtype);

    float *angles = dc_rope_table(&model->config.rope, o->n_positions);
    tables.angles = dc_device_clone(
        device, angles, sizeof *angles * 2 * model->config.rope.n_pairs * o->n_positions);
    free(angles);

    int widest = 0;
    for (int i = 0; i < model->taps.n; i++)
        widest = DC_MAX(widest, model->taps.at[i].width);
    uint64_t *keys = dc_alloc(widest, sizeof *keys);
    for (int column = 0; column < widest; column++)
        keys[column] = dc_fingerprint_key(column);
    tables.fingerprint_keys = dc_device_clone(device, keys, widest * sizeof *keys);
    free(keys);
    return tables;
}

static bool is_norm(dc_tap_kind kind)
{
    return kind == DC_TAP_ATTN_NORM || kind == DC_TAP_Q_NORM || kind == DC_TAP_K_NORM ||
           kind == DC_TAP_MLP_NORM || kind == DC_TAP_FINAL_NORM;
}

/* The rank's columns of the tap that a row-parallel layer reads. */
static dc_span terms_of(const dc_rank *rank, const dc_taps *taps, int index)
{
    dc_tap_kind kind = taps->at[index].kind;
    dc_tap_kind input = kind == DC_TAP_ATTN_OUT     ? DC_TAP_ATTN
                        : kind == DC_TAP_EXPERT_OUT ? DC_TAP_EXPERT_ACT
                                                    : DC_TAP_ACT;
    while (taps->at[index].kind != input)
        index--;
    return rank->taps[index].shard.held;
}

static dc_matrix load_experts(dc_device *device, const dc_weights *all, dc_span columns,
                              dc_span terms, dc_dtype dtype)
{
    int n_experts = all->n / all->part_width;
    dc_weights *parts = dc_alloc(n_experts, sizeof *parts);
    for (int e = 0; e < n_experts; e++)
        parts[e] =
            dc_weights_slice(all->parts[e], columns.first, columns.count, terms.first, terms.count);
    dc_weights padded = dc_weights_join(parts, n_experts, DC_ROUND_UP(columns.count, DC_PANEL));
    dc_matrix matrix = dc_matrix_load(device, &padded, dtype);
    free(parts);
    return matrix;
}

static void load_tap(dc_rank *rank, int index, const dc_rank_options *o)
{
    const dc_tap *tap = &o->model->taps.at[index];
    const dc_parameters *p = &o->model->parameters[index];
    dc_rank_tap *out = &rank->taps[index];
    dc_span columns = out->shard.held, terms = { 0, p->weight.k };
    if (tap->kind == DC_TAP_LOGITS && !p->weight.bytes) {
        out->matrix = rank->tables.embeddings;
        out->first = columns.first;
    } else if (is_norm(tap->kind)) {
        out->scale = load_vector(rank->device, &p->weight, (dc_span){ 0, p->weight.n }, o->dtype);
        out->bias = load_vector(rank->device, &p->bias, (dc_span){ 0, p->weight.n }, o->dtype);
    } else if (p->weight.bytes && tap->kind != DC_TAP_EMBED) {
        if (out->shard.summed) terms = terms_of(rank, &o->model->taps, index);
        dc_weights part =
            dc_weights_slice(p->weight, columns.first, columns.count, terms.first, terms.count);
        out->matrix = dc_tap_is_routed(tap->kind)
                          ? load_experts(rank->device, &p->weight, columns, terms, o->dtype)
                          : dc_matrix_load(rank->device, &part, o->dtype);
        if (!out->shard.summed || rank->index == 0) /* a sum gets its bias once */
            out->bias = load_vector(rank->device, &p->bias, columns, o->dtype);
    }
}

void dc_rank_outline(dc_rank *rank, int index, const dc_rank_options *o)
{
    const dc_model *model = o->model;
    *rank = (dc_rank){ .index = index,
                       .taps = dc_alloc(model->taps.n, sizeof *rank->taps),
                       .kv = dc_alloc(model->config.n_layers, sizeof *rank->kv) };
    for (int i = 0; i < model->taps.n; i++) {
        rank->taps[i].shard = dc_shard_of(&o->sharding, &model->taps.at[i], index);
        rank->taps[i].source = dc_shard_source(&o->sharding, &model->taps.at[i], index);
    }
    for (int layer = 0; layer < model->config.n_layers; layer++)
        rank->kv[layer] = (dc_kv){ .n_heads = dc_shard_kv_heads(&o->sharding, index).count,
                                   .head_dim = model->config.head_dim,
                                   .dtype = o->dtype };
}

void dc_rank_load(dc_rank *rank, int index, dc_device *device, const dc_rank *neighbours,
                  const dc_rank_options *o)
{
    const dc_model *model = o->model;
    dc_rank_outline(rank, index, o);
    rank->device = device;
    rank->owns_tables = !neighbours;
    rank->tables = neighbours ? neighbours->tables : load_tables(device, o);
    for (int i = 0; i < model->taps.n; i++) {
        if (rank->taps[i].source == index) load_tap(rank, i, o);
        if (model->taps.at[i].kind == DC_TAP_ATTN_NORM || i == model->taps.n - 1)
            dc_checkpoint_drop_pages(model->checkpoint);
    }
    int lender = dc_shard_kv_source(&o->sharding, index);
    rank->borrows_kv = neighbours && lender != index;
    for (int layer = 0; layer < model->config.n_layers; layer++) {
        dc_kv *kv = &rank->kv[layer];
        if (rank->borrows_kv) {
            *kv = neighbours[lender].kv[layer];
            continue;
        }
        kv->keys = dc_device_alloc(device, dc_kv_bytes(kv, o->n_pages));
        kv->values = dc_device_alloc(device, dc_kv_bytes(kv, o->n_pages));
    }
}

void dc_rank_release(dc_rank *rank, const dc_model *model)
{
    dc_device *device = rank->device;
    if (!rank->taps) return;
    for (int i = 0; i < model->taps.n; i++) {
        dc_rank_tap *tap = &rank->taps[i];
        if (tap->matrix.data != rank->tables.embeddings.data)
            dc_matrix_release(device, &tap->matrix);
        dc_device_release(device, tap->scale);
        dc_device_release(device, tap->bias);
    }
    for (int layer = 0; !rank->borrows_kv && layer < model->config.n_layers; layer++) {
        dc_device_release(device, rank->kv[layer].keys);
        dc_device_release(device, rank->kv[layer].values);
    }
    for (int kind = 0; kind < DC_N_TAP_KINDS; kind++) {
        dc_device_release(device, rank->shards[kind].memory);
        dc_device_release(device, rank->wholes[kind].memory);
    }
    dc_device_release(device, rank->picked.memory);
    dc_device_release(device, rank->turns.memory);
    dc_device_release(device, rank->inputs.memory);
    dc_device_release(device, rank->fingerprints.memory);
    dc_device_release(device, rank->tops.memory);
    if (rank->owns_tables) {
        dc_matrix_release(device, &rank->tables.embeddings);
        dc_matrix_release(device, &rank->tables.positions);
        dc_device_release(device, rank->tables.angles);
        dc_device_release(device, rank->tables.fingerprint_keys);
    }
    free(rank->taps);
    free(rank->kv);
}
