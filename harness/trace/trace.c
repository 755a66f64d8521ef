#include "harness/trace/trace.h"

#include "base/digest.h"
#include "kernels/weights.h"

#include <limits.h>
#include <string.h>

/* `path` itself, or the folder's .safetensors files by name. */
static dc_status list_traces(dc_strings *out, const char *path, dc_error *err)
{
    *out = (dc_strings){ 0 };
    if (!dc_path_is_folder(path)) {
        DC_PUSH(*out, dc_strdup(path));
        return DC_OK;
    }
    DC_TRY(dc_path_list(out, path, ".safetensors", err));
    return out->n ? DC_OK : dc_fail(err, "%s holds no .safetensors file", path);
}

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
        DC_PUSH(trace->tokens, (int)integer_at(t, i));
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
                             n_tokens, tap->name);
    if (!is_integer(p) || p->n_dims != 1 || p->shape[0] != n_rows)
        return dc_fail(err, "needs an integer position for each of its %lld rows", n_rows);
    for (int64_t i = 0, previous = -1; i < n_rows; previous = integer_at(p, i++))
        if (integer_at(p, i) <= previous || integer_at(p, i) >= n_tokens)
            return dc_fail(err, "needs positions that ascend from 0 to %d at most", n_tokens - 1);
    return DC_OK;
}

static dc_status read_tap(dc_trace *trace, const dc_stored_tensor *t, dc_error *err)
{
    dc_trace_tap tap = { t->name, .rows = t,
                         .positions = tensor_named(trace, t->name, ".positions"),
                         .type = dc_dtype_by_stored_name(t->type) };
    tap.is_known = dc_tap_of_name(&tap.tap, t->name);
    if (!tap.is_known) tap.tap.layer = -1;
    if (tap.type < 0 && !is_integer(t))
        return dc_fail(err, "is %s; it can be F32, F16, BF16, I32 or I64", t->type);
    double width = 1;
    for (int d = 1; d < t->n_dims; d++)
        width *= (double)t->shape[d];
    if (t->n_dims == 0 || width < 1 || width > 1 << 26)
        return dc_fail(err, "must be [rows, width]");
    tap.tap.width = (int)width;
    DC_TRY(check_positions(&tap, trace->tokens.n, err));
    if (t->shape[0] > 0) DC_PUSH(trace->taps, tap);
    return DC_OK;
}

static int by_execution(const void *left, const void *right)
{
    const dc_trace_tap *a = left, *b = right;
    return dc_tap_names_compare_format_1(a->name, b->name);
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
    static const char *const keys[] = { "dtype", "kv_dtype" };
    int dtypes[2];
    for (int i = 0; i < 2; i++) {
        dtypes[i] = dc_dtype_by_name(dc_json_string(metadata, keys[i]));
        if (dtypes[i] < 0 && dc_json_at(metadata, keys[i]))
            return dc_fail(err, "its %s must be fp32, fp16 or bf16", keys[i]);
    }
    trace->dtype = DC_MAX(dtypes[0], DC_FP32);
    trace->kv_dtype = dtypes[1];
    trace->n_prompt = n_prompt > 0 && n_prompt <= INT_MAX ? (int)n_prompt : 0;
    return DC_OK;
}

static dc_status read_all(dc_trace *trace, dc_error *err)
{
    DC_TRY(read_metadata(trace, err));
    DC_TRY(read_tokens(trace, err));
    for (int i = 0; i < trace->file.tensors.n; i++) {
        const dc_stored_tensor *t = &trace->file.tensors.at[i];
        if (!dc_streq(t->name, "tokens") && !dc_ends_with(t->name, ".positions") &&
            read_tap(trace, t, err) != DC_OK)
            return dc_fail(err, "'%s' %s", t->name, err->message);
    }
    if (trace->taps.n) qsort(trace->taps.at, trace->taps.n, sizeof *trace->taps.at, by_execution);
    if (trace->n_prompt > trace->tokens.n)
        return dc_fail(err, "its prompt_tokens are more than its %d tokens", trace->tokens.n);
    for (int i = 0; i < trace->taps.n;
         i++) /* it cannot have computed in a wider type than it stores */
        if (!(trace->taps.at[i].tap.roles & DC_ROLE_CACHE))
            trace->dtype = DC_MAX((int)trace->dtype, trace->taps.at[i].type);
    return DC_OK;
}

dc_status dc_trace_open(dc_trace *out, const char *path, dc_error *err)
{
    *out = (dc_trace){ 0 };
    DC_TRY(dc_safetensors_open(&out->file, path, err));
    return read_all(out, err) == DC_OK ? DC_OK : dc_fail(err, "%s: %s", path, err->message);
}

void dc_trace_close(dc_trace *trace)
{
    dc_safetensors_close(&trace->file);
    free(trace->tokens.at);
    free(trace->taps.at);
    *trace = (dc_trace){ 0 };
}

