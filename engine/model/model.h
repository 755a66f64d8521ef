/* model.h: a checkpoint, understood: its configuration, and its graph, whose weights are
 * still in host memory. A model that opens has every tensor that it needs and none left over. */
#ifndef DC_MODEL_H
#define DC_MODEL_H

#include "engine/load/tokenizer/tokenizer.h"
#include "engine/model/config.h"

typedef struct {
    dc_checkpoint *checkpoint;
    dc_config config;
    dc_graph graph;
    DC_LIST(void *) parts; /* that joined and quantised weights borrow */
    dc_strings notes;      /* for the user */
} dc_model;

/* `source` is a folder, a GGUF file or a builtin's name. */
dc_status dc_model_open(dc_model **out, const char *source, dc_error *err);
void dc_model_free(dc_model *model); /* accepts NULL */

/* Makes the graph from the configuration, as opening does, in place of any earlier one. */
dc_status dc_model_build(dc_model *model, dc_error *err);

/* DC_NOT_FOUND if the checkpoint has none. */
dc_status dc_model_tokenizer(dc_tokenizer **out, const dc_model *model, dc_error *err);

size_t dc_model_size(const dc_model *model, dc_dtype dtype); /* of its loaded weights, in bytes */

#endif
