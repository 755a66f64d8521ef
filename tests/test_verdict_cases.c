/* Cases in which a bug could pass for rounding, or a part of a comparison for the whole. */
#include "base/file.h"
#include "tests/verdicts.h"

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

static const char *logits_of_run(command c, int run)
{
    const json_t *r = item(c.result, "runs", run);
    const char *hashes = "";
    for (int i = 0; i < count(r, "requests"); i++)
        hashes = FORMAT("%s%s", hashes, string_at(item(r, "requests", i), "logits_sha256"));
    return hashes;
}

static const char *const races[] = {
    ("prompts: [Hi, Yo]\nvary: {batch: [1, 2]}\n"
     "diagnose: {fix: false, threshold: false, shrink: false}\n"),
    "prompts: [Hi, Yo]\nvary: {batch: [1, 2]}\ndiagnose: {threshold: false, shrink: false}\n",
    "prompts: [Hi]\nvary: {tp: [1, 2]}\ndiagnose: {fix: false, threshold: false, shrink: false}\n",
};

/* The two runs differ by rounding, and now and then a flip strikes the second alone. Replays will
 * mostly be without it. That happens in over 10% of the checks, so 1,000 of them hold fewer than
 * five such strikes less than once in 1e30. */
START_TEST(a_race_behind_rounding_is_a_bug)
{
    enum { N_STRIKES = 5, MAX_CHECKS = 1000 };
    const char *scenario =
        FORMAT(TINY "engine: {numerics: tuned, dtype: fp32, threads: 1, faults: [{rare-flip: 5}]}\n"
                    "generate: {max_tokens: 1}\n%s",
               races[_i]);
    command sound = diagnose_scenario(scenario, "--set engine.faults=null");
    ck_assert_str_eq(string_at(first_finding(sound), "class"), "reordering");
    int n_strikes = 0;
    for (int i = 0; i < MAX_CHECKS && n_strikes < N_STRIKES; i++) {
        command c = diagnose_scenario(scenario, "");
        EXITS(c, 1);
        if (!dc_streq(logits_of_run(c, 0), logits_of_run(sound, 0)) ||
            dc_streq(logits_of_run(c, 1), logits_of_run(sound, 1)))
            continue;
        n_strikes++;
        ck_assert_msg(dc_streq(string_at(first_finding(c), "class"), "bug"), "%.3000s", c.out);
        ck_assert_str_eq(string_at(first_finding(c), "tensor"), "layers.0.act");
        ck_assert_msg(count_findings(c, "reordering") == 0, "%.3000s", c.out);
        for (int f = 0; f < count(c.result, "findings"); f++)
            ck_assert_msg(is_null_at(item(c.result, "findings", f), "fix"), "%.3000s", c.out);
    }
    ck_assert_int_eq(n_strikes, N_STRIKES);
}
END_TEST

static const struct {
    const char *noise, *sampler, *model;
} samplers[] = {
    { "engine.numerics=tuned", "generate.temperature=5", "--model builtin:tiny-llama" },
    { "engine.numerics=tuned", "generate.temperature=5", "" },
    { "engine.dtype=fp16", "generate.temperature=5", "--model builtin:tiny-llama" },
    { "engine.numerics=tuned", "generate.repetition_penalty=9", "--model builtin:tiny-llama" },
};

START_TEST(another_sampler_behind_rounding_is_sampling)
{
    const char *arguments = FORMAT("a b --allow-rounding %s", samplers[_i].model);
    trace("a", "");
    trace("b", FORMAT("--set %s --set generate.max_tokens=2", samplers[_i].noise));
    trace("short", "--set generate.max_tokens=2");
    EXITS(diff(FORMAT("short b --allow-rounding %s", samplers[_i].model)), 0);
    trace("b", FORMAT("--set %s --set %s", samplers[_i].noise, samplers[_i].sampler));
    command c = diff(arguments);
    EXITS(c, 1);
    ck_assert_msg(count_findings(c, "sampling") == 1 && count_findings(c, "bug") == 0, "%.3000s",
                  c.out);
}
END_TEST

