#include "engine/serve/sampler.h"

#include "base/random.h"
#include "kernels/arith.h"

static float temperature_of(const dc_generate *g)
{
    return g->temperature >= 0 ? (float)g->temperature : g->top_k > 0 || g->top_p > 0 ? 1.0f : 0.0f;
}

static bool penalises(const dc_generate *g)
{
    return g->presence_penalty != 0 || g->frequency_penalty != 0 ||
           (g->repetition_penalty != 0 && g->repetition_penalty != 1);
}

bool dc_sampler_draws(const dc_generate *g)
{
    return temperature_of(g) > 0;
}

bool dc_sampler_is_plain(const dc_generate *g)
{
    return temperature_of(g) == 0 && !penalises(g);
}

void dc_sampler_penalise(float *row, int vocab, const dc_sequence *s)
{
    const dc_generate *g = &s->generate;
    const int *tokens = s->tokens.at;
    if (!penalises(g)) return;
    int *uses = dc_alloc(vocab, sizeof *uses); /* 1 + how often it was output; 0 if it is unseen */
    for (int i = 0; i <= dc_sequence_frontier(s); i++)
        uses[tokens[i]] = DC_MAX(uses[tokens[i]], 1) + (i >= s->n_prompt);
    float repetition = g->repetition_penalty != 0 ? (float)g->repetition_penalty : 1.0f;
    for (int id = 0; id < vocab; id++) {
        if (uses[id] > 0) row[id] = row[id] < 0 ? row[id] * repetition : row[id] / repetition;
        if (uses[id] > 1)
            row[id] = row[id] - (float)g->frequency_penalty * (float)(uses[id] - 1) -
                      (float)g->presence_penalty;
    }
    free(uses);
}

void dc_sampler_heat(float *row, int vocab, const dc_generate *g)
{
    float temperature = temperature_of(g);
    for (int id = 0; temperature > 0 && id < vocab; id++)
        row[id] = dc_round(row[id] / temperature, DC_FP32);
}

typedef struct {
    float score;
    int id;
} candidate;

static int best_first(const void *left, const void *right)
{
    const candidate *a = left, *b = right;
    return a->score != b->score ? (a->score < b->score) - (a->score > b->score) : a->id - b->id;
}

static double total_weight(const candidate *c, int n, float best)
{
    double sum = 0;
    for (int i = 0; i < n; i++)
        sum += dc_exp(c[i].score - best);
    return sum;
}

/* How many it takes, from the first on and at least one, to pass or just to reach `weight`. */
static int count_until(const candidate *c, int n, float best, double weight, bool pass)
{
    double sum = 0;
    for (int i = 0; i < n - 1; i++) {
        sum += dc_exp(c[i].score - best);
        if (pass ? sum > weight : sum >= weight) return i + 1;
    }
    return n;
}

/* `best` is finite. Without a cut, candidates stay in the order of their ids. */
static int draw(const float *scores, int vocab, float best, const dc_generate *g, int position)
{
    candidate *c = dc_alloc(vocab, sizeof *c);
    int n = 0;
    for (int id = 0; id < vocab; id++)
        if (dc_exp(scores[id] - best) > 0) c[n++] = (candidate){ scores[id], id };
    bool cuts_by_k = g->top_k > 0 && g->top_k < vocab;
    bool cuts_by_p = g->top_p > 0 && g->top_p < 1;
    if (cuts_by_k || cuts_by_p) qsort(c, n, sizeof *c, best_first);
    while (cuts_by_k && n > g->top_k && c[n - 1].score < c[g->top_k - 1].score)
        n--;
    if (cuts_by_p) n = count_until(c, n, best, g->top_p * total_weight(c, n, best), false);
    double uniform = (double)(dc_random_at(dc_random_at(g->seed, 0), position) >> 11) * 0x1p-53;
    int id = c[count_until(c, n, best, uniform * total_weight(c, n, best), true) - 1].id;
    free(c);
    return id;
}

dc_choice dc_sampler_choose(const float *scores, int vocab, const dc_generate *g, int position)
{
    dc_choice choice = { 0 };
    float best = -INFINITY, second = -INFINITY;
    for (int id = 0; id < vocab; id++) {
        if (scores[id] > best) {
            second = best;
            best = scores[id];
            choice = (dc_choice){ id };
        } else {
            second = dc_max(second, scores[id]);
        }
        choice.n_ties += scores[id] == best;
    }
    choice.margin = choice.n_ties == 1 ? best - second : 0.0f;
    if (temperature_of(g) > 0 && dc_is_finite(best))
        choice.token = draw(scores, vocab, best, g, position);
    return choice;
}
