#include "harness/check/mismatch.h"
#include "harness/cli/cli.h"

#include <getopt.h>
#include <string.h>

static const char usage[] =
    "Usage: detcheck mismatch ROLLOUTS [TRAINER] [--limit NAME=VALUE]... [OPTION]...\n"
    "\n"
    "Measures the gap between a sampler's and a trainer's logprobs for the same tokens, and says\n"
    "what it looks like. The files are JSONL, torch, NumPy, Parquet or safetensors. One may have\n"
    "both logprobs.\n"
    "\n"
    "  --limit NAME=VALUE  pass if the statistic is within this: mean, mean_abs, max_abs, k1, k3,\n"
    "                      mult_error, prob_gap, chi2_token or chi2_seq; or at least this: ess or\n"
    "                      pearson. Without a limit, any difference fails\n"
    "  --field ROLE=NAME   the field that holds rollout or trainer (their logprobs), mask, "
    "tokens,\n"
    "                      prompt_ids, output_ids or id, if it has an unusual name\n"
    "  --model M           a folder, GGUF file or hub id: scores the side that the file lacks,\n"
    "                      fits a temperature, top-k and top-p to its logits, and spells tokens\n"
    "  --scorer S          engine or transformers (default: the engine, if it reads the model)\n"
    "  --dtype D           bf16, fp16 or fp32: to score in, and to judge the size of noise by\n"
    "  --out DIR           where the reports go (default: reports/mismatch)\n"
    "\n"
    "Exit status: 0 no difference, or within the limits; 1 otherwise; 2 the comparison could not\n"
    "be made.\n";

static dc_status read_limit(dc_limits *limits, const char *text, dc_error *err)
{
    const char *equals = strchr(text, '=');
    if (!equals) return dc_fail(err, "--limit needs NAME=VALUE, such as k3=1e-3");
    char *name = dc_strndup(text, equals - text);
    dc_status st = dc_limits_set(limits, name, equals + 1, err);
    free(name);
    return st;
}

static dc_status read_option(dc_mismatch_options *o, int option, char **argv, dc_error *err)
{
    static const char *const scorers[] = { "engine", "transformers", NULL };
    switch (option) {
    case 'l': return read_limit(&o->limits, optarg, err);
    case 'f': return dc_fields_map(&o->fields, optarg, err);
    case 'm': o->model = optarg; return DC_OK;
    case 'o': o->folder = optarg; return DC_OK;
    case 's':
        o->scorer = DC_ENGINE_SCORER + dc_name_index(scorers, optarg);
        return o->scorer ? DC_OK : dc_fail(err, "--scorer must be engine or transformers");
    case 'd':
        o->dtype = dc_name_index(dc_dtype_names, optarg);
        return o->dtype >= 0 ? DC_OK : dc_fail(err, "--dtype must be bf16, fp16 or fp32");
    default: return dc_cli_bad_option(option, argv, "mismatch", err);
    }
}

static dc_status read_arguments(dc_mismatch_options *o, int argc, char **argv, dc_error *err)
{
    static const struct option options[] = { { "limit", required_argument, NULL, 'l' },
                                             { "field", required_argument, NULL, 'f' },
                                             { "model", required_argument, NULL, 'm' },
                                             { "scorer", required_argument, NULL, 's' },
                                             { "dtype", required_argument, NULL, 'd' },
                                             { "out", required_argument, NULL, 'o' },
                                             { 0 } };
    for (int option; (option = getopt_long(argc, argv, ":", options, NULL)) != -1;)
        DC_TRY(read_option(o, option, argv, err));
    if (argc - optind < 1 || argc - optind > 2 || !*o->folder)
        return dc_fail(err, "mismatch needs one or two files; see 'detcheck mismatch --help'");
    if (o->scorer && !o->model) return dc_fail(err, "--scorer needs --model");
    o->paths[0] = argv[optind];
    o->paths[1] = argv[optind + 1];
    return DC_OK;
}

int dc_command_mismatch(int argc, char **argv)
{
    if (dc_cli_help(argc, argv, usage)) return DC_EXIT_PASSED;
    dc_text command = { 0 };
    for (int i = -1; i < argc; i++)
        dc_text_add_shell_word(&command, i < 0 ? "detcheck" : argv[i]);
    dc_mismatch_options options = { .dtype = -1,
                                    .command = command.bytes,
                                    .folder = "reports/mismatch",
                                    .progress = dc_cli_progress() };
    json_t *result = NULL;
    dc_error err;
    dc_status st = read_arguments(&options, argc, argv, &err);
    if (st == DC_OK) st = dc_mismatch(&result, &options, &err);
    int status =
        st == DC_OK ? dc_cli_publish(result, options.folder, "") : dc_cli_error("%s", err.message);
    json_decref(result);
    free(command.bytes);
    return status;
}
