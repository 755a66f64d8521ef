#include "harness/check/check.h"
#include "harness/cli/cli.h"
#include "harness/report/report.h"
#include "harness/run/worker.h"

#include <getopt.h>
#include <string.h>
#include <unistd.h>

static const char usage[] =
    "Usage: detcheck run SCENARIO... [--out DIR] [--set KEY=VALUE]... [--update-golden]\n"
    "\n"
    "Runs each scenario's prompts under its variations, and compares the outputs. If they differ,\n"
    "it names the first tensor, says whether that is rounding or a bug, and confirms a fix.\n"
    "\n"
    "  --out DIR        where result.json and report.html go (default: reports/NAME); with\n"
    "                   several scenarios, each gets DIR/NAME\n"
    "  --set KEY=VALUE  override a dotted key with a YAML value: --set vary.batch=[1,8]\n"
    "  --update-golden  write the baseline to the scenario's golden instead of checking it\n"
    "\n"
    "Exit status: 0 as expected; 1 not as expected, or the golden does not match;\n"
    "2 the check could not be made.\n";

typedef struct {
    const char *out;
    dc_strings sets;
    bool update_golden, wants_help;
    DC_LIST(dc_scenario *) scenarios;
} request;

static void add_shell_word(dc_text *line, const char *word)
{
    static const char harmless[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./=:@,+";
    const char *quote = *word && !word[strspn(word, harmless)] ? "" : "'";
    dc_text_printf(line, " %s", quote);
    for (; *word; word++)
        dc_text_printf(line, *word == '\'' ? "'\\'%c" : "%c", *word);
    dc_text_puts(line, quote);
}

static char *command_for(const dc_scenario *scenario, const dc_strings *sets)
{
    dc_text line = { 0 };
    dc_text_puts(&line, "detcheck run");
    add_shell_word(&line, scenario->path);
    for (int i = 0; i < sets->n; i++) {
        dc_text_puts(&line, " --set");
        add_shell_word(&line, sets->at[i]);
    }
    return dc_text_take(&line);
}

static bool names_file(const json_t *result, const char *name)
{
    size_t i;
    const json_t *finding;
    json_array_foreach (dc_json_at(result, "findings"), i, finding)
        if (dc_streq(dc_json_string(finding, "repro.file"), name) ||
            dc_streq(dc_json_string(finding, "tensors"), name))
            return true;
    return false;
}

/* The files of the findings that the new report replaces would pass for its own. */
static void remove_outdated_files(const json_t *result, const char *folder,
                                  const char *scenario_path)
{
    char *path = dc_path_resolve(folder, "result.json"),
         *scenario = dc_path_absolute(scenario_path);
    json_t *old = NULL;
    dc_json_load(&old, path, JSON_ALLOW_NUL, &(dc_error){ "" });
    for (size_t i = 0; i < 2 * json_array_size(dc_json_at(old, "findings")); i++) {
        const char *name = dc_json_string(json_array_get(dc_json_at(old, "findings"), i / 2),
                                          i % 2 ? "tensors" : "repro.file");
        char *file = dc_path_resolve(folder, name), *absolute = dc_path_absolute(file);
        if (*name && !strchr(name, '/') && !names_file(result, name) &&
            !dc_streq(absolute, scenario))
            unlink(file);
        free(absolute);
        free(file);
    }
    json_decref(old);
    free(scenario);
    free(path);
}

/* The verdict is shown even if it cannot be saved. */
static int report(const json_t *result, const char *folder)
{
    char *json_path = dc_path_resolve(folder, "result.json"),
         *html_path = dc_path_resolve(folder, "report.html");
    dc_text html = { 0 }, screen = { 0 };
    dc_error err;
    dc_report_html(&html, result);
    dc_status st = dc_json_save(json_path, result, &err);
    if (st == DC_OK) st = dc_file_write(html_path, html.bytes, html.size, &err);
    dc_report_terminal(&screen, result, st == DC_OK ? html_path : NULL, dc_cli_colour());
    fputs(screen.bytes, stdout);
    fflush(stdout);
    size_t i;
    const json_t *error;
    json_array_foreach (dc_json_at(result, "errors"), i, error)
        dc_cli_error("%s", json_string_value(error));
    free(screen.bytes);
    free(html.bytes);
    free(html_path);
    free(json_path);
    return st == DC_OK ? dc_json_int(result, "exit_status") : dc_cli_error("%s", err.message);
}

static int run_one(const request *r, dc_scenario *scenario)
{
    char *command = command_for(scenario, &r->sets);
    char *folder = r->out && r->scenarios.n == 1
                       ? dc_strdup(r->out)
                       : dc_format("%s/%s", r->out ? r->out : "reports", scenario->name);
    json_t *result;
    dc_error err;
    dc_status st =
        dc_check(&result, scenario,
                 &(dc_check_options){ r->update_golden, command, folder, dc_cli_progress() }, &err);
    if (st == DC_OK) remove_outdated_files(result, folder, scenario->path);
    int status = st == DC_OK ? report(result, folder) : dc_cli_error("%s", err.message);
    json_decref(result);
    free(folder);
    free(command);
    return status;
}

static dc_status read_arguments(request *r, int argc, char **argv, dc_error *err)
{
    static const struct option options[] = { { "out", required_argument, NULL, 'o' },
                                             { "set", required_argument, NULL, 's' },
                                             { "update-golden", no_argument, NULL, 'u' },
                                             { "help", no_argument, NULL, 'h' },
                                             { 0 } };
    for (int option; (option = getopt_long(argc, argv, ":h", options, NULL)) != -1;) {
        switch (option) {
        case 'o': r->out = optarg; break;
        case 's': DC_PUSH(r->sets, dc_strdup(optarg)); break;
        case 'u': r->update_golden = true; break;
        case 'h': r->wants_help = true; return DC_OK;
        case ':': return dc_fail(err, "%s needs a value", argv[optind - 1]);
        default:
            return dc_fail(err, "unknown option %s; see 'detcheck run --help'", argv[optind - 1]);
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
    request r = { 0 };
    dc_error err;
    dc_status st = read_arguments(&r, argc, argv, &err);
    if (r.wants_help) fputs(usage, stdout);
    if (st == DC_OK && !r.wants_help) st = load_scenarios(&r, argv + optind, &err);
    int worst = st == DC_OK ? DC_EXIT_PASSED : dc_cli_error("%s", err.message);
    for (int i = 0; i < r.scenarios.n; i++) {
        if (st == DC_OK && !dc_worker_interrupted()) {
            if (i > 0) puts("");
            int status = run_one(&r, r.scenarios.at[i]);
            worst = DC_MAX(worst, status);
        }
        dc_scenario_free(r.scenarios.at[i]);
    }
    free(r.scenarios.at);
    dc_strings_free(&r.sets);
    return dc_worker_interrupted() ? DC_EXIT_ERROR : worst;
}
