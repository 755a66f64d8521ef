/* A process for each rank, under the real mpirun. */
#include "base/clock.h"
#include "base/file.h"
#include "harness/target/worker/wire.h"
#include "tests/hosts.h"
#include "tests/platform.h"
#include "tests/sandbox.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define ON_MPI "--set engine.collectives=mpi "
#define BRIEF TINY "prompts: [Hello there]\ngenerate: {max_tokens: 2}\n"

static const json_t *observed(command c, int run)
{
    return field_at(item(c.result, "runs", run), "observed");
}

static const char *text_of(const json_t *value, const char *path)
{
    return kept(json_dumps(field_at(value, path), JSON_COMPACT | JSON_ENCODE_ANY));
}

static void write_script(const char *path, const char *body)
{
    write_file(path, FORMAT("#!/bin/sh\n%s\n", body));
    ck_assert_int_eq(chmod(path, 0700), 0);
}

/* The baseline of a shipped scenario, on four ranks, against its committed golden. */
static command match_golden(const char *name, const char *dtype, const char *arguments)
{
    command c = detcheck(FORMAT("run %s/%s.yaml --out out " ON_MPI "--set engine.tp=4 --set "
                                "'vary={}' --set 'each={dtype: [%s]}' %s",
                                in_project("scenarios"), name, dtype, arguments));
    EXITS(c, 0);
    ck_assert_str_eq(string_at(c.result, "golden.status"), "match");
    const json_t *seen = observed(c, 0);
    ck_assert_int_eq(int_at(seen, "ranks"), 4);
    ck_assert_int_eq(count(seen, "processes"), 4);
    for (int r = 1; r < 4; r++)
        ck_assert_int_ne(int_at(item(seen, "processes", r), "pid"), int_at(seen, "pid"));
    return c;
}

static const char *const goldens[][2] = { { "invariance", "bf16" },
                                          { "invariance-moe", "fp16" },
                                          { "invariance-neox", "fp32" } };

START_TEST(four_ranks_match_the_goldens)
{
    use_one_host();
    command c = match_golden(goldens[_i][0], goldens[_i][1], "");
    ck_assert_str_eq(string_at(observed(c, 0), "collectives"), "mpi");
    CONTAINS(c.err, "starting mpirun -n 4 ");
    CONTAINS(string_at(c.result, "environment.collectives_library"), "Open MPI");
}
END_TEST

START_TEST(four_ranks_match_the_golden_across_two_hosts)
{
    use_two_hosts();
    if (_i) {
        setenv("SLURM_JOBID", "1", 1);
        setenv("SLURM_NODELIST", "near,far", 1);
        setenv("SLURM_TASKS_PER_NODE", "2(x2)", 1);
    }
    command c =
        match_golden("invariance", "bf16", _i ? "" : "--set 'engine.hosts=[near:2, far:2]'");
    ck_assert_str_eq(text_of(observed(c, 0), "hosts"), "[\"near\",\"near\",\"far\",\"far\"]");
}
END_TEST

START_TEST(a_host_with_another_model_is_refused)
{
    use_two_hosts();
    save_builtin("builtin:tiny-llama", "private/m", 1);
    save_builtin("builtin:tiny-llama", "other", 1);
    edit_json("other/config.json", "rms_norm_eps", "0.001");
    write_script("wrapper", "[ -d private/m ] || cp -r other private/m\nexec \"$@\"");
    command c = run_scenario("model: private/m\nprompts: [{ids: [1, 2]}]\naudit: true\n"
                             "engine: {tp: 2, hosts: [near, far], mpirun: [./wrapper]}\n",
                             ON_MPI);
    EXITS(c, 2);
    CONTAINS(c.err, "rank 1 on far: ");
    CONTAINS(c.err, "private/m is another model here");
}
END_TEST

/* Fingerprints, plans and sampled tokens would all show a difference. */
START_TEST(the_audit_sees_the_same_as_in_one_process)
{
    use_one_host();
    command c = run_scenario("model: builtin:tiny-moe\nprompts: [Hello]\naudit: true\n"
                             "generate: {max_tokens: 2, temperature: 0.9, seed: 3}\n"
                             "engine: {tp: 3, batch: 2, numerics: tuned, pin: [allreduce]}\n"
                             "vary: {collectives: [local, mpi]}\n",
                             "");
    EXITS(c, 0);
    const json_t *local = item(c.result, "runs", 0), *mpi = item(c.result, "runs", 1);
    ck_assert_ptr_nonnull(field_at(local, "audit"));
    ck_assert_str_eq(text_of(mpi, "audit"), text_of(local, "audit"));
}
END_TEST

