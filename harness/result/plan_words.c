#include "harness/result/plan_words.h"

#include <string.h>

static const char *tactic_of(const dc_plan *plan)
{
    if (plan->vendor.library) return "vendor";
    if (plan->lanes) return "lanes";
    if (plan->op == DC_OP_SCAN) return plan->form == DC_CHUNKED ? "chunked" : "recurrent";
    if (plan->form) return plan->form == DC_EXPANDED ? "expanded" : "absorbed";
    if (plan->order && plan->op == DC_OP_QUANTIZE) return "scale-of-batch";
    if (plan->order) return plan->ranks ? "expert-parallel" : "by-first-use";
    if (plan->op != DC_OP_MATMUL && plan->op != DC_OP_ATTENTION) return "fixed";
    if (dc_plan_splits(plan) == 1) return "one-pass";
    if (plan->op == DC_OP_ATTENTION) return "split-kv";
    return plan->partial == DC_FP32 ? "split-k" : "split-k-in-place";
}

static void describe_vendor(dc_text *out, const dc_plan *plan)
{
    /* By cublasLtReductionScheme_t. */
    static const char *const schemes[] = { "", "in place", "in fp32", "", "in the output's type" };
    const dc_vendor_plan *v = &plan->vendor;
    if (v->library == DC_OPENBLAS) {
        dc_text_printf(out, "K=%d by OpenBLAS sgemm on %d thread%s", plan->terms, v->threads,
                       dc_plural(v->threads));
        return;
    }
    dc_text_printf(out, "K=%d by cuBLASLt algorithm %d", plan->terms, v->algorithm);
    if (v->tile_m) dc_text_printf(out, ", tile %dx%d", v->tile_m, v->tile_n);
    if (v->splits > 1)
        dc_text_printf(out, ", %d splits added %s", v->splits,
                       v->scheme < DC_COUNT(schemes) ? schemes[v->scheme] : "somehow");
}

static const struct {
    const char *name, *words;
} reductions[] = { [DC_REDUCE_RING] = { "ring", "a ring" },
                   [DC_REDUCE_NCCL] = { "nccl", "NCCL's" },
                   [DC_REDUCE_MPI] = { "mpi", "MPI's" } };

static void describe_reduction(dc_text *out, const dc_plan *plan)
{
    dc_text_printf(out, "%s %d ranks, then %s all-reduce in %s",
                   plan->op == DC_OP_MOE ? ", shared out over" : " on each of", plan->ranks,
                   reductions[plan->reduction].words, dc_dtype_names[plan->dtype]);
    if (plan->ranks <= 2 || plan->reduction != DC_REDUCE_RING) return;
    int first = dc_plan_ring_start(plan, 0), last = dc_plan_ring_start(plan, plan->width - 1);
    if (first == last)
        dc_text_printf(out, " from rank %d", first);
    else
        dc_text_printf(out, " from ranks %d to %d, by column", first, last);
}

static const char *levels_of(const dc_plan *plan)
{
    return dc_plan_levels(plan) == DC_FP4_LEVELS ? "fp4" : "fp8";
}

/* A whole call's plan has no terms. */
static void describe_scan(dc_text *out, const dc_plan *plan)
{
    if (plan->form != DC_CHUNKED)
        dc_text_puts(out, "one step of the recurrence");
    else if (plan->terms)
        dc_text_printf(out, "row %d of a chunk of up to %d", plan->terms, DC_SCAN_CHUNK);
    else
        dc_text_printf(out, "chunks of %d in a prefill, and the recurrence in decoding",
                       DC_SCAN_CHUNK);
    if (plan->order)
        dc_text_printf(out, ", on a state from earlier chunks (%04x)", plan->order >> 8 & 0xffff);
}

static void describe(dc_text *out, const dc_plan *plan)
{
    int splits = dc_plan_splits(plan);
    if (plan->vendor.library)
        describe_vendor(out, plan);
    else if (plan->lanes)
        dc_text_printf(out, "%d elements over %d lanes", plan->terms, plan->lanes);
    else if (dc_plan_levels(plan))
        dc_text_printf(out, "rounded to %s, and held in %s", levels_of(plan),
                       dc_dtype_names[plan->dtype]);
    else if (plan->op == DC_OP_QUANTIZE && plan->order)
        dc_text_printf(out, "one scale from all %d row%s of the step (%04x)", plan->rows,
                       dc_plural(plan->rows), plan->order >> 8 & 0xffff);
    else if (plan->op == DC_OP_QUANTIZE && plan->terms)
        dc_text_printf(out, "a scale from each %d of the row's own values", plan->terms);
    else if (plan->op == DC_OP_SCAN)
        describe_scan(out, plan);
    else if (plan->order)
        dc_text_printf(
            out, "%d experts, added in %s in the order in which the step first uses them (%04x)",
            plan->terms, dc_dtype_names[plan->dtype], plan->order >> 8 & 0xffff);
    else if (plan->op == DC_OP_ATTENTION && splits > 1)
        dc_text_printf(out, "%d keys in %d splits of %d", plan->terms, splits, plan->segment);
    else if (plan->op == DC_OP_ATTENTION)
        dc_text_printf(out, "%d key%s in one pass", plan->terms, dc_plural(plan->terms));
    else if (plan->op == DC_OP_MATMUL && splits > 1)
        dc_text_printf(out, "K=%d in %d splits of %d, added in %s", plan->terms, splits,
                       plan->segment, dc_dtype_names[plan->partial]);
    else if (plan->op == DC_OP_MATMUL)
        dc_text_printf(out, "K=%d in one pass", plan->terms);
    else
        dc_text_printf(out, "one fixed order, rounded to %s", dc_dtype_names[plan->dtype]);
    if (plan->form == DC_EXPANDED) dc_text_puts(out, ", expanded from their latents");
    if (plan->form == DC_ABSORBED)
        dc_text_printf(out, ", as latents, with the weights absorbed in %s",
                       dc_dtype_names[plan->partial]);
    if (plan->tensor_cores)
        dc_text_printf(out, ", by %s tensor cores", dc_tensor_cores_names[plan->tensor_cores]);
    if (plan->ranks) describe_reduction(out, plan);
}

