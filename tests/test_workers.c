/* A worker that stays between jobs: what it keeps, what it must not, and who gets a fresh one. */
#include "harness/target/worker/driver.h"
#include "harness/target/worker/worker.h"
#include "kernels/cuda/cuda.h"
#include "tests/platform.h"
#include "tests/sandbox.h"

#include <malloc.h>
#include <signal.h>
#include <sys/wait.h>

static dc_inputs model;

static dc_job job_of(const char *engine, const char *history)
{
    write_file("s.yaml", FORMAT("model: builtin:tiny-moe\nprompts: [{ids: [5, 17, 42]}]\n"
                                "generate: {max_tokens: 2}\nengine: {%s}\nvary: {history: [%s]}\n",
                                engine, history));
    dc_scenario *scenario;
    dc_inputs inputs;
    if (!model.model) OK(dc_inputs_load_model(&model, "builtin:tiny-moe", NULL, &err));
    OK(dc_scenario_load(&scenario, "s.yaml", NULL, &err));
    OK(dc_inputs_load_like(&inputs, scenario, &model, &err));
    dc_job job = dc_job_new(&inputs, &scenario->matrix.runs.at[0].settings, 1);
    job.tuning.script = job.settings.engine.autotune;
    dc_inputs_release(&inputs);
    dc_scenario_free(scenario);
    return job;
}

/* All that the job's result says, apart from its time. */
static const char *drive(dc_resident *resident, const char *engine, const char *history)
{
    dc_job job = job_of(engine, history);
    FILE *recording = fopen("/dev/null", "wbe");
    ck_assert(recording);
    json_t *result;
    OK(dc_drive(&result, &job, model.model, resident, recording, NULL, &err));
    fclose(recording);
    dc_job_release(&job);
    ck_assert_int_eq(json_object_del(field_at(result, "observed"), "step_seconds"), 0);
    return kept(json_dumps(kept_json(result), JSON_COMPACT));
}

#define PLAIN "backend: cpu, threads: 1, dtype: bf16, batch: 2, numerics: tuned"

START_TEST(no_fault_reaches_the_next_job)
{
    dc_resident resident = { 0 };
    const char *sound = drive(NULL, PLAIN ", tp: 4", "cold");
    dc_text all = { 0 };
    for (int i = 0; i < DC_N_FAULTS; i++)
        dc_text_printf(&all, "%s%s", i ? ", " : "", dc_fault_names[i]);
    const char *faulty = drive(&resident, FORMAT(PLAIN ", tp: 4, faults: [%s]", all.bytes), "cold");
    ck_assert_int_ne(strncmp(faulty, sound, strstr(sound, "\"observed\"") - sound), 0);
    ck_assert_int_gt(resident.counts.n_loaded, 0);
    ck_assert_str_eq(drive(&resident, PLAIN ", tp: 4", "cold"), sound);
    ck_assert_int_eq(resident.counts.n_loaded, 0);
    free(all.bytes);
    dc_resident_release(&resident);
    dc_inputs_release(&model);
}
END_TEST

typedef struct {
    const char *engine;
    bool loads;
} next_job;

static void gives_what_a_new_engine_gives(const next_job *jobs, int n_jobs)
{
    dc_resident resident = { 0 };
    for (const next_job *j = jobs; j < jobs + n_jobs; j++) {
        const char *shared = drive(&resident, j->engine, "cold");
        ck_assert_msg((resident.counts.n_loaded > 0) == j->loads, "%s: loaded %d", j->engine,
                      resident.counts.n_loaded);
        if (j > jobs) ck_assert_str_eq(shared, drive(NULL, j->engine, "cold"));
    }
    dc_resident_release(&resident);
    dc_inputs_release(&model);
}

START_TEST(no_tactic_cache_or_layout_reaches_the_next_job)
{
    static const next_job jobs[] = {
        { PLAIN ", autotune: true, prefix_cache: true", true },
        { PLAIN ", prefix_cache: true", false },
        { PLAIN ", pin: [matmul]", false },
        { PLAIN ", tp: 2", true },
        { "backend: cpu, dtype: bf16, tp: 2, numerics: invariant", true },
        { "backend: cpu, dtype: fp32", true },
        { "backend: cpu, dtype: fp32, isa: scalar", true },
    };
    gives_what_a_new_engine_gives(jobs, DC_COUNT(jobs));
}
END_TEST