#define SAMPLED "--set generate.temperature=3"

/* The logprobs of each reference are the engine's own, for the reference's tokens. */
static const struct {
    const char *made_with, *compare;
    int status;
} references[] = {
    { "", "", 0 },
    { SAMPLED, "", 1 },
    { "--set generate.max_tokens=1", "", 1 },
    { "--set generate.max_tokens=6", "", 1 },
    { SAMPLED, "compare: tokens\n", 1 },
    { SAMPLED, "compare: {tolerance: 1e-4}\n", 0 },
    { SAMPLED, "compare: {on: logprobs}\n", 0 },
    { SAMPLED " --set engine.dtype=fp32", "compare: {tolerance: 1e-4}\n", 1 },
};

START_TEST(a_reference_is_held_to_its_tokens_unless_logprobs_are_asked_for)
{
    command made = run_scenario(GREEDY "vary: {repeats: 2}\n", references[_i].made_with);
    EXITS(made, 0);
    const json_t *request = item(item(made.result, "runs", 0), "requests", 0);
    const json_t *answer =
        kept_json(json_pack("{sO sO}", "output_ids", field_at(request, "output_ids"), "logprobs",
                            field_at(request, "logprobs")));
    write_file("r.jsonl", kept(json_dumps(answer, 0)));
    command c = run_scenario(FORMAT(GREEDY "reference: r.jsonl\n%s", references[_i].compare), "");
    EXITS(c, references[_i].status);
    ck_assert_str_eq(string_at(c.result, "verdict"), c.status ? "diverged" : "identical");
    if (c.status) ck_assert_str_eq(string_at(first_finding(c), "axis"), "reference");
}
END_TEST

static const struct {
    const char *how, *order;
} later_passes[] = { { "token", "good bad" }, { "token", "bad good" }, { "logprob", "good bad" } };

START_TEST(results_are_compared_in_every_pass)
{
    write_file("s.yaml", FORMAT("command: [%s, '${how}']\nvars: {how: steady}\nprompts: [Hi]\n"
                                "vary: {repeats: 4}\ndiagnose: false\n",
                                mock("unsteady.py")));
    EXITS(detcheck("run s.yaml --out good"), 0);
    EXITS(detcheck("run s.yaml --out again"), 0);
    EXITS(detcheck(FORMAT("run s.yaml --out bad --set vars.how=%s", later_passes[_i].how)), 1);
    EXITS(diff("good again"), 0);
    command c = diff(later_passes[_i].order);
    EXITS(c, 1);
    ck_assert_str_eq(string_at(c.result, "verdict"), "diverged");
}
END_TEST

static const struct {
    int n_compared;
    const char *order, *headline;
} parts[] = { { 1, "all some", "1 of 8 traces" },
              { 1, "some all", "1 of 8 traces" },
              { 3, "all some", "3 of 8 traces" },
              { 8, "all some", "identical" } };

START_TEST(a_diff_says_how_many_traces_it_compared)
{
    trace("all", "--set 'prompts=[a, b, c, d, e, f, g, h]'");
    trace("some",
          FORMAT("--set 'prompts=[%.*s]'", 2 * parts[_i].n_compared - 1, "a,b,c,d,e,f,g,h"));
    command c = diff(parts[_i].order);
    EXITS(c, 0);
    CONTAINS(headline(c), parts[_i].headline);
    ck_assert_str_eq(json_text_at(c.result, "coverage.traces"),
                     FORMAT("[%d, 8]", parts[_i].n_compared));
}
END_TEST

static const struct {
    const char *a, *b;
    int status;
} overlaps[] = {
    { "embed layers.0.out", "embed model.layers.0.out+", 2 },
    { "embed layers.0.out", "embed", 2 },
    { "embed layers.0.out layers.1.out", "embed layers.0.out", 0 },
};

