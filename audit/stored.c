#include "audit/stored.h"

#include "audit/choice.h"
#include "audit/frequencies.h"
#include "audit/input_quantiser.h"
#include "audit/op_check.h"

#include <string.h>

enum { ROWS_AT_ONCE = 64, N_VOTES = 9 };

/* One tap, read a stretch of rows at a time. */
typedef struct {
    const dc_stored_rows *stored;
    const dc_tap *taps;
    int tap;
    dc_request_facts request;
    const dc_envelope *envelope;
    dc_checked_row rows[ROWS_AT_ONCE];
    dc_checked_row others[ROWS_AT_ONCE]; /* each with the input that was not chosen; or zeroed */
    float *memory;                       /* for each of those, its result and its inputs */
    size_t row_size;
    dc_input_quantiser quantiser; /* with one, a row also has its input quantised, and the doubts */
    bool lacks_inputs;            /* of some row that is held */
} reader;

static bool read_row(float *out, const reader *r, int tap, int position)
{
    return tap >= 0 && r->stored->read(out, r->stored->context, tap, position);
}

/* One head's columns of a tap at positions [0, n). */
static bool read_head(float *out, const reader *r, int tap, int column, int n)
{
    if (tap < 0) return false;
    size_t dim = r->taps[tap].heads.dim;
    float *row = dc_alloc(r->taps[tap].width, sizeof *row);
    int position = 0;
    for (; position < n && read_row(row, r, tap, position); position++)
        memcpy(out + position * dim, row + column, dim * sizeof *row);
    free(row);
    return position == n;
}

static bool is_clipped(const reader *r, const dc_tap *cache, int part, const float *x, int n)
{
    for (size_t i = 0; i < (size_t)n * cache->heads.dim; i++)
        if (dc_envelope_clipped(r->envelope, cache, part, x[i]) > 0) return true;
    return false;
}

/* The keys and values as they were computed, or else as the cache held them. Only that will do if
 * it may have clipped them. Latents are taken only from there, since their bound leaves nothing for
 * a cache that rounds them. */
static bool read_past(float *keys, float *values, void *context, const dc_checked_row *row,
                      int kv_head, int n)
{
    reader *r = context;
    int past = r->taps[r->tap].past;
    const dc_tap *cache = &r->taps[past];
    int column = kv_head * cache->heads.dim;
    bool as_computed = !dc_tap_is_latent(&r->taps[r->tap]) &&
                       read_head(keys, r, cache->inputs[0], column, n) &&
                       read_head(values, r, cache->inputs[1], column, n);
    if (as_computed && !is_clipped(r, cache, 0, keys, n) && !is_clipped(r, cache, 1, values, n))
        return true;
    bool is_held = read_head(keys, r, past, column, n) &&
                   read_head(values, r, past, dc_tap_part_width(cache) + column, n);
    r->lacks_inputs |= !is_held;
    return is_held;
}

static bool can_judge(const reader *r, int position)
{
    const dc_tap *tap = &r->taps[r->tap];
    const dc_stored_rows *s = r->stored;
    if (tap->roles & DC_ROLE_SAMPLER && tap->op != DC_OP_LOGPROB)
        return s->generate && position + 1 >= s->n_prompt;
    return !(tap->past >= 0 && s->is_recomputed && position >= s->recomputed_from);
}

static int stored_token(const reader *r, const char *name, int position)
{
    float id;
    bool is_held = read_row(&id, r, dc_graph_find(r->stored->graph, name), position);
    return is_held && id >= 0 && id < 0x1p30f ? (int)id : -1;
}

/* What should follow, if the settings tell; otherwise what did, or would have. */
static int next_token(const reader *r, int position)
{
    const dc_stored_rows *s = r->stored;
    int chosen = stored_token(r, "token", position);
    if (s->generate && chosen >= 0 && position + 1 >= s->n_prompt)
        return dc_recompute_next_token(&r->request, position, chosen);
    if (position + 1 < s->tokens.n) return s->tokens.at[position + 1];
    int appended = stored_token(r, "next_token", position);
    return appended >= 0 ? appended : chosen;
}

static double miss(const dc_op_check *check, const dc_checked_row *row, int column)
{
    dc_factors f = dc_factors_of(check->weights, &check->call, &row->operands, column);
    return fabs(row->result[column] -
                dc_envelope_product(check->envelope, f, NULL, check->call.terms.count).value);
}

/* An engine may quantise the input or not, as llama.cpp does by the number of rows. The whole row
 * is first judged by the one that more of a few columns are nearer to. */
static void choose_input(dc_checked_row *row, float *room, reader *r, const dc_op_check *check)
{
    if (!dc_operands_are_sound(&check->call, &row->operands)) return;
    const dc_tap *tap = check->call.tap;
    int width = r->taps[tap->inputs[0]].width, n_nearer = 0;
    for (int first = 0; first < width; first += tap->weight.k)
        dc_quantise_input(room + first, room + width + first, &r->quantiser,
                          row->operands.inputs[0] + first, tap->weight.k);
    dc_checked_row quantised = *row;
    quantised.operands.inputs[0] = room;
    quantised.doubts = room + width;
    for (int i = 0; i < N_VOTES; i++) {
        int column = (int)((long)i * tap->width / N_VOTES);
        double with = miss(check, &quantised, column), without = miss(check, row, column);
        n_nearer += (with < without) - (without < with);
    }
    r->others[check->n_rows] = n_nearer > 0 ? *row : quantised;
    if (n_nearer > 0) *row = quantised;
}

