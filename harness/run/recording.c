#include "harness/run/recording.h"

#include <errno.h>
#include <string.h>

/* A step is this header, its distinct plans, a uint16_t index into those for each [tap][rank], and,
 * from the next multiple of 8, its rows. */
typedef struct {
    int32_t n_plans, n_ranks, n_rows, unused;
} step_header;

typedef struct {
    int32_t request, position, token;
    int32_t row, output; /* its place among the step's rows and outputs; -1 if it is no output */
    int32_t unused;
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

dc_status dc_recording_append(FILE *file, const dc_step *step, const dc_taps *taps, int n_ranks,
                              dc_error *err)
{
    step_header header = { .n_ranks = n_ranks };
    for (int i = 0; i < step->n_slices; i++)
        if (step->slices[i].sequence->tag >= 0) header.n_rows += step->slices[i].n_rows;
    if (header.n_rows == 0) return DC_OK;
    write_head(file, header, step->plans, taps->n);

    const dc_batch *batch = step->batch;
    stored_row *out = dc_alloc(1, row_size(taps->n));
    for (int i = 0, row = 0, n_outputs = 0; i < step->n_slices; i++) {
        for (int end = row + step->slices[i].n_rows; row < end; row++) {
            bool predicts = n_outputs < batch->outputs.n && batch->outputs.at[n_outputs] == row;
            *out = (stored_row){ step->slices[i].sequence->tag, batch->positions.at[row],
                                 batch->tokens.at[row], row, predicts ? n_outputs++ : -1 };
            if (out->request < 0) continue;
            for (int tap = 0; tap < taps->n; tap++) {
                int at = dc_tap_is_output(taps->at[tap].kind) ? out->output : row;
                out->fingerprints[tap] =
                    at < 0 ? 0 : step->fingerprints[(size_t)tap * step->n_rows + at];
            }
            fwrite(out, 1, row_size(taps->n), file);
        }
    }
    free(out);
    return ferror(file)
               ? dc_fail(err, "cannot write the recording (see TMPDIR): %s", strerror(errno))
               : DC_OK;
}

typedef struct {
    const stored_row *row;
    const step_header *step;
} entry;

typedef DC_LIST(entry) entries; /* by position */

struct dc_recording {
    dc_mapping mapping;
    const dc_taps *taps;
    int n_ranks;
    DC_LIST(entries) requests;
};

static void index_row(dc_recording *r, entry e)
{
    while (r->requests.n <= e.row->request)
        DC_PUSH(r->requests, (entries){ 0 });
    entries *positions = &r->requests.at[e.row->request];
    while (positions->n <= e.row->position)
        DC_PUSH(*positions, (entry){ 0 });
    positions->at[e.row->position] = e;
}

dc_status dc_recording_open(dc_recording **out, int fd, const dc_taps *taps, dc_error *err)
{
    dc_mapping mapping;
    *out = NULL;
    DC_TRY(dc_file_map_fd(&mapping, fd, "the recording", err));
    dc_recording *r = dc_alloc(1, sizeof *r);
    *r = (dc_recording){ mapping, taps };
    for (size_t at = 0; at < mapping.size;) {
        const step_header *step = (const step_header *)(mapping.bytes + at);
        size_t left = mapping.size - at;
        if (left < sizeof *step ||
            left < head_size(step, taps->n) + step->n_rows * row_size(taps->n)) {
            dc_recording_free(r);
            return dc_fail(err, "the recording is cut short");
        }
        r->n_ranks = step->n_ranks;
        at += head_size(step, taps->n);
        for (int i = 0; i < step->n_rows; i++, at += row_size(taps->n))
            index_row(r, (entry){ (const stored_row *)(mapping.bytes + at), step });
    }
    *out = r;
    return DC_OK;
}

void dc_recording_free(dc_recording *r)
{
    if (!r) return;
    for (int i = 0; i < r->requests.n; i++)
        free(r->requests.at[i].at);
    free(r->requests.at);
    dc_file_unmap(&r->mapping);
    free(r);
}

int dc_track_length(dc_track track)
{
    return track.request < track.recording->requests.n
               ? track.recording->requests.at[track.request].n
               : 0;
}

static entry entry_at(dc_track track, int position)
{
    return position < dc_track_length(track)
               ? track.recording->requests.at[track.request].at[position]
               : (entry){ 0 };
}

int dc_track_token(dc_track track, int position)
{
    const stored_row *row = entry_at(track, position).row;
    return row ? row->token : -1;
}

int dc_track_n_ranks(dc_track track)
{
    return track.recording->n_ranks;
}

const dc_taps *dc_track_taps(dc_track track)
{
    return track.recording->taps;
}

static int place_of(const stored_row *row, const dc_tap *tap)
{
    return dc_tap_is_output(tap->kind) ? row->output : row->row;
}

dc_cell dc_track_cell(dc_track track, int position, int tap)
{
    const stored_row *row = entry_at(track, position).row;
    if (!row || place_of(row, &track.recording->taps->at[tap]) < 0) return (dc_cell){ false };
    return (dc_cell){ true, row->fingerprints[tap] };
}

dc_plan dc_track_plan(dc_track track, int position, int tap, int rank)
{
    entry e = track.recording->requests.at[track.request].at[position];
    const dc_plan *plans = (const dc_plan *)(e.step + 1);
    const uint16_t *indices = (const uint16_t *)(plans + e.step->n_plans);
    return dc_plan_for_row(plans[indices[tap * e.step->n_ranks + rank]],
                           place_of(e.row, &track.recording->taps->at[tap]), position);
}
