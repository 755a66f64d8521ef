/* Drafts: they change no choice, and a rejected one leaves no trace. */
#include "tests/live.h"

#define PROMPTS                                                                             \
    TINY "prompts: [What is deep learning?, One two three. One two three. One]\ngenerate: " \
         "{max_tokens: 48}\n"

static const struct {
    int prompt[8], n_prompt, max_tokens, drafts[3], n_drafts;
} guesses[] = {
    { { 1, 2, 3, 4 }, 4, 9, { 0 }, 0 },
    { { 1, 2, 3, 4, 1 }, 5, 9, { 2, 3, 4 }, 3 },
    { { 1, 2, 3, 4, 1 }, 5, 2, { 2 }, 1 },             /* the last token is never fed in */
    { { 1, 2, 1, 3, 4, 1 }, 6, 9, { 3, 4, 1 }, 3 },    /* the latest */
    { { 1, 2, 5, 2, 6, 1, 2 }, 7, 9, { 5, 2, 6 }, 3 }, /* but a longer match goes first */
    { { 7, 8, 7 }, 3, 9, { 8, 7, 8 }, 3 },             /* a period goes on */
};

START_TEST(a_draft_is_what_followed_the_last_tokens_before)
{
    int n = guesses[_i].n_prompt;
    dc_sequence *s = dc_sequence_new(0, &(dc_ints){ (int *)guesses[_i].prompt, n },
                                     &(dc_generate){ guesses[_i].max_tokens });
    dc_sequence_draft(s, 3);
    ck_assert_int_eq(s->n_drafts, guesses[_i].n_drafts);
    ck_assert_int_eq(s->tokens.n, n + s->n_drafts);
    ck_assert_mem_eq(s->tokens.at + n, guesses[_i].drafts, s->n_drafts * sizeof(int));
    dc_sequence_free(s);
}
END_TEST

START_TEST(an_accepted_draft_that_ends_the_output_takes_the_rest_with_it)
{
    dc_sequence *s = dc_sequence_new(0, &(dc_ints){ (int[]){ 1, 2, 3, 4, 1 }, 5 },
                                     &(dc_generate){ 9, .stop_ids = { 1, { 3 } } });
    dc_sequence_draft(s, 3);
    ck_assert(dc_sequence_append(s, (dc_choice){ 2 }, &(dc_ints){ 0 }, NULL));
    ck_assert(!dc_sequence_append(s, (dc_choice){ 3 }, &(dc_ints){ 0 }, NULL));
    ck_assert_int_eq(s->finish, DC_FINISHED_STOP);
    ck_assert_int_eq(s->tokens.n, 7);
    dc_sequence_free(s);
}
END_TEST

static const char *const circumstances[] = {
    "",
    "--set 'generate={max_tokens: 48, temperature: 0.5, seed: 2, frequency_penalty: 0.1}'",
    "--set 'generate.stop=[q, zz]' --set engine.tp=3 --set engine.prefix_cache=true",
    "--set 'engine={batch: 3, kv_blocks: 7, prefill_chunk: 5}'",
};

START_TEST(drafts_change_no_bit_and_pass_the_audit)
{
    command c =
        run_scenario(PROMPTS "audit: true\nvary: {speculate: [0, 1, 7]}\n", circumstances[_i]);
    EXITS(c, 0);
    ck_assert_ptr_null(strstr(c.out, "tensors differ"));
    const json_t *plain = item(c.result, "runs", 0), *drafted = item(c.result, "runs", 2);
    ck_assert(!has_field(plain, "observed.drafts"));
    ck_assert_int_gt(int_at(drafted, "observed.drafts.accepted"), 0);
    ck_assert_int_gt(int_at(drafted, "observed.drafts.tokens"),
                     int_at(drafted, "observed.drafts.accepted"));
    if (_i == 0)
        ck_assert_int_eq(int_at(plain, "observed.steps") - int_at(drafted, "observed.steps"),
                         int_at(drafted, "observed.drafts.accepted"));
    CONTAINS(c.out, "drafted tokens accepted");
}
END_TEST

START_TEST(a_trace_has_every_position_and_no_rejected_row)
{
    write_file("s.yaml", PROMPTS AGAIN);
    EXITS(detcheck("trace s.yaml --out a"), 0);
    EXITS(detcheck("trace s.yaml --out b --set engine.speculate=5"), 0);
    EXITS(detcheck("diff a b --out out"), 0);
    ck_assert_int_eq(system("cmp -s a/0000.safetensors b/0000.safetensors"), 0); /* NOLINT */
}
END_TEST

START_TEST(a_pass_without_drafts_is_no_pass)
{
    command c = run_scenario(
        TINY "prompts: [Hello]\ngenerate: {max_tokens: 2}\nvary: {speculate: [0, 3]}\n", "");
    EXITS(c, 2);
    CONTAINS(FORMAT("%s%s", c.out, c.err), "nothing was drafted");
    c = run_scenario(TINY "prompts: [{text: Hello, generate: {max_tokens: 2}}, What is deep "
                          "learning?]\nvary: {speculate: [0, 3]}\n",
                     "");
    EXITS(c, 0);
    CONTAINS(c.out, "only 1 of the 2 requests had a draft");
}
END_TEST

/* The output ends before position 30, so only the rows of rejected drafts set the fault off. */
START_TEST(a_bug_that_only_drafts_reach_is_found)
{
    const json_t *start = item(run_scenario(TINY "prompts: [What is deep learning?]\n" AGAIN,
                                            "--set generate.max_tokens=4")
                                   .result,
                               "runs", 0);
    command c = diagnose_scenario(
        FORMAT(TINY "prompts: [What is deep learning?]\ngenerate: {stop: ['%s']}\n"
                    "engine: {faults: [{batch-rope: 30}]}\nvary: {speculate: [0, 30]}\n",
               string_at(item(start, "requests", 0), "text")),
        "");
    EXITS(c, 1);
    ck_assert_int_lt(count(item(item(c.result, "runs", 0), "requests", 0), "output_ids"), 8);
    ck_assert_str_eq(string_at(item(c.result, "findings", 0), "class"), "bug");
}
END_TEST

void speculation_suite(TCase *tests)
{
    ADD_TABLE(a_draft_is_what_followed_the_last_tokens_before, guesses);
    ADD(an_accepted_draft_that_ends_the_output_takes_the_rest_with_it);
    ADD_TABLE(drafts_change_no_bit_and_pass_the_audit, circumstances);
    ADD(a_trace_has_every_position_and_no_rejected_row);
    ADD(a_pass_without_drafts_is_no_pass);
    ADD(a_bug_that_only_drafts_reach_is_found);
}
