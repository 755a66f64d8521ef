#include "probes/llama_server/sequences.h"

static int64_t mirror_size(int n_floats)
{
    return sizeof(dc_mirror) + n_floats * sizeof(float);
}

static void cut(dc_sequences *all, dc_cells *cells, int length)
{
    while (cells->n > length) {
        dc_mirror *mirror = cells->at[--cells->n].mirror;
        if (!mirror || --mirror->n_users) continue;
        dc_stream_hold(all->stream, -mirror_size(mirror->n_floats));
        dc_release(mirror);
    }
}

static void copy(dc_sequences *all, dc_cells *to, const dc_cells *from)
{
    if (to == from) return;
    cut(all, to, 0);
    for (int i = 0; i < from->n; i++) {
        DC_PUSH(*to, from->at[i]);
        if (from->at[i].mirror) from->at[i].mirror->n_users++;
    }
}

dc_sequence *dc_sequence_at(dc_sequences *all, int id)
{
    if (id < 0 || id > UINT16_MAX) dc_give_up("a batch has the sequence %d; " DC_TESTED, id);
    if (id >= all->live.n) DC_RESIZE(all->live, id + 1);
    return &all->live.at[id];
}

static void add_span(dc_sequences *all, dc_record_type type, int request, int position, int slot,
                     int count)
{
    int32_t span[] = { request, position, slot, count };
    dc_stream_add(all->stream, type, span, sizeof span, NULL, 0);
}

static void trim(dc_sequences *all, dc_sequence *s, int position)
{
    if (s->is_serving && s->n_outputs > 1 && position > 0 && position >= s->cells.n - s->n_outputs)
        add_span(all, DC_RECORD_RETRACT, s->request, position, 0, 0);
    else if (s->has_output || position < s->cells.n)
        s->is_serving = false;
    s->n_outputs = 0;
    cut(all, &s->cells, position);
}

static dc_saved *saved_at(dc_sequences *all, const void *address)
{
    for (dc_saved *saved = all->saved; saved < all->saved + DC_MAX_SAVED; saved++)
        if (saved->address == address) return saved;
    return NULL;
}

static void follow(dc_sequences *all, dc_sequence *s, const dc_cache_event *event)
{
    dc_saved *saved = event->address ? saved_at(all, event->address) : NULL;
    if (event->kind == DC_TRIM) {
        trim(all, s, event->position);
    } else if (event->kind == DC_SAVE) {
        if (!saved) saved = &all->saved[all->n_saves++ % DC_MAX_SAVED];
        saved->address = event->address;
        saved->size = event->size;
        copy(all, &saved->cells, &s->cells);
    } else {
        s->is_serving = false;
        cut(all, &s->cells, event->position);
        if (event->kind == DC_COPY) copy(all, &s->cells, &all->live.at[event->source].cells);
        if (saved && saved->size == event->size) copy(all, &s->cells, &saved->cells);
    }
}

void dc_sequences_follow(dc_sequences *all, const dc_cache_event *event)
{
    dc_sequence_at(all, event->source);
    if (event->sequence >= 0) follow(all, dc_sequence_at(all, event->sequence), event);
    for (int id = 0; event->sequence < 0 && id < all->live.n; id++)
        follow(all, &all->live.at[id], event);
}

static void record_prefix(dc_sequences *all, const dc_sequence *s)
{
    const dc_cell *cells = s->cells.at;
    for (int position = 0, n_blank = 0, count; position < s->cells.n; position += count) {
        int slot = cells[position].slot;
        count = 1;
        if (slot >= 0) {
            while (position + count < s->cells.n && cells[position + count].slot == slot + count)
                count++;
            add_span(all, DC_RECORD_INHERIT, s->request, position, slot, count);
            continue;
        }
        if (!n_blank) dc_stream_add_step(all->stream);
        dc_row_record blank = { s->request, position, -1, -1, n_blank++, -1 };
        dc_stream_add(all->stream, DC_RECORD_ROW, &blank, sizeof blank, all->absent.at,
                      all->absent.n * sizeof *all->absent.at);
    }
}

void dc_sequences_add(dc_sequences *all, dc_row_record *row, int id, int n_floats)
{
    dc_sequence *s = dc_sequence_at(all, id);
    if (!s->is_serving || row->position != s->cells.n) {
        cut(all, &s->cells, row->position);
        while (s->cells.n < row->position)
            DC_PUSH(s->cells, (dc_cell){ .slot = -1, .token = -1 });
        *s = (dc_sequence){ .cells = s->cells, .is_serving = true, .request = all->n_requests++ };
        record_prefix(all, s);
    }
    row->request = s->request;
    row->slot = all->n_slots++;
    s->has_output |= row->output >= 0;
    s->n_outputs += row->output >= 0;

    dc_mirror *mirror = NULL;
    if (n_floats) {
        dc_stream_hold(all->stream, mirror_size(n_floats));
        mirror = dc_grow(NULL, mirror_size(n_floats));
        *mirror = (dc_mirror){ .n_users = 1, .n_floats = n_floats };
    }
    DC_PUSH(s->cells, (dc_cell){ row->slot, row->token, mirror });
}
