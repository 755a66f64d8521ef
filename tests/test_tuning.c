/* Tactics that are timed at start-up, by a scripted clock, and the file that keeps them. */
#include "tests/sandbox.h"

#define AUTOTUNED                                                                  \
    "model: builtin:tiny-moe\nprompts: [Hello there]\ngenerate: {max_tokens: 4}\n" \
    "engine: {numerics: tuned, tp: 2, autotune: true, tuning: {clock: 1}}\n"

START_TEST(restarts_choose_other_tactics_and_no_other_axis_is_blamed)
{
    command c = run_scenario(AUTOTUNED "vary: {restarts: 3, batch: [1, 4]}\nexpect: {axis: "
                                       "restarts, op: matmul, class: reordering}\n",
                             "");
    EXITS(c, 0);
    CONTAINS(c.out, "scripted clock");
    ck_assert_str_eq(string_at(item(c.result, "runs", 3), "status"), "inconclusive");
    ck_assert_int_gt(int_at(item(c.result, "findings", 0), "elements.differing"),
                     0); /* replayed with its tactics */
}
END_TEST

START_TEST(every_run_that_accuses_an_axis_has_a_control)
{
    command c =
        run_scenario(AUTOTUNED "vary: {autotune: [false, true], history: [cold, zeros]}\ncombine: "
                               "all\nexpect: {axis: [autotune, restarts]}\n",
                     "");
    EXITS(c, 0);
    CONTAINS(c.out,
             "history cannot be blamed for a difference, since autotune=true could not be shown");
}
END_TEST

/* With this clock, ranks of one number agree, but a column has moved to a rank that chose
 * otherwise. */
START_TEST(a_column_that_moves_to_another_tactic_is_no_bug)
{
    EXITS(run_scenario(
              TINY "prompts: [Hello there]\ngenerate: {max_tokens: 1}\nengine: {numerics: tuned, "
                   "tuning: {clock: 10012}}\n"
                   "vary: {autotune: [false, true], tp: [2, 3]}\ncombine: all\nexpect: diverged\n",
              ""),
          0);
}
END_TEST

START_TEST(an_imported_file_gives_every_rank_the_exporters_bits)
{
    command c = run_scenario(
        AUTOTUNED "vary: {tuning: [{clock: 1, export: t.json}, {import: t.json}]}\n", "");
    EXITS(c, 0);
    const json_t *file = read_json("t.json");
    ck_assert(!json_equal(field_at(item(file, "ranks", 0), "n=64 k=128"),
                          field_at(item(file, "ranks", 1), "n=64 k=128")));
    EXITS(run_scenario(AUTOTUNED "vary: {restarts: 3}\n", "--set engine.tuning.import=t.json"), 0);
}
END_TEST

START_TEST(a_real_clock_gives_a_file_that_can_be_imported)
{
    EXITS(run_scenario(AUTOTUNED "vary: {tuning: [{export: t.json}, {import: t.json}]}\n",
                       "--set engine.matmul=vendor"),
          0);
    CONTAINS(string_at(read_json("t.json"), "library"), "OpenBLAS");
}
END_TEST

static const struct {
    const char *key, *value, *message;
} strangers[] = {
    { "device", "\"NVIDIA A100\"", "was made with the device 'NVIDIA A100'" },
    { "library", "\"cuBLASLt 12.1.0\"",
      "was made with the library 'cuBLASLt 12.1.0', and this run has 'none'" },
    { "ranks", "[{}]", "has 1 rank, and this run has 2" },
    { "ranks", "[{}, {}]", "has no usable tactic for rank 0, n=64 k=128 and 1-3 rows" },
    { "format", "2", "newer format" },
    { "detcheck", "\"golden\"", "is not a tuning file" },
};

START_TEST(a_file_for_something_else_is_refused)
{
    EXITS(run_scenario(AUTOTUNED "vary: {repeats: 2}\n", "--set engine.tuning.export=t.json"), 0);
    edit_json("t.json", strangers[_i].key, strangers[_i].value);
    command c = run_scenario(AUTOTUNED "vary: {repeats: 2}\n", "--set engine.tuning.import=t.json");
    EXITS(c, 2);
    CONTAINS(c.err, strangers[_i].message);
}
END_TEST

void tuning_suite(TCase *tests)
{
    ADD(restarts_choose_other_tactics_and_no_other_axis_is_blamed);
    ADD(every_run_that_accuses_an_axis_has_a_control);
    ADD(a_column_that_moves_to_another_tactic_is_no_bug);
    ADD(an_imported_file_gives_every_rank_the_exporters_bits);
    ADD(a_real_clock_gives_a_file_that_can_be_imported);
    ADD_TABLE(a_file_for_something_else_is_refused, strangers);
}
