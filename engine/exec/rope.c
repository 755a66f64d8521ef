#include "engine/exec/rope.h"

#include "base/mem.h"
#include "kernels/precise.h"

/* The pair, or the place between two, that turns so many times in the original context. */
static double pair_that_turns(const dc_rope *rope, double turns)
{
    return rope->n_pairs * dc_precise_log(rope->original_context / (turns * 2 * DC_PI)) /
           dc_precise_log(rope->theta);
}

/* YaRN blends by the pair's number, where llama3 does by its turns. */
static float yarn_frequency(const dc_rope *rope, int pair, float period)
{
    double first = pair_that_turns(rope, rope->high_factor),
           last = pair_that_turns(rope, rope->low_factor);
    first = fmax(rope->has_whole_ramp ? floor(first) : first, 0);
    last = fmin(rope->has_whole_ramp ? ceil(last) : last, 2 * rope->n_pairs - 1);
    float ramp = ((float)pair - (float)first) / (float)(last == first ? 0.001 : last - first);
    float kept = 1 - fminf(fmaxf(ramp, 0), 1);
    return 1.0f / ((float)rope->factor * period) * (1 - kept) + 1.0f / period * kept;
}

/* Rounded to fp32 where transformers rounds, since models were trained with those angles. */
static float frequency_of(const dc_rope *rope, int table, int pair)
{
    float exponent = (float)pair / (float)rope->n_pairs;
    float period = (float)dc_precise_pow(rope->theta, exponent), plain = 1.0f / period;
    if (rope->scaling == DC_ROPE_PLAIN) return plain;
    if (rope->scaling == DC_ROPE_YARN) return yarn_frequency(rope, pair, period);
    if (rope->divisors) return 1.0f / (rope->divisors[table * rope->n_pairs + pair] * period);
    float slowed = plain / (float)rope->factor;
    if (rope->scaling == DC_ROPE_LINEAR) return slowed;

    double turns = rope->original_context * plain / (2 * DC_PI);
    if (turns >= rope->high_factor) return plain;
    if (turns <= rope->low_factor) return slowed;
    double blend = (turns - rope->low_factor) / (rope->high_factor - rope->low_factor);
    return (float)((1 - blend) * slowed + blend * plain);
}

static void fill(float *out, const dc_rope *rope, int table, int n_positions)
{
    size_t n = rope->n_pairs;
    for (size_t pair = 0; pair < n; pair++) {
        float frequency = frequency_of(rope, table, (int)pair);
        for (int position = 0; position < n_positions; position++) {
            double sine, cosine;
            dc_precise_sincos(&sine, &cosine, (float)position * frequency);
            out[2 * n * position + pair] = (float)cosine * (float)rope->magnitude;
            out[2 * n * position + n + pair] = (float)sine * (float)rope->magnitude;
        }
    }
}

float *dc_rope_load(dc_device *device, const dc_rope *rope, int n_positions)
{
    size_t size = 2 * (size_t)rope->n_pairs * n_positions, n_tables = dc_rope_n_tables(rope);
    float *angles = dc_alloc(n_tables * size, sizeof *angles);
    for (size_t table = 0; table < n_tables; table++)
        fill(angles + table * size, rope, (int)table, n_positions);
    float *loaded = dc_device_clone(device, angles, n_tables * size * sizeof *angles);
    free(angles);
    return loaded;
}

bool dc_rope_equal(const dc_rope *a, const dc_rope *b)
{
    return a->n_pairs == b->n_pairs && a->theta == b->theta && a->scaling == b->scaling &&
           a->factor == b->factor && a->low_factor == b->low_factor &&
           a->high_factor == b->high_factor && a->original_context == b->original_context &&
           a->magnitude == b->magnitude && a->has_whole_ramp == b->has_whole_ramp &&
           a->divisors == b->divisors;
}
