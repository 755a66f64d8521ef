#include "kernels/cuda/internal.h"

#include <assert.h>
#include <string.h>

static char *call_of(dc_launch *l, int index)
{
    size_t size = l->args_size + sizeof(dc_epilogue);
    assert((index + 1) * size <= sizeof l->params);
    return (char *)l->params + index * size;
}

/* The latest launch, if one more call of that shape can join it; or NULL. */
static dc_launch *find_partner(dc_gpu *gpu, dc_launch_shape shape)
{
    dc_queue *q = &gpu->queue;
    if (gpu->device.is_unfused || q->launches.n == q->n_before_fork) return NULL;
    dc_launch *last = &q->launches.at[q->launches.n - 1];
    bool fits = last->shape.kernel == shape.kernel && last->n_products < DC_MAX_CALLS &&
                last->shape.blocks.z == last->n_products * shape.blocks.z;
    return fits ? last : NULL;
}

void dc_queue_add(dc_gpu *gpu, dc_launch_shape shape, const void *args, size_t size,
                  const dc_product *product)
{
    dc_queue *q = &gpu->queue;
    if (!shape.blocks.x || !shape.blocks.y || !shape.blocks.z) return;
    if (shape.blocks.x > INT32_MAX)
        dc_device_fail(&gpu->device, "a tensor is too large for one launch");
    if (gpu->device.failed) return;
    dc_launch *l = gpu->device.is_forked && product && product->shares_launch
                       ? find_partner(gpu, shape)
                       : NULL;
    if (l) {
        dc_grid *blocks = &l->shape.blocks;
        *blocks = (dc_grid){ DC_MAX(blocks->x, shape.blocks.x), DC_MAX(blocks->y, shape.blocks.y),
                             blocks->z + shape.blocks.z };
        gpu->device.n_fused_ops++;
    } else {
        DC_PUSH(q->launches, (dc_launch){ shape, .args_size = size });
        l = &q->launches.at[q->launches.n - 1];
    }
    memcpy(call_of(l, l->n_products), args, size);
    if (product) l->products[l->n_products++] = *product;
    if (!gpu->device.is_forked) q->n_before_fork = q->launches.n;
    gpu->is_idle = false;
}

static bool overlaps(const dc_product *product, const float *x, size_t n)
{
    uintptr_t out = (uintptr_t)product->out, at = (uintptr_t)x;
    return out < at + n * sizeof *x && at < out + product->n * sizeof *x;
}

/* The epilogue of the last call to write any of these n elements, if it writes just them, in runs
 * that fit `width`; or NULL. A narrow copy must not overtake a matmul, which may read the last. */
static dc_epilogue *find_epilogue(dc_gpu *gpu, const float *x, size_t n, size_t width, bool narrows)
{
    for (int i = gpu->queue.launches.n - 1; i >= 0 && !gpu->device.is_unfused; i--) {
        dc_launch *l = &gpu->queue.launches.at[i];
        if (!l->n_products && l->shape.kernel != DC_KERNEL_fingerprint) return NULL;
        for (int call = 0; call < l->n_products; call++) {
            const dc_product *p = &l->products[call];
            if (narrows && p->is_matmul) return NULL;
            if (!overlaps(p, x, n)) continue;
            bool fits = p->out == x && p->n == n && width % p->run == 0;
            return fits ? (dc_epilogue *)(call_of(l, call) + l->args_size) : NULL;
        }
    }
    return NULL;
}

bool dc_queue_fuse_fingerprint(dc_gpu *gpu, const dc_fingerprint_args *a)
{
    if (a->stride != a->width) return false;
    dc_epilogue *e = find_epilogue(gpu, a->x, (size_t)a->rows * a->width, a->width, false);
    if (!e || e->sums) return false;
    e->sums = a->sums;
    e->keys = a->keys;
    e->width = a->width;
    gpu->device.n_fused_ops++;
    return true;
}

bool dc_queue_fuse_narrow(dc_gpu *gpu, const dc_cast_args *a)
{
    dc_epilogue *e = find_epilogue(gpu, a->wide, a->n, a->n, true);
    if (!e || e->narrow) return false;
    e->narrow = a->narrow;
    e->dtype = a->dtype;
    gpu->device.n_fused_ops++;
    return true;
}

void dc_queue_flush(dc_gpu *gpu)
{
    dc_queue *q = &gpu->queue;
    bool as_graph = gpu->device.uses_graphs && q->launches.n > 0;
    if (as_graph) dc_cuda_graph_launch(gpu);
    for (int i = 0; !as_graph && i < q->launches.n && !gpu->device.failed; i++) {
        dc_launch_shape s = q->launches.at[i].shape;
        dc_gpu_check(gpu,
                     dc_cu.cuLaunchKernel(gpu->kernels[s.kernel], s.blocks.x, s.blocks.y,
                                          s.blocks.z, s.n_threads, 1, 1, s.shared_size, gpu->stream,
                                          (void *[]){ q->launches.at[i].params }, NULL),
                     "cuLaunchKernel");
    }
    q->launches.n = q->n_before_fork = 0;
}

void dc_queue_release(dc_gpu *gpu)
{
    for (int i = 0; i < gpu->queue.graphs.n; i++)
        dc_cuda_graph_free(gpu->queue.graphs.at[i]);
    free(gpu->queue.graphs.at);
    free(gpu->queue.launches.at);
}
