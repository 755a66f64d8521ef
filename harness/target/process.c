#include "harness/target/process.h"

#include "base/clock.h"
#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    GRACE_SECONDS = 10,
    STOP_SECONDS = 60,
    POLL_MILLISECONDS = 10,
    TO_PARENT = 3,
    MAX_DESCRIPTORS = 4096
};

static const int ignored_signals[] = { SIGINT, SIGTERM, SIGHUP, SIGPIPE };

static void set_signals(void (*handler)(int))
{
    for (int i = 0; i < DC_COUNT(ignored_signals); i++)
        signal(ignored_signals[i], handler);
}

/* The program's id, or minus the errno that kept it from starting. */
static int spawn(char **argv, const dc_launch *launch)
{
    int ends[2], cause = 0;
    if (pipe2(ends, O_CLOEXEC) != 0) return -errno;
    pid_t pid = fork();
    if (pid == 0) {
        setpgid(0, 0);
        prctl(PR_SET_PDEATHSIG, SIGTERM); /* should the guardian itself be killed */
        set_signals(SIG_DFL);
        for (int i = 0; i < launch->env.n; i++)
            putenv(launch->env.at[i]);
        if (chdir(launch->folder) == 0) execvp(argv[0], argv);
        dc_fd_write(ends[1], &errno, sizeof errno);
        _exit(127);
    }
    if (pid < 0) cause = errno;
    close(ends[1]);
    bool has_failed = read(ends[0], &cause, sizeof cause) > 0 || pid < 0;
    close(ends[0]);
    return has_failed ? -cause : pid;
}

/* Reaps all who end meanwhile. True once the group is empty. */
static bool await_group(pid_t group, int seconds)
{
    for (double deadline = dc_seconds() + seconds; dc_seconds() < deadline;
         poll(NULL, 0, POLL_MILLISECONDS)) {
        while (waitpid(-1, NULL, WNOHANG) > 0)
            continue;
        if (kill(-group, 0) != 0) return true;
    }
    return false;
}

static void end_group(pid_t group)
{
    if (kill(-group, SIGTERM) != 0 || await_group(group, GRACE_SECONDS)) return;
    kill(-group, SIGKILL);
    await_group(group, GRACE_SECONDS);
}

/* Returns whether there were any. Whoever left the group is the guardian's child by now. */
static bool signal_children(int signal)
{
    while (waitpid(-1, NULL, WNOHANG) > 0)
        continue;
    dc_text ids = { 0 };
    dc_file_read(&ids, "/proc/thread-self/children", 1 << 20, &(dc_error){ "" });
    long pid;
    for (char *at = ids.bytes; at && (pid = strtol(at, &at, 10)) > 0;)
        kill((pid_t)pid, signal);
    free(ids.bytes);
    return ids.size > 0;
}

static void end_strays(void)
{
    double start = dc_seconds();
    for (int signal = SIGTERM; signal_children(signal) && dc_seconds() < start + 2 * GRACE_SECONDS;
         poll(NULL, 0, POLL_MILLISECONDS))
        signal = dc_seconds() < start + GRACE_SECONDS ? 0 : SIGKILL;
}

/* Tells its parent the program's id and, later, its status. The program is left unreaped until it
 * is to stop, so that no stranger can get the id of its group. */
_Noreturn static void guard(const dc_launch *launch, int socket, dc_stdio stdio, int log)
{
    setsid();
    set_signals(SIG_IGN);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    prctl(PR_SET_NAME, "guardian"); /* out of the way of `killall -9 detcheck` */
    dup2(stdio.input < 0 ? open("/dev/null", O_RDONLY) : stdio.input, STDIN_FILENO);
    dup2(stdio.output < 0 ? log : stdio.output, STDOUT_FILENO);
    dup2(log, STDERR_FILENO);
    dup2(socket, TO_PARENT);
    fcntl(TO_PARENT, F_SETFD, FD_CLOEXEC);
    for (int fd = TO_PARENT + 1; fd < MAX_DESCRIPTORS; fd++)
        close(fd);

    int pid = spawn(launch->start.at, launch);
    dc_fd_write(TO_PARENT, &pid, sizeof pid);
    if (pid < 0) _exit(0);
    for (bool has_told = false; poll(&(struct pollfd){ TO_PARENT, POLLIN, 0 }, 1,
                                     has_told ? -1 : POLL_MILLISECONDS) <= 0;) {
        siginfo_t end = { 0 };
        if (has_told || waitid(P_PID, pid, &end, WEXITED | WNOHANG | WNOWAIT) != 0 || !end.si_pid)
            continue;
        int status =
            end.si_code == CLD_EXITED ? W_EXITCODE(end.si_status, 0) : W_EXITCODE(0, end.si_status);
        has_told = dc_fd_write(TO_PARENT, &status, sizeof status);
    }
    int stopper = launch->stop.n ? spawn(launch->stop.at, launch) : 0;
    if (stopper < 0)
        dprintf(STDERR_FILENO, "detcheck: cannot run %s: %s\n", launch->stop.at[0],
                strerror(-stopper));
    if (stopper > 0 && !await_group(stopper, STOP_SECONDS)) end_group(stopper);
    end_group(pid);
    end_strays();
    _exit(0);
}

