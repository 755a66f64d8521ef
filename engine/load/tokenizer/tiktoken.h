/* tiktoken.h: the vocabularies of the first Qwen and of Kimi, which have a line for each token: its
 * bytes in base64, and its rank. The rest of each pipeline is in the checkpoint's own code, and so
 * it is here. */
#ifndef DC_TIKTOKEN_H
#define DC_TIKTOKEN_H

#include "base/json.h"

#define DC_QWEN_RANKS "qwen.tiktoken"
#define DC_KIMI_RANKS "tiktoken.model"

/* Gives the tokenizer.json that says the same. The caller releases it, even after a failure. */
dc_status dc_tiktoken_read(json_t **out, const char *folder, const char *name, dc_error *err);

#endif
