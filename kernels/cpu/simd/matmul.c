/* One kernel serves GEMM and GEMV: a tile of up to 6 rows by 4 panels keeps one chain for each
 * output in registers, for the length of a segment.
 *
 * VDPBF16PS does two links of a chain at once, the high halves first, and rounds after each. It
 * differs from two FMAs only in flushing subnormals. If no operand is tiny, every product and so
 * every sum is a multiple of 2^-126 and none can arise; otherwise the FMA kernel takes the call. */
#include "kernels/cpu/simd/simd.h"

#include <stdatomic.h>
#include <string.h>

enum {
    TILE_ROWS = 6,
    TILE_PANELS = 4,
    TILE_COLUMNS = TILE_PANELS * DC_PANEL,
    BLOCK_ROWS = 16 * TILE_ROWS, /* of x stay in the L2 cache while the weights pass by */
};

/* The dtypes, and two more: bf16 with x in pairs too; and packed weights that stay so. */
enum { PAIRED = DC_BF16 + 1, PACKED };

typedef float tile[TILE_ROWS][TILE_COLUMNS];

typedef struct {
    const float *x; /* at the tile's first row; when PAIRED, each element holds two */
    size_t x_stride;
    const char *w; /* at its first panel */
    size_t panel_size;
    int begin, end; /* in k */
} chain_input;

typedef vec chains[TILE_ROWS][TILE_PANELS];

DC_INLINE vec load_weights(const chain_input *in, int panel, size_t k, bool even, int format)
{
    const char *w = in->w + panel * in->panel_size;
    if (format == DC_FP32 || format == DC_FP16) return vec_load_as(w, k * DC_PANEL, format);
    vec pairs = vec_load(w + (even ? k : k - 1) * DC_PANEL * 2);
    return format == PAIRED ? pairs : vec_bf16_half(pairs, even);
}

DC_INLINE vec link(vec x, vec w, vec chain, int format)
{
#ifdef __AVX512BF16__
    if (format == PAIRED) return _mm512_dpbf16_ps(chain, (__m512bh)w, (__m512bh)x);
#endif
    return vec_fma(x, w, chain);
}

DC_INLINE void extend(chains sums, const chain_input *in, size_t k, bool even, int rows, int panels,
                      int format)
{
    vec w[TILE_PANELS];
    UNROLL
    for (int p = 0; p < panels; p++)
        w[p] = load_weights(in, p, k, even, format);
    UNROLL
    for (int r = 0; r < rows; r++) {
        vec x = vec_splat(in->x[r * in->x_stride + (format == PAIRED ? k / 2 : k)]);
        UNROLL
        for (int p = 0; p < panels; p++)
            sums[r][p] = link(x, w[p], sums[r][p], format);
    }
}

DC_INLINE void run_chains(float *out, chain_input in, int rows, int panels, int format)
{
    chains sums;
    UNROLL
    for (int r = 0; r < rows; r++) {
        UNROLL
        for (int p = 0; p < panels; p++)
            sums[r][p] = vec_splat(0.0f);
    }
    size_t k = in.begin, end = in.end;
    for (; k + 1 < end; k += 2) {
        extend(sums, &in, k, true, rows, panels, format);
        if (format != PAIRED) extend(sums, &in, k + 1, false, rows, panels, format);
    }
    if (k < end) extend(sums, &in, k, true, rows, panels, format);
    UNROLL
    for (int r = 0; r < rows; r++) {
        UNROLL
        for (int p = 0; p < panels; p++)
            vec_store(&out[r * TILE_COLUMNS + p * DC_PANEL], sums[r][p]);
    }
}

/* Goes through the panels as many at a time as the registers hold. */
DC_INLINE void run_panels(tile out, chain_input in, int rows, int n_panels, int format)
{
    const int wide = VEC_REGISTERS == 32 || rows == 1 ? TILE_PANELS : rows == 2 ? 2 : 1;
    int p = 0;
    for (; wide > 1 && p + wide <= n_panels; p += wide, in.w += wide * in.panel_size)
        run_chains(out[0] + (size_t)p * DC_PANEL, in, rows, wide, format);
    for (; p < n_panels; p++, in.w += in.panel_size)
        run_chains(out[0] + (size_t)p * DC_PANEL, in, rows, 1, format);
}

/* The switches make constants of their arguments, so that the loops above unroll into registers. */
DC_INLINE void run_rows(tile out, chain_input in, int rows, int n_panels, int format)
{
    switch (rows) {
    case 1: run_panels(out, in, 1, n_panels, format); break;
    case 2: run_panels(out, in, 2, n_panels, format); break;
    case 3: run_panels(out, in, 3, n_panels, format); break;
    case 4: run_panels(out, in, 4, n_panels, format); break;
    case 5: run_panels(out, in, 5, n_panels, format); break;
    default: run_panels(out, in, TILE_ROWS, n_panels, format);
    }
}

