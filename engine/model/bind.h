/* bind.h: gives each node of a model's graph its weights. The family says which module holds those
 * of each name, and the graph says what shape they must have. */
#ifndef DC_BIND_H
#define DC_BIND_H

#include "engine/model/model.h"

/* Fails if a tensor is missing, has another shape, or is left over. Vision weights and extra
 * prediction heads may be, and get a note. */
dc_status dc_bind_weights(dc_model *model, dc_error *err);

#endif
