#include "harness/scenario/node.h"

#include <errno.h>
#include <math.h>
#include <stdarg.h>
#include <string.h>
#include <strings.h>

void dc_document_release(dc_document *document)
{
    for (int i = 0; i < document->nodes.n; i++) {
        dc_node *node = document->nodes.at[i];
        free(node->text);
        free(node->keys.at);
        free(node->items.at);
        free(node);
    }
    free(document->nodes.at);
    dc_strings_free(&document->files);
    *document = (dc_document){ 0 };
}

const char *dc_document_name(dc_document *document, const char *file)
{
    DC_PUSH(document->files, dc_strdup(file));
    return document->files.at[document->files.n - 1];
}

dc_node *dc_node_scalar(dc_document *document, const char *text, size_t size, const char *file,
                        int line)
{
    dc_node *node = dc_alloc(1, sizeof *node);
    *node = (dc_node){ DC_NODE_SCALAR, file, line, dc_strndup(text, size), size };
    DC_PUSH(document->nodes, node);
    return node;
}

dc_node *dc_node_new(dc_document *document, dc_node_kind kind, const char *file, int line)
{
    dc_node *node = dc_node_scalar(document, "", 0, file, line);
    node->kind = kind;
    return node;
}

dc_node *dc_node_from_json(dc_document *document, const json_t *value, const char *file, int line)
{
    dc_node *node;
    const json_t *member;
    if (json_is_string(value)) {
        node = dc_node_scalar(document, json_string_value(value), json_string_length(value), file,
                              line);
        node->quoted = true;
    } else if (json_is_array(value)) {
        size_t i;
        node = dc_node_new(document, DC_NODE_LIST, file, line);
        json_array_foreach (value, i, member)
            DC_PUSH(node->items, dc_node_from_json(document, member, file, line));
    } else if (json_is_object(value)) {
        const char *key;
        node = dc_node_new(document, DC_NODE_MAP, file, line);
        json_object_foreach ((json_t *)value, key, member) {
            DC_PUSH(node->keys, dc_node_scalar(document, key, strlen(key), file, line));
            DC_PUSH(node->items, dc_node_from_json(document, member, file, line));
        }
    } else {
        char *text = dc_json_format(value ? value : json_null());
        node = dc_node_scalar(document, text, strlen(text) - 1, file, line);
        free(text);
    }
    return node;
}

static json_t *to_json(const dc_node *node, bool keeps_spelling)
{
    if (dc_node_is_null(node)) return json_null();
    if (node->kind == DC_NODE_SCALAR) {
        json_t *typed =
            node->quoted ? NULL : json_loadb(node->text, node->size, JSON_DECODE_ANY, NULL);
        char *spelling = typed && keeps_spelling ? dc_json_format(typed) : NULL;
        bool is_kept = typed && (!spelling || (dc_starts_with(spelling, node->text) &&
                                               strlen(spelling) == node->size + 1));
        free(spelling);
        if (!is_kept) json_decref(typed);
        return is_kept ? typed : dc_json_from_bytes(node->text, node->size);
    }
    json_t *json = node->kind == DC_NODE_LIST ? json_array() : json_object();
    for (int i = 0; i < node->items.n; i++) {
        if (node->kind == DC_NODE_LIST)
            json_array_append_new(json, to_json(node->items.at[i], keeps_spelling));
        else
            json_object_set_new(json, node->keys.at[i]->text,
                                to_json(node->items.at[i], keeps_spelling));
    }
    return json;
}

json_t *dc_node_to_json(const dc_node *node)
{
    return to_json(node, false);
}

json_t *dc_node_to_literal(const dc_node *node)
{
    return to_json(node, true);
}

static void add_flow(dc_text *out, const dc_node *node)
{
    dc_text_add_visible(out, node->text, node->size);
    if (node->kind == DC_NODE_SCALAR) return;
    dc_text_puts(out, node->kind == DC_NODE_LIST ? "[" : "{");
    for (int i = 0; i < node->items.n; i++) {
        dc_text_puts(out, i ? "," : "");
        if (node->kind == DC_NODE_MAP) dc_text_printf(out, "%s:", node->keys.at[i]->text);
        add_flow(out, node->items.at[i]);
    }
    dc_text_puts(out, node->kind == DC_NODE_LIST ? "]" : "}");
}

char *dc_node_format(const dc_node *node)
{
    dc_text text = { 0 };
    add_flow(&text, node);
    return dc_text_take(&text);
}

bool dc_node_is_null(const dc_node *node)
{
    if (!node) return true;
    return node->kind == DC_NODE_SCALAR && !node->quoted &&
           (!node->size || dc_streq(node->text, "~") || !strcasecmp(node->text, "null"));
}

static int index_of(const dc_node *map, const char *key)
{
    for (int i = 0; map && i < map->keys.n; i++)
        if (dc_streq(map->keys.at[i]->text, key)) return i;
    return -1;
}

dc_node *dc_node_find(const dc_node *map, const char *key)
{
    int i = index_of(map, key);
    return i < 0 ? NULL : map->items.at[i];
}

dc_node *dc_node_get(const dc_node *map, const char *key)
{
    dc_node *value = dc_node_find(map, key);
    return dc_node_is_null(value) ? NULL : value;
}

