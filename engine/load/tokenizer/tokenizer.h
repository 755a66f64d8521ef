/* tokenizer.h: text to ids and back, by the BPE pipeline that a tokenizer.json describes. A stage
 * that we do not have is an error; nothing is guessed from a model's name. */
#ifndef DC_TOKENIZER_H
#define DC_TOKENIZER_H

#include "base/json.h"

typedef struct dc_tokenizer dc_tokenizer;

extern const char
    *const dc_tokenizer_files[]; /* the first that a folder has counts; NULL ends it */

dc_status dc_tokenizer_open(dc_tokenizer **out, const char *folder, dc_error *err);
/* `spec`, which this takes over, is what a tokenizer.json holds. `path` is for messages. */
dc_status dc_tokenizer_new(dc_tokenizer **out, json_t *spec, const char *path, dc_error *err);
dc_tokenizer *dc_tokenizer_of_bytes(void);       /* token b is the byte b */
void dc_tokenizer_free(dc_tokenizer *tokenizer); /* accepts NULL */

typedef struct {
    dc_ints ids;   /* the caller frees .at */
    int n_dropped; /* characters that have no token; the tokenizers library drops them too */
} dc_encoding;

/* `framed` adds what the post-processor puts around a text, such as a BOS. */
dc_status dc_tokenizer_encode(dc_encoding *out, const dc_tokenizer *tokenizer, const char *text,
                              size_t size, bool framed, dc_error *err);

/* Appends the tokens' bytes as they continue a text: a leading space stays, special tokens are
 * spelt out, and a character may be cut short. An id without a token gives nothing. */
void dc_tokenizer_decode(dc_text *out, const dc_tokenizer *tokenizer, const int *ids, int n_ids);

#endif
