#include "harness/run/recording.h"

#include <assert.h>
#include <errno.h>
#include <string.h>

/* A step is this header, its distinct plans, a uint16_t index into those for each [tap][rank], and,
 * from the next multiple of 8, its cache hits and its rows. */
typedef struct {
    int32_t number, n_plans, n_ranks, n_hits, n_rows, unused;
} step_header;

typedef struct {
    int32_t request, position, page, unused; /* a whole page, from that position on */
} stored_hit;

typedef struct {
    int32_t request, position, token, slot;
    int32_t row, output; /* its place among the step's rows and outputs; -1 if it is no output */
    uint64_t fingerprints[]; /* by tap */
} stored_row;

static size_t head_size(const step_header *h, int n_taps)
{
    return DC_ROUND_UP(
        sizeof *h + h->n_plans * sizeof(dc_plan) + sizeof(uint16_t) * n_taps * h->n_ranks, 8);
}

static size_t row_size(int n_taps)
{
    return sizeof(stored_row) + n_taps * sizeof(uint64_t);
}

static void write_head(FILE *file, step_header header, const dc_plan *plans, int n_taps)
{
    int n = n_taps * header.n_ranks;
    dc_plan *distinct = dc_alloc(n, sizeof *distinct);
    uint16_t *indices = dc_alloc(n + 4, sizeof *indices);
    for (int i = 0; i < n; i++) {
        while (indices[i] < header.n_plans &&
               memcmp(&distinct[indices[i]], &plans[i], sizeof *plans) != 0)
            indices[i]++;
        if (indices[i] == header.n_plans) distinct[header.n_plans++] = plans[i];
    }
    size_t plans_size = header.n_plans * sizeof *distinct;
    fwrite(&header, sizeof header, 1, file);
    fwrite(distinct, 1, plans_size, file);
    fwrite(indices, 1, head_size(&header, n_taps) - sizeof header - plans_size, file);
    free(indices);
    free(distinct);
}

static void write_rows(const dc_recorder *r, const dc_step *step)
{
    const dc_batch *batch = step->batch;
    stored_row *out = dc_alloc(1, row_size(r->taps->taps.n));
    for (int i = 0, row = 0, n_outputs = 0; i < step->n_slices; i++) {
        for (int end = row + step->slices[i].n_rows; row < end; row++) {
            bool predicts = n_outputs < batch->outputs.n && batch->outputs.at[n_outputs] == row;
            *out = (stored_row){ step->slices[i].sequence->tag,
                                 batch->positions.at[row],
                                 batch->tokens.at[row],
                                 batch->slots.at[row],
                                 row,
                                 predicts ? n_outputs++ : -1 };
            if (out->request < 0 && !r->keeps_all) continue;
            for (int tap = 0; tap < r->taps->taps.n; tap++) {
                int at = dc_tap_is_output(&r->taps->taps.at[tap]) ? out->output : row;
                out->fingerprints[tap] =
                    at < 0 ? 0 : step->fingerprints[(size_t)tap * step->n_rows + at];
            }
            fwrite(out, 1, row_size(r->taps->taps.n), r->file);
        }
    }
    free(out);
}

dc_status dc_recorder_add(dc_recorder *r, const dc_step *step, dc_error *err)
{
    step_header header = { .number = r->n_steps++, .n_ranks = r->n_ranks };
    DC_LIST(stored_hit) hits = { 0 };
    for (int i = 0, row = 0; i < step->n_slices; row += step->slices[i++].n_rows) {
        const dc_slice *slice = &step->slices[i];
        int tag = slice->sequence->tag;
        if (tag >= 0 || r->keeps_all) header.n_rows += slice->n_rows;
        for (int page = 0; tag >= 0 && slice->inherits && page < slice->first / DC_PAGE; page++)
            DC_PUSH(hits,
                    (stored_hit){ tag, page * DC_PAGE,
                                  step->batch->pages.at[step->batch->first_page.at[row] + page] });
    }
    header.n_hits = hits.n;
    if (header.n_rows) {
        write_head(r->file, header, step->plans, r->taps->taps.n);
        if (hits.n) fwrite(hits.at, sizeof *hits.at, hits.n, r->file);
        write_rows(r, step);
    }
    free(hits.at);
    return ferror(r->file)
               ? dc_fail(err, "cannot write the recording (see TMPDIR): %s", strerror(errno))
               : DC_OK;
}

typedef struct {
    const stored_row *row;
    const step_header *step;
    int next; /* 1 + the index of its next version in `later`, or 0 */
} entry;

typedef DC_LIST(entry) entries;

struct dc_recording {
    dc_mapping mapping;
    const dc_graph *taps;
    int n_ranks;
    DC_LIST(entries) requests; /* each by position */
    entries later;
};

