#include "harness/recording/trace.h"

#include "graph/names.h"
#include "harness/scenario/settings.h"
#include "kernels/fingerprint.h"
#include "kernels/formats.h"

#include <float.h>
#include <limits.h>
#include <string.h>

enum { ELEMENTS_BETWEEN_DROPS = 1 << 22 };

static bool is_integer(const dc_stored_tensor *t)
{
    return dc_streq(t->type, "I32") || dc_streq(t->type, "I64");
}

static int64_t integer_at(const dc_stored_tensor *t, size_t i)
{
    int32_t narrow;
    int64_t wide;
    if (dc_streq(t->type, "I64"))
        return *(int64_t *)memcpy(&wide, (const char *)t->bytes + i * sizeof wide, sizeof wide);
    return *(int32_t *)memcpy(&narrow, (const char *)t->bytes + i * sizeof narrow, sizeof narrow);
}

static const dc_stored_tensor *tensor_named(const dc_trace *trace, const char *name,
                                            const char *suffix)
{
    for (const dc_stored_tensor *t = trace->file.tensors.at;
         t && t < trace->file.tensors.at + trace->file.tensors.n; t++)
        if (dc_starts_with(t->name, name) && dc_streq(t->name + strlen(name), suffix)) return t;
    return NULL;
}

static dc_status read_tokens(dc_trace *trace, dc_error *err)
{
    const dc_stored_tensor *t = tensor_named(trace, "tokens", "");
    if (!t || !is_integer(t) || t->n_dims != 1 || t->shape[0] < 1 || t->shape[0] > 1 << 26)
        return dc_fail(err, "it needs 'tokens', a vector of I32 or I64");
    for (int i = 0; i < t->shape[0]; i++) {
        if (integer_at(t, i) < 0 || integer_at(t, i) > INT_MAX)
            return dc_fail(err, "token %d is %lld", i, (long long)integer_at(t, i));
        DC_PUSH(trace->track.tokens, (int)integer_at(t, i));
    }
    return DC_OK;
}

static dc_status check_positions(const dc_trace_tap *tap, int n_tokens, dc_error *err)
{
    const dc_stored_tensor *p = tap->positions;
    long long n_rows = tap->rows->shape[0];
    if (!p)
        return n_rows == n_tokens
                   ? DC_OK
                   : dc_fail(err, "has %lld rows for %d tokens, and no '%s.positions'", n_rows,
                             n_tokens, tap->rows->name);
    if (!is_integer(p) || p->n_dims != 1 || p->shape[0] != n_rows)
        return dc_fail(err, "needs an integer position for each of its %lld rows", n_rows);
    for (int64_t i = 0, previous = -1; i < n_rows; previous = integer_at(p, i++))
        if (integer_at(p, i) <= previous || integer_at(p, i) >= n_tokens)
            return dc_fail(err, "needs positions that ascend from 0 to %d at most", n_tokens - 1);
    return DC_OK;
}

static double width_of(const dc_stored_tensor *t)
{
    double width = t->n_dims > 0;
    for (int d = 1; d < t->n_dims; d++)
        width *= (double)t->shape[d];
    return width;
}

static dc_status check_tap(const dc_trace_tap *tap, int n_tokens, dc_error *err)
{
    if (dc_format_by_stored_name(tap->rows->type) < 0 && !is_integer(tap->rows))
        return dc_fail(err, "is %s; it can be F32, F16, BF16, F8_E4M3, F8_E5M2, I32 or I64",
                       tap->rows->type);
    if (width_of(tap->rows) < 1 || width_of(tap->rows) > 1 << 26)
        return dc_fail(err, "must be [rows, width]");
    return check_positions(tap, n_tokens, err);
}

/* `places` has each name's place in the stated order, or is NULL. */
static int by_execution(const void *left, const void *right, void *places)
{
    const char *a = ((const dc_trace_tap *)left)->rows->name,
               *b = ((const dc_trace_tap *)right)->rows->name;
    if (!places) return dc_tap_names_compare(a, b);
    return (int)(json_integer_value(json_object_get(places, a)) -
                 json_integer_value(json_object_get(places, b)));
}

/* A stated order is used if it has all the taps. */
static dc_status sort_taps(bool *is_stated, dc_trace *trace, int n, dc_error *err)
{
    const json_t *text = dc_json_at(trace->file.metadata, "order");
    json_t *order = json_loads(dc_json_string(trace->file.metadata, "order"), 0, NULL),
           *places = json_object(), *name;
    bool is_valid = !text || json_is_array(order);
    size_t place;
    json_array_foreach (order, place, name)
        is_valid &= json_is_string(name) &&
                    !json_object_set_new(places, json_string_value(name), json_integer((int)place));
    *is_stated = true;
    for (int i = 0; i < n; i++)
        *is_stated &= json_object_get(places, trace->taps[i].rows->name) != NULL;
    qsort_r(trace->taps, n, sizeof *trace->taps, by_execution, *is_stated ? places : NULL);
    json_decref(places);
    json_decref(order);
    return is_valid ? DC_OK : dc_fail(err, "its order must be a JSON array of names");
}

