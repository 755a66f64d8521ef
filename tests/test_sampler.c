/* Scores and draws, against values worked out from the definitions. */
#include "engine/serve/sampler.h"
#include "tests/sandbox.h"

#include <math.h>

enum { VOCAB = 6, N_DRAWS = 20000 };

START_TEST(penalties_and_temperature_make_the_scores)
{
    float row[VOCAB] = { 4, -4, 4, -4, 4, 1 };
    int tokens[] = { 0, 1, /* the output: */ 2, 2, 3 };
    dc_generate g = { .temperature = 0.5,
                      .repetition_penalty = 2,
                      .frequency_penalty = 0.25,
                      .presence_penalty = 1 };
    dc_sampler_penalise(
        row, VOCAB,
        &(dc_sequence){ .generate = g, .n_prompt = 2, .tokens = { tokens, 5 }, .choices.n = 3 });
    dc_sampler_heat(row, VOCAB, &g);
    const float want[VOCAB] = { 4, -16, (2 - 0.5f - 1) * 2, (-8 - 0.25f - 1) * 2, 8, 2 };
    ck_assert_mem_eq(row, want, sizeof want);
}
END_TEST

/* Each token's weight, of which the scores are the logarithms; and the weights that a cut leaves.
 */
static const struct {
    const char *why;
    dc_generate settings;
    float weights[VOCAB], kept[VOCAB];
} draws[] = {
    { "greedy takes the lowest id", { .temperature = -1 }, { 1, 4, 2, 4, 1, 4 }, { 0, 1 } },
    { "temperature 0 wins over top_k",
      { .temperature = 0, .top_k = 3 },
      { 1, 4, 2, 4, 1, 4 },
      { 0, 1 } },
    { "no cut", { .temperature = 1 }, { 1, 4, 2, 8, 0, 5 }, { 1, 4, 2, 8, 0, 5 } },
    { "top_k alone samples",
      { .temperature = -1, .top_k = 2 },
      { 1, 4, 2, 8, 1, 5 },
      { 0, 0, 0, 8, 0, 5 } },
    { "top_k of 1 is not greedy",
      { .temperature = -1, .top_k = 1 },
      { 1, 4, 2, 4, 1, 4 },
      { 0, 1, 0, 1, 0, 1 } },
    { "top_p alone samples",
      { .temperature = -1, .top_p = 0.7 },
      { 1, 4, 2, 8, 0, 5 },
      { 0, 4, 0, 8, 0, 5 } },
    { "top_p keeps at least one",
      { .temperature = 1, .top_p = 0.01 },
      { 1, 4, 2, 8, 0, 5 },
      { 0, 0, 0, 1 } },
    { "top_p follows top_k",
      { .temperature = 1, .top_k = 3, .top_p = 0.7 },
      { 1, 4, 2, 8, 0, 5 },
      { 0, 0, 0, 8, 0, 5 } },
};

START_TEST(draws_follow_their_distribution)
{
    float scores[VOCAB], total = 0;
    int counts[VOCAB] = { 0 };
    for (int id = 0; id < VOCAB; id++) {
        scores[id] = logf(draws[_i].weights[id]);
        total += draws[_i].kept[id];
    }
    for (int position = 0; position < N_DRAWS; position++)
        counts[dc_sampler_choose(scores, VOCAB, &draws[_i].settings, position).token]++;
    for (int id = 0; id < VOCAB; id++) {
        double p = draws[_i].kept[id] / total;
        ck_assert_msg(fabs(counts[id] - p * N_DRAWS) <= 4 * sqrt(N_DRAWS * p * (1 - p)),
                      "%s: token %d came %d times", draws[_i].why, id, counts[id]);
    }
}
END_TEST

START_TEST(a_choice_has_its_margin_and_ties)
{
    dc_choice alone = dc_sampler_choose((float[]){ 1, NAN, 3.5f, 3 }, 4, &(dc_generate){ 0 }, 0);
    dc_choice tied = dc_sampler_choose((float[]){ 3, 1, 3, 3 }, 4, &(dc_generate){ 0 }, 0);
    ck_assert(alone.token == 2 && alone.margin == 0.5f && alone.n_ties == 1);
    ck_assert(tied.token == 0 && tied.margin == 0 && tied.n_ties == 3);
}
END_TEST

