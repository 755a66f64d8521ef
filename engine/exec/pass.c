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
    if (tap->op == DC_OP_ADD && !tap->add.n_experts && p->sharding.n_ranks > 1 &&
        !shard.replicated && p->ranks[0].taps[tap->inputs[i]].shard.replicated)
        pick_columns(tensors, p, i);
    if (dc_tap_is_output(tap) && !dc_tap_is_output(input)) pick_outputs(tensors, p, input->width);
}

static void queue_tap(dc_pass *p, bool has_siblings)
{
    const dc_tap *tap = dc_pass_tap(p);
    size_t rows = dc_pass_rows(p, tap);
    float *inputs[DC_MAX_INPUTS][DC_MAX_RANKS];
    int n_inputs = 0;
    for (; n_inputs < DC_MAX_INPUTS && tap->inputs[n_inputs] >= 0; n_inputs++)
        fetch_input(inputs[n_inputs], p, n_inputs);
    EACH_RANK (rank, p) {
        const dc_rank_tap *own = &rank->taps[p->tap];
        const float *own_inputs[DC_MAX_INPUTS] = { NULL };
        for (int i = 0; i < n_inputs; i++)
            own_inputs[i] = inputs[i][rank->index];
        dc_buffer_reserve(rank->device, &rank->buffers.at[own->buffer],
                          sizeof(float) * rows * tap->n_parts * own->shard.held.count);
        dc_ranks_fork(p, rank);
        if (has_siblings) dc_device_fork(rank->device);
        *dc_pass_plan(p, p->tap, rank->index) = dc_dispatch(p, rank, own_inputs);
    }
}

static void all_reduce(dc_pass *p)
{
    const dc_tap *tap = dc_pass_tap(p);
    float *parts[DC_MAX_RANKS];
    EACH_RANK (rank, p)
        parts[rank->index] = dc_rank_tensor(rank, p->tap);
    dc_record_parts(p);
    p->comm->calls->all_reduce(p->comm, parts, (size_t)dc_pass_rows(p, tap) * tap->width,
                               p->numerics.dtype);
}

/* Tensor cores read 16 bits. If the next tap gives them this one as it lies, it is packed now,
 * while the kernel that makes it can still do that too. */
static void narrow_for_next_tap(const dc_pass *p)
{
    const dc_tap *tap = dc_pass_tap(p), *next = tap + 1;
    if (!p->fuses || !p->numerics.tensor_cores || p->vendor_matmul) return;
    if (next->op != DC_OP_MATMUL || next->inputs[0] != p->tap) return;
    if (dc_tap_is_output(next) != dc_tap_is_output(tap)) return; /* it gets a copy of some rows */
    EACH_RANK (rank, p) {
        int width = rank->taps[p->tap].shard.held.count * tap->n_parts;
        if (width < tap->width && !rank->taps[p->tap + 1].shard.summed) continue;
        dc_device_narrow(rank->device, &rank->narrow, dc_rank_tensor(rank, p->tap),
                         (size_t)dc_pass_rows(p, tap) * width, p->numerics.dtype);
        rank->narrowed = tap;
    }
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
    DC_RUN(first->device, top, .out = first->results.memory, .logits = p->logits, .rows = rows,
           .width = p->vocab);
}

/* All that their kernels may fuse is queued before anybody is shown a tap, which waits for them. So
 * an audit or a capture sees the kernels of a plain run. */
static void compute_siblings(dc_pass *p, int first, int end)
{
    for (p->tap = first; p->tap < end; p->tap++)
        queue_tap(p, end - first > 1);
    dc_ranks_join(p);
    for (p->tap = first; p->tap < end; p->tap++) {
        if (p->ranks[0].taps[p->tap].shard.summed) all_reduce(p);
        dc_record_tap(p);
        narrow_for_next_tap(p);
    }
    for (p->tap = first; p->tap < end; p->tap++) {
        dc_record_show(p);
        if (dc_pass_tap(p)->roles & DC_ROLE_LOGITS) find_tops(p);
    }
}

dc_status dc_pass_run(dc_pass *p, const dc_batch *batch, dc_error *err)
{
    p->batch = batch;
    dc_dispatch_upload_batch(p);
    dc_record_begin(p);
    for (int first = 0, end; first < p->graph->taps.n; first = end) {
        const dc_tap *tap = &p->graph->taps.at[first];
        end = p->fuses ? dc_siblings_end(p->graph, first) : first + 1;
        if (!(tap->roles & DC_ROLE_SAMPLER) && dc_pass_rows(p, tap))
            compute_siblings(p, first, end);
    }
    /* A download waits too, but without the limit that a collective needs. */
    if (p->comm->n_ranks > 1 || p->comm->world) DC_TRY(p->comm->calls->wait(p->comm, err));
    dc_record_collect(p);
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