/* An engine cannot have computed in a wider type than it stores, but none computes in fp8. */
static void narrow_types(dc_track *track, const dc_tap *tap)
{
    bool is_cache = tap->roles & DC_ROLE_CACHE, is_fp8 = dc_format_is_fp8(tap->dtype);
    if (is_cache && is_fp8) track->kv_dtype = DC_MAX(track->kv_dtype, tap->dtype);
    if (!is_cache && !is_fp8) track->dtype = DC_MAX((int)track->dtype, tap->dtype);
}

static void make_graph(dc_trace *trace, int n_taps, bool is_order_stated)
{
    int widest = 1;
    for (int i = 0; i < n_taps; i++) {
        const dc_stored_tensor *rows = trace->taps[i].rows;
        dc_tap tap;
        trace->track.is_order_assumed |= !dc_tap_of_name(&tap, rows->name) && !is_order_stated;
        tap.width = (int)width_of(rows);
        tap.dtype = DC_MAX(dc_format_by_stored_name(rows->type), DC_FP32);
        narrow_types(&trace->track, &tap);
        widest = DC_MAX(widest, tap.width);
        dc_graph_add(&trace->graph, tap);
    }
    trace->row = dc_alloc(widest, sizeof *trace->row);
    trace->keys = dc_alloc(widest, sizeof *trace->keys);
    for (int i = 0; i < widest; i++)
        trace->keys[i] = dc_fingerprint_key(i);
}

static dc_status read_taps(dc_trace *trace, dc_error *err)
{
    int n = 0;
    trace->taps = dc_alloc(trace->file.tensors.n, sizeof *trace->taps);
    for (int i = 0; i < trace->file.tensors.n; i++) {
        const dc_stored_tensor *t = &trace->file.tensors.at[i];
        if (dc_streq(t->name, "tokens") || dc_ends_with(t->name, ".positions")) continue;
        dc_trace_tap tap = { t, tensor_named(trace, t->name, ".positions") };
        if (check_tap(&tap, trace->track.tokens.n, err) != DC_OK)
            return dc_fail(err, "'%s' %s", t->name, err->message);
        if (t->shape[0] > 0) trace->taps[n++] = tap;
    }
    bool is_order_stated;
    DC_TRY(sort_taps(&is_order_stated, trace, n, err));
    make_graph(trace, n, is_order_stated);
    return DC_OK;
}

static dc_status read_generate(dc_trace *trace, const char *text, dc_error *err)
{
    dc_settings settings = dc_settings_default();
    json_t *json = json_loads(text, 0, NULL);
    dc_status st = json ? dc_settings_read_json(&settings, "generate", json, "its metadata", err)
                        : dc_fail(err, "its generate must be a JSON object");
    json_decref(json);
    trace->generate = settings.generate;
    trace->track.generate = &trace->generate;
    return st;
}

static dc_status read_types(dc_track *track, const json_t *metadata, dc_error *err)
{
    int dtype = dc_dtype_by_name(dc_json_string(metadata, "dtype"));
    if (dtype < 0 && dc_json_at(metadata, "dtype"))
        return dc_fail(err, "its dtype must be fp32, fp16 or bf16");
    track->dtype = DC_MAX(dtype, DC_FP32);
    track->kv_dtype = dc_format_by_name(dc_json_string(metadata, "kv_dtype"));
    if (track->kv_dtype < 0 && dc_json_at(metadata, "kv_dtype"))
        return dc_fail(err, "its kv_dtype must be fp32, fp16, bf16, fp8_e4m3 or fp8_e5m2");
    track->has_int8_inputs = dc_streq(dc_json_string(metadata, "matmul_inputs"), "int8");
    if (!track->has_int8_inputs && dc_json_at(metadata, "matmul_inputs"))
        return dc_fail(err, "its matmul_inputs must be int8");
    char *rest;
    track->kv_scale = strtod(
        dc_json_at(metadata, "kv_scale") ? dc_json_string(metadata, "kv_scale") : "1", &rest);
    if (*rest || !(track->kv_scale >= FLT_MIN && track->kv_scale <= FLT_MAX))
        return dc_fail(err, "its kv_scale must be a number above 0");
    return DC_OK;
}

