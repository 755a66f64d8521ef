#include "harness/check/temperature.h"

#include "harness/recording/trace.h"

enum { MAX_ROWS = 48, LEAST_ROWS = 3, N_GRID = 12, N_REFINEMENTS = 5 };

typedef struct {
    const float *logits;
    int vocab, token;
    double logprob;
} sample;

static double misfit(const sample *samples, int n, double log_temperature)
{
    double squares = 0;
    for (const sample *s = samples; s < samples + n; s++)
        squares +=
            pow(dc_logprob(s->logits, s->vocab, s->token, exp(log_temperature)) - s->logprob, 2);
    return sqrt(squares);
}

json_t *dc_fit_temperature(const dc_track *track, const dc_output *reference)
{
    sample samples[MAX_ROWS];
    int n = 0, tap = dc_graph_find_role(track->graph, DC_ROLE_LOGITS);
    for (int i = 0; i < DC_MIN(reference->ids.n, reference->logprobs.n) && n < MAX_ROWS; i++) {
        const float *logits = dc_track_row(track, (dc_site){ tap, track->n_prompt - 1 + i }).values;
        if (logits && fabs(reference->logprobs.at[i]) < DC_MISSING)
            samples[n++] = (sample){ logits, track->graph->taps.at[tap].width, reference->ids.at[i],
                                     reference->logprobs.at[i] };
    }
    if (n < LEAST_ROWS) return NULL;

    /* A grid from 1/20 to 20, and then ever finer ones around its best point. */
    double best = 0, at_one = misfit(samples, n, 0), least = at_one, reach = log(20);
    for (int round = 0; round < N_REFINEMENTS; round++, reach /= N_GRID / 2.0) {
        double center = best;
        for (int i = 0; i <= N_GRID; i++) {
            double x = center + reach * (2.0 * i / N_GRID - 1), error = misfit(samples, n, x);
            if (error < least) best = x;
            least = fmin(least, error);
        }
    }
    return least < at_one / 10 && fabs(best) > 0.005 ? dc_json_rounded(exp(best), 3) : NULL;
}