START_TEST(traces_that_share_nothing_computed_are_an_error)
{
    write_taps("a.safetensors", "0", "", overlaps[_i].a);
    write_taps("b.safetensors", "1", "", overlaps[_i].b);
    command c = diff("a.safetensors b.safetensors");
    EXITS(c, overlaps[_i].status);
    if (c.status)
        CONTAINS(c.err, "embed");
    else
        ck_assert_str_eq(json_text_at(c.result, "coverage.taps"), "[2, 3]");
}
END_TEST

static const char *const same_folders[] = { "a a", "a ./a/", "link a" };

START_TEST(a_folder_compared_with_itself_gets_a_note)
{
    trace("a", "");
    trace("b", "");
    ck_assert_int_eq(symlink("a", "link"), 0);
    ck_assert_int_eq(count(diff("a b").result, "notes"), 0);
    command c = diff(same_folders[_i]);
    EXITS(c, 0);
    ck_assert_int_eq(count(c.result, "notes"), 1);
    CONTAINS(c.out, "itself");
}
END_TEST

static int count_traces(const char *folder)
{
    dc_strings paths = { 0 };
    if (dc_path_exists(folder)) OK(dc_path_list(&paths, folder, ".safetensors", &err));
    int n = paths.n;
    dc_strings_free(&paths);
    return n;
}

#define WITH_OWN_MOUNTS "unshare --user --map-root-user --mount "

static const char *why_no_small_disk(void)
{
    return system(WITH_OWN_MOUNTS "mount -t tmpfs none /tmp 2>/dev/null") == 0
               ? NULL
               : "no namespace in which to mount a small disk";
}

/* The disk has room for the first trace and not for the second. (A limit on the size of files would
 * stop the recording, before any trace.) Older traces in the folder all stay or all go. */
START_TEST(a_trace_that_fails_midway_leaves_no_part)
{
    trace("old", "--set 'prompts=[a, b, c]'");
    write_file("fill.sh",
               FORMAT("mkdir disk && mount -t tmpfs -o size=1m none disk && %s || exit 99\n"
                      "'%s' trace t.yaml --out disk/new 2>stderr "
                      "--set 'prompts=[Hi, {random: {length: 90}}]'\n"
                      "status=$?; cp -R disk left; exit $status\n",
                      _i ? "cp -R old disk/new" : "true", in_build("detcheck")));
    int status = system(WITH_OWN_MOUNTS "sh fill.sh");
    ck_assert_int_eq(WEXITSTATUS(status), 2);
    CONTAINS(read_file("stderr"), "No space left");
    if (_i && count_traces("left/new"))
        ck_assert_int_eq(system("diff -r old left/new >/dev/null"), 0);
    else
        ck_assert_int_eq(count_traces("left/new"), 0);
}
END_TEST

static const char *const unsteady_axes[] = { "batch: [1, 4]", "repeats: 3",
                                             "restarts: 2, repeats: 2" };

/* Each process gives the same answers, and no two passes of a process do. */
START_TEST(the_count_of_differing_outputs_fits_the_finding)
{
    command c =
        run_scenario(FORMAT("command: [%s, always, '${batch}']\nprompts: [Hi]\nvary: {%s}\n",
                            mock("unsteady.py"), unsteady_axes[_i]),
                     "");
    EXITS(c, 1);
    const json_t *flaky = field_at(first_finding(c), "flaky");
    int n_members = 0, largest = 0;
    for (int i = 0; i < count(flaky, "groups"); i++) {
        int n = count(item(flaky, "groups", i), "members");
        n_members += n;
        largest = DC_MAX(largest, n);
    }
    ck_assert_int_gt(int_at(flaky, "differing"), 0);
    ck_assert_int_eq(int_at(flaky, "of"), n_members);
    ck_assert_int_eq(int_at(flaky, "differing"), n_members - largest);
}
END_TEST