static json_t *vendor_to_json(const dc_vendor_plan *v)
{
    if (v->library == DC_OPENBLAS)
        return json_pack("{ss si}", "library", "openblas", "threads", v->threads);
    return json_pack("{ss si si si si si si si si si}", "library", "cublaslt", "algorithm",
                     v->algorithm, "tile", v->tile, "split_k", v->splits, "reduction_scheme",
                     v->scheme, "stages", v->stages, "swizzle", v->swizzle, "custom_option",
                     v->option, "inner_shape", v->inner_shape, "cluster_shape", v->cluster_shape);
}

json_t *dc_plan_to_json(const dc_plan *plan)
{
    dc_text description = { 0 };
    describe(&description, plan);
    json_t *json = json_pack("{ss ss ss si ss si}", "op", dc_op_names[plan->op], "tactic",
                             tactic_of(plan), "description", description.bytes, "rows", plan->rows,
                             "dtype", dc_dtype_names[plan->dtype], "splits", dc_plan_splits(plan));
    const struct {
        const char *key;
        int value;
    } optional[] = { { "terms", plan->terms },
                     { "segment", plan->segment },
                     { "lanes", plan->lanes },
                     { "ranks", plan->ranks } };
    for (int i = 0; i < DC_COUNT(optional); i++)
        if (optional[i].value)
            json_object_set_new(json, optional[i].key, json_integer(optional[i].value));
    if (plan->op == DC_OP_MATMUL && !plan->vendor.library)
        json_object_set_new(json, "partial_dtype", json_string(dc_dtype_names[plan->partial]));
    if (plan->tensor_cores)
        json_object_set_new(json, "tensor_cores",
                            json_string(dc_tensor_cores_names[plan->tensor_cores]));
    if (plan->ranks)
        json_object_set_new(json, "reduction", json_string(reductions[plan->reduction].name));
    if (plan->vendor.library) json_object_set_new(json, "vendor", vendor_to_json(&plan->vendor));
    json_object_set_new(json, "hidden", json_boolean(dc_plan_is_hidden(plan)));
    free(description.bytes);
    return json;
}

/* As a tuning file spells it. */
static const char *tuning_name(const dc_plan *plan)
{
    dc_tactic tactic = 0;
    for (; tactic < DC_BY_VENDOR; tactic++) {
        dc_plan own = dc_plan_matmul_by(tactic, (dc_numerics){ .dtype = plan->dtype }, plan->rows,
                                        plan->terms);
        if (DC_MIN(own.segment, own.terms) == plan->segment && own.partial == plan->partial) break;
    }
    return tactic < DC_BY_VENDOR || plan->vendor.library ? dc_tactic_names[tactic]
                                                         : "the invariant order";
}

static void add_splits(dc_text *out, const dc_plan *plan)
{
    int n = dc_plan_splits(plan);
    if (plan->vendor.library)
        describe_vendor(out, plan);
    else if (n == 1)
        dc_text_puts(out, "one pass");
    else if (plan->op == DC_OP_ATTENTION)
        dc_text_printf(out, "%d splits of %d keys", n, plan->segment);
    else
        dc_text_printf(out, "%d K-splits added in %s", n, dc_dtype_names[plan->partial]);
}

static const char *const forms[] = {
    [DC_PLAIN_FORM] = "a recurrence over single positions, as in decoding",
    [DC_ABSORBED] = "absorbing its weights into the queries, as in decoding",
    [DC_EXPANDED] = "expanding its keys and values, as in a prefill",
    [DC_CHUNKED] = "chunks of positions, as in a prefill",
};