static entry *entry_for(entries *list, int index)
{
    while (list->n <= index)
        DC_PUSH(*list, (entry){ 0 });
    assert(list->at);
    return &list->at[index];
}

static void add_version(dc_recording *r, int request, int position, entry e)
{
    while (!r->requests.at || r->requests.n <= request)
        DC_PUSH(r->requests, (entries){ 0 });
    entry *last = entry_for(&r->requests.at[request], position);
    while (last->next && r->later.at)
        last = &r->later.at[last->next - 1];
    if (!last->row) *last = e;
    if (last->row == e.row) return;
    last->next = r->later.n + 1;
    DC_PUSH(r->later, e);
}

/* `slots` has the row that was last written to each slot of the KV cache. */
static void index_step(dc_recording *r, const step_header *step, entries *slots)
{
    const stored_hit *hits =
        (const stored_hit *)((const char *)step + head_size(step, r->taps->taps.n));
    for (const stored_hit *hit = hits; hit < hits + step->n_hits; hit++)
        for (int i = 0; i < DC_PAGE; i++)
            add_version(r, hit->request, hit->position + i,
                        *entry_for(slots, hit->page * DC_PAGE + i));
    for (int i = 0; i < step->n_rows; i++) {
        entry e = { (const stored_row *)((const char *)(hits + step->n_hits) +
                                         i * row_size(r->taps->taps.n)),
                    step };
        *entry_for(slots, e.row->slot) = e;
        if (e.row->request >= 0) add_version(r, e.row->request, e.row->position, e);
    }
    r->n_ranks = step->n_ranks;
}

dc_status dc_recording_open(dc_recording **out, int fd, const dc_graph *taps, dc_error *err)
{
    dc_mapping mapping;
    *out = NULL;
    DC_TRY(dc_file_map_fd(&mapping, fd, "the recording", err));
    dc_recording *r = dc_alloc(1, sizeof *r);
    *r = (dc_recording){ mapping, taps };
    entries slots = { 0 };
    size_t at = 0;
    while (at + sizeof(step_header) <= mapping.size) {
        const step_header *step = (const step_header *)(mapping.bytes + at);
        at += head_size(step, taps->taps.n) + step->n_hits * sizeof(stored_hit) +
              step->n_rows * row_size(taps->taps.n);
        if (at <= mapping.size) index_step(r, step, &slots);
    }
    free(slots.at);
    if (at == mapping.size) {
        *out = r;
        return DC_OK;
    }
    dc_recording_free(r);
    return dc_fail(err, "the recording is cut short");
}

void dc_recording_free(dc_recording *r)
{
    if (!r) return;
    for (int i = 0; i < r->requests.n; i++)
        free(r->requests.at[i].at);
    free(r->requests.at);
    free(r->later.at);
    dc_file_unmap(&r->mapping);
    free(r);
}

int dc_track_length(dc_track track)
{
    return track.request < track.recording->requests.n
               ? track.recording->requests.at[track.request].n
               : 0;
}

static entry entry_at(dc_track track, int position, int version)
{
    if (position >= dc_track_length(track)) return (entry){ 0 };
    entry e = track.recording->requests.at[track.request].at[position];
    while (e.next && version-- > 0)
        e = track.recording->later.at[e.next - 1];
    return e;
}

int dc_track_token(dc_track track, int position)
{
    const stored_row *row = entry_at(track, position, 0).row;
    return row ? row->token : -1;
}

int dc_track_n_versions(dc_track track, int position)
{
    int n = 1;
    for (entry e = entry_at(track, position, 0); e.next; e = track.recording->later.at[e.next - 1])
        n++;
    return n;
}

int dc_track_n_ranks(dc_track track)
{
    return track.recording->n_ranks;
}

const dc_graph *dc_track_taps(dc_track track)
{
    return track.recording->taps;
}

/* What another request made of its logits is not inherited with its keys and values. */
dc_cell dc_track_cell(dc_track track, dc_site site)
{
    entry e = entry_at(track, site.position, site.version);
    bool is_output = dc_tap_is_output(&track.recording->taps->taps.at[site.tap]);
    if (!e.row || (is_output && (e.row->output < 0 || e.row->request != track.request)))
        return (dc_cell){ false };
    return (dc_cell){ true, e.row->fingerprints[site.tap], e.step->number,
                      is_output ? e.row->output : e.row->row };
}

dc_plan dc_track_plan(dc_track track, dc_site site, int rank)
{
    const step_header *step = entry_at(track, site.position, site.version).step;
    assert(step);
    const dc_plan *plans = (const dc_plan *)(step + 1);
    const uint16_t *indices = (const uint16_t *)(plans + step->n_plans);
    return dc_plan_for_row(plans[indices[site.tap * step->n_ranks + rank]],
                           dc_track_cell(track, site).place, site.position);
}
