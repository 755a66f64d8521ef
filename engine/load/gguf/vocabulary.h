/* vocabulary.h: a GGUF file's tokenizer, in the words of Hugging Face's files. The caller releases
 * what these return. */
#ifndef DC_GGUF_VOCABULARY_H
#define DC_GGUF_VOCABULARY_H

#include "engine/load/gguf/file.h"

/* As a tokenizer.json; NULL after a failure. DC_NOT_FOUND if the file has no vocabulary. */
dc_status dc_gguf_tokenizer(json_t **out, const dc_gguf *file, dc_error *err);

/* As a tokenizer_config.json: the chat templates, and the special tokens that they may name. */
json_t *dc_gguf_chat_config(const dc_gguf *file);

json_t *dc_gguf_eos_ids(const dc_gguf *file); /* of all tokens that end a generation */

#endif
