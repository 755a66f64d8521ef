#include "harness/target/python.h"

#include "base/embed.h"
#include "base/file.h"
#include "harness/recording/trace.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

DC_EMBED(dc_probe_sources, DC_PROBE_SOURCES); /* each after a line `==> PATH <==` */

static const char start_script[] =
    "import importlib.util, sys\n"
    "if not importlib.util.find_spec('torch'):\n"
    "    sys.exit(f'{sys.executable} has no torch; install it there, or name another Python in '\n"
    "             'torch.python or DETCHECK_PYTHON')\n"
    "from detcheck_probe.probe.worker import main\n"
    "main()\n";

/* Under a name of its own, so that the user's code can still import the installed package. */
dc_status dc_python_unpack(const char *folder, dc_error *err)
{
    dc_status st = dc_file_write_in(folder, "__main__.py", start_script, strlen(start_script), err);
    for (const char *at = dc_probe_sources, *end; st == DC_OK && at; at = end ? end + 1 : NULL) {
        const char *path = at + strlen("==> "), *text = strchr(at, '\n') + 1;
        end = strstr(text - 1, "\n==> ");
        char *name = dc_format("detcheck_probe/%.*s", (int)strcspn(path, " "), path);
        st = dc_file_write_in(folder, name, text, end ? (size_t)(end + 1 - text) : strlen(text),
                              err);
        free(name);
    }
    return st;
}

static dc_status start_python(dc_python *p, dc_error *err)
{
    const char *given = p->program ? p->program : getenv("DETCHECK_PYTHON"),
               *python = given && *given ? given : "python3";
    dc_launch launch = { .folder = dc_strdup("."), .secrets = p->secrets };
    DC_PUSH(launch.start, dc_strdup(python));
    DC_PUSH(launch.start, dc_strdup(p->scratch));
    DC_PUSH(launch.start, NULL);
    int ends[2];
    dc_status st = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0
                       ? DC_OK
                       : dc_fail(err, "cannot make a socket: %s", strerror(errno));
    if (st == DC_OK) {
        p->socket = ends[0];
        st =
            dc_logfile_start(&p->process, &p->log, &launch, (int[]){ ends[1], ends[1] }, NULL, err);
        close(ends[1]);
        if (st != DC_OK)
            dc_error_set(err, "%s; see torch.python and DETCHECK_PYTHON", err->message);
    }
    dc_launch_release(&launch);
    return st;
}

static dc_status join_host(dc_python *p, dc_error *err)
{
    struct sockaddr_un address = { AF_UNIX };
    snprintf(address.sun_path, sizeof address.sun_path, "%s", p->host);
    p->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    return connect(p->socket, (struct sockaddr *)&address, sizeof address) == 0
               ? DC_OK
               : dc_fail(err, "no Python process is at torch.host: %s", strerror(errno));
}

void dc_python_stop(dc_python *p)
{
    if (p->socket >= 0) close(p->socket);
    p->socket = -1;
    dc_process_stop(&p->process);
}

static dc_status await(dc_python *p, const char *line, const dc_watch *watch, dc_error *err)
{
    if (p->socket < 0) DC_TRY(p->host ? join_host(p, err) : start_python(p, err));
    for (size_t at = 0, size = strlen(line);;) {
        DC_TRY(dc_watch_check(watch, err));
        dc_progress_show(watch->progress, watch->label, 0);
        struct pollfd ready = { p->socket, at < size ? POLLOUT : POLLIN, 0 };
        bool is_ready = poll(&ready, 1, 200) > 0;
        /* Its guardian holds the socket too, so that does not close when Python ends. */
        if (!is_ready && !p->host && dc_process_wait(&p->process, 0)) break;
        if (!is_ready) continue;
        ssize_t n = at < size ? send(p->socket, line + at, size - at, MSG_NOSIGNAL | MSG_DONTWAIT)
                              : read(p->socket, &(char){ 0 }, 1);
        if (n <= 0) break;
        if (at == size) return DC_OK;
        at += n;
    }
    if (p->host || !dc_process_wait(&p->process, 5000))
        return dc_fail(err, "Python stopped answering");
    dc_logfile_explain_end(err, &p->log, &p->process, "Python");
    return DC_ERROR;
}

dc_status dc_python_exchange(int fds[2], dc_python *p, json_t *job, const dc_watch *watch,
                             dc_error *err)
{
    dc_status st = p->scratch ? DC_OK : dc_path_make_scratch(&p->scratch, err);
    if (st == DC_OK && p->n_jobs++ == 0 && !p->host) st = dc_python_unpack(p->scratch, err);
    char *paths[] = { dc_format("%s/result", p->scratch),
                      dc_format("%s/%d", p->scratch, p->n_jobs) };
    dc_json_extend(job, json_pack("{so so}", "result", dc_json_from_string(paths[0]), "recording",
                                  dc_json_from_string(paths[1])));
    char *text = json_dumps(job, JSON_COMPACT), *line = dc_format("%s\n", text);
    if (st == DC_OK) st = await(p, line, watch, err);
    if (st != DC_OK) dc_python_stop(p);
    for (int i = 0; i < 2; i++) {
        fds[i] = st == DC_OK ? open(paths[i], O_RDONLY | O_CLOEXEC) : -1;
        unlink(paths[i]);
        free(paths[i]);
    }
    free(line);
    free(text);
    json_decref(job);
    return st;
}

json_t *dc_python_ask(dc_python *p, json_t *job, const dc_watch *watch, dc_error *err)
{
    int fds[2];
    bool is_answered = dc_python_exchange(fds, p, job, watch, err) == DC_OK;
    json_t *answer = is_answered ? dc_json_read_fd(fds[0]) : NULL;
    for (int i = 0; i < 2; i++)
        if (fds[i] >= 0) close(fds[i]);
    if (!is_answered || (answer && !dc_json_at(answer, "error"))) return answer;
    dc_error_set(err, "%s",
                 answer ? dc_json_string(answer, "error") : "Python's answer is not JSON");
    json_decref(answer);
    return NULL;
}

dc_status dc_python_judge_trace(const json_t **out, dc_python *p, const char *model,
                                const char *path, const dc_watch *watch, dc_error *err)
{
    *out = json_object_get(p->verdicts, path);
    if (*out) return DC_OK;
    dc_trace trace;
    dc_status st = dc_trace_open(&trace, path, err);
    const char *dtype = dc_dtype_names[trace.track.dtype];
    dc_trace_close(&trace);
    DC_TRY(st);
    json_t *job = json_pack("{so s{so ss}}", "trace", dc_json_from_string(path), "torch", "model",
                            dc_json_from_string(model), "dtype", dtype),
           *verdict = dc_python_ask(p, job, watch, err);
    if (!verdict) return DC_ERROR;
    if (!p->verdicts) p->verdicts = json_object();
    json_object_set_new_nocheck(p->verdicts, path, verdict);
    *out = verdict;
    return DC_OK;
}

void dc_python_release(dc_python *p)
{
    json_decref(p->verdicts);
    dc_python_stop(p);
    dc_path_remove_scratch(p->scratch);
    free(p->program);
    free(p->log.path);
}
