/* dump.h: reads a trainer's dump of rollouts. JSONL is read here. A file of torch, NumPy, Parquet
 * or safetensors is read by its own library in the user's Python, which writes it to us as JSONL.
 */
#ifndef DC_DUMP_H
#define DC_DUMP_H

#include "base/progress.h"
#include "harness/mismatch/row.h"

/* The file's plain `logprobs` are those of `side`. Its rollouts are trimmed if `trims`. Release
 * `out` whether or not this succeeds. */
typedef struct {
    const char *path;
    int side;
    bool trims;
    dc_fields *fields;
    const dc_progress *progress;
} dc_dump;

dc_status dc_dump_read(dc_rollouts *out, const dc_dump *dump, dc_error *err);

#endif
