/* The promise of invariant numerics, tap by tap, and what tuned numerics do instead. */
#include "harness/compare/pair.h"
#include "kernels/fingerprint.h"
#include "tests/live.h"

static const live_setup three_in_fp32 = { { .dtype = DC_FP32 },
                                          { { 40, { 5 } }, { 9, { 5 } }, { 600, { 5 } } } };

static void expect_same_bits(const dc_model *model, const live_run *baseline, const live_setup *w,
                             const char *what)
{
    live_run *c = serve(model, w);
    const dc_track *a = &baseline->track, *b = &c->track;
    dc_site site = dc_locate(a, b, (dc_search){ 0 }).first;
    ck_assert_msg(site.tap < 0, "%s: %s differs at position %d", what,
                  model->graph.taps.at[site.tap].name, site.position);
    ck_assert_int_eq(dc_shared_positions(a, b), c->n_positions - 1);
    ck_assert_str_eq(c->logits.hex, baseline->logits.hex);
    ck_assert_int_eq(c->max_batch, w->settings.batch);
    free_live_run(c);
}

/* With three tokens generated, each crosses a page, a warp's lanes or an attention segment. */
static const int lengths[] = { 1, 15, 31, 255, 256, 257, 511 };

START_TEST(invariant_bits_survive_every_way_of_serving)
{
    dc_model *model = open_builtin("tiny-llama");
    const live_setup base = { { .dtype = _i % 3, .batch = 1 }, { { lengths[_i / 3], { 3 } } } };
    live_run *baseline = serve(model, &base);
    static const int ranks[] = { 2, 3, 4, 8, 11 }, chunks[] = { 1, 7, 256 };
    for (int i = 0; i < DC_COUNT(ranks); i++) {
        live_setup w = base;
        w.settings.tp = ranks[i];
        w.settings.threads = 1 + i;
        expect_same_bits(model, baseline, &w, FORMAT("%d ranks, %d threads", ranks[i], 1 + i));
    }
    for (int i = 0; i < DC_COUNT(chunks); i++) {
        live_setup w = base;
        w.settings.prefill_chunk = chunks[i];
        expect_same_bits(model, baseline, &w, FORMAT("chunks of %d", chunks[i]));
    }
    for (dc_isa isa = DC_ISA_SCALAR; dc_isa_names[isa]; isa++) {
        live_setup w = base;
        w.settings.isa = isa;
        bool is_slow = isa == DC_ISA_SCALAR && lengths[_i / 3] > 31 && lengths[_i / 3] != 255;
        if (dc_cpu_supports(isa) && !is_slow)
            expect_same_bits(model, baseline, &w, dc_isa_names[isa]);
    }
    free_live_run(baseline);
    dc_model_free(model);
}
END_TEST

START_TEST(invariant_bits_survive_every_batch_up_to_64)
{
    dc_model *model = open_builtin("tiny-llama");
    live_setup w = { { .dtype = _i }, { { 15, { 3 } } } };
    w.settings.prefill_chunk = 9; /* so that prefill and decode share steps */
    live_run *baseline = serve(model, &w);
    for (w.settings.batch = 2; w.settings.batch <= 64; w.settings.batch++) {
        w.requests[w.settings.batch - 1] = (live_request){ 1 + w.settings.batch * 7 % 12, { 3 } };
        expect_same_bits(model, baseline, &w, FORMAT("batch %d", w.settings.batch));
    }
    free_live_run(baseline);
    dc_model_free(model);
}
END_TEST

START_TEST(pinning_every_op_is_invariant_and_recording_changes_nothing)
{
    dc_model *model = open_builtin("tiny-llama");
    live_setup w = three_in_fp32;
    live_run *baseline = serve(model, &w);
    w.settings = (dc_engine_settings){ .tuned = 1, .pin = ~0U, .batch = 3, .tp = 4 };
    expect_same_bits(model, baseline, &w, "all pinned");
    w.unrecorded = true;
    live_run *unrecorded = serve(model, &w);
    ck_assert_str_eq(unrecorded->logits.hex, baseline->logits.hex);
    free_live_run(unrecorded);
    free_live_run(baseline);
    dc_model_free(model);
}
END_TEST

