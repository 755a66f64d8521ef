#include "engine/exec/rope.h"

#include "base/mem.h"
#include "kernels/precise.h"

/* Rounded to fp32 where transformers rounds, since models were trained with those angles. */
static float frequency_of(const dc_rope *rope, int pair)
{
    float exponent = (float)pair / (float)rope->n_pairs;
    float plain = 1.0f / (float)dc_precise_pow(rope->theta, exponent);
    if (rope->scaling == DC_ROPE_PLAIN) return plain;
    float slowed = plain / (float)rope->factor;
    if (rope->scaling == DC_ROPE_LINEAR) return slowed;

    /* llama3 slows the pairs that turn seldom within the original context, and blends in between.
     */
    double turns = rope->original_context * plain / (2 * DC_PI);
    if (turns >= rope->high_factor) return plain;
    if (turns <= rope->low_factor) return slowed;
    double blend = (turns - rope->low_factor) / (rope->high_factor - rope->low_factor);
    return (float)((1 - blend) * slowed + blend * plain);
}

float *dc_rope_table(const dc_rope *rope, int n_positions)
{
    size_t n = rope->n_pairs;
    float *table = dc_alloc(2 * n * n_positions, sizeof *table);
    for (size_t pair = 0; pair < n; pair++) {
        float frequency = frequency_of(rope, (int)pair);
        for (int position = 0; position < n_positions; position++) {
            double sine, cosine;
            dc_precise_sincos(&sine, &cosine, (float)position * frequency);
            table[2 * n * position + pair] = (float)cosine;
            table[2 * n * position + n + pair] = (float)sine;
        }
    }
    return table;
}

bool dc_rope_equal(const dc_rope *a, const dc_rope *b)
{
    return a->n_pairs == b->n_pairs && a->theta == b->theta && a->scaling == b->scaling &&
           a->factor == b->factor && a->low_factor == b->low_factor &&
           a->high_factor == b->high_factor && a->original_context == b->original_context;
}
