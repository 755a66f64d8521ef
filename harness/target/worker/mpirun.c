#include "harness/target/worker/mpirun.h"

#include "base/clock.h"
#include "base/file.h"
#include "harness/target/logfile.h"
#include "harness/target/worker/member.h"
#include "harness/target/worker/wire.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

struct dc_mpirun {
    const dc_inputs *inputs;
    const dc_strings *secrets;
    char *program; /* our own path, which must hold on every host */
    dc_hash program_hash;
    dc_logfile log;
    json_t *said; /* has the command lines as keys */
};

/* One start of mpirun, and what has come of it so far. */
typedef struct {
    const dc_watch *watch;
    dc_process process;
    int order, answer, streams[DC_WIRE_N_STREAMS]; /* descriptors */
    dc_wire wire;
    dc_text unread;
    double last_heard;
    bool is_complete;
} run;

/* mpirun reaches a job's other nodes by an srun of its own, which would wait for ours to end. */
static bool is_under_srun(void)
{
    const char *n_nodes = getenv("SLURM_STEP_NUM_NODES");
    return n_nodes && strtol(n_nodes, NULL, 10) > 1 && !getenv("SLURM_OVERLAP");
}

dc_status dc_mpirun_new(dc_mpirun **out, const dc_scenario *scenario, const dc_inputs *inputs,
                        const char *folder, dc_error *err)
{
    dc_hash hash;
    *out = NULL;
    if (dc_world_check_build(err) != DC_OK)
        return dc_fail(err, "collectives is mpi, but %s", err->message);
    if (is_under_srun())
        return dc_fail(err,
                       "collectives is mpi, so start detcheck once, with sbatch or salloc. Under "
                       "srun, mpirun would wait for the processors that srun holds");
    DC_TRY(dc_member_program_hash(&hash, err));
    *out = dc_alloc(1, sizeof **out);
    **out = (dc_mpirun){ inputs,
                         &scenario->secrets,
                         dc_path_absolute("/proc/self/exe"),
                         hash,
                         { dc_path_resolve(folder, "mpirun.log") },
                         json_object() };
    return DC_OK;
}

void dc_mpirun_free(dc_mpirun *m)
{
    if (!m) return;
    json_decref(m->said);
    free(m->log.path);
    free(m->program);
    free(m);
}

static dc_status take_line(run *r, const char *line, dc_error *err)
{
    dc_frame frame;
    dc_status st = dc_wire_receive(&frame, &r->wire, line, err);
    if (st != DC_OK) return st == DC_NOT_FOUND ? DC_OK : st;
    r->last_heard = dc_seconds();
    r->is_complete |= frame.channel == DC_WIRE_END;
    if (frame.channel == DC_WIRE_ERROR) return dc_fail(err, "%.*s", (int)frame.size, frame.bytes);
    if (frame.channel == DC_WIRE_STEP) {
        double fraction;
        memcpy(&fraction, frame.bytes, sizeof fraction);
        dc_progress_show(r->watch->progress, r->watch->label, fraction);
    }
    if (frame.channel < DC_WIRE_N_STREAMS &&
        !dc_fd_write(r->streams[frame.channel], frame.bytes, frame.size))
        return dc_fail(err, "cannot write the recording (see TMPDIR): %s", strerror(errno));
    return DC_OK;
}

static dc_status take_lines(run *r, dc_error *err)
{
    char bytes[1 << 16];
    ssize_t size = read(r->answer, bytes, sizeof bytes);
    if (size <= 0) return DC_OK;
    dc_text_add(&r->unread, bytes, size);
    char *line = r->unread.bytes, *limit = line + r->unread.size;
    for (char *end; (end = memchr(line, '\n', limit - line)); line = end + 1) {
        *end = '\0';
        DC_TRY(take_line(r, line, err));
    }
    r->unread.size = limit - line;
    memmove(r->unread.bytes, line, r->unread.size);
    return DC_OK;
}

/* Until mpirun has ended and all that it wrote is read. */
static dc_status follow(run *r, int timeout, dc_error *err)
{
    dc_progress_show(r->watch->progress, r->watch->label, 0);
    for (r->last_heard = dc_seconds(); dc_seconds() - r->last_heard < timeout;) {
        DC_TRY(dc_watch_check(r->watch, err));
        bool has_ended = dc_process_wait(&r->process, 0);
        struct pollfd sources[] = { { r->answer, POLLIN, 0 }, { r->process.socket, POLLIN, 0 } };
        poll(sources, DC_COUNT(sources), has_ended ? 0 : 1000);
        if (sources[0].revents & POLLIN)
            DC_TRY(take_lines(r, err));
        else if (has_ended)
            return DC_OK;
    }
    return dc_fail(err, "the engine finished no step in %d s (engine.timeout), and was ended",
                   timeout);
}

/* mpirun sets its messages between rules of dashes. The first since its start has the cause, but
 * for one that says only that something failed. */
