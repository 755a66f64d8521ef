#include "harness/mismatch/charts.h"

enum { N_CELLS = 50, MAX_BARS = 128 };
enum { FIRST_DECADE = -6, PER_DECADE = 4, N_EACH_WAY = 8 * PER_DECADE };

static int cell_of(double logprob)
{
    return (int)fmin(exp(logprob) * N_CELLS, N_CELLS - 1);
}

static json_t *scatter_of(const dc_rollouts *rollouts)
{
    int counts[N_CELLS][N_CELLS] = { 0 };
    EACH_GAP (r, i, rollouts)
        counts[cell_of(r->logprobs[DC_TRAINER][i])][cell_of(r->logprobs[DC_SAMPLER][i])]++;
    json_t *rows = json_array();
    for (int y = 0; y < N_CELLS; y++)
        json_array_append_new(rows, dc_json_from_ints(counts[y], N_CELLS));
    return rows;
}

static json_t *by_position_of(const dc_rollouts *rollouts)
{
    int longest = 1, counts[MAX_BARS] = { 0 };
    double sums[MAX_BARS] = { 0 }, largest[MAX_BARS] = { 0 };
    for (int i = 0; i < rollouts->n; i++)
        longest = DC_MAX(longest, rollouts->at[i].n);
    int width = DC_CEIL_DIV(longest, MAX_BARS), n_bars = DC_CEIL_DIV(longest, width);
    EACH_GAP (r, i, rollouts) {
        double gap = fabs(dc_rollout_gap(r, i));
        counts[i / width]++;
        sums[i / width] += gap;
        largest[i / width] = DC_MAX(largest[i / width], gap);
    }
    json_t *means = json_array(), *maxima = json_array();
    for (int bar = 0; bar < n_bars; bar++) {
        json_array_append_new(means, dc_json_rounded(sums[bar] / DC_MAX(counts[bar], 1), 4));
        json_array_append_new(maxima, dc_json_rounded(largest[bar], 4));
    }
    return json_pack("{si so so so}", "width", width, "tokens", dc_json_from_ints(counts, n_bars),
                     "mean_abs", means, "max_abs", maxima);
}

/* Logarithmic both ways from 0, so that noise and a spike show in one picture. */
static json_t *histogram_of(const dc_rollouts *rollouts)
{
    int counts[2 * N_EACH_WAY + 1] = { 0 };
    EACH_GAP (r, i, rollouts) {
        double gap = dc_rollout_gap(r, i),
               steps = floor((log10(fabs(gap)) - FIRST_DECADE) * PER_DECADE) + 1;
        counts[N_EACH_WAY + (int)copysign(fmax(0, fmin(steps, N_EACH_WAY)), gap)]++;
    }
    return dc_json_from_ints(counts, DC_COUNT(counts));
}

json_t *dc_gap_charts(const dc_rollouts *rollouts)
{
    return json_pack("{so so so}", "scatter", scatter_of(rollouts), "by_position",
                     by_position_of(rollouts), "histogram", histogram_of(rollouts));
}
