#include "harness/check/temperature.h"

#include "harness/run/parcels.h"
#include "harness/trace/trace.h"

enum { MAX_ROWS = 48, LEAST_ROWS = 3, N_GRID = 12, N_REFINEMENTS = 5 };

typedef struct {
    const dc_parcel *logits;
    int token;
    double logprob;
} sample;

static double misfit(const sample *samples, int n, double log_temperature)
{
    double squares = 0;
    for (const sample *s = samples; s < samples + n; s++)
        squares += pow(dc_logprob(dc_parcel_elements(s->logits), s->logits->width, s->token,
                                  exp(log_temperature)) -
                           s->logprob,
                       2);
    return sqrt(squares);
}

json_t *dc_fit_temperature(const dc_mapping *parcels, int request, int n_prompt,
                           const json_t *reference)
{
    sample samples[MAX_ROWS];
    int n = 0;
    EACH_PARCEL (parcel, parcels) {
        int i = parcel->position + 1 - n_prompt;
        const json_t *logprob = json_array_get(dc_json_at(reference, "logprobs"), i);
        if (parcel->request == request && n < MAX_ROWS && json_is_number(logprob))
            samples[n++] = (sample){ parcel,
                                     (int)json_integer_value(
                                         json_array_get(dc_json_at(reference, "output_ids"), i)),
                                     json_number_value(logprob) };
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
