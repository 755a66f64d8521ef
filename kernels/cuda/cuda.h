/* cuda.h: the CUDA back end. The driver, cuBLASLt and NCCL are opened when they are first needed,
 * so one binary starts on any machine. In a build without them, these calls fail and say so. */
#ifndef DC_CUDA_H
#define DC_CUDA_H

#include "kernels/collectives.h"
#include "kernels/mma_tile.h"

/* DC_NOT_FOUND, with the reason, without a GPU or a driver that can run our kernels. DC_ERROR if
 * there is a driver and it is broken. */
dc_status dc_cuda_count(int *n_devices, dc_error *err);

/* DC_NOT_FOUND for a GPU that is too old. */
dc_status dc_cuda_open(dc_device **out, int ordinal, dc_error *err);

/* Fills in d of each tile, which are in host memory. Only a real sm_90 has wgmma. */
bool dc_cuda_has_wgmma(const dc_device *device);
void dc_cuda_probe(dc_device *device, dc_mma_instruction instruction, dc_dtype dtype,
                   dc_mma_tile *tiles, int n_tiles);

dc_status dc_nccl_version(char out[32], dc_error *err);

/* A GPU for each rank. If their work does not finish within `deadline_s` of a wait, or NCCL reports
 * a failure, all of it is aborted and every device fails. Close it before the devices. */
dc_status dc_comm_nccl(dc_comm **out, dc_device *const *devices, int n_ranks, double deadline_s,
                       dc_error *err);

/* The same with one GPU in each process of `world`, all of which must call this. */
dc_status dc_comm_nccl_over(dc_comm **out, dc_device *device, const dc_world *world,
                            double deadline_s, dc_error *err);

#endif
