/* checkpoint.h: a model's files: its configuration and its named tensors, read from a folder in
 * Hugging Face's layout, translated into that from a GGUF file, or generated for a `builtin:` name.
 */
#ifndef DC_CHECKPOINT_H
#define DC_CHECKPOINT_H

#include "base/digest.h"
#include "base/json.h"
#include "base/safetensors.h"

#define DC_BUILTIN_PREFIX "builtin:"

typedef struct {
    char *source;            /* the folder, the first GGUF file, or the builtin's name */
    char *config_path;       /* for messages */
    const char *config_name; /* the same, after a tensor's file: "config.json" */
    json_t *config; /* its numbers are all reals, since some configs hold 31-digit integers */
    json_t *generation_config;         /* or NULL */
    DC_LIST(dc_stored_tensor) tensors; /* sorted by name */
    bool has_outputs_first; /* in every matrix, even where transformers stores one [in, out] */

    bool is_gguf;
    DC_LIST(dc_safetensors) files;
    DC_LIST(void *) generated; /* the names and bytes that no file has */
} dc_checkpoint;

dc_status dc_checkpoint_open(dc_checkpoint **out, const char *source, dc_error *err);
void dc_checkpoint_free(dc_checkpoint *checkpoint); /* accepts NULL */

/* The same source, as it is named from any folder. The caller frees it. */
char *dc_checkpoint_absolute(const char *source);

bool dc_checkpoint_is_builtin(const dc_checkpoint *checkpoint);
const dc_stored_tensor *dc_checkpoint_find(const dc_checkpoint *checkpoint, const char *name);

/* Lets the system take back the pages of weights that have been copied to a device. */
void dc_checkpoint_drop_pages(const dc_checkpoint *checkpoint);

/* The files that a model.safetensors.index.json names, each once. */
dc_status dc_checkpoint_shard_names(dc_strings *out, const char *index_path, dc_error *err);

#endif
