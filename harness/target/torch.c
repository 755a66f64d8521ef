/* The `torch` target: a PyTorch model in the user's own interpreter. The program carries the probe
 * that runs it there, so nothing is installed. A job goes out as a line of JSON that names two
 * scratch files, and one byte comes back once the result and the recording are in those. */
#include "base/embed.h"
#include "base/file.h"
#include "harness/target/logfile.h"
#include "harness/target/target.h"
#include "harness/target/worker/arrivals.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

DC_EMBED(dc_probe_sources, DC_PROBE_SOURCES); /* each after a line `==> PATH <==` */

typedef struct {
    dc_target target;
    const dc_scenario *scenario;
    dc_torch_settings own; /* the keys that are no axes */
    dc_logfile log;
    char *scratch;
    dc_process process;
    int socket; /* or -1 */
    int n_jobs;
} torch;

static const char start_script[] =
    "import importlib.util, sys\n"
    "if not importlib.util.find_spec('torch'):\n"
    "    sys.exit(f'{sys.executable} has no torch; install it there, or name another Python in '\n"
    "             'torch.python or DETCHECK_PYTHON')\n"
    "from detcheck_probe.probe.worker import main\n"
    "main()\n";

static dc_status write_file(const char *folder, const char *name, const char *text, size_t size,
                            dc_error *err)
{
    char *path = dc_path_resolve(folder, name);
    dc_status st = dc_file_write(path, text, size, err);
    free(path);
    return st;
}

/* Under a name of its own, so that the user's code can still import the installed package. */
static dc_status unpack_probe(const char *folder, dc_error *err)
{
    dc_status st = write_file(folder, "__main__.py", start_script, strlen(start_script), err);
    for (const char *at = dc_probe_sources, *end; st == DC_OK && at; at = end ? end + 1 : NULL) {
        const char *path = at + strlen("==> "), *text = strchr(at, '\n') + 1;
        end = strstr(text - 1, "\n==> ");
        char *name = dc_format("detcheck_probe/%.*s", (int)strcspn(path, " "), path);
        st = write_file(folder, name, text, end ? (size_t)(end + 1 - text) : strlen(text), err);
        free(name);
    }
    return st;
}

static dc_status start_python(torch *t, dc_error *err)
{
    const char *given = t->own.python ? t->own.python : getenv("DETCHECK_PYTHON"),
               *python = given && *given ? given : "python3";
    dc_launch launch = { .folder = dc_strdup("."), .secrets = &t->scenario->secrets };
    DC_PUSH(launch.start, t->own.python && strchr(python, '/')
                              ? dc_path_resolve(t->scenario->folder, python)
                              : dc_strdup(python));
    DC_PUSH(launch.start, dc_strdup(t->scratch));
    DC_PUSH(launch.start, NULL);
    int ends[2];
    dc_status st = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0
                       ? DC_OK
                       : dc_fail(err, "cannot make a socket: %s", strerror(errno));
    if (st == DC_OK) {
        t->socket = ends[0];
        st =
            dc_logfile_start(&t->process, &t->log, &launch, (int[]){ ends[1], ends[1] }, NULL, err);
        close(ends[1]);
        if (st != DC_OK) dc_error_set(err, "%s; see torch.python", err->message);
    }
    dc_launch_release(&launch);
    return st;
}

static dc_status join_host(torch *t, dc_error *err)
{
    struct sockaddr_un address = { AF_UNIX };
    snprintf(address.sun_path, sizeof address.sun_path, "%s", t->own.host);
    t->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    return connect(t->socket, (struct sockaddr *)&address, sizeof address) == 0
               ? DC_OK
               : dc_fail(err, "no Python process is at torch.host: %s", strerror(errno));
}

static void disconnect(torch *t)
{
    if (t->socket >= 0) close(t->socket);
    t->socket = -1;
    dc_process_stop(&t->process);
}

static dc_status await(torch *t, const char *line, const dc_watch *watch, dc_error *err)
{
    if (t->socket < 0) DC_TRY(t->own.host ? join_host(t, err) : start_python(t, err));
    for (size_t at = 0, size = strlen(line);;) {
        DC_TRY(dc_watch_check(watch, err));
        dc_progress_show(watch->progress, watch->label, 0);
        struct pollfd ready = { t->socket, at < size ? POLLOUT : POLLIN, 0 };
        bool is_ready = poll(&ready, 1, 200) > 0;
        /* Its guardian holds the socket too, so that does not close when Python ends. */
        if (!is_ready && !t->own.host && dc_process_wait(&t->process, 0)) break;
        if (!is_ready) continue;
        ssize_t n = at < size ? send(t->socket, line + at, size - at, MSG_NOSIGNAL | MSG_DONTWAIT)
                              : read(t->socket, &(char){ 0 }, 1);
        if (n <= 0) break;
        if (at == size) return DC_OK;
        at += n;
    }
    if (t->own.host || !dc_process_wait(&t->process, 5000))
        return dc_fail(err, "Python stopped answering");
    dc_logfile_explain_end(err, &t->log, &t->process, "Python");
    return DC_ERROR;
}

