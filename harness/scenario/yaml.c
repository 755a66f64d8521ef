#include "harness/scenario/yaml.h"

#include "base/text_file.h"

#include <yaml.h>

enum { MAX_DEPTH = 32, MAX_KEYS = 1000 };

/* An alias counts as all that it stands for, which defuses alias bombs. */
typedef struct {
    long n_values;
    size_t n_bytes;
    int depth;
} extent;

typedef struct {
    dc_node *node;
    extent extent;
} anchor;

typedef struct {
    yaml_parser_t parser;
    yaml_event_t event; /* the current one */
    dc_document *document;
    const char *file;
    bool has_lines;
    extent total; /* its depth is the greatest within the current node */
    DC_LIST(anchor) anchors;
    json_t *anchor_by_name;
    dc_error *err;
} reader;

static dc_node place(const reader *r, yaml_mark_t mark)
{
    return (dc_node){ .file = r->file, .line = r->has_lines ? (int)mark.line + 1 : 0 };
}

static dc_status advance(reader *r)
{
    yaml_event_delete(&r->event);
    if (yaml_parser_parse(&r->parser, &r->event)) return DC_OK;
    const yaml_parser_t *p = &r->parser;
    dc_node at = place(r, p->error == YAML_READER_ERROR ? p->mark : p->problem_mark);
    if (p->error == YAML_SCANNER_ERROR && p->buffer.pointer[0] == '\t')
        return dc_node_fail(r->err, &at,
                            "not valid YAML: this line has a tab where only spaces may stand");
    if (memmem(p->input.string.start, p->input.string.end - p->input.string.start, ":\xc2\xa0", 3))
        return dc_node_fail(
            r->err, &at,
            "not valid YAML: %s; a colon is followed by a no-break space; use a plain space",
            p->problem);
    if (!p->context || !r->has_lines)
        return dc_node_fail(r->err, &at, "not valid YAML: %s", p->problem);
    return dc_node_fail(r->err, &at, "not valid YAML: %s %s that starts on line %zu", p->problem,
                        p->context, p->context_mark.line + 1);
}

static dc_status read_node(dc_node **out, reader *r, int depth);

/* `<<` brings in the keys of other mappings, unless this one has them too. */
static dc_status merge(dc_node *map, const dc_node *sources, dc_error *err)
{
    for (int s = 0; s < dc_node_count(sources); s++) {
        const dc_node *source = dc_node_at(sources, s);
        if (source->kind != DC_NODE_MAP) return dc_node_fail(err, source, "<< takes a mapping");
        for (int i = 0; i < source->keys.n; i++)
            if (!dc_node_find(map, source->keys.at[i]->text))
                dc_node_put(map, source->keys.at[i], source->items.at[i]);
    }
    return DC_OK;
}

static dc_status read_map(dc_node *map, reader *r, int depth)
{
    dc_node *sources = NULL;
    while (r->event.type != YAML_MAPPING_END_EVENT) {
        dc_node *key, *value;
        DC_TRY(read_node(&key, r, depth));
        DC_TRY(read_node(&value, r, depth));
        bool merges = !key->quoted && dc_streq(key->text, "<<");
        if (key->kind != DC_NODE_SCALAR)
            return dc_node_fail(r->err, key, "a key must be a plain name");
        if (map->keys.n == MAX_KEYS)
            return dc_node_fail(r->err, key, "more than %d keys in one mapping", MAX_KEYS);
        if (merges ? sources : dc_node_find(map, key->text))
            return dc_node_fail(r->err, key, "the key '%.60s' is given twice", key->text);
        if (merges)
            sources = value;
        else
            dc_node_put(map, key, value);
    }
    return merge(map, sources, r->err);
}

static dc_status read_list(dc_node *list, reader *r, int depth)
{
    while (r->event.type != YAML_SEQUENCE_END_EVENT) {
        dc_node *item;
        DC_TRY(read_node(&item, r, depth));
        DC_PUSH(list->items, item);
    }
    return DC_OK;
}

static dc_status check_extent(const reader *r, const dc_node *at)
{
    if (r->total.depth > MAX_DEPTH)
        return dc_node_fail(r->err, at, "nested more than %d deep", MAX_DEPTH);
    if (r->total.n_values > DC_MAX_VALUES)
        return dc_node_fail(r->err, at, "more than %d values", DC_MAX_VALUES);
    if (r->total.n_bytes > DC_MAX_TEXT_FILE)
        return dc_node_fail(r->err, at, "more than %d MiB, with its aliases",
                            DC_MAX_TEXT_FILE >> 20);
    return DC_OK;
}

