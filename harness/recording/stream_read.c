#include "audit/stats.h"
#include "base/file.h"
#include "base/json.h"
#include "graph/names.h"
#include "harness/recording/stream.h"
#include "kernels/collectives.h"
#include "kernels/formats.h"

#include <string.h>

enum { HEADER_SIZE = 16, MAX_WIDTH = 1 << 26, MAX_ROWS = 1 << 24, MAX_LAYERS = 4096 };

/* One version of one position. */
typedef struct {
    const dc_row_record *row;
    dc_scan_history scan;
    int step;             /* its index in `steps` */
    int next;             /* 1 + the index of the next version in `later`, or 0 */
    const float **values; /* by tap, or NULL */
} entry;

typedef DC_LIST(entry) entries;

typedef struct {
    entries positions;
    dc_ints tokens;
    int n_steps_before; /* 1 + the index of the latest that it had a row in */
} request;

typedef struct {
    const dc_step_record *record;
    int n_rows, n_requests;
} step_summary;

struct dc_recording {
    dc_mapping mapping;
    json_t *header;
    dc_graph graph;
    dc_dtype dtype;
    int n_ranks;
    DC_LIST(request) requests;
    dc_ints numbers; /* of those, by track; or empty for their own */
    DC_LIST(step_summary) steps;
    entries later;
    DC_LIST(const float **) values; /* that entries borrow */

    /* While it is indexed: */
    dc_scan_history scan; /* the latest */
    entries pending;      /* the values of the step's rows, which come before those */
    entries slots;        /* the row that was last written to each slot of the KV cache */
};

/* No index can be larger than the file, which keeps a damaged one from taking all memory. */
static bool is_index(const dc_recording *r, int value)
{
    return value >= 0 && (size_t)value < r->mapping.size;
}

static entry *entry_at(entries *list, int index)
{
    while (list->n <= index)
        DC_PUSH(*list, (entry){ 0 });
    return &list->at[index];
}

static request *request_at(dc_recording *r, int index)
{
    while (r->requests.n <= index)
        DC_PUSH(r->requests, (request){ 0 });
    return &r->requests.at[index];
}

/* A request's positions have no gaps. */
static bool add_version(dc_recording *r, int index, int position, entry e)
{
    request *q = request_at(r, index);
    if (!e.row || position > q->tokens.n) return false;
    if (position == q->tokens.n) DC_PUSH(q->tokens, e.row->token);
    entry *last = entry_at(&q->positions, position);
    while (last->next)
        last = &r->later.at[last->next - 1];
    if (!last->row) *last = e;
    if (last->row == e.row) return true;
    last->next = r->later.n + 1;
    DC_PUSH(r->later, e);
    return true;
}

static bool read_graph(dc_recording *r, const char *text, size_t size)
{
    json_t *json = r->header = json_loadb(text, size, 0, NULL), *item;
    int dtype = dc_dtype_by_name(dc_json_string(json, "dtype"));
    r->dtype = DC_MAX(dtype, 0);
    r->n_ranks = dc_json_int(json, "ranks");
    bool is_valid = dtype >= 0 && r->n_ranks >= 0 && r->n_ranks <= DC_MAX_RANKS;
    size_t i;
    json_array_foreach (dc_json_at(json, "taps"), i, item) {
        dc_tap tap;
        dc_tap_of_name(&tap, dc_json_string(item, "name"));
        int op = dc_name_index(dc_op_names, dc_json_string(item, "op"));
        if (op >= 0) tap.op = op;
        if (dc_json_at(item, "roles")) tap.roles = dc_json_int(item, "roles");
        if (dc_json_at(item, "layer")) tap.layer = DC_MIN(dc_json_int(item, "layer"), MAX_LAYERS);
        if (dc_json_bool(item, "fp32")) tap.dtype = DC_FP32;
        tap.width = dc_json_int(item, "width");
        is_valid &=
            tap.width > 0 && tap.width < MAX_WIDTH && dc_graph_find(&r->graph, tap.name) < 0;
        dc_graph_add(&r->graph, tap);
    }
    return is_valid && r->graph.taps.n;
}

