/* chat.h: a checkpoint's chat template, rendered by Jinja2's sandbox in a python3 process. */
#ifndef DC_CHAT_H
#define DC_CHAT_H

#include "engine/load/checkpoint.h"

typedef struct dc_chat dc_chat;

/* It takes the first Python that has Jinja2: DETCHECK_PYTHON alone if that is set, and else python3
 * from PATH or the system's. */
dc_status dc_chat_start(dc_chat **out, const dc_checkpoint *checkpoint, dc_error *err);
void dc_chat_stop(dc_chat *chat); /* accepts NULL */

/* Appends the prompt that asks for the assistant's next turn. It has its special tokens already.
 * `request` has "messages", and may have "tools" and "chat_template_kwargs". The list `unused` gets
 * the names of those that the template never reads. */
dc_status dc_chat_render(dc_text *out, json_t *unused, dc_chat *chat, const json_t *request,
                         dc_error *err);

#endif
