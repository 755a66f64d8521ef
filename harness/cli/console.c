#include "base/clock.h"
#include "harness/cli/cli.h"
#include "harness/cli/meter.h"

#include <stdarg.h>
#include <string.h>
#include <unistd.h>

int dc_cli_error(const char *format, ...)
{
    char message[4096];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    dc_text shown = { 0 };
    dc_text_add_visible(&shown, message, strlen(message));
    fflush(stdout);
    fprintf(stderr, "detcheck: %s\n", shown.bytes ? shown.bytes : "");
    free(shown.bytes);
    return DC_EXIT_ERROR;
}

static bool is_terminal(int fd)
{
    return isatty(fd) && !dc_streq(getenv("TERM"), "dumb");
}

bool dc_cli_colour(void)
{
    const char *refusal = getenv("NO_COLOR");
    return is_terminal(STDOUT_FILENO) && !(refusal && *refusal);
}

static void show_progress(void *meter, const char *label, double fraction)
{
    dc_text text = { 0 };
    dc_meter_update(&text, meter, label, fraction, dc_seconds(), is_terminal(STDERR_FILENO));
    if (text.size) fputs(text.bytes, stderr);
    free(text.bytes);
}

static void say(void *context, const char *line)
{
    show_progress(context, NULL, 1);
    dc_cli_error("%s", line);
}

const dc_progress *dc_cli_progress(void)
{
    static dc_meter m;
    static const dc_progress progress = { show_progress, &m, say };
    return &progress;
}

dc_status dc_cli_bad_option(int option, char **argv, const char *command, dc_error *err)
{
    if (option == ':') return dc_fail(err, "%s needs a value", argv[optind - 1]);
    return dc_fail(err, "unknown option %s; see 'detcheck %s --help'", argv[optind - 1], command);
}

bool dc_cli_help(int argc, char **argv, const char *usage)
{
    for (int i = 1; i < argc && !dc_streq(argv[i], "--"); i++)
        if (dc_streq(argv[i], "--help") || dc_streq(argv[i], "-h"))
            return fputs(usage, stdout) >= 0;
    return false;
}
