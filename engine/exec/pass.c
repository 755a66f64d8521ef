/* The forward pass: a loop over the graph, and the traffic between ranks that its edges imply. */
#include "engine/exec/dispatch.h"
#include "engine/exec/ranks.h"
#include "engine/exec/record.h"

/* Gives the first `n_receivers` ranks all columns of a tap, at wholes[rank]. */
static void gather(float **wholes, const dc_pass *p, int index, int n_receivers, int buffer)
{
    const dc_tap *tap = &p->graph->taps.at[index];
    int rows = dc_pass_rows(p, tap);
    bool is_whole = p->sharding.n_ranks == 1 || p->ranks[0].taps[index].shard.replicated;
    float *shards[DC_MAX_RANKS];
    dc_span columns[DC_MAX_RANKS];
    EACH_RANK_ANYWHERE (rank, p) {
        int r = rank->index;
        shards[r] = dc_rank_tensor(rank, index);
        columns[r] = rank->taps[index].shard.held;
        wholes[r] = is_whole ? shards[r] : NULL;
        if (!is_whole && r < n_receivers && rank->device)
            wholes[r] = dc_buffer_reserve(rank->device, &rank->inputs[buffer],
                                          sizeof(float) * rows * tap->width);
    }
    if (!is_whole)
        p->comm->calls->all_gather(p->comm, wholes, shards, columns, rows * tap->n_parts,
                                   dc_tap_part_width(tap));
}

/* Replaces each rank's tensor by those of its rows that predict a token. */
static void pick_outputs(float **tensors, const dc_pass *p, int width)
{
    int rows = p->batch->outputs.n;
    EACH_RANK (rank, p) {
        float *picked =
            dc_buffer_reserve(rank->device, &rank->picked, sizeof(float) * rows * width);
        DC_RUN(rank->device, copy, .out = picked, .x = tensors[rank->index],
               .pick = dc_dispatch_batch(p, rank).outputs, .rows = rows, .width = width,
               .out_stride = width, .x_stride = width);
        tensors[rank->index] = picked;
    }
}

/* Replaces each rank's whole tensor by the columns that it holds of the current tap. */
static void pick_columns(float **tensors, const dc_pass *p, int buffer)
{
    const dc_tap *tap = dc_pass_tap(p);
    int rows = dc_pass_rows(p, tap);
    EACH_RANK (rank, p) {
        dc_span held = rank->taps[p->tap].shard.held;
        float *picked = dc_buffer_reserve(rank->device, &rank->inputs[buffer],
                                          sizeof(float) * rows * held.count);
        DC_RUN(rank->device, copy, .out = picked, .x = tensors[rank->index] + held.first,
               .rows = rows, .width = held.count, .out_stride = held.count, .x_stride = tap->width);
        tensors[rank->index] = picked;
    }
}

/* A matmul needs all columns of its input, unless ranks sum their shares. Another op needs them if
 * every rank has all of its result, and is otherwise sharded as its input is, except that a sum
 * may have a term of which each rank has all. */
static void fetch_input(float **tensors, const dc_pass *p, int i)
{
    const dc_tap *tap = dc_pass_tap(p), *input = &p->graph->taps.at[tap->inputs[i]];
    dc_shard shard = p->ranks[0].taps[p->tap].shard;
    if (tap->op == DC_OP_MATMUL ? !shard.summed : shard.replicated)
        gather(tensors, p, tap->inputs[i], p->sharding.n_ranks, i);
    else
        EACH_RANK (rank, p)
            tensors[rank->index] = dc_rank_tensor(rank, tap->inputs[i]);
    if (tap->op == DC_OP_ADD && p->sharding.n_ranks > 1 && !shard.replicated &&
        p->ranks[0].taps[tap->inputs[i]].shard.replicated)
        pick_columns(tensors, p, i);
    if (dc_tap_is_output(tap) && !dc_tap_is_output(input)) pick_outputs(tensors, p, input->width);
}

static void compute_tap(dc_pass *p)
{
    const dc_tap *tap = dc_pass_tap(p);
    size_t rows = dc_pass_rows(p, tap);
    float *inputs[DC_MAX_INPUTS][DC_MAX_RANKS], *results[DC_MAX_RANKS];
    int n_inputs = 0;
    for (; n_inputs < DC_MAX_INPUTS && tap->inputs[n_inputs] >= 0; n_inputs++)
        fetch_input(inputs[n_inputs], p, n_inputs);
    EACH_RANK (rank, p) {
        const dc_rank_tap *own = &rank->taps[p->tap];
        const float *own_inputs[DC_MAX_INPUTS] = { NULL };
        for (int i = 0; i < n_inputs; i++)
            own_inputs[i] = inputs[i][rank->index];
        results[rank->index] =
            dc_buffer_reserve(rank->device, &rank->buffers.at[own->buffer],
                              sizeof(float) * rows * tap->n_parts * own->shard.held.count);
        dc_ranks_fork(p, rank);
        *dc_pass_plan(p, p->tap, rank->index) = dc_dispatch(p, rank, own_inputs);
    }
    dc_ranks_join(p);
    if (p->ranks[0].taps[p->tap].shard.summed) {
        dc_record_parts(p);
        p->comm->calls->all_reduce(p->comm, results, rows * tap->width, p->numerics.dtype);
    }
    dc_record_tap(p);
}

/* Gathers the logits on rank 0, and finds the top of each row there. */
static void find_tops(dc_pass *p)
{
    float *wholes[DC_MAX_RANKS] = { NULL };
    int rows = p->batch->outputs.n;
    gather(wholes, p, p->tap, 1, 0);
    p->logits = wholes[0];
    p->vocab = dc_pass_tap(p)->width;
    if (!dc_comm_leads(p->comm)) return;
    dc_rank *first = p->ranks;
    dc_top *tops = dc_buffer_reserve(first->device, &first->tops, rows * sizeof *tops);
    DC_RUN(first->device, top, .out = tops, .logits = p->logits, .rows = rows, .width = p->vocab);
}

dc_status dc_pass_run(dc_pass *p, const dc_batch *batch, dc_error *err)
{
    p->batch = batch;
    dc_dispatch_upload_batch(p);
    dc_record_begin(p);
    for (p->tap = 0; p->tap < p->graph->taps.n; p->tap++) {
        const dc_tap *tap = dc_pass_tap(p);
        if (tap->roles & DC_ROLE_SAMPLER || !dc_pass_rows(p, tap)) continue;
        compute_tap(p);
        if (tap->roles & DC_ROLE_LOGITS) find_tops(p);
    }
    DC_TRY(p->comm->calls->wait(p->comm, err));

    dc_record_collect(p);
    p->tops = dc_resize(p->tops, batch->outputs.n, sizeof(dc_top));
    dc_comm_publish(p->comm, p->tops, p->ranks[0].tops.memory, 0,
                    batch->outputs.n * sizeof(dc_top));
    return p->comm->calls->wait(p->comm, err);
}

void dc_pass_read_logits(float *out, const dc_pass *p, int output)
{
    size_t size = p->vocab * sizeof *out;
    dc_comm_publish(p->comm, out, p->logits, output * size, size);
}

void dc_pass_release(dc_pass *p)
{
    for (int r = 0; r < p->sharding.n_ranks; r++)
        dc_rank_release(&p->ranks[r], p->graph);
    free(p->ranks);
    free(p->plans);
    free(p->fingerprints);
    free(p->lines);
    free(p->tops);
    free(p->anomalies.at);
}
