#include "base/embed.h"
#include "base/file.h"
#include "harness/cli/cli.h"

#include <getopt.h>
#include <string.h>

DC_EMBED(dc_starter_of_engine, "harness/cli/starters/engine.yaml");
DC_EMBED(dc_starter_of_server, "harness/cli/starters/server.yaml");
DC_EMBED(dc_scenario_schema, "packaging/scenario.schema.json");

static const char usage[] =
    "Usage: detcheck init [--model M | --url U | --schema]\n"
    "\n"
    "Prints a commented scenario to start from: detcheck init > scenario.yaml\n"
    "\n"
    "  --model M  for detcheck's own engine: a folder, a hub id or a builtin (the default)\n"
    "  --url U    for a server, such as http://127.0.0.1:8000\n"
    "  --schema   print the JSON Schema of scenarios instead, for an editor\n";

/* A JSON string is YAML too, whatever it holds. */
static int print_starter(const char *starter, const char *value)
{
    const char *gap = strstr(starter, "VALUE");
    json_t *string = dc_json_from_string(value);
    char *quoted = json_dumps(string, JSON_ENCODE_ANY);
    printf("%.*s%s%s", (int)(gap - starter), starter, quoted, gap + strlen("VALUE"));
    free(quoted);
    json_decref(string);
    return fflush(stdout) == 0 ? DC_EXIT_PASSED : dc_cli_error("cannot write the scenario");
}

int dc_command_init(int argc, char **argv)
{
    static const struct option options[] = { { "model", required_argument, NULL, 'm' },
                                             { "url", required_argument, NULL, 'u' },
                                             { "schema", no_argument, NULL, 's' },
                                             { 0 } };
    if (dc_cli_help(argc, argv, usage)) return DC_EXIT_PASSED;
    dc_error err;
    int option = getopt_long(argc, argv, ":", options, NULL);
    if (option == ':' || option == '?') {
        dc_cli_bad_option(option, argv, "init", &err);
        return dc_cli_error("%s", err.message);
    }
    if (optind < argc)
        return dc_cli_error(
            "init takes one of --model, --url and --schema; see 'detcheck init --help'");
    if (option == 's')
        return fputs(dc_scenario_schema, stdout) < 0 ? DC_EXIT_ERROR : DC_EXIT_PASSED;
    if (option == 'u') return print_starter(dc_starter_of_server, optarg);
    if (option != 'm') return print_starter(dc_starter_of_engine, "builtin:tiny-llama");
    char *model = dc_path_absolute(optarg); /* since the scenario may be saved anywhere */
    int status = print_starter(dc_starter_of_engine, model);
    free(model);
    return status;
}
