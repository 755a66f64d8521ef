#include "harness/trace/pair.h"

#include "harness/check/elements.h"
#include "harness/check/growth.h"
#include "harness/check/result.h"
#include "harness/run/inspection.h"
#include "harness/trace/audit.h"
#include "harness/trace/hints.h"
#include "harness/trace/scan.h"

#include <assert.h>

static bool is_sound_on_both_sides(void *context, const char *tap, int position)
{
    dc_trace_audit *audits = context;
    bool first = dc_trace_audit_row(&audits[0], tap, position),
         second = dc_trace_audit_row(&audits[1], tap, position);
    return first && second;
}

static json_t *describe_place(const dc_scan *scan, const dc_trace_tap *t, int position)
{
    const dc_trace_tap *first = dc_trace_find(scan->traces[0], t->name),
                       *second = dc_trace_find(scan->traces[1], t->name);
    int width = t->tap.width,
        n_prompt = DC_MAX(scan->traces[0]->n_prompt, scan->traces[1]->n_prompt);
    float *a = dc_alloc(2 * (size_t)width, sizeof *a), *b = a + width;
    bool is_shared = position < scan->n_positions && dc_trace_row(a, first, position) &&
                     dc_trace_row(b, second, position);
    dc_dtype dtype =
        is_shared && first->type == second->type ? DC_MAX(first->type, DC_FP32) : DC_FP32;
    json_t *json =
        json_pack("{so so si ss? so so}", "tensor", dc_json_from_string(t->name), "layer",
                  t->tap.layer < 0 ? json_null() : json_integer(t->tap.layer), "position", position,
                  "op", t->is_known ? dc_op_names[t->tap.op] : NULL, "in_prompt",
                  n_prompt ? json_boolean(position < n_prompt) : json_null(), "elements",
                  is_shared && dc_gap_of(a, b, width).difference != 0
                      ? dc_elements_to_json(a, b, width, dtype)
                      : json_null());
    free(a);
    return json;
}

/* The finding moves there, and keeps the first difference apart. */
static void point_beyond_rounding(json_t *finding, const dc_scan *scan, const dc_trace_tap *t,
                                  int position)
{
    json_t *place = describe_place(scan, t, position);
    json_object_update(finding, place);
    json_object_del(place, "elements");
    dc_json_extend(finding, json_pack("{so so}", "beyond_rounding", place, "hints",
                                      dc_trace_hints(dc_trace_find(scan->traces[0], t->name),
                                                     dc_trace_find(scan->traces[1], t->name),
                                                     position, scan->n_positions)));
}

static void convict(json_t *finding, const dc_scan *scan, const dc_trace_pair *pair,
                    const dc_trace_audit *audits)
{
    assert(pair->model); /* or there was no audit */
    const dc_violation *v[] = { &audits[0].first, &audits[1].first };
    int side = v[1]->n_elements && (!v[0]->n_elements || v[1]->at.tap <= v[0]->at.tap);
    const dc_tap *tap = &pair->model->graph.taps.at[v[side]->at.tap];
    point_beyond_rounding(finding, scan, dc_trace_find(scan->traces[side], tap->name),
                          v[side]->at.position);
    bool is_shared = v[!side]->n_elements && v[!side]->at.tap == v[side]->at.tap;
    if (is_shared)
        json_array_append_new(
            dc_json_at(finding, "hints"),
            json_string(
                "both traces fail here, so they may be of other weights than this model's"));
    json_t *details = dc_violation_to_json(v[side]);
    static const char *const unknown[] = { "tap", "request", "rank", "plan", "foreign_prefix" };
    for (int i = 0; i < DC_COUNT(unknown); i++)
        json_object_del(details, unknown[i]);
    json_object_set_new(details, "run", dc_json_from_string(pair->names[side]));
    dc_json_extend(finding,
                   json_pack("{ss ss ss so}", "class", "bug", "op", dc_op_names[tap->op], "side",
                             is_shared ? "both"
                             : side    ? "run"
                                       : "against",
                             "violation", details));
}

static bool tokens_part(const dc_scan *scan)
{
    return scan->n_positions < DC_MIN(scan->traces[0]->tokens.n, scan->traces[1]->tokens.n);
}

