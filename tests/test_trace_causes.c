/* What `diff` makes of fp8, of rounded RoPE frequencies, and of attention and routers without a
 * model. Most traces here are our own engine's, edited to be another's. */
#include "audit/recompute.h"
#include "harness/recording/trace.h"
#include "tests/live.h"
#include "tests/verdicts.h"

#include <math.h>

#define MODEL " --model builtin:tiny-llama"

/* A trace in memory. */
typedef struct {
    DC_LIST(dc_stored_tensor) tensors;
    json_t *metadata;
} draft;

static draft new_draft(const int *tokens, int n)
{
    draft d = { .metadata = kept_json(json_pack("{ss}", "detcheck_trace", "1")) };
    DC_PUSH(d.tensors, (dc_stored_tensor){ "tokens",
                                           "I32",
                                           1,
                                           { n },
                                           kept(dc_memdup(tokens, n, sizeof *tokens)),
                                           n * sizeof *tokens });
    return d;
}

static void declare(draft *d, const char *key, const char *value)
{
    if (value) json_object_set_new(d->metadata, key, json_string(value));
}

static void add_tap(draft *d, const char *name, int width, const float *values)
{
    int64_t n = d->tensors.at[0].shape[0];
    DC_PUSH(d->tensors, (dc_stored_tensor){ kept(dc_strdup(name)),
                                            "F32",
                                            2,
                                            { n, width },
                                            kept(dc_memdup(values, n * width, sizeof *values)),
                                            n * width * sizeof *values });
}

/* Our engine's prompt, in every tap of the layers that starts with `prefix`. */
static draft ours(const char *engine, const char *prefix)
{
    trace("ours", FORMAT("--set generate.max_tokens=1 --set 'engine=%s'", engine));
    dc_trace t;
    OK(dc_trace_open(&t, "ours/0000.safetensors", &err));
    draft d = new_draft(t.track.tokens.at, t.track.tokens.n);
    declare(&d, "dtype", dc_dtype_names[t.track.dtype]);
    for (int i = 0; i < t.graph.taps.n; i++) {
        const dc_tap *tap = &t.graph.taps.at[i];
        if (tap->layer < 0 || !dc_starts_with(tap->name, prefix)) continue;
        float *rows = (float *)kept(dc_alloc((size_t)t.track.tokens.n * tap->width, sizeof *rows));
        for (int position = 0; position < t.track.tokens.n; position++)
            memcpy(rows + (size_t)position * tap->width,
                   dc_track_row(&t.track, (dc_site){ i, position }).values,
                   tap->width * sizeof *rows);
        add_tap(&d, tap->name, tap->width, rows);
    }
    dc_trace_close(&t);
    return d;
}

static dc_stored_tensor *tensor_of(const draft *d, const char *name)
{
    dc_stored_tensor *t = d->tensors.at;
    while (!dc_streq(t->name, name))
        ck_assert(++t < d->tensors.at + d->tensors.n);
    return t;
}

static void multiply(const draft *d, const char *name, float factor)
{
    const dc_stored_tensor *t = tensor_of(d, name);
    for (size_t i = 0; i < t->size / sizeof(float); i++)
        ((float *)t->bytes)[i] *= factor;
}

static void save(const char *path, draft d)
{
    dc_text file = { 0 };
    dc_safetensors_encode(&file, d.tensors.at, d.tensors.n, d.metadata);
    OK(dc_file_write(path, kept(file.bytes), file.size, &err));
    free(d.tensors.at);
}

/* `tensor` is where `diff a b --allow-rounding` must fail, or NULL if it must pass. */
static command expect_failure_at(const char *tensor, const char *arguments)
{
    command c = diff(FORMAT("a b --allow-rounding%s", arguments));
    EXITS(c, tensor ? 1 : 0);
    if (tensor) ck_assert_str_eq(string_at(first_finding(c), "tensor"), tensor);
    return c;
}

