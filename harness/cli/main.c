#include "base/file.h"
#include "base/version.h"
#include "harness/cli/cli.h"
#include "harness/target/worker/member.h"
#include "harness/target/worker/work.h"

#include <signal.h>
#include <string.h>

static const struct {
    const char *name, *summary;
    int (*run)(int argc, char **argv);
} commands[] = {
    { "run", "check scenarios, find the first tensor that differs, and report", dc_command_run },
    { "diff", "compare two sets of traces, or two results", dc_command_diff },
    { "mismatch", "measure the gap between a sampler's and a trainer's logprobs",
      dc_command_mismatch },
    { "trace", "write the tensors of a scenario's baseline as traces", dc_command_trace },
    { "report", "render results again, and index several with their history", dc_command_report },
    { "init", "print a scenario to start from", dc_command_init },
    { "doctor", "list devices and libraries, and check every kernel on them", dc_command_doctor },
    { "selftest", "plant each known fault, and show that it is found", dc_command_selftest },
};

static void print_usage(FILE *to)
{
    fputs("detcheck finds out why the same prompt gave a different answer.\n\n"
          "Usage: detcheck COMMAND [ARGUMENT]...\n\n",
          to);
    for (int i = 0; i < DC_COUNT(commands); i++)
        fprintf(to, "  %-8s %s\n", commands[i].name, commands[i].summary);
    fputs("\nSee also: detcheck COMMAND --help, detcheck --version\n", to);
}

static int run_command(int argc, char **argv)
{
    const char *word = argc > 1 ? argv[1] : NULL;
    if (!word || dc_streq(word, "--help") || dc_streq(word, "-h") || dc_streq(word, "help")) {
        print_usage(word ? stdout : stderr);
        return word ? DC_EXIT_PASSED : DC_EXIT_ERROR;
    }
    if (dc_streq(word, "--version")) {
        puts("detcheck " DC_VERSION);
        return DC_EXIT_PASSED;
    }
    if (dc_streq(word, "worker")) return dc_worker_main();
    if (dc_streq(word, "rank")) return dc_member_main();

    const char *names[DC_COUNT(commands) + 1] = { 0 };
    for (int i = 0; i < DC_COUNT(commands); i++) {
        if (dc_streq(word, commands[i].name)) return commands[i].run(argc - 1, argv + 1);
        names[i] = commands[i].name;
    }
    return dc_cli_error("unknown command '%s'; did you mean '%s'?", word,
                        dc_name_nearest(names, word));
}

/* A shell leaves the tilde of --out=~/reports alone. */
static void expand_tildes(dc_strings *expanded, char **arguments)
{
    for (; *arguments; arguments++) {
        const char *value =
            dc_starts_with(*arguments, "--out=~/") ? strchr(*arguments, '~') : *arguments;
        if (!dc_starts_with(value, "~/")) continue;
        char *path = dc_path_resolve(".", value);
        DC_PUSH(*expanded, dc_format("%.*s%s", (int)(value - *arguments), *arguments, path));
        *arguments = expanded->at[expanded->n - 1];
        free(path);
    }
}

static void on_file_too_large(int signal)
{
    /* The write fails instead, and is reported as on a full disk. */
}

int main(int argc, char **argv)
{
    dc_strings expanded = { 0 };
    sigaction(SIGXFSZ, &(struct sigaction){ .sa_handler = on_file_too_large }, NULL);
    expand_tildes(&expanded, argv);
    int status = run_command(argc, argv);
    dc_strings_free(&expanded);
    bool is_told = fflush(stdout) == 0 && !ferror(stdout);
    return is_told || status != DC_EXIT_PASSED ? status
                                               : dc_cli_error("cannot write to standard output");
}
