#include "harness/diagnose/op_dump.h"

#include "base/safetensors.h"

enum { MAX_WEIGHTS = 1 << 26 }; /* elements */

typedef struct {
    DC_LIST(dc_stored_tensor) tensors;
    DC_LIST(float *) owned;
} bundle;

static void add_dump(bundle *b, const char *name, const dc_dump_record *p)
{
    if (!p) return;
    bool is_row = p->rows == 1 && !dc_streq(name, "keys") && !dc_streq(name, "values");
    DC_PUSH(b->tensors, (dc_stored_tensor){ (char *)name,
                                            p->element_size == sizeof(double) ? "F64" : "F32",
                                            is_row ? 1 : 2,
                                            { is_row ? p->width : p->rows, p->width },
                                            p + 1,
                                            (size_t)p->rows * p->width * p->element_size });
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

void dc_op_dump_encode(dc_finding *f, const dc_model *model, const dc_run *run, const char *topic,
                       const dc_run *other)
{
    const dc_recording *recording = run->outcome.recording;
    const dc_tap *taps = model->graph.taps.at, *tap = &taps[f->place.tap];
    const dc_dump_record *first = dc_recording_dump(recording, topic, "output");
    if (!first) return;
    bundle b = { 0 };
    for (const dc_dump_record *d = first; d && dc_streq(d->topic, topic);
         d = dc_recording_next(recording, DC_RECORD_DUMP, d))
        add_dump(&b, d->name, d);
    if (other) {
        add_dump(&b, "other_output",
                 dc_recording_dump(other->outcome.recording, "focus", "output"));
        add_dump(&b, "other_bound", dc_recording_dump(other->outcome.recording, "focus", "bound"));
    }
    dc_dtype dtype = run->settings.engine.dtype;
    if (tap->op == DC_OP_MATMUL || tap->op == DC_OP_NORM) {
        const dc_dump_record *experts =
            dc_tap_is_routed(tap) ? dc_recording_dump(recording, topic, taps[tap->inputs[1]].name)
                                  : NULL;
        add_weights(&b, "weight", &tap->weight, tap, experts ? (const float *)(experts + 1) : NULL,
                    dtype);
        add_weights(&b, "bias", &tap->bias, tap, NULL, dtype);
    }
    json_t *metadata = json_pack(
        "{ss ss so ss ss}", "tensor", tap->name, "op", dc_op_names[f->place.op], "position",
        json_sprintf("%d", f->place.position), "dtype", dc_dtype_names[dtype], "run", run->id);
    dc_safetensors_encode(&f->op_dump, b.tensors.at, b.tensors.n, metadata);
    json_decref(metadata);
    for (int i = 0; i < b.owned.n; i++)
        free(b.owned.at[i]);
    free(b.owned.at);
    free(b.tensors.at);
}