static const struct {
    const char *name;
    uint8_t byte;
    float value;
} fp8_numbers[] = {
    { "fp8", 0x38, 1 },
    { "fp8_e4m3", 0xfe, -448 },
    { "torch.float8_e4m3fn", 1, 0x1p-9f },
    { "E4M3", 0x0f, 0x1.ep-6f },
    { "F8_E4M3", 0x7f, NAN },
    { "fp8_e5m2", 0x7b, 57344 },
    { "e5m2", 0x81, -0x1p-16f },
    { "float8_e5m2", 0x7c, INFINITY },
};

START_TEST(fp8_has_its_usual_names_and_is_no_dtype)
{
    int format = dc_format_by_name(fp8_numbers[_i].name);
    ck_assert(dc_format_is_fp8(format));
    ck_assert_uint_eq(dc_bits(dc_formats[format].decode(&fp8_numbers[_i].byte)),
                      dc_bits(fp8_numbers[_i].value));
    command c = run_scenario(GREEDY, FORMAT("--set engine.dtype=%s", fp8_numbers[_i].name));
    EXITS(c, 2);
    CONTAINS(c.err, "must be fp32, fp16 or bf16");
}
END_TEST

/* Rounds a tap, and leaves it either as bytes or as what those stand for. */
static void quantise(dc_stored_tensor *t, const dc_number_format *format, float scale,
                     bool as_bytes)
{
    float *values = (float *)t->bytes, numbers[256];
    size_t n = t->size / sizeof *values;
    uint8_t *bytes = (uint8_t *)kept(dc_alloc(n, 1));
    for (int byte = 0; byte < 256; byte++)
        numbers[byte] = format->decode(&(uint8_t){ byte }) * scale;
    for (size_t i = 0; i < n; i++) {
        for (int byte = 0; byte < 256; byte++)
            if (fabsf(numbers[byte] - values[i]) < fabsf(numbers[bytes[i]] - values[i]))
                bytes[i] = byte;
        values[i] = numbers[bytes[i]];
    }
    if (as_bytes)
        *t = (dc_stored_tensor){ t->name, format->stored_name,
                                 2,       { t->shape[0], t->shape[1] },
                                 bytes,   n };
}

#define CACHE "layers.1.kv_cache"

static const struct {
    const char *why, *tap;
    int format;
    float scale;
    bool as_bytes;
    const char *kv_dtype, *kv_scale, *bug;
} caches[] = {
    { "declared", CACHE, DC_E4M3, 1, false, "fp8" },
    { "not declared", CACHE, DC_E4M3, 1, false, .bug = CACHE },
    { "declared too fine", CACHE, DC_E5M2, 1, false, "fp8_e4m3", .bug = CACHE },
    { "stored", CACHE, DC_E5M2, 1, true },
    { "stored with a scale", CACHE, DC_E4M3, 0.03f, true, NULL, "0.03" },
    { "with the wrong scale", CACHE, DC_E4M3, 0.03f, true, NULL, "0.035", CACHE },
    { "mostly subnormal", CACHE, DC_E4M3, 100, false, "fp8", "100" },
    { "subnormal for no reason", CACHE, DC_E4M3, 100, false, "fp8", .bug = CACHE },
    { "saturated", CACHE, DC_E4M3, 0.002f, true, NULL, "0.002", CACHE },
    { "another tap, stored", "layers.1.out", DC_E4M3, 1, true },
    { "another tap, under the cache's name", "layers.1.q_rope", DC_E4M3, 1, false, "fp8",
      .bug = "layers.1.q_rope" },
};

START_TEST(fp8_is_rounding_where_a_trace_declares_it)
{
    save("a", ours("{dtype: fp32}", "layers.1."));
    draft d = ours("{dtype: fp32}", "layers.1.");
    quantise(tensor_of(&d, caches[_i].tap), &dc_formats[caches[_i].format], caches[_i].scale,
             caches[_i].as_bytes);
    declare(&d, "kv_dtype", caches[_i].kv_dtype);
    declare(&d, "kv_scale", caches[_i].kv_scale);
    save("b", d);
    command c = expect_failure_at(caches[_i].bug, MODEL);
    ck_assert_msg(count_findings(c, "bug") == (caches[_i].bug != NULL), "%s", caches[_i].why);
    if (!caches[_i].bug) expect_failure_at(NULL, "");
}
END_TEST

