/* precise.h: double-precision functions for tables that the host computes once, such as RoPE's.
 * Like arith.h they avoid libm, whose last bit differs between versions. */
#ifndef DC_PRECISE_H
#define DC_PRECISE_H

#define DC_PI 3.14159265358979323846

double dc_precise_log(double x);                     /* x > 0 */
double dc_precise_pow(double base, double exponent); /* base > 0, result in [1e-300, 1e300] */
void dc_precise_sincos(double *sine, double *cosine, double angle); /* angle in [0, 1e9] */

#endif
