/* stages.h: normalizers and pre-tokenizers. Both turn pieces of text into other pieces, so a
 * tokenizer has one list of stages for each. */
#ifndef DC_STAGES_H
#define DC_STAGES_H

#include "base/json.h"

typedef struct {
    dc_text text;
    bool opens_text; /* it begins at the first byte of the input */
} dc_piece;

typedef DC_LIST(dc_piece) dc_pieces;
typedef struct dc_stage dc_stage;
typedef DC_LIST(dc_stage *) dc_stages;

/* Appends what `spec` describes, which may be NULL and must outlive the stages. */
dc_status dc_stages_add(dc_stages *stages, const json_t *spec, dc_error *err);
void dc_stages_free(dc_stages *stages);

/* Free `out` whether or not this succeeds. `text` is valid UTF-8. */
dc_status dc_stages_run(dc_pieces *out, const dc_stages *stages, const char *text, size_t size,
                        bool opens_text, dc_error *err);
void dc_pieces_free(dc_pieces *pieces);

/* Byte-level BPE spells each byte as a printable character. */
int dc_byte_to_character(int byte);
int dc_character_to_byte(int character); /* -1 if it spells none */

#endif
