/* reference.h: the probe's own matmul and attention. Each fills `exact` and `bound` of the
 * recorder's scratch, laid out as the node's result is. A row's bits depend on nothing but the
 * weights and its own request. */
#ifndef DC_LLAMA_REFERENCE_H
#define DC_LLAMA_REFERENCE_H

#include "probes/llama_server/recorder.h"

#define DC_FP32_UNIT 0x1p-24 /* the largest relative error of one rounding */
#define DC_FP16_UNIT 0x1p-11
#define DC_BF16_UNIT 0x1p-8
#define DC_FP16_TINY 0x1p-25 /* the largest absolute error among subnormals */

/* Before a dot product with weights of `type`, ggml rounds or quantises the other operand, `x`.
 * Sets `slack` so that the product's error is at most the sum of |w[i]| * slack[i], plus the
 * largest |w[i]| times the result. */
float dc_allow_for_rounding(float *slack, const float *x, int n, int type);

void dc_reference_matmul(dc_recorder *r, const dc_node *node);

int dc_attention_mirror_floats(const dc_tensor *result);

/* Keeps what a node has for the attention that it is a part of. */
void dc_attention_collect(dc_recorder *r, const dc_node *node);

/* The kernel's own result must be in `got`. Returns why some rows were left as they are there, or
 * NULL. If it `checks_cache`, it also sets each row's `reads_other_cells`. */
const char *dc_reference_attention(dc_recorder *r, const dc_node *node, bool checks_cache);

/* Where a head of a row starts in the result. */
size_t dc_attention_offset(const dc_tensor *result, int row, int head);

#endif
