/* random_llama.h: a model of Llama 3 8B's widths with random bf16 weights, for a benchmark on a
 * machine that cannot download one. Its tensors share their memory: 1 GB, however many layers. */
#ifndef DC_RANDOM_LLAMA_H
#define DC_RANDOM_LLAMA_H

#include "engine/model/model.h"

/* `divisor` shrinks the widths, and must divide 64. */
dc_status dc_random_llama(dc_model **out, int n_layers, int divisor, dc_error *err);

#endif
