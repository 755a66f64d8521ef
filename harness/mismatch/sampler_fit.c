/* Least squares over three settings, added one at a time. Noise in a logit moves a logprob by 1 - p
 * times as much, so errors are weighted by that. A setting is kept only if the fit is much worse
 * without it: bf16 noise always leaves an error, so no share of the gap can be demanded. */
#include "harness/mismatch/sampler_fit.h"

#include "harness/mismatch/rollouts.h"

enum { BINS_PER_UNIT = 32, N_BINS = 40 * BINS_PER_UNIT, LEAST_ROWS = 3 };
enum { N_GRID = 12, N_REFINEMENTS = 4 };

typedef struct {
    double logit; /* the mean of its members, less the row's largest */
    int count;
} bin;

struct dc_fit_row {
    double logit;
    double logprobs[2], weights[2]; /* by side */
    int n_bins;
    bin bins[N_BINS]; /* those with members, the highest first */
};

void dc_fit_rows_add(dc_fit_rows *rows, const float *logits, int vocab, int token,
                     const double logprobs[2])
{
    if (rows->n == DC_MAX_FIT_ROWS || token < 0 || token >= vocab ||
        !isfinite(logits[token] + logprobs[0] + logprobs[1]))
        return;
    dc_fit_row *row = dc_alloc(1, sizeof *row);
    double best = logits[token];
    for (int id = 0; id < vocab; id++)
        if (isfinite(logits[id])) best = fmax(best, logits[id]);
    for (int id = 0; id < vocab; id++) {
        if (!isfinite(logits[id])) continue;
        bin *b = &row->bins[(int)fmin((best - logits[id]) * BINS_PER_UNIT, N_BINS - 1)];
        b->logit += logits[id] - best;
        b->count++;
    }
    for (int i = 0; i < N_BINS; i++) {
        bin b = row->bins[i];
        if (b.count) row->bins[row->n_bins++] = (bin){ b.logit / b.count, b.count };
    }
    row->logit = logits[token] - best;
    for (int side = 0; side < 2; side++) {
        row->logprobs[side] = logprobs[side];
        row->weights[side] = pow(1.04 - exp(fmin(logprobs[side], 0)), -2);
    }
    DC_PUSH(*rows, row);
}

void dc_fit_rows_release(dc_fit_rows *rows)
{
    for (int i = 0; i < rows->n; i++)
        free(rows->at[i]);
    free(rows->at);
    *rows = (dc_fit_rows){ 0 };
}

enum { TEMPERATURE, TOP_K, TOP_P, N_SETTINGS, ALL_SETTINGS = (1 << N_SETTINGS) - 1 };

typedef struct {
    double at[N_SETTINGS];
    double error;
} sampler;

static const sampler plain = { { 1, INFINITY, 1 } };

/* Each is searched on a logarithmic scale. */
static const struct {
    const char *name;
    double low, high, step;
    double alike; /* the ratio within which two sides have the same value */
} settings[] = { { "temperature", 0.05, 20, 0.1, 1.01 },
                 { "top_k", 1, 4096, 0.7, 1.5 },
                 { "top_p", 0.2, 1, 0.04, 1.01 } };

/* In the order of transformers and vLLM: the temperature, then top-k, then top-p. Returns the
 * weight of the tokens that are left, and gives the lowest logit among them. */
static double weigh_kept(double *lowest, const dc_fit_row *row, const sampler *s)
{
    double each[N_BINS], counts[N_BINS], total = 0, kept = 0, n_left = round(s->at[TOP_K]);
    int n = 0;
    for (; n < row->n_bins && n_left > 0 && (!n || each[n - 1] > 1e-12); n++) {
        each[n] = exp(row->bins[n].logit / s->at[TEMPERATURE]);
        n_left -= counts[n] = fmin(row->bins[n].count, n_left);
        total += counts[n] * each[n];
    }
    for (int i = 0; i < n && kept < s->at[TOP_P] * total; i++) {
        kept += each[i] * fmin(counts[i], ceil((s->at[TOP_P] * total - kept) / each[i]));
        *lowest = row->bins[i].logit;
    }
    return kept;
}

static double predict(const dc_fit_row *row, const sampler *s)
{
    return fmin(row->logit / s->at[TEMPERATURE] - log(weigh_kept(&(double){ 0 }, row, s)), 0);
}

