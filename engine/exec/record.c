#include "engine/exec/record.h"

#include "engine/exec/dispatch.h"
#include "engine/exec/ranks.h"
#include "kernels/fingerprint.h"

#include <string.h>

/* What a rank holds of a tap falls into three spans, which may be empty. */
typedef enum {
    BORROWED, /* an earlier rank owns these columns */
    ALONE,
    COPIED, /* it owns them, and later ranks hold them too */
    N_SPANS
} span_kind;

static dc_span span_of(dc_shard shard, span_kind kind)
{
    if (kind == BORROWED)
        return (dc_span){ shard.held.first, shard.held.count - shard.owned.count };
    return kind == COPIED ? shard.copied
                          : (dc_span){ shard.owned.first, shard.owned.count - shard.copied.count };
}

/* A rank's sums are lines with an entry for each row, and then an entry for each tap's order. A tap
 * has one line, or one for each span if some rank has several. */
static void assign_lines(dc_pass *p)
{
    p->lines = dc_alloc(p->graph->taps.n + 1, sizeof *p->lines);
    for (int tap = 0; tap < p->graph->taps.n; tap++) {
        int n_lines = 1;
        EACH_RANK_ANYWHERE (rank, p) {
            int n_spans = 0;
            for (span_kind kind = 0; kind < N_SPANS; kind++)
                n_spans += span_of(rank->taps[tap].shard, kind).count > 0;
            if (n_spans > 1) n_lines = N_SPANS;
        }
        p->lines[tap + 1] = p->lines[tap] + n_lines;
    }
}

static size_t line_at(const dc_pass *p, int tap, span_kind kind)
{
    bool has_several = p->lines[tap + 1] - p->lines[tap] > 1;
    return (size_t)(p->lines[tap] + (has_several ? kind : 0)) * p->batch->tokens.n;
}

static size_t order_at(const dc_pass *p, int tap)
{
    return (size_t)p->lines[p->graph->taps.n] * p->batch->tokens.n + tap;
}

static size_t sums_size(const dc_pass *p)
{
    return order_at(p, p->graph->taps.n) * sizeof(dc_row_sums);
}

static size_t tops_size(const dc_pass *p)
{
    return p->batch->outputs.n * sizeof(dc_top);
}

static size_t results_size(const dc_pass *p)
{
    return tops_size(p) + (p->recording ? sums_size(p) : 0);
}

static dc_row_sums *sums_in(const dc_pass *p, void *results)
{
    return (dc_row_sums *)((char *)results + tops_size(p));
}

void dc_record_begin(dc_pass *p)
{
    p->anomalies.n = 0;
    if (!p->lines) assign_lines(p);
    EACH_RANK (rank, p)
        dc_device_fill(rank->device,
                       dc_buffer_reserve(rank->device, &rank->results, results_size(p)), 0,
                       results_size(p));
}

void dc_record_download_columns(float *whole, const dc_pass *p, const dc_rank *rank,
                                dc_span columns)
{
    const dc_tap *tap = dc_pass_tap(p);
    dc_span held = rank->taps[p->tap].shard.held;
    size_t n = columns.count ? (size_t)dc_pass_rows(p, tap) * tap->n_parts : 0;
    float *shard = dc_alloc(n * held.count, sizeof *shard);
    dc_comm_fetch(p->comm, rank->index, shard, dc_rank_tensor(rank, p->tap), 0,
                  n * held.count * sizeof *shard);
    for (size_t i = 0; i < n; i++)
        memcpy(whole + i * dc_tap_part_width(tap) + columns.first,
               shard + i * held.count + columns.first - held.first, columns.count * sizeof *shard);
    free(shard);
}