static dc_status read_alias(dc_node **out, reader *r, const dc_node *at, int depth)
{
    const char *name = (const char *)r->event.data.alias.anchor;
    const json_t *index = json_object_get(r->anchor_by_name, name);
    if (!index || !r->anchors.at)
        return dc_node_fail(r->err, at, "no anchor &%.60s ends before this alias", name);
    const anchor *a = &r->anchors.at[json_integer_value(index)];
    *out = a->node;
    r->total =
        (extent){ r->total.n_values + a->extent.n_values, r->total.n_bytes + a->extent.n_bytes,
                  DC_MAX(r->total.depth, depth + a->extent.depth) };
    DC_TRY(check_extent(r, at));
    return advance(r);
}

static dc_status read_content(dc_node **out, reader *r, const dc_node *at, int depth)
{
    const yaml_event_t *e = &r->event;
    bool is_scalar = e->type == YAML_SCALAR_EVENT, is_map = e->type == YAML_MAPPING_START_EVENT;
    r->total = (extent){ r->total.n_values + 1,
                         r->total.n_bytes + (is_scalar ? e->data.scalar.length : 0), depth };
    DC_TRY(check_extent(r, at));
    if (is_scalar) {
        *out = dc_node_scalar(r->document, (const char *)e->data.scalar.value,
                              e->data.scalar.length, at->file, at->line);
        (*out)->quoted = !e->data.scalar.plain_implicit;
        return DC_OK;
    }
    *out = dc_node_new(r->document, is_map ? DC_NODE_MAP : DC_NODE_LIST, at->file, at->line);
    DC_TRY(advance(r));
    return is_map ? read_map(*out, r, depth + 1) : read_list(*out, r, depth + 1);
}

static char *copy_anchor_name(const yaml_event_t *e)
{
    const yaml_char_t *name = e->type == YAML_SCALAR_EVENT          ? e->data.scalar.anchor
                              : e->type == YAML_MAPPING_START_EVENT ? e->data.mapping_start.anchor
                                                                    : e->data.sequence_start.anchor;
    return name ? dc_strdup((const char *)name) : NULL;
}

/* Reads the node that starts at the current event, and moves past it. */
static dc_status read_node(dc_node **out, reader *r, int depth)
{
    dc_node at = place(r, r->event.start_mark);
    if (r->event.type == YAML_ALIAS_EVENT) return read_alias(out, r, &at, depth);
    char *name = copy_anchor_name(&r->event);
    extent before = r->total;
    dc_status st = read_content(out, r, &at, depth);
    if (st == DC_OK && name) {
        json_object_set_new(r->anchor_by_name, name, json_integer(r->anchors.n));
        DC_PUSH(r->anchors,
                (anchor){ *out,
                          { r->total.n_values - before.n_values, r->total.n_bytes - before.n_bytes,
                            r->total.depth - depth } });
    }
    r->total.depth = DC_MAX(r->total.depth, before.depth);
    free(name);
    return st == DC_OK ? advance(r) : st;
}

static dc_status read_stream(dc_node **out, reader *r)
{
    *out = dc_node_scalar(r->document, "", 0, r->file, r->has_lines);
    DC_TRY(advance(r));
    DC_TRY(advance(r));
    for (bool first = true; r->event.type == YAML_DOCUMENT_START_EVENT; first = false) {
        dc_node *root;
        DC_TRY(advance(r));
        DC_TRY(read_node(&root, r, 0));
        if (!first && !dc_node_is_null(root))
            return dc_node_fail(r->err, root,
                                "a second YAML document starts here; a file holds one");
        if (first) *out = root;
        DC_TRY(advance(r));
    }
    return DC_OK;
}

dc_status dc_yaml_parse(dc_node **out, dc_document *document, const char *text, size_t size,
                        const char *name, bool has_lines, dc_error *err)
{
    reader r = { .document = document,
                 .file = dc_document_name(document, name),
                 .has_lines = has_lines,
                 .err = err };
    if (!yaml_parser_initialize(&r.parser)) return dc_fail(err, "out of memory");
    yaml_parser_set_input_string(&r.parser, (const unsigned char *)text, size);
    r.anchor_by_name = json_object();
    dc_status st = read_stream(out, &r);
    json_decref(r.anchor_by_name);
    free(r.anchors.at);
    yaml_event_delete(&r.event);
    yaml_parser_delete(&r.parser);
    return st;
}
