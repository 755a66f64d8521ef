/* bpe.h: byte-pair encoding of one word: merge the lowest rank first, the leftmost on ties. */
#ifndef DC_BPE_H
#define DC_BPE_H

#include "base/json.h"
#include "engine/load/tokenizer/tokenizer.h"

/* Our own keys in a spec, for tiktoken and SentencePiece, which list no merges. With the first, any
 * two tokens that spell a third may merge. Their rank is its id, or what the second lists for that.
 */
#define DC_MERGES_BY_ID "merges_by_id"
#define DC_RANKS_BY_ID "ranks_by_id"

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