/* Work that grows with the square of 40,000 outputs takes over ten minutes, and linear work a
 * second or two. The limit on CPU time only ends such a hang sooner than the suite's own would. */
static const int many_repeats[] = { 4000, 40000 };
#define NO_HANG "ulimit -t 120"

START_TEST(many_distinct_repeats_are_all_counted)
{
    write_file(
        "s.yaml",
        FORMAT("command: [%s, always]\nprompts: [Hi]\nvary: {repeats: %d}\ndiagnose: false\n",
               mock("unsteady.py"), many_repeats[_i]));
    command c = detcheck_after(NO_HANG, "run s.yaml --out out");
    EXITS(c, 1);
    ck_assert_int_eq(int_at(first_finding(c), "flaky.of"), many_repeats[_i]);
    ck_assert_int_eq(int_at(first_finding(c), "flaky.differing"), many_repeats[_i] - 1);
}
END_TEST

/* The signal comes once the first run's answers are in, and the second run would never end. */
START_TEST(many_distinct_repeats_end_on_a_signal)
{
    write_file("s.yaml",
               FORMAT("command: [%s, once]\nprompts: [Hi]\nvary: {repeats: %d, restarts: 2}\n",
                      mock("unsteady.py"), many_repeats[_i]));
    pid_t pid = start_detcheck_after(NO_HANG, "run s.yaml --out out");
    while (!dc_path_exists("pid") || kill((pid_t)strtol(read_file("pid"), NULL, 10), 0) == 0)
        usleep(10000);
    usleep(500000); /* for the signal to meet the comparison, if that is slow */
    ck_assert_int_eq(kill(pid, SIGTERM), 0);
    command c = finish_detcheck(pid);
    EXITS(c, 2);
    CONTAINS(c.err, "interrupted");
}
END_TEST

static const struct {
    int top_k;
    bool cuts;
} top_ks[] = { { 2, true }, { 256, false }, { 1000, false } };

/* The vocabulary has 256 tokens. A setting without effect passes, or is said not to have applied.
 */
START_TEST(a_top_k_that_cuts_nothing_is_no_divergence)
{
    command c =
        run_scenario(FORMAT(GREEDY "vary: {generate.top_k: [none, %d]}\n", top_ks[_i].top_k),
                     "--set generate.temperature=2");
    ck_assert_msg(count(c.result, "findings") == top_ks[_i].cuts, "%.3000s", c.out);
    if (c.status == 2) CONTAINS(c.err, "top_k");
    ck_assert_int_eq(c.status == 1, top_ks[_i].cuts);
}
END_TEST

void verdict_cases_suite(TCase *tests)
{
    ADD_SAMPLE(a_race_behind_rounding_is_a_bug, DC_COUNT(races), 3);
    ADD_TABLE(another_sampler_behind_rounding_is_sampling, samplers);
    ADD_TABLE(a_reference_is_held_to_its_tokens_unless_logprobs_are_asked_for, references);
    ADD_TABLE(results_are_compared_in_every_pass, later_passes);
    ADD_TABLE(a_diff_says_how_many_traces_it_compared, parts);
    ADD_TABLE(traces_that_share_nothing_computed_are_an_error, overlaps);
    ADD_TABLE(a_folder_compared_with_itself_gets_a_note, same_folders);
    const char *why_not = why_no_small_disk();
    ADD_UNLESS(why_not, a_trace_that_fails_midway_leaves_no_part, 0, 2);
    ADD_TABLE(the_count_of_differing_outputs_fits_the_finding, unsteady_axes);
    ADD_TABLE(many_distinct_repeats_are_all_counted, many_repeats);
    ADD_TABLE(many_distinct_repeats_end_on_a_signal, many_repeats);
    ADD_TABLE(a_top_k_that_cuts_nothing_is_no_divergence, top_ks);
}
