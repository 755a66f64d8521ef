/* process.h: somebody else's program, in a process group of its own. A guardian process stands
 * between us, and ends that whole group when we ask, or when we die, even of SIGKILL. */
#ifndef DC_PROCESS_H
#define DC_PROCESS_H

#include "base/progress.h"
#include "harness/scenario/launch.h"

#include <sys/types.h>

/* Zeroed is not running. */
typedef struct {
    pid_t pid, guardian;
    int socket;
    bool has_ended;
    int status; /* as from wait, once it has */
} dc_process;

/* Where a target's programs write. The file is emptied for the first of them. */
typedef struct {
    char *path;
    bool is_begun;
} dc_logfile;

/* Says the command line, and then runs it. */
dc_status dc_process_start(dc_process *out, const dc_launch *launch, dc_logfile *log,
                           const dc_progress *progress, dc_error *err);

/* The same, with these descriptors in place of /dev/null and the log; -1 leaves one as it is. */
typedef struct {
    int input, output;
} dc_stdio;

dc_status dc_process_start_with(dc_process *out, const dc_launch *launch, dc_stdio stdio,
                                dc_logfile *log, const dc_progress *progress, dc_error *err);

bool dc_process_wait(dc_process *process,
                     int milliseconds); /* true once the program itself has ended */

/* Runs the launch's `stop`, then sends the group SIGTERM, and SIGKILL after ten seconds. */
void dc_process_stop(dc_process *process);

/* "`what` exited with status 1; its log, PATH, ends: ..." */
void dc_process_explain_end(dc_error *err, const dc_process *process, const char *what,
                            const dc_logfile *log);

#endif