START_TEST(traces_are_the_same_as_in_one_process)
{
    use_one_host();
    write_file("s.yaml", BRIEF);
    command alone = detcheck("trace s.yaml --out alone");
    EXITS(alone, 0);
    command spread = detcheck("trace s.yaml --out spread --set engine.tp=3 " ON_MPI);
    EXITS(spread, 0);
    CONTAINS(spread.err, "starting mpirun");
    command c = detcheck("diff alone spread --out out");
    EXITS(c, 0);
    ck_assert_str_eq(string_at(c.result, "verdict"), "identical");
}
END_TEST

/* The two runs differ only in the algorithm that Open MPI is told to use. */
START_TEST(its_all_reduce_is_a_reordering_with_a_fix_and_a_repro)
{
    use_one_host();
    setenv("OMPI_MCA_coll_tuned_use_dynamic_rules", "1", 1);
    command c = diagnose_scenario(
        TINY "prompts: [Hi]\ngenerate: {max_tokens: 1}\ndiagnose: {threshold: false}\n"
             "engine: {tp: 3, numerics: tuned, collectives: mpi}\n"
             "vary: {mpirun: [[--mca, coll_tuned_allreduce_algorithm, 3],\n"
             "                [--mca, coll_tuned_allreduce_algorithm, 4]]}\n",
        "");
    EXITS(c, 1);
    const json_t *finding = item(c.result, "findings", 0);
    ck_assert_str_eq(string_at(finding, "class"), "reordering");
    ck_assert_str_eq(string_at(finding, "op"), "allreduce");
    ck_assert_str_eq(text_of(finding, "fix.pin"), "[\"allreduce\"]");
    ck_assert(bool_at(finding, "fix.confirmed"));
    ck_assert_str_eq(string_at(item(finding, "plans", 1), "reduction"), "mpi");
    ck_assert(bool_at(item(finding, "plans", 1), "hidden"));
    CONTAINS(read_file("out/repro.yaml"), "collectives: mpi");
    CONTAINS(read_file("out/repro.yaml"), "coll_tuned_allreduce_algorithm");
}
END_TEST

/* An import in one process agrees only if the file has what each rank really chose. */
START_TEST(a_tuning_file_has_every_ranks_choices)
{
    use_one_host();
    command c = run_scenario(BRIEF "engine: {tp: 2, numerics: tuned, autotune: true, collectives: "
                                   "mpi, tuning: {clock: 1, export: t.json}}\naudit: true\n",
                             "");
    EXITS(c, 0);
    const char *outputs = text_of(item(c.result, "runs", 0), "requests");
    const json_t *file = read_json("t.json");
    ck_assert_int_gt(json_object_size(item(file, "ranks", 1)), 0);
    ck_assert(!json_equal(item(file, "ranks", 0), item(file, "ranks", 1)));
    c = run_scenario(BRIEF "engine: {tp: 2, numerics: tuned, tuning: {import: t.json}}\n"
                           "vary: {collectives: [local, mpi]}\n",
                     "");
    EXITS(c, 0);
    ck_assert_str_eq(text_of(item(c.result, "runs", 0), "requests"), outputs);
}
END_TEST

START_TEST(ranks_that_disagree_are_a_bug)
{
    use_one_host();
    command c = run_scenario("model: builtin:tiny-moe\nprompts: [{random: {length: 200}}]\n"
                             "generate: {max_tokens: 1}\naudit: true\n"
                             "engine: {tp: 4, dtype: bf16, faults: [rank-ties]}\n",
                             ON_MPI);
    EXITS(c, 1);
    const json_t *finding = item(c.result, "findings", 0);
    ck_assert_str_eq(string_at(finding, "class"), "bug");
    ck_assert_str_eq(string_at(finding, "op"), "router");
    CONTAINS(text_of(c.result, "findings"), "ranks_disagree");
}
END_TEST

static const struct {
    const char *n_gpus, *collectives, *words;
    int n_devices;
} platforms[] = { { "2", "mpi+nccl", "\"NCCL 2.", 2 },
                  { "1", "mpi", "it has 2 ranks and 1 GPU", 1 } };

