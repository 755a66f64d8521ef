/* The matmul of tensor cores (see tensor_cores.h), with an output in each lane.
 *
 * While a block's top exponent is ordinary, fp32 does its work exactly: a product has at most 22
 * bits, one that underflows is less than a unit anyway, and a conversion to int truncates. Any
 * other block makes its chain a NaN, which stays, and the reference then does that chain again. */
#include "kernels/cpu/simd/simd.h"

enum {
    N_REGISTERS = DC_PANEL * sizeof(float) / REGISTER_SIZE, /* across a panel */
    STEP = DC_MAX_MMA_BLOCK,
    TILE_ROWS = 32, /* share the work of taking weights apart */

    LOWEST_ORDINARY = -90,
    HIGHEST_ORDINARY = 100,
    /* Far enough out that no other factor's exponent brings a product back. */
    EXPONENT_OF_ZERO = -1000,
    EXPONENT_OF_NOT_FINITE = 3000,
};

/* One k of a panel, or its sixteen chains; or else one step of a row of x. */
typedef union {
    float at[DC_PANEL];
    floats in[N_REGISTERS];
} values;

typedef struct {
    values values;
    union {
        int32_t at[DC_PANEL];
        ints in[N_REGISTERS];
    } exponents;
} factors;

_Static_assert((int)STEP == (int)DC_PANEL, "`factors` holds a step of x");

typedef struct {
    const dc_matmul_args *args;
    factors *x; /* [step][row], padded with zeros */
    size_t n_panels;
} mma_job;

DC_INLINE ints all(int x)
{
    return (ints){ 0 } + x;
}

DC_INLINE ints exponents_of(floats x, dc_dtype dtype)
{
    ints size = (ints)x & INT32_MAX;
    return ints_max((size >> 23) - 127, all(dc_lowest_normal_exponent(dtype))) +
           ((size == 0) & EXPONENT_OF_ZERO) + ((size >= (int)DC_INF_BITS) & EXPONENT_OF_NOT_FINITE);
}

DC_INLINE void find_exponents(factors *f, dc_dtype dtype)
{
    UNROLL
    for (int i = 0; i < N_REGISTERS; i++)
        f->exponents.in[i] = exponents_of(f->values.in[i], dtype);
}

DC_INLINE floats power_of_two(ints exponent)
{
    return (floats)((words)(exponent + 127) << 23);
}

DC_INLINE words truncated(floats x)
{
    return (words) __builtin_convertvector(x, ints);
}

/* a + b, which may take 33 bits, truncated toward zero to the 24 of a float. */
DC_INLINE floats truncated_sum(words a, words b)
{
    words negative = (words)((ints)((a & b) + (words)((ints)(a ^ b) >> 1)) >> 31); /* the mean */
    words size = ((a + b) ^ negative) - negative, dropped = size >> 24;
    dropped |= dropped >> 1;
    dropped |= dropped >> 2;
    dropped |= dropped >> 4;
    return (floats)((words) __builtin_convertvector(size & ~dropped, floats) | negative << 31);
}

/* Adds the block that starts at element `first` of a step, for register `i` of the panel. */
DC_INLINE floats add_block(floats chain, const factors *x, const factors *w, int first, int i,
                           dc_mma_rules rules)
{
    ints top = all(2 * EXPONENT_OF_ZERO);
    UNROLL
    for (int k = first; k < first + rules.block; k++)
        top = ints_max(top, w[k].exponents.in[i] + x->exponents.at[k]);
    top = ints_max(top, exponents_of(chain, DC_FP32));
    ints is_unusual =
        (top > HIGHEST_ORDINARY) | ((top < LOWEST_ORDINARY) & (top > EXPONENT_OF_ZERO / 2));
    top = ints_max(top, all(LOWEST_ORDINARY)); /* where every term is zero */

    floats per_unit = power_of_two(rules.fraction_bits - top);
    words even = truncated(chain * per_unit), odd = { 0 };
    UNROLL
    for (int k = first; k < first + rules.block; k += 2) {
        even += truncated(w[k].values.in[i] * x->values.at[k] * per_unit);
        odd += truncated(w[k + 1].values.in[i] * x->values.at[k + 1] * per_unit);
    }
    floats sum = truncated_sum(even, odd) * power_of_two(top - rules.fraction_bits);
    return (floats)((ints)sum | is_unusual);
}

DC_INLINE void add_step(values *chains, const factors *x, const factors *w, int rows,
                        dc_mma_rules rules)
{
    for (int first = 0; first < STEP; first += rules.block)
        for (int r = 0; r < rows; r++)
            for (int i = 0; i < N_REGISTERS; i++)
                chains[r].in[i] = add_block(chains[r].in[i], &x[r], w, first, i, rules);
}

static void add_step_on(values *chains, const factors *x, const factors *w, int rows,
                        dc_tensor_cores family)
{
    if (family == DC_AMPERE)
        add_step(chains, x, w, rows, dc_mma_rules_of(DC_AMPERE));
    else
        add_step(chains, x, w, rows, dc_mma_rules_of(DC_HOPPER));
}

DC_INLINE void take_apart(factors *out, const float *x, dc_dtype dtype)
{
    vec_store(out->values.at, vec_load(x));
    find_exponents(out, dtype);
}

void SIMD(mma_step)(float *sums, const float *x, const float (*w)[DC_PANEL], dc_dtype dtype,
                    dc_tensor_cores family)
{
    factors row, panel[STEP];
    values chains;
    take_apart(&row, x, dtype);
    for (int k = 0; k < STEP; k++)
        take_apart(&panel[k], w[k], dtype);
    vec_store(chains.at, vec_load(sums));
    add_step_on(&chains, &row, panel, 1, family);
    for (int j = 0; j < DC_PANEL; j++) {
        float column[STEP];
        for (int k = 0; k < STEP && dc_is_nan(chains.at[j]); k++)
            column[k] = w[k][j];
        sums[j] = dc_is_nan(chains.at[j]) ? dc_mma(sums[j], x, column, STEP, dtype, family)
                                          : chains.at[j];
    }
}

