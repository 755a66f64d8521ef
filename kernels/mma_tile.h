/* mma_tile.h: the operands and the raw result of one tensor-core instruction, as a probe of a GPU
 * sees them. Compiled as C and as CUDA. */
#ifndef DC_MMA_TILE_H
#define DC_MMA_TILE_H

#include <stdint.h>

typedef enum { DC_MMA_SYNC, DC_WGMMA } dc_mma_instruction;

enum { DC_PROBE_ROWS = 64, DC_PROBE_COLUMNS = 8, DC_PROBE_K = 16, DC_PROBE_THREADS = 128 };

/* d[i][j] = c[i][j] + the sum over k of a[i][k] * b[j][k], with factors in fp16 or bf16. */
typedef struct {
    uint16_t a[DC_PROBE_ROWS][DC_PROBE_K], b[DC_PROBE_COLUMNS][DC_PROBE_K];
    float c[DC_PROBE_ROWS][DC_PROBE_COLUMNS], d[DC_PROBE_ROWS][DC_PROBE_COLUMNS];
} dc_mma_tile;

typedef struct {
    dc_mma_tile *tiles;
} dc_probe_args;

#endif