static dc_status open_log(int *fd, dc_logfile *log, const char *line, dc_error *err)
{
    if (!log->is_begun) DC_TRY(dc_file_write(log->path, "", 0, err));
    log->is_begun = true;
    *fd = open(log->path, O_WRONLY | O_APPEND | O_CLOEXEC);
    if (*fd < 0) return dc_fail(err, "%s: cannot write: %s", log->path, strerror(errno));
    dprintf(*fd, "detcheck: %s\n", line);
    return DC_OK;
}

dc_status dc_process_start(dc_process *out, const dc_launch *launch, dc_logfile *log,
                           const dc_progress *progress, dc_error *err)
{
    return dc_process_start_with(out, launch, (dc_stdio){ -1, -1 }, log, progress, err);
}

dc_status dc_process_start_with(dc_process *out, const dc_launch *launch, dc_stdio stdio,
                                dc_logfile *log, const dc_progress *progress, dc_error *err)
{
    *out = (dc_process){ 0 };
    char *argv = dc_argv_format(&launch->start), *line = dc_format("starting %s", argv);
    dc_secrets_hide(line, strlen(line), launch->secrets);
    int log_fd = -1, ends[2], pid = 0;
    dc_status st = open_log(&log_fd, log, line, err);
    if (st == DC_OK) dc_progress_say(progress, line);
    free(line);
    free(argv);
    DC_TRY(st);
    pid_t guardian = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0 ? fork() : -2;
    if (guardian == 0) guard(launch, ends[1], stdio, log_fd);
    int cause = errno;
    close(log_fd);
    if (guardian >= -1) close(ends[1]);
    if (guardian == -1) close(ends[0]);
    if (guardian < 0)
        return dc_fail(err, "cannot start %s: %s", launch->start.at[0], strerror(cause));

    while (read(ends[0], &pid, sizeof pid) < 0 && errno == EINTR)
        continue;
    *out = (dc_process){ pid, guardian, ends[0] };
    if (pid > 0) return DC_OK;
    dc_process_stop(out);
    return dc_fail(err, "cannot start %s in %s: %s", launch->start.at[0], launch->folder,
                   strerror(-pid));
}

bool dc_process_wait(dc_process *p, int milliseconds)
{
    if (p->guardian && !p->has_ended &&
        poll(&(struct pollfd){ p->socket, POLLIN, 0 }, 1, milliseconds) > 0) {
        p->has_ended = true;
        if (read(p->socket, &p->status, sizeof p->status) <= 0) p->status = W_EXITCODE(0, SIGKILL);
    }
    return p->has_ended;
}

void dc_process_stop(dc_process *p)
{
    if (!p->guardian) return;
    close(p->socket);
    while (waitpid(p->guardian, NULL, 0) < 0 && errno == EINTR)
        continue;
    *p = (dc_process){ 0 };
}

void dc_process_explain_end(dc_error *err, const dc_process *p, const char *what,
                            const dc_logfile *log)
{
    enum { MAX_QUOTED = 300 };
    dc_mapping file = { 0 };
    dc_file_map(&file, log->path, err);
    const char *text = file.size ? (const char *)file.bytes : "";
    size_t end = file.size, start;
    while (end > 0 && text[end - 1] == '\n')
        end--;
    for (start = end; start > 0 && text[start - 1] != '\n' && end - start < MAX_QUOTED;)
        start--;
    bool is_silent = end - start >= 9 && !memcmp(text + start, "detcheck:", 9);
    dc_error_set(err, "%s %s %d; its log, %s, %s%.*s", what,
                 WIFSIGNALED(p->status) ? "died of signal" : "exited with status",
                 WIFSIGNALED(p->status) ? WTERMSIG(p->status) : WEXITSTATUS(p->status), log->path,
                 is_silent ? "says nothing" : "ends: ", is_silent ? 0 : (int)(end - start),
                 text + start);
    dc_file_unmap(&file);
}
