/* Faults in one place are found first and set aside, and signs.c reads what is left. A place counts
 * only if its gap is both several times that of the rest and beyond rounding: healthy runs may
 * agree to the bit in some rollouts, or up to some position, and differ by rounding in the others.
 */
#include "harness/mismatch/patterns.h"

#include "harness/mismatch/signs.h"
#include "harness/result/output.h"
#include "kernels/dtype.h"

#include <limits.h>

enum { CONTRAST = 3, CONTRAST_BESIDE_SETTINGS = 8 };
enum { LEAST_TOKENS = 8, MAX_PAIRS = 100000, MAX_NAMED = 8, SPIKE = 10 /* times the noise */ };

/* The largest mean gap that counts as rounding: two to three times SmolLM2-135M's in bf16. */
static const struct {
    dc_dtype dtype;
    double noise;
} noises[] = { { DC_FP32, 1e-4 }, { DC_FP16, 0.0125 }, { DC_BF16, 0.1 } };

double dc_noise_of(int dtype)
{
    int i = 0;
    while (i < DC_COUNT(noises) - 1 && (int)noises[i].dtype != dtype)
        i++;
    return noises[i].noise;
}

typedef struct {
    const dc_rollouts *rollouts;
    double noise;
    double contrast; /* how many times the rest's gap a place must have */

    /* What has been set aside: */
    bool *is_bad; /* by rollout */
    int onset;    /* INT_MAX for none */
    bool onset_is_absolute;
    double center, spike; /* gaps further than `spike` from `center` */
} search;

static int position_of(const dc_rollout *r, int i, bool is_absolute)
{
    return i + (is_absolute ? dc_rollout_n_prompt(r) : 0);
}

static bool is_left(const search *s, const dc_rollout *r, int i)
{
    return !s->is_bad[r - s->rollouts->at] && position_of(r, i, s->onset_is_absolute) < s->onset &&
           fabs(dc_rollout_gap(r, i) - s->center) <= s->spike;
}

static json_t *find_shift(const dc_rollouts *rollouts)
{
    double sums[3] = { 0 }, n = 0; /* with the trainer's taken from one before, to one after */
    EACH_GAP (r, i, rollouts) {
        if (!i || i == r->n - 1 || !dc_rollout_has_gap(r, i - 1) || !dc_rollout_has_gap(r, i + 1))
            continue;
        for (int k = 0; k < 3; k++)
            sums[k] += fabs(r->logprobs[DC_TRAINER][i + k - 1] - r->logprobs[DC_SAMPLER][i]);
        n++;
    }
    int by = sums[0] < sums[2] ? -1 : 1;
    if (n < LEAST_TOKENS || !(sums[1 + by] < sums[1] / 3)) return NULL;
    return json_pack("{ss si so so}", "name", "shift", "value", by, "mean_abs",
                     dc_json_rounded(sums[1] / n, 3), "rest", dc_json_rounded(sums[1 + by] / n, 3));
}

/* The gap of some tokens. It is weighed against their doubt, since any fault of the logits moves a
 * likely token less, and some texts are all likely tokens. */
typedef struct {
    double n, n_large, gap, clipped, doubt;
} level;

static void add_token(level *l, const search *s, const dc_rollout *r, int i)
{
    double gap = fabs(dc_rollout_gap(r, i) - s->center),
           likeliest = fmax(r->logprobs[0][i], r->logprobs[1][i]);
    l->n++;
    l->n_large += gap > 2 * s->noise;
    l->gap += gap;
    l->clipped += DC_MIN(gap, SPIKE * s->noise);
    l->doubt += 0.05 + DC_MIN(fabs(likeliest), 1);
}

static void add_level(level *l, const level *more, double sign)
{
    *l = (level){ l->n + sign * more->n, l->n_large + sign * more->n_large,
                  l->gap + sign * more->gap, l->clipped + sign * more->clipped,
                  l->doubt + sign * more->doubt };
}

static double height(const level *l)
{
    return DC_MAX(l->clipped, 0) / l->doubt;
}

static bool stands_out(const search *s, const level *l, double usual)
{
    return l->clipped > s->noise * l->n && l->n_large >= fmax(4, l->n / 10) &&
           height(l) > usual * fmax(s->contrast, 1 + 10 / sqrt(l->n));
}

static json_t *contrast_of(const char *name, const level *odd, const level *rest)
{
    return json_pack("{ss so so}", "name", name, "mean_abs", dc_json_rounded(odd->gap / odd->n, 3),
                     "rest", dc_json_rounded(fmax(rest->gap, 0) / rest->n, 3));
}

/* The caller frees them. */
static level *levels_of_rollouts(const search *s)
{
    level *levels = dc_alloc(s->rollouts->n, sizeof *levels);
    EACH_GAP (r, i, s->rollouts)
        if (is_left(s, r, i)) add_token(&levels[r - s->rollouts->at], s, r, i);
    return levels;
}

