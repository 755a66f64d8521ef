#include "base/clock.h"
#include "harness/cli/cli.h"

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

typedef struct {
    double next_time; /* 0 between jobs */
    bool has_bar;
    int n_lines; /* up to 4: each doubles the wait for a log's next */
} meter;

static void show_progress(void *context, const char *label, double fraction)
{
    enum { BAR = 20 };
    meter *m = context;
    if (!label) {
        if (m->has_bar) fputs("\r\033[K", stderr);
        *m = (meter){ 0 };
        return;
    }
    bool is_live = is_terminal(STDERR_FILENO);
    double now = dc_seconds();
    if (m->next_time == 0) m->next_time = now + (is_live ? 0.5 : 10);
    if (now < m->next_time) return;
    m->n_lines += m->n_lines < 4;
    m->next_time = now + (is_live ? 0.1 : 10 << m->n_lines);
    m->has_bar = is_live;
    dc_text shown = { 0 };
    dc_text_add_visible(&shown, label, strnlen(label, is_live ? 50 : 200));
    int n_done = (int)(DC_MIN(fraction, 1) * BAR);
    if (is_live)
        fprintf(stderr, "\r\033[K[%-*.*s] %3.0f%% %s", BAR, n_done, "####################",
                100 * fraction, shown.bytes);
    else if (fraction > 0)
        fprintf(stderr, "%s: %.0f%%\n", shown.bytes, 100 * fraction);
    else
        fprintf(stderr, "%s\n", shown.bytes);
    free(shown.bytes);
}

static void say(void *context, const char *line)
{
    show_progress(context, NULL, 1);
    dc_cli_error("%s", line);
}

const dc_progress *dc_cli_progress(void)
{
    static meter m;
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