static const struct {
    const char *tap;
    float factor;
} behind_fp8[] = { { "layers.0.v", 1.01f },
                   { "layers.1.q_rope", 1.01f },
                   { "layers.1.mlp_out", 1.01f },
                   { "layers.1.attn", 2 } };

START_TEST(an_fp8_cache_excuses_nothing_else)
{
    save("a", ours("{dtype: fp32}", ""));
    draft d = ours("{dtype: fp32}", "");
    declare(&d, "kv_dtype", "fp8");
    multiply(&d, behind_fp8[_i].tap, behind_fp8[_i].factor);
    save("b", d);
    ck_assert_int_eq(count_findings(expect_failure_at(behind_fp8[_i].tap, MODEL), "bug"), 1);
    expect_failure_at(behind_fp8[_i].tap, "");
}
END_TEST

static const char *const bad_metadata[][3] = {
    { "dtype", "fp8", "its dtype must be fp32, fp16 or bf16" },
    { "kv_dtype", "e4", "its kv_dtype must be fp32, fp16, bf16, fp8_e4m3 or fp8_e5m2" },
    { "kv_scale", "0", "its kv_scale must be a number above 0" },
    { "kv_scale", "nan", "its kv_scale must be a number above 0" },
    { "kv_scale", "1, 2", "its kv_scale must be a number above 0" },
};

START_TEST(a_cache_that_cannot_be_is_an_error)
{
    draft d = new_draft((int[]){ 1 }, 1);
    declare(&d, bad_metadata[_i][0], bad_metadata[_i][1]);
    save("a", d);
    command c = diff("a a");
    EXITS(c, 2);
    CONTAINS(c.err, bad_metadata[_i][2]);
}
END_TEST

/* Makes layer 0's q_rope again as transformers does, with every step rounded to `dtype`. */
static void rotate(const draft *d, dc_dtype dtype, dc_dtype frequencies, float factor)
{
    dc_model *model = open_builtin("tiny-llama");
    const dc_tap *tap = &model->graph.taps.at[dc_graph_find(&model->graph, "layers.0.q_rope")];
    const float *x = tensor_of(d, "layers.0.q")->bytes;
    float *y = (float *)tensor_of(d, tap->name)->bytes;
    int n = tap->rope.n_pairs;
    for (int i = 0; i < d->tensors.at[0].shape[0] * tap->width; i++) {
        int position = i / tap->width, column = i % tap->heads.dim;
        float angle =
            (float)position * factor *
            dc_round((float)dc_rope_frequency(&tap->rope, 0, column % n).value, frequencies);
        y[i] = dc_round(
            dc_round(x[i] * dc_round(cosf(angle), dtype), dtype) +
                dc_round((column < n ? -x[i + n] : x[i - n]) * dc_round(sinf(angle), dtype), dtype),
            dtype);
    }
    dc_model_free(model);
}

static const struct {
    dc_dtype dtype, frequencies;
    float factor;
    const char *class, *named;
} ropes[] = {
    { DC_BF16, DC_FP32, 1, "reordering" },  { DC_FP16, DC_FP32, 1, "reordering" },
    { DC_BF16, DC_BF16, 1, "bug", "bf16" }, { DC_FP16, DC_FP16, 1, "bug", "fp16" },
    { DC_FP32, DC_FP16, 1, "bug", "fp16" }, { DC_FP32, DC_BF16, 1, "bug", "bf16" },
    { DC_FP32, DC_FP32, 1.001f, "bug" },    { DC_BF16, DC_FP32, 1.1f, "bug" },
};