static dc_status read_metadata(dc_trace *trace, dc_error *err)
{
    const json_t *metadata = trace->file.metadata;
    long format = strtol(dc_json_string(metadata, "detcheck_trace"), NULL, 10),
         n_prompt = strtol(dc_json_string(metadata, "prompt_tokens"), NULL, 10);
    if (format < 1)
        return dc_fail(err, "this is not a trace: its metadata lack \"detcheck_trace\": \"1\"");
    if (format > DC_TRACE_FORMAT)
        return dc_fail(err, "this trace has a newer format than this detcheck reads");
    DC_TRY(read_types(&trace->track, metadata, err));
    trace->track.n_prompt = n_prompt > 0 && n_prompt <= INT_MAX ? (int)n_prompt : 0;
    long head_dim = strtol(dc_json_string(metadata, "head_dim"), NULL, 10);
    trace->track.head_dim = head_dim > 0 && head_dim <= INT_MAX ? (int)head_dim : 0;
    trace->track.buffers = json_string_value(dc_json_at(metadata, "buffers"));
    trace->track.is_recomputed = dc_json_at(metadata, "recomputed");
    long from = strtol(dc_json_string(metadata, "recomputed_from"), NULL, 10);
    trace->track.recomputed_from = from > 0 && from <= INT_MAX ? (int)from : trace->track.n_prompt;

    /* Another engine's sampler is not ours, whatever it says of its settings. */
    bool is_ours = dc_starts_with(dc_json_string(metadata, "engine"), "detcheck ");
    const char *generate = dc_json_string(metadata, "generate");
    return is_ours && *generate ? read_generate(trace, generate, err) : DC_OK;
}

static dc_status read_all(dc_trace *trace, dc_error *err)
{
    DC_TRY(read_metadata(trace, err));
    DC_TRY(read_tokens(trace, err));
    DC_TRY(read_taps(trace, err));
    trace->track.is_dtype_assumed =
        trace->track.dtype == DC_FP32 && !dc_json_at(trace->file.metadata, "dtype");
    if (trace->track.n_prompt > trace->track.tokens.n)
        return dc_fail(err, "its prompt_tokens are more than its %d tokens", trace->track.tokens.n);
    return DC_OK;
}

/* -1 if the tap lacks that position. */
static int64_t row_of(const dc_trace_tap *tap, int position)
{
    int64_t row = tap->positions ? 0 : position, n_rows = tap->rows->shape[0];
    for (int64_t end = n_rows; tap->positions && row < end;) {
        int64_t middle = (row + end) / 2;
        if (integer_at(tap->positions, middle) < position)
            row = middle + 1;
        else
            end = middle;
    }
    bool is_there = row >= 0 && row < n_rows &&
                    (!tap->positions || integer_at(tap->positions, row) == position);
    return is_there ? row : -1;
}

/* Above 2^24, integers can differ where their floats do not, so the rest counts too. */
static uint64_t read_integers(dc_trace *trace, const dc_stored_tensor *rows, int64_t first,
                              int width)
{
    uint64_t rest = 0;
    for (int i = 0; i < width; i++) {
        int64_t value = integer_at(rows, first + i);
        trace->row[i] = (float)value;
        if (fabsf(trace->row[i]) >= 0x1p24f) rest += dc_random_at(trace->keys[i], value);
    }
    return rest;
}

static void read_fp8(dc_trace *trace, const dc_tap *tap, const uint8_t *elements)
{
    for (int i = 0; i < tap->width; i++)
        trace->row[i] = dc_formats[tap->dtype].decode(elements + i) * (float)trace->track.kv_scale;
}

static dc_row read_site(const dc_track *track, dc_site site)
{
    dc_trace *trace = track->source;
    const dc_stored_tensor *rows = trace->taps[site.tap].rows;
    const dc_tap *tap = &trace->graph.taps.at[site.tap];
    int64_t index = row_of(&trace->taps[site.tap], site.position);
    dc_row row = { .is_recorded = index >= 0, .n_versions = 1 };
    if (!row.is_recorded) return row;
    if (is_integer(rows))
        row.fingerprint = read_integers(trace, rows, index * tap->width, tap->width);
    else if (dc_format_is_fp8(tap->dtype))
        read_fp8(trace, tap, (const uint8_t *)rows->bytes + index * tap->width);
    else
        dc_weights_column(trace->row, DC_FP32,
                          &(dc_weights){ rows->bytes, tap->dtype, (int)rows->shape[0], tap->width,
                                         tap->width, 1 },
                          (int)index);
    for (int i = 0; i < tap->width; i++)
        row.fingerprint += dc_bits(trace->row[i]) * trace->keys[i];
    row.values = trace->row;
    trace->n_read += tap->width;
    if (trace->n_read > ELEMENTS_BETWEEN_DROPS) {
        dc_file_drop_pages(&trace->file.mapping);
        trace->n_read = 0;
    }
    return row;
}

dc_status dc_trace_open(dc_trace *out, const char *path, dc_error *err)
{
    *out = (dc_trace){
        .track = { .graph = &out->graph, .is_whole = true, .read = read_site, .source = out }
    };
    DC_TRY(dc_safetensors_open(&out->file, path, err));
    return read_all(out, err) == DC_OK ? DC_OK : dc_fail(err, "%s: %s", path, err->message);
}

void dc_trace_close(dc_trace *trace)
{
    dc_safetensors_close(&trace->file);
    dc_graph_release(&trace->graph);
    free(trace->track.tokens.at);
    free(trace->taps);
    free(trace->row);
    free(trace->keys);
    *trace = (dc_trace){ 0 };
}
