/* queue.h: launches wait here until the next other call of the driver, which dc_gpu_enter begins.
 * Until then they can still be fused, and they can go to the GPU together as one CUDA graph.
 *
 * Two things are fused, and neither changes a bit. A fingerprint or a narrow copy of a result
 * becomes the epilogue of the kernel that makes it. And calls of one kernel within a fork share a
 * launch. Whatever else touches the result, such as an upload, empties the queue first. */
#ifndef DC_CUDA_QUEUE_H
#define DC_CUDA_QUEUE_H

#include "base/mem.h"
#include "kernels/cuda/launch.h"

enum { DC_MAX_PARAM_WORDS = 80 };

typedef struct dc_gpu dc_gpu;

typedef struct {
    size_t x, y, z;
} dc_grid;

typedef struct {
    int kernel; /* a dc_kernel */
    dc_grid blocks;
    int n_threads;
    int shared_size; /* dynamic, in bytes */
} dc_launch_shape;

/* All that a call writes, if its kernel has an epilogue. */
typedef struct {
    const float *out;
    size_t n;
    int run;            /* the epilogue's rows must be made of whole runs of so many elements */
    bool is_matmul;     /* which may read a narrow copy, and makes none */
    bool shares_launch; /* its kernel takes up to DC_MAX_CALLS calls */
} dc_product;

typedef struct {
    dc_launch_shape shape;
    uint64_t params[DC_MAX_PARAM_WORDS]; /* for each call, its arguments and then its epilogue */
    size_t args_size;
    int n_products;
    dc_product products[DC_MAX_CALLS];
} dc_launch;

typedef struct dc_cuda_graph dc_cuda_graph;

typedef struct {
    DC_LIST(dc_launch) launches;
    int n_before_fork;               /* of those; the rest do not depend on each other */
    DC_LIST(dc_cuda_graph *) graphs; /* the least recently launched first */
} dc_queue;

/* `product` is NULL for a kernel without an epilogue. An empty grid is not launched. */
void dc_queue_add(dc_gpu *gpu, dc_launch_shape shape, const void *args, size_t size,
                  const dc_product *product);

/* False if that cannot be fused, and so needs a launch of its own. */
bool dc_queue_fuse_fingerprint(dc_gpu *gpu, const dc_fingerprint_args *args);
bool dc_queue_fuse_narrow(dc_gpu *gpu, const dc_cast_args *args);

/* The GPU's context must be current for these. */
void dc_queue_flush(dc_gpu *gpu);
void dc_queue_release(dc_gpu *gpu);
void dc_cuda_graph_launch(dc_gpu *gpu); /* of all that is in the queue */
void dc_cuda_graph_free(dc_cuda_graph *graph);

#endif
