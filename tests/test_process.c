/* Starting programs; workers that die, hang or are interrupted, and a model that changes between
 * two of them. */
#include "base/file.h"
#include "base/process.h"
#include "tests/sandbox.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

/* The baseline is quick, and the second run would take minutes. */
#define SLOW_SECOND_RUN                                                                   \
    TINY "prompts: [{random: {length: 8, count: 400}}]\nengine: {backend: cpu, threads: " \
         "1}\nvary: {generate.max_tokens: [1, 2000]}\n"

/* The first, or 0. */
static pid_t child_of(pid_t parent)
{
    return (pid_t)strtol(read_file(FORMAT("/proc/%d/task/%d/children", parent, parent)), NULL, 10);
}

/* Until its exec, a child has the parent's files, and the parent waits for it without a limit. */
static bool is_worker(pid_t child)
{
    dc_text argv = { 0 };
    dc_file_read(&argv, FORMAT("/proc/%d/cmdline", child), 1 << 20, &(dc_error){ "" });
    return dc_streq(kept(argv.bytes), "detcheck");
}

/* A worker receives its job as a file, under the first descriptor that it has free. */
static bool has_job(pid_t worker, const char *part)
{
    bool found = false;
    for (int fd = 4; fd < 32 && !found; fd++) {
        char path[64];
        struct stat file;
        dc_text job = { 0 };
        snprintf(path, sizeof path, "/proc/%d/fd/%d", (int)worker, fd);
        found = stat(path, &file) == 0 && S_ISREG(file.st_mode) &&
                dc_file_read(&job, path, 1 << 24, &(dc_error){ "" }) == DC_OK &&
                dc_starts_with(job.bytes, "{\"model\"") && strstr(job.bytes, part);
        free(job.bytes);
    }
    return found;
}

static pid_t await_worker(pid_t parent, const char *part_of_job)
{
    for (;; usleep(1000)) {
        pid_t worker = child_of(parent);
        if (worker && is_worker(worker) && has_job(worker, part_of_job)) return worker;
        siginfo_t ended = { 0 };
        if (waitid(P_PID, parent, &ended, WEXITED | WNOHANG | WNOWAIT) != 0 || ended.si_pid)
            ck_abort_msg("%s", read_file("stderr"));
    }
}

static const struct {
    int signal;
    bool to_worker;
    const char *arguments, *message;
} mishaps[] = {
    { SIGKILL, true, "", "the engine died of signal 9" },
    { SIGSTOP, true, "--set engine.timeout=5", "finished no step in 5 s" },
    { SIGINT, false, "", "interrupted" },
    { SIGTERM, false, "", "interrupted" },
    { SIGHUP, false, "", "interrupted" },
    { SIGILL, true, "", "the engine died of signal 4" },
};

START_TEST(a_lost_run_is_an_error_and_finished_ones_are_kept)
{
    signal(SIGHUP, SIG_DFL); /* should the tests run under nohup */
    write_file("s.yaml", SLOW_SECOND_RUN);
    pid_t parent = start_detcheck(FORMAT("run s.yaml --out out %s", mishaps[_i].arguments));
    pid_t worker = await_worker(parent, "\"max_tokens\":2000");
    kill(mishaps[_i].to_worker ? worker : parent, mishaps[_i].signal);
    command c = finish_detcheck(parent);
    EXITS(c, 2);
    CONTAINS(c.err, mishaps[_i].message);
    ck_assert_int_eq(count(item(c.result, "runs", 0), "requests"), 400);
    ck_assert_str_eq(dc_json_string(item(c.result, "runs", 1), "status"), "error");
    ck_assert_int_ne(kill(worker, 0), 0);
}
END_TEST

START_TEST(a_worker_does_not_outlive_a_killed_parent)
{
    ck_assert_int_eq(prctl(PR_SET_CHILD_SUBREAPER, 1), 0);
    write_file("s.yaml", SLOW_SECOND_RUN);
    pid_t parent = start_detcheck("run s.yaml --out out"),
          worker = await_worker(parent, "\"max_tokens\":2000");
    kill(parent, SIGKILL);
    int status;
    finish_detcheck(parent);
    ck_assert_int_eq(waitpid(worker, &status, 0), worker);
    ck_assert(WIFSIGNALED(status));
}
END_TEST

