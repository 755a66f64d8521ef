/* bpe.h: byte-pair encoding of one word: merge the lowest rank first, the leftmost on ties. */
#ifndef DC_BPE_H
#define DC_BPE_H

#include "base/json.h"
#include "engine/load/tokenizer/tokenizer.h"

#define DC_MERGES_BY_ID "merges_by_id" /* our own key in a spec, for the ranks of tiktoken */

typedef struct {
    int left, right, rank, merged;
} dc_merge;

typedef struct {
    json_t *vocab;            /* borrowed */
    DC_LIST(dc_merge) merges; /* sorted by pair; the owner frees .at */
    int unknown;              /* or -1 */
    bool fuse_unknown, byte_fallback, ignore_merges;
} dc_bpe;

/* `spec` is the "model" of a tokenizer.json, and must outlive `out`. */
dc_status dc_bpe_read(dc_bpe *out, const json_t *spec, dc_error *err);
void dc_bpe_encode(dc_encoding *out, const dc_bpe *bpe, const dc_text *word);

#endif
