#include "kernels/precise.h"

#include <math.h>

static const double LN2 = 0.69314718055994530942;

double dc_precise_log(double x)
{
    int n;
    double m = frexp(x, &n); /* exact */
    double s = (m - 1) / (m + 1), series = 0;
    for (int k = 39; k > 0; k -= 2)
        series = series * s * s + 2.0 / k;
    return n * LN2 + s * series;
}

double dc_precise_pow(double base, double exponent)
{
    double x = exponent * dc_precise_log(base);
    int n = (int)(x / LN2);
    double r = x - n * LN2, series = 1;
    for (int k = 20; k > 0; k--)
        series = 1 + series * r / k;
    return ldexp(series, n); /* exact */
}

void dc_precise_sincos(double *sine, double *cosine, double angle)
{
    long long quadrant = (long long)(angle * (2 / DC_PI) + 0.5);
    double r = fma((double)quadrant, -DC_PI / 2, angle);
    r -= (double)quadrant * 6.123233995736766e-17; /* what a double lacks of pi / 2 */
    double s = 1, c = 1;
    for (int k = 16; k > 0; k -= 2) {
        s = 1 - s * r * r / (k * (k + 1));
        c = 1 - c * r * r / (k * (k - 1));
    }
    const double turn[4] = { s * r, c, -s * r, -c };
    *sine = turn[quadrant % 4];
    *cosine = turn[(quadrant + 1) % 4];
}
