#include "base/process.h"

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

enum { GRACE_SECONDS = 10, STOP_SECONDS = 60, POLL_MILLISECONDS = 10, MAX_DESCRIPTORS = 4096 };

static const int ignored_signals[] = { SIGINT, SIGTERM, SIGHUP, SIGPIPE };

static void set_signals(void (*handler)(int))
{
    for (int i = 0; i < DC_COUNT(ignored_signals); i++)
        signal(ignored_signals[i], handler);
}

static int reap(pid_t pid)
{
    int status = 0;
    while (waitpid(pid, &status, 0) < 0 && errno == EINTR)
        continue;
    return status;
}

/* Gives this process the program's descriptors. `own` is moved to the one after those, and is
 * closed by an exec. All go out of the way first, in case one is where another must go. */
static bool place_descriptors(const dc_program *program, int *own)
{
    int n = program->n_fds, moved[DC_MAX_PASSED_FDS + 1];
    for (int i = 0; i <= n; i++) {
        int fd = i < n ? program->fds[i] : *own;
        if (fd == DC_DEV_NULL) fd = open("/dev/null", O_RDWR | O_CLOEXEC);
        moved[i] = fcntl(fd, F_DUPFD_CLOEXEC, n + 1);
        if (moved[i] < 0) return false;
    }
    for (int i = 0; i <= n; i++)
        dup3(moved[i], i, i < n ? 0 : O_CLOEXEC);
    *own = n;
    return true;
}

/* The program's id, or minus the errno that kept it from starting. */
static int spawn(const dc_program *program)
{
    int ends[2], cause = 0;
    if (pipe2(ends, O_CLOEXEC) != 0) return -errno;
    pid_t parent = getpid(), pid = fork();
    if (pid == 0) {
        if (program->is_guarded) {
            setpgid(0, 0);
            set_signals(SIG_DFL);
        }
        prctl(PR_SET_PDEATHSIG, program->is_guarded ? SIGTERM : SIGKILL);
        if (getppid() != parent) _exit(127);
        for (int i = 0; i < program->env.n; i++)
            putenv(program->env.at[i]);
        if (place_descriptors(program, &ends[1]) &&
            (!program->folder || chdir(program->folder) == 0))
            execvp(program->path ? program->path : program->argv[0], program->argv);
        dc_fd_write(ends[1], &errno, sizeof errno);
        _exit(127);
    }
    if (pid < 0) cause = errno;
    close(ends[1]);
    while (read(ends[0], &cause, sizeof cause) < 0 && errno == EINTR)
        continue;
    close(ends[0]);
    if (cause && pid > 0) reap(pid);
    return cause ? -cause : pid;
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

/* Copies its input to descriptor 2. A zero byte at the end lets the filter release what it holds.
 */
_Noreturn static void pump(const dc_program *program)
{
    static char bytes[1 << 16];
    size_t size = 0;
    for (ssize_t n; (n = read(STDIN_FILENO, bytes + size, sizeof bytes - 1 - size)) > 0;) {
        size += n;
        size_t n_ready = program->filter(bytes, size, program->filter_context);
        if (size - n_ready == sizeof bytes - 1) n_ready = size;
        dc_fd_write(STDERR_FILENO, bytes, n_ready);
        memmove(bytes, bytes + n_ready, size -= n_ready);
    }
    bytes[size] = '\0';
    program->filter(bytes, size + 1, program->filter_context);
    dc_fd_write(STDERR_FILENO, bytes, size);
    _exit(0);
}

/* Puts a pipe to a pump in place of the descriptors that share the file of descriptor 2. The pump
 * ignores signals as the guardian does, and ends with the last process that can write to it. */
static bool start_pump(const dc_program *program)
{
    int ends[2];
    pid_t pid = pipe2(ends, O_CLOEXEC) == 0 ? fork() : -1;
    if (pid == 0) {
        dup2(ends[0], STDIN_FILENO);
        for (int fd = 1; fd < MAX_DESCRIPTORS; fd++)
            if (fd != STDERR_FILENO) close(fd);
        pump(program);
    }
    if (pid < 0) return false;
    for (int i = 0; i < program->n_fds; i++)
        if (program->fds[i] == program->fds[STDERR_FILENO]) dup2(ends[1], i);
    close(ends[0]);
    close(ends[1]);
    return true;
}

/* Tells its parent the program's id and, later, its status. The program is left unreaped until it
 * is to stop, so that no stranger can get the id of its group. */
_Noreturn static void guard(dc_program program, int socket)
{
    setsid();
    set_signals(SIG_IGN);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    prctl(PR_SET_NAME, "guardian"); /* out of the way of `killall -9 detcheck` */
    bool is_ready = place_descriptors(&program, &socket);
    for (int fd = socket + 1; is_ready && fd < MAX_DESCRIPTORS; fd++)
        close(fd);
    is_ready = is_ready && (!program.filter || start_pump(&program));
    for (int i = 0; i < program.n_fds; i++)
        program.fds[i] = i;
    int pid = is_ready ? spawn(&program) : -errno;
    dc_fd_write(socket, &pid, sizeof pid);
    if (pid < 0) _exit(0);
    for (bool has_told = false;
         poll(&(struct pollfd){ socket, POLLIN, 0 }, 1, has_told ? -1 : POLL_MILLISECONDS) <= 0;) {
        siginfo_t end = { 0 };
        if (has_told || waitid(P_PID, pid, &end, WEXITED | WNOHANG | WNOWAIT) != 0 || !end.si_pid)
            continue;
        int status =
            end.si_code == CLD_EXITED ? W_EXITCODE(end.si_status, 0) : W_EXITCODE(0, end.si_status);
        has_told = dc_fd_write(socket, &status, sizeof status);
    }
    program.path = NULL;
    program.argv = program.stop;
    int stopper = program.stop ? spawn(&program) : 0;
    if (stopper < 0)
        dprintf(STDERR_FILENO, "detcheck: cannot run %s: %s\n", program.stop[0],
                strerror(-stopper));
    if (stopper > 0 && !await_group(stopper, STOP_SECONDS)) end_group(stopper);
    end_group(pid);
    for (int i = 0; i < program.n_fds; i++)
        close(i);
    end_strays();
    _exit(0);
}

/* As spawn, and it fills in the guardian. */
static int spawn_guarded(dc_process *p, const dc_program *program)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) return -errno;
    pid_t guardian = fork();
    if (guardian == 0) guard(*program, ends[1]);
    int pid = guardian < 0 ? -errno : -ECHILD;
    close(ends[1]);
    while (read(ends[0], &pid, sizeof pid) < 0 && errno == EINTR)
        continue;
    if (guardian < 0)
        close(ends[0]);
    else
        *p = (dc_process){ .guardian = guardian, .socket = ends[0] };
    return pid;
}