START_TEST(rounded_frequencies_are_named_even_inside_the_envelope)
{
    const char *engine = FORMAT("{dtype: %s}", dc_dtype_names[ropes[_i].dtype]);
    save("a", ours(engine, "layers.0.q"));
    draft d = ours(engine, "layers.0.q");
    rotate(&d, ropes[_i].dtype, ropes[_i].frequencies, ropes[_i].factor);
    save("b", d);
    command c = diff("a b" MODEL);
    const json_t *f = first_finding(c);
    ck_assert_str_eq(string_at(f, "class"), ropes[_i].class);
    ck_assert_str_eq(string_at(f, "tensor"), "layers.0.q_rope");
    ck_assert_str_eq(dc_json_string(f, "violation.frequencies"),
                     ropes[_i].named ? ropes[_i].named : "");
    if (ropes[_i].named)
        CONTAINS(c.out, FORMAT("inv_freq that was rounded to %s", ropes[_i].named));
    if (ropes[_i].named && ropes[_i].dtype == DC_BF16)
        CONTAINS(c.out, "bug in b: RoPE's frequencies were rounded to bf16");
}
END_TEST

#define BUFFER(name, type, hash) \
    "{\"" name "\": {\"exact_in\": \"" type "\", \"sha256\": \"" hash "\"}}"

static const struct {
    const char *a, *b, *hint;
    int status;
} buffers[] = {
    { BUFFER("r.inv_freq", "fp32", "1"), BUFFER("r.inv_freq", "bf16", "2"),
      "r.inv_freq was rounded to bf16 in b", 1 },
    { BUFFER("r.inv_freq", "fp16", "1"), BUFFER("r.inv_freq", "fp32", "2"),
      "r.inv_freq was rounded to fp16 in a", 1 },
    { BUFFER("bias", "fp32", "1"), BUFFER("bias", "bf16", "2"), "bias has other values" },
    { BUFFER("r.inv_freq", "bf16", "1"), BUFFER("r.inv_freq", "bf16", "1") },
    { BUFFER("r.inv_freq", "fp32", "1"), "[not JSON" },
};

START_TEST(a_buffer_that_differs_is_named)
{
    for (int side = 0; side < 2; side++) {
        draft d = new_draft((int[]){ 1 }, 1);
        add_tap(&d, "x", 2, (float[]){ 1, side ? 1 + 0x1p-23f : 1 });
        declare(&d, "buffers", side ? buffers[_i].b : buffers[_i].a);
        save(side ? "b" : "a", d);
    }
    command c = diff("a b --allow-rounding");
    EXITS(c, buffers[_i].status);
    ck_assert_int_eq(json_array_size(dc_json_at(first_finding(c), "hints")),
                     buffers[_i].hint != NULL);
    if (buffers[_i].hint) CONTAINS(c.out, buffers[_i].hint);
}
END_TEST

/* Two keys have scores near 1,000 and values of 1 and -1. `first` is the weight of the first. */
static void save_sharp_attention(const char *path, const char *head_dim, float first)
{
    draft d = new_draft((int[]){ 1, 2 }, 2);
    add_tap(&d, "layers.0.q", 4, (float[]){ 40, 0, 0, 0, 40, 0, 0, 0 });
    add_tap(&d, "layers.0.k", 4, (float[]){ 50, 1, 0, 0, 50, 0, 1, 0 });
    add_tap(&d, "layers.0.v", 4, (float[]){ 1, 1, 1, 1, -1, -1, 1, 1 });
    add_tap(&d, "layers.0.attn", 4, (float[]){ 1, 1, 1, 1, 2 * first - 1, 2 * first - 1, 1, 1 });
    declare(&d, "dtype", "bf16");
    declare(&d, "head_dim", head_dim);
    save(path, d);
}

static const struct {
    const char *head_dim;
    float weight;
    bool jumps;
} softmaxes[] = { { "4", 0.9f }, { NULL, 0.9f, true }, { "3", 0.9f, true }, { "4", 1.5f, true } };