void dc_node_put(dc_node *map, dc_node *key, dc_node *value)
{
    int i = index_of(map, key->text);
    if (i >= 0) {
        map->items.at[i] = value;
        return;
    }
    DC_PUSH(map->keys, key);
    DC_PUSH(map->items, value);
}

int dc_node_count(const dc_node *node)
{
    return !node ? 0 : node->kind == DC_NODE_LIST ? node->items.n : 1;
}

const dc_node *dc_node_at(const dc_node *node, int i)
{
    return node->kind == DC_NODE_LIST ? node->items.at[i] : node;
}

bool dc_node_lists(const dc_node *node, const char *text)
{
    for (int i = 0; i < dc_node_count(node); i++)
        if (dc_streq(dc_node_at(node, i)->text, text)) return true;
    return false;
}

void dc_node_error(dc_error *err, const dc_node *node, const char *format, ...)
{
    char cause[sizeof err->message];
    va_list args;
    va_start(args, format);
    vsnprintf(cause, sizeof cause, format, args);
    va_end(args);
    if (node->line)
        dc_error_set(err, "%s:%d: %s", node->file, node->line, cause);
    else
        dc_error_set(err, "%s: %s", node->file, cause);
}

/* Takes `wanted` over. */
static dc_status mismatch(const dc_node *node, const char *what, char *wanted, dc_error *err)
{
    if (node->kind == DC_NODE_SCALAR)
        dc_node_error(err, node, "%s must be %s, not '%.60s'", what, wanted, node->text);
    else
        dc_node_error(err, node, "%s must be %s, not a %s", what, wanted,
                      node->kind == DC_NODE_LIST ? "list" : "mapping");
    free(wanted);
    return DC_ERROR;
}

dc_status dc_node_long(long long *out, const dc_node *node, const char *what, long long low,
                       long long high, dc_error *err)
{
    if (!node) return DC_OK;
    char *end;
    errno = 0;
    long long value = strtoll(node->text, &end, 10);
    bool has_digits = end != node->text;
    if (*end == '.') end += 1 + strspn(end + 1, "0"); /* a spreadsheet's 5.0 */
    if (!has_digits || end != node->text + node->size || errno || value < low || value > high)
        return mismatch(node, what, dc_format("a whole number from %lld to %lld", low, high), err);
    *out = value;
    return DC_OK;
}

dc_status dc_node_int(int *out, const dc_node *node, const char *what, int low, int high,
                      dc_error *err)
{
    long long value = 0;
    DC_TRY(dc_node_long(&value, node, what, low, high, err));
    if (node) *out = (int)value;
    return DC_OK;
}

dc_status dc_node_number(double *out, const dc_node *node, const char *what, double low,
                         double high, dc_error *err)
{
    if (!node) return DC_OK;
    char *end;
    double value = strtod(node->text, &end);
    if (end == node->text || end != node->text + node->size || isnan(value) || value < low ||
        value > high)
        return mismatch(node, what, dc_format("a number from %g to %g", low, high), err);
    *out = value;
    return DC_OK;
}

static int index_in_any_case(const char *const *names, const char *name)
{
    for (int i = 0; names[i]; i++)
        if (strcasecmp(names[i], name) == 0) return i;
    return -1;
}

dc_status dc_node_bool(bool *out, const dc_node *node, const char *what, dc_error *err)
{
    static const char *const names[] = { "false", "true", "no", "yes", "off", "on", NULL };
    if (!node) return DC_OK;
    int index = index_in_any_case(names, node->text);
    if (index < 0) return mismatch(node, what, dc_strdup("true or false"), err);
    *out = index % 2;
    return DC_OK;
}

dc_status dc_node_string(const char **out, const dc_node *node, const char *what, dc_error *err)
{
    if (!node) return DC_OK;
    if (!node->size || strlen(node->text) != node->size)
        return mismatch(node, what, dc_strdup("a text"), err);
    *out = node->text;
    return DC_OK;
}

dc_status dc_node_choice(int *out, const dc_node *node, const char *what, const char *const *names,
                         dc_error *err)
{
    if (!node) return DC_OK;
    int index = index_in_any_case(names, node->text);
    if (index < 0) return mismatch(node, what, dc_name_list(names), err);
    *out = index;
    return DC_OK;
}

dc_status dc_node_unknown_key(const dc_node *key, const char *what, const char *const *names,
                              dc_error *err)
{
    const char *nearest = dc_name_nearest(names, key->text);
    bool is_alike = false; /* in two letters at least */
    for (const char *c = key->text; c[0] && c[1]; c++)
        is_alike |= memmem(nearest, strlen(nearest), c, 2) != NULL;
    char *all = dc_name_list(names);
    dc_node_error(err, key, "unknown key '%.60s' in %s; did you mean '%s'?%s%s%s", key->text, what,
                  nearest, is_alike ? "" : " The keys are ", is_alike ? "" : all,
                  is_alike ? "" : ".");
    free(all);
    return DC_ERROR;
}

dc_status dc_node_check_keys(const dc_node *node, const char *what, const char *const *names,
                             dc_error *err)
{
    if (!node) return DC_OK;
    if (node->kind != DC_NODE_MAP)
        return mismatch(node, what, dc_strdup("a mapping of keys to values"), err);
    for (int i = 0; i < node->keys.n; i++)
        if (dc_name_index(names, node->keys.at[i]->text) < 0)
            return dc_node_unknown_key(node->keys.at[i], what, names, err);
    return DC_OK;
}