/* Opening the GPUs also checks the all-reduce. */
START_TEST(simulated_gpus_match_the_cpu)
{
    use_one_host();
    use_simulator();
    setenv("GPUSIM_DEVICES", platforms[_i].n_gpus, 1);
    command c = run_scenario(TINY "prompts: [{ids: [5, 17]}]\ngenerate: {max_tokens: 1}\n"
                                  "engine: {tp: 2}\nvary: {backend: [cuda, cpu]}\n",
                             ON_MPI);
    EXITS(c, 0);
    ck_assert_str_eq(string_at(observed(c, 0), "collectives"), platforms[_i].collectives);
    ck_assert_int_eq(int_at(observed(c, 0), "devices"), platforms[_i].n_devices);
    CONTAINS(read_file("out/result.json"), platforms[_i].words);
}
END_TEST

/* Each rank leaves its id and its parent's, and is under way once it has used some time. 0 if
 * detcheck ends before that. */
static pid_t await_rank(pid_t detcheck_pid, int rank, pid_t *parent)
{
    for (;; usleep(5000)) {
        siginfo_t ended = { 0 };
        if (waitid(P_PID, detcheck_pid, &ended, WEXITED | WNOHANG | WNOWAIT) != 0 || ended.si_pid)
            return 0;
        if (!dc_path_exists(FORMAT("ids.%d", rank))) continue;
        char *rest;
        pid_t pid = (pid_t)strtol(read_file(FORMAT("ids.%d", rank)), &rest, 10);
        *parent = (pid_t)strtol(rest, NULL, 10);
        clockid_t clock;
        struct timespec used = { 0 };
        if (clock_getcpuclockid(pid, &clock) == 0) clock_gettime(clock, &used);
        if (used.tv_sec || used.tv_nsec > 200000000) return pid;
    }
}

/* Orphans come to the test, so it has no child exactly when nothing is left. */
static void expect_no_survivor(void)
{
    for (double deadline = dc_seconds() + 30; waitpid(-1, NULL, WNOHANG) >= 0; usleep(1000))
        ck_assert_msg(dc_seconds() < deadline, "a process survived");
}

static const struct {
    enum { A_RANK, MPIRUN, DETCHECK } victim;
    int signal, status, timeout;
    const char *message;
} mishaps[] = {
    { A_RANK, SIGKILL, 2, 900, "rank 1 with PID" },
    { A_RANK, SIGSTOP, 2, 2, "finished no step in %d s" },
    { MPIRUN, SIGKILL, 2, 900, "mpirun died of signal 9" },
    { DETCHECK, SIGINT, 2, 900, "interrupted" },
    { DETCHECK, SIGKILL, 128 + SIGKILL, 900, "starting mpirun" },
};

START_TEST(a_lost_run_is_an_error_and_leaves_no_process)
{
    use_one_host();
    setenv("TMPDIR", kept(dc_path_absolute(".")), 1); /* for what a killed mpirun leaves */
    write_script("wrapper", "echo $$ $PPID >$$ && mv $$ ids.$OMPI_COMM_WORLD_RANK\nexec \"$@\"");
    write_file("s.yaml",
               TINY "prompts: [{random: {length: 8, count: 400}}]\nvary: {repeats: 2}\n"
                    "generate: {max_tokens: 2000}\nengine: {tp: 2, mpirun: [./wrapper]}\n");
    pid_t victims[3];
    int timeout = mishaps[_i].timeout;
    for (;; timeout *= 2) { /* on a busy machine, the start alone can take that long */
        unlink("ids.1");
        victims[DETCHECK] = start_detcheck(
            FORMAT("run s.yaml --out out " ON_MPI "--set engine.timeout=%d", timeout));
        victims[A_RANK] = await_rank(victims[DETCHECK], 1, &victims[MPIRUN]);
        if (victims[A_RANK]) break;
        const char *said = finish_detcheck(victims[DETCHECK]).err;
        CONTAINS(said, "finished no step in");
    }
    kill(victims[mishaps[_i].victim], mishaps[_i].signal);
    command c = finish_detcheck(victims[DETCHECK]);
    EXITS(c, mishaps[_i].status);
    CONTAINS(c.err, FORMAT(mishaps[_i].message, timeout));
    expect_no_survivor();
}
END_TEST

static const struct {
    const char *wrapper, *message;
} misfits[] = {
    { "[ $OMPI_COMM_WORLD_RANK = 1 ] || exec \"$@\"\ncp \"$1\" own; echo >>own; exec ./own rank",
      "detcheck is another program here" },
    { "exec \"$@\" 9<&0 </dev/null", "no job came" },
    { "\"$@\" | sed 2d", "damaged on its way" },
    { "exec \"$@\" >/dev/null", "exited with status 0 but passed no result on" },
};

