/* quantize_oracle.h: the oracle's part for roundings to fp8 and fp4. Where fp32's error in a
 * quotient could tip it over to the next level, the bound spans both. */
#ifndef DC_QUANTIZE_ORACLE_H
#define DC_QUANTIZE_ORACLE_H

#include "kernels/oracle.h"

double dc_oracle_peak(const float *x, size_t n);
dc_exact dc_oracle_find_scale(double peak, const dc_rounding *rounding);
dc_exact dc_oracle_quantize(float x, float scale, dc_levels levels, dc_dtype dtype);

#endif
