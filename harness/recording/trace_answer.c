/* The output that a trace shows. */
#include "base/digest.h"
#include "graph/names.h"
#include "harness/recording/trace.h"

#include <math.h>
#include <string.h>

int dc_top_token(const float *logits, int vocab, float *margin)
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
    double best = logits[dc_top_token(logits, vocab, &(float){ 0 })], sum = 0;
    for (int id = 0; id < vocab; id++)
        sum += exp((logits[id] - best) / temperature);
    return token < vocab ? (logits[token] - best) / temperature - log(sum) : NAN;
}

/* Without a word on it, the prompt ends at the first row that predicts a token, if only some do. */
static int prompt_length(const dc_trace *trace, int predicting)
{
    const dc_track *track = &trace->track;
    if (track->n_prompt) return track->n_prompt;
    if (predicting < 0 || !trace->taps[predicting].positions) return track->tokens.n;
    int position = 0;
    while (!dc_track_row(track, (dc_site){ predicting, position }).is_recorded)
        position++;
    return position + 1;
}

static int as_goldens_have_them(const void *a, const void *b)
{
    return dc_tap_names_compare_format_1(((const dc_trace_tap *)a)->rows->name,
                                         ((const dc_trace_tap *)b)->rows->name);
}

static dc_hash hash_tensors(const dc_trace *trace)
{
    int n = trace->graph.taps.n;
    dc_trace_tap *taps = dc_memdup(trace->taps, n, sizeof *taps);
    qsort(taps, n, sizeof *taps, as_goldens_have_them);
    dc_digest *digest = dc_digest_sha256();
    dc_digest_add(digest, trace->track.tokens.at, trace->track.tokens.n * sizeof(int));
    for (const dc_trace_tap *tap = taps; tap < taps + n; tap++) {
        dc_digest_add(digest, tap->rows->name, strlen(tap->rows->name) + 1);
        dc_digest_add(digest, tap->rows->bytes, tap->rows->size);
        if (tap->positions) dc_digest_add(digest, tap->positions->bytes, tap->positions->size);
        dc_file_drop_pages(&trace->file.mapping);
    }
    free(taps);
    return dc_digest_finish(digest);
}

/* The token after `position`: the one that was fed, or else chosen; or -1. */
static int token_after(const dc_track *track, int chosen, int position)
{
    if (position + 1 < track->tokens.n) return track->tokens.at[position + 1];
    const float *id = dc_track_row(track, (dc_site){ chosen, position }).values;
    return id && track->graph->taps.at[chosen].width == 1 && *id >= 0 && *id < 1e9 ? (int)*id : -1;
}

json_t *dc_trace_answer(const dc_trace *trace)
{
    const dc_track *track = &trace->track;
    int logits = dc_graph_find_role(track->graph, DC_ROLE_LOGITS),
        chosen = dc_graph_find_role(track->graph, DC_ROLE_CHOICE),
        n_prompt = prompt_length(trace, chosen >= 0 ? chosen : logits);
    json_t *ids = json_array(), *logprobs = json_array(), *margins = json_array();
    dc_digest *digest = dc_digest_sha256();
    for (int position = n_prompt - 1; position < track->tokens.n; position++) {
        int token = token_after(track, chosen, position);
        const float *row = dc_track_row(track, (dc_site){ logits, position }).values;
        if (row) {
            float margin;
            int vocab = track->graph->taps.at[logits].width,
                top = dc_top_token(row, vocab, &margin);
            if (token < 0) token = top;
            json_array_append_new(logprobs,
                                  dc_json_from_float((float)dc_logprob(row, vocab, token, 1)));
            json_array_append_new(margins, dc_json_from_float(margin));
            dc_digest_add(digest, row, vocab * sizeof *row);
        }
        if (token >= 0) json_array_append_new(ids, json_integer(token));
    }
    dc_hash hash = dc_digest_finish(digest);
    json_t *answer =
        json_pack("{so si si so so}", "trace", dc_json_from_string(trace->file.path), "positions",
                  track->tokens.n, "prompt_tokens", n_prompt, "prompt_ids",
                  dc_json_from_ints(track->tokens.at, n_prompt), "output_ids", ids);
    if (json_array_size(logprobs) && json_array_size(logprobs) == json_array_size(ids))
        dc_json_extend(answer, json_pack("{sO sO ss}", "logprobs", logprobs, "margins", margins,
                                         "logits_sha256", hash.hex));
    else
        json_object_set_new(answer, "tensors_sha256", json_sprintf("%s", hash_tensors(trace).hex));
    json_decref(logprobs);
    json_decref(margins);
    return answer;
}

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
