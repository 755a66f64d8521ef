/* rows.h: finds which tokens of a batch a step computes. Micro-batches reorder them. */
#ifndef DC_LLAMA_ROWS_H
#define DC_LLAMA_ROWS_H

#include "probes/llama_server/recorder.h"

/* Fills the recorder's `rows` and `outputs`, and adds each row to its sequence. */
void dc_rows_match(dc_recorder *r, int n_mirror_floats);

#endif
