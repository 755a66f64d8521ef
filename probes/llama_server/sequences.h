/* sequences.h: which request each of llama.cpp's sequences serves, and which recorded row computed
 * each position that it holds.
 *
 * The server does not tell libllama of its requests. But it trims a slot's sequence before each
 * piece of a prompt, and while it generates only after a draft. So a request ends at the first trim
 * after an output, or at one that takes positions away. */
#ifndef DC_LLAMA_SEQUENCES_H
#define DC_LLAMA_SEQUENCES_H

#include "probes/llama_server/stream.h"

enum { DC_MAX_SAVED = 256 };

/* The probe's own copy of a position's keys and values, shared by all who inherit it. */
typedef struct {
    int n_users, n_floats;
    float floats[];
} dc_mirror;

typedef struct {
    int slot, token;   /* both -1 if it was computed before the recording, or moved since */
    dc_mirror *mirror; /* or NULL */
} dc_cell;

typedef DC_LIST(dc_cell) dc_cells; /* by position */

typedef struct {
    dc_cells cells;
    bool is_serving, has_output; /* of `request` */
    int request;
    int n_outputs; /* in its latest batch. Several are a draft */
} dc_sequence;

/* An entry of the server's prompt cache in RAM, known by where its bytes are. */
typedef struct {
    const void *address;
    size_t size;
    dc_cells cells;
} dc_saved;

typedef struct {
    dc_stream *stream;
    DC_LIST(dc_sequence) live;
    dc_saved saved[DC_MAX_SAVED]; /* the latest ones */
    int n_saves, n_requests, n_slots;
    DC_LIST(uint64_t) absent; /* a fingerprint for each tap */
} dc_sequences;

/* What the server did to its KV cache. */
typedef struct {
    enum { DC_TRIM, DC_FORGET, DC_COPY, DC_SAVE, DC_RESTORE } kind;
    int sequence; /* negative for all */
    int position; /* from which on it was trimmed, or is no longer known */
    int source;   /* of a copy */
    const void *address;
    size_t size;
} dc_cache_event;

void dc_sequences_follow(dc_sequences *all, const dc_cache_event *event);

/* The pointer lasts until the next call with a higher id. */
dc_sequence *dc_sequence_at(dc_sequences *all, int id);

/* Appends a row, and fills in its request and slot. For a request's first row it records where the
 * earlier positions came from. The new cell gets a mirror of `n_floats`, unless that is 0. */
void dc_sequences_add(dc_sequences *all, dc_row_record *row, int id, int n_floats);

#endif