DC_INLINE void load_step(factors *out, const dc_matrix *w, int column, int first_k, dc_dtype dtype)
{
    const uint16_t *panel = (const uint16_t *)w->data + column / DC_PANEL * w->stride;
    int end = w->k;
    UNROLL
    for (int i = 0; i < STEP; i++) {
        size_t k = first_k + i;
        vec_store(out[i].values.at,
                  first_k + i >= end ? vec_splat(0.0f)
                  : dtype == DC_FP16
                      ? vec_load_fp16(panel + k * DC_PANEL)
                      : vec_bf16_half(vec_load(panel + (k - i % 2) * DC_PANEL), i % 2 == 0));
        find_exponents(&out[i], dtype);
    }
}

/* Some rows of a panel, and a segment of k. */
typedef struct {
    int row, rows, column, begin, end;
    dc_matrix w; /* a plain one, */
    int first;   /* and the panel's place in it */
} piece;

static void run_chains(values *chains, const mma_job *job, piece p)
{
    const dc_matmul_args *a = job->args;
    for (int r = 0; r < p.rows; r++)
        vec_store(chains[r].at, vec_splat(0.0f));
    for (int k = p.begin; k < p.end; k += STEP) {
        factors w[STEP];
        const factors *x = job->x + (size_t)(k / STEP) * a->rows + p.row;
        if (a->w.dtype == DC_FP16)
            load_step(w, &p.w, p.first, k, DC_FP16);
        else
            load_step(w, &p.w, p.first, k, DC_BF16);
        add_step_on(chains, x, w, p.rows, a->tensor_cores);
    }
}

static float redo_chain(const dc_matmul_args *a, piece p, int row, int column)
{
    const float *x = a->x + (size_t)(p.row + row) * a->w.k;
    float chain = 0.0f, w[STEP];
    for (int k = p.begin; k < p.end && !dc_is_nan(chain); k += STEP) {
        int n = DC_MIN(STEP, p.end - k);
        for (int i = 0; i < n; i++)
            w[i] = weight_at(&p.w, p.first + column, k + i);
        chain = dc_mma(chain, x + k, w, n, a->w.dtype, a->tensor_cores);
    }
    return chain;
}

static void run_tile(const mma_job *job, piece p)
{
    const dc_matmul_args *a = job->args;
    int n = DC_MIN(DC_PANEL, a->n - p.column);
    values totals[TILE_ROWS], chains[TILE_ROWS];
    for (int r = 0; r < p.rows; r++)
        vec_store(totals[r].at, vec_splat(0.0f));
    for (p.begin = 0; p.begin < a->w.k; p.begin = p.end) {
        p.end = DC_MIN(p.begin + a->segment, a->w.k);
        run_chains(chains, job, p);
        for (int r = 0; r < p.rows; r++) {
            for (int j = 0; j < n; j++)
                if (dc_is_nan(chains[r].at[j])) chains[r].at[j] = redo_chain(a, p, r, j);
            add_segment(totals[r].at, chains[r].at, n, a->partial);
        }
    }
    for (int r = 0; r < p.rows; r++)
        finish_row(a->out + (size_t)(p.row + r) * a->n + p.column, totals[r].at,
                   a->bias ? a->bias + p.column : NULL, n, a->w.dtype);
}

static void run_tiles(const void *context, size_t begin, size_t end)
{
    const mma_job *job = context;
    const dc_matmul_args *a = job->args;
    void *room = a->w.is_packed ? SIMD(room_to_unpack)(&a->w, 1) : NULL;
    for (size_t tile = begin; tile < end; tile++) {
        int row = (int)(tile / job->n_panels) * TILE_ROWS,
            column = (int)(tile % job->n_panels) * DC_PANEL, first = a->first + column;
        run_tile(job, (piece){ row, DC_MIN(TILE_ROWS, a->rows - row), column,
                               .w = room ? SIMD(unpack)(room, &a->w, first, 1) : a->w,
                               .first = room ? 0 : first });
    }
    free(room);
}

static void take_rows_apart(const void *context, size_t begin, size_t end)
{
    const mma_job *job = context;
    const dc_matmul_args *a = job->args;
    for (size_t r = begin; r < end; r++) {
        for (int k = 0; k < a->w.k; k += STEP) {
            factors *step = job->x + (size_t)(k / STEP) * a->rows + r;
            for (int i = 0; i < STEP; i++)
                step->values.at[i] = k + i < a->w.k ? a->x[r * a->w.k + k + i] : 0.0f;
            find_exponents(step, a->w.dtype);
        }
    }
}

void SIMD(mma)(dc_device *device, const dc_matmul_args *a)
{
    dc_device_join(device); /* frees the scratch memory */
    size_t size = sizeof(factors) * DC_CEIL_DIV(a->w.k, STEP) * a->rows;
    mma_job job = { a, dc_buffer_reserve(device, &((dc_cpu *)device)->scratch, size),
                    DC_CEIL_DIV(a->n, DC_PANEL) };
    if (!job.x) return;
    dc_cpu_share(device, take_rows_apart, &job, a->rows, a->w.k);
    dc_cpu_share(device, run_tiles, &job, job.n_panels * DC_CEIL_DIV(a->rows, TILE_ROWS),
                 (size_t)DC_MIN(a->rows, TILE_ROWS) * DC_PANEL * a->w.k);
}
