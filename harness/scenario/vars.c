#include "harness/scenario/vars.h"

#include <string.h>

dc_status dc_vars_set(dc_vars *vars, const char *name, const dc_node *value, dc_error *err)
{
    int i = 0;
    while (i < vars->n && !dc_streq(vars->names[i], name))
        i++;
    if (i == DC_MAX_VARS) return dc_node_fail(err, value, "there can be %d vars", DC_MAX_VARS);
    vars->names[i] = name;
    vars->values[i] = value;
    vars->n = DC_MAX(vars->n, i + 1);
    return DC_OK;
}

dc_status dc_vars_read(dc_vars *vars, const dc_node *map, dc_error *err)
{
    if (map && map->kind != DC_NODE_MAP)
        return dc_node_fail(err, map, "vars must be a mapping of names to values");
    for (int i = 0; map && i < map->keys.n; i++)
        DC_TRY(dc_vars_set(vars, map->keys.at[i]->text, map->items.at[i], err));
    return DC_OK;
}

const dc_node *dc_vars_get(const dc_vars *vars, const char *name)
{
    for (int i = 0; i < vars->n; i++)
        if (dc_streq(vars->names[i], name)) return vars->values[i];
    return NULL;
}

json_t *dc_vars_to_json(const dc_vars *vars)
{
    json_t *json = json_object();
    for (int i = 0; i < vars->n; i++)
        json_object_set_new(json, vars->names[i], dc_node_to_literal(vars->values[i]));
    return json;
}

typedef struct {
    dc_document *document;
    const dc_vars *vars;
    const char *const *kept;
} scope;

/* The value that a scalar stands for, if it is one ${name} and nothing else. */
static const dc_node *whole_value(const scope *in, const dc_node *node)
{
    if (!dc_starts_with(node->text, "${") || !dc_ends_with(node->text, "}")) return NULL;
    char *name = dc_strndup(node->text + 2, strlen(node->text) - 3);
    const dc_node *value = dc_vars_get(in->vars, name);
    free(name);
    return value;
}

static dc_status add_value(dc_text *text, const scope *in, const dc_node *node, const char *name,
                           dc_error *err)
{
    const dc_node *value = dc_vars_get(in->vars, name);
    if (value && value->kind != DC_NODE_SCALAR)
        return dc_node_fail(err, node, "${%s} is not a single value, so it must stand alone", name);
    if (!value && dc_name_index(in->kept, name) < 0)
        return dc_node_fail(err, node, "there is no var '%.60s'; to pass ${ on as it is, write $${",
                            name);
    dc_text_printf(text, value ? "%s" : "${%s}", value ? value->text : name);
    return DC_OK;
}

static dc_status expand(dc_node **out, const scope *in, const dc_node *node, dc_error *err)
{
    dc_text text = { 0 };
    dc_status st = DC_OK;
    for (const char *c = node->text; c < node->text + node->size && st == DC_OK; c++) {
        const char *end = dc_starts_with(c, "${") ? strchr(c, '}') : NULL;
        char *name = end ? dc_strndup(c + 2, end - c - 2) : NULL;
        if (name) st = add_value(&text, in, node, name, err);
        if (!name) dc_text_add(&text, c, 1);
        c = name ? end : c + dc_starts_with(c, "$${");
        free(name);
    }
    *out = dc_node_scalar(in->document, text.size ? text.bytes : "", text.size, node->file,
                          node->line);
    (*out)->quoted = node->quoted;
    free(text.bytes);
    return st;
}

static dc_status substitute(dc_node **out, const scope *in, const dc_node *node, dc_error *err)
{
    *out = (dc_node *)whole_value(in, node);
    if (*out) return DC_OK;
    if (node->kind == DC_NODE_SCALAR) return expand(out, in, node, err);
    *out = dc_node_new(in->document, node->kind, node->file, node->line);
    for (int i = 0; i < node->items.n; i++) {
        dc_node *item;
        DC_TRY(substitute(&item, in, node->items.at[i], err));
        bool splices = item->kind == DC_NODE_LIST && whole_value(in, node->items.at[i]);
        if (node->kind == DC_NODE_MAP) dc_node_put(*out, node->keys.at[i], item);
        for (int j = 0; node->kind == DC_NODE_LIST && j < (splices ? item->items.n : 1); j++)
            DC_PUSH((*out)->items, splices ? item->items.at[j] : item);
    }
    return DC_OK;
}

dc_status dc_vars_substitute(dc_node **out, dc_document *document, const dc_node *node,
                             const dc_vars *vars, const char *const *kept, dc_error *err)
{
    *out = NULL;
    return node ? substitute(out, &(scope){ document, vars, kept }, node, err) : DC_OK;
}

bool dc_node_mentions(const dc_node *node, const char *name)
{
    char *wanted = dc_format("${%s}", name);
    bool found = node && strstr(node->text, wanted);
    free(wanted);
    for (int i = 0; node && !found && i < node->items.n; i++)
        found = dc_node_mentions(node->items.at[i], name);
    return found;
}
