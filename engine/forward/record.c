#include "engine/forward/record.h"

#include "engine/forward/dispatch.h"
#include "kernels/fingerprint.h"

#include <string.h>

int dc_record_rows(const dc_pass *p, const dc_tap *tap)
{
    return dc_tap_is_output(tap->kind) ? p->batch->outputs.n : p->batch->tokens.n;
}

static size_t n_fingerprints(const dc_pass *p)
{
    return (size_t)p->model->taps.n * p->batch->tokens.n;
}

void dc_record_begin(dc_pass *p)
{
    p->tap = -1;
    if (!p->recording) return;
    size_t size = n_fingerprints(p) * sizeof(uint64_t);
    EACH_RANK (rank, p)
        dc_device_fill(rank->device, dc_buffer_reserve(rank->device, &rank->fingerprints, size), 0,
                       size);
}

dc_plan *dc_record_plan(dc_pass *p, const dc_rank *rank)
{
    return &p->plans[p->tap * p->sharding.n_ranks + rank->index];
}

/* Where the columns that a rank owns lie in its buffer, and in the whole tap. */
typedef struct {
    int offset, stride;
    dc_span columns;
} owned_part;

static owned_part owned_by(const dc_pass *p, const dc_rank *rank, int half)
{
    const dc_tap *tap = &p->model->taps.at[p->tap];
    dc_shard shard = rank->taps[p->tap].shard;
    return (owned_part){ half * shard.held.count + shard.owned.first - shard.held.first,
                         shard.held.count * dc_tap_halves(tap),
                         { half * tap->width / 2 + shard.owned.first, shard.owned.count } };
}

static void show_to_observer(dc_pass *p, const dc_tap *tap, size_t rows)
{
    dc_error kept_by_the_device;
    if (p->comm->calls->wait(p->comm, &kept_by_the_device) != DC_OK) return;
    float *whole = dc_alloc(rows * tap->width, sizeof(float)),
          *held = dc_alloc(rows * tap->width, sizeof(float));
    EACH_RANK (rank, p) {
        dc_device_download(rank->device, held, rank->shards[tap->kind].memory,
                           rows * owned_by(p, rank, 0).stride * sizeof(float));
        for (int half = 0; half < dc_tap_halves(tap); half++) {
            owned_part part = owned_by(p, rank, half);
            for (size_t r = 0; r < rows; r++)
                memcpy(whole + r * tap->width + part.columns.first,
                       held + r * part.stride + part.offset, part.columns.count * sizeof(float));
        }
    }
    p->observer.see(p->observer.context, p->tap, whole);
    free(held);
    free(whole);
}

static bool is_wanted(const dc_pass *p)
{
    return p->observer.wants && p->observer.wants(p->observer.context, p->tap);
}

dc_tap_kind dc_record_tap(dc_pass *p)
{
    const dc_tap *tap = &p->model->taps.at[p->tap];
    int rows = dc_record_rows(p, tap);
    EACH_RANK (rank, p) {
        for (int half = 0; p->recording && half < dc_tap_halves(tap); half++) {
            owned_part part = owned_by(p, rank, half);
            if (part.columns.count == 0) continue;
            DC_RUN(rank->device, fingerprint,
                   .sums =
                       (uint64_t *)rank->fingerprints.memory + (size_t)p->tap * p->batch->tokens.n,
                   .x = (const float *)rank->shards[tap->kind].memory + part.offset,
                   .keys = rank->tables.fingerprint_keys + part.columns.first, .rows = rows,
                   .width = part.columns.count, .stride = part.stride);
        }
    }
    if (is_wanted(p)) show_to_observer(p, tap, rows);
    return tap->kind;
}

void dc_record_collect(dc_pass *p)
{
    if (!p->recording) return;
    size_t n = n_fingerprints(p);
    free(p->fingerprints);
    p->fingerprints = dc_alloc(n, sizeof(uint64_t));
    uint64_t *sums = dc_alloc(n, sizeof *sums);
    EACH_RANK (rank, p) {
        dc_device_download(rank->device, sums, rank->fingerprints.memory, n * sizeof *sums);
        for (size_t i = 0; i < n; i++)
            p->fingerprints[i] += sums[i];
    }
    free(sums);
}

void dc_pass_record_tokens(dc_pass *p, const int *tokens)
{
    int n = p->batch->outputs.n;
    p->tap = p->model->taps.n - 1;
    EACH_RANK (rank, p)
        *dc_record_plan(p, rank) = dc_plan_fixed(DC_OP_SAMPLE, p->numerics, n);
    float *values = dc_alloc(n, sizeof *values);
    for (int i = 0; i < n; i++) {
        values[i] = (float)tokens[i];
        if (p->recording)
            p->fingerprints[(size_t)p->tap * p->batch->tokens.n + i] =
                dc_fingerprint(&values[i], 1);
    }
    if (is_wanted(p)) p->observer.see(p->observer.context, p->tap, values);
    free(values);
}
