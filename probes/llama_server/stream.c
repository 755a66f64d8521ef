#include "probes/llama_server/stream.h"

#include <errno.h>
#include <unistd.h>

static void check(bool succeeded)
{
    if (!succeeded) dc_give_up("the probe cannot write its recording: %s", strerror(errno));
}

void dc_stream_hold(dc_stream *s, int64_t size)
{
    s->held += size;
    if (s->size + s->held > s->limit)
        dc_give_up("the recording is over its limit of %lld bytes", (long long)s->limit);
}

static void put(dc_stream *s, const void *bytes, size_t size)
{
    s->size += size;
    dc_stream_hold(s, 0);
    check(!size || fwrite(bytes, size, 1, s->file) == 1);
}

void dc_stream_open(dc_stream *s, const char *path, int64_t limit)
{
    *s = (dc_stream){ .file = fopen(path, "we"), .limit = limit };
    check(s->file);
    put(s, "DCRECORD", 8);
    put(s, &(uint64_t){ 1 }, 8);
}

void dc_stream_flush(dc_stream *s)
{
    check(fflush(s->file) == 0);
}

void dc_stream_finish(dc_stream *s)
{
    dc_stream_add(s, DC_RECORD_END, NULL, 0, NULL, 0);
    FILE *file = s->file;
    s->file = NULL;
    check(fclose(file) == 0);
}

void dc_stream_discard(dc_stream *s)
{
    if (!s->file) return;
    fflush(s->file);
    (void)!ftruncate(fileno(s->file), 0);
    fclose(s->file);
    s->file = NULL;
}

int64_t dc_stream_add(dc_stream *s, dc_record_type type, const void *head, size_t head_size,
                      const void *body, size_t body_size)
{
    uint64_t record[] = { type, head_size + body_size }, zeros = 0;
    put(s, record, sizeof record);
    put(s, head, head_size);
    int64_t offset = s->size;
    put(s, body, body_size);
    put(s, &zeros, -record[1] % 8);
    return offset;
}

void dc_stream_add_step(dc_stream *s)
{
    int32_t step[] = { s->n_steps++, 0 };
    dc_stream_add(s, DC_RECORD_STEP, step, sizeof step, NULL, 0);
}

void dc_stream_amend(dc_stream *s, int64_t offset, const void *bytes, size_t size)
{
    dc_stream_flush(s);
    check(pwrite(fileno(s->file), bytes, size, offset) == (ssize_t)size);
}
