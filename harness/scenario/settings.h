/* settings.h: the keys of `engine` and `generate`, as one table. It reads them from a scenario,
 * overrides them for an axis, and writes them into jobs, results and goldens. */
#ifndef DC_SETTINGS_H
#define DC_SETTINGS_H

#include "engine/engine.h"
#include "harness/scenario/node.h"

enum { DC_DTYPE_OF_CHECKPOINT = -1 };

typedef struct {
    dc_engine_settings engine;
    dc_generate generate;

} dc_settings;

typedef struct dc_setting dc_setting;

dc_settings dc_settings_default(void);

/* `section` is "engine" or "generate", and `map` may be NULL. */
dc_status dc_settings_read(dc_settings *settings, const char *section, const dc_node *map,
                           dc_error *err);

/* By the name of its axis: "batch", "generate.max_tokens". NULL if there is none. */
const dc_setting *dc_setting_find(const char *name);
const char *dc_setting_name_at(int i); /* NULL past the last */
dc_status dc_setting_apply(dc_settings *settings, const dc_setting *setting, const dc_node *value,
                           dc_error *err);

/* The field of a run's `observed` that shows the setting at work, or NULL. */
const char *dc_setting_evidence(const dc_setting *setting);

/* The keys of one section, which dc_settings_read reads back. */
json_t *dc_settings_to_json(const dc_settings *settings, const char *section);

#endif
