/* Runs bare tensor-core instructions. No run needs their kernels, so they are loaded for the call.
 */
#include "base/embed.h"
#include "kernels/cuda/internal.h"

DC_EMBED(dc_image_probe, DC_IMAGES "/probe.fatbin");
DC_EMBED(dc_image_probe_wgmma, DC_IMAGES "/probe-sm_90a.cubin");

void dc_cuda_probe(dc_device *device, dc_mma_instruction instruction, dc_dtype dtype,
                   dc_mma_tile *tiles, int n_tiles)
{
    dc_gpu *gpu = (dc_gpu *)device;
    CUmodule module = NULL;
    CUfunction kernel = NULL;
    if (!DC_CU(gpu, cuModuleLoadData, &module,
               instruction == DC_WGMMA ? dc_image_probe_wgmma : dc_image_probe))
        return;
    dc_probe_args args = { dc_device_clone(device, tiles, n_tiles * sizeof *tiles) };
    DC_CU(gpu, cuModuleGetFunction, &kernel, module,
          dtype == DC_FP16 ? "probe_fp16_kernel" : "probe_bf16_kernel");
    DC_CU(gpu, cuLaunchKernel, kernel, n_tiles, 1, 1, DC_PROBE_THREADS, 1, 1, 0, gpu->stream,
          (void *[]){ &args }, NULL);
    dc_device_download(device, tiles, args.tiles, n_tiles * sizeof *tiles);
    dc_device_release(device, args.tiles);
    dc_cu.cuModuleUnload(module);
}
