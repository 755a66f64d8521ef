/* The graph: what a builder says is what runs, is sharded, is recorded and is audited. */
#include "graph/names.h"
#include "tests/live.h"

static const char *const builtins[] = { "tiny-llama", "tiny-moe",      "tiny-neox",
                                        "tiny-qwen",  "tiny-phi",      "tiny-gemma",
                                        "tiny-oss",   "tiny-deepseek", "tiny-hybrid" };

START_TEST(a_node_reads_earlier_nodes_and_standard_names_sort_as_they_run)
{
    dc_model *model = open_builtin(builtins[_i]);
    const dc_tap *taps = model->graph.taps.at;
    for (int i = 0; i < model->graph.taps.n; i++) {
        ck_assert_int_eq(dc_graph_find(&model->graph, taps[i].name), i);
        ck_assert(taps[i].inputs[0] < i && taps[i].inputs[1] < i && taps[i].past < i);
        ck_assert_msg(!i || dc_tap_names_compare(taps[i - 1].name, taps[i].name) < 0, "%s",
                      taps[i].name);
    }
    ck_assert_int_eq(dc_graph_find(&model->graph, "layers.0.nothing"), -1);
    dc_model_free(model);
}
END_TEST

START_TEST(other_names_sort_naturally_but_not_in_stored_digests)
{
    ck_assert_int_lt(dc_tap_names_compare("blocks.2.mlp", "blocks.10.mlp"), 0);
    ck_assert_int_lt(dc_tap_names_compare("layers.3.mixer", "layers.3.out"), 0);
    ck_assert_int_gt(dc_tap_names_compare("layers.3.mixer", "layers.2.out"), 0);
    ck_assert_int_gt(dc_tap_names_compare_format_1("blocks.2.mlp", "blocks.10.mlp"), 0);
    ck_assert_int_gt(dc_tap_names_compare_format_1("layers.0.attn_post_norm", "token"), 0);
}
END_TEST

/* tiny-llama as a family with post-norms, whose weights are those of the other block's pre-norm. */
static dc_model *with_post_norms(void)
{
    static dc_module modules[3] = { { "attn_post_norm", "layers.%d.post_attention_layernorm" },
                                    { "mlp_post_norm", "layers.%d.input_layernorm" } };
    static dc_family family;
    dc_model *model = open_builtin("tiny-llama");
    family = *model->config.family;
    modules[2].others = family.modules;
    family.modules = modules;
    family.post_norms = true;
    model->config.family = &family;
    OK(dc_model_build(model, &err));
    return model;
}

/* out = stream + weight * x / rms(x) */
static void expect_post_norm(const dc_model *model, const live_run *run, const char *out,
                             const char *stream, const char *x, const char *weight)
{
    const float *w = dc_checkpoint_find(model->checkpoint, weight)->bytes;
    int n = model->config.hidden;
    for (int position = 0; position < run->n_positions - 1; position++) {
        const float *row = live_row(run, x, position);
        double squares = 0;
        for (int i = 0; i < n; i++)
            squares += (double)row[i] * row[i];
        for (int i = 0; i < n; i++)
            ck_assert_double_eq_tol(live_row(run, out, position)[i],
                                    live_row(run, stream, position)[i] +
                                        w[i] * row[i] / sqrt(squares / n + 1e-6),
                                    1e-5);
    }
}

START_TEST(post_norms_are_computed_sharded_and_audited)
{
    dc_model *model = with_post_norms();
    live_setup setup = { { .dtype = DC_FP32, .tp = 1 + _i / 2 * 2, .tuned = _i % 2 },
                         { { 5, { .max_tokens = 3 } } },
                         .audits = true,
                         .captures = true };
    live_run *run = serve(model, &setup);
    expect_post_norm(model, run, "layers.1.attn_residual", "layers.0.out", "layers.1.attn_out",
                     "model.layers.1.post_attention_layernorm.weight");
    expect_post_norm(model, run, "layers.1.out", "layers.1.attn_residual", "layers.1.mlp_out",
                     "model.layers.1.input_layernorm.weight");
    ck_assert_ptr_null(first_violation(&run->audit));
    ck_assert_int_eq(run->anomalies.n, 0);

    dc_model *plain = open_builtin("tiny-llama");
    live_run *without = serve(plain, &setup);
    ck_assert_int_eq(run->audit.n_judged[DC_WORK_OTHER] - without->audit.n_judged[DC_WORK_OTHER],
                     2L * model->config.n_layers * 7 * model->config.hidden);
    setup.settings.tp = 1;
    live_run *alone = serve(model, &setup);
    if (!setup.settings.tuned) ck_assert_str_eq(run->fingerprints.hex, alone->fingerprints.hex);
    free_live_run(alone);
    free_live_run(without);
    free_live_run(run);
    dc_model_free(plain);
    dc_model_free(model);
}
END_TEST

