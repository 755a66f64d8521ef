#include "harness/check/check.h"
#include "harness/check/result.h"
#include "harness/check/shards.h"
#include "harness/cli/cli.h"
#include "harness/run/worker.h"

#include <getopt.h>
#include <string.h>

static const char usage[] =
    "Usage: detcheck run SCENARIO... [--out DIR] [--set KEY=VALUE]... [--update-golden]\n"
    "                    [--shard I/N] [--bisect]\n"
    "\n"
    "Runs each scenario's prompts under its variations, and compares the outputs. If they differ,\n"
    "it names the first tensor, says whether that is rounding or a bug, and confirms a fix.\n"
    "\n"
    "  --out DIR        where result.json and the reports go (default: reports/NAME); with\n"
    "                   several scenarios, each gets DIR/NAME, under DIR/index.html\n"
    "  --set KEY=VALUE  override a dotted key with a YAML value: --set vary.batch=[1,8]\n"
    "  --update-golden  write the baseline to the scenario's golden instead of checking it\n"
    "  --shard I/N      make only share I of the runs, from 1; 'detcheck report' merges them\n"
    "  --bisect         exit with 125 in place of 2, so that 'git bisect run' skips the commit\n"
    "\n"
    "Exit status: 0 as expected; 1 not as expected, or the golden does not match;\n"
    "2 the check could not be made.\n";

enum { BISECT_SKIP = 125, BISECT_ABORT = 130 };

typedef struct {
    const char *out;
    dc_strings sets;
    bool update_golden, bisects;
    json_t *shard, *results;
    DC_LIST(dc_scenario *) scenarios;
} request;

static char *command_for(const dc_scenario *scenario, const dc_strings *sets)
{
    dc_text line = { 0 };
    dc_text_puts(&line, "detcheck run");
    dc_text_add_shell_word(&line, scenario->path);
    for (int i = 0; i < sets->n; i++) {
        dc_text_puts(&line, " --set");
        dc_text_add_shell_word(&line, sets->at[i]);
    }
    return dc_text_take(&line);
}

/* If that fails, so will the last save, which tells of it. */
static void keep(const json_t *result, const char *folder, const char *scenario_path)
{
    dc_cli_save(result, folder, scenario_path, &(dc_error){ "" });
}

/* So that an index does not go on showing the scenario's last pass. */
static json_t *result_of_refusal(const dc_scenario *scenario, const char *command, const char *why)
{
    json_t *result = dc_result_blank(scenario->name, command, scenario->compare);
    dc_json_add_line(dc_json_at(result, "errors"), "%s", why);
    dc_verdict_settle(result, scenario->expect);
    return result;
}

static int run_one(const request *r, dc_scenario *scenario)
{
    char *command = command_for(scenario, &r->sets);
    char *folder = r->out && r->scenarios.n == 1
                       ? dc_strdup(r->out)
                       : dc_format("%s/%s", r->out ? r->out : "reports", scenario->name);
    json_t *result, *shard = json_copy(r->shard);
    dc_error err;
    dc_status st = dc_check(&result, scenario,
                            &(dc_check_options){ r->update_golden, command, folder,
                                                 dc_cli_progress(), .shard = shard, .keep = keep },
                            &err);
    int status = st == DC_OK ? dc_cli_publish(result, folder, scenario->path)
                             : dc_cli_error("%s", err.message);
    json_array_append_new(r->results,
                          result ? result : result_of_refusal(scenario, command, err.message));
    json_decref(shard);
    free(folder);
    free(command);
    return status;
}

static int write_index(const request *r)
{
    const char *folder = r->out ? r->out : "reports";
    dc_error err;
    if (dc_cli_index(r->results, folder, &err) != DC_OK) return dc_cli_error("%s", err.message);
    printf("\nAll scenarios: %s/index.html\n", folder);
    return DC_EXIT_PASSED;
}

static dc_status read_arguments(request *r, int argc, char **argv, dc_error *err)
{
    static const struct option options[] = {
        { "out", required_argument, NULL, 'o' },     { "set", required_argument, NULL, 's' },
        { "update-golden", no_argument, NULL, 'u' }, { "shard", required_argument, NULL, 'n' },
        { "bisect", no_argument, NULL, 'b' },        { 0 }
    };
    for (int option; (option = getopt_long(argc, argv, ":", options, NULL)) != -1;) {
        switch (option) {
        case 'o': r->out = optarg; break;
        case 's': DC_PUSH(r->sets, dc_strdup(optarg)); break;
        case 'u': r->update_golden = true; break;
        case 'b': r->bisects = true; break;
        case 'n':
            json_decref(r->shard);
            r->shard = NULL;
            DC_TRY(dc_shard_parse(&r->shard, optarg, err));
            break;
        default: return dc_cli_bad_option(option, argv, "run", err);
        }
    }
    if (r->out && !*r->out) return dc_fail(err, "--out needs a folder");
    return optind < argc ? DC_OK : dc_fail(err, "which scenario? See 'detcheck run --help'");
}

/* All are read before any runs, so that a typing error in the last does not cost an hour. */
static dc_status load_scenarios(request *r, char **paths, dc_error *err)
{
    for (; *paths; paths++) {
        dc_scenario *scenario;
        DC_TRY(dc_scenario_load(&scenario, *paths, &r->sets, err));
        DC_PUSH(r->scenarios, scenario);
        for (int i = 0; i < r->scenarios.n - 1; i++)
            if (dc_streq(r->scenarios.at[i]->name, scenario->name))
                return dc_fail(
                    err, "%s and %s are both named '%s', so one report would replace the other",
                    r->scenarios.at[i]->path, scenario->path, scenario->name);
    }
    return DC_OK;
}

int dc_command_run(int argc, char **argv)
{
    if (dc_cli_help(argc, argv, usage)) return DC_EXIT_PASSED;
    /* --bisect covers an error in the options before it, too. */
    request r = { .results = json_array(),
                  .bisects = dc_name_index((const char *const *)argv, "--bisect") >= 0 };
    dc_error err;
    dc_status st = read_arguments(&r, argc, argv, &err);
    if (st == DC_OK) st = load_scenarios(&r, argv + optind, &err);
    int worst = st == DC_OK ? DC_EXIT_PASSED : dc_cli_error("%s", err.message);
    for (int i = 0; i < r.scenarios.n; i++) {
        if (st == DC_OK && !dc_is_interrupted()) {
            if (i > 0) puts("");
            int status = run_one(&r, r.scenarios.at[i]);
            worst = DC_MAX(worst, status);
        }
        dc_scenario_free(r.scenarios.at[i]);
    }
    if (st == DC_OK && r.scenarios.n > 1 && !r.shard) {
        int status = write_index(&r);
        worst = DC_MAX(worst, status);
    }
    free(r.scenarios.at);
    dc_strings_free(&r.sets);
    json_decref(r.shard);
    json_decref(r.results);
    if (!r.bisects) return dc_is_interrupted() ? DC_EXIT_ERROR : worst;
    return dc_is_interrupted() ? BISECT_ABORT : worst == DC_EXIT_ERROR ? BISECT_SKIP : worst;
}