static json_t *result_so_far(void)
{
    json_t *result;
    dc_json_load(&result, "out/result.json", 0, &(dc_error){ "" });
    return kept_json(result);
}

START_TEST(a_killed_check_leaves_its_finished_runs_and_no_pass)
{
    EXITS(run_scenario(SHORT AGAIN, ""), 0);
    write_file("s.yaml", SLOW_SECOND_RUN);
    pid_t parent = start_detcheck("run s.yaml --out out");
    kill(await_worker(parent, "\"max_tokens\":2000"), SIGSTOP);
    CONTAINS(read_file("out/junit.xml"), "the check did not finish");
    while (count(result_so_far(), "runs") < 2)
        usleep(50000);
    kill(parent, SIGKILL);
    command c = finish_detcheck(parent);
    ck_assert_str_eq(dc_json_string(c.result, "verdict"), "error");
    ck_assert_int_eq(count(item(c.result, "runs", 0), "requests"), 400);
    EXITS(detcheck("report out --out again"), 2);
}
END_TEST

/* The delays sweep over a whole check, however fast the machine is: the loop ends once the signal
 * comes too late. Orphans become this process's children, so the last wait would hang on one. */
START_TEST(a_signal_at_any_moment_leaves_whole_files_and_no_child)
{
    ck_assert_int_eq(prctl(PR_SET_CHILD_SUBREAPER, 1), 0);
    write_file("s.yaml", SHORT AGAIN "golden: g.json\n");
    EXITS(detcheck("run s.yaml --out out --update-golden"), 0);
    const char *golden = read_file("g.json");
    int n_stopped = 0;
    spare_coverage();
    for (int delay = 2000;; delay += delay / 6, n_stopped++) {
        pid_t parent = start_detcheck("run s.yaml --out out --update-golden");
        usleep(delay);
        kill(parent, _i ? SIGKILL : SIGINT);
        command c = finish_detcheck(parent); /* which parses any result */
        while (wait(NULL) > 0)
            continue;
        ck_assert(dc_streq(read_file("g.json"), golden));
        if (c.status != 0) continue;
        ck_assert_str_eq(dc_json_string(c.result, "golden.status"), "updated");
        break;
    }
    ck_assert_int_gt(n_stopped, 0);
}
END_TEST

START_TEST(a_process_that_leaves_its_group_is_ended_too)
{
    write_file("stray.sh", "echo $$ >pid.new; mv pid.new pid; exec sleep 600");
    write_file("engine.sh", "rm -f pid; setsid sh stray.sh & until test -f pid; do sleep 0.01; "
                            "done; echo '{\"text\": \"a\"}' >$2");
    EXITS(run_scenario("command: [sh, engine.sh, '${in}', '${out}']\nprompts: [a]\n" AGAIN, ""), 0);
    ck_assert_int_ne(kill((pid_t)strtol(read_file("pid"), NULL, 10), 0), 0);
}
END_TEST

/* While the second run is held still, the model's epsilon is changed. The third run and the control
 * then differ from the baseline, and the axis has nothing to do with it. */
START_TEST(an_axis_is_not_blamed_and_no_golden_is_written_if_the_baseline_cannot_repeat_itself)
{
    save_builtin("builtin:tiny-llama", "m", 1);
    write_file(
        "s.yaml",
        "model: m\nprompts: [{random: {length: 8, count: 30}}]\ngenerate: {max_tokens: 100}\n"
        "engine: {dtype: fp32, backend: cpu}\nvary: {batch: [1, 2, 3]}\ngolden: g.json\n");
    pid_t parent = start_detcheck("run s.yaml --out out --update-golden"),
          worker = await_worker(parent, "\"batch\":2");
    kill(worker, SIGSTOP);
    edit_json("m/config.json", "rms_norm_eps", "0.001");
    kill(worker, SIGCONT);
    command c = finish_detcheck(parent);
    EXITS(c, 2);
    CONTAINS(c.err, "g.json was not written: the baseline disagrees with its own repeats");
    ck_assert(!dc_path_exists("g.json"));
    ck_assert_str_eq(dc_json_string(item(c.result, "runs", 2), "status"), "inconclusive");
    ck_assert_int_eq(count(c.result, "findings"), 1);
    const json_t *finding = item(c.result, "findings", 0);
    ck_assert_str_eq(dc_json_string(finding, "axis"), "restarts");
    ck_assert_str_eq(dc_json_string(finding, "tensor"), "layers.0.attn_norm");
    ck_assert_str_eq(dc_json_string(finding, "class"), "bug");
    CONTAINS(c.out, "a replay of baseline could not show that row");
}
END_TEST