/* Most padded rollouts must show it, or one bad rollout that happens to be padded would do. */
static json_t *find_padding(search *s)
{
    const dc_rollouts *all = s->rollouts;
    level *levels = levels_of_rollouts(s), totals[2] = { 0 };
    for (int i = 0; i < all->n; i++)
        add_level(&totals[all->at[i].is_left_padded], &levels[i], 1);
    int n_padded = 0, n_showing = 0;
    for (int i = 0; i < all->n; i++) {
        if (!all->at[i].is_left_padded || !levels[i].n) continue;
        n_padded++;
        n_showing += height(&levels[i]) > 2 * height(&totals[0]);
    }
    free(levels);
    if (totals[0].n < LEAST_TOKENS || n_showing < 2 || 2 * n_showing <= n_padded ||
        !stands_out(s, &totals[1], height(&totals[0])))
        return NULL;
    for (int i = 0; i < all->n; i++)
        s->is_bad[i] = all->at[i].is_left_padded;
    json_t *found = contrast_of("padding", &totals[1], &totals[0]);
    dc_json_extend(found, json_pack("{si si}", "showing", n_showing, "sequences", n_padded));
    return found;
}

typedef struct {
    int position;
    bool is_absolute;
    level before, after;
    double cost;
} split;

/* The log-likelihood, negated, if gaps are exponential with that mean. */
static double cost_of(const search *s, const level *l)
{
    return l->n * log(height(l) + s->noise / 10);
}

static void try_splits(split *best, const search *s, bool is_absolute)
{
    int end = 0;
    for (int i = 0; i < s->rollouts->n; i++)
        end = DC_MAX(end, position_of(&s->rollouts->at[i], s->rollouts->at[i].n, is_absolute));
    level *at = dc_alloc(end, sizeof *at);
    EACH_GAP (r, i, s->rollouts)
        if (is_left(s, r, i)) add_token(&at[position_of(r, i, is_absolute)], s, r, i);
    split next = { .is_absolute = is_absolute };
    for (int p = 0; p < end; p++)
        add_level(&next.after, &at[p], 1);
    for (; next.position < end && next.after.n >= LEAST_TOKENS; next.position++) {
        next.cost = cost_of(s, &next.before) + cost_of(s, &next.after);
        if (next.before.n >= LEAST_TOKENS && height(&next.after) > height(&next.before) &&
            next.cost < best->cost - 1e-6)
            *best = next;
        add_level(&next.before, &at[next.position], 1);
        add_level(&next.after, &at[next.position], -1);
    }
    free(at);
}

/* Most rollouts that get there must show it, or one long bad rollout would pass for an onset. */
static json_t *find_onset(search *s)
{
    split best = { .cost = INFINITY };
    try_splits(&best, s, true);
    try_splits(&best, s, false);
    if (!best.after.n || !stands_out(s, &best.after, height(&best.before))) return NULL;
    double n_spared = best.before.n * best.after.n_large / best.after.n - best.before.n_large;
    if (n_spared < LEAST_TOKENS) return NULL; /* so few can escape a large gap by chance */
    int n_reaching = 0, n_showing = 0;
    bool has_prompts = false;
    for (const dc_rollout *r = s->rollouts->at; r < s->rollouts->at + s->rollouts->n; r++) {
        level parts[2] = { 0 };
        for (int i = 0; i < r->n; i++)
            if (dc_rollout_has_gap(r, i) && is_left(s, r, i))
                add_token(&parts[position_of(r, i, best.is_absolute) >= best.position], s, r, i);
        has_prompts |= dc_rollout_n_prompt(r) > 0;
        n_reaching += parts[1].n >= 4;
        n_showing += parts[1].n >= 4 &&
                     height(&parts[1]) > 2 * height(parts[0].n >= 4 ? parts : &best.before);
    }
    if (2 * n_showing <= n_reaching) return NULL;
    s->onset = best.position;
    s->onset_is_absolute = best.is_absolute;
    json_t *onset = contrast_of("onset", &best.after, &best.before);
    dc_json_extend(onset, json_pack("{si ss si si}", "value", best.position, "counted_from",
                                    best.is_absolute && has_prompts ? "prompt" : "response",
                                    "showing", n_showing, "sequences", n_reaching));
    return onset;
}

static json_t *find_bad_rollouts(search *s)
{
    const dc_rollouts *all = s->rollouts;
    level *levels = levels_of_rollouts(s), totals[2] = { 0 };
    dc_doubles heights = { 0 };
    for (int i = 0; i < all->n; i++)
        if (levels[i].n >= LEAST_TOKENS) DC_PUSH(heights, height(&levels[i]));
    double usual = dc_quantile(heights.at, heights.n, 0.5);
    json_t *names = json_array(), *bad = NULL;
    int n_bad = 0;
    for (int i = 0; i < all->n; i++) {
        bool is_bad = levels[i].n >= LEAST_TOKENS && stands_out(s, &levels[i], usual);
        s->is_bad[i] |= is_bad;
        add_level(&totals[is_bad], &levels[i], 1);
        if (!is_bad || n_bad++ >= MAX_NAMED) continue;
        json_array_append_new(names, all->at[i].id ? dc_json_from_string(all->at[i].id)
                                                   : json_sprintf("row %d", all->at[i].line));
    }
    if (n_bad) {
        bad = contrast_of("bad_rollouts", &totals[1], &totals[0]);
        dc_json_extend(bad, json_pack("{si sO}", "value", n_bad, "first", names));
    }
    json_decref(names);
    free(heights.at);
    free(levels);
    return bad;
}