START_TEST(a_launch_that_cannot_be_trusted_is_an_error)
{
    use_one_host();
    write_script("wrapper", misfits[_i].wrapper);
    command c = run_scenario(BRIEF "engine: {tp: 2, mpirun: [./wrapper]}\naudit: true\n", ON_MPI);
    EXITS(c, 2);
    CONTAINS(c.err, misfits[_i].message);
    expect_no_survivor();
}
END_TEST

START_TEST(asking_for_it_without_it_is_an_error)
{
    setenv("PATH", kept(dc_path_absolute(".")), 1);
    command c = run_scenario(BRIEF "engine: {tp: 2}\naudit: true\n", ON_MPI);
    EXITS(c, 2);
#ifdef DC_HAVE_MPI
    CONTAINS(c.err, "collectives is mpi, but cannot start mpirun");
#else
    CONTAINS(c.err, "collectives is mpi, but detcheck was built without Open MPI");
#endif
}
END_TEST

static const char *const mistakes[][2] = {
    { "engine: {hosts: [-oProxyCommand]}", "is not a host" },
    { "engine: {hosts: ['a,b']}", "is not a host" },
    { "engine: {hosts: ['a:0']}", "is not a host" },
    { "engine: {mpirun: --map-by node}", "no shell reads it" },
    { "engine: {mpirun: [[a]]}", "must be a single value" },
    { "vary: {hosts: [[a], [b]]}", "the varied setting had no effect" },
};

START_TEST(mistakes_are_named)
{
    command c = run_scenario(FORMAT(BRIEF "audit: true\n%s\n", mistakes[_i][0]), "");
    EXITS(c, 2);
    CONTAINS(c.err, mistakes[_i][1]);
}
END_TEST

START_TEST(the_wire_carries_any_bytes_among_other_lines)
{
    unsigned char bytes[2 * DC_WIRE_PAYLOAD + 1];
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = (unsigned char)(i * 7);
    dc_wire sender = { creat("lines", 0600) }, receiver = { 0 };
    ck_assert(dc_fd_write(sender.fd, "Welcome!\n[1,0]<stdout>:", 23));
    ck_assert(dc_wire_send(&sender, DC_WIRE_RECORDING, bytes, sizeof bytes));
    char *rest = FORMAT("%s", read_file("lines"));
    dc_frame frame;
    ck_assert_int_eq(dc_wire_receive(&frame, &receiver, strsep(&rest, "\n"), &(dc_error){ "" }),
                     DC_NOT_FOUND);
    size_t size = 0;
    for (; *rest; size += frame.size) {
        OK(dc_wire_receive(&frame, &receiver, strsep(&rest, "\n"), &err));
        ck_assert_int_eq(frame.channel, DC_WIRE_RECORDING);
        ck_assert_mem_eq(frame.bytes, bytes + size, frame.size);
    }
    ck_assert_int_eq(size, sizeof bytes);
}
END_TEST

void mpi_suite(TCase *tests)
{
    const char *no_mpi = why_no_mpi(), *no_second_host = why_no_second_host(),
               *no_gpus = no_mpi ? no_mpi : why_no_simulator();
#ifndef DC_HAVE_NCCL
    if (!no_gpus) no_gpus = "detcheck was built without nccl.h";
#endif
    ADD_UNLESS(no_gpus, simulated_gpus_match_the_cpu, 0, DC_COUNT(platforms));
    ADD_UNLESS(no_mpi, four_ranks_match_the_goldens, 0, DC_COUNT(goldens));
    ADD_UNLESS(no_second_host, four_ranks_match_the_golden_across_two_hosts, 0, 2);
    ADD_UNLESS(no_second_host, a_host_with_another_model_is_refused, 0, 1);
    ADD_UNLESS(no_mpi, the_audit_sees_the_same_as_in_one_process, 0, 1);
    ADD_UNLESS(no_mpi, traces_are_the_same_as_in_one_process, 0, 1);
    ADD_UNLESS(no_mpi, its_all_reduce_is_a_reordering_with_a_fix_and_a_repro, 0, 1);
    ADD_UNLESS(no_mpi, a_tuning_file_has_every_ranks_choices, 0, 1);
    ADD_UNLESS(no_mpi, ranks_that_disagree_are_a_bug, 0, 1);
    ADD_UNLESS(no_mpi, a_lost_run_is_an_error_and_leaves_no_process, 0, DC_COUNT(mishaps));
    ADD_UNLESS(no_mpi, a_launch_that_cannot_be_trusted_is_an_error, 0, DC_COUNT(misfits));
    ADD(asking_for_it_without_it_is_an_error);
    ADD_TABLE(mistakes_are_named, mistakes);
    ADD(the_wire_carries_any_bytes_among_other_lines);
}