static char *explain_scan(const dc_plan *a, const dc_plan *b)
{
    if (a->form != b->form)
        return dc_format("the delta net's scan went from %s, to %s", forms[a->form],
                         forms[b->form]);
    if (a->terms != b->terms)
        return dc_format(
            "the delta net's chunks began at other positions, so row %d of its chunk became row %d",
            a->terms, b->terms);
    return dc_strdup(a->order && b->order ? "the delta net's state had been built from chunks that "
                                            "began or ended at other positions"
                                          : "the delta net's state had been built from chunks in "
                                            "one run, and by the recurrence alone in the other");
}

static void explain_op(dc_text *out, const dc_plan *a, const dc_plan *b, bool were_timed)
{
    if (a->op == DC_OP_NORM) {
        dc_text_printf(out, "the norm went from %d lanes to %d", a->lanes, b->lanes);
    } else if (a->op == DC_OP_QUANTIZE) {
        dc_text_puts(
            out,
            a->order && b->order
                ? "the other rows' values changed this row's scale, which is taken over the whole "
                  "step,"
                : "the scale was the row's own in one run, and the whole step's in the other,");
    } else if (a->form != b->form) {
        dc_text_printf(out, "latent attention went from %s, to %s,", forms[a->form],
                       forms[b->form]);
    } else if (a->form && a->partial != b->partial) {
        dc_text_printf(out, "latent attention's absorbed queries and sums went from %s to %s",
                       dc_dtype_names[a->partial], dc_dtype_names[b->partial]);
    } else if (a->op == DC_OP_MOE) {
        dc_text_puts(out, a->order && b->order ? "the experts' results were added in another "
                                                 "order, which follows the step's other rows,"
                                               : "the experts' results were added by slot in one "
                                                 "run, and by first use in the other,");
    } else if (a->vendor.library && !memcmp(&a->vendor, &b->vendor, sizeof a->vendor)) {
        dc_text_puts(out, "the vendor's matmul, which hides its order, summed in another one");
    } else if (a->op == DC_OP_MATMUL && were_timed) {
        dc_text_printf(
            out, "the matmul's tactic, which is timed at start-up or imported, went from %s to %s",
            tuning_name(a), tuning_name(b));
    } else {
        dc_text_printf(out, "the %s went from ", dc_op_names[a->op]);
        add_splits(out, a);
        dc_text_puts(out, " to ");
        add_splits(out, b);
    }
}

static const char *adder_of(const dc_plan *plan)
{
    static const char *const adders[DC_N_FAMILIES] = { "chains of FMAs", "ampere tensor cores",
                                                       "hopper tensor cores" };
    return plan->vendor.library ? "the vendor's library" : adders[plan->tensor_cores];
}

char *dc_plan_explain(const dc_plan *a, const dc_plan *b, bool were_timed)
{
    if (a->dtype != b->dtype)
        return dc_format("results were rounded to %s instead of %s", dc_dtype_names[b->dtype],
                         dc_dtype_names[a->dtype]);
    if (dc_plan_levels(a) != dc_plan_levels(b))
        return dc_format("%s were rounded to %s in the %s run only",
                         a->op == DC_OP_KV_WRITE ? "keys and values" : "activations",
                         levels_of(dc_plan_levels(a) ? a : b),
                         dc_plan_levels(a) ? "first" : "second");
    if (a->tensor_cores != b->tensor_cores)
        return dc_format("%s products were added by %s instead of %s",
                         a->op == DC_OP_ATTENTION ? "attention's" : "the matmul's", adder_of(b),
                         adder_of(a));
    if (a->op == DC_OP_SCAN) return explain_scan(a, b);
    if (a->op == DC_OP_MOE && a->ranks != b->ranks)
        return dc_format(
            "the sum over a row's experts went from %d part%s to %d; each rank adds its own "
            "experts' results in %s, and an all-reduce adds those sums",
            DC_MAX(a->ranks, 1), dc_plural(DC_MAX(a->ranks, 1)), DC_MAX(b->ranks, 1),
            dc_dtype_names[a->dtype]);
    if (a->ranks != b->ranks)
        return dc_format("the sum over K went from %d part%s to %d; each rank rounds its part to "
                         "%s, and an all-reduce adds them",
                         DC_MAX(a->ranks, 1), dc_plural(DC_MAX(a->ranks, 1)), DC_MAX(b->ranks, 1),
                         dc_dtype_names[a->dtype]);
    dc_text text = { 0 };
    if (dc_plan_same_op(a, b))
        dc_text_printf(&text, "the all-reduce added its %d ranks in another order", a->ranks);
    else
        explain_op(&text, a, b, were_timed);
    if (a->rows != b->rows)
        dc_text_printf(&text, " when the step %s from %d row%s to %d",
                       a->rows < b->rows ? "grew" : "shrank", a->rows, dc_plural(a->rows), b->rows);
    else if (a->row != b->row)
        dc_text_printf(&text, " when the row moved from place %d to %d of %d", a->row, b->row,
                       a->rows);
    else
        dc_text_printf(&text, "%s in a step of the same %d row%s",
                       dc_ends_with(text.bytes, ",") ? "" : ",", a->rows, dc_plural(a->rows));
    return dc_text_take(&text);
}