dc_status dc_process_start(dc_process *out, const dc_program *program, dc_error *err)
{
    *out = (dc_process){ 0 };
    int pid = program->is_guarded ? spawn_guarded(out, program) : spawn(program);
    if (pid > 0) {
        out->pid = pid;
        return DC_OK;
    }
    dc_process_stop(out);
    return dc_fail(err, "cannot start %s%s%s: %s", program->argv[0], program->folder ? " in " : "",
                   program->folder ? program->folder : "", strerror(-pid));
}

/* A signal may cut the wait short. */
static bool has_ended_within(dc_process *p, int milliseconds)
{
    if (!p->guardian) {
        pid_t ended = waitpid(p->pid, &p->status, milliseconds == DC_FOREVER ? 0 : WNOHANG);
        if (ended == 0) poll(NULL, 0, DC_MIN(milliseconds, POLL_MILLISECONDS));
        return ended > 0 || (ended < 0 && errno != EINTR);
    }
    if (poll(&(struct pollfd){ p->socket, POLLIN, 0 }, 1, milliseconds) <= 0) return false;
    if (read(p->socket, &p->status, sizeof p->status) <= 0) p->status = W_EXITCODE(0, SIGKILL);
    return true;
}

bool dc_process_wait(dc_process *p, int milliseconds)
{
    double deadline = dc_seconds() + milliseconds / 1000.0;
    while (p->pid && !p->has_ended) {
        p->has_ended = has_ended_within(p, milliseconds);
        if (milliseconds == DC_FOREVER) continue;
        milliseconds = (int)((deadline - dc_seconds()) * 1000);
        if (milliseconds <= 0) break;
    }
    return p->has_ended;
}

void dc_process_stop(dc_process *p)
{
    if (p->guardian) {
        close(p->socket);
        reap(p->guardian);
    } else if (p->pid && !p->has_ended) {
        kill(p->pid, SIGKILL);
        reap(p->pid);
    }
    *p = (dc_process){ 0 };
}

void dc_process_explain_end(dc_error *err, const dc_process *p, const char *what)
{
    if (WIFSIGNALED(p->status))
        dc_error_set(err, "%s died of signal %d", what, WTERMSIG(p->status));
    else
        dc_error_set(err, "%s exited with status %d", what, WEXITSTATUS(p->status));
}
