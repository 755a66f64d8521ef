#include "harness/scenario/emit.h"

#include <string.h>
#include <strings.h>
#include <yaml.h>

static int add_scalar(yaml_document_t *document, const char *text, size_t size, bool is_quoted)
{
    return yaml_document_add_scalar(document, NULL, (const yaml_char_t *)text, (int)size,
                                    is_quoted ? YAML_DOUBLE_QUOTED_SCALAR_STYLE
                                              : YAML_ANY_SCALAR_STYLE);
}

/* libyaml quotes what its syntax needs; a text that would be read as another type is our matter. */
static int add_string(yaml_document_t *document, const char *text, size_t size)
{
    json_t *typed = json_loadb(text, size, JSON_DECODE_ANY, NULL);
    bool is_quoted = typed || !size || dc_streq(text, "~") || !strcasecmp(text, "null");
    json_decref(typed);
    return add_scalar(document, text, size, is_quoted);
}

/* The shortest decimal that reads back as the same number. */
static int add_plain(yaml_document_t *document, const json_t *value)
{
    char *text = NULL;
    for (int digits = 6; digits <= 17; digits++) {
        free(text);
        text = json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(digits));
        if (!json_is_real(value) || strtod(text, NULL) == json_real_value(value)) break;
    }
    int node = add_scalar(document, text, strlen(text), false);
    free(text);
    return node;
}

static int add_value(yaml_document_t *document, json_t *value, bool is_block)
{
    if (json_is_string(value))
        return add_string(document, json_string_value(value), json_string_length(value));
    json_t *member;
    if (json_is_array(value)) {
        int list = yaml_document_add_sequence(
            document, NULL, is_block ? YAML_BLOCK_SEQUENCE_STYLE : YAML_FLOW_SEQUENCE_STYLE);
        size_t i;
        json_array_foreach (value, i, member)
            yaml_document_append_sequence_item(document, list, add_value(document, member, false));
        return list;
    }
    if (!json_is_object(value)) return add_plain(document, value);
    int map = yaml_document_add_mapping(
        document, NULL, is_block ? YAML_BLOCK_MAPPING_STYLE : YAML_FLOW_MAPPING_STYLE);
    static const char *const long_ones[] = { "prompts",  "vary",     "server",
                                             "diagnose", "remedies", NULL };
    const char *key;
    json_object_foreach (value, key, member) {
        int name = add_string(document, key, strlen(key));
        bool has_lines = is_block && dc_name_index(long_ones, key) >= 0;
        yaml_document_append_mapping_pair(document, map, name,
                                          add_value(document, member, has_lines));
    }
    return map;
}

static int append(void *text, unsigned char *bytes, size_t size)
{
    dc_text_add(text, bytes, size);
    return 1;
}

void dc_yaml_emit(dc_text *out, const json_t *scenario)
{
    yaml_document_t document;
    yaml_emitter_t emitter;
    yaml_document_initialize(&document, NULL, NULL, NULL, 1, 1);
    add_value(&document, (json_t *)scenario, true);
    yaml_emitter_initialize(&emitter);
    yaml_emitter_set_output(&emitter, append, out);
    yaml_emitter_set_unicode(&emitter, 1);
    yaml_emitter_set_width(&emitter, 96);
    yaml_emitter_dump(&emitter, &document); /* which frees the document */
    yaml_emitter_close(&emitter);
    yaml_emitter_delete(&emitter);
}
