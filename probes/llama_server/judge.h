/* judge.h: holds llama.cpp's kernels to what their inputs give in fp64, and pins them.
 *
 * The real kernel always runs. Then the probe computes the same result in one fixed order, with a
 * bound for each element on what rounding can add in any order. An element beyond it is a
 * violation. To pin the kernel, the probe puts its own result in the node. */
#ifndef DC_LLAMA_JUDGE_H
#define DC_LLAMA_JUDGE_H

#include "probes/llama_server/recorder.h"

/* Returns how many floats each of the step's rows needs in its mirror. */
int dc_judge_begin_step(dc_recorder *r);

bool dc_judge_wants(const dc_recorder *r, const dc_node *node);
void dc_judge_visit(dc_recorder *r, const dc_node *node);

/* Appends the fields of the reply to `end`. */
void dc_judge_report(const dc_recorder *r, FILE *reply);

#endif