char *dc_mpirun_complaint(const char *log_path)
{
    dc_text all = { 0 }, words = { 0 };
    dc_file_read(&all, log_path, 1 << 28, &(dc_error){ "" });
    char *text = dc_text_take(&all), *rest = text;
    bool is_whole = false;
    for (char *line; (line = strsep(&rest, "\n"));) {
        bool is_rule = dc_starts_with(line, "-----");
        if (dc_starts_with(line, "detcheck: starting ") ||
            (is_rule && words.size && dc_starts_with(words.bytes, "Primary job"))) {
            free(dc_text_take(&words));
            is_whole = false;
        } else if (is_rule) {
            is_whole = words.size > 0;
        } else if (*line && !is_whole) {
            dc_text_printf(&words, "%s%s", words.size ? " " : "", line);
        }
    }
    free(text);
    return dc_text_take(&words);
}

static dc_status collect(dc_outcome *out, const run *r, const dc_mpirun *m, dc_error *err)
{
    if (!r->is_complete || r->process.status) {
        char *complaint = dc_mpirun_complaint(m->log.path);
        dc_process_explain_end(err, &r->process, "mpirun");
        dc_error_set(err, "%s%s; its log, %s, says%s%.400s", err->message,
                     r->process.status ? "" : " but passed no result on", m->log.path,
                     *complaint ? ": " : " nothing", complaint);
        free(complaint);
        return DC_ERROR;
    }
    return dc_outcome_open(out, r->streams[DC_WIRE_RESULT], r->streams[DC_WIRE_RECORDING], err);
}

static dc_status write_order(run *r, const dc_mpirun *m, const dc_job *job, dc_error *err)
{
    DC_TRY(dc_file_scratch(&r->order, err));
    json_t *order = dc_member_order(job, &m->program_hash, &m->inputs->model_hash);
    bool is_written = dc_json_write_fd(r->order, order) && lseek(r->order, 0, SEEK_SET) == 0;
    json_decref(order);
    return is_written
               ? DC_OK
               : dc_fail(err, "cannot write a scratch file (see TMPDIR): %s", strerror(errno));
}

static dc_status start(run *r, dc_mpirun *m, const dc_launch *launch, const char *line,
                       dc_error *err)
{
    for (int c = 0; c < DC_WIRE_N_STREAMS; c++)
        DC_TRY(dc_file_scratch(&r->streams[c], err));
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) return dc_fail(err, "cannot make a pipe: %s", strerror(errno));
    r->answer = ends[0];
    const dc_progress *progress = json_object_get(m->said, line) ? NULL : r->watch->progress;
    json_object_set_nocheck(m->said, line, json_true());
    dc_status st =
        dc_logfile_start(&r->process, &m->log, launch, (int[]){ r->order, ends[1] }, progress, err);
    close(ends[1]);
    return st == DC_OK ? DC_OK : dc_fail(err, "collectives is mpi, but %s", err->message);
}

/* Each is NAME or NAME:SLOTS. */
static size_t count_distinct(const json_t *hosts)
{
    json_t *names = json_object();
    size_t i;
    const json_t *host;
    json_array_foreach (hosts, i, host) {
        const char *text = json_is_string(host) ? json_string_value(host) : "";
        char *name = dc_strndup(text, strcspn(text, ":"));
        json_object_set(names, name, json_true());
        free(name);
    }
    size_t n = json_object_size(names);
    json_decref(names);
    return n;
}

/* mpirun says nothing when it drops a host that is not in the Slurm job. */
static void note_unused_hosts(dc_outcome *out, const dc_cluster *cluster)
{
    json_t *named = dc_cluster_to_json(&cluster->hosts);
    size_t n_named = count_distinct(named),
           n_used = count_distinct(dc_json_at(out->observed, "hosts"));
    if (n_used < n_named)
        dc_json_add_line(out->notes,
                         "in some run, the ranks were on only %zu of the %zu hosts in engine.hosts",
                         n_used, n_named);
    json_decref(named);
}

static void release(run *r)
{
    int fds[] = { r->order, r->answer, r->streams[0], r->streams[1] };
    for (int i = 0; i < DC_COUNT(fds); i++)
        if (fds[i] >= 0) close(fds[i]);
    dc_process_stop(&r->process);
    free(r->unread.bytes);
}

dc_status dc_mpirun_run(dc_outcome *out, dc_mpirun *m, const dc_job *job, const dc_watch *watch,
                        dc_error *err)
{
    *out = (dc_outcome){ 0 };
    run r = { watch, .order = -1, .answer = -1, .streams = { -1, -1 } };
    dc_launch launch = { dc_cluster_argv(&job->settings.cluster, job->settings.engine.tp,
                                         m->program),
                         .folder = dc_strdup("."), .secrets = m->secrets };
    char *line = dc_launch_command(&launch);
    dc_status st = dc_watch_check(watch, err);
    if (st == DC_OK) st = write_order(&r, m, job, err);
    if (st == DC_OK) st = start(&r, m, &launch, line, err);
    if (st == DC_OK) st = follow(&r, job->settings.engine.timeout, err);
    if (st == DC_OK) st = collect(out, &r, m, err);
    if (st == DC_OK) note_unused_hosts(out, &job->settings.cluster);
    if (st == DC_OK)
        json_object_set_new(out->observed, "mpirun", dc_json_from_string(line));
    else
        dc_outcome_release(out);
    release(&r);
    free(line);
    dc_launch_release(&launch);
    return st;
}
