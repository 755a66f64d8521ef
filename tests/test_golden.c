/* Goldens: when they are written, what they match, and what they say when they do not. */
#include "base/file.h"
#include "tests/sandbox.h"

#define HELD                                                                       \
    TINY "engine: {backend: cpu}\nprompts: [Hi, What is deep learning?]\ngolden: " \
         "g/g.json\ngenerate: {max_tokens: 80}\n"

static void make_golden(void)
{
    command c = run_scenario(HELD, "--update-golden");
    EXITS(c, 0);
    ck_assert_str_eq(string_at(c.result, "golden.status"), "updated");
    ck_assert_int_eq(count(c.result, "controls"), 1);
}

START_TEST(a_golden_is_written_only_on_request_and_then_matches)
{
    command c = run_scenario(HELD, "");
    EXITS(c, 2);
    CONTAINS(c.err, "g/g.json: the golden is missing; --update-golden writes it");
    ck_assert_str_eq(string_at(c.result, "golden.status"), "missing");
    ck_assert(!dc_path_exists("g"));

    make_golden();
    const char *first = read_file("g/g.json");
    ck_assert_uint_lt(strlen(first), 8000);
    c = run_scenario(HELD, "--set engine.batch=7 --set engine.tp=3");
    EXITS(c, 0);
    ck_assert_str_eq(string_at(c.result, "golden.status"), "match");
    make_golden();
    ck_assert(dc_streq(read_file("g/g.json"), first));
}
END_TEST

static const struct {
    const char *arguments, *tensor;
} changes[] = {
    { "--set engine.numerics=tuned", "layers.0.q" },
    { "--set engine.numerics=tuned --set engine.pin=[matmul,norm,attention] --set engine.tp=8",
      "layers.0.attn_out" },
    { "--set engine.numerics=tuned --set vary.batch=[1,4] --set expect=diverged", "layers.0.q" },
};

/* With other tokens every tap changes, `embed` first, so the right answer needs forced tokens. */
START_TEST(a_mismatch_names_the_first_tap_and_the_changed_settings)
{
    make_golden();
    const char *before = read_file("g/g.json");
    command c = run_scenario(HELD, changes[_i].arguments);
    EXITS(c, 1);
    ck_assert_str_eq(string_at(c.result, "golden.status"), "mismatch");
    ck_assert_str_eq(string_at(c.result, "golden.tensor"), changes[_i].tensor);
    CONTAINS(c.out, "numerics was invariant and is now tuned");
    const json_t *stored = item(read_json("g/g.json"), "baselines", 0),
                 *run = item(c.result, "runs", 0);
    bool same_tokens = true;
    for (int i = 0; i < 2; i++)
        same_tokens &= json_equal(field_at(item(stored, "requests", i), "output_ids"),
                                  field_at(item(run, "requests", i), "output_ids"));
    ck_assert(!same_tokens);
    ck_assert(dc_streq(read_file("g/g.json"), before));
}
END_TEST

START_TEST(the_logits_of_each_prompt_are_held_to_the_golden)
{
    make_golden();
    json_t *golden = read_json("g/g.json");
    json_object_set_new(item(item(golden, "baselines", 0), "requests", _i), "logits_sha256",
                        json_sprintf("%064d", 0));
    OK(dc_json_save("g/g.json", golden, &err));
    command c = run_scenario(HELD, "");
    EXITS(c, 1);
    ck_assert_str_eq(string_at(c.result, "golden.status"), "mismatch");
    ck_assert_int_eq(int_at(c.result, "golden.prompt"), _i);
}
END_TEST

static const struct {
    const char *key, *value, *arguments, *message;
} strangers[] = {
    { "model", "{\"name\": \"other\", \"sha256\": \"0123\"}", "",
      "was made for another model: other (0123)" },
    { "version", "\"0\"", "--set 'prompts=[Hi, What?]'",
      "was made for other prompts: prompt 1 has changed" },
    { "version", "\"0\"", "--set prompts=Hi", "it has 2, and the scenario has 1" },
    { "version", "\"0\"", "--set each.tp=[1,2]", "has no baseline 'tp=1/baseline'" },
    { "format", "2", "", "newer format" },
    { "arithmetic", "2", "", "newer format" },
    { "detcheck", NULL, "", "this is not a golden" },
};

START_TEST(a_golden_for_something_else_is_an_error)
{
    make_golden();
    edit_json("g/g.json", strangers[_i].key, strangers[_i].value);
    command c = run_scenario(HELD, strangers[_i].arguments);
    EXITS(c, 2);
    CONTAINS(c.err, strangers[_i].message);
}
END_TEST

START_TEST(an_incomplete_check_leaves_the_golden_alone)
{
    write_file("g/g.json", "\"detcheck\" old");
    command c = run_scenario(HELD, "--update-golden --set vary.prefill_chunk=[whole,99]");
    EXITS(c, 2);
    ck_assert_str_eq(read_file("g/g.json"), "\"detcheck\" old");
    CONTAINS(c.out, "was not written");
}
END_TEST

void golden_suite(TCase *tests)
{
    ADD(a_golden_is_written_only_on_request_and_then_matches);
    ADD_TABLE(a_mismatch_names_the_first_tap_and_the_changed_settings, changes);
    ADD_LOOP(the_logits_of_each_prompt_are_held_to_the_golden, 2);
    ADD_TABLE(a_golden_for_something_else_is_an_error, strangers);
    ADD(an_incomplete_check_leaves_the_golden_alone);
}
