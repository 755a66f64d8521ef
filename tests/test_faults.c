/* Faults in the engine alone: the live audit convicts each where it happens, behind any noise. */
#include "tests/live.h"

/* clang-format off */
static const struct {
    const char *model;
    live_setup setup;
    const char *tap;
    dc_fault fault;
    int request, position, rank;
} faults[] = {
    { "tiny-llama", { { .tp = 4 }, { { 9, { 4 } } } },
      "token", DC_ARGMAX_TP, .position = 8 },
    { "tiny-qwen", { .requests = { { 9, { 12 } } } },
      "token", DC_ARGMAX_TAIL, .position = 8 },
    { "tiny-llama", { { .batch = 2, .prefill_chunk = 8 }, { { 5, { 4 } }, { 20, { 2 } } } },
      "next_token", DC_IDLE_ROW_TOKEN, .position = 5 },
    { "tiny-llama", { { .batch = 2 }, { { 5, { 3 } }, { 7, { 3 } } } },
      "logprob", DC_LOGPROB_OFFSET, .position = 4 },
    { "tiny-qwen", { { .tp = 6 }, { { 5, { 2 } } } },
      "layers.0.k_norm", DC_KNORM_SHARD, .rank = 1 },
    { "tiny-qwen", { { .prefill_chunk = 74 }, { { 148, { 1 } } } },
      "layers.0.attn", DC_RING_EVICT, .position = 74 },
    { "tiny-llama", { { .batch = 2, .prefill_chunk = 8 }, { { 20, { 2 } }, { 5, { 4 } } } },
      "embed", DC_STALE_INPUT_TOKEN, .request = 1, .position = 5 },
    { "tiny-llama", { { .batch = 2 }, { { 5, { 2 } }, { 7, { 6 } } } },
      "finish", DC_NEIGHBOUR_STOP, .request = 1, .position = 7 },
    { "tiny-phi", { { .batch = 2 }, { { 5, { 2 } }, { 63, { 2 } } } },
      "layers.0.q_rope", DC_LONG_NEIGHBOUR, .position = 1 },
};
/* clang-format on */

START_TEST(a_fault_is_convicted_where_it_happens_and_runs_the_same_unseen)
{
    int i = _i / 2;
    dc_model *model = open_builtin(faults[i].model);
    live_setup setup = faults[i].setup;
    setup.settings.dtype = DC_BF16;
    setup.settings.tuned = _i % 2;
    setup.audits = true;
    live_run *sound = serve(model, &setup);
    ck_assert_ptr_null(first_violation(&sound->audit));
    ck_assert_int_eq(sound->anomalies.n, 0);

    setup.settings.faults.planted = 1U << faults[i].fault;
    live_run *audited = serve(model, &setup);
    const dc_violation *v = first_violation(&audited->audit);
    ck_assert_msg(v, "%s went unseen", dc_fault_names[faults[i].fault]);
    ck_assert_str_eq(model->graph.taps.at[v->at.tap].name, faults[i].tap);
    ck_assert_int_eq(v->at.request, faults[i].request);
    ck_assert_int_eq(v->at.position, faults[i].position);
    ck_assert_int_eq(v->at.rank, faults[i].rank);

    setup.audits = false;
    live_run *unseen = serve(model, &setup);
    ck_assert_str_eq(unseen->fingerprints.hex, audited->fingerprints.hex);
    ck_assert_str_ne(unseen->fingerprints.hex, sound->fingerprints.hex);
    free_live_run(unseen);
    free_live_run(audited);
    free_live_run(sound);
    dc_model_free(model);
}
END_TEST