/* These three run a plain program, and then a guarded one. The two files have descriptors that the
 * program wants for something else. */
START_TEST(a_program_gets_its_descriptors_folder_and_variables)
{
    write_file("sub/input", "in");
    int a = open("a", O_WRONLY | O_CREAT | O_CLOEXEC, 0666),
        b = open("b", O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    ck_assert_int_eq(dup2(a, STDIN_FILENO), STDIN_FILENO);
    char *script = "cat input - >&3; echo $WORD >&4; exit 7";
    dc_program program = { .argv = (char *[]){ "sh", "-c", script, NULL },
                           .folder = "sub",
                           .env = { (char *[]){ "WORD=word" }, 1 },
                           .n_fds = 5,
                           .fds = { DC_DEV_NULL, DC_DEV_NULL, DC_DEV_NULL, b, STDIN_FILENO },
                           .is_guarded = _i };
    dc_process process;
    OK(dc_process_start(&process, &program, &err));
    ck_assert(dc_process_wait(&process, DC_FOREVER));
    dc_error end;
    dc_process_explain_end(&end, &process, "sh");
    dc_process_stop(&process);
    ck_assert_str_eq(end.message, "sh exited with status 7");
    ck_assert_str_eq(read_file("a"), "word\n");
    ck_assert_str_eq(read_file("b"), "in");
}
END_TEST

START_TEST(a_program_that_cannot_start_is_an_error_and_leaves_no_child)
{
    dc_program program = { .argv = (char *[]){ "./absent", NULL },
                           .n_fds = DC_MAX_PASSED_FDS,
                           .is_guarded = _i };
    dc_process process;
    dc_error err;
    ck_assert_int_eq(dc_process_start(&process, &program, &err), DC_ERROR);
    ck_assert_str_eq(err.message, "cannot start ./absent: No such file or directory");
    ck_assert_int_eq(wait(NULL), -1);
}
END_TEST

START_TEST(a_wait_runs_out_and_a_stop_ends_the_program)
{
    dc_program program = { .argv = (char *[]){ "sleep", "600", NULL },
                           .is_guarded = _i,
                           .stop = (char *[]){ "touch", "stopped", NULL } };
    dc_process process;
    OK(dc_process_start(&process, &program, &err));
    pid_t pid = process.pid;
    ck_assert(!dc_process_wait(&process, 30));
    dc_process_stop(&process);
    ck_assert_int_ne(kill(pid, 0), 0);
    ck_assert_int_eq(wait(NULL), -1);
    ck_assert_int_eq(dc_path_exists("stopped"), _i);
}
END_TEST

void process_suite(TCase *tests)
{
    ADD_LOOP(a_program_gets_its_descriptors_folder_and_variables, 2);
    ADD_LOOP(a_program_that_cannot_start_is_an_error_and_leaves_no_child, 2);
    ADD_LOOP(a_wait_runs_out_and_a_stop_ends_the_program, 2);
    ADD_TABLE(a_lost_run_is_an_error_and_finished_ones_are_kept, mishaps);
    ADD(a_worker_does_not_outlive_a_killed_parent);
    ADD(a_killed_check_leaves_its_finished_runs_and_no_pass);
    ADD_LOOP(a_signal_at_any_moment_leaves_whole_files_and_no_child, 2);
    ADD(a_process_that_leaves_its_group_is_ended_too);
    ADD(an_axis_is_not_blamed_and_no_golden_is_written_if_the_baseline_cannot_repeat_itself);
}
