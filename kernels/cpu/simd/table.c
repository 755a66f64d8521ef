#include "kernels/cpu/simd/simd.h"

#define SLOT(name) .name = SIMD(name),
const dc_ops SIMD(ops) = { DC_EACH_OP(SLOT) SLOT(load_matrix) };
