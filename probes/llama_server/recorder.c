#include "probes/llama_server/recorder.h"

#include "kernels/fingerprint.h"
#include "probes/llama_server/judge.h"
#include "probes/llama_server/rows.h"
#include "probes/llama_server/vectors.h"

/* Their converters interleave the two halves of each head of Q and K. */
static const char permuted_architectures[] = "llama granite granitemoe mistral3 olmo smollm3";

enum { JSON_BYTES_PER_TAP = 1024 };

void dc_recorder_begin(dc_recorder *r, void *model)
{
    char architecture[64] = "";
    dc_host.llama_model_meta_val_str(model, "general.architecture", architecture,
                                     sizeof architecture);
    r->is_permuted = dc_is_among(architecture, permuted_architectures);
    r->is_hybrid = dc_host.llama_model_is_hybrid(model);
    r->window = dc_host.llama_model_n_swa(model);
    r->focus = -1;
    r->sequences.stream = &r->stream;
    dc_stream_open(&r->stream, r->wishes.path, r->wishes.limit);
}

void dc_recorder_end(dc_recorder *r, FILE *reply)
{
    if (!r->sequences.n_slots) dc_give_up("the server computed nothing while the probe recorded");
    dc_stream_finish(&r->stream);
    dc_judge_report(r, reply);
}

/* ---- The graph ---- */

static dc_recorded_tap named(const dc_tap *tap)
{
    dc_recorded_tap out = { .width = tap->width };
    if (tap->layer < 0)
        snprintf(out.name, sizeof out.name, "%s", tap->name);
    else
        snprintf(out.name, sizeof out.name, "layers.%d.%s", tap->layer, tap->name);
    return out;
}

static void describe_tap(FILE *out, const dc_recorder *r, int index)
{
    const dc_survey *s = &r->survey;
    bool has[DC_N_KERNELS] = { 0 };
    const char *module = "sampler";
    if (index < s->taps.n) {
        int last = s->taps.at[index].node;
        module = s->nodes.at[last].tensor->name;
        for (int i = last; i >= 0 && s->nodes.at[i].next_tap == index; i--)
            has[s->nodes.at[i].kernel] |= s->nodes.at[i].part == DC_RESULT;
    }
    dc_put_string(out, index ? ", {\"name\": " : "{\"name\": ", r->taps.at[index].name);
    dc_put_string(out, ", \"module\": ", module);
    fprintf(out, ", \"width\": %d, \"classes\": [], \"ops\": [", r->taps.at[index].width);
    for (int kernel = 0, n = 0; kernel < DC_N_KERNELS; kernel++)
        if (has[kernel]) dc_put_string(out, n++ ? ", " : "", dc_kernel_names[kernel]);
    fputs("]}", out);
}

/* Every tap is fp32, but kernels round their inputs to the type of the weights or of the cache.
 * This is the coarsest of those. Quantised ones meet 8-bit activations, to which bf16 is nearest.
 */
static const char *rounding_dtype(const dc_survey *s)
{
    const char *dtype = "fp32";
    for (int i = 0; i < s->nodes.n; i++) {
        const dc_tensor *t = s->nodes.at[i].tensor;
        if (!dc_is_among(dc_host.ggml_op_name(t->op), "MUL_MAT MUL_MAT_ID FLASH_ATTN_EXT"))
            continue;
        for (int j = 0; j < 3 && t->src[j]; j++) {
            if (dc_is_type(t->src[j]->type, "f16"))
                dtype = "fp16";
            else if (!dc_is_among(dc_host.ggml_type_name(t->src[j]->type), "f32 i32"))
                return "bf16";
        }
    }
    return dtype;
}

static void write_graph(dc_recorder *r)
{
    size_t room = (size_t)(r->taps.n + 1) * JSON_BYTES_PER_TAP;
    char *json = r->scratch.bytes = dc_grow(r->scratch.bytes, room);
    FILE *out = fmemopen(json, room, "w");
    if (!out) dc_give_up("the probe is out of memory");
    fprintf(out, "{\"dtype\": \"%s\", \"ranks\": 0, \"taps\": [", rounding_dtype(&r->survey));
    for (int i = 0; i < r->taps.n; i++)
        describe_tap(out, r, i);
    fputs("]}", out);
    fclose(out);
    dc_stream_add(&r->stream, DC_RECORD_GRAPH, NULL, 0, json, strlen(json));
}

