#include "harness/check/diff.h"
#include "harness/cli/cli.h"

#include <getopt.h>

static const char usage[] =
    "Usage: detcheck diff A B [--model M] [--allow-rounding] [--coverage SHARE] [--out DIR]\n"
    "\n"
    "Compares two traces or folders of traces, and names their first difference and the first\n"
    "that is beyond rounding. A and B can also be two result.json files.\n"
    "\n"
    "  --model M         check each op against fp64 with these weights: a folder, a GGUF file,\n"
    "                    a hub id or a builtin. Only this can say that a difference is a bug\n"
    "  --allow-rounding  exit with 0 unless there is a bug, or a jump in the error\n"
    "  --coverage SHARE  of each op's work to check, up to 1 (default: by the size of the trace)\n"
    "  --out DIR         where the reports go (default: reports/diff)\n"
    "\n"
    "Exit status: 0 no difference; 1 a difference; 2 the comparison could not be made.\n";

/* A folder of reports may also hold an op's tensors, so its result decides. */
static bool is_result(const char *path)
{
    char *inside = dc_path_resolve(path, "result.json");
    bool found = dc_ends_with(path, ".json") || dc_path_exists(inside);
    free(inside);
    return found;
}

static dc_status read_arguments(dc_diff_options *o, int argc, char **argv, dc_error *err)
{
    static const struct option options[] = { { "model", required_argument, NULL, 'm' },
                                             { "allow-rounding", no_argument, NULL, 'a' },
                                             { "coverage", required_argument, NULL, 'c' },
                                             { "out", required_argument, NULL, 'o' },
                                             { 0 } };
    for (int option; (option = getopt_long(argc, argv, ":", options, NULL)) != -1;) {
        char *rest;
        switch (option) {
        case 'm': o->model = optarg; break;
        case 'a': o->allows_rounding = true; break;
        case 'o': o->folder = optarg; break;
        case 'c':
            o->coverage = strtod(optarg, &rest);
            if (*rest || !(o->coverage > 0 && o->coverage <= 1))
                return dc_fail(err, "--coverage must be above 0, and 1 at most");
            break;
        default: return dc_cli_bad_option(option, argv, "diff", err);
        }
    }
    if (argc - optind != 2 || !*o->folder)
        return dc_fail(err, "diff needs two paths; see 'detcheck diff --help'");
    o->paths[0] = argv[optind];
    o->paths[1] = argv[optind + 1];
    if (is_result(o->paths[0]) != is_result(o->paths[1]))
        return dc_fail(err, "a result can be compared only with another result");
    return DC_OK;
}

int dc_command_diff(int argc, char **argv)
{
    if (dc_cli_help(argc, argv, usage)) return DC_EXIT_PASSED;
    dc_text command = { 0 };
    for (int i = -1; i < argc; i++)
        dc_text_add_shell_word(&command, i < 0 ? "detcheck" : argv[i]);
    dc_diff_options options = { .command = command.bytes,
                                .progress = dc_cli_progress(),
                                .folder = "reports/diff" };
    json_t *result = NULL;
    dc_error err;
    dc_status st = read_arguments(&options, argc, argv, &err);
    if (st == DC_OK)
        st = (is_result(options.paths[0]) ? dc_diff_results : dc_diff_traces)(&result, &options,
                                                                              &err);
    int status =
        st == DC_OK ? dc_cli_publish(result, options.folder, "") : dc_cli_error("%s", err.message);
    json_decref(result);
    free(command.bytes);
    return status;
}
