/* prompts.h: a scenario's `prompts`, as token ids that a model can take, or as they were given. */
#ifndef DC_PROMPTS_H
#define DC_PROMPTS_H

#include "engine/load/tokenizer/tokenizer.h"
#include "harness/scenario/settings.h"

typedef struct {
    dc_ints ids;
    int original;            /* the first of its copies; its own index if it is no copy */
    const dc_node *generate; /* its own settings, or NULL */
    const dc_node *source;   /* for messages */

    /* Where there is no model to make ids: a string, or an array of messages, or an object that has
     * "messages" beside "tools" or "chat_template_kwargs". */
    json_t *given;
    int arrival; /* as traffic, in milliseconds; -1 if it has no time of its own */
} dc_prompt;

typedef DC_LIST(dc_prompt) dc_prompts;

typedef struct {
    const dc_config *config;       /* NULL for a server or a command */
    const dc_tokenizer *tokenizer; /* or NULL */
    const char *why_no_tokenizer;
    const dc_checkpoint *checkpoint; /* with `config` */
    const char *folder;              /* that files are relative to */
    dc_document *document;
    dc_strings *notes;
} dc_prompt_context;

/* Release `out` whether or not this succeeds. */
dc_status dc_prompts_read(dc_prompts *out, const dc_node *list, const dc_prompt_context *context,
                          dc_error *err);
void dc_prompts_release(dc_prompts *prompts);

json_t *dc_given_messages(json_t *given); /* NULL for a text */

/* The run's settings, overridden by the prompt's own. */
dc_settings dc_prompt_settings(const dc_prompt *prompt, const dc_settings *run);

#endif
