#include "harness/scenario/torch.h"

#include "base/file.h"

#include <string.h>

bool dc_pins_add(dc_pins *pins, const char *name)
{
    for (int i = 0; i < pins->n; i++)
        if (dc_streq(pins->at[i], name)) return true;
    if (pins->n == DC_MAX_PINS || strlen(name) >= DC_MAX_PIN_NAME) return false;
    memcpy(pins->at[pins->n++], name, strlen(name) + 1);
    return true;
}

dc_status dc_pins_read(void *field, const dc_node *value, dc_error *err)
{
    dc_pins *pins = field;
    pins->n = 0;
    for (int i = 0; i < dc_node_count(value); i++) {
        const char *name = "";
        DC_TRY(dc_node_string(&name, dc_node_at(value, i), "a pin", err));
        if (!dc_pins_add(pins, name))
            return dc_node_fail(err, value, "there can be %d pins, of %d bytes each", DC_MAX_PINS,
                                DC_MAX_PIN_NAME - 1);
    }
    return DC_OK;
}

json_t *dc_pins_to_json(const void *field)
{
    const dc_pins *pins = field;
    json_t *names = pins->n ? json_array() : NULL;
    for (int i = 0; i < pins->n; i++)
        json_array_append_new(names, dc_json_from_string(pins->at[i]));
    return names;
}

json_t *dc_torch_source_to_json(const char *source, const char *folder)
{
    const char *function = strstr(source, ".py:");
    char *name =
             function ? dc_strndup(source, function + strlen(".py") - source) : dc_strdup(source),
         *path = dc_path_resolve(folder, name), *absolute = dc_path_absolute(path),
         *whole = dc_format("%s%s", dc_path_exists(path) ? absolute : name, source + strlen(name));
    json_t *json = dc_json_from_string(whole);
    free(whole);
    free(absolute);
    free(path);
    free(name);
    return json;
}
