/* mma_probe.h: what a GPU's tensor cores really compute, beside our model of them (dc_mma).
 *
 * A matmul rounds its result to 16 bits, which hides nearly every difference in how it was summed.
 * So a probe gives seeded operands to one bare instruction and compares its fp32 results. They can
 * be saved, so that a rule that we have wrong can be worked out away from the GPU. */
#ifndef DC_MMA_PROBE_H
#define DC_MMA_PROBE_H

#include "base/safetensors.h"
#include "kernels/device.h"
#include "kernels/mma_tile.h"

extern const char *const dc_mma_instruction_names[];
extern const int dc_n_mma_probes;

/* The tensors GPU/INSTRUCTION/DTYPE/PROBE/a, b, c and d, each a list of tiles. Zeroed is empty. */
typedef DC_LIST(dc_stored_tensor) dc_mma_results;
void dc_mma_results_release(dc_mma_results *results);

/* Adds probe number `index` to `results`, and fails unless they are those of `family`. The error
 * tells how many differ, and the first. With DC_NO_TENSOR_CORES nothing is compared. */
dc_status dc_mma_probe(dc_mma_results *results, dc_device *gpu, int ordinal,
                       dc_mma_instruction instruction, int index, dc_tensor_cores family,
                       dc_error *err);

/* One bf16 matmul by the vendor's library, which must be open, beside one pass of the model of the
 * GPU's family. Where their bits are equal, a CPU can replay such calls. */
typedef struct {
    int n_outputs, n_equal;
    int n_splits; /* that the library made */
} dc_vendor_match;

dc_vendor_match dc_mma_probe_vendor(dc_device *gpu);

#endif
