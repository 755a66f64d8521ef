/* Where a quantised model rounds its activations: before matmuls, as nodes that are added to the
 * graph once its weights are known, and in the cache. */
#include "engine/model/binder.h"

#include "kernels/packer.h"
#include "kernels/quantize.h"

/* What the parts of one matmul's weights ask for. */
typedef struct {
    const dc_quantised *first; /* or NULL if none is quantised */
    float least, most;         /* of the input scales of parts with its levels, or 0 */
} survey;

static dc_levels levels_of(const dc_quantised *q)
{
    return dc_formats[q->format].coding.levels;
}

static void add_parts(survey *s, const dc_weights *w)
{
    if (w->parts) {
        for (int i = w->first / w->part_width; i * w->part_width < w->first + w->n; i++)
            add_parts(s, &w->parts[i]);
    } else if (w->quantised) {
        float scale = w->quantised->input_scale;
        if (!s->first) *s = (survey){ w->quantised, scale, scale };
        if (levels_of(w->quantised) != levels_of(s->first)) return;
        if (scale > 0 && (s->least == 0 || scale < s->least)) s->least = scale;
        s->most = DC_MAX(s->most, scale);
    }
}

static survey survey_of(const dc_tap *tap)
{
    survey s = { 0 };
    if (tap->op == DC_OP_MATMUL && !tap->matmul.is_tied) add_parts(&s, &tap->weight);
    return s;
}

/* Experts share one input, so they get the scale that clips least, as in engines. */
static dc_input_rule rule_of(const dc_config *c, survey s)
{
    if (!s.first) return (dc_input_rule){ DC_INPUT_PLAIN };
    dc_levels levels = levels_of(s.first);
    dc_input_rule rule = c->quantization.inputs[levels];
    if (rule.scale == DC_INPUT_AS_TENSORS_SAY)
        rule = s.most == 0               ? (dc_input_rule){ DC_INPUT_PLAIN }
               : levels == DC_FP4_LEVELS ? (dc_input_rule){ DC_INPUT_BY_ROW, { levels, 16 } }
                                         : (dc_input_rule){ DC_INPUT_FIXED, { DC_FP8_LEVELS } };
    if (rule.rounding.levels == DC_FP4_LEVELS)
        rule.rounding.scale = s.least;
    else if (rule.scale == DC_INPUT_FIXED)
        rule.rounding.scale = s.most;
    return rule;
}

static bool are_same(dc_input_rule a, dc_input_rule b)
{
    return a.scale == b.scale && a.rounding.levels == b.rounding.levels &&
           a.rounding.group == b.rounding.group && a.rounding.scale == b.rounding.scale;
}

/* It is named after the first matmul that reads it. Each rank needs the scales of all columns. */
static int add_rounding(dc_graph *graph, const dc_tap *reader, dc_tap input, dc_input_rule rule)
{
    dc_tap tap = { .layer = reader->layer,
                   .op = DC_OP_QUANTIZE,
                   .width = input.n_parts * dc_n_scales(&rule.rounding, dc_tap_part_width(&input)),
                   .n_parts = input.n_parts,
                   .dtype = DC_FP32,
                   .roles = input.roles & DC_ROLE_BY_SLOT,
                   .inputs = { reader->inputs[0], -1 },
                   .past = -1,
                   .quantize = { rule.rounding, true, rule.scale == DC_INPUT_BY_BATCH } };
    if (rule.scale != DC_INPUT_FIXED) {
        tap.name = dc_format("%s_input_scale", reader->name);
        tap.inputs[1] = dc_graph_add(graph, tap);
        free(tap.name);
    }
    tap.name = dc_format("%s_input", reader->name);
    tap.width = input.width;
    tap.dtype = -1;
    tap.shard = input.shard == DC_SHARD_SUMMED ? DC_SHARD_AS_SUMMED : input.shard;
    tap.heads = input.heads;
    tap.quantize.finds_scales = tap.quantize.is_of_batch = false;
    int index = dc_graph_add(graph, tap);
    free(tap.name);
    return index;
}