START_TEST(a_jump_is_excused_if_rounding_the_scores_explains_it)
{
    save_sharp_attention("a", softmaxes[_i].head_dim, 0.5f);
    save_sharp_attention("b", NULL, softmaxes[_i].weight);
    expect_failure_at(softmaxes[_i].jumps ? "layers.0.attn" : NULL, "");
}
END_TEST

/* 5% is under 8 times the noise of three layers in bf16. */
START_TEST(attention_of_another_kind_is_found_where_it_makes_no_jump)
{
    bool is_shared = _i;
    for (int side = 0; side < 2; side++) {
        draft d = ours(side ? "{dtype: bf16}" : "{dtype: fp32}", "");
        declare(&d, "head_dim", "16");
        if (side || is_shared) multiply(&d, "layers.3.attn", 1.05f);
        save(side ? "b" : "a", d);
    }
    command c = expect_failure_at(is_shared ? NULL : "layers.3.attn", "");
    ck_assert_str_eq(string_at(first_finding(c), "class"), "unknown");
    CONTAINS(c.out, is_shared ? "no op was checked" : "b has another scale or mask");
    CONTAINS(headline(c), is_shared ? "its cause is unknown" : "beyond rounding at layers.3.attn");
}
END_TEST

/* The first trace has scores of 1, 0.999, 0.5 and 0.4, groups of 2 and 1.999, and expert 0. */
static const struct {
    float scores[4], groups[2], expert;
    bool is_tie;
} routes[] = {
    { { 0.999f, 1, 0.5f, 0.4f }, { 2, 1.999f }, 1, true },
    { { 1, 1, 0.5f, 0.4f }, { 2, 1.999f }, 1, true },
    { { 1, 0.999f, 0.5f, 0.4f }, { 1.999f, 2 }, 2, true },
    { { 1, 0.999f, 0.5f, 0.4f }, { 2, 1.999f }, 1 },
    { { 0.999f, 1, 0.5f, 0.4f }, { 2, 1.999f }, 2 },
};

static void save_route(const char *path, const float *scores, const float *groups, float expert)
{
    draft d = new_draft((int[]){ 1 }, 1);
    add_tap(&d, "layers.0.router_scores", 4, scores);
    add_tap(&d, "layers.0.router_groups", 2, groups);
    add_tap(&d, "layers.0.router_experts", 1, &expert);
    add_tap(&d, "layers.0.mlp_out", 2, (float[]){ 1, expert });
    declare(&d, "dtype", "bf16");
    save(path, d);
}

START_TEST(other_experts_are_excused_only_if_their_scores_change_places)
{
    save_route("a", (float[]){ 1, 0.999f, 0.5f, 0.4f }, (float[]){ 2, 1.999f }, 0);
    save_route("b", routes[_i].scores, routes[_i].groups, routes[_i].expert);
    expect_failure_at(routes[_i].is_tie ? NULL : "layers.0.mlp_out", "");
}
END_TEST

START_TEST(a_difference_at_a_lower_position_is_named_too)
{
    for (int side = 0; side < 2; side++) {
        float x = side ? 1 + 0x1p-23f : 1;
        draft d = new_draft((int[]){ 1, 2, 3 }, 3);
        add_tap(&d, "layers.0.k", 1, (float[]){ 1, 1, x });
        add_tap(&d, "layers.0.v", 1, (float[]){ 1, 1, x });
        add_tap(&d, "layers.0.attn", 1, (float[]){ 1, x, x });
        add_tap(&d, "layers.0.out", 1, (float[]){ 1, x, x });
        save(side ? "b" : "a", d);
    }
    command c = diff("a b");
    ck_assert_str_eq(string_at(first_finding(c), "tensor"), "layers.0.k");
    ck_assert_int_eq(count(first_finding(c), "lower_positions"), 1);
    CONTAINS(c.out, "before position 2 they differ first at layers.0.attn, position 1");
}
END_TEST

