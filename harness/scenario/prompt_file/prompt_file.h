/* prompt_file.h: files with one prompt a row: texts, token ids or JSON. */
#ifndef DC_PROMPT_FILE_H
#define DC_PROMPT_FILE_H

#include "harness/scenario/node.h"

typedef struct {
    /* Is given each prompt in the form that it has in a scenario. The ids of a list last only for
     * the call, since a file can hold very many. */
    dc_status (*take)(void *context, const dc_node *prompt, dc_error *err);
    void *context;
    dc_document *document; /* owns the nodes */
    dc_strings *notes;     /* on what is skipped, or might have been meant otherwise */
} dc_prompt_sink;

dc_status dc_prompt_file_read(const dc_prompt_sink *sink, const char *path, dc_error *err);

#endif
