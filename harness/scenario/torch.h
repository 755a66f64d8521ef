/* torch.h: the keys of a scenario's `torch`. Each is an axis too, but `python`, `host` and `calls`.
 */
#ifndef DC_TORCH_SETTINGS_H
#define DC_TORCH_SETTINGS_H

#include "harness/scenario/node.h"

enum { DC_MAX_PINS = 24, DC_MAX_PIN_NAME = 64 };

/* Names of ops, or of classes of modules. */
typedef struct {
    int n;
    char at[DC_MAX_PINS][DC_MAX_PIN_NAME];
} dc_pins;

/* Its strings are borrowed from the scenario, and NULL where the model has its own way. */
typedef struct {
    const char *model, *load; /* one of the two */
    const char *attention, *cache, *device;
    const char *python;
    const char *host; /* the socket of a Python process that has the model already */
    bool calls;       /* which calls it by functions of its own, with their own prompts */
    int dtype;        /* or -1 */
    int threads;
    bool compile, widen;
    dc_pins pin;
} dc_torch_settings;

bool dc_pins_add(dc_pins *pins, const char *name); /* false if there is no room for it */

/* For the table of settings. */
dc_status dc_pins_read(void *pins, const dc_node *value, dc_error *err);
json_t *dc_pins_to_json(const void *pins); /* NULL for none */

/* `model` or `load`, with the path that it may start with made absolute. */
json_t *dc_torch_source_to_json(const char *source, const char *folder);

#endif
