/* The values of the command line's options. */
#include "engine/load/hub.h"
#include "harness/check/shards.h"
#include "harness/mismatch/row.h"
#include "tools/fuzz/fuzz.h"

#include <string.h>

static void try_other_options(const char *value)
{
    json_t *shard;
    if (dc_shard_parse(&shard, value, &ignored) == DC_OK) json_decref(shard);
    dc_fields_map(&(dc_fields){ 0 }, value, &ignored);
    dc_hub_is_id(value);
}

/* Each line is one --set, of a scenario for our engine and of one for a server. */
void fuzz_options(const char *bytes, size_t size)
{
    static const char *const scenarios[] = {
        "model: m\nprompts: &p [a, {ids: [1]}]\nvary: {batch: [1, 2], history: [cold, {after: "
        "*p}]}",
        "server: {url: 'http://127.0.0.1:1', start: [s, '${a}']}\nvars: {a: [1]}\nprompts: [a]\n"
        "vary: {vars.a: [[1], [2]]}",
    };
    char *text = dc_strndup(bytes, size), *rest = text;
    dc_strings sets = { 0 };
    for (char *line; (line = strsep(&rest, "\n"));) {
        if (*line) DC_PUSH(sets, line);
        try_other_options(line);
    }
    for (int i = 0; i < DC_COUNT(scenarios); i++) {
        dc_scenario *scenario;
        save("s.yaml", scenarios[i], strlen(scenarios[i]));
        free(dc_scenario_peek_name("s.yaml", &sets));
        if (dc_scenario_load(&scenario, "s.yaml", &sets, &ignored) == DC_OK)
            dc_scenario_free(scenario);
    }
    free(sets.at);
    free(text);
}