static const live_request requests[] = {
    { 4, { .max_tokens = 6 } },
    { 4, { .max_tokens = 6, .temperature = 2, .top_k = 9, .presence_penalty = 1 } },
    { 4, { .max_tokens = 60, .temperature = 2, .stop = "e\0a\0o" } },
    { 4, { .max_tokens = 60, .temperature = 2, .stop_ids = { 3, { 'e', 'a', 'o' } } } },
};

START_TEST(the_last_taps_show_what_a_sequence_got_and_looking_changes_nothing)
{
    dc_model *model = open_builtin("tiny-llama");
    live_setup setup = { { .dtype = DC_BF16, .batch = 2, .tp = 2 },
                         { requests[_i], { 7, requests[1].generate } } };
    live_run *unseen = serve(model, &setup);
    setup.audits = setup.captures = true;
    live_run *run = serve(model, &setup);
    ck_assert_str_eq(run->fingerprints.hex, unseen->fingerprints.hex);
    ck_assert_ptr_null(first_violation(&run->audit));

    const dc_sequence *s = run->sequences[0];
    ck_assert_int_eq(s->finish, _i < 2 ? DC_FINISHED_LENGTH : DC_FINISHED_STOP);
    ck_assert_ptr_null(live_row(run, "logprob", 2));
    for (int i = 0; i < s->choices.n; i++) {
        ck_assert_float_eq(*live_row(run, "logprob", 3 + i), s->choices.at[i].logprob);
        ck_assert_float_eq(*live_row(run, "next_token", 3 + i), s->tokens.at[4 + i]);
        ck_assert_float_eq(*live_row(run, "finish", 3 + i),
                           i + 1 < s->choices.n ? DC_UNFINISHED : s->finish);
    }
    free_live_run(run);
    free_live_run(unseen);
    dc_model_free(model);
}
END_TEST

START_TEST(a_top_k_that_cuts_nothing_changes_nothing)
{
    dc_model *model = open_builtin("tiny-llama");
    live_setup setup = { .requests = { { 5, { .max_tokens = 20, .temperature = 1 } } },
                         .audits = true };
    live_run *without = serve(model, &setup);
    setup.requests[0].generate.top_k = _i ? 1000 : model->config.vocab;
    live_run *with = serve(model, &setup);
    ck_assert_str_eq(with->fingerprints.hex, without->fingerprints.hex);
    ck_assert_ptr_null(first_violation(&with->audit));
    free_live_run(with);
    free_live_run(without);
    dc_model_free(model);
}
END_TEST

START_TEST(a_format_decodes_what_the_kernels_store)
{
    const dc_number_format *format = &dc_formats[_i];
    ck_assert_int_eq(dc_dtype_by_name(FORMAT("torch.%s", format->torch_name)), _i);
    ck_assert_int_eq(dc_dtype_by_stored_name(format->stored_name), _i);
    ck_assert_uint_eq(format->size, dc_dtype_size(_i));
    float element, halfway = (float)(1 + format->unit), next = (float)(1 + 2 * format->unit);
    dc_store(&element, 0, -halfway, _i);
    ck_assert_float_eq(format->decode(&element), -1);
    dc_store(&element, 0, next, _i);
    ck_assert_double_eq(format->decode(&element), 1 + 2 * format->unit);
    ck_assert_double_eq(format->decode((char[4]){ 1 }), 2 * format->floor);
}
END_TEST

void graph_suite(TCase *tests)
{
    ADD_TABLE(a_node_reads_earlier_nodes_and_standard_names_sort_as_they_run, builtins);
    ADD(other_names_sort_naturally_but_not_in_stored_digests);
    ADD_LOOP(post_norms_are_computed_sharded_and_audited, 6);
    ADD_TABLE(the_last_taps_show_what_a_sequence_got_and_looking_changes_nothing, requests);
    ADD_LOOP(a_top_k_that_cuts_nothing_changes_nothing, 2);
    ADD_LOOP(a_format_decodes_what_the_kernels_store, DC_N_DTYPES);
}
