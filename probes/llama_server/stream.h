/* stream.h: writes a recording, as docs/formats.md has it, within a limit on its size. */
#ifndef DC_LLAMA_STREAM_H
#define DC_LLAMA_STREAM_H

#include "probes/llama_server/guard.h"

#include <stdint.h>

#define DC_NO_ROW UINT64_MAX

typedef enum {
    DC_RECORD_END,
    DC_RECORD_GRAPH,
    DC_RECORD_STEP,
    DC_RECORD_ROW,
    DC_RECORD_INHERIT,
    DC_RECORD_RETRACT,
    DC_RECORD_VALUES,
} dc_record_type;

typedef struct {
    int32_t request, position, token, slot, row, output;
} dc_row_record;

typedef struct {
    FILE *file;
    int64_t size, held, limit; /* bytes written, and held in memory, which share the limit */
    int n_steps;
} dc_stream;

void dc_stream_open(dc_stream *s, const char *path, int64_t limit);
void dc_stream_flush(dc_stream *s);
void dc_stream_finish(dc_stream *s);
void dc_stream_discard(dc_stream *s); /* frees the disk of an unfinished one */

/* Counts memory against the limit. A negative size gives it back. */
void dc_stream_hold(dc_stream *s, int64_t size);

/* Returns where in the file the body lies, for dc_stream_amend. */
int64_t dc_stream_add(dc_stream *s, dc_record_type type, const void *head, size_t head_size,
                      const void *body, size_t body_size);
void dc_stream_add_step(dc_stream *s);
void dc_stream_amend(dc_stream *s, int64_t offset, const void *bytes, size_t size);

#endif
