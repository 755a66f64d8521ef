/* tiktoken.h: the first Qwen's vocabulary, which has a line for each token: its bytes in base64,
 * and its rank. The rest of that pipeline is in the checkpoint's own code, and so it is here. */
#ifndef DC_TIKTOKEN_H
#define DC_TIKTOKEN_H

#include "base/json.h"

/* Gives the tokenizer.json that says the same. The caller releases it, even after a failure. */
dc_status dc_tiktoken_read_qwen(json_t **out, const char *path, dc_error *err);

#endif
