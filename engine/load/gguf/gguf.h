/* gguf.h: reads a GGUF model as the checkpoint that it was converted from: its metadata as a
 * config.json, its tensors under Hugging Face's names and in its layout. Where the file is silent
 * about the arithmetic, this takes what llama.cpp does. */
#ifndef DC_GGUF_H
#define DC_GGUF_H

#include "engine/load/checkpoint.h"

/* Fills in a checkpoint that has only its source. */
dc_status dc_gguf_read_checkpoint(dc_checkpoint *checkpoint, dc_error *err);

#endif