static bool is_plan(const dc_plan *p)
{
    return p->op >= 0 && p->op < DC_N_OPS && p->dtype >= 0 && p->dtype < DC_N_DTYPES &&
           p->partial >= 0 && p->partial < DC_N_DTYPES && p->tensor_cores >= 0 &&
           p->tensor_cores < DC_N_FAMILIES && p->reduction >= 0 && p->reduction <= DC_REDUCE_MPI &&
           p->form >= 0 && p->form <= DC_CHUNKED;
}

static bool read_step(dc_recording *r, const dc_step_record *step, size_t size)
{
    size_t n = (size_t)r->graph.taps.n * r->n_ranks;
    if (size < sizeof *step || !is_index(r, step->n_plans) ||
        size != sizeof *step + step->n_plans * sizeof(dc_plan) + n * sizeof(uint16_t))
        return false;
    const dc_plan *plans = (const dc_plan *)(step + 1);
    const uint16_t *indices = (const uint16_t *)(plans + step->n_plans);
    for (size_t i = 0; i < n; i++)
        if (indices[i] >= step->n_plans || !is_plan(&plans[indices[i]])) return false;
    DC_PUSH(r->steps, (step_summary){ step });
    return true;
}

static bool read_row(dc_recording *r, const dc_row_record *row, size_t size)
{
    if (size != sizeof *row + r->graph.taps.n * sizeof(uint64_t) || !r->steps.n ||
        !is_index(r, DC_MAX(row->request, 0)) || !is_index(r, row->position) ||
        !is_index(r, DC_MAX(row->slot, 0)) || row->row < 0 || row->position < r->scan.start)
        return false;
    entry e = { row, r->scan, r->steps.n - 1 };
    r->steps.at[e.step].n_rows++;
    if (row->request >= 0) {
        request *q = request_at(r, row->request);
        r->steps.at[e.step].n_requests += q->n_steps_before != r->steps.n;
        q->n_steps_before = r->steps.n;
    }
    if (row->row < r->pending.n) {
        e.values = r->pending.at[row->row].values;
        r->pending.at[row->row].values = NULL;
    }
    if (row->slot >= 0) *entry_at(&r->slots, row->slot) = e;
    return row->request < 0 || add_version(r, row->request, row->position, e);
}

static bool read_span(dc_recording *r, dc_record_type type, const dc_span_record *span, size_t size)
{
    if (size != sizeof *span || !is_index(r, span->request) || !is_index(r, span->position) ||
        !is_index(r, span->slot) || span->count > r->slots.n - span->slot)
        return false;
    request *q = request_at(r, span->request);
    if (type == DC_RECORD_RETRACT)
        q->positions.n = q->tokens.n = DC_MIN(q->tokens.n, span->position);
    for (int i = 0; type == DC_RECORD_INHERIT && i < span->count; i++)
        if (!add_version(r, span->request, span->position + i,
                         *entry_at(&r->slots, span->slot + i)))
            return false;
    return true;
}

static bool is_tap(const dc_recording *r, int tap)
{
    return tap >= 0 && tap < r->graph.taps.n;
}

static bool read_values(dc_recording *r, const dc_values_record *at, size_t size)
{
    if (size < sizeof *at || !is_tap(r, at->tap) || at->row < 0 || at->row >= MAX_ROWS ||
        size != sizeof *at + r->graph.taps.at[at->tap].width * sizeof(float))
        return false;
    entry *e = entry_at(&r->pending, at->row);
    if (!e->values) DC_PUSH(r->values, e->values = dc_alloc(r->graph.taps.n, sizeof *e->values));
    e->values[at->tap] = (const float *)(at + 1);
    return true;
}

static bool read_anomaly(const dc_recording *r, const dc_anomaly_record *a, size_t size)
{
    return size == sizeof *a && is_tap(r, a->tap) && (a->kind == 0 || a->kind == 1) &&
           a->request >= 0 && a->request < r->requests.n && a->position >= 0 &&
           a->position < r->requests.at[a->request].tokens.n;
}

