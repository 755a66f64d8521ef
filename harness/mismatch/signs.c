/* What tells them apart is the tokens that are almost certain, where rounding leaves almost no gap.
 *
 *   a bias         moves those as much as all others
 *   a temperature  T < 1 multiplies their log-odds by 1 / T if they have one rival, and by more if
 *                  they have several; so the low end of those ratios is 1 / T. Unlikely tokens fall
 *   top-p          leaves them alone in their set, with a logprob of exactly 0
 *   top-k          hardly moves them. Like top-p, it raises the others and lowers none
 *
 * The side with the setting is called sharp, and the other flat. */
#include "harness/mismatch/signs.h"

#include "harness/mismatch/rollouts.h"
#include "harness/result/output.h"

enum { LEAST_TOKENS = 8 };

static int ascending(const void *a, const void *b)
{
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

double dc_quantile(double *values, int n, double share)
{
    if (!n) return NAN;
    qsort(values, n, sizeof *values, ascending);
    return values[(int)(share * (n - 1))];
}

#define EACH_PAIR(p, pairs) \
    for (const dc_logprob_pair *p = (pairs)->at; p < (pairs)->at + (pairs)->n; p++)

static json_t *find_bias(const dc_logprob_pairs *pairs, double noise)
{
    dc_doubles sums = { 0 }, all = { 0 }, likely = { 0 };
    EACH_PAIR (p, pairs) {
        DC_PUSH(sums, p->at[0] + p->at[1]);
        DC_PUSH(all, p->at[DC_TRAINER] - p->at[DC_SAMPLER]);
    }
    double least = dc_quantile(sums.at, sums.n, 1 - fmax(0.1, 4.0 / sums.n));
    EACH_PAIR (p, pairs)
        if (p->at[0] + p->at[1] >= least) DC_PUSH(likely, p->at[DC_TRAINER] - p->at[DC_SAMPLER]);
    double bias = dc_quantile(likely.at, likely.n, 0.5), median = dc_quantile(all.at, all.n, 0.5),
           spread = dc_quantile(likely.at, likely.n, 0.8) - dc_quantile(likely.at, likely.n, 0.2);
    bool is_bias =
        fabs(bias) > noise / 100 && spread < fabs(bias) / 2 && fabs(median - bias) < fabs(bias) / 4;
    free(sums.at);
    free(all.at);
    free(likely.at);
    return !is_bias ? NULL
                    : json_pack("{ss so so}", "name", "bias", "value", dc_json_rounded(median, 3),
                                "of_likeliest", dc_json_rounded(bias, 3));
}

static double log_odds(double logprob)
{
    return logprob < 0 ? logprob - log(-expm1(logprob)) : INFINITY;
}

typedef struct {
    int n, n_rising;
} tally;

static void count(tally *t, double rise)
{
    t->n++;
    t->n_rising += rise > 0;
}

/* At least that share, and so many standard deviations more than a coin would give. */
static bool mostly(int n_so, int n, double share, double deviations)
{
    return n_so >= share * n && 2 * n_so - n > deviations * sqrt(n);
}

typedef struct {
    tally likely, unsure, unlikely;
    dc_doubles ratios;              /* of the log-odds of likely tokens */
    dc_doubles rival_ratios;        /* the same, where top-p would have left a rival */
    dc_doubles scales;              /* the ratios of the logprobs of unlikely tokens */
    dc_doubles certain;             /* the flat probabilities where the sharp one is 1 */
    int n_almost, n_almost_certain; /* that are nearly so when flat, and of those, quite so */
    int n_barely_short;             /* of certain, when sharp */
    int n_falling;                  /* by more than rounding could */
    int n_leaping;                  /* as if a cut had kept under 2% of the probability */
    double kept;                    /* the mean of flat over sharp probability */
} signs;

static signs gather(const dc_logprob_pairs *pairs, int side, double noise)
{
    signs s = { 0 };
    EACH_PAIR (p, pairs) {
        double sharp = p->at[side], flat = p->at[!side], odds = log_odds(flat);
        if (odds > 1.5 && odds < 7) {
            count(&s.likely, sharp - flat);
            DC_PUSH(s.ratios, log_odds(sharp) / odds);
        }
        if (sharp + flat < -1.4) count(&s.unsure, sharp - flat);
        if (sharp + flat < -4) count(&s.unlikely, sharp - flat);
        if (sharp + flat < -4 && flat < 0) DC_PUSH(s.scales, sharp / flat);
        if (odds > 0.7 && sharp < 0) DC_PUSH(s.rival_ratios, log_odds(sharp) / odds);
        bool is_almost = flat > -0.03 && flat < -0.001;
        s.n_almost += is_almost;
        s.n_almost_certain += is_almost && sharp == 0;
        if (sharp == 0) DC_PUSH(s.certain, exp(flat));
        s.n_barely_short += sharp > -1e-4 && sharp < 0;
        s.n_falling += flat - sharp > 3 * noise;
        s.n_leaping += sharp - flat > 4;
        s.kept += exp(fmin(flat - sharp, 1)) / pairs->n;
    }
    return s;
}

static json_t *pattern_of(const char *name, int side, double value, int n_showing, int n)
{
    return json_pack("{ss ss so* ss si si}", "name", name, "side", dc_side_names[side], "value",
                     isnan(value) ? NULL : dc_json_rounded(value, 2), "from", "logprobs", "showing",
                     n_showing, "tokens", n);
}

/* Noise puts some ratios below the true end: a tenth if that is close to 1, and few if it is far.
 */
static double low_end(dc_doubles *ratios)
{
    double median = dc_quantile(ratios->at, ratios->n, 0.5);
    return dc_quantile(ratios->at, ratios->n, 0.02 / fmax(median - 1, 0.2));
}

/* A cut raises all tokens of a position alike. These faults raise a token more, the less likely it
 * is: a floor, the best token's logprob in place of the drawn one's, and a factor on the logprobs.
 * And a sum over the vocabulary in fp32 drops a tail by itself, if a very small one. */
static bool may_be_cut(signs *s, int n)
{
    double *scales = s->scales.at, median = dc_quantile(scales, s->scales.n, 0.5),
           spread = dc_quantile(scales, s->scales.n, 0.9) - dc_quantile(scales, s->scales.n, 0.1);
    return s->kept < 0.999 && s->n_leaping <= n / 200 &&
           !(s->scales.n >= LEAST_TOKENS && spread < (1 - median) / 3);
}

static void find_sampler(json_t *patterns, const dc_logprob_pairs *pairs, int side, double noise)
{
    signs s = gather(pairs, side, noise);
    bool has_nucleus = s.n_almost >= LEAST_TOKENS && s.n_almost_certain >= 0.9 * s.n_almost &&
                       s.n_barely_short <= s.certain.n / 20;
    bool unlikely_fall = mostly(s.unlikely.n - s.unlikely.n_rising, s.unlikely.n, 0.6, 1.5),
         none_fall = s.n_falling <= pairs->n / 200 && s.kept > 0.3 &&
                     mostly(s.unsure.n_rising, s.unsure.n, 0.7, 4.5);
    double ratio = low_end(has_nucleus ? &s.rival_ratios : &s.ratios);
    bool likely_rise = mostly(s.likely.n_rising, s.likely.n, 0.9, 4) && ratio > 1.02,
         has_temperature = likely_rise && (unlikely_fall || s.n_falling > pairs->n / 200);
    if (has_temperature) /* top-p takes away the tokens that would give its value */
        json_array_append_new(patterns,
                              pattern_of("temperature", side, has_nucleus ? NAN : 1 / ratio,
                                         s.likely.n_rising, s.likely.n));
    if (has_nucleus && (likely_rise || none_fall)) {
        double top_p =
            none_fall && !has_temperature ? dc_quantile(s.certain.at, s.certain.n, 0.02) : NAN;
        json_array_append_new(patterns,
                              pattern_of("top_p", side, top_p, s.n_almost_certain, s.n_almost));
    } else if (none_fall && !has_temperature && may_be_cut(&s, pairs->n)) {
        json_t *top_k = pattern_of("top_k", side, NAN, s.unsure.n_rising, s.unsure.n);
        json_object_set_new(top_k, "kept", dc_json_rounded(s.kept, s.kept > 0.99 ? 3 : 2));
        json_array_append_new(patterns, top_k);
    }
    free(s.ratios.at);
    free(s.rival_ratios.at);
    free(s.scales.at);
    free(s.certain.at);
}

void dc_signs_read(json_t *patterns, const dc_logprob_pairs *pairs, double noise)
{
    if (pairs->n < LEAST_TOKENS || json_array_append_new(patterns, find_bias(pairs, noise)) == 0)
        return;
    for (int side = 0; side < 2; side++)
        find_sampler(patterns, pairs, side, noise);
}