/* A token that the cut removes has no logprob, however well its formula fits one. */
static bool keeps_the_tokens(const sampler *s, const dc_fit_rows *rows)
{
    int n_removed = 0;
    for (int i = 0; i < rows->n; i++) {
        double lowest = 0;
        weigh_kept(&lowest, rows->at[i], s);
        n_removed += rows->at[i]->logit < lowest - 0.5;
    }
    return n_removed <= rows->n / 20;
}

/* Beyond 1, an error counts only by its logarithm, so that no spike decides. */
static double loss(const dc_fit_row *row, int side, double error)
{
    return log1p(row->weights[side] * error * error);
}

static void measure(sampler *s, const dc_fit_rows *rows, int side)
{
    s->error = 0;
    for (int i = 0; i < rows->n; i++)
        s->error += loss(rows->at[i], side, predict(rows->at[i], s) - rows->at[i]->logprobs[side]);
}

/* A grid over the whole range, and then ever finer ones around the best point. */
static void improve(sampler *best, int setting, const dc_fit_rows *rows, int side)
{
    double low = log(settings[setting].low), high = log(settings[setting].high),
           center = (low + high) / 2, reach = (high - low) / 2;
    for (int round = 0; round < N_REFINEMENTS; round++, reach /= N_GRID / 2.0) {
        for (int i = 0; i <= N_GRID; i++) {
            sampler next = *best;
            double x = center + reach * (2.0 * i / N_GRID - 1);
            if (x < low - 1e-9 || x > high) continue;
            next.at[setting] = exp(x);
            measure(&next, rows, side);
            if (next.error < best->error) *best = next;
        }
        center = log(best->at[setting]);
    }
}

/* A lower temperature and a tighter cut stand in for each other, so the best fit lies along a
 * valley that moving one at a time cannot follow. This moves them together, by ever smaller steps.
 */
static void polish(sampler *best, unsigned moving, const dc_fit_rows *rows, int side)
{
    enum { N_DIRECTIONS = 3 * 3 * 3, MAX_MOVES = 24, N_HALVINGS = 5 };
    for (int move = 0, halvings = 0; move < MAX_MOVES && halvings < N_HALVINGS; move++) {
        sampler center = *best;
        for (int direction = 0; direction < N_DIRECTIONS; direction++) {
            sampler next = center;
            bool is_allowed = true;
            for (int s = 0, rest = direction; s < N_SETTINGS; s++, rest /= 3) {
                next.at[s] *= exp((rest % 3 - 1) * ldexp(settings[s].step, -halvings));
                is_allowed &= rest % 3 == 1 || (moving & 1U << s && next.at[s] >= settings[s].low &&
                                                next.at[s] <= settings[s].high);
            }
            if (is_allowed) measure(&next, rows, side);
            if (next.error < best->error) *best = next;
        }
        halvings += best->error == center.error;
    }
}

static sampler with_setting(sampler start, int setting, unsigned used, const dc_fit_rows *rows,
                            int side)
{
    improve(&start, setting, rows, side);
    if (used) polish(&start, used | 1U << setting, rows, side);
    return start;
}

/* It removes a quarter of the error; with few rows, chance could do that, so they must show more.
 */
static bool is_much_better(double error, double than, int n_rows)
{
    return error < 0.75 * than && n_rows * log(than / error) > 16 && than > 1e-8 * n_rows;
}

static double error_of_a_bias(const dc_fit_rows *rows, int side)
{
    double gaps[DC_MAX_FIT_ROWS], sum = 0, weights = 0, error = 0;
    for (int i = 0; i < rows->n; i++) {
        gaps[i] = predict(rows->at[i], &plain) - rows->at[i]->logprobs[side];
        sum += rows->at[i]->weights[side] * gaps[i];
        weights += rows->at[i]->weights[side];
    }
    for (int i = 0; i < rows->n; i++)
        error += loss(rows->at[i], side, gaps[i] - sum / weights);
    return error;
}

/* A logprob taken in bf16, as a logit less a logsumexp, is also exactly 0 for a likely token. A
 * real top-p explains the other tokens as well. */
static bool explains_unsure_tokens(const sampler *with, const sampler *without,
                                   const dc_fit_rows *rows, int side)
{
    double gain = 0;
    for (int i = 0; i < rows->n; i++) {
        const dc_fit_row *row = rows->at[i];
        double logprob = row->logprobs[side];
        if (logprob < -0.3)
            gain += fabs(predict(row, without) - logprob) - fabs(predict(row, with) - logprob);
    }
    return gain > 0;
}