/* Takes `job` over. `fds` get its result and its recording, or -1; the caller closes them. */
static dc_status exchange(int fds[2], torch *t, json_t *job, const dc_watch *watch, dc_error *err)
{
    dc_status st = t->scratch ? DC_OK : dc_path_make_scratch(&t->scratch, err);
    if (st == DC_OK && t->n_jobs++ == 0 && !t->own.host) st = unpack_probe(t->scratch, err);
    char *paths[] = { dc_format("%s/result", t->scratch),
                      dc_format("%s/%d", t->scratch, t->n_jobs) };
    dc_json_extend(job, json_pack("{so so}", "result", dc_json_from_string(paths[0]), "recording",
                                  dc_json_from_string(paths[1])));
    char *text = json_dumps(job, JSON_COMPACT), *line = dc_format("%s\n", text);
    if (st == DC_OK) st = await(t, line, watch, err);
    if (st != DC_OK) disconnect(t);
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

static void close_both(const int fds[2])
{
    for (int i = 0; i < 2; i++)
        if (fds[i] >= 0) close(fds[i]);
}

static dc_status run_torch(dc_outcome *out, dc_target *target, const dc_job *job,
                           const dc_watch *watch, dc_error *err)
{
    torch *t = (torch *)target;
    const dc_torch_settings *own = &job->settings.torch;
    json_t *json = dc_job_to_json(job), *settings = dc_settings_to_json(&job->settings, "torch");
    json_object_set_new(
        settings, own->load ? "load" : "model",
        dc_torch_source_to_json(own->load ? own->load : own->model, t->scenario->folder));
    int *order = dc_arrivals_order(job), fds[2];
    dc_json_extend(json, json_pack("{so so}", "torch", settings, "order",
                                   dc_json_from_ints(order, job->requests.n)));
    free(order);
    if (job->restarts && target->can.restart) disconnect(t);
    dc_status st = exchange(fds, t, json, watch, err);
    if (st == DC_OK) st = dc_outcome_open(out, fds[0], fds[1], err);
    close_both(fds);
    return st;
}

static json_t *explain(dc_target *target, const dc_outcome *const replays[2],
                       const char *const labels[2], const dc_watch *watch)
{
    int fds[2];
    json_t *job =
        json_pack("{s[O?O?] s[oo]}", "calls", dc_json_at(replays[0]->json, "isolation.calls"),
                  dc_json_at(replays[1]->json, "isolation.calls"), "labels",
                  dc_json_from_string(labels[0]), dc_json_from_string(labels[1]));
    json_t *answer = exchange(fds, (torch *)target, job, watch, &(dc_error){ "" }) == DC_OK
                         ? dc_json_read_fd(fds[0])
                         : NULL;
    close_both(fds);
    return answer;
}

static void close_torch(dc_target *target)
{
    torch *t = (torch *)target;
    disconnect(t);
    dc_path_remove_scratch(t->scratch);
    free(t->log.path);
    free(t);
}

dc_status dc_torch_open(dc_target **out, const dc_scenario *scenario, const dc_inputs *inputs,
                        const char *folder, dc_error *err)
{
    for (int i = 0; i < scenario->matrix.runs.n; i++) {
        for (const dc_prompt *p = inputs->prompts.at; p < inputs->prompts.at + inputs->prompts.n;
             p++) {
            dc_generate g = dc_prompt_settings(p, &scenario->matrix.runs.at[i].settings).generate;
            if (g.stop[0] || g.presence_penalty != 0 || g.frequency_penalty != 0 ||
                g.repetition_penalty != 0)
                return dc_node_fail(
                    err, p->source,
                    "a PyTorch model is run without penalties or stop strings; use stop_ids");
        }
    }
    dc_torch_settings own = scenario->matrix.runs.at[0].settings.torch;
    dc_capabilities can = { .restart = !own.host,
                            .record = true,
                            .replay = true,
                            .force = !own.calls,
                            .reprompt = !own.calls,
                            .pin = true,
                            .widen = true };
    torch t = { { run_torch, close_torch, can, explain },
                scenario,
                own,
                { dc_path_resolve(folder, "torch.log") },
                .socket = -1 };
    *out = dc_memdup(&t, 1, sizeof t);
    return DC_OK;
}
