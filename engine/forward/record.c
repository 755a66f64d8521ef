#include "engine/forward/record.h"

#include "engine/forward/ranks.h"
#include "kernels/fingerprint.h"

#include <string.h>

int dc_record_rows(const dc_pass *p, const dc_tap *tap)
{
    return dc_tap_is_output(tap->kind) ? p->batch->outputs.n : p->batch->tokens.n;
}

/* A rank's sums are [tap][row], followed by one for each tap's order. */
static size_t n_fingerprints(const dc_pass *p)
{
    return (size_t)p->model->taps.n * p->batch->tokens.n;
}

static size_t sums_size(const dc_pass *p)
{
    return (n_fingerprints(p) + p->model->taps.n) * sizeof(dc_row_sums);
}

void dc_record_begin(dc_pass *p)
{
    p->tap = -1;
    p->anomalies.n = 0;
    if (!p->recording) return;
    EACH_RANK (rank, p)
        dc_device_fill(rank->device,
                       dc_buffer_reserve(rank->device, &rank->fingerprints, sums_size(p)), 0,
                       sums_size(p));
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

static owned_part owned_by(const dc_pass *p, const dc_rank *rank, int part)
{
    const dc_tap *tap = &p->model->taps.at[p->tap];
    dc_shard shard = rank->taps[p->tap].shard;
    dc_span own = shard.replicated ? shard.held : shard.owned;
    return (owned_part){ part * shard.held.count + own.first - shard.held.first,
                         shard.held.count * tap->n_parts,
                         { part * dc_tap_part_width(tap) + own.first, own.count } };
}

void dc_record_download_columns(float *whole, const dc_pass *p, const dc_rank *rank,
                                dc_span columns)
{
    const dc_tap *tap = &p->model->taps.at[p->tap];
    dc_span held = rank->taps[p->tap].shard.held;
    size_t n = columns.count ? (size_t)dc_record_rows(p, tap) * tap->n_parts : 0;
    float *shard = dc_alloc(n * held.count, sizeof *shard);
    dc_comm_fetch(p->comm, rank->index, shard, rank->tensors[tap->kind], 0,
                  n * held.count * sizeof *shard);
    for (size_t i = 0; i < n; i++)
        memcpy(whole + i * dc_tap_part_width(tap) + columns.first,
               shard + i * held.count + columns.first - held.first, columns.count * sizeof *shard);
    free(shard);
}

float *dc_record_download(const dc_pass *p)
{
    const dc_tap *tap = &p->model->taps.at[p->tap];
    float *whole = dc_alloc((size_t)dc_record_rows(p, tap) * tap->width, sizeof *whole);
    EACH_RANK_ANYWHERE (rank, p)
        dc_record_download_columns(whole, p, rank, rank->taps[p->tap].shard.owned);
    return whole;
}

/* A download waits without a limit, so a collective that hangs must be found first. */
static bool has_finished(dc_pass *p)
{
    dc_error kept_by_the_device;
    return p->comm->calls->wait(p->comm, &kept_by_the_device) == DC_OK;
}

/* A rank's plans are its own choice, or its library's, so the leader has to be told. */
static void report_plans(dc_pass *p, dc_span taps)
{
    if (!p->comm->world) return;
    size_t n_ranks = p->sharding.n_ranks;
    dc_plan *plans = p->plans + taps.first * n_ranks, *own = dc_alloc(taps.count, sizeof *own);
    EACH_RANK_ANYWHERE (rank, p) {
        for (int i = 0; i < taps.count; i++)
            own[i] = plans[i * n_ranks + rank->index];
        dc_comm_report(p->comm, rank->index, own, taps.count * sizeof *own);
        for (int i = 0; i < taps.count; i++)
            plans[i * n_ranks + rank->index] = own[i];
    }
    free(own);
}

void dc_record_parts(dc_pass *p)
{
    if (p->inspector.parts && has_finished(p)) p->inspector.parts(p->inspector.context);
}

static bool is_wanted(const dc_pass *p, int tap)
{
    return p->observer.wants && p->observer.wants(p->observer.context, tap);
}

/* A tap's parts add to the same sums, so they go in turn. */
static void fingerprint_part(dc_pass *p, const dc_tap *tap, int index)
{
    EACH_MAKER (rank, p) {
        owned_part part = owned_by(p, rank, index);
        if (part.columns.count == 0) continue;
        DC_RUN(rank->device, fingerprint,
               .sums =
                   (dc_row_sums *)rank->fingerprints.memory + (size_t)p->tap * p->batch->tokens.n,
               .x = rank->tensors[tap->kind] + part.offset,
               .keys = rank->tables.fingerprint_keys + part.columns.first,
               .rows = dc_record_rows(p, tap), .width = part.columns.count, .stride = part.stride);
    }
    dc_ranks_join(p);
}

dc_tap_kind dc_record_tap(dc_pass *p)
{
    const dc_tap *tap = &p->model->taps.at[p->tap];
    int rows = dc_record_rows(p, tap);
    dc_ranks_join(p);
    EACH_RANK (rank, p)
        *dc_record_plan(p, rank) = *dc_record_plan(p, &p->ranks[rank->taps[p->tap].source]);
    for (int i = 0; p->recording && i < tap->n_parts; i++)
        fingerprint_part(p, tap, i);
    if (is_wanted(p, p->tap) && has_finished(p)) {
        float *whole = dc_record_download(p);
        p->observer.see(p->observer.context, p->tap, whole, 0, rows);
        free(whole);
    }
    if (p->inspector.tap && has_finished(p)) {
        report_plans(p, (dc_span){ p->tap, 1 });
        p->inspector.tap(p->inspector.context);
    }
    return tap->kind;
}

void dc_record_order(dc_pass *p, const dc_rank *rank, const float *order, int n)
{
    if (p->recording)
        DC_RUN(rank->device, fingerprint,
               .sums = (dc_row_sums *)rank->fingerprints.memory + n_fingerprints(p) + p->tap,
               .x = order, .keys = rank->tables.fingerprint_keys, .rows = 1, .width = n);
}

/* `firsts` is [row][kind]. */
static void note(dc_anomaly *firsts, dc_anomaly found)
{
    dc_anomaly *first = &firsts[2 * found.row + found.kind];
    if (found.tap < first->tap) *first = found;
}

static void add_rank(dc_pass *p, const dc_rank *rank, const dc_row_sums *sums, dc_anomaly *firsts)
{
    int n_rows = p->batch->tokens.n;
    for (int tap = 0; tap < p->model->taps.n; tap++) {
        if (rank->taps[tap].source != rank->index) continue;
        bool is_copy = rank->index > 0 && rank->taps[tap].shard.replicated,
             is_output = dc_tap_is_output(p->model->taps.at[tap].kind);
        for (int i = 0; i < dc_record_rows(p, &p->model->taps.at[tap]); i++) {
            size_t at = (size_t)tap * n_rows + i;
            int row = is_output ? p->batch->outputs.at[i] : i;
            if (!is_copy) p->fingerprints[at] += sums[at].fingerprint;
            if (is_copy && p->fingerprints[at] != sums[at].fingerprint)
                note(firsts, (dc_anomaly){ DC_RANKS_DISAGREE, tap, rank->index, row });
            if (sums[at].n_not_finite)
                note(firsts, (dc_anomaly){ DC_NOT_FINITE, tap, rank->index, row });
        }
        uint64_t order = sums[n_fingerprints(p) + tap].fingerprint;
        if (order) p->plans[tap * p->sharding.n_ranks + rank->index].order = (int)(order >> 33) | 1;
    }
}

void dc_record_collect(dc_pass *p)
{
    if (!p->recording) return;
    int n_firsts = 2 * p->batch->tokens.n;
    free(p->fingerprints);
    p->fingerprints = dc_alloc(n_fingerprints(p), sizeof(uint64_t));
    dc_row_sums *sums = dc_alloc(sums_size(p), 1);
    dc_anomaly *firsts = dc_alloc(n_firsts, sizeof *firsts);
    for (int i = 0; i < n_firsts; i++)
        firsts[i].tap = p->model->taps.n;
    report_plans(p, (dc_span){ 0, p->model->taps.n });
    EACH_RANK_ANYWHERE (rank, p) {
        dc_comm_fetch(p->comm, rank->index, sums, rank->fingerprints.memory, 0, sums_size(p));
        if (dc_comm_leads(p->comm)) add_rank(p, rank, sums, firsts);
    }
    for (int i = 0; i < n_firsts; i++)
        if (firsts[i].tap < p->model->taps.n) DC_PUSH(p->anomalies, firsts[i]);
    free(firsts);
    free(sums);
}

bool dc_pass_wants_scores(const dc_pass *p)
{
    return p->inspector.tap || is_wanted(p, p->model->taps.n - 2);
}

static void record_on_host(dc_pass *p, int tap, dc_op op, int output, const float *row)
{
    size_t at = (size_t)tap * p->batch->tokens.n + output;
    p->tap = tap;
    EACH_RANK_ANYWHERE (rank, p)
        *dc_record_plan(p, rank) =
            dc_plan_fixed(op, (dc_numerics){ 0, DC_FP32 }, p->batch->outputs.n);
    if (p->recording)
        p->fingerprints[at] = row ? dc_fingerprint(row, p->model->taps.at[tap].width)
                                  : p->fingerprints[at - p->batch->tokens.n];
    if (row && is_wanted(p, tap)) p->observer.see(p->observer.context, tap, row, output, 1);
}

void dc_pass_record_choice(dc_pass *p, int output, const float *scores, int token)
{
    record_on_host(p, p->model->taps.n - 2, DC_OP_SCORES, output, scores);
    record_on_host(p, p->model->taps.n - 1, DC_OP_SAMPLE, output, &(float){ (float)token });
}
