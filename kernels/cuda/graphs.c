/* CUDA graphs. A graph is a chain of the queue's launches, and serves again whenever the queue
 * holds the same kernels on the same grids. Arguments that differ from last time are set anew, so a
 * graph never runs with an address or a plan of an earlier step. */
#include "kernels/cuda/internal.h"

#include <string.h>

enum { MAX_GRAPHS = 128 };

struct dc_cuda_graph {
    int n;
    dc_launch *launches; /* as `executable` has them */
    CUgraphNode *nodes;
    CUgraph graph;
    CUgraphExec executable;
};

#define GRAPH(gpu, call, ...) \
    (!(gpu)->device.failed && dc_gpu_check(gpu, dc_cu.call(__VA_ARGS__), #call))

static CUDA_KERNEL_NODE_PARAMS node_of(const dc_gpu *gpu, dc_launch_shape s, void **params)
{
    return (CUDA_KERNEL_NODE_PARAMS){ .func = gpu->kernels[s.kernel],
                                      .gridDimX = s.blocks.x,
                                      .gridDimY = s.blocks.y,
                                      .gridDimZ = s.blocks.z,
                                      .blockDimX = s.n_threads,
                                      .blockDimY = 1,
                                      .blockDimZ = 1,
                                      .sharedMemBytes = s.shared_size,
                                      .kernelParams = params };
}

static dc_cuda_graph *build(dc_gpu *gpu)
{
    int n = gpu->queue.launches.n;
    dc_cuda_graph *g = dc_alloc(1, sizeof *g);
    *g = (dc_cuda_graph){ n, dc_memdup(gpu->queue.launches.at, n, sizeof(dc_launch)),
                          dc_alloc(n, sizeof(CUgraphNode)) };
    bool is_sound = GRAPH(gpu, cuGraphCreate, &g->graph, 0);
    for (int i = 0; i < n && is_sound; i++) {
        void *params = g->launches[i].params;
        CUDA_KERNEL_NODE_PARAMS node = node_of(gpu, g->launches[i].shape, &params);
        is_sound = GRAPH(gpu, cuGraphAddKernelNode, &g->nodes[i], g->graph,
                         i ? &g->nodes[i - 1] : NULL, i ? 1 : 0, &node);
    }
    if (GRAPH(gpu, cuGraphInstantiateWithFlags, &g->executable, g->graph, 0)) return g;
    dc_cuda_graph_free(g);
    return NULL;
}

static bool has_shapes_of(const dc_cuda_graph *g, const dc_queue *q)
{
    if (g->n != q->launches.n) return false;
    for (int i = 0; i < g->n; i++) {
        dc_launch_shape a = g->launches[i].shape, b = q->launches.at[i].shape;
        if (a.kernel != b.kernel || a.blocks.x != b.blocks.x || a.blocks.y != b.blocks.y ||
            a.blocks.z != b.blocks.z || a.n_threads != b.n_threads ||
            a.shared_size != b.shared_size)
            return false;
    }
    return true;
}

/* This leaves alone the launches of the graph that are still under way. */
static void update(dc_gpu *gpu, dc_cuda_graph *g)
{
    for (int i = 0; i < g->n; i++) {
        const dc_launch *wanted = &gpu->queue.launches.at[i];
        if (memcmp(g->launches[i].params, wanted->params, sizeof wanted->params) == 0) continue;
        g->launches[i] = *wanted;
        void *params = g->launches[i].params;
        CUDA_KERNEL_NODE_PARAMS node = node_of(gpu, wanted->shape, &params);
        if (!GRAPH(gpu, cuGraphExecKernelNodeSetParams, g->executable, g->nodes[i], &node)) return;
    }
}

static dc_cuda_graph *take(dc_queue *q, int index)
{
    dc_cuda_graph *g = q->graphs.at[index];
    q->graphs.n--;
    for (int i = index; i < q->graphs.n; i++)
        q->graphs.at[i] = q->graphs.at[i + 1];
    return g;
}

void dc_cuda_graph_launch(dc_gpu *gpu)
{
    dc_queue *q = &gpu->queue;
    int known = q->graphs.n - 1;
    while (known >= 0 && !has_shapes_of(q->graphs.at[known], q))
        known--;
    dc_cuda_graph *g = known >= 0 ? take(q, known) : build(gpu);
    if (!g) return;
    if (q->graphs.n == MAX_GRAPHS) dc_cuda_graph_free(take(q, 0));
    DC_PUSH(q->graphs, g);
    update(gpu, g);
    if (GRAPH(gpu, cuGraphLaunch, g->executable, gpu->stream)) gpu->device.n_graph_launches++;
}

/* The driver keeps one that is under way until it is done. */
void dc_cuda_graph_free(dc_cuda_graph *g)
{
    if (g->executable) dc_cu.cuGraphExecDestroy(g->executable);
    if (g->graph) dc_cu.cuGraphDestroy(g->graph);
    free(g->launches);
    free(g->nodes);
    free(g);
}
