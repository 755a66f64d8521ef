/* prompt_file.h: files with one prompt a row: texts, token ids, tables, JSON, or the requests of a
 * trace. docs/scenarios.md lists their forms. What cannot be read as it was meant is an error. */
#ifndef DC_PROMPT_FILE_H
#define DC_PROMPT_FILE_H

#include "harness/scenario/node.h"

enum { DC_TRACE_BLOCK = 512 }; /* the tokens that one hash stands for in Mooncake's traces */

typedef struct {
    /* Is given each prompt in the form that it has in a scenario. The ids of a list last only for
     * the call, since a file can hold very many. */
    dc_status (*take)(void *context, const dc_node *prompt, dc_error *err);
    void *context;
    dc_document *document; /* owns the nodes */
    dc_strings *notes;     /* on what is skipped, or might have been meant otherwise */
} dc_prompt_sink;

/* Zeroed are the defaults. */
typedef struct {
    const char *key; /* the field or column that holds the prompt */
    int limit;       /* on the prompts that are taken */
    int block_size;  /* of a trace's hashes */
    int context;     /* of the model, to which a trace's requests are cut; 0 for another engine */
} dc_prompt_file_options;

dc_status dc_prompt_file_read(const dc_prompt_sink *sink, const char *path,
                              dc_prompt_file_options options, dc_error *err);

bool dc_is_prompt_file_name(const char *name); /* by its extension */

#endif
