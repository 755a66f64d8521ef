/* internal.h: what the readers of the kinds of rows share. A table's record and a line of JSON both
 * become a JSON object, and rows.c finds the prompt in either. */
#ifndef DC_PROMPT_FILE_INTERNAL_H
#define DC_PROMPT_FILE_INTERNAL_H

#include "harness/scenario/fields.h"
#include "harness/scenario/prompt_file/prompt_file.h"

typedef struct {
    const dc_prompt_sink *sink;
    dc_prompt_file_options options;
    dc_node at; /* the file and the line */
    int n_prompts;
    bool is_full;    /* a prompt beyond the limit was met, so reading can stop */
    bool is_table;   /* its fields are cells, which are all text */
    dc_document ids; /* of the current row */
    json_t *unused_keys;
    json_t *remarks; /* sentences, each made once */

    int n_headings, longest_row; /* in a file of ids */
    double first_arrival;        /* in a trace, in milliseconds */
} dc_row_reader;

dc_node *dc_row_scalar(dc_row_reader *r, const char *text);
dc_node *dc_row_prompt(dc_row_reader *r, const char *key, dc_node *content); /* {key: content} */
dc_node *dc_row_node(dc_row_reader *r, const json_t *value);
dc_status dc_row_deliver(dc_row_reader *r, const dc_node *prompt, dc_error *err);
#define dc_row_remark(r, ...) dc_json_add_line((r)->remarks, __VA_ARGS__)
#define dc_row_fail(err, r, ...) dc_node_fail(err, &(r)->at, __VA_ARGS__)

/* ids.c */
bool dc_looks_like_ids(const char *text); /* only numbers, and what may stand between them */
dc_status dc_split_ids(dc_node **list, dc_row_reader *r, const char *text, dc_error *err);
dc_status dc_read_id_row(dc_row_reader *r, const char *row, dc_error *err);

/* table.c and json.c: a whole file. */
dc_status dc_read_table(dc_row_reader *r, const char *text, char separator, dc_error *err);
dc_status dc_read_json(dc_row_reader *r, char *text, dc_error *err); /* or a line; it is changed */

/* rows.c */
dc_status dc_read_row(dc_row_reader *r, const json_t *row, dc_error *err);
bool dc_names_a_prompt(const char *name);
bool dc_names_ids(const char *name);

/* chats.c */
typedef enum {
    DC_CHAT_REQUEST,      /* its messages are used whole */
    DC_CHAT_CONVERSATION, /* a record with replies, which becomes the request for the last */
    DC_CHAT_RESPONSES,    /* the input of a request to /v1/responses */
} dc_chat_form;

bool dc_is_turn(const json_t *value);

/* A scenario's entry, or NULL for a conversation that is skipped. `row` may add a system prompt,
 * tools and the template's arguments. */
dc_status dc_chat_entry(json_t **out, dc_row_reader *r, const json_t *turns, dc_chat_form form,
                        const json_t *row, dc_error *err);
void dc_row_use(dc_row_reader *r, const json_t *row, const json_t *value); /* it gets no note */

/* traces.c */
bool dc_names_a_length(const char *name); /* of a request's prompt */
bool dc_is_request_of_trace(const json_t *row);
dc_status dc_read_request_of_trace(dc_row_reader *r, const json_t *row, dc_error *err);

#endif