static void adopt_taps(dc_recorder *r)
{
    const dc_survey *s = &r->survey;
    if (!s->taps.n || !dc_streq(s->taps.at[s->taps.n - 1].name, "logits"))
        dc_give_up("this model's graph does not end in logits; " DC_TESTED);
    for (int i = 0; i < s->taps.n; i++)
        DC_PUSH(r->taps, named(&s->taps.at[i]));
    if (dc_host.shows_sampler) DC_PUSH(r->taps, (dc_recorded_tap){ "token", 1 });
    for (int i = 0; i < r->taps.n; i++) {
        if (dc_streq(r->taps.at[i].name, r->wishes.focus)) r->focus = i;
        DC_PUSH(r->sequences.absent, DC_NO_ROW);
    }
    if (*r->wishes.focus && r->focus < 0) dc_give_up("this model has no tap %s", r->wishes.focus);
    write_graph(r);
}

static void check_taps(const dc_recorder *r)
{
    bool is_same = r->survey.taps.n + dc_host.shows_sampler == r->taps.n;
    for (int i = 0; is_same && i < r->survey.taps.n; i++) {
        dc_recorded_tap tap = named(&r->survey.taps.at[i]);
        is_same = dc_streq(tap.name, r->taps.at[i].name) && tap.width == r->taps.at[i].width;
    }
    if (!is_same) dc_give_up("this model's graph has other taps in each step; " DC_TESTED);
}

/* ---- Batches ---- */

void dc_recorder_begin_batch(dc_recorder *r, const dc_batch *batch)
{
    if (!batch->tokens) dc_give_up("the probe records only text, and a batch has embeddings");
    r->batch = *batch;
    DC_RESIZE(r->tokens, batch->n_tokens);
    for (int i = 0; i < batch->n_tokens; i++) {
        if (batch->n_sequences[i] != 1 || batch->positions[i] < 0)
            dc_give_up("a token of a batch has no single sequence and position; " DC_TESTED);
        r->tokens.at[i] = (dc_batch_token){ 0 };
        dc_sequence_at(&r->sequences, batch->sequences[i][0])->n_outputs = 0;
    }
}

void dc_recorder_end_batch(dc_recorder *r)
{
    for (int i = 0; i < r->tokens.n; i++)
        if (!r->tokens.at[i].is_computed)
            dc_give_up("the probe did not see the graph that computed a token; " DC_TESTED);
    dc_stream_flush(&r->stream);
}

void dc_recorder_add_choice(dc_recorder *r, int in_batch, int token)
{
    if (in_batch < 0 || in_batch >= r->tokens.n) return;
    const dc_batch_token *t = &r->tokens.at[in_batch];
    float value = token;
    uint64_t fingerprint = dc_fingerprint(&value, 1);
    if (t->choice_fingerprint)
        dc_stream_amend(&r->stream, t->choice_fingerprint, &fingerprint, sizeof fingerprint);
    if (t->choice_value) dc_stream_amend(&r->stream, t->choice_value, &value, sizeof value);
}

/* ---- Steps ---- */

bool dc_recorder_begin_step(dc_recorder *r, void *scheduler, void *graph)
{
    if (!dc_survey_graph(&r->survey, graph)) return false;
    if (!r->taps.n) adopt_taps(r);
    check_taps(r);
    r->scheduler = scheduler;
    r->n_asked = 0;
    dc_rows_match(r, dc_judge_begin_step(r));
    DC_RESIZE(r->fingerprints, r->rows.n * r->taps.n);
    for (int i = 0; i < r->fingerprints.n; i++)
        r->fingerprints.at[i] = DC_NO_ROW;
    return true;
}