static __attribute__((noinline)) void run_segment(tile out, const chain_input *in, int rows,
                                                  int n_panels, int format)
{
    switch (format) {
    case DC_FP32: run_rows(out, *in, rows, n_panels, DC_FP32); break;
    case DC_FP16: run_rows(out, *in, rows, n_panels, DC_FP16); break;
#ifdef __AVX512BF16__
    case PAIRED: run_rows(out, *in, rows, n_panels, PAIRED); break;
#endif
    default: run_rows(out, *in, rows, n_panels, DC_BF16);
    }
}

typedef struct {
    dc_matmul_args args;
    const float *x;
    size_t x_stride;
    int format;
    size_t n_tile_columns;
} matmul_job;

/* The tile's weights are those of `w` from column `first` on. */
DC_INLINE void run_tile(const matmul_job *job, const dc_matrix *w, int first, int row, int rows,
                        int column, int n)
{
    const dc_matmul_args *a = &job->args;
    size_t panel_size = w->stride * dc_dtype_size(w->dtype);
    chain_input in = { .x = job->x + row * job->x_stride,
                       .x_stride = job->x_stride,
                       .w = (const char *)w->data + first / DC_PANEL * panel_size,
                       .panel_size = panel_size };
    _Alignas(64) tile total, sums;
    for (int r = 0; r < rows; r++)
        for (int j = 0; j < TILE_COLUMNS; j += VEC)
            vec_store(&total[r][j], vec_splat(0.0f));
    for (; in.begin < a->w.k; in.begin = in.end) {
        in.end = DC_MIN(in.begin + a->segment, a->w.k);
        if (job->format == PACKED) SIMD(packed_chains)
        (sums[0], w, first, DC_CEIL_DIV(n, DC_PANEL), in.x, in.begin, in.end);
        else run_segment(sums, &in, rows, DC_CEIL_DIV(n, DC_PANEL), job->format);
        for (int r = 0; r < rows; r++)
            add_segment(total[r], sums[r], n, a->partial);
    }
    for (int r = 0; r < rows; r++)
        finish_row(a->out + (size_t)(row + r) * a->n + column, total[r],
                   a->bias ? a->bias + column : NULL, n, a->w.dtype);
}

static void run_blocks(const void *context, size_t begin, size_t end)
{
    const matmul_job *job = context;
    const dc_matmul_args *a = &job->args;
    void *room =
        a->w.is_packed && job->format != PACKED ? SIMD(room_to_unpack)(&a->w, TILE_PANELS) : NULL;
    for (size_t block = begin; block < end; block++) {
        int column = (int)(block % job->n_tile_columns) * TILE_COLUMNS,
            n = DC_MIN(TILE_COLUMNS, a->n - column);
        int first_row = (int)(block / job->n_tile_columns) * BLOCK_ROWS,
            first = room ? 0 : a->first + column;
        dc_matrix w =
            room ? SIMD(unpack)(room, &a->w, a->first + column, DC_CEIL_DIV(n, DC_PANEL)) : a->w;
        for (int row = first_row; row < DC_MIN(first_row + BLOCK_ROWS, a->rows); row += TILE_ROWS) {
            int rows = DC_MIN(TILE_ROWS, a->rows - row);
            if (n == TILE_COLUMNS)
                run_tile(job, &w, first, row, rows, column, TILE_COLUMNS);
            else
                run_tile(job, &w, first, row, rows, column, n);
        }
    }
    free(room);
}

#ifdef __AVX512BF16__
typedef struct {
    const dc_matmul_args *args;
    float *pairs;
    size_t stride;
    atomic_bool *has_tiny;
} pairing;

static void pair_rows(const void *context, size_t begin, size_t end)
{
    const pairing *job = context;
    size_t k = job->args->w.k;
    uint32_t tiny = 0;
    for (size_t r = begin; r < end; r++) {
        const float *x = job->args->x + r * k;
        float *pairs = job->pairs + r * job->stride;
        for (size_t i = 0; i < k / 2; i++)
            pairs[i] = dc_from_bits(dc_bits(x[2 * i]) | dc_bits(x[2 * i + 1]) >> 16);
        if (k % 2) pairs[k / 2] = x[k - 1];
        for (size_t i = 0; i < k; i++)
            tiny |= (uint32_t)is_tiny_bf16(dc_bits(x[i]) >> 16);
    }
    if (tiny) *job->has_tiny = true;
}

/* The pairs of deferred jobs lie side by side in the scratch memory, while they fit the L2 cache.
 * So the narrow shards of a decoding step share the threads, and a prefill's go in turn. */
