/* logfile.h: runs a scenario's programs under a guardian, with their output in a log that
 * never holds a secret. */
#ifndef DC_LOGFILE_H
#define DC_LOGFILE_H

#include "base/process.h"
#include "base/progress.h"
#include "harness/scenario/launch.h"

/* The file is emptied for the first program that writes to it. */
typedef struct {
    char *path;
    bool is_begun;
} dc_logfile;

/* Says the command line, and then runs it. `stdio` is NULL, or its input and its output in place of
 * /dev/null and the log. */
dc_status dc_logfile_start(dc_process *out, dc_logfile *log, const dc_launch *launch,
                           const int *stdio, const dc_progress *progress, dc_error *err);

/* Stops what is left of it. "`what` exited with status 1; its log, PATH, ends: ..." */
void dc_logfile_explain_end(dc_error *err, const dc_logfile *log, dc_process *process,
                            const char *what);

#endif
