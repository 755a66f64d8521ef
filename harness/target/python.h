/* python.h: the PyTorch probe, in the user's own interpreter. The program carries its source, so
 * nothing is installed there. A job goes out as a line of JSON that names two scratch files, and
 * one byte comes back once the result and the recording are in those. */
#ifndef DC_PYTHON_H
#define DC_PYTHON_H

#include "base/watch.h"
#include "harness/target/logfile.h"

/* Set the first five fields, and zero the rest. The first job starts it. */
typedef struct {
    char *program;    /* owned; or NULL for DETCHECK_PYTHON, or else python3 */
    const char *host; /* the socket of a process to join instead, or NULL */
    const dc_strings *secrets;
    dc_logfile log; /* whose path is owned */
    int socket;     /* -1 while there is none */
    char *scratch;
    dc_process process;
    int n_jobs;
    json_t *verdicts; /* by a trace's path */
} dc_python;

dc_status dc_python_unpack(const char *folder, dc_error *err); /* as the package detcheck_probe */

/* Takes `job` over. `fds` get its result and its recording, or -1; the caller closes them. */
dc_status dc_python_exchange(int fds[2], dc_python *python, json_t *job, const dc_watch *watch,
                             dc_error *err);

/* The same for a job without a recording. NULL if it failed. */
json_t *dc_python_ask(dc_python *python, json_t *job, const dc_watch *watch, dc_error *err);

/* Has transformers replay a trace against the model in a folder, once: see the probe's steering.py.
 * *out lasts as long as `python`. */
dc_status dc_python_judge_trace(const json_t **out, dc_python *python, const char *model,
                                const char *path, const dc_watch *watch, dc_error *err);

void dc_python_stop(dc_python *python); /* the next job starts it again */
void dc_python_release(dc_python *python);

#endif