START_TEST(weights_stay_on_a_gpu)
{
    static const next_job jobs[] = {
        { "backend: cuda, dtype: bf16, tp: 2, faults: [knorm-shard]", true },
        { "backend: cuda, dtype: bf16, tp: 2", false },
        { "backend: cpu, dtype: bf16, tp: 2", true },
    };
    use_simulator();
    gives_what_a_new_engine_gives(jobs, DC_COUNT(jobs));
}
END_TEST

/* stale-page reads memory that nothing has written. Whether an allocation gets what the last job
 * freed is luck, so glibc is told to hand out the worst case: the complement of 0 in every byte. */
START_TEST(no_scratch_memory_reaches_the_next_job)
{
    static const char engine[] = PLAIN ", faults: [stale-page]";
    dc_resident resident = { 0 };
    const char *zeroed = drive(NULL, engine, "zeros"), *dirty = drive(&resident, engine, "nan");
    size_t outputs_size = strstr(zeroed, "\"observed\"") - zeroed;
    ck_assert_int_ne(strncmp(dirty, zeroed, outputs_size), 0);
    mallopt(M_PERTURB, 0x100);
    ck_assert_int_eq(strncmp(drive(&resident, engine, "cold"), zeroed, outputs_size), 0);
    dc_resident_release(&resident);
    dc_inputs_release(&model);
}
END_TEST

static dc_device *open_device(bool is_gpu)
{
    dc_device *device;
    OK(is_gpu ? dc_cuda_open(&device, 0, &err) : dc_cpu_open(&device, DC_ISA_AUTO, 1, &err));
    return device;
}

/* The second job writes to the matrix's first byte, and the third to its last. */
START_TEST(weights_that_a_job_overwrote_are_loaded_again)
{
    enum { N = 128, K = 40, SIZE = sizeof(float) * N * K };
    static const int victims[] = { -1, 0, SIZE - 1, -1, -1 };
    static float zeros[N * K], found[N * K];
    if (_i) use_simulator();
    dc_matrix_cache *cache = dc_matrix_cache_new(open_device(_i));
    for (int job = 0; job < DC_COUNT(victims); job++) {
        dc_device *device = open_device(_i);
        dc_matrix_counts counts = { 0 };
        dc_matrix_cache_lend(cache, device, &counts);
        dc_matrix w = dc_matrix_load(device, &(dc_weights){ zeros, DC_FP32, N, K, K, 1 }, DC_FP32);
        ck_assert_int_eq(counts.n_overwritten, job > 0 && victims[job - 1] >= 0);
        ck_assert_int_eq(counts.n_loaded, job == 0 || counts.n_overwritten);
        dc_device_download(device, found, w.data, SIZE);
        ck_assert_mem_eq(found, zeros, SIZE);
        if (victims[job] >= 0) dc_device_fill(device, (char *)w.data + victims[job], 1, 1);
        OK(dc_device_wait(device, &err));
        dc_matrix_release(device, &w);
        dc_device_close(device);
    }
    dc_matrix_cache_free(cache);
}
END_TEST

static pid_t pid_of_job(dc_worker *worker, dc_job *job, dc_worker_choice choice)
{
    dc_outcome outcome;
    job->worker = choice;
    OK(dc_worker_run(&outcome, worker, job, &(dc_watch){ 0 }, &err));
    pid_t pid = (pid_t)int_at(outcome.observed, "pid");
    dc_outcome_release(&outcome);
    return pid;
}

START_TEST(a_job_gets_the_worker_that_it_asks_for_and_there_is_only_one)
{
    dc_worker worker = { 0 };
    dc_job job = job_of(PLAIN, "cold");
    pid_t first = pid_of_job(&worker, &job, DC_FRESH_WORKER);
    ck_assert_int_eq(pid_of_job(&worker, &job, DC_SHARED_WORKER), first);
    pid_t second = pid_of_job(&worker, &job, DC_FRESH_WORKER);
    ck_assert_int_ne(second, first);
    ck_assert_int_ne(kill(first, 0), 0);
    ck_assert_int_ne(pid_of_job(&worker, &job, DC_OWN_WORKER), second);
    ck_assert_int_eq(wait(NULL), -1);
    ck_assert_int_eq(worker.n_started, 3);
    dc_job_release(&job);
    dc_inputs_release(&model);
}
END_TEST

