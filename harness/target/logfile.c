#include "harness/target/logfile.h"

#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

dc_status dc_logfile_start(dc_process *out, dc_logfile *log, const dc_launch *launch,
                           const int *stdio, const dc_progress *progress, dc_error *err)
{
    *out = (dc_process){ 0 };
    if (!log->is_begun) DC_TRY(dc_file_write(log->path, "", 0, err));
    log->is_begun = true;
    int fd = open(log->path, O_WRONLY | O_APPEND | O_CLOEXEC);
    if (fd < 0) return dc_fail(err, "%s: cannot write: %s", log->path, strerror(errno));
    char *argv = dc_launch_command(launch), *line = dc_format("starting %s", argv);
    dprintf(fd, "detcheck: %s\n", line);
    dc_progress_say(progress, line);
    free(line);
    free(argv);
    dc_program program = { .argv = launch->start.at,
                           .folder = launch->folder,
                           .env = launch->env,
                           .n_fds = 3,
                           .fds = { stdio ? stdio[0] : DC_DEV_NULL, stdio ? stdio[1] : fd, fd },
                           .is_guarded = true,
                           .stop = launch->stop.n ? launch->stop.at : NULL,
                           .filter = launch->secrets->n ? dc_secrets_filter : NULL,
                           .filter_context = launch->secrets };
    dc_status st = dc_process_start(out, &program, err);
    close(fd);
    return st;
}

void dc_logfile_explain_end(dc_error *err, const dc_logfile *log, dc_process *process,
                            const char *what)
{
    enum { MAX_QUOTED = 300 };
    const dc_process ended = *process;
    dc_process_stop(process);
    dc_mapping file = { 0 };
    dc_file_map(&file, log->path, err);
    const char *text = file.size ? (const char *)file.bytes : "";
    size_t end = file.size, start;
    while (end > 0 && text[end - 1] == '\n')
        end--;
    for (start = end; start > 0 && text[start - 1] != '\n' && end - start < MAX_QUOTED;)
        start--;
    bool is_silent = end - start >= 9 && !memcmp(text + start, "detcheck:", 9);
    dc_process_explain_end(err, &ended, what);
    dc_error_set(err, "%s; its log, %s, %s%.*s", err->message, log->path,
                 is_silent ? "says nothing" : "ends: ", is_silent ? 0 : (int)(end - start),
                 text + start);
    dc_file_unmap(&file);
}
