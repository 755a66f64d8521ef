#include "tests/mock.h"

#include "base/file.h"
#include "harness/target/port.h"

#include <signal.h>
#include <sys/prctl.h>
#include <unistd.h>

const char *mock_server(const char *api, const char *flags, const char *rest)
{
    return FORMAT("server:\n  url: http://127.0.0.1:${port}/v1\n  api: %s\n  model: m\n  start: "
                  "[python3, -B, '%s', '${port}', --api, %s, %s]\n%s",
                  api, in_project("tests/mock/server.py"), api, flags, rest);
}

static const char *command_of(int port, const char *api, const char *flags)
{
    return FORMAT("python3 -B '%s' %d --api %s %s", in_project("tests/mock/server.py"), port, api,
                  flags);
}

command run_with_mock(const char *api, const char *flags, const char *options)
{
    int port = dc_free_port(&(int){ 0 });
    return detcheck(FORMAT("run http://127.0.0.1:%d --out out %s -- %s", port, options,
                           command_of(port, api, flags)));
}

const char *start_mock(const char *api, const char *flags)
{
    int port = dc_free_port(&(int){ 0 });
    const char *line = FORMAT("exec %s --ready ready-%d", command_of(port, api, flags), port);
    pid_t pid = fork();
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        execl("/bin/sh", "sh", "-c", line, NULL);
        _exit(127);
    }
    ck_assert_int_gt(pid, 0);
    for (const char *ready = FORMAT("ready-%d", port); !dc_path_exists(ready);)
        usleep(10000);
    return FORMAT("http://127.0.0.1:%d", port);
}

int count_survivors(void)
{
    int n = 0, n_started = 0;
    char *at = (char *)read_file("pids");
    for (long pid; (pid = strtol(at, &at, 10)) > 0; n_started++)
        n += kill((pid_t)pid, 0) == 0;
    ck_assert_int_ge(n_started, 2);
    return n;
}

void assert_nowhere(const char *secret)
{
    dc_strings files = { 0 };
    OK(dc_path_list(&files, "out", "", &err));
    ck_assert_int_ge(files.n, 4);
    DC_PUSH(files, dc_strdup("stdout"));
    DC_PUSH(files, dc_strdup("stderr"));
    for (int i = 0; i < files.n; i++)
        ck_assert_msg(!strstr(read_file(files.at[i]), secret), "%s", files.at[i]);
    dc_strings_free(&files);
}