START_TEST(a_wrong_copy_of_a_kv_head_shows_without_an_audit)
{
    dc_model *model = open_builtin("tiny-qwen");
    live_run *run =
        serve(model, &(live_setup){ { .tp = 4, .tuned = _i, .faults = { 1U << DC_KNORM_SHARD } },
                                    { { 3, { 1 } } } });
    ck_assert_int_eq(run->anomalies.n, 3);
    for (const dc_anomaly *a = run->anomalies.at; a < run->anomalies.at + 3; a++) {
        ck_assert_int_eq(a->kind, DC_RANKS_DISAGREE);
        ck_assert_str_eq(model->graph.taps.at[a->tap].name, "layers.0.k_norm");
        ck_assert_int_eq(a->rank, 1);
    }
    free_live_run(run);
    dc_model_free(model);
}
END_TEST

START_TEST(the_way_to_the_next_input_is_judged_in_full_in_a_sampled_audit)
{
    dc_model *model = open_builtin("tiny-llama");
    for (int i = 0; i < DC_COUNT(faults); i++) {
        if (dc_starts_with(faults[i].tap, "layers.") || !dc_streq(faults[i].model, "tiny-llama"))
            continue;
        live_setup setup = faults[i].setup;
        setup.settings.faults.planted = 1U << faults[i].fault;
        setup.audits = true;
        setup.share = 1e-6;
        live_run *run = serve(model, &setup);
        const dc_violation *v = first_violation(&run->audit);
        ck_assert_msg(v, "%s went unseen", dc_fault_names[faults[i].fault]);
        ck_assert_str_eq(model->graph.taps.at[v->at.tap].name, faults[i].tap);
        ck_assert_int_eq(v->at.position, faults[i].position);
        free_live_run(run);
    }
    dc_model_free(model);
}
END_TEST

static const struct {
    float margin;
    int n_ties, wrong;
} reports[] = { { 0.5f, 1, -1 }, { 0.75f, 1, DC_ASPECT_MARGIN }, { 0.5f, 2, DC_ASPECT_TIES } };

START_TEST(the_margin_and_the_ties_of_a_token_are_judged_too)
{
    dc_model *model = open_builtin("tiny-llama");
    float scores[256] = { [7] = 2, [9] = 1.5f }, token = 7;
    dc_request_facts request = { .generate = &(dc_generate){ 0 } };
    dc_checked_row row = { .operands = { &request, .inputs = { scores } },
                           &token,
                           reports[_i].margin,
                           reports[_i].n_ties };
    dc_audit_stats stats = { 0 };
    dc_call call =
        dc_call_of(&model->graph, dc_graph_find(&model->graph, "token"), (dc_plan){ 0 }, DC_FP32);
    dc_op_check_run(
        &(dc_op_check){ call, .columns = { 0, 1 }, &row, 1, .share = 1, .stats = &stats });
    const dc_violation *v = first_violation(&stats);
    ck_assert_int_eq(v ? (int)v->aspect : -1, reports[_i].wrong);
    dc_model_free(model);
}
END_TEST

/* One rank, one request and whole prompts set off none of them but argmax-tail. */
START_TEST(a_fault_that_is_not_set_off_changes_no_bit)
{
    dc_model *model = open_builtin("tiny-qwen");
    live_setup setup = { .requests = { { 90, { 3 } } } };
    live_run *sound = serve(model, &setup);
    for (int i = 0; i < DC_COUNT(faults); i++)
        if (faults[i].fault != DC_ARGMAX_TAIL)
            setup.settings.faults.planted |= 1U << faults[i].fault;
    live_run *planted = serve(model, &setup);
    ck_assert_str_eq(planted->fingerprints.hex, sound->fingerprints.hex);
    free_live_run(planted);
    free_live_run(sound);
    dc_model_free(model);
}
END_TEST

void faults_suite(TCase *tests)
{
    ADD_LOOP(a_fault_is_convicted_where_it_happens_and_runs_the_same_unseen, 2 * DC_COUNT(faults));
    ADD_LOOP(a_wrong_copy_of_a_kv_head_shows_without_an_audit, 2);
    ADD(the_way_to_the_next_input_is_judged_in_full_in_a_sampled_audit);
    ADD_TABLE(the_margin_and_the_ties_of_a_token_are_judged_too, reports);
    ADD(a_fault_that_is_not_set_off_changes_no_bit);
}