/* Adds, one by one, the setting that helps most. */
static sampler fit_side(const dc_fit_rows *rows, int side)
{
    sampler best = plain;
    measure(&best, rows, side);
    double first_error = best.error;
    for (unsigned used = 0; used != ALL_SETTINGS;) {
        sampler next = best;
        unsigned added = 0;
        for (int s = 0; s < N_SETTINGS; s++) {
            sampler tried = used & 1U << s ? best : with_setting(best, s, used, rows, side);
            if (tried.error >= next.error) continue;
            next = tried;
            added = 1U << s;
        }
        if (!is_much_better(next.error, best.error, rows->n)) break;
        best = next;
        used |= added;
    }
    for (int s = 0; s < N_SETTINGS; s++) { /* a later one may have made an earlier one needless */
        sampler without = best;
        without.at[s] = plain.at[s];
        measure(&without, rows, side);
        if (!is_much_better(best.error, without.error, rows->n) ||
            (s == TOP_P && !explains_unsure_tokens(&best, &without, rows, side)))
            best = without;
    }
    bool fits = best.error < fmin(first_error / 2, error_of_a_bias(rows, side));
    return fits && keeps_the_tokens(&best, rows) ? best : plain;
}

/* The share of the gap between the sides that is due to their samplers. */
static double explained_by(const sampler sides[2], const dc_fit_rows *rows)
{
    double before = 0, after = 0;
    for (int i = 0; i < rows->n; i++) {
        const dc_fit_row *row = rows->at[i];
        double gap = row->logprobs[1] - row->logprobs[0];
        int surer = gap > 0;
        before += loss(row, surer, gap);
        after += loss(row, surer, gap - predict(row, &sides[1]) + predict(row, &sides[0]));
    }
    return 1 - after / before;
}

/* A side that no sampler fits may have the same settings as the other, and a bug. So settings are
 * reported only if they account for the gap itself. */
static json_t *describe_settings(const sampler sides[2], const dc_fit_rows *rows)
{
    json_t *patterns = json_array();
    double explained = explained_by(sides, rows);
    for (int s = 0; s < N_SETTINGS && explained > 0.5; s++) {
        for (int side = 0; side < 2; side++) {
            double own = sides[side].at[s], other = sides[!side].at[s];
            double alike = pow(settings[s].alike, other == plain.at[s] ? 1 : 4);
            if (own == plain.at[s] || fmax(own / other, other / own) < alike) continue;
            json_array_append_new(
                patterns, json_pack("{ss ss so ss si so}", "name", settings[s].name, "side",
                                    dc_side_names[side], "value",
                                    s == TOP_K ? json_integer(lround(own))
                                               : dc_json_rounded(own, explained > 0.999 ? 3 : 2),
                                    "from", "logits", "tokens", rows->n, "explained",
                                    dc_json_rounded(explained, 3)));
        }
    }
    return patterns;
}

static double distance(const sampler *s, const dc_fit_rows *rows, int side)
{
    double sum = 0;
    for (int i = 0; i < rows->n; i++)
        sum += fabs(predict(rows->at[i], s) - rows->at[i]->logprobs[side]);
    return sum / rows->n;
}

/* Each side gets the benefit of both samplers. */
static json_t *describe_stray(const sampler sides[2], const dc_fit_rows *rows, double noise)
{
    double from[2];
    for (int side = 0; side < 2; side++)
        from[side] = fmin(distance(&sides[0], rows, side), distance(&sides[1], rows, side));
    int far = from[1] > from[0];
    if (from[far] < 3 * from[!far] || from[far] <= noise) return NULL;
    return json_pack("{ss so so so}", "side", dc_side_names[far], "mean_abs",
                     dc_json_rounded(from[far], 2), "other", dc_json_rounded(from[!far], 2),
                     "temperature", dc_json_rounded(sides[!far].at[TEMPERATURE], 2));
}

dc_fit dc_fit_samplers(const dc_fit_rows *rows, double noise)
{
    if (rows->n < LEAST_ROWS) return (dc_fit){ json_array() };
    sampler sides[] = { fit_side(rows, 0), fit_side(rows, 1) };
    return (dc_fit){ describe_settings(sides, rows), describe_stray(sides, rows, noise) };
}