/* A row whose inputs are not held still counts as computed. */
static void load_row(reader *r, dc_op_check *check, int position)
{
    const dc_tap *tap = &r->taps[r->tap];
    float *at = r->memory + check->n_rows * r->row_size;
    dc_checked_row row = { { .tap = r->tap, .position = position }, { &r->request, position }, at };
    if (!can_judge(r, position) || !read_row(at, r, r->tap, position)) return;
    at += tap->width;
    bool may_be_quantised = r->quantiser.apply;
    for (int i = 0; i < DC_MAX_INPUTS && tap->inputs[i] >= 0; i++) {
        const dc_tap *input = &r->taps[tap->inputs[i]];
        bool is_held = read_row(at, r, tap->inputs[i], position);
        if (input->op == DC_OP_QUANTIZE && may_be_quantised) { /* only our own traces hold that */
            may_be_quantised = !is_held;
            is_held = is_held || read_row(at, r, input->inputs[0], position);
        }
        if (!is_held) {
            check->stats->n_computed[dc_work_of(tap->op)] += tap->width;
            r->lacks_inputs = true;
            return;
        }
        row.operands.inputs[i] = at;
        at += input->width;
    }
    if (tap->op == DC_OP_LOGPROB) row.operands.next_token = next_token(r, position);
    r->others[check->n_rows] = (dc_checked_row){ 0 };
    if (may_be_quantised) choose_input(&row, at, r, check);
    r->rows[check->n_rows++] = row;
}

static bool passes_in_full(dc_op_check check, const dc_checked_row *row)
{
    check.stats = &(dc_audit_stats){ 0 };
    check.rows = row;
    check.n_rows = 1;
    check.share = 1;
    return dc_op_check_run(&check) < 0;
}

/* A few columns can choose badly, so a row is wrong only if it fails with both of its inputs. */
static void judge_stretch(reader *r, dc_op_check *check)
{
    dc_audit_stats before = *check->stats;
    if (dc_op_check_run(check) < 0 || !r->quantiser.apply) return;
    for (int i = 0; i < check->n_rows; i++) {
        if (!r->others[i].result || passes_in_full(*check, &r->rows[i])) continue;
        if (!passes_in_full(*check, &r->others[i])) {
            check->n_rows = i + 1;
            check->share = 1;
            break;
        }
        r->rows[i] = r->others[i];
    }
    *check->stats = before;
    dc_op_check_run(check);
}

static bool is_cached(const dc_graph *graph, int tap)
{
    for (const dc_tap *t = graph->taps.at + tap; t < graph->taps.at + graph->taps.n; t++)
        if (t->roles & DC_ROLE_CACHE) return t == graph->taps.at + tap || t->inputs[0] == tap;
    return false;
}

/* A tracer may see the rotated keys only when they come back from the cache. */
static dc_envelope envelope_of(const dc_stored_rows *s, int tap)
{
    dc_envelope e = dc_envelope_of(s->dtype, s->kv_dtype, s->kv_scale);
    dc_op op = s->graph->taps.at[tap].op;
    if (s->formats && dc_format_is_fp8(s->formats[tap]))
        e.result = dc_quantiser_of(s->formats[tap], s->kv_scale);
    else if ((op == DC_OP_KV_WRITE || op == DC_OP_ROPE) && is_cached(s->graph, tap))
        e.result = e.cache;
    return e;
}

/* Judges positions [first, end), up to the first stretch in which an element fails.
 * `lacks_inputs`, unless NULL, says whether some row had to be left out. */
static dc_audit_stats judge_tap(bool *lacks_inputs, const dc_stored_rows *s, int index, int first,
                                int end, double share)
{
    const dc_tap *tap = &s->graph->taps.at[index];
    reader r = { s,
                 s->graph->taps.at,
                 index,
                 { &s->tokens, s->n_prompt, s->generate, s->forced, .rope_table = s->rope_table },
                 .row_size = tap->width,
                 .quantiser = dc_input_quantiser_of(s->graph, index, s->dtype) };
    for (int i = 0; i < DC_MAX_INPUTS && tap->inputs[i] >= 0; i++)
        r.row_size += r.taps[tap->inputs[i]].width;
    if (r.quantiser.apply) r.row_size += 2 * (size_t)r.taps[tap->inputs[0]].width;
    r.memory = dc_alloc(DC_MIN(end - first, ROWS_AT_ONCE) * r.row_size, sizeof(float));
    dc_audit_stats stats = { 0 };
    dc_envelope envelope = envelope_of(s, index);
    r.envelope = &envelope;
    dc_columns weights = { 0 };
    dc_op_check check = { .call = dc_envelope_call(s->graph, index),
                          .envelope = &envelope,
                          .columns = { 0, dc_tap_part_width(tap) },
                          .rows = r.rows,
                          .share = share,
                          .weights = &weights,
                          .read_past = read_past,
                          .context = &r,
                          .stats = &stats };
    /* Only our engine has these taps. */
    if (tap->op == DC_OP_SCAN || dc_tap_is_latent(tap)) check.call.weights = s->dtype;
    for (int position = first; position < end && !stats.violations[tap->op].n_elements;) {
        for (check.n_rows = 0; position < end && check.n_rows < ROWS_AT_ONCE; position++)
            load_row(&r, &check, position);
        judge_stretch(&r, &check);
    }
    if (lacks_inputs) *lacks_inputs = r.lacks_inputs;
    dc_columns_release(&weights);
    free(r.memory);
    return stats;
}