static const json_t *output_with(const char *generate)
{
    command c = run_scenario(
        FORMAT(TINY "prompts: [Hello there]\ngenerate: {%s}\nvary: {batch: [1, 3]}\n", generate),
        "");
    EXITS(c, 0);
    return item(item(c.result, "runs", 0), "requests", 0);
}

START_TEST(seeds_repeat_and_logprobs_are_of_the_raw_logits)
{
    const json_t *greedy = output_with(""), *one = output_with("temperature: 3, seed: 1"),
                 *two = output_with("temperature: 3, seed: 2");
    ck_assert_str_ne(dc_json_string(one, "text"), dc_json_string(two, "text"));
    ck_assert(json_equal(dc_json_at(output_with("temperature: 1e-4"), "logprobs"),
                         dc_json_at(greedy, "logprobs")));
    ck_assert(!json_equal(item(one, "output_ids", 0), item(greedy, "output_ids", 0)));
    ck_assert_double_lt(json_number_value(item(one, "logprobs", 0)),
                        json_number_value(item(greedy, "logprobs", 0)));
}
END_TEST

START_TEST(stop_strings_span_tokens_and_stop_ids_end_at_once)
{
    const char *text = dc_json_string(output_with(""), "text"), *stop = FORMAT("%.3s", text + 9);
    const json_t *stopped = output_with(FORMAT("stop: [never, '%s']", stop));
    ck_assert_str_eq(dc_json_string(stopped, "finish"), "stop");
    ck_assert_int_eq(count(stopped, "output_ids"), strstr(text, stop) + 3 - text);
    ck_assert_int_eq(count(output_with(FORMAT("stop_ids: [%d]", text[5])), "output_ids"),
                     strchr(text, text[5]) + 1 - text);
}
END_TEST

START_TEST(a_character_that_tokens_split_comes_out_whole)
{
    dc_tokenizer *bytes = dc_tokenizer_of_bytes();
    dc_sequence *s = dc_sequence_new(0, &(dc_ints){ (int[]){ 1 }, 1 },
                                     &(dc_generate){ .max_tokens = 99, .stop = "学习" });
    for (const char *c = "深度学习是"; *c && !s->finish; c++)
        dc_sequence_append(s, (dc_choice){ (unsigned char)*c }, &(dc_ints){ 0 }, bytes);
    ck_assert_str_eq(s->text.bytes, "深度学习");
    dc_sequence_free(s);
    dc_tokenizer_free(bytes);
}
END_TEST

START_TEST(other_sampling_settings_are_no_bug)
{
    command c = run_scenario(TINY "prompts: [Hello there]\nvary: {generate.top_k: [none, 5], "
                                  "generate.presence_penalty: [0, 2]}\n"
                                  "expect: {class: sampling, tensor: [token, scores]}\n",
                             "");
    EXITS(c, 0);
    ck_assert_int_eq(count(c.result, "findings"), 2);
    ck_assert_int_gt(dc_json_int(item(c.result, "findings", 1), "elements.differing"), 0);
}
END_TEST

START_TEST(a_loop_is_noted)
{
    command c = run_scenario(
        TINY "prompts: [Hi, {text: Hi, generate: {frequency_penalty: -50}}]\nvary: {restarts: 2}\n",
        "");
    EXITS(c, 0);
    ck_assert_int_eq(count(c.result, "notes"), 1);
    CONTAINS(c.out, "an output of prompt 1 degenerates into a loop");
    ck_assert_int_eq(dc_json_int(item(item(c.result, "runs", 0), "requests", 1), "loop.period"), 1);
}
END_TEST

void sampler_suite(TCase *tests)
{
    ADD(penalties_and_temperature_make_the_scores);
    ADD_TABLE(draws_follow_their_distribution, draws);
    ADD(a_choice_has_its_margin_and_ties);
    ADD(seeds_repeat_and_logprobs_are_of_the_raw_logits);
    ADD(stop_strings_span_tokens_and_stop_ids_end_at_once);
    ADD(a_character_that_tokens_split_comes_out_whole);
    ADD(other_sampling_settings_are_no_bug);
    ADD(a_loop_is_noted);
}
