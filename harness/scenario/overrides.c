#include "harness/scenario/overrides.h"

#include "harness/scenario/vars.h"
#include "harness/scenario/yaml.h"

#include <string.h>

#define SOURCE "--set " /* starts the file name of the nodes that a --set made */

const char *const dc_keys_with_vars[] = { "model", "engine", "torch", "golden", "reference", NULL };

static dc_node *with_key(dc_document *document, const dc_node *map, const char *path,
                         dc_node *value, bool is_axis)
{
    bool is_map = map && map->kind == DC_NODE_MAP;
    dc_node *copy = dc_node_new(document, DC_NODE_MAP, is_map ? map->file : value->file,
                                is_map ? map->line : 0);
    for (int i = 0; is_map && i < map->keys.n; i++)
        dc_node_put(copy, map->keys.at[i], map->items.at[i]);
    size_t size = is_axis ? strlen(path) : strcspn(path, "."); /* an axis has dots of its own */
    dc_node *key = dc_node_scalar(document, path, size, value->file, 0);
    if (path[size])
        value = with_key(document, dc_node_get(copy, key->text), path + size + 1, value,
                         dc_streq(key->text, "vary") || dc_streq(key->text, "each"));
    dc_node_put(copy, key, value);
    return copy;
}

dc_node *dc_override_key(dc_document *document, const dc_node *map, const char *path,
                         dc_node *value)
{
    return with_key(document, map, path, value, false);
}

dc_status dc_override_apply(dc_node **root, dc_document *document, const char *set, dc_error *err)
{
    const char *equals = strchr(set, '=');
    if (!equals || equals == set) return dc_fail(err, SOURCE "%s: expected KEY=VALUE", set);
    char *name = dc_format(SOURCE "%.200s", set), *key = dc_strndup(set, equals - set);
    dc_node *value;
    dc_status st =
        dc_yaml_parse(&value, document, equals + 1, strlen(equals + 1), name, false, err);
    if (st == DC_OK) *root = dc_override_key(document, *root, key, value);
    free(key);
    free(name);
    return st;
}

static bool is_from_set(const dc_node *node)
{
    bool is_set = !node->line && dc_starts_with(node->file, SOURCE);
    for (int i = 0; !is_set && i < node->items.n; i++)
        is_set = is_from_set(node->items.at[i]);
    return is_set;
}

/* Each NAME of a ${NAME}, at any depth. */
static void add_var_names(dc_strings *names, const dc_node *node)
{
    if (!node) return;
    for (const char *at = node->text; (at = strstr(at, "${")); at += 2)
        if (strchr(at, '}') && (at == node->text || at[-1] != '$'))
            DC_PUSH(*names, dc_strndup(at + 2, strcspn(at + 2, "}")));
    for (int i = 0; i < node->items.n; i++)
        add_var_names(names, node->items.at[i]);
}

/* Ended by NULL. */
static dc_strings var_names_in(const dc_node *root, bool with_launch)
{
    dc_strings names = { 0 };
    for (int i = 0; dc_keys_with_vars[i]; i++)
        add_var_names(&names, dc_node_get(root, dc_keys_with_vars[i]));
    if (with_launch) {
        add_var_names(&names, dc_node_get(root, "server"));
        add_var_names(&names, dc_node_get(root, "command"));
    }
    DC_PUSH(names, NULL);
    return names;
}

/* `key` is dotted, as a --set has it. An axis may leave out "engine.". */
static void note_if_axis(dc_strings *notes, const dc_node *root, const char *key)
{
    static const char *const sections[] = { "each", "vary" };
    const char *spellings[] = { key, dc_starts_with(key, "engine.") ? strchr(key, '.') + 1 : key };
    for (int s = 0; s < DC_COUNT(sections); s++) {
        for (int i = 0; i < DC_COUNT(spellings); i++) {
            if (!dc_node_get(dc_node_get(root, sections[s]), spellings[i])) continue;
            DC_PUSH(
                *notes,
                dc_format(
                    SOURCE
                    "%s has no effect, because %s.%s overrides it in every run; set that instead",
                    key, sections[s], spellings[i]));
            return;
        }
    }
}

/* `key` is "vars.NAME". */
static void note_var(dc_strings *notes, const dc_node *root, const char *key)
{
    const char *name = key + strlen(DC_VARS_PREFIX);
    dc_strings used = var_names_in(root, true), used_once = var_names_in(root, false);
    const char *const *names = (const char *const *)used.at;
    if (dc_name_index(names, name) < 0) {
        dc_text note = { 0 };
        dc_text_printf(&note, SOURCE "%s has no effect, because nothing uses ${%s}", key, name);
        if (names[0])
            dc_text_printf(&note, "; did you mean vars.%s?", dc_name_nearest(names, name));
        DC_PUSH(*notes, dc_text_take(&note));
    } else if (dc_name_index((const char *const *)used_once.at, name) < 0) {
        note_if_axis(notes, root, key);
    }
    dc_strings_free(&used_once);
    dc_strings_free(&used);
}

void dc_override_note_unused(dc_strings *notes, const dc_node *root)
{
    static const char *const sections[] = { "vars", "engine", "torch", "generate" };
    for (int s = 0; s < DC_COUNT(sections); s++) {
        const dc_node *map = dc_node_get(root, sections[s]);
        for (int i = 0; map && i < map->keys.n; i++) {
            if (!is_from_set(map->items.at[i])) continue;
            char *key = dc_format("%s.%s", sections[s], map->keys.at[i]->text);
            if (dc_starts_with(key, DC_VARS_PREFIX))
                note_var(notes, root, key);
            else
                note_if_axis(notes, root, key);
            free(key);
        }
    }
}
