#include "harness/check/commit.h"

#include <fcntl.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

json_t *dc_commit_of(const char *folder)
{
    const char *given = getenv("DETCHECK_COMMIT");
    int ends[2];
    if (given) return *given ? dc_json_from_string(given) : NULL;
    if (pipe2(ends, O_CLOEXEC) != 0) return NULL;
    pid_t pid = fork();
    if (pid == 0) {
        if (dup2(ends[1], STDOUT_FILENO) >= 0 &&
            dup2(open("/dev/null", O_WRONLY), STDERR_FILENO) >= 0)
            execlp("git", "git", "-C", folder, "rev-parse", "--verify", "HEAD", (char *)NULL);
        _exit(127);
    }
    close(ends[1]);
    char head[80] = "";
    size_t n = read(ends[0], head, sizeof head - 1) > 0 ? strspn(head, "0123456789abcdef") : 0;
    close(ends[0]);
    if (pid > 0) waitpid(pid, NULL, 0);
    return n >= 40 ? json_stringn(head, n) : NULL;
}
