/* translation.h: what the files behind gguf.h share. */
#ifndef DC_GGUF_TRANSLATION_H
#define DC_GGUF_TRANSLATION_H

#include "engine/load/checkpoint.h"
#include "engine/load/gguf/file.h"

typedef struct dc_translation dc_translation;

/* A name in the file and Hugging Face's. A list of these ends with a NULL. */
typedef struct {
    const char *gguf, *name;
} dc_renaming;

/* One value of general.architecture. Its lists go before those that all architectures share. */
typedef struct {
    const char *name, *model_type;
    const dc_renaming *keys; /* without the architecture's prefix; one without a name is dropped */
    const dc_renaming *tensors; /* without "blk.N.", and mostly without ".weight" or ".bias" */
    void (*complete)(dc_translation *t); /* adds what the renamed keys do not say; or NULL */
    bool pairs_neighbours;               /* RoPE does, so the rows of Q and K are permuted */
    bool norms_have_one;                 /* added to their weights */
} dc_gguf_architecture;

/* The first failure is kept. */
struct dc_translation {
    dc_checkpoint *checkpoint;
    const dc_gguf *file; /* the first, which has the metadata */
    const dc_gguf_architecture *architecture;
    json_t *unread; /* the architecture's keys, without its prefix */
    json_t *taken;  /* keeps the values of the others alive */
    dc_status status;
    dc_error *err;
};

/* architectures.c. NULL after a failure. */
const dc_gguf_architecture *dc_gguf_find_architecture(dc_translation *t);

/* config.c */
void dc_gguf_translate_config(dc_translation *t);
double dc_gguf_take_number(dc_translation *t, const char *key, double fallback);
void dc_gguf_set(dc_translation *t, const char *key, json_t *value); /* takes it over */
double dc_gguf_get(const dc_translation *t, const char *key); /* of the config so far, or 0 */

/* tensors.c. It needs the config, whose values it must not trust: they are checked later. */
void dc_gguf_translate_tensors(dc_translation *t);
const dc_stored_tensor *dc_gguf_find(const dc_translation *t, const char *name); /* or NULL */
float *dc_gguf_decode(const dc_stored_tensor *tensor);                           /* free it */

/* gguf.c. The message gets the file's name. */
void dc_gguf_fail(dc_translation *t, dc_status status, const char *format, ...) DC_PRINTF(3, 4);

#endif