static json_t *find_spikes(search *s)
{
    level rest = { 0 }, spikes = { 0 };
    EACH_GAP (r, i, s->rollouts)
        if (is_left(s, r, i)) add_token(&rest, s, r, i);
    double least = fmax(SPIKE * s->noise, 7 * s->contrast * rest.clipped / rest.n);
    EACH_GAP (r, i, s->rollouts)
        if (is_left(s, r, i) && fabs(dc_rollout_gap(r, i) - s->center) > least)
            add_token(&spikes, s, r, i);
    if (!spikes.n || rest.n < LEAST_TOKENS || spikes.n > fmax(1, rest.n / 25)) return NULL;
    add_level(&rest, &spikes, -1);
    bool is_a_tail = s->contrast == CONTRAST && rest.gap > fmax(s->noise * rest.n, 4 * spikes.gap);
    if (is_a_tail) return NULL; /* of a fault that is everywhere, and has no other name */
    s->spike = least;
    json_t *found = contrast_of("spikes", &spikes, &rest);
    json_object_set_new(found, "value", json_integer((json_int_t)spikes.n));
    return found;
}

/* Of an even sample of what is left. */
static json_t *read_signs(const search *s)
{
    long long n = 0, seen = 0;
    for (int i = 0; i < s->rollouts->n; i++)
        n += s->rollouts->at[i].n;
    long long stride = (n / MAX_PAIRS + 1) | 1;
    dc_logprob_pairs pairs = { 0 };
    EACH_GAP (r, i, s->rollouts)
        if (is_left(s, r, i) && seen++ % stride == 0)
            DC_PUSH(pairs, (dc_logprob_pair){ { r->logprobs[0][i], r->logprobs[1][i] } });
    json_t *signs = json_array();
    dc_signs_read(signs, &pairs, s->noise);
    free(pairs.at);
    return signs;
}

/* A sampler's settings move some texts much more than others, so beside those a place must stand
 * out further. */
json_t *dc_patterns_find(const dc_rollouts *rollouts, json_t *fitted, int dtype)
{
    json_t *patterns = json_array(), *places = json_array();
    search s = { rollouts,         dc_noise_of(dtype),
                 CONTRAST,         dc_alloc(rollouts->n, sizeof(bool)),
                 .onset = INT_MAX, .spike = INFINITY };
    if (json_array_append_new(patterns, find_shift(rollouts)) != 0) {
        json_array_extend(patterns, fitted);
        json_t *signs = read_signs(&s), *first = json_array_get(signs, 0);
        if (dc_streq(dc_json_string(first, "name"), "bias") && !json_array_size(patterns))
            s.center = dc_json_number(first, "value");
        else if (first || json_array_size(patterns))
            s.contrast = CONTRAST_BESIDE_SETTINGS;
        json_array_append_new(places, find_padding(&s));
        json_array_append_new(places, find_onset(&s));
        json_array_append_new(places, find_bad_rollouts(&s));
        json_array_append_new(places, find_spikes(&s));
        if (json_array_size(places)) {
            json_decref(signs);
            signs = read_signs(&s);
        }
        if (!json_array_size(patterns)) json_array_extend(patterns, signs);
        json_array_extend(patterns, places);
        json_decref(signs);
    }
    json_decref(places);
    free(s.is_bad);
    return patterns;
}

/* Rounding has no direction: its mean is small beside its size, or within chance of 0. The
 * exception is the fp32 sum over the vocabulary, which drops its smallest terms. */
json_t *dc_noise_describe(const dc_gap_stats *stats, int dtype)
{
    double size = stats->at[DC_STAT_MEAN_ABS];
    double drift = size * fmax(1 / 3.0, 6 / sqrt((double)stats->n_tokens));
    if (stats->n_not_finite || fabs(stats->at[DC_STAT_MEAN]) > fmax(drift, dc_noise_of(DC_FP32)))
        return NULL;
    for (int i = 0; i < DC_COUNT(noises); i++)
        if (size <= noises[i].noise && stats->at[DC_STAT_MAX_ABS] <= SPIKE * noises[i].noise)
            return json_pack("{ss sf sb}", "dtype", dc_dtype_names[noises[i].dtype], "bound",
                             noises[i].noise, "expected", noises[i].noise <= dc_noise_of(dtype));
    return NULL;
}