static void note_what_was_left_out(const dc_trace_pair *pair, const dc_scan *scan)
{
    if (scan->n_rows_alone)
        dc_result_note(pair->result,
                       "some rows are in only one of %s and %s, and were not compared",
                       pair->names[0], pair->names[1]);
    for (int side = 0; side < 2; side++) {
        const dc_trace *own = scan->traces[side], *other = scan->traces[!side];
        const char *example = NULL;
        int n_alone = 0;
        for (int i = own->taps.n - 1; i >= 0; i--) {
            if (dc_trace_find(other, own->taps.at[i].name)) continue;
            example = own->taps.at[i].name;
            n_alone++;
        }
        if (n_alone)
            dc_result_note(
                pair->result,
                "%d of the %d taps of %s, such as %s, are in it alone, and were not compared",
                n_alone, own->taps.n, pair->names[side], example);
        if (own->tokens.n > other->tokens.n && !tokens_part(scan))
            dc_result_note(
                pair->result,
                "a trace of %s goes on past the end of its partner, and was compared up to there",
                pair->names[side]);
    }
}

static void conclude(json_t *finding, const dc_scan *scan, const dc_trace_pair *pair,
                     dc_trace_audit *audits)
{
    dc_place first = scan->difference;
    bool is_judged =
        first.tap && pair->model && is_sound_on_both_sides(audits, first.tap->name, first.position);
    bool is_bug = audits[0].first.n_elements || audits[1].first.n_elements;
    bool is_in_sampler = first.tap && first.tap->is_known && first.tap->tap.roles & DC_ROLE_SAMPLER;
    const char *missing = NULL;
    dc_json_extend(finding, json_pack("{sO sO* sn}", "growth", scan->growth, "experts",
                                      scan->experts, "beyond_rounding"));
    if (first.tap) {
        json_t *place = describe_place(scan, first.tap, first.position);
        json_object_update(finding, place);
        json_object_set_new(finding, "first_difference", place);
    }
    if (is_bug) {
        convict(finding, scan, pair, audits);
    } else if (scan->jump.tap) {
        point_beyond_rounding(finding, scan, scan->jump.tap, scan->jump.position);
        dc_json_extend(dc_json_at(finding, "beyond_rounding"),
                       json_pack("{so so}", "error", dc_json_rounded(scan->jump.error, 3), "before",
                                 dc_json_rounded(scan->jump.before, 3)));
        missing = pair->model ? "the traces lack the inputs of that op"
                              : "only the model can tell a bug from a sensitive op; see --model";
    } else if (!first.tap) {
        json_object_set_new(finding, "position", json_integer(scan->n_positions));
        missing = "the tokens part, though every tensor that both traces hold is equal";
    } else if (is_in_sampler) {
        json_object_set_new(finding, "class", json_string("sampling"));
    } else if (is_judged) {
        json_object_set_new(finding, "class", json_string("reordering"));
    } else {
        missing = pair->model ? "the traces lack the inputs of that op; no error jumps"
                              : "no error jumps, so it looks like rounding; --model would judge it";
    }
    if (missing) json_object_set_new(finding, "missing", json_string(missing));
    json_object_set_new(finding, "only_rounding",
                        json_boolean(!is_bug && !scan->jump.tap && first.tap && !is_in_sampler));
}

static dc_status compare(bool *is_found, json_t *finding, const dc_trace_pair *pair,
                         const dc_trace *traces, dc_error *err)
{
    dc_trace_audit audits[] = { { &traces[0], pair->model }, { &traces[1], pair->model } };
    for (int side = 0; pair->model && side < 2; side++) {
        DC_TRY(dc_trace_audit_run(&audits[side], pair->coverage, err));
        json_t *ledger = dc_ledger_to_json(&audits[side].ledger);
        if (pair->result) dc_result_add_audit(pair->result, NULL, ledger);
        json_decref(ledger);
    }
    dc_scan scan = { { &traces[0], &traces[1] },
                     pair->model ? is_sound_on_both_sides : NULL,
                     audits };
    dc_status st = dc_scan_run(&scan, err);
    if (st == DC_OK && !scan.n_rows)
        st = dc_fail(err, "%s and %s share no row of any tap", pair->paths[0], pair->paths[1]);
    *is_found = st == DC_OK && (scan.difference.tap || scan.jump.tap || tokens_part(&scan) ||
                                audits[0].first.n_elements || audits[1].first.n_elements);
    if (st == DC_OK && pair->result) note_what_was_left_out(pair, &scan);
    if (*is_found) conclude(finding, &scan, pair, audits);
    json_decref(scan.growth);
    json_decref(scan.experts);
    return st;
}

dc_status dc_trace_pair_compare(bool *is_found, json_t *finding, const dc_trace_pair *pair,
                                dc_error *err)
{
    dc_trace traces[2] = { 0 };
    *is_found = false;
    dc_status st = dc_trace_open(&traces[0], pair->paths[0], err);
    if (st == DC_OK) st = dc_trace_open(&traces[1], pair->paths[1], err);
    if (st == DC_OK) st = compare(is_found, finding, pair, traces, err);
    dc_trace_close(&traces[0]);
    dc_trace_close(&traces[1]);
    return st;
}
