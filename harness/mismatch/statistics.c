#include "harness/mismatch/statistics.h"

/* As verl and slime clamp a log-ratio before they square its weight. */
static double squared_weight_less_one(double log_ratio)
{
    return expm1(2 * fmax(-20, fmin(log_ratio, 20)));
}

/* Welford's running moments, which lose nothing when all probabilities are close to 1. */
typedef struct {
    double n, mean[2], squares[2], products;
} correlation;

static void correlate(correlation *c, const double p[2])
{
    double before[] = { p[0] - c->mean[0], p[1] - c->mean[1] };
    c->n++;
    for (int side = 0; side < 2; side++) {
        c->mean[side] += before[side] / c->n;
        c->squares[side] += before[side] * (p[side] - c->mean[side]);
    }
    c->products += before[0] * (p[1] - c->mean[1]);
}

typedef struct {
    double weights, squared_weights;
    correlation probabilities;
} sums;

static void add_rollout(dc_gap_stats *s, sums *more, const dc_rollout *r)
{
    long long n_before = s->n_tokens;
    double total = 0;
    for (int i = 0; i < r->n; i++) {
        if (!dc_rollout_counts(r, i)) continue;
        double d = dc_rollout_gap(r, i), w = exp(d),
               p[] = { exp(r->logprobs[0][i]), exp(r->logprobs[1][i]) };
        s->n_tokens++;
        s->n_differing += d != 0;
        s->n_not_finite += !isfinite(d);
        if (!isfinite(d)) continue;
        total += d;
        s->at[DC_STAT_MEAN_ABS] += fabs(d);
        s->at[DC_STAT_MAX_ABS] = fmax(s->at[DC_STAT_MAX_ABS], fabs(d));
        s->at[DC_STAT_K3] += expm1(d) - d;
        s->at[DC_STAT_MULT_ERROR] += exp(fabs(d));
        s->at[DC_STAT_PROB_GAP] += fabs(p[1] - p[0]);
        s->at[DC_STAT_CHI2_TOKEN] += squared_weight_less_one(d);
        more->weights += w;
        more->squared_weights += w * w;
        correlate(&more->probabilities, p);
    }
    s->n_sequences += s->n_tokens > n_before;
    s->at[DC_STAT_MEAN] += total;
    s->at[DC_STAT_CHI2_SEQ] += squared_weight_less_one(total);
}

dc_gap_stats dc_gap_stats_of(const dc_rollouts *rollouts)
{
    static const dc_stat means[] = { DC_STAT_MEAN,       DC_STAT_MEAN_ABS, DC_STAT_K3,
                                     DC_STAT_MULT_ERROR, DC_STAT_PROB_GAP, DC_STAT_CHI2_TOKEN };
    dc_gap_stats s = { 0 };
    sums more = { 0 };
    for (int i = 0; i < rollouts->n; i++)
        add_rollout(&s, &more, &rollouts->at[i]);
    const correlation *c = &more.probabilities;
    for (int i = 0; i < DC_COUNT(means); i++)
        s.at[means[i]] /= c->n;
    s.at[DC_STAT_K1] = 0 - s.at[DC_STAT_MEAN];
    s.at[DC_STAT_CHI2_SEQ] /= (double)s.n_sequences;
    s.at[DC_STAT_ESS] = more.weights / c->n * more.weights / more.squared_weights;
    s.at[DC_STAT_PEARSON] =
        s.n_differing ? c->products / sqrt(c->squares[0]) / sqrt(c->squares[1]) : 1;
    return s;
}

bool dc_gap_stats_pass(const dc_gap_stats *s, const dc_limits *limits)
{
    for (int stat = 0; stat < DC_N_STATS; stat++)
        if (limits->given & 1U << stat && !dc_limit_holds(limits, stat, s->at[stat])) return false;
    return limits->given && !s->n_not_finite;
}

static json_t *exactly(double value)
{
    return isfinite(value) ? json_real(value) : dc_json_from_float((float)value);
}

json_t *dc_gap_stats_to_json(const dc_gap_stats *s, const dc_limits *limits)
{
    json_t *json = json_pack("{sI sI sI sI}", "tokens", s->n_tokens, "sequences", s->n_sequences,
                             "differing", s->n_differing, "not_finite", s->n_not_finite),
           *held = json_object();
    for (int stat = 0; stat < DC_N_STATS; stat++) {
        const char *name = dc_stat_specs[stat].name;
        json_object_set_new(json, name, exactly(s->at[stat]));
        if (limits->given & 1U << stat)
            json_object_set_new(held, name,
                                json_pack("{sf sb}", "limit", limits->at[stat], "met",
                                          dc_limit_holds(limits, stat, s->at[stat])));
    }
    json_object_set_new(json, "limits", held);
    return json;
}
