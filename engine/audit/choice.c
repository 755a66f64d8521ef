#include "engine/audit/choice.h"

#include "base/random.h"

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

void dc_recompute_scores(dc_exact *out, const float *logits, int vocab, const dc_sequence *s)
{
    const dc_generate *g = &s->generate;
    double temperature = temperature_of(g), repetition = g->repetition_penalty;
    int *n_seen = dc_alloc(2 * (size_t)vocab, sizeof *n_seen), *n_output = n_seen + vocab;
    for (int i = 0; i <= dc_sequence_frontier(s); i++) {
        n_seen[s->tokens.at[i]]++;
        n_output[s->tokens.at[i]] += i >= s->n_prompt;
    }
    for (int id = 0; id < vocab; id++) {
        dc_exact x = { logits[id], 0 };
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

static int draw(entrant *list, int n, double best, const dc_sequence *s, int chosen)
{
    const dc_generate *g = &s->generate;
    bool cuts_by_p = g->top_p > 0 && g->top_p < 1;
    if (g->top_k > 0 || cuts_by_p) qsort(list, n, sizeof *list, by_score);
    for (int i = 0; i < n; i++) {
        if (g->top_k > 0 && i >= g->top_k && list[i].score < list[g->top_k - 1].score) n = i;
        list[i].reach = (i ? list[i - 1].reach : 0) + exp(list[i].score - best);
    }
    uint64_t bits = dc_random_at(dc_random_at(g->seed, 0), dc_sequence_frontier(s) + 1);
    double uniform = (double)(bits >> 11) * 0x1p-53;
    int ends[2];
    for (int end = 0; end < 2; end++) {
        double slack = end ? 1 + WEIGHT_ERROR : 1 - WEIGHT_ERROR;
        int last =
            cuts_by_p ? first_reaching(list, n, g->top_p * list[n - 1].reach * slack) : n - 1;
        ends[end] = first_reaching(list, last + 1, uniform * list[last].reach * slack);
    }
    for (int i = ends[0]; i <= ends[1]; i++)
        if (list[i].id == chosen) return chosen;
    return list[ends[0]].id;
}

int dc_recompute_token(const float *scores, int vocab, const dc_sequence *s, int chosen)
{
    int top = 0;
    for (int id = 0; id < vocab; id++)
        if (scores[id] > scores[top]) top = id;
    if (temperature_of(&s->generate) == 0) return top;
    entrant *list = dc_alloc(vocab, sizeof *list);
    for (int id = 0; id < vocab; id++)
        list[id] = (entrant){ id, scores[id] };
    int token = draw(list, vocab, scores[top], s, chosen);
    free(list);
    return token;
}