static void kill_worker(void *worker, const char *label, double fraction)
{
    kill(((dc_worker *)worker)->process.pid, SIGKILL);
}

enum { CRASH, HANG, REFUSAL, DEATH_WHILE_IDLE, N_MISHAPS };

START_TEST(a_shared_worker_that_fails_is_a_result_and_the_next_job_gets_a_new_one)
{
    static const char *const messages[] = { [CRASH] = "the engine died of signal 9",
                                            [HANG] = "finished no step in 1 s",
                                            [REFUSAL] = "tensor cores take no fp32" };
    dc_worker worker = { 0 };
    dc_job job = job_of(PLAIN, "cold");
    pid_t first = pid_of_job(&worker, &job, DC_SHARED_WORKER);
    dc_job doomed = job;
    if (_i == HANG) doomed.settings.engine.timeout = 1;
    if (_i == REFUSAL) {
        doomed.settings.engine.dtype = DC_FP32;
        doomed.settings.engine.tensor_cores = DC_HOPPER;
    } else {
        kill(first, _i == DEATH_WHILE_IDLE ? SIGKILL : SIGSTOP);
        ck_assert_int_eq(waitid(P_PID, first, &(siginfo_t){ 0 }, WEXITED | WSTOPPED | WNOWAIT), 0);
    }
    if (_i != DEATH_WHILE_IDLE) {
        dc_watch watch = { _i == CRASH ? &(dc_progress){ kill_worker, &worker } : NULL };
        dc_outcome outcome;
        dc_error why;
        ck_assert_int_eq(dc_worker_run(&outcome, &worker, &doomed, &watch, &why), DC_ERROR);
        CONTAINS(why.message, messages[_i]);
    }
    ck_assert_int_ne(pid_of_job(&worker, &job, DC_SHARED_WORKER), first);
    dc_worker_dismiss(&worker);
    ck_assert_int_eq(wait(NULL), -1);
    dc_job_release(&job);
    dc_inputs_release(&model);
}
END_TEST

/* Three runs and their control; the fix's three on other prompts; the repro's two and their
 * control. Fewer would mean that one of those had shared. */
START_TEST(a_whole_diagnosis_starts_ten_workers)
{
    command c = detcheck(FORMAT("run '%s' --out out", in_project("scenarios/batch-size.yaml")));
    EXITS(c, 0);
    const json_t *f = item(c.result, "findings", 0);
    ck_assert(bool_at(f, "fix.confirmed") && bool_at(f, "threshold.exact") &&
              bool_at(f, "repro.verified"));
    ck_assert_int_eq(int_at(c.result, "workers"), 10);
}
END_TEST

/* In the second, it is the control that does not repeat the baseline. */
START_TEST(nothing_about_restarts_shares_a_worker)
{
    command c = run_scenario(SHORT "engine: {numerics: tuned, backend: cpu, dtype: fp32}\n",
                             FORMAT("--set 'vary={%s, autotune: [true], tuning: [{clock: 1}]}'",
                                    _i ? "batch: [1, 4]" : "restarts: 2"));
    ck_assert_str_eq(string_at(item(c.result, "findings", 0), "axis"), "restarts");
    ck_assert_int_gt(int_at(c.result, "launches"), 4);
    ck_assert_int_eq(int_at(c.result, "workers"), int_at(c.result, "launches"));
}
END_TEST

void workers_suite(TCase *tests)
{
    ADD(no_fault_reaches_the_next_job);
    ADD(no_tactic_cache_or_layout_reaches_the_next_job);
    ADD(no_scratch_memory_reaches_the_next_job);
    ADD(weights_that_a_job_overwrote_are_loaded_again);
    ADD_UNLESS(why_no_simulator(), weights_that_a_job_overwrote_are_loaded_again, 1, 2);
    ADD_UNLESS(why_no_simulator(), weights_stay_on_a_gpu, 0, 1);
    ADD(a_job_gets_the_worker_that_it_asks_for_and_there_is_only_one);
    ADD_LOOP(a_shared_worker_that_fails_is_a_result_and_the_next_job_gets_a_new_one, N_MISHAPS);
    ADD(a_whole_diagnosis_starts_ten_workers);
    ADD_LOOP(nothing_about_restarts_shares_a_worker, 2);
}
