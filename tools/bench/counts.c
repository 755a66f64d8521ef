/* Counts what the CUDA back end asks of a GPU for Llama 3 8B in bf16, on the simulator, and fails
 * if a count is over its limit. It measures no time. Usage: make bench-counts */
#include "engine/engine.h"
#include "engine/model/builder.h"
#include "kernels/cuda/cuda.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#ifndef DC_HAVE_CUDA
int main(void)
{
    fputs("bench-counts: detcheck was built without nvcc\n", stderr);
    return 2;
}
#else

#include "tools/gpusim/gpusim.h"

enum { LAYERS = 32, HIDDEN = 4096, MLP = 14336, VOCAB = 128256, HEADS = 32, KV_HEADS = 8 };
enum { HEAD_DIM = HIDDEN / HEADS, GROUP = HEADS / KV_HEADS };
enum { MAX_SEQUENCES = 32, MAX_KERNELS = 450, QUERIES_PER_READ = 32 };

static struct {
    __typeof__(gpusim_count) *count;
    __typeof__(gpusim_watch) *watch;
    __typeof__(gpusim_only_count_from) *only_count_from;
} sim;

static bool is_within_limits = true;

static dc_status find_simulator(dc_error *err)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library || !dlsym(library, "gpusim_count"))
        return dc_fail(err, "it needs the simulator: set LD_LIBRARY_PATH=build/gpusim");
    void *functions[] = { dlsym(library, "gpusim_count"), dlsym(library, "gpusim_watch"),
                          dlsym(library, "gpusim_only_count_from") };
    memcpy(&sim, functions, sizeof sim);
    return DC_OK;
}

/* Gives a small Llama the large one's graph. All columns of all weights are the same zeros. */
static void enlarge(dc_model *model)
{
    static const uint16_t zeros[MLP];
    dc_config *c = &model->config;
    c->n_layers = LAYERS;
    c->hidden = HIDDEN;
    c->mlp_width = MLP;
    c->vocab = VOCAB;
    c->n_heads = HEADS;
    c->n_kv_heads = KV_HEADS;
    c->head_dim = HEAD_DIM;
    c->rope.n_pairs = HEAD_DIM / 2;
    c->tied = false;
    free(c->layers);
    c->layers = dc_alloc(LAYERS, sizeof *c->layers);
    dc_graph_release(&model->graph);
    c->family->build(&(dc_builder){ &model->graph, c, .layer = -1 });
    dc_tap *taps = model->graph.taps.at;
    for (dc_tap *tap = taps; tap < taps + model->graph.taps.n; tap++) {
        dc_weights w = { zeros, DC_BF16, tap->width, 1, .k_stride = 1 };
        if (tap->op == DC_OP_MATMUL) w.k = taps[tap->inputs[0]].width;
        if (tap->op == DC_OP_EMBED) w = (dc_weights){ zeros, DC_BF16, VOCAB, HIDDEN, 0, 1 };
        if (tap->op == DC_OP_MATMUL || tap->op == DC_OP_EMBED || tap->op == DC_OP_NORM)
            tap->weight = w;
    }
}

/* Of the third decode step, when all buffers have their sizes and the graph is known. */
static dc_status count_step(gpusim_counts *out, dc_engine *engine, int n_sequences, dc_error *err)
{
    dc_sequence *sequences[MAX_SEQUENCES];
    for (int i = 0; i < n_sequences; i++) {
        sequences[i] = dc_sequence_new(i, &(dc_ints){ (int[]){ 1, 2, 3, i }, 4 },
                                       &(dc_generate){ .max_tokens = 4, .ignore_eos = true });
        dc_engine_submit(engine, sequences[i]);
    }
    dc_status st = DC_OK;
    while (st == DC_OK && dc_engine_n_unfinished(engine)) {
        gpusim_counts before = sim.count();
        st = dc_engine_step(engine, err);
        gpusim_counts after = sim.count();
        *out = (gpusim_counts){ after.kernels - before.kernels, after.launches - before.launches,
                                after.graph_launches - before.graph_launches,
                                after.graphs - before.graphs, after.waits - before.waits };
    }
    for (int i = 0; i < n_sequences; i++)
        dc_sequence_free(sequences[i]);
    return st;
}

