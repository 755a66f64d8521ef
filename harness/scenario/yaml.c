#include "harness/scenario/yaml.h"

#include "base/file.h"

#include <iconv.h>
#include <stdint.h>
#include <string.h>
#include <yaml.h>

/* MAX_VALUES counts an alias as all that it stands for, which defuses alias bombs. */
enum { MAX_FILE_SIZE = 256 << 20, MAX_DEPTH = 32, MAX_KEYS = 1000, MAX_VALUES = 4000000 };

static dc_status from_utf16(dc_text *out, dc_text *raw, const char *path, dc_error *err)
{
    size_t in_left = raw->size, out_left = 2 * raw->size;
    char *in = raw->bytes, *buffer = dc_alloc(out_left, 1), *end = buffer;
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    bool opened = (intptr_t)converter != -1;
    bool converted = opened && iconv(converter, &in, &in_left, &end, &out_left) != (size_t)-1;
    if (opened) iconv_close(converter);
    dc_text_add(out, buffer, end - buffer);
    free(buffer);
    return converted ? DC_OK : dc_fail(err, "%s: cannot read it as UTF-16; save it as UTF-8", path);
}

dc_status dc_read_text_file(dc_text *out, const char *path, dc_error *err)
{
    dc_text raw = { 0 };
    dc_status st = dc_file_read(&raw, path, MAX_FILE_SIZE, err);
    if (st != DC_OK) goto done;
    if (dc_starts_with(raw.bytes, "\xff\xfe") || dc_starts_with(raw.bytes, "\xfe\xff")) {
        st = from_utf16(out, &raw, path, err);
        goto done;
    }
    size_t bom = dc_starts_with(raw.bytes, "\xef\xbb\xbf") ? 3 : 0;
    size_t n_valid = strnlen(raw.bytes, dc_utf8_valid_prefix(raw.bytes, raw.size));
    int line = 1;
    for (size_t i = 0; i < n_valid; i++)
        line += raw.bytes[i] == '\n';
    if (n_valid < raw.size)
        st = dc_fail(err, "%s:%d: this is not UTF-8 text; save the file as UTF-8", path, line);
    dc_text_add(out, raw.bytes + bom, raw.size - bom);
done:
    free(raw.bytes);
    return st;
}

typedef struct {
    char *name;
    dc_node *node;
    long n_values;
} anchor;

typedef struct {
    yaml_parser_t parser;
    yaml_event_t event; /* the current one */
    dc_document *document;
    const char *file;
    bool has_lines;
    long n_values;
    DC_LIST(anchor) anchors;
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

static dc_status read_alias(dc_node **out, reader *r, const dc_node *at)
{
    const char *name = (const char *)r->event.data.alias.anchor;
    for (int i = r->anchors.n - 1; i >= 0; i--) {
        if (!r->anchors.at[i].node || !dc_streq(r->anchors.at[i].name, name)) continue;
        *out = r->anchors.at[i].node;
        r->n_values += r->anchors.at[i].n_values;
        return advance(r);
    }
    return dc_node_fail(r->err, at, "no anchor &%.60s ends before this alias", name);
}

/* Reads the node that starts at the current event, and moves past it. */
static dc_status read_node(dc_node **out, reader *r, int depth)
{
    const yaml_event_t *e = &r->event;
    dc_node at = place(r, e->start_mark);
    if (depth > MAX_DEPTH) return dc_node_fail(r->err, &at, "nested more than %d deep", MAX_DEPTH);
    if (r->n_values > MAX_VALUES)
        return dc_node_fail(r->err, &at, "more than %d values", MAX_VALUES);
    if (e->type == YAML_ALIAS_EVENT) return read_alias(out, r, &at);

    bool is_scalar = e->type == YAML_SCALAR_EVENT, is_map = e->type == YAML_MAPPING_START_EVENT;
    const yaml_char_t *name = is_scalar ? e->data.scalar.anchor
                              : is_map  ? e->data.mapping_start.anchor
                                        : e->data.sequence_start.anchor;
    int slot = name ? r->anchors.n : -1;
    long before = r->n_values++;
    if (name) DC_PUSH(r->anchors, (anchor){ dc_strdup((const char *)name) });
    if (is_scalar) {
        *out = dc_node_scalar(r->document, (const char *)e->data.scalar.value,
                              e->data.scalar.length, at.file, at.line);
        (*out)->quoted = !e->data.scalar.plain_implicit;
    } else {
        *out = dc_node_new(r->document, is_map ? DC_NODE_MAP : DC_NODE_LIST, at.file, at.line);
        DC_TRY(advance(r));
        DC_TRY(is_map ? read_map(*out, r, depth + 1) : read_list(*out, r, depth + 1));
    }
    if (slot >= 0)
        r->anchors.at[slot] = (anchor){ r->anchors.at[slot].name, *out, r->n_values - before };
    return advance(r);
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
        if (r->n_values > MAX_VALUES)
            return dc_node_fail(r->err, root, "more than %d values", MAX_VALUES);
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
    dc_status st = read_stream(out, &r);
    for (int i = 0; i < r.anchors.n; i++)
        free(r.anchors.at[i].name);
    free(r.anchors.at);
    yaml_event_delete(&r.event);
    yaml_parser_delete(&r.parser);
    return st;
}
