#include "harness/target/worker/worker.h"

#include "base/file.h"
#include "base/process.h"
#include "harness/target/worker/driver.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/* The worker has channel c as descriptor FIRST_FD + c. STEPS is a pipe with a double for each step:
 * the fraction that is done. */
enum { JOB, RESULT, RECORDING, STEPS, N_CHANNELS, FIRST_FD = 3 };

static bool write_json(int fd, const json_t *json)
{
    char *text = json_dumps(json, JSON_COMPACT);
    bool written = text && dc_fd_write(fd, text, strlen(text));
    free(text);
    return written;
}

static void report_step(void *context, const char *label, double fraction)
{
    dc_fd_write(FIRST_FD + STEPS, &fraction, sizeof fraction);
}

static dc_status work(json_t **result, const json_t *json, FILE *recording, dc_error *err)
{
    dc_job job;
    dc_model *model = NULL;
    dc_status st = dc_job_from_json(&job, json, err);
    if (st == DC_OK) st = dc_model_open(&model, job.model, err);
    if (st == DC_OK)
        st = dc_drive(result, &job, model, recording, &(dc_progress){ report_step }, err);
    if (st == DC_OK && (fflush(recording) != 0 || ferror(recording)))
        st = dc_fail(err, "cannot write the recording (see TMPDIR): %s", strerror(errno));
    dc_model_free(model);
    dc_job_release(&job);
    return st;
}

int dc_worker_main(void)
{
    json_t *job = dc_json_read_fd(FIRST_FD + JOB), *result = NULL;
    FILE *recording = job ? fdopen(FIRST_FD + RECORDING, "wb") : NULL;
    dc_error err = { "'worker' is for detcheck's own use" };
    if (!recording || work(&result, job, recording, &err) != DC_OK) {
        json_decref(result);
        result = json_pack("{so}", "error", dc_json_from_string(err.message));
    }
    bool delivered = recording && write_json(FIRST_FD + RESULT, result);
    if (!delivered) fprintf(stderr, "detcheck: %s\n", recording ? strerror(errno) : err.message);
    if (recording) fclose(recording);
    json_decref(result);
    json_decref(job);
    return delivered ? 0 : 2;
}

/* Follows the worker until it closes its pipe. False if it has to be ended. */
static bool follow(int steps_fd, int timeout, const dc_watch *w)
{
    double done = 0;
    for (int idle_seconds = 0;
         idle_seconds < timeout && dc_watch_check(w, &(dc_error){ "" }) == DC_OK;) {
        dc_progress_show(w->progress, w->label, done);
        int n_ready = poll(&(struct pollfd){ steps_fd, POLLIN, 0 }, 1, 1000);
        idle_seconds = n_ready > 0 ? 0 : idle_seconds + (n_ready == 0);
        if (n_ready <= 0) continue;
        double fractions[64];
        ssize_t size = read(steps_fd, fractions, sizeof fractions);
        if (size == 0) return true;
        if (size >= (ssize_t)sizeof(double)) done = fractions[size / sizeof(double) - 1];
    }
    return false;
}

static dc_status supervise(int *fds, int timeout, const dc_watch *watch, dc_error *err)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) return dc_fail(err, "cannot make a pipe: %s", strerror(errno));
    fds[STEPS] = ends[0];
    dc_program program = { .argv = (char *[]){ "detcheck", "worker", NULL },
                           .path = "/proc/self/exe",
                           .n_fds = FIRST_FD + N_CHANNELS,
                           .fds = { DC_DEV_NULL, STDOUT_FILENO, STDERR_FILENO, fds[JOB],
                                    fds[RESULT], fds[RECORDING], ends[1] } };
    dc_process worker;
    dc_status st = dc_process_start(&worker, &program, err);
    close(ends[1]);
    DC_TRY(st);

    bool ended = follow(ends[0], timeout, watch) && dc_process_wait(&worker, DC_FOREVER);
    int status = worker.status;
    if (status) dc_process_explain_end(err, &worker, "the engine");
    dc_process_stop(&worker);
    if (dc_is_interrupted() || !ended) DC_TRY(dc_watch_check(watch, err));
    if (!ended)
        return dc_fail(err, "the engine finished no step in %d s (engine.timeout), and was ended",
                       timeout);
    if (WIFSIGNALED(status))
        return dc_fail(err, "%s (%s)%s", err->message, strsignal(WTERMSIG(status)),
                       WTERMSIG(status) == SIGKILL ? ", perhaps for want of memory" : "");
    return status ? DC_ERROR : DC_OK;
}

dc_status dc_worker_run(dc_outcome *out, const dc_job *job, const dc_watch *watch, dc_error *err)
{
    *out = (dc_outcome){ 0 };
    int fds[N_CHANNELS] = { -1, -1, -1, -1 };
    json_t *json = dc_job_to_json(job);
    dc_status st = dc_is_interrupted() ? dc_fail(err, "interrupted") : DC_OK;
    for (int c = 0; c < STEPS && st == DC_OK; c++)
        st = dc_file_scratch(&fds[c], err);
    if (st == DC_OK && !write_json(fds[JOB], json))
        st = dc_fail(err, "cannot write a scratch file (see TMPDIR): %s", strerror(errno));
    json_decref(json);
    if (st == DC_OK) st = supervise(fds, job->settings.engine.timeout, watch, err);
    if (st == DC_OK) st = dc_outcome_open(out, fds[RESULT], fds[RECORDING], err);
    for (int c = 0; c < N_CHANNELS; c++)
        if (fds[c] >= 0) close(fds[c]);
    return st;
}
