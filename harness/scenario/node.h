/* node.h: a YAML or JSON document in which every value knows its file and line. Scalars stay text
 * until a reader asks for a type, so a prompt that looks like a number is still a prompt. */
#ifndef DC_NODE_H
#define DC_NODE_H

#include "base/json.h"

enum { DC_MAX_VALUES = 4000000 }; /* in a scenario, or in one row of a prompt file */

typedef enum { DC_NODE_SCALAR, DC_NODE_LIST, DC_NODE_MAP } dc_node_kind;

typedef struct dc_node dc_node;
struct dc_node {
    dc_node_kind kind;
    const char *file;
    int line;   /* 0 where there are no lines, as in a --set */
    char *text; /* of a scalar; "" otherwise */
    size_t size;
    bool quoted;
    DC_LIST(dc_node *) keys, items; /* a list has no keys */
};

/* Owns nodes, which may be shared, and the names of their files. Zeroed is empty. */
typedef struct {
    DC_LIST(dc_node *) nodes;
    dc_strings files;
} dc_document;

void dc_document_release(dc_document *document);
const char *dc_document_name(dc_document *document, const char *file); /* a copy that it owns */

/* `file` must outlive the node. */
dc_node *dc_node_new(dc_document *document, dc_node_kind kind, const char *file, int line);
dc_node *dc_node_scalar(dc_document *document, const char *text, size_t size, const char *file,
                        int line);
dc_node *dc_node_from_json(dc_document *document, const json_t *value, const char *file, int line);
json_t *dc_node_to_json(const dc_node *node); /* plain scalars get the type that they look like */

/* The same, but a scalar that JSON would spell otherwise, such as 1.50, stays a string. */
json_t *dc_node_to_literal(const dc_node *node);

/* The caller frees it. Flow style, on one line, without spaces: [matmul,norm] */
DC_NONNULL char *dc_node_format(const dc_node *node);

bool dc_node_is_null(const dc_node *node);                  /* true for NULL too */
dc_node *dc_node_find(const dc_node *map, const char *key); /* NULL if absent */
dc_node *dc_node_get(const dc_node *map, const char *key);  /* NULL if absent or null */
void dc_node_put(dc_node *map, dc_node *key, dc_node *value);

/* Where a list is expected, anything else counts as a list of one, and NULL as an empty one. */
int dc_node_count(const dc_node *node);
const dc_node *dc_node_at(const dc_node *node, int i);
bool dc_node_lists(const dc_node *node, const char *text);

/* "FILE:LINE: message" */
void dc_node_error(dc_error *err, const dc_node *node, const char *format, ...) DC_PRINTF(3, 4);
#define dc_node_fail(err, node, ...) (dc_node_error(err, node, __VA_ARGS__), DC_ERROR)

/* Each of these says "`what` must be ...". A NULL node leaves *out as it is. */
dc_status dc_node_int(int *out, const dc_node *node, const char *what, int low, int high,
                      dc_error *err);
dc_status dc_node_long(long long *out, const dc_node *node, const char *what, long long low,
                       long long high, dc_error *err);
dc_status dc_node_number(double *out, const dc_node *node, const char *what, double low,
                         double high, dc_error *err);
dc_status dc_node_bool(bool *out, const dc_node *node, const char *what, dc_error *err);
dc_status dc_node_string(const char **out, const dc_node *node, const char *what, dc_error *err);
dc_status dc_node_choice(int *out, const dc_node *node, const char *what, const char *const *names,
                         dc_error *err);

/* The node, unless NULL, must be a mapping whose keys are all among `names`, which NULL ends. */
dc_status dc_node_check_keys(const dc_node *node, const char *what, const char *const *names,
                             dc_error *err);
dc_status dc_node_unknown_key(const dc_node *key, const char *what, const char *const *names,
                              dc_error *err);

#endif
