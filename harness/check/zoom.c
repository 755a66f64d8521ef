#include "harness/check/zoom.h"

#include "kernels/fingerprint.h"

enum { MAX_LISTED = 8 };

dc_zoom dc_zoom_of(const dc_session *s, const dc_contrast *c, json_t *finding)
{
    dc_zoom zoom = { finding, { c->a, c->b }, c->site };
    for (int side = 0; side < 2 && c->site.tap >= 0; side++)
        zoom.cells[side] = dc_track_cell(dc_output_track(s, zoom.sides[side]), c->site);
    return zoom;
}

/* The number of steps from zero to `x` among the values of `dtype`. */
static long long ordinal(float x, dc_dtype dtype)
{
    uint32_t bits = dtype == DC_FP32
                        ? dc_bits(x)
                        : (uint32_t)(dtype == DC_BF16 ? dc_to_bf16(x) : dc_to_fp16(x)) << 16;
    long long steps = (bits & 0x7fffffff) >> (dtype == DC_FP32 ? 0 : 16);
    return bits >> 31 ? -steps : steps;
}

static json_t *bits_of(float x, dc_dtype dtype)
{
    if (dtype == DC_FP32) return json_sprintf("0x%08x", dc_bits(x));
    return json_sprintf("0x%04x", dtype == DC_BF16 ? dc_to_bf16(x) : dc_to_fp16(x));
}

static json_t *describe_elements(const float *a, const float *b, int width, dc_dtype dtype)
{
    json_t *listed = json_array();
    long long max_ulps = 0;
    double max_gap = 0, squares = 0;
    int n_differing = 0;
    for (int i = 0; i < width; i++) {
        squares += (double)a[i] * a[i];
        if (dc_bits(a[i]) == dc_bits(b[i])) continue;
        long long ulps = llabs(ordinal(a[i], dtype) - ordinal(b[i], dtype));
        double gap = fabs((double)a[i] - b[i]);
        max_ulps = DC_MAX(max_ulps, ulps);
        if (!isnan(max_gap) && !(gap <= max_gap)) max_gap = gap;
        if (n_differing++ >= MAX_LISTED) continue;
        json_array_append_new(listed, json_pack("{si s[oo] s[oo] sI}", "index", i, "values",
                                                dc_json_from_float(a[i]), dc_json_from_float(b[i]),
                                                "bits", bits_of(a[i], dtype), bits_of(b[i], dtype),
                                                "ulps", (json_int_t)ulps));
    }
    return json_pack("{ss si si sI so so so}", "dtype", dc_dtype_names[dtype], "width", width,
                     "differing", n_differing, "max_ulps", (json_int_t)max_ulps, "max_gap",
                     dc_json_from_float((float)max_gap), "rms",
                     dc_json_from_float((float)sqrt(squares / width)), "first", listed);
}

/* How often the model chose another token than the one that it was given. */
static json_t *describe_forced(dc_track track, const dc_ints *forced)
{
    int n_other = 0, first = dc_track_length(track) - forced->n;
    for (int i = 0; i < forced->n; i++) {
        float given = (float)forced->at[i];
        n_other +=
            dc_track_cell(track, (dc_site){ dc_track_taps(track)->n - 1, first + i }).fingerprint !=
            dc_fingerprint(&given, 1);
    }
    return json_pack("{si si}", "tokens", forced->n, "differing", n_other);
}

/* The caller frees the row. NULL, with a note, if the replay fails or does not repeat the run. */
static float *replay(dc_session *s, const dc_zoom *zoom, int side)
{
    dc_output output = zoom->sides[side];
    int width = s->subject->model->taps.at[zoom->site.tap].width,
        request = dc_output_track(s, output).request;
    dc_job job = dc_session_job(s, output.run, output.pass + 1);
    dc_ints forced = { 0 };
    if (side == 1 && !output.run->scored && dc_json_at(zoom->finding, "token")) {
        const json_t *ids = dc_json_at(dc_output_json(s, zoom->sides[0]), "output_ids");
        forced = dc_json_to_ints(ids);
        job.requests.at[output.prompt].forced = dc_json_to_ints(ids);
    }
    job.probe = (dc_probe){ zoom->site.tap, zoom->cells[side].step, zoom->cells[side].place,
                            .then_stop = !forced.n };

    dc_outcome outcome;
    dc_error err = { "it computed other values this time" };
    float *row = dc_alloc(width, sizeof *row);
    bool repeated =
        dc_session_run(&outcome, s, &job, "zooming in on", output.run->id, &err) == DC_OK;
    for (int i = 0; repeated && i < width; i++)
        row[i] = dc_from_bits(
            (uint32_t)json_integer_value(json_array_get(dc_json_at(outcome.json, "row"), i)));
    repeated = repeated && dc_fingerprint(row, width) == zoom->cells[side].fingerprint;
    if (repeated && forced.n)
        json_object_set_new(zoom->finding, "forced",
                            describe_forced((dc_track){ outcome.recording, request }, &forced));
    dc_outcome_release(&outcome);
    free(forced.at);
    if (repeated) return row;
    dc_session_note(s, "a replay of %s could not show the differing elements: %s", output.run->id,
                    err.message);
    free(row);
    return NULL;
}

void dc_zoom_in(dc_session *s, const dc_zoom *zoom)
{
    if (zoom->site.tap < 0) return;
    const dc_model *model = s->subject->model;
    const dc_tap *tap = &model->taps.at[zoom->site.tap];
    const dc_engine_settings *first = &zoom->sides[0].run->settings->engine,
                             *second = &zoom->sides[1].run->settings->engine;
    float *a = replay(s, zoom, 0), *b = a ? replay(s, zoom, 1) : NULL;
    if (b) {
        bool is_narrow = first->dtype == second->dtype && tap->kind <= DC_TAP_LOGITS &&
                         tap->kind != DC_TAP_ROUTER_EXPERTS;
        json_t *elements = describe_elements(a, b, tap->width, is_narrow ? first->dtype : DC_FP32);
        int column = dc_json_int(json_array_get(dc_json_at(elements, "first"), 0), "index");
        dc_sharding sharding =
            dc_sharding_of(&model->config, second->tp, dc_engine_numerics(second));
        json_object_set_new(zoom->finding, "elements", elements);
        if (!dc_shard_of(&sharding, tap, 0).replicated || !dc_json_at(zoom->finding, "rank"))
            json_object_set_new(zoom->finding, "rank",
                                json_integer(dc_shard_owner(&sharding, tap, column)));
    }
    free(a);
    free(b);
}
