/* process.h: the one way to start a program. Nothing that it starts outlives us.
 *
 * A plain program is our child, in our process group, and the kernel kills it when the thread that
 * started it dies. That is enough for one that starts no others.
 *
 * A guarded program runs in a process group of its own, as the child of a guardian process. When we
 * ask, or die (even of SIGKILL), the guardian runs `stop`, then ends the whole group and whatever
 * left it: SIGTERM first, and SIGKILL after ten seconds. */
#ifndef DC_PROCESS_H
#define DC_PROCESS_H

#include "base/mem.h"
#include "base/status.h"

#include <stdbool.h>
#include <sys/types.h>

enum { DC_MAX_PASSED_FDS = 8, DC_DEV_NULL = -1, DC_FOREVER = -1 };

/* Changes a piece of a program's output in place, and returns how much of it can be passed on. It
 * is given the rest again, with what follows. */
typedef size_t dc_output_filter(char *bytes, size_t size, const void *context);

/* It borrows everything, until dc_process_start returns. */
typedef struct {
    char *const *argv;
    const char *path;   /* of the executable; NULL looks for argv[0] in PATH */
    const char *folder; /* in which it runs; NULL is ours */
    dc_strings env;     /* NAME=VALUE, on top of ours */
    int n_fds;
    int fds[DC_MAX_PASSED_FDS]; /* its descriptor i is our fds[i], or DC_DEV_NULL */
    bool is_guarded;
    char *const *stop; /* the argv that asks a guarded program to end, or NULL */

    /* Of a guarded program: all that it writes to the file of its descriptor 2 goes through this,
     * even after our death. That file is complete after dc_process_stop. May be NULL. */
    dc_output_filter *filter;
    const void *filter_context;
} dc_program;

/* Zeroed is not running. */
typedef struct {
    pid_t pid, guardian; /* 0 for no guardian */
    int socket;          /* to the guardian; readable once the program has ended */
    bool has_ended;
    int status; /* as from wait, once it has */
} dc_process;

/* Fails if the program cannot be executed. Otherwise the caller owes a dc_process_stop. */
dc_status dc_process_start(dc_process *out, const dc_program *program, dc_error *err);

/* Waits so long, or DC_FOREVER. True once the program itself has ended. */
bool dc_process_wait(dc_process *process, int milliseconds);

/* Ends what still runs (a plain program by SIGKILL), waits for that, and zeroes `process`. */
void dc_process_stop(dc_process *process);

/* Sets "`what` exited with status 1" or "`what` died of signal 9". */
void dc_process_explain_end(dc_error *err, const dc_process *process, const char *what);

#endif
