#include "harness/diagnose/exhibit.h"

#include "harness/run/parcels.h"

enum { MAX_WEIGHTS = 1 << 26 }; /* elements */

typedef struct {
    DC_LIST(dc_stored_tensor) tensors;
    DC_LIST(float *) owned;
} bundle;

static void add_parcel(bundle *b, const char *name, const dc_parcel *p)
{
    if (!p) return;
    bool is_row = p->rows == 1 && !dc_streq(name, "keys") && !dc_streq(name, "values");
    DC_PUSH(b->tensors, (dc_stored_tensor){ (char *)name,
                                            p->element_size == sizeof(double) ? "F64" : "F32",
                                            is_row ? 1 : 2,
                                            { is_row ? p->width : p->rows, p->width },
                                            dc_parcel_elements(p),
                                            dc_parcel_size(p) });
}

/* The columns that the row met: of each chosen expert in turn, or all. Rounded as the engine has
 * them. */
static void add_weights(bundle *b, const char *name, const dc_weights *w, const dc_tap *tap,
                        const float *experts, dc_dtype dtype)
{
    size_t n = experts ? tap->width : w->n, each = dc_tap_part_width(tap);
    if (!w->bytes || n * w->k > MAX_WEIGHTS) return;
    float *values = dc_alloc(n * w->k, sizeof *values);
    for (size_t i = 0; i < n; i++)
        dc_weights_column(values + i * w->k, DC_FP32, w,
                          (int)(experts ? (size_t)experts[i / each] * each + i % each : i));
    for (size_t i = 0; i < n * w->k; i++)
        values[i] = dc_round(values[i], dtype);
    DC_PUSH(b->owned, values);
    DC_PUSH(b->tensors, (dc_stored_tensor){ (char *)name,
                                            "F32",
                                            w->k > 1 ? 2 : 1,
                                            { (int64_t)n, w->k },
                                            values,
                                            n * w->k * sizeof *values });
}

static void add_parameters(bundle *b, const dc_model *model, int index, const dc_mapping *parcels,
                           const char *subject, dc_dtype dtype)
{
    const dc_tap *tap = &model->graph.taps.at[index];
    if (tap->op != DC_OP_MATMUL && tap->op != DC_OP_NORM) return;
    const dc_parcel *experts =
        dc_tap_is_routed(tap)
            ? dc_parcel_find(parcels, subject, model->graph.taps.at[tap->inputs[1]].name)
            : NULL;
    add_weights(b, "weight", &tap->weight, tap, experts ? dc_parcel_elements(experts) : NULL,
                dtype);
    add_weights(b, "bias", &tap->bias, tap, NULL, dtype);
}

void dc_exhibit_encode(dc_text *out, const dc_session *s, const json_t *finding, const dc_run *run,
                       const dc_outcome *outcome, const char *subject, const dc_outcome *other)
{
    const dc_model *model = s->subject->model;
    const dc_parcel *first = dc_parcel_find(&outcome->parcels, subject, "output");
    if (!first) return;
    bundle b = { 0 };
    for (const dc_parcel *p = first; p && dc_streq(p->subject, subject);
         p = dc_parcel_next(&outcome->parcels, p))
        add_parcel(&b, p->name, p);
    if (other) {
        add_parcel(&b, "other_output", dc_parcel_find(&other->parcels, "focus", "output"));
        add_parcel(&b, "other_bound", dc_parcel_find(&other->parcels, "focus", "bound"));
    }
    dc_dtype dtype = run->settings->engine.dtype;
    const char *tensor = dc_json_string(finding, "tensor");
    add_parameters(&b, model, dc_graph_find(&model->graph, tensor), &outcome->parcels, subject,
                   dtype);
    json_t *metadata =
        json_pack("{ss ss so ss ss}", "tensor", tensor, "op", dc_json_string(finding, "op"),
                  "position", json_sprintf("%d", dc_json_int(finding, "position")), "dtype",
                  dc_dtype_names[dtype], "run", run->id);
    dc_safetensors_encode(out, b.tensors.at, b.tensors.n, metadata);
    json_decref(metadata);
    for (int i = 0; i < b.owned.n; i++)
        free(b.owned.at[i]);
    free(b.owned.at);
    free(b.tensors.at);
}
