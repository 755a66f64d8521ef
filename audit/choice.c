#include "audit/choice.h"

#include "base/random.h"

#include <string.h>

/* A weight is exp(score - best) in fp32: down to -87, within 89 roundings of the truth. A cut
 * compares two sums of those. */
static const double WEIGHT_ERROR = 2 * 89 * 0x1p-24;

static double temperature_of(const dc_generate *g)
{
    return g->temperature >= 0 ? g->temperature : g->top_k > 0 || g->top_p > 0;
}

/* A setting is rounded to fp32, and so is the result of using it. */
static dc_exact times(dc_exact x, double factor)
{
    return dc_oracle_round(
        dc_oracle_round((dc_exact){ x.value * factor, x.bound * factor }, DC_FP32), DC_FP32);
}

static dc_exact minus(dc_exact x, dc_exact amount)
{
    return dc_oracle_round((dc_exact){ x.value - amount.value, x.bound + amount.bound }, DC_FP32);
}

void dc_recompute_scores(dc_exact *out, const dc_operands *row, int vocab)
{
    const dc_generate *g = row->request->generate;
    const int *tokens = row->request->tokens->at;
    double temperature = temperature_of(g), repetition = g->repetition_penalty;
    int *n_seen = dc_alloc(2 * (size_t)vocab, sizeof *n_seen), *n_output = n_seen + vocab;
    for (int i = 0; i <= row->position; i++) {
        n_seen[tokens[i]]++;
        n_output[tokens[i]] += i >= row->request->n_prompt;
    }
    for (int id = 0; id < vocab; id++) {
        dc_exact x = { row->inputs[0][id], 0 };
        if (n_seen[id] && repetition > 0) x = times(x, x.value < 0 ? repetition : 1 / repetition);
        if (n_output[id] && g->frequency_penalty != 0)
            x = minus(x, times((dc_exact){ g->frequency_penalty, 0 }, n_output[id]));
        if (n_output[id] && g->presence_penalty != 0)
            x = minus(x, times((dc_exact){ g->presence_penalty, 0 }, 1));
        out[id] = temperature > 0 ? times(x, 1 / temperature) : x;
    }
    free(n_seen);
}

typedef struct {
    int id;
    double score, reach; /* the weight of it and all before it */
} entrant;

static int by_score(const void *left, const void *right)
{
    const entrant *a = left, *b = right;
    return a->score > b->score ? -1 : a->score < b->score ? 1 : a->id - b->id;
}

/* The first of n whose reach is at least `weight`, or the last. */
static int first_reaching(const entrant *list, int n, double weight)
{
    int i = 0;
    while (i < n - 1 && list[i].reach < weight)
        i++;
    return i;
}

static int draw(entrant *list, int n, double best, const dc_operands *row, float chosen)
{
    const dc_generate *g = row->request->generate;
    bool cuts_by_k = g->top_k > 0 && g->top_k < n;
    bool cuts_by_p = g->top_p > 0 && g->top_p < 1;
    if (cuts_by_k || cuts_by_p) qsort(list, n, sizeof *list, by_score);
    for (int i = 0; i < n; i++) {
        if (cuts_by_k && i >= g->top_k && list[i].score < list[g->top_k - 1].score) n = i;
        list[i].reach = (i ? list[i - 1].reach : 0) + exp(list[i].score - best);
    }
    uint64_t bits = dc_random_at(dc_random_at(g->seed, 0), row->position + 1);
    double uniform = (double)(bits >> 11) * 0x1p-53;
    int ends[2];
    for (int end = 0; end < 2; end++) {
        double slack = end ? 1 + WEIGHT_ERROR : 1 - WEIGHT_ERROR;
        int last =
            cuts_by_p ? first_reaching(list, n, g->top_p * list[n - 1].reach * slack) : n - 1;
        ends[end] = first_reaching(list, last + 1, uniform * list[last].reach * slack);
    }
    for (int i = ends[0]; i <= ends[1]; i++)
        if ((float)list[i].id == chosen) return list[i].id;
    return list[ends[0]].id;
}

static int top_of(const float *scores, int vocab)
{
    int top = 0;
    for (int id = 0; id < vocab; id++)
        if (scores[id] > scores[top]) top = id;
    return top;
}

int dc_recompute_token(const dc_operands *row, int vocab, float chosen)
{
    const float *scores = row->inputs[0];
    int top = top_of(scores, vocab);
    if (temperature_of(row->request->generate) == 0) return top;
    entrant *list = dc_alloc(vocab, sizeof *list);
    for (int id = 0; id < vocab; id++)
        list[id] = (entrant){ id, scores[id] };
    int token = draw(list, vocab, scores[top], row, chosen);
    free(list);
    return token;
}

void dc_recompute_margin(dc_exact *margin, int *n_ties, const float *scores, int vocab)
{
    int top = top_of(scores, vocab);
    double second = -INFINITY;
    *n_ties = 0;
    for (int id = 0; id < vocab; id++) {
        *n_ties += scores[id] == scores[top];
        if (id != top) second = fmax(second, scores[id]);
    }
    *margin = minus((dc_exact){ scores[top], 0 }, (dc_exact){ second, 0 });
}

dc_exact dc_recompute_logprob(const dc_operands *row, int vocab)
{
    const float *logits = row->inputs[0];
    dc_exact own = { logits[row->next_token], 0 }, best = { logits[top_of(logits, vocab)], 0 };
    return minus(minus(own, best), dc_oracle_log_sum(logits, vocab));
}

int dc_recompute_next_token(const dc_request_facts *request, int position, int chosen)
{
    int index = position + 1 - request->n_prompt;
    return index < request->forced.n ? request->forced.at[index] : chosen;
}

static bool is_among(int token, const int *ids, int n)
{
    for (int i = 0; i < n; i++)
        if (ids[i] == token) return true;
    return false;
}

/* Searches all of the output, and so also finds a string at which it should have stopped before. */
static bool has_stop_string(const dc_operands *row, int last_token)
{
    const dc_request_facts *r = row->request;
    dc_text text = { 0 };
    r->spell(&text, r->tokenizer, r->tokens->at + r->n_prompt, row->position + 1 - r->n_prompt);
    r->spell(&text, r->tokenizer, &last_token, 1);
    bool is_found = false;
    for (const char *stop = r->generate->stop; *stop; stop += strlen(stop) + 1)
        is_found |= memmem(text.bytes, text.size, stop, strlen(stop)) != NULL;
    free(text.bytes);
    return is_found;
}

dc_finish dc_recompute_finish(const dc_operands *row, const dc_ints *eos, float claimed)
{
    const dc_request_facts *r = row->request;
    const dc_generate *g = r->generate;
    int token = (int)*row->inputs[0], length = row->position + 2 - r->n_prompt;
    if (r->forced.n) return length >= r->forced.n ? DC_FINISHED_LENGTH : DC_UNFINISHED;
    if (!g->ignore_eos && is_among(token, eos->at, eos->n)) return DC_FINISHED_EOS;
    if (is_among(token, g->stop_ids.at, g->stop_ids.n)) return DC_FINISHED_STOP;
    if (g->stop[0] && (r->spell ? has_stop_string(row, token) : claimed == DC_FINISHED_STOP))
        return DC_FINISHED_STOP;
    return length >= g->max_tokens ? DC_FINISHED_LENGTH : DC_UNFINISHED;
}