bool dc_recorder_wants(dc_recorder *r, const dc_tensor *tensor)
{
    if (r->n_asked == r->survey.nodes.n || r->survey.nodes.at[r->n_asked].tensor != tensor)
        dc_give_up("ggml's scheduler runs nodes out of order; " DC_TESTED);
    const dc_node *node = &r->survey.nodes.at[r->n_asked++];
    return (node->tap >= 0 || dc_judge_wants(r, node)) && dc_n_elements(tensor);
}

uint64_t dc_recorder_fingerprint(dc_recorder *r, const float *row, int width)
{
    for (int column = r->keys.n; column < width; column++)
        DC_PUSH(r->keys, dc_fingerprint_key(column));
    return dc_keyed_sum(row, r->keys.at, width);
}

static int64_t write_values(dc_recorder *r, int tap, const dc_row *row, const float *values)
{
    int32_t place[] = { tap, row->record.row };
    return dc_stream_add(&r->stream, DC_RECORD_VALUES, place, sizeof place, values,
                         r->taps.at[tap].width * sizeof *values);
}

static const float *in_checkpoint_order(dc_recorder *r, const dc_tap *tap, const float *row)
{
    int size = r->survey.rope_head_size;
    if (!r->is_permuted || !tap->is_rotated || !size || size % 2 || tap->width % size) return row;
    float *out = r->scratch.row = dc_grow(r->scratch.row, tap->width * sizeof *out);
    for (int head = 0; head < tap->width; head += size)
        for (int i = 0; i < size / 2; i++) {
            out[head + i] = row[head + 2 * i];
            out[head + i + size / 2] = row[head + 2 * i + 1];
        }
    return out;
}

static void record_tap(dc_recorder *r, const dc_node *node)
{
    const dc_tap *tap = &r->survey.taps.at[node->tap];
    int64_t n = dc_n_elements(node->tensor) / tap->width;
    if (n != r->rows.n && n != r->outputs.n)
        dc_give_up("the node %s has an unknown shape; " DC_TESTED, node->tensor->name);
    const float *all = dc_read(&r->scratch.got, &r->scratch.bytes, node->tensor);
    for (int64_t i = 0; i < n; i++) {
        const dc_row *row = dc_recorder_row(r, i, n);
        const float *values = in_checkpoint_order(r, tap, all + i * tap->width);
        r->fingerprints.at[row->record.row * r->taps.n + node->tap] =
            dc_recorder_fingerprint(r, values, tap->width);
        if (r->wishes.captures_all || node->tap == r->focus ||
            (row->is_captured && dc_streq(tap->name, "out")))
            write_values(r, node->tap, row, values);
    }
}

void dc_recorder_visit(dc_recorder *r)
{
    const dc_node *node = &r->survey.nodes.at[r->n_asked - 1];
    if (dc_judge_wants(r, node)) dc_judge_visit(r, node);
    if (node->tap >= 0) record_tap(r, node);
}

void dc_recorder_end_step(dc_recorder *r)
{
    if (r->n_asked != r->survey.nodes.n) dc_give_up("a step did not run to its end");
    int last_tap = r->taps.n - 1;
    bool keeps_choices = dc_host.shows_sampler && (r->wishes.captures_all || r->focus == last_tap);
    for (int i = 0; keeps_choices && i < r->outputs.n; i++) {
        const dc_row *row = &r->rows.at[r->outputs.at[i]];
        r->tokens.at[row->in_batch].choice_value = write_values(r, last_tap, row, &(float){ -1 });
    }
    dc_stream_add_step(&r->stream);
    for (int i = 0; i < r->rows.n; i++) {
        const dc_row *row = &r->rows.at[i];
        int64_t offset =
            dc_stream_add(&r->stream, DC_RECORD_ROW, &row->record, sizeof row->record,
                          r->fingerprints.at + (size_t)i * r->taps.n, r->taps.n * sizeof(uint64_t));
        if (dc_host.shows_sampler && row->record.output >= 0)
            r->tokens.at[row->in_batch].choice_fingerprint = offset + last_tap * sizeof(uint64_t);
    }
}