static bool read_scan(dc_recording *r, const dc_scan_history *scan, size_t size)
{
    if (size != sizeof *scan || scan->start < 0) return false;
    r->scan = *scan;
    return true;
}

static bool is_dump(const dc_dump_record *d, size_t size)
{
    return size >= sizeof *d && memchr(d->topic, 0, sizeof d->topic) &&
           memchr(d->name, 0, sizeof d->name) && d->rows >= 0 && d->width >= 0 &&
           (d->element_size == sizeof(float) || d->element_size == sizeof(double)) &&
           (size_t)d->rows * d->width == (size - sizeof *d) / d->element_size;
}

static bool read_record(dc_recording *r, const dc_record *record)
{
    const void *payload = record + 1;
    if ((record->type == DC_RECORD_GRAPH) != (r->graph.taps.n == 0)) return false;
    switch (record->type) {
    case DC_RECORD_GRAPH: return read_graph(r, payload, record->size);
    case DC_RECORD_STEP: return read_step(r, payload, record->size);
    case DC_RECORD_ROW: return read_row(r, payload, record->size);
    case DC_RECORD_INHERIT:
    case DC_RECORD_RETRACT: return read_span(r, record->type, payload, record->size);
    case DC_RECORD_VALUES: return read_values(r, payload, record->size);
    case DC_RECORD_ANOMALY: return read_anomaly(r, payload, record->size);
    case DC_RECORD_SCAN: return read_scan(r, payload, record->size);
    case DC_RECORD_DUMP: return is_dump(payload, record->size);
    case DC_RECORD_AUDIT: return record->size == 2 * sizeof(dc_audit_stats);
    default: return true;
    }
}

static const dc_record *record_after(const dc_record *record)
{
    return (const dc_record *)((const char *)(record + 1) + DC_ROUND_UP(record->size, 8));
}

static dc_status read_all(dc_recording *r, dc_error *err)
{
    const unsigned char *bytes = r->mapping.bytes;
    size_t size = r->mapping.size / 8 * 8;
    if (size < HEADER_SIZE || memcmp(bytes, DC_STREAM_MAGIC, 8) != 0)
        return dc_fail(err, "this is not a recording");
    if (((const uint64_t *)bytes)[1] != DC_STREAM_VERSION)
        return dc_fail(err, "the recording has another version than this detcheck reads");
    for (size_t at = HEADER_SIZE; size - at >= sizeof(dc_record);) {
        const dc_record *record = (const dc_record *)(bytes + at);
        if (record->size > size - at - sizeof *record) break;
        if (!read_record(r, record))
            return dc_fail(err, "the recording is damaged at byte %zu", at);
        if (record->type == DC_RECORD_END) return DC_OK;
        at = (const unsigned char *)record_after(record) - bytes;
    }
    return dc_fail(err, "the recording is cut short");
}

dc_status dc_recording_open(dc_recording **out, int fd, dc_error *err)
{
    dc_recording *r = dc_alloc(1, sizeof *r);
    dc_status st = dc_file_map_fd(&r->mapping, fd, "the recording", err);
    if (st == DC_OK) st = read_all(r, err);
    free(r->pending.at);
    free(r->slots.at);
    if (st != DC_OK) dc_recording_free(r);
    *out = st == DC_OK ? r : NULL;
    return st;
}

void dc_recording_free(dc_recording *r)
{
    if (!r) return;
    for (int i = 0; i < r->requests.n; i++) {
        free(r->requests.at[i].positions.at);
        free(r->requests.at[i].tokens.at);
    }
    for (int i = 0; i < r->values.n; i++)
        free(r->values.at[i]);
    free(r->values.at);
    free(r->requests.at);
    free(r->numbers.at);
    free(r->steps.at);
    free(r->later.at);
    json_decref(r->header);
    dc_graph_release(&r->graph);
    dc_file_unmap(&r->mapping);
    free(r);
}