float *dc_record_download(const dc_pass *p)
{
    const dc_tap *tap = dc_pass_tap(p);
    float *whole = dc_alloc((size_t)dc_pass_rows(p, tap) * tap->width, sizeof *whole);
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

/* A cache's tap is its new rows, read back through the page table as attention will read them. */
static void read_back(const dc_pass *p)
{
    EACH_RANK (rank, p) {
        dc_ranks_fork(p, rank);
        DC_RUN(rank->device, kv_read, .out = dc_rank_tensor(rank, p->tap),
               .kv = rank->taps[p->tap].kv, .paging = dc_dispatch_batch(p, rank).paging,
               .rows = p->batch->tokens.n);
    }
    dc_ranks_join(p);
}

/* A tap's parts add to the same sums, so they go in turn; or as one, where a span has them all. */
static void fingerprint_part(const dc_pass *p, const dc_tap *tap, int part)
{
    EACH_RANK (rank, p) {
        dc_shard shard = rank->taps[p->tap].shard;
        dc_ranks_fork(p, rank);
        for (span_kind kind = 0; kind < N_SPANS; kind++) {
            dc_span columns = span_of(shard, kind);
            bool is_whole = columns.count == dc_tap_part_width(tap);
            if (columns.count == 0 || (is_whole && part > 0)) continue;
            int offset = part * shard.held.count + columns.first - shard.held.first,
                column = part * dc_tap_part_width(tap) + columns.first;
            DC_RUN(rank->device, fingerprint,
                   .sums = sums_in(p, rank->results.memory) + line_at(p, p->tap, kind),
                   .x = dc_rank_tensor(rank, p->tap) + offset,
                   .keys = rank->fingerprint_keys + column, .rows = dc_pass_rows(p, tap),
                   .width = is_whole ? tap->width : columns.count,
                   .stride = shard.held.count * tap->n_parts);
        }
    }
    dc_ranks_join(p);
}

void dc_record_tap(dc_pass *p)
{
    const dc_tap *tap = dc_pass_tap(p);
    if (p->recording && tap->op == DC_OP_KV_WRITE) read_back(p);
    for (int i = 0; p->recording && i < tap->n_parts; i++)
        fingerprint_part(p, tap, i);
}

static int real_rows(const dc_pass *p, const dc_tap *tap)
{
    return dc_tap_is_output(tap) ? p->batch->outputs.n : dc_batch_real_rows(p->batch);
}

void dc_record_show(dc_pass *p)
{
    if (is_wanted(p, p->tap) && has_finished(p)) {
        float *whole = dc_record_download(p);
        p->observer.see(p->observer.context, p->tap, whole, 0, real_rows(p, dc_pass_tap(p)));
        free(whole);
    }
    if (p->inspector.tap && has_finished(p)) {
        report_plans(p, (dc_span){ p->tap, 1 });
        p->inspector.tap(p->inspector.context);
    }
}

void dc_record_order(const dc_pass *p, const dc_rank *rank, const float *order, int n)
{
    if (p->recording)
        DC_RUN(rank->device, fingerprint,
               .sums = sums_in(p, rank->results.memory) + order_at(p, p->tap), .x = order,
               .keys = rank->fingerprint_keys, .rows = 1, .width = n);
}

/* What the leader keeps while it goes through the ranks in order. */
typedef struct {
    dc_anomaly *firsts; /* [row][kind] */
    uint64_t *copied;   /* [tap][row]: of the latest copied span, which is the one borrowed next */
    int *owners;        /* of that span, by tap */
} collection;

static void note(const collection *c, dc_anomaly found)
{
    dc_anomaly *first = &c->firsts[2 * found.row + found.kind];
    if (found.tap < first->tap) *first = found;
}

/* A vendor's library may sum a column otherwise when it is asked for other columns beside it. */
static bool must_agree(const dc_pass *p, int tap, const dc_rank *a, const dc_rank *b)
{
    dc_span x = a->taps[tap].shard.held, y = b->taps[tap].shard.held;
    return !p->vendor_matmul || (x.first == y.first && x.count == y.count);
}

static void add_span(dc_pass *p, const collection *c, const dc_rank *rank, int tap, span_kind kind,
                     const dc_row_sums *sums)
{
    const dc_tap *t = &p->graph->taps.at[tap];
    bool compares = kind == BORROWED && must_agree(p, tap, rank, &p->ranks[c->owners[tap]]);
    if (kind == COPIED) c->owners[tap] = rank->index;
    for (int i = 0, n = real_rows(p, t); i < n; i++) {
        size_t at = (size_t)tap * p->batch->tokens.n + i;
        int row = dc_tap_is_output(t) ? p->batch->outputs.at[i] : i;
        if (kind != BORROWED) p->fingerprints[at] += sums[i].fingerprint;
        if (kind == COPIED) c->copied[at] = sums[i].fingerprint;
        if (compares && c->copied[at] != sums[i].fingerprint)
            note(c, (dc_anomaly){ DC_RANKS_DISAGREE, tap, rank->index, row });
        if (sums[i].n_not_finite) note(c, (dc_anomaly){ DC_NOT_FINITE, tap, rank->index, row });
    }
}

static void add_rank(dc_pass *p, const collection *c, const dc_rank *rank, const dc_row_sums *sums)
{
    for (int tap = 0; tap < p->graph->taps.n; tap++) {
        for (span_kind kind = 0; kind < N_SPANS; kind++)
            if (span_of(rank->taps[tap].shard, kind).count)
                add_span(p, c, rank, tap, kind, sums + line_at(p, tap, kind));
        uint64_t order = sums[order_at(p, tap)].fingerprint;
        if (order) dc_pass_plan(p, tap, rank->index)->order = (int)(order >> 33) | 1;
    }
}

/* Fetches a rank's results for the leader, which keeps the tops of rank 0. */
static void fetch_results(void *results, dc_pass *p, const dc_rank *rank)
{
    dc_comm_fetch(p->comm, rank->index, results, rank->results.memory, 0, results_size(p));
    if (rank->index == 0 && tops_size(p)) memcpy(p->tops, results, tops_size(p));
}

static void collect_sums(void *results, dc_pass *p)
{
    int n_taps = p->graph->taps.n, n_firsts = 2 * p->batch->tokens.n;
    size_t n_fingerprints = (size_t)n_taps * p->batch->tokens.n;
    free(p->fingerprints);
    p->fingerprints = dc_alloc(n_fingerprints, sizeof(uint64_t));
    collection c = { dc_alloc(n_firsts, sizeof(dc_anomaly)),
                     dc_alloc(n_fingerprints, sizeof(uint64_t)), dc_alloc(n_taps, sizeof(int)) };
    for (int i = 0; i < n_firsts; i++)
        c.firsts[i].tap = n_taps;
    report_plans(p, (dc_span){ 0, n_taps });
    EACH_RANK_ANYWHERE (rank, p) {
        fetch_results(results, p, rank);
        if (dc_comm_leads(p->comm)) add_rank(p, &c, rank, sums_in(p, results));
    }
    for (int i = 0; i < n_firsts; i++)
        if (c.firsts[i].tap < n_taps) DC_PUSH(p->anomalies, c.firsts[i]);
    free(c.firsts);
    free(c.copied);
    free(c.owners);
}

void dc_record_collect(dc_pass *p)
{
    void *results = dc_alloc(results_size(p), 1);
    p->tops = dc_resize(p->tops, p->batch->outputs.n, sizeof(dc_top));
    if (p->recording)
        collect_sums(results, p);
    else
        fetch_results(results, p, p->ranks);
    dc_comm_share(p->comm, p->tops, tops_size(p));
    free(results);
}

void dc_record_host_row(dc_pass *p, int index, int output, const float *row)
{
    const dc_tap *tap = &p->graph->taps.at[index];
    size_t n_rows = p->batch->tokens.n;
    p->tap = index;
    EACH_RANK_ANYWHERE (rank, p)
        *dc_pass_plan(p, index, rank->index) =
            dc_plan_fixed(tap->op, (dc_numerics){ 0, tap->dtype }, p->batch->outputs.n);
    if (p->recording)
        p->fingerprints[index * n_rows + output] =
            row ? dc_fingerprint(row, tap->width)
                : p->fingerprints[tap->inputs[0] * n_rows + output];

    bool is_observed = is_wanted(p, index);
    float *logits = NULL;
    if (!row && (is_observed || p->inspector.host_row)) {
        row = logits = dc_alloc(tap->width, sizeof *logits);
        dc_pass_read_logits(logits, p, output);
    }
    if (is_observed) p->observer.see(p->observer.context, index, row, output, 1);
    if (p->inspector.host_row) p->inspector.host_row(p->inspector.context, output, row);
    free(logits);
}