/* Matmuls share a rounded input where they ask for the same one. */
static void round_inputs(dc_model *model)
{
    dc_graph old = model->graph, *graph = &model->graph;
    int *places = dc_alloc(old.taps.n, sizeof *places);
    struct {
        int tap;
        dc_input_rule rule;
    } *rounded = dc_alloc(old.taps.n, sizeof *rounded); /* by input; the latest */
    *graph = (dc_graph){ 0 };
    for (int i = 0; i < old.taps.n; i++) {
        dc_tap tap = old.taps.at[i];
        int x = tap.inputs[0];
        dc_input_rule rule = rule_of(&model->config, survey_of(&tap));
        dc_tap_renumber(&tap, places);
        if (rule.scale != DC_INPUT_PLAIN) {
            if (!are_same(rounded[x].rule, rule))
                rounded[x].tap = add_rounding(graph, &tap, old.taps.at[x], rule);
            rounded[x].rule = rule;
            tap.inputs[0] = rounded[x].tap;
        }
        places[i] = dc_graph_add(graph, tap);
    }
    free(rounded);
    free(places);
    dc_graph_release(&old);
}

/* A scan's cache holds its inputs, which no engine stores. Returns whether there are scales. */
static bool scale_caches(dc_binder *b)
{
    bool has_scales = false;
    dc_tap *taps = b->model->graph.taps.at;
    for (int i = 0; i < b->model->graph.taps.n; i++) {
        if (taps[i].past < 0 || taps[i].op == DC_OP_SCAN) continue;
        for (int part = 0; part < 2; part++) {
            float scale = dc_bind_cache_scale(b, taps[i].layer, "kv"[part]);
            taps[taps[i].past].cache.scales[part] = scale > 0 ? scale : 1;
            has_scales |= scale > 0;
        }
        float *scales = taps[taps[i].past].cache.scales;
        if (dc_tap_is_latent(&taps[i])) scales[1] = scales[0]; /* a latent is key and value both */
    }
    return has_scales;
}

/* One panel of each expert stands for it. */
static bool stays_packed(const dc_tap *tap)
{
    dc_weights w = dc_tap_is_routed(tap)
                       ? dc_weights_join(tap->weight.parts, tap->matmul.n_experts, DC_PANEL)
                       : tap->weight;
    return dc_packer_plan(&(dc_packed){ 0 }, &w);
}

static void add_notes(dc_model *model, bool has_cache_scales)
{
    int n_quantised = 0, n_unpacked = 0, n_by_batch = 0, n_unstated = 0;
    for (int i = 0; i < model->graph.taps.n; i++) {
        const dc_tap *tap = &model->graph.taps.at[i];
        survey s = survey_of(tap);
        dc_input_scale scale = rule_of(&model->config, s).scale;
        n_unpacked += s.first && !stays_packed(tap);
        n_quantised += s.first != NULL;
        n_by_batch += scale == DC_INPUT_BY_BATCH;
        n_unstated += s.first && s.first->format == DC_SCALED_FP8 && scale == DC_INPUT_PLAIN &&
                      !model->config.quantization.is_stated;
    }
    if (!n_quantised && model->config.quantization.is_stated)
        DC_PUSH(model->notes,
                dc_strdup("config.json has a quantization_config, but no matrix is quantised"));
    if (n_unpacked)
        DC_PUSH(model->notes,
                dc_format("%d matrices join columns of several formats, so they are held "
                          "dequantised, and all their columns read one input",
                          n_unpacked));
    if (n_by_batch)
        DC_PUSH(
            model->notes,
            dc_strdup("the checkpoint asks for one activation scale over the whole batch, which "
                      "cannot be invariant: `tuned` does that, and `invariant` gives each row "
                      "its own"));
    if (n_unstated)
        DC_PUSH(model->notes, dc_strdup("the weights are fp8, but config.json has no "
                                        "quantization_config, so activations are not quantised"));
    if (has_cache_scales)
        DC_PUSH(model->notes, dc_strdup("the checkpoint has scales for an fp8 cache, which only "
                                        "`kv_dtype: fp8` uses"));
}

void dc_bind_roundings(dc_binder *b)
{
    bool has_cache_scales = scale_caches(b);
    if (b->status != DC_OK) return;
    add_notes(b->model, has_cache_scales);
    round_inputs(b->model);
}