const dc_trace_tap *dc_trace_find(const dc_trace *trace, const char *name)
{
    dc_trace_tap wanted = { name };
    return trace->taps.n
               ? bsearch(&wanted, trace->taps.at, trace->taps.n, sizeof wanted, by_execution)
               : NULL;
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

bool dc_trace_integers_differ(const dc_trace_tap *a, const dc_trace_tap *b, int position)
{
    if (a->type >= 0 || b->type >= 0) return false;
    int64_t width = a->tap.width, x = row_of(a, position) * width, y = row_of(b, position) * width;
    for (int i = 0; i < width; i++)
        if (integer_at(a->rows, x + i) != integer_at(b->rows, y + i)) return true;
    return false;
}

bool dc_trace_row(float *out, const dc_trace_tap *tap, int position)
{
    int64_t row = tap ? row_of(tap, position) : -1;
    if (row < 0) return false;
    int width = tap->tap.width;
    for (int i = 0; tap->type < 0 && i < width; i++)
        out[i] = (float)integer_at(tap->rows, row * width + i);
    if (tap->type >= 0)
        dc_weights_column(
            out, DC_FP32,
            &(dc_weights){ tap->rows->bytes, tap->type, (int)tap->rows->shape[0], width, width, 1 },
            (int)row);
    return true;
}

static int top_of(const float *logits, int vocab, float *margin)
{
    int top = 0;
    float second = -INFINITY;
    for (int id = 1; id < vocab; id++) {
        second = fmaxf(second, fminf(logits[id], logits[top]));
        if (logits[id] > logits[top]) top = id;
    }
    *margin = logits[top] - second;
    return top;
}

double dc_logprob(const float *logits, int vocab, int token, double temperature)
{
    double best = logits[top_of(logits, vocab, &(float){ 0 })], sum = 0;
    for (int id = 0; id < vocab; id++)
        sum += exp((logits[id] - best) / temperature);
    return token < vocab ? (logits[token] - best) / temperature - log(sum) : NAN;
}

/* Without a word on it, the prompt ends at the first row that predicts a token, if only some do. */
static int prompt_length(const dc_trace *trace, const dc_trace_tap *predicting)
{
    if (trace->n_prompt) return trace->n_prompt;
    return predicting && predicting->positions ? (int)integer_at(predicting->positions, 0) + 1
                                               : trace->tokens.n;
}

static dc_hash hash_tensors(const dc_trace *trace)
{
    dc_digest *digest = dc_digest_sha256();
    dc_digest_add(digest, trace->tokens.at, trace->tokens.n * sizeof(int));
    for (int i = 0; i < trace->taps.n; i++) {
        const dc_trace_tap *tap = &trace->taps.at[i];
        dc_digest_add(digest, tap->name, strlen(tap->name) + 1);
        dc_digest_add(digest, tap->rows->bytes, tap->rows->size);
        if (tap->positions) dc_digest_add(digest, tap->positions->bytes, tap->positions->size);
        dc_file_drop_pages(&trace->file.mapping);
    }
    return dc_digest_finish(digest);
}

json_t *dc_trace_answer(const dc_trace *trace)
{
    const dc_trace_tap *logits = dc_trace_find(trace, "logits"),
                       *chosen = dc_trace_find(trace, "token");
    int n = trace->tokens.n, n_prompt = prompt_length(trace, chosen ? chosen : logits),
        vocab = logits ? logits->tap.width : 1;
    float *row = dc_alloc(vocab, sizeof *row), last, margin = 0;
    json_t *ids = json_array(), *logprobs = json_array(), *margins = json_array();
    dc_digest *digest = dc_digest_sha256();
    for (int position = n_prompt - 1; position < n; position++) {
        bool has_logits = dc_trace_row(row, logits, position);
        int token = has_logits ? top_of(row, vocab, &margin) : -1;
        if (chosen && chosen->tap.width == 1 && dc_trace_row(&last, chosen, position) &&
            last >= 0 && last < 1e9)
            token = (int)last;
        if (position + 1 < n) token = trace->tokens.at[position + 1];
        if (token >= 0) json_array_append_new(ids, json_integer(token));
        if (!has_logits) continue;
        json_array_append_new(logprobs,
                              dc_json_from_float((float)dc_logprob(row, vocab, token, 1)));
        json_array_append_new(margins, dc_json_from_float(margin));
        dc_digest_add(digest, row, vocab * sizeof *row);
        dc_file_drop_pages(&trace->file.mapping);
    }
    dc_hash hash = dc_digest_finish(digest);
    json_t *answer = json_pack("{so si si so so}", "trace", dc_json_from_string(trace->file.path),
                               "positions", n, "prompt_tokens", n_prompt, "prompt_ids",
                               dc_json_from_ints(trace->tokens.at, n_prompt), "output_ids", ids);
    if (json_array_size(logprobs) && json_array_size(logprobs) == json_array_size(ids))
        dc_json_extend(answer, json_pack("{sO sO ss}", "logprobs", logprobs, "margins", margins,
                                         "logits_sha256", hash.hex));
    else
        json_object_set_new(answer, "tensors_sha256", json_sprintf("%s", hash_tensors(trace).hex));
    json_decref(logprobs);
    json_decref(margins);
    free(row);
    return answer;
}

dc_status dc_traces_load_answers(json_t **out, const char *path, dc_error *err)
{
    dc_strings paths;
    dc_status st = list_traces(&paths, path, err);
    *out = json_array();
    for (int i = 0; i < paths.n && st == DC_OK; i++) {
        dc_trace trace;
        st = dc_trace_open(&trace, paths.at[i], err);
        if (st == DC_OK) json_array_append_new(*out, dc_trace_answer(&trace));
        dc_trace_close(&trace);
    }
    dc_strings_free(&paths);
    return st;
}
