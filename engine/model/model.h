/* model.h: a checkpoint, understood: its configuration, its taps, and the weights behind each tap,
 * still in host memory. A model that opens has every tensor that it needs and none left over. */
#ifndef DC_MODEL_H
#define DC_MODEL_H

#include "engine/model/config.h"
#include "engine/tokenizer/tokenizer.h"
#include "kernels/weights.h"

/* A norm's weight, and any bias, has k = 1. What is absent has no bytes. Experts are the parts of
 * one weight. */
typedef struct {
    dc_weights weight, bias;
} dc_parameters;

typedef struct {
    dc_checkpoint *checkpoint;
    dc_config config;
    dc_taps taps;
    dc_parameters *parameters; /* by tap; `logits` has none if it shares those of `embed` */
    dc_weights position_table;
    DC_LIST(dc_weights *) parts; /* that joined weights borrow */
    dc_strings notes;            /* for the user */
} dc_model;

/* `source` is a folder or a builtin's name. */
dc_status dc_model_open(dc_model **out, const char *source, dc_error *err);
void dc_model_free(dc_model *model); /* accepts NULL */

/* DC_NOT_FOUND if the checkpoint has none. */
dc_status dc_model_tokenizer(dc_tokenizer **out, const dc_model *model, dc_error *err);

size_t dc_model_n_weights(const dc_model *model); /* of the matrices and the norms */

int dc_model_tap(const dc_model *model, const char *name); /* -1 if there is none */

#endif
