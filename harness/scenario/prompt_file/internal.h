/* internal.h: what the readers of the kinds of rows share. */
#ifndef DC_PROMPT_FILE_INTERNAL_H
#define DC_PROMPT_FILE_INTERNAL_H

#include "harness/scenario/prompt_file/prompt_file.h"

typedef struct {
    const dc_prompt_sink *sink;
    dc_node at; /* the file and the line */
    int n_prompts;
    dc_document ids; /* of the current row */
    json_t *unused_keys;
    json_t *remarks; /* sentences, each made once */
} dc_row_reader;

dc_node *dc_row_scalar(dc_row_reader *r, const char *text);
dc_node *dc_row_prompt(dc_row_reader *r, const char *key, dc_node *content); /* {key: content} */
dc_status dc_row_deliver(dc_row_reader *r, const dc_node *prompt, dc_error *err);
#define dc_row_remark(r, ...) dc_json_add_line((r)->remarks, __VA_ARGS__)

/* Each may change the text that it is given. */
dc_status dc_read_id_row(dc_row_reader *r, char *row, dc_error *err);
dc_status dc_read_json_rows(dc_row_reader *r, char *text, dc_error *err); /* a line, or a file */

#endif