static dc_status count_steps(const dc_model *model, dc_tensor_cores family, bool is_plain,
                             dc_error *err)
{
    dc_engine_options options = { .settings = { .backend = DC_BACKEND_CUDA,
                                                .tensor_cores = family,
                                                .dtype = DC_BF16,
                                                .batch = MAX_SEQUENCES,
                                                .tp = 1,
                                                .cuda_graphs = !is_plain,
                                                .tensor_core_attention =
                                                    family != DC_NO_TENSOR_CORES,
                                                .unfused = is_plain },
                                  .n_pages = MAX_SEQUENCES,
                                  .n_positions = DC_PAGE };
    dc_engine *engine;
    DC_TRY(dc_engine_new(&engine, model, &options, err));
    static const int batches[] = { 1, 8, MAX_SEQUENCES };
    dc_status st = DC_OK;
    for (int i = 0; i < DC_COUNT(batches) && st == DC_OK; i++) {
        gpusim_counts n = { 0 };
        st = count_step(&n, engine, batches[i], err);
        printf("| %s | %s | %d | %ld | %ld | %ld | %ld |\n", dc_tensor_cores_names[family],
               is_plain ? "off" : "on", batches[i], n.kernels, n.launches, n.graph_launches,
               n.waits);
        is_within_limits &= is_plain || (n.kernels <= MAX_KERNELS && n.launches == 0 &&
                                         n.graph_launches == 1 && n.graphs == 0 && n.waits == 1);
    }
    dc_engine_free(engine);
    return st;
}

/* The kernel runs for real, on one KV head and its group. A query needs each page up to its own. */
static dc_status count_page_reads(int rows, dc_tensor_cores family, dc_error *err)
{
    dc_device *gpu;
    DC_TRY(dc_cuda_open(&gpu, 0, err));
    gpu->clears = true; /* NaNs would send tensor cores through the rows one by one */
    int *ints = dc_alloc(2 * (size_t)rows, sizeof *ints); /* 0, 1, 2 ..., and then zeros */
    size_t n_needed = 0, n_bytes[2] = { 0 }, page_size = sizeof(uint16_t) * DC_PAGE * HEAD_DIM,
           q_size = sizeof(float) * rows * GROUP * HEAD_DIM;
    for (int row = 0; row < rows; row++) {
        ints[row] = row;
        n_needed += (size_t)GROUP * (row / DC_PAGE + 1);
    }
    int *table = dc_device_clone(gpu, ints, 2 * sizeof *ints * rows);
    dc_kv kv = { .n_heads = 1, .head_dim = HEAD_DIM, .dtype = DC_BF16 };
    kv.keys = dc_device_alloc(gpu, dc_kv_bytes(&kv, rows / DC_PAGE));
    kv.values = dc_device_alloc(gpu, dc_kv_bytes(&kv, rows / DC_PAGE));
    float *q = dc_device_alloc(gpu, q_size), *out = dc_device_alloc(gpu, q_size);
    if (!gpu->failed) {
        sim.watch(kv.keys, &n_bytes[0]);
        sim.watch(kv.values, &n_bytes[1]);
    }
    DC_RUN(gpu, attention, .out = out, .q = q, .kv = kv, .paging = { table, table + rows, table },
           .rows = rows, .n_heads = GROUP, .group = GROUP, .scale = 1,
           .segment = family ? DC_MAX_MMA_KEY_SEGMENT : DC_MAX_KEY_SEGMENT, .tensor_cores = family,
           .n_sequences = 1, .max_keys = rows);
    dc_status st = dc_device_wait(gpu, err);
    for (int i = 0; i < 2 && st == DC_OK; i++) {
        printf("A prefill of %d tokens on %s cores reads a page of %s once for %.1f queries.\n",
               rows, family ? "tensor" : "CUDA", i ? "V" : "K",
               (double)(n_needed * page_size) / (double)n_bytes[i]);
        is_within_limits &= n_bytes[i] && n_bytes[i] * QUERIES_PER_READ <= n_needed * page_size;
    }
    void *owned[] = { table, kv.keys, kv.values, q, out };
    for (int i = 0; i < DC_COUNT(owned); i++)
        dc_device_release(gpu, owned[i]);
    dc_device_close(gpu);
    free(ints);
    return st;
}

static dc_status count_all(dc_model *model, dc_error *err)
{
    DC_TRY(find_simulator(err));
    DC_TRY(count_page_reads(512, DC_NO_TENSOR_CORES, err));
    DC_TRY(count_page_reads(512, DC_AMPERE, err));
    enlarge(model);
    sim.only_count_from(sizeof(uint16_t) * VOCAB * HIDDEN);
    puts("\nA decode step with the recorder on (SIMULATED):\n\n"
         "| Tensor cores | Fusion and graphs | Sequences | Kernels | Single launches | Graph "
         "launches "
         "| Waits |\n|---|---|---|---|---|---|---|");
    for (dc_tensor_cores family = DC_NO_TENSOR_CORES; family <= DC_AMPERE; family++) {
        DC_TRY(count_steps(model, family, false, err));
        DC_TRY(count_steps(model, family, true, err));
    }
    return is_within_limits ? DC_OK : dc_fail(err, "a count is over its limit");
}

int main(void)
{
    dc_model *model = NULL;
    dc_error err;
    dc_status st = dc_model_open(&model, "builtin:tiny-llama", &err);
    if (st == DC_OK) st = count_all(model, &err);
    if (st != DC_OK) fprintf(stderr, "bench-counts: %s\n", err.message);
    dc_model_free(model);
    return st == DC_OK ? 0 : 2;
}

#endif
