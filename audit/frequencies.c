#include "audit/frequencies.h"

#include "audit/envelope.h"

enum { MAX_POSITIONS = 256 };

/* The share of the pattern that was found must be this near to 1, and so many standard errors
 * from 0. */
static const double TOLERANCE = 0.25, SIGNIFICANCE = 8;

/* By how much one pair of columns was turned at one position. */
typedef struct {
    int position, pair;
    double angle;
} turn;

typedef DC_LIST(turn) turns;

/* All heads share a table's entry and its rounding, so together they make one measurement. */
static void measure_row(turns *out, const dc_tap *tap, int position, const float *x, const float *y)
{
    int n = tap->rope.n_pairs;
    for (int pair = 0; pair < n; pair++) {
        double cosine = 0, sine = 0;
        for (int i = pair; i < tap->width; i += tap->heads.dim) {
            cosine += (double)x[i] * y[i] + (double)x[i + n] * y[i + n];
            sine += (double)x[i] * y[i + n] - (double)x[i + n] * y[i];
        }
        if (isnormal(hypot(cosine, sine)))
            DC_PUSH(*out, (turn){ position, pair, atan2(sine, cosine) });
    }
}

static turns measure(const dc_stored_rows *s, int index)
{
    const dc_tap *tap = &s->graph->taps.at[index];
    float *x = dc_alloc(2 * (size_t)tap->width, sizeof *x), *y = x + tap->width;
    turns all = { 0 };
    int stride = DC_CEIL_DIV(s->tokens.n, MAX_POSITIONS);
    for (int position = 1; position < s->tokens.n; position += stride)
        if (s->read(x, s->context, tap->inputs[0], position) &&
            s->read(y, s->context, index, position))
            measure_row(&all, tap, position, x, y);
    free(x);
    return all;
}

/* A least-squares fit of the pattern. Its standard error comes from the residuals, but an angle is
 * never trusted to under an eighth of a rounding. Residuals beyond rounding mean some other fault.
 */
static bool fit(dc_violation *out, const turns *all, const dc_rope *rope, int table,
                dc_dtype narrow, double unit)
{
    double pattern = 0, found = 0, residuals = 0, allowed = 0, largest = 0;
    for (const turn *t = all->at; t < all->at + all->n; t++) {
        dc_exact exact = dc_rope_frequency(rope, table, t->pair);
        float rounded = dc_round((float)exact.value, narrow);
        double shift = t->position * (rounded - exact.value), weight = shift * shift,
               residual = remainder(t->angle - (double)t->position * rounded, 2 * M_PI),
               bound = 2 * unit + t->position * exact.bound;
        pattern += weight;
        found += shift * (shift + residual);
        residuals += weight * residual * residual;
        allowed += weight * bound * bound;

        /* Its place is where it outgrows half a rounding, or else where it is largest. */
        if (fabs(shift) <= largest || (largest > unit / 2 && t->position > out->at.position))
            continue;
        largest = fabs(shift);
        *out = (dc_violation){ .n_elements = 1,
                               .at.position = t->position,
                               .column = t->pair,
                               .value = rounded,
                               .exact = exact,
                               .aspect = DC_ASPECT_FREQUENCY,
                               .frequencies = narrow };
    }
    return pattern > 0 && residuals <= allowed && fabs(found / pattern - 1) <= TOLERANCE &&
           found >= SIGNIFICANCE * fmax(sqrt(residuals), unit / 8 * sqrt(pattern));
}

bool dc_find_rounded_frequencies(dc_violation *out, const dc_stored_rows *s, int tap)
{
    const dc_rope *rope = &s->graph->taps.at[tap].rope;
    double unit = dc_rounding_unit(s->dtype);
    turns all = measure(s, tap);
    bool fits = false;
    for (int table = 0; all.n && !fits && table < dc_rope_n_tables(rope); table++)
        fits = fit(out, &all, rope, table, DC_BF16, unit) ||
               fit(out, &all, rope, table, DC_FP16, unit);
    out->at.tap = tap;
    free(all.at);
    return fits;
}
