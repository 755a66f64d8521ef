#include "harness/check/commit.h"

#include "base/process.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

json_t *dc_commit_of(const char *folder)
{
    const char *given = getenv("DETCHECK_COMMIT");
    int ends[2];
    if (given) return *given ? dc_json_from_string(given) : NULL;
    if (pipe2(ends, O_CLOEXEC) != 0) return NULL;
    dc_program program = { .argv = (char *[]){ "git", "rev-parse", "--verify", "HEAD", NULL },
                           .folder = folder,
                           .n_fds = 3,
                           .fds = { DC_DEV_NULL, ends[1], DC_DEV_NULL } };
    dc_process git;
    dc_process_start(&git, &program, &(dc_error){ "" });
    close(ends[1]);
    char head[80] = "";
    size_t n = read(ends[0], head, sizeof head - 1) > 0 ? strspn(head, "0123456789abcdef") : 0;
    close(ends[0]);
    dc_process_wait(&git, DC_FOREVER);
    dc_process_stop(&git);
    return n >= 40 ? json_stringn(head, n) : NULL;
}