static dc_row read_site(const dc_track *track, dc_site site)
{
    const dc_recording *r = track->source;
    const entry *first = &r->requests.at[track->request].positions.at[site.position], *e = first;
    int n_versions = 1;
    for (const entry *v = first; v->next; n_versions++) {
        v = &r->later.at[v->next - 1];
        if (n_versions <= site.version) e = v;
    }

    /* Of another request's row, only the cache's tap is inherited. The other fingerprints tell how
     * it came about. */
    const dc_tap *tap = &r->graph.taps.at[site.tap];
    bool is_output = dc_tap_is_output(tap), is_own = e->row->request == track->request;
    uint64_t fingerprint = ((const uint64_t *)(e->row + 1))[site.tap];
    const step_summary *step = &r->steps.at[e->step];
    dc_row row = { .n_versions = n_versions,
                   .is_inherited = !is_own || step->record->number < 0,
                   .n_step_rows = step->n_rows,
                   .n_step_requests = step->n_requests };
    if ((is_output && (e->row->output < 0 || !is_own)) || (fingerprint == DC_NO_ROW && !r->n_ranks))
        return row;
    row.is_recorded = true;
    row.fingerprint = fingerprint;
    row.values = e->values && (is_own || tap->roles & DC_ROLE_CACHE) ? e->values[site.tap] : NULL;
    row.step = step->record->number;
    row.row = is_output ? e->row->output : e->row->row;
    row.scan = e->scan;
    row.plans = (const dc_plan *)(step->record + 1);
    row.plan_of_rank =
        (const uint16_t *)(row.plans + step->record->n_plans) + (size_t)site.tap * r->n_ranks;
    return row;
}

void dc_recording_renumber(dc_recording *r, dc_ints numbers)
{
    free(r->numbers.at);
    r->numbers = numbers;
}

dc_track dc_recording_track(dc_recording *r, int index)
{
    if (index < r->numbers.n) index = r->numbers.at[index];
    return (dc_track){ .graph = &r->graph,
                       .tokens =
                           index < r->requests.n ? r->requests.at[index].tokens : (dc_ints){ 0 },
                       .n_ranks = r->n_ranks,
                       .dtype = r->dtype,
                       .kv_dtype = -1,
                       .is_sketched = dc_json_bool(r->header, "sketched"),
                       .about = dc_json_at(r->header, "taps"),
                       .read = read_site,
                       .source = r,
                       .request = index };
}

/* A trace has the first version of each row. Once a preemption has made other keys, attention read
 * what the trace does not hold. */
void dc_recording_make_whole(dc_track *t)
{
    int step = INT32_MAX;
    for (dc_site at = { 0 }; at.tap < t->graph->taps.n; at.tap++) {
        if (!(t->graph->taps.at[at.tap].roles & DC_ROLE_CACHE)) continue;
        for (at.position = 0; at.position < t->tokens.n; at.position++) {
            dc_row first = dc_track_row(t, (dc_site){ at.tap, at.position });
            for (at.version = 1; at.version < first.n_versions; at.version++)
                if (dc_track_row(t, at).fingerprint != first.fingerprint)
                    step = DC_MIN(step, dc_track_row(t, (dc_site){ 0, at.position, 1 }).step);
        }
    }
    t->is_whole = true;
    t->is_recomputed = step < INT32_MAX;
    while (t->is_recomputed && t->recomputed_from < t->tokens.n &&
           dc_track_row(t, (dc_site){ 0, t->recomputed_from }).step < step)
        t->recomputed_from++;
}

const void *dc_recording_next(const dc_recording *r, dc_record_type type, const void *previous)
{
    const dc_record *record = previous ? record_after((const dc_record *)previous - 1)
                                       : (const dc_record *)(r->mapping.bytes + HEADER_SIZE);
    while (record->type != type && record->type != DC_RECORD_END)
        record = record_after(record);
    return record->type == type ? record + 1 : NULL;
}

const dc_dump_record *dc_recording_dump(const dc_recording *r, const char *topic, const char *name)
{
    const dc_dump_record *latest = NULL;
    for (const dc_dump_record *d = NULL; (d = dc_recording_next(r, DC_RECORD_DUMP, d));)
        if (dc_streq(d->topic, topic) && dc_streq(d->name, name)) latest = d;
    return latest;
}
