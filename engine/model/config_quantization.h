/* config_quantization.h: what `quantization_config` says that the tensors cannot. Which matrices
 * are quantised, and mostly how, is told by those, so the lists of ignored modules are not read. */
#ifndef DC_CONFIG_QUANTIZATION_H
#define DC_CONFIG_QUANTIZATION_H

#include "engine/model/config_keys.h"
#include "kernels/codes.h"
#include "kernels/ops.h"

/* Where the scale of a matmul's rounded input comes from. */
typedef enum {
    DC_INPUT_AS_TENSORS_SAY, /* it is fixed if the checkpoint has one; else there is no rounding */
    DC_INPUT_PLAIN,
    DC_INPUT_FIXED,
    DC_INPUT_BY_ROW,
    DC_INPUT_BY_BATCH,
} dc_input_scale;

typedef struct {
    dc_input_scale scale;
    dc_rounding rounding; /* but for its own `scale` */
} dc_input_rule;

typedef struct {
    bool is_stated;
    bool has_symmetric_ints; /* or else packed integers must have zeros */
    bool has_groups_in_runs; /* or else each k of integers must name its group */
    int qweight_format;      /* of tensors with that name, or 0 */
    dc_ints groups;          /* the sizes that groups and blocks may have along K */
    dc_ints block_columns;   /* and blocks along the columns */
    dc_input_rule inputs[3]; /* by the dc_levels of the weights */
} dc_quantization;

void dc_quantization_read(dc_quantization *out, dc_keys *keys);
void dc_quantization_release(dc_quantization *quantization);

#endif