static const struct {
    dc_op op;
    int batch, tp;
    const char *tensor;
} tunings[] = {
    { DC_OP_MATMUL, 3, 1, "layers.0.q" },
    { DC_OP_ATTENTION, 3, 1, "layers.0.attn" },
    { DC_OP_NORM, 3, 1, "layers.0.attn_norm" },
    { DC_OP_ALLREDUCE, 1, 4, "layers.0.attn_out" },
};

START_TEST(each_tuned_op_diverges_in_fp32_where_its_plans_first_differ)
{
    dc_model *model = open_builtin("tiny-llama");
    live_setup w = three_in_fp32;
    w.settings.tuned = 1;
    w.settings.pin = ~(1U << tunings[_i].op);
    live_run *first = serve(model, &w);
    w.settings.batch = tunings[_i].batch;
    w.settings.tp = tunings[_i].tp;
    live_run *second = serve(model, &w);
    const dc_track *a = &first->track, *b = &second->track;
    dc_site site = dc_locate(a, b, (dc_search){ 0 }).first;
    ck_assert_int_eq(site.tap, dc_graph_find(&model->graph, tunings[_i].tensor));
    dc_output output = { 0 };
    dc_pair pair = { .sides = { { .output = &output, .track = *a },
                                { .output = &output, .track = *b } } };
    dc_finding *f = dc_finding_new(DC_FOUND_DIFFERENCE, NULL, pair.sides[0].id, pair.sides[1].id);
    dc_plans_examine(f, &pair, site);
    dc_plans_describe(f, &pair);
    ck_assert_str_eq(string_at(f->details, "first_plan_difference.tensor"), tunings[_i].tensor);
    ck_assert(bool_at(f->details, "plans_differ"));
    dc_finding_free(f);
    free_live_run(first);
    free_live_run(second);
    dc_model_free(model);
}
END_TEST

START_TEST(the_shards_fingerprints_add_up_to_that_of_the_row)
{
    dc_model *model = open_builtin("tiny-llama");
    live_setup w = { { .dtype = DC_BF16 }, { { 5, { 2 } } }, .captures = true };
    w.settings.tp = 1 + _i / 2 * 2;
    w.settings.tuned = _i % 2;
    live_run *c = serve(model, &w);
    int n_rows = 0;
    for (int position = 0; position < 6; position++) {
        for (int tap = 0; tap < model->graph.taps.n; tap++) {
            const float *row = live_row(c, model->graph.taps.at[tap].name, position);
            dc_row cell = dc_track_row(&c->track, (dc_site){ tap, position });
            ck_assert_int_eq(cell.is_recorded, row != NULL);
            if (row)
                ck_assert_uint_eq(cell.fingerprint,
                                  dc_fingerprint(row, model->graph.taps.at[tap].width));
            n_rows += row != NULL;
        }
    }
    ck_assert_int_eq(n_rows, 6 * model->graph.taps.n - 4 * 6); /* four positions predict no token */
    free_live_run(c);
    dc_model_free(model);
}
END_TEST

void engine_suite(TCase *tests)
{
    ADD_SAMPLE(invariant_bits_survive_every_way_of_serving, 3 * DC_COUNT(lengths), 2);
    ADD_LOOP(invariant_bits_survive_every_batch_up_to_64, 3);
    ADD(pinning_every_op_is_invariant_and_recording_changes_nothing);
    ADD_TABLE(each_tuned_op_diverges_in_fp32_where_its_plans_first_differ, tunings);
    ADD_LOOP(the_shards_fingerprints_add_up_to_that_of_the_row, 12);
}
