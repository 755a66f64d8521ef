/* CUDA graphs that are a chain of kernels. As in the real driver, a node keeps a copy of its
 * parameter, an executable graph a copy of the nodes, and a launch a copy of those. */
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include "base/mem.h"
#include "tools/gpusim/driver.h"

struct CUgraphNode_st {
    CUgraph graph;
    int index;
    CUDA_KERNEL_NODE_PARAMS launch;
    void *param;
};

struct CUgraph_st {
    DC_LIST(CUgraphNode) nodes;
};

struct CUgraphExec_st {
    CUgraph original;
    int n;
    struct CUgraphNode_st nodes[];
};

static CUresult set_launch(CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *launch)
{
    size_t size = 0;
    CUresult result = launch_check(launch, &size);
    if (result != CUDA_SUCCESS) return result;
    free(node->param);
    node->param = dc_memdup(launch->kernelParams[0], size, 1);
    node->launch = *launch;
    node->launch.kernelParams = &node->param;
    return CUDA_SUCCESS;
}

CUresult cuGraphCreate(CUgraph *graph, unsigned flags)
{
    *graph = dc_alloc(1, sizeof **graph);
    return CUDA_SUCCESS;
}

CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies,
                              size_t n_dependencies, const CUDA_KERNEL_NODE_PARAMS *launch)
{
    int n = graph->nodes.n;
    if (n_dependencies != (n > 0) || (n > 0 && dependencies[0] != graph->nodes.at[n - 1]))
        return gpusim_fail(CUDA_ERROR_NOT_SUPPORTED,
                           "a graph's node does not wait for the one before it");
    *node = dc_alloc(1, sizeof **node);
    **node = (struct CUgraphNode_st){ graph, n };
    DC_PUSH(graph->nodes, *node);
    return set_launch(*node, launch);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph,
                                     unsigned long long flags)
{
    CUgraphExec e = *executable = dc_alloc(1, sizeof *e + graph->nodes.n * sizeof *e->nodes);
    CUresult result = CUDA_SUCCESS;
    e->original = graph;
    for (; e->n < graph->nodes.n && result == CUDA_SUCCESS; e->n++)
        result = set_launch(&e->nodes[e->n], &graph->nodes.at[e->n]->launch);
    driver_counts()->graphs++;
    return result;
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS *launch)
{
    if (node->graph != executable->original || node->index >= executable->n)
        return gpusim_fail(CUDA_ERROR_INVALID_VALUE, "that is not a node of this graph");
    return set_launch(&executable->nodes[node->index], launch);
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream)
{
    CUresult result = CUDA_SUCCESS;
    for (int i = 0; i < executable->n && result == CUDA_SUCCESS; i++)
        result = launch_enqueue(stream, &executable->nodes[i].launch);
    driver_counts()->graph_launches++;
    return result;
}

CUresult cuGraphExecDestroy(CUgraphExec executable)
{
    for (int i = 0; i < executable->n; i++)
        free(executable->nodes[i].param);
    free(executable);
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph)
{
    for (int i = 0; i < graph->nodes.n; i++) {
        free(graph->nodes.at[i]->param);
        free(graph->nodes.at[i]);
    }
    free(graph->nodes.at);
    free(graph);
    return CUDA_SUCCESS;
}