/* A sample may have passed over the first wrong row, so the rows up to this one are judged in full.
 */
static void record_earliest(dc_audit_stats *stats, const dc_stored_rows *s, const dc_violation *v)
{
    dc_op op = s->graph->taps.at[v->at.tap].op;
    const dc_violation *known = &stats->violations[op];
    if (known->n_elements && known->at.tap == v->at.tap) return;
    dc_violation earliest = judge_tap(NULL, s, v->at.tap, 0, v->at.position + 1, 1).violations[op];
    dc_audit_record_violation(stats, op, earliest.n_elements ? &earliest : v);
}

/* They are a violation by themselves, and explain one that the tap has already. */
static bool record_rounded_frequencies(dc_audit_stats *stats, const dc_stored_rows *s, int tap)
{
    dc_violation v = { 0 }, *known = &stats->violations[DC_OP_ROPE];
    if (!dc_find_rounded_frequencies(&v, s, tap)) return false;
    if (known->n_elements && known->at.tap == tap)
        known->frequencies = v.frequencies;
    else
        dc_audit_record_violation(stats, DC_OP_ROPE, &v);
    return true;
}

static int count_outputs(const dc_stored_rows *s)
{
    int logits = dc_graph_find_role(s->graph, DC_ROLE_LOGITS), n = 0;
    float *row = dc_alloc(s->graph->taps.at[logits].width, sizeof *row);
    for (int position = 0; position < s->tokens.n; position++)
        n += s->read(row, s->context, logits, position);
    free(row);
    return n;
}

/* A wrong block of packed weights spoils a single column, which a sample would mostly miss. It does
 * so in every row, so one row in full finds it. */
static dc_violation judge_every_column(const dc_stored_rows *s, int tap)
{
    dc_audit_stats last = { 0 };
    for (int end = s->tokens.n; end > 0 && !last.n_computed[DC_WORK_MATMUL]; end--)
        last = judge_tap(NULL, s, tap, end - 1, end, 1);
    return last.violations[DC_OP_MATMUL];
}

void dc_audit_stored(dc_audit_stats *stats, bool *judged, const dc_stored_rows *s, double coverage)
{
    int n = s->tokens.n;
    double shares[DC_N_WORKS];
    dc_audit_shares(shares, s->graph, n, count_outputs(s), (double)n * n / 2);
    for (int tap = 0; tap < s->graph->taps.n; tap++) {
        dc_op op = s->graph->taps.at[tap].op;
        dc_work work = dc_work_of(op);
        double share = coverage > 0 ? coverage : shares[work];
        bool lacks_inputs;
        dc_audit_stats own = judge_tap(&lacks_inputs, s, tap, 0, n, share);
        if (share < 1 && dc_quantised_weights_of(&s->graph->taps.at[tap]) && own.n_judged[work] &&
            !own.violations[op].n_elements)
            own.violations[op] = judge_every_column(s, tap);
        stats->n_computed[work] += own.n_computed[work];
        stats->n_judged[work] += own.n_judged[work];
        stats->worst = fmax(stats->worst, own.worst);
        if (judged && own.n_judged[work] && !lacks_inputs) judged[tap] = true;
        bool fails = own.violations[op].n_elements;
        if (fails) record_earliest(stats, s, &own.violations[op]);
        if (op == DC_OP_ROPE) fails |= record_rounded_frequencies(stats, s, tap);
        if (fails) return;
    }
}

dc_audit_stats dc_audit_stored_tap(const dc_stored_rows *s, int tap, int n_positions, double share)
{
    dc_audit_stats stats = judge_tap(NULL, s, tap, 0, n_positions, share);
    dc_op op = s->graph->taps.at[tap].op;
    dc_violation sampled = stats.violations[op];
    stats.violations[op].n_elements = 0;
    if (sampled.n_elements) record_earliest(&stats, s, &sampled);
    return stats;
}

bool dc_audit_stored_row(dc_audit_stats *stats, const dc_stored_rows *s, int tap, int position)
{
    const dc_tap *t = &s->graph->taps.at[tap];
    dc_audit_stats own = judge_tap(NULL, s, tap, position, position + 1, 1);
    if (!own.violations[t->op].n_elements) return own.n_judged[dc_work_of(t->op)] == t->width;
    record_earliest(stats, s, &own.violations[t->op]);
    return false;
}