/* One tap at two positions. The first trace's tokens are 5 and 6. */
static const struct {
    const char *tap;
    int width, other_token;
    float a[8], b[8];
    int status;
    const char *said;
} odd_rows[] = {
    { "logits",
      4,
      6,
      { 1, 2, 3, -INFINITY, 1, 2, 3, -INFINITY },
      { 1, 2, 3, -INFINITY, 2, 4, 6, -INFINITY },
      1,
      "times 2" },
    { "logits",
      4,
      6,
      { 1, 2, 3, -3e38f, 1, 2, 3, -3e38f },
      { 1, 2, 3, -3e38f, 2, 4, 6, -3e38f },
      1,
      "times 2" },
    { "logits",
      4,
      6,
      { 1, 2, 3, -3e38f, 1, 2, 3, -3e38f },
      { 1, 2, 3, -65504, 1, 2, 3, -INFINITY },
      0,
      "never jumps" },
    { "layers.0.out", 2, 6, { 1, 2, 3, INFINITY }, { 1, 2, 3, INFINITY }, 1, "jump in error" },
    { "layers.0.out", 2, 6, { 0 }, { 0 }, 2, "rows of zeros" },
    { "checksum", 1, 6, { 5, 2 }, { 5, -6 }, 1, "jump in error" },
    { "checksum", 1, 6, { 5, 1e-6f }, { 5, -1e-6f }, 0, "never jumps" },
    { "layers.0.out", 2, 9, { 1, 2, 3, 4 }, { 1, 2.0000002f, 7, 7 }, 1, "may be two prompts" },
};

START_TEST(allowing_rounding_lets_no_odd_row_hide_a_difference)
{
    draft a = new_draft((int[]){ 5, 6 }, 2),
          b = new_draft((int[]){ 5, odd_rows[_i].other_token }, 2);
    add_tap(&a, odd_rows[_i].tap, odd_rows[_i].width, odd_rows[_i].a);
    add_tap(&b, odd_rows[_i].tap, odd_rows[_i].width, odd_rows[_i].b);
    save("a.safetensors", a);
    save("b.safetensors", b);
    command c = diff("a.safetensors b.safetensors --allow-rounding");
    EXITS(c, odd_rows[_i].status);
    CONTAINS(FORMAT("%s%s", c.out, c.err), odd_rows[_i].said);
}
END_TEST

START_TEST(a_trace_that_fails_without_a_dtype_is_told_to_state_one)
{
    draft a = ours("{dtype: fp32}", "layers.0."), b = ours("{dtype: bf16}", "layers.0.");
    json_object_del(b.metadata, "dtype");
    save("a.safetensors", a);
    save("b.safetensors", b);
    CONTAINS(diff("a.safetensors b.safetensors" MODEL).out, "b.safetensors states no dtype");
}
END_TEST

void trace_causes_suite(TCase *tests)
{
    ADD_TABLE(fp8_has_its_usual_names_and_is_no_dtype, fp8_numbers);
    ADD_TABLE(fp8_is_rounding_where_a_trace_declares_it, caches);
    ADD_TABLE(an_fp8_cache_excuses_nothing_else, behind_fp8);
    ADD_TABLE(a_cache_that_cannot_be_is_an_error, bad_metadata);
    ADD_TABLE(rounded_frequencies_are_named_even_inside_the_envelope, ropes);
    ADD_TABLE(a_buffer_that_differs_is_named, buffers);
    ADD_TABLE(a_jump_is_excused_if_rounding_the_scores_explains_it, softmaxes);
    ADD_LOOP(attention_of_another_kind_is_found_where_it_makes_no_jump, 2);
    ADD_TABLE(other_experts_are_excused_only_if_their_scores_change_places, routes);
    ADD_TABLE(allowing_rounding_lets_no_odd_row_hide_a_difference, odd_rows);
    ADD(a_trace_that_fails_without_a_dtype_is_told_to_state_one);
    ADD(a_difference_at_a_lower_position_is_named_too);
}
