/* `detcheck selftest`: plants each known fault, and shows that the check finds it. */
#include "base/embed.h"
#include "harness/check/check.h"
#include "harness/cli/cli.h"
#include "harness/scenario/emit.h"
#include "harness/scenario/yaml.h"

#include <string.h>

DC_EMBED(dc_selftest_cases, "harness/cli/selftest.yaml");

static const char usage[] =
    "Usage: detcheck selftest [FAULT]...\n"
    "\n"
    "Plants each known fault in the engine, or those named, and checks that it is found at the\n"
    "right tensor and with the right class: under invariant numerics, and behind the harmless\n"
    "noise of tuned ones, each with and without 'audit'. Without its fault, each scenario must\n"
    "show no bug.\n"
    "\n"
    "Exit status: 0 all were found; 1 some were not; 2 a check could not be made.\n";

static const char *fault_of(const json_t *test)
{
    json_t *fault = dc_json_at(test, "fault");
    return json_is_object(fault) ? json_object_iter_key(json_object_iter(fault))
                                 : json_string_value(fault);
}

typedef struct {
    const char *name;
    bool is_tuned, audits;
} run_mode;

static const run_mode modes[] = {
    { "invariant" },
    { "invariant, audit", .audits = true },
    { "tuned", .is_tuned = true },
    { "tuned, audit", .is_tuned = true, .audits = true },
};

/* NULL, with a message, if the check could not be made. */
static json_t *check(const json_t *test, run_mode mode, bool plants, const char *folder)
{
    json_t *json = json_deep_copy(dc_json_at(test, "scenario")), *result = NULL;
    json_t *engine =
        json_pack("{ss ss sO*}", "numerics", mode.is_tuned ? "tuned" : "invariant", "matmul", "own",
                  "faults", plants ? dc_json_at(test, "fault") : NULL);
    json_object_update(engine, dc_json_at(json, "engine"));
    dc_json_extend(json, json_pack("{so sb s{sb sb sb}}", "engine", engine, "audit", mode.audits,
                                   "diagnose", "fix", false, "threshold", false, "shrink", false));
    dc_text text = { 0 };
    dc_yaml_emit(&text, json);
    dc_scenario *scenario;
    dc_error err;
    dc_status st = dc_scenario_parse(&scenario, fault_of(test), &text, NULL, &err);
    if (st == DC_OK)
        st = dc_check(&result, scenario,
                      &(dc_check_options){ .command = "", folder, dc_cli_progress() }, &err);
    if (st == DC_OK && json_array_size(dc_json_at(result, "errors")))
        st =
            dc_fail(&err, "%s", json_string_value(json_array_get(dc_json_at(result, "errors"), 0)));
    dc_scenario_free(scenario);
    free(text.bytes);
    json_decref(json);
    if (st == DC_OK) return result;
    dc_cli_error("%s: %s", fault_of(test), err.message);
    json_decref(result);
    return NULL;
}

static const json_t *first_finding(const json_t *result)
{
    return json_array_get(dc_json_at(result, "findings"), 0);
}

/* NULL if all is as it must be. */
static char *objection(const json_t *test, const json_t *planted, const json_t *sound,
                       bool is_tuned)
{
    const char *class = dc_json_string(first_finding(sound), "class");
    bool is_noisy = is_tuned && dc_streq(dc_json_string(test, "found.class"), "bug");
    if (!dc_streq(class, is_noisy ? "reordering" : ""))
        return dc_format("without the fault, the scenario shows %s", *class ? class : "no noise");
    if (!first_finding(planted)) return dc_strdup("nothing was found");
    return dc_expect_objection(first_finding(planted), dc_json_at(test, "found"));
}

static int try_fault(const json_t *test, run_mode mode, const char *folder)
{
    json_t *planted = check(test, mode, true, folder),
           *sound = planted ? check(test, mode, false, folder) : NULL;
    char *why =
        sound ? objection(test, planted, sound, mode.is_tuned) : dc_strdup("could not be checked");
    const json_t *f = first_finding(planted), *noise = first_finding(sound);
    printf("%-18s %-16s %-7s ", fault_of(test), mode.name, why ? "MISSED" : "found");
    if (why)
        printf("%s\n", why);
    else
        printf("%s at %s, position %d, rank %d%s%s\n", dc_json_string(f, "class"),
               dc_json_string(f, "tensor"), dc_json_int(f, "position"), dc_json_int(f, "rank"),
               noise ? "; noise from " : "", dc_json_string(noise, "tensor"));
    fflush(stdout);
    int status = !sound ? DC_EXIT_ERROR : why ? DC_EXIT_FAILED : DC_EXIT_PASSED;
    free(why);
    json_decref(planted);
    json_decref(sound);
    return status;
}

static int try_all(const json_t *tests, char **names, const char *folder)
{
    int worst = DC_EXIT_PASSED, n_tried = 0, n_found = 0;
    size_t i;
    const json_t *test;
    json_array_foreach (tests, i, test) {
        if (*names && dc_name_index((const char *const *)names, fault_of(test)) < 0) continue;
        if (dc_is_interrupted()) return DC_EXIT_ERROR;
        int status = DC_EXIT_PASSED;
        for (const run_mode *mode = modes; mode < modes + DC_COUNT(modes); mode++) {
            if (!mode->is_tuned && dc_json_bool(test, "tuned_only")) continue;
            int own = try_fault(test, *mode, folder);
            status = DC_MAX(status, own);
        }
        n_tried++;
        n_found += status == DC_EXIT_PASSED;
        worst = DC_MAX(worst, status);
    }
    printf("\n%d of %d faults found\n", n_found, n_tried);
    return worst;
}

int dc_command_selftest(int argc, char **argv)
{
    if (dc_cli_help(argc, argv, usage)) return DC_EXIT_PASSED;
    for (int i = 1; i < argc; i++) {
        if (dc_name_index(dc_fault_names, argv[i]) < 0)
            return dc_cli_error("there is no fault '%s'; did you mean '%s'?", argv[i],
                                dc_name_nearest(dc_fault_names, argv[i]));
    }
    dc_document document = { 0 };
    dc_node *root;
    dc_error err;
    char *folder = NULL;
    dc_status st = dc_yaml_parse(&root, &document, dc_selftest_cases, strlen(dc_selftest_cases),
                                 "selftest", true, &err);
    if (st == DC_OK) st = dc_path_make_scratch(&folder, &err);
    json_t *tests = st == DC_OK ? dc_node_to_json(root) : NULL;
    int status = tests ? try_all(tests, argv + 1, folder) : dc_cli_error("%s", err.message);
    dc_path_remove_scratch(folder);
    json_decref(tests);
    dc_document_release(&document);
    return status;
}
