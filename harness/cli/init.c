#include "base/embed.h"
#include "base/file.h"
#include "engine/load/checkpoint.h"
#include "harness/cli/cli.h"
#include "harness/cli/starter.h"

#include <getopt.h>
#include <string.h>

DC_EMBED(dc_starter_of_engine, "harness/cli/starters/engine.yaml");
DC_EMBED(dc_scenario_schema, "packaging/scenario.schema.json");

static const char usage[] =
    "Usage: detcheck init [--model M | --url U | --schema]\n"
    "\n"
    "Prints a commented scenario to start from: detcheck init > scenario.yaml\n"
    "\n"
    "  --model M  for detcheck's own engine: a folder, a GGUF file, a hub id or a builtin\n"
    "             (the default)\n"
    "  --url U    for a server, such as http://127.0.0.1:8000. If it is up, it is asked what it "
    "is\n"
    "  --schema   print the JSON Schema of scenarios instead, for an editor\n";

/* A JSON string is YAML too, whatever it holds. */
static int print_for_engine(const char *value)
{
    const char *starter = dc_starter_of_engine, *gap = strstr(starter, "VALUE");
    json_t *string = dc_json_from_string(value);
    char *quoted = json_dumps(string, JSON_ENCODE_ANY);
    printf("%.*s%s%s", (int)(gap - starter), starter, quoted, gap + strlen("VALUE"));
    free(quoted);
    json_decref(string);
    return fflush(stdout) == 0 ? DC_EXIT_PASSED : dc_cli_error("cannot write the scenario");
}

static int print_for_server(const char *url)
{
    if (!dc_is_url(url)) return dc_cli_error("--url must start with http:// or https://");
    dc_text text = { 0 };
    dc_error err;
    dc_status st = dc_starter_write(&text, url, &err);
    if (st == DC_OK && (fputs(text.bytes, stdout) < 0 || fflush(stdout) != 0))
        st = dc_fail(&err, "cannot write the scenario");
    free(text.bytes);
    return st == DC_OK ? DC_EXIT_PASSED : dc_cli_error("%s", err.message);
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
    if (option == 'u') return print_for_server(optarg);
    if (option != 'm') return print_for_engine("builtin:tiny-llama");
    char *model = dc_checkpoint_absolute(optarg); /* since the scenario may be saved anywhere */
    int status = print_for_engine(model);
    free(model);
    return status;
}