static float *room_for_pairs(dc_device *device, size_t n)
{
    enum { MOST_PAIRS_WAITING = 1 << 18 };
    dc_cpu *cpu = (dc_cpu *)device;
    if (cpu->deferred.n && cpu->n_pairs_waiting + n > MOST_PAIRS_WAITING)
        dc_cpu_run_deferred(device);
    if (!cpu->deferred.n) cpu->n_pairs_waiting = 0;
    float *all =
        dc_buffer_reserve(device, &cpu->scratch, DC_MAX(n, MOST_PAIRS_WAITING) * sizeof *all);
    cpu->n_pairs_waiting += n;
    return all ? all + cpu->n_pairs_waiting - n : NULL;
}

static const float *pairs_of(dc_device *device, const dc_matmul_args *a, size_t stride)
{
    atomic_bool has_tiny = false;
    float *pairs = room_for_pairs(device, a->rows * stride);
    if (pairs)
        dc_cpu_share(device, pair_rows, &(pairing){ a, pairs, stride, &has_tiny }, a->rows, a->w.k);
    return has_tiny ? NULL : pairs;
}

static void pair_if_exact(dc_device *device, matmul_job *job)
{
    const dc_matmul_args *a = &job->args;
    if (job->format != DC_BF16) return;
    if (a->w.is_packed ? dc_packed_of(&a->w)->has_tiny : ((matrix_notes *)a->w.host)->has_tiny)
        return;
    size_t stride = DC_CEIL_DIV(a->w.k, 2);
    const float *pairs = pairs_of(device, a, stride);
    if (pairs) *job = (matmul_job){ *a, pairs, stride, PAIRED, job->n_tile_columns };
}
#endif

static void multiply(dc_device *device, const dc_matmul_args *a)
{
    if (a->tensor_cores) {
        SIMD(mma)(device, a);
        return;
    }
    matmul_job job = { *a, a->x, a->w.k, a->w.dtype, DC_CEIL_DIV(a->n, TILE_COLUMNS) };
    if (a->w.is_packed && a->rows == 1 && is_all_runs(&a->w)) job.format = PACKED;
#ifdef __AVX512BF16__
    pair_if_exact(device, &job);
#endif
    size_t n_blocks = job.n_tile_columns * DC_CEIL_DIV(a->rows, BLOCK_ROWS);
    size_t n_tiles = DC_CEIL_DIV(DC_MIN(a->rows, BLOCK_ROWS), TILE_ROWS);
    DC_CPU_DEFER(device, run_blocks, &job, n_blocks, n_tiles * TILE_COLUMNS * a->w.k);
}

/* A matmul by experts, with its rows in order of their experts. */
typedef struct {
    const dc_matmul_args *args;
    const int *places; /* by row */
    float *x, *out;
} grouping;

static void gather_rows(const void *context, size_t begin, size_t end)
{
    const grouping *g = context;
    size_t k = g->args->w.k;
    for (size_t r = begin; r < end; r++)
        memcpy(g->x + g->places[r] * k, g->args->x + r / g->args->fan * k, k * sizeof *g->x);
}

static void scatter_rows(const void *context, size_t begin, size_t end)
{
    const grouping *g = context;
    size_t n = g->args->n;
    for (size_t r = begin; r < end; r++)
        memcpy(g->args->out + r * n, g->out + g->places[r] * n, n * sizeof *g->out);
}

/* Each expert's rows are brought together, multiplied, and put back. The experts share the threads
 * as one job. */
static void multiply_by_expert(dc_device *device, const dc_matmul_args *a)
{
    dc_device_join(device); /* each step needs the one before */
    size_t k = a->w.k, n = a->n;
    float *x =
        dc_buffer_reserve(device, &((dc_cpu *)device)->gathered, a->rows * (k + n) * sizeof *x);
    if (!x) return;
    int *places = dc_alloc(a->rows, sizeof *places), starts[DC_MAX_EXPERTS + 1] = { 0 };
    for (int r = 0; r < a->rows; r++)
        places[r] = starts[(int)a->experts[r] + 1]++;
    for (int expert = 0; expert < a->n_experts; expert++)
        starts[expert + 1] += starts[expert];
    for (int r = 0; r < a->rows; r++)
        places[r] += starts[(int)a->experts[r]];
    grouping g = { a, places, x, x + a->rows * k };
    dc_cpu_share(device, gather_rows, &g, a->rows, k);
    for (int expert = 0; expert < a->n_experts; expert++) {
        dc_matmul_args own = *a;
        own.x = g.x + starts[expert] * k;
        own.out = g.out + starts[expert] * n;
        own.first = dc_expert_first_column(a, expert);
        own.rows = starts[expert + 1] - starts[expert];
        dc_device_fork(device);
        if (own.rows) multiply(device, &own);
    }
    dc_device_join(device);
    dc_cpu_share(device, scatter_rows, &g, a->rows, n);
    free(places);
}

void SIMD(matmul)(dc_device *device, const dc_matmul_args *a)
{
    (a->experts ? multiply_by_expert : multiply)(device, a);
}
