#include "harness/target/worker/worker.h"

#include "base/file.h"
#include "harness/target/worker/handover.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LEAVING_MILLISECONDS = 30000 };

static dc_status start(dc_worker *w, dc_error *err)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return dc_fail(err, "cannot make a socket: %s", strerror(errno));
    dc_program program = { .argv = (char *[]){ "detcheck", "worker", NULL },
                           .path = "/proc/self/exe",
                           .n_fds = DC_WORKER_SOCKET + 1,
                           .fds = { DC_DEV_NULL, STDOUT_FILENO, STDERR_FILENO, ends[1] } };
    dc_status st = dc_process_start(&w->process, &program, err);
    close(ends[1]);
    if (st != DC_OK) close(ends[0]);
    DC_TRY(st);
    w->socket = ends[0];
    w->n_started++;
    return DC_OK;
}

static void stop(dc_worker *w)
{
    dc_process_stop(&w->process);
    close(w->socket);
}

void dc_worker_dismiss(dc_worker *w)
{
    if (!w->process.pid) return;
    shutdown(w->socket, SHUT_WR);
    if (poll(&(struct pollfd){ w->socket, POLLIN, 0 }, 1, LEAVING_MILLISECONDS) > 0)
        dc_process_wait(&w->process, DC_FOREVER);
    stop(w);
}

typedef enum { HAS_STAYED, HAS_LEFT, MUST_BE_ENDED } ending;

static ending follow(int socket, int timeout, const dc_watch *w)
{
    double done = 0;
    for (int idle_seconds = 0;
         idle_seconds < timeout && dc_watch_check(w, &(dc_error){ "" }) == DC_OK;) {
        dc_progress_show(w->progress, w->label, done);
        int n_ready = poll(&(struct pollfd){ socket, POLLIN, 0 }, 1, 1000);
        idle_seconds = n_ready > 0 ? 0 : idle_seconds + (n_ready == 0);
        if (n_ready <= 0) continue;
        double fractions[64];
        ssize_t size = read(socket, fractions, sizeof fractions);
        if (size == 0 || (size < 0 && errno != EINTR)) return HAS_LEFT;
        if (size >= (ssize_t)sizeof(double)) done = fractions[size / sizeof(double) - 1];
        if (done == DC_JOB_DONE) return HAS_STAYED;
    }
    return MUST_BE_ENDED;
}

static dc_status supervise(dc_worker *w, dc_handover handover, int timeout, const dc_watch *watch,
                           dc_error *err)
{
    /* If the worker has died already, its status says more than that it took no job. */
    if (!dc_handover_send(w->socket, handover) && errno != EPIPE) {
        dc_error_set(err, "cannot give the engine its job: %s", strerror(errno));
        stop(w);
        return DC_ERROR;
    }
    ending end = follow(w->socket, timeout, watch);
    if (end == HAS_STAYED) return DC_OK;
    bool ended = end == HAS_LEFT && dc_process_wait(&w->process, DC_FOREVER);
    int status = w->process.status;
    if (status) dc_process_explain_end(err, &w->process, "the engine");
    stop(w);
    if (dc_is_interrupted() || !ended) DC_TRY(dc_watch_check(watch, err));
    if (!ended)
        return dc_fail(err, "the engine finished no step in %d s (engine.timeout), and was ended",
                       timeout);
    if (WIFSIGNALED(status))
        return dc_fail(err, "%s (%s)%s", err->message, strsignal(WTERMSIG(status)),
                       WTERMSIG(status) == SIGKILL ? ", perhaps for lack of memory" : "");
    return status ? DC_ERROR : DC_OK;
}

dc_status dc_worker_run(dc_outcome *out, dc_worker *w, const dc_job *job, const dc_watch *watch,
                        dc_error *err)
{
    *out = (dc_outcome){ 0 };
    if (job->worker != DC_SHARED_WORKER || dc_process_wait(&w->process, 0)) dc_worker_dismiss(w);
    dc_handover handover = { { -1, -1, -1 }, .stays = job->worker != DC_OWN_WORKER };
    json_t *json = dc_job_to_json(job);
    dc_status st = dc_is_interrupted() ? dc_fail(err, "interrupted") : DC_OK;
    for (int i = 0; i < DC_N_JOB_FILES && st == DC_OK; i++)
        st = dc_file_scratch(&handover.files[i], err);
    if (st == DC_OK && !dc_json_write_fd(handover.files[DC_JOB_FILE], json))
        st = dc_fail(err, "cannot write a scratch file (see TMPDIR): %s", strerror(errno));
    json_decref(json);
    if (st == DC_OK && !w->process.pid) st = start(w, err);
    if (st == DC_OK) st = supervise(w, handover, job->settings.engine.timeout, watch, err);
    if (st == DC_OK)
        st = dc_outcome_open(out, handover.files[DC_RESULT_FILE], handover.files[DC_RECORDING_FILE],
                             err);
    if (dc_json_at(out->json, "overwritten"))
        dc_progress_say(watch->progress,
                        "the engine overwrote weights in its last run, so they were loaded again");
    for (int i = 0; i < DC_N_JOB_FILES; i++)
        if (handover.files[i] >= 0) close(handover.files[i]);
    return st;
}
