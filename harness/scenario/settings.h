/* settings.h: all that can differ between two runs, as one table. It reads settings from a
 * scenario, overrides them for an axis, and writes them into jobs, results and goldens. */
#ifndef DC_SETTINGS_H
#define DC_SETTINGS_H

#include "engine/engine.h"
#include "harness/scenario/cluster.h"
#include "harness/scenario/torch.h"
#include "harness/scenario/vars.h"
#include "harness/scenario/workload.h"

enum { DC_DTYPE_OF_CHECKPOINT = -1 };

typedef struct {
    const char *import, *export; /* as the scenario has them, or NULL */
    int clock;                   /* the seed of a scripted one, or 0 */
} dc_tuning_files;

/* How a server is looked into. */
typedef enum {
    DC_UNPROBED,
    DC_PROBED,         /* as it is launched, which may hide all but its logits */
    DC_PROBED_EAGERLY, /* launched so that its modules show */
    DC_WITHOUT_GRAPHS, /* but still compiled */
} dc_probing;

/* It borrows from the scenario's nodes. */
typedef struct {
    dc_engine_settings engine;
    dc_tuning_files tuning;
    dc_cluster cluster;
    dc_torch_settings torch; /* a probed server has its `pin` and `widen` too */
    dc_probing probing;
    dc_generate generate;
    dc_workload workload;
    dc_vars vars;
} dc_settings;

typedef struct dc_setting dc_setting;

dc_settings dc_settings_default(void);

/* `section` is "engine", "torch", "generate" or "workload", whose keys are only axes. `map` may be
 * NULL. */
dc_status dc_settings_read(dc_settings *settings, const char *section, const dc_node *map,
                           dc_error *err);

/* By the name of its axis: "batch", "generate.max_tokens". NULL if there is none. All vars share
 * one, which has no value of its own. */
const dc_setting *dc_setting_find(const char *name);
const char *dc_setting_name_at(int i); /* NULL past the last */
json_t *dc_setting_value(const dc_settings *settings, const dc_setting *setting); /* even if off */
bool dc_setting_copy(dc_settings *to, const dc_settings *from,
                     const dc_setting *setting); /* true if it changed */

/* By the name of an axis, which may be a var's. */
dc_status dc_settings_set(dc_settings *settings, const char *axis, const dc_node *value,
                          dc_error *err);
json_t *dc_settings_get(const dc_settings *settings, const char *axis);

/* False if its values, even where they are numbers, have no order: seeds, say. */
bool dc_setting_is_ordered(const dc_setting *setting);

/* The field of a run's `observed` with the number that `auto` or `whole` stood for, or NULL. */
const char *dc_setting_resolved_in(const dc_setting *setting);

/* The field of a run's `observed` that shows the setting at work, or NULL. */
const char *dc_setting_evidence(const dc_setting *setting);

/* The keys of one section, which dc_settings_read reads back. Those that are off are left out. */
json_t *dc_settings_to_json(const dc_settings *settings, const char *section);
dc_status dc_settings_read_json(dc_settings *settings, const char *section, const json_t *json,
                                const char *source, dc_error *err);

/* Two requests were told to choose their tokens alike; or to end alike. */
bool dc_choose_alike(const dc_generate *a, const dc_generate *b);
bool dc_end_alike(const dc_generate *a, const dc_generate *b);

#endif
