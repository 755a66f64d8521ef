/* Decodes packed weights, with a column in each lane. One row of x takes them straight from the
 * registers. More rows share a plain copy of a few panels, which the usual kernels multiply. */
#include "kernels/cpu/simd/simd.h"

enum {
    LANES = sizeof(floats) / sizeof(float), /* the columns of a strip */
    N_STRIPS = 4,                           /* side by side, to hide the latency of a chain */
    RUN = DC_PACKED_RUN,
    ROW_SIZE = DC_PANEL * sizeof(uint32_t), /* one word of each column */
    AHEAD = 16 * ROW_SIZE,
};

#ifdef DC_SANITIZED
#define UNROLL_RUN
#else
#define UNROLL_RUN _Pragma("GCC unroll 16")
#endif

typedef words loose_words __attribute__((aligned(4), may_alias));
typedef halves loose_halves __attribute__((aligned(2), may_alias));

typedef struct {
    const char *panel;
    size_t lane; /* its first */
    floats zero, step, offset;
} strip;

/* Constants, for which each loop is compiled. */
typedef struct {
    int bits;
    dc_levels levels;
    dc_dtype dtype;
} shape;

DC_INLINE floats all(float x)
{
    return x - (floats){ 0 };
}

DC_INLINE words load_words(const strip *s, size_t at)
{
    return *(const loose_words *)(s->panel + at + s->lane * sizeof(uint32_t));
}

DC_INLINE floats load_factors(const strip *s, size_t plane, size_t i, dc_dtype dtype)
{
    if (dtype == DC_FP32) return (floats)load_words(s, plane + i * ROW_SIZE);
    halves x =
        *(const loose_halves *)((const uint16_t *)(s->panel + plane) + i * DC_PANEL + s->lane);
    return dtype == DC_FP16 ? floats_from_fp16(x) : floats_from_bf16(x);
}

/* An integer is converted by setting it into the low bits of 2^23, which the zero then includes. */
DC_INLINE void enter_group(strip *s, const dc_packed *p, size_t group)
{
    size_t block = group >> p->coding.log_block;
    s->step = load_factors(s, p->scales_at, block, p->coding.factors);
    if (p->subscales_at) {
        floats subscale = load_factors(s, p->subscales_at, group, DC_BF16);
        s->step = p->coding.divides ? subscale / s->step : subscale * s->step;
    }
    s->offset = p->mins_at ? -load_factors(s, p->mins_at, block, p->coding.factors) : all(-0.0f);
    if (p->submins_at) s->offset *= load_factors(s, p->submins_at, group, DC_BF16);
    s->zero =
        (p->zeros_at ? load_factors(s, p->zeros_at, group, DC_BF16) : all((float)p->coding.zero)) +
        0x1p23f;
}

/* dc_level, of codes with other bits above them. */
DC_INLINE floats level_of(words code, shape is)
{
    words size = code & ((1U << (is.bits - 1)) - 1);
    floats normal = (floats)((size << DC_LEVEL_SHIFT(is.levels)) + DC_LEVEL_BIAS(is.levels));
    floats subnormal = floats_fma(normal, all(2), all(-DC_LEAST_NORMAL_LEVEL(is.levels)));
    return (floats)((words)floats_min(subnormal, normal) | (code << (32 - is.bits) & 0x80000000U));
}

/* The weights whose codes start `bit` bits after the word at `at`. The packer leaves no NaN whose
 * payload could carry when it is rounded. */
DC_INLINE floats weights_at(const strip *s, size_t at, size_t bit, shape is)
{
    at += bit / 32 * ROW_SIZE;
    words code = load_words(s, at) >> bit % 32;
    if (bit % 32 + is.bits > 32) code |= load_words(s, at + ROW_SIZE) << (32 - bit % 32);
    floats w =
        is.levels == DC_INTEGERS
            ? floats_fma((floats)((code & ((1U << is.bits) - 1)) | dc_bits(0x1p23f)) - s->zero,
                         s->step, s->offset)
            : level_of(code, is) * s->step;
    if (is.dtype == DC_FP16) return floats_from_fp16(floats_to_fp16(w));
    if (is.dtype == DC_BF16)
        return (floats)(((words)w + 0x7fffU + ((words)w >> 16 & 1)) & ~0xffffU);
    return w;
}

DC_INLINE strip strip_at(const dc_matrix *w, int column)
{
    return (strip){ dc_packed_panel(dc_packed_of(w), column), column % DC_PANEL };
}

/* A run of 5-bit codes is two and a half words, so every other one starts within a word. */
#define AT_RUN(k, is, function, ...)                         \
    do {                                                     \
        size_t at = (size_t)(k) * (is).bits / 32 * ROW_SIZE; \
        if ((is).bits % 2 && (k) / RUN % 2)                  \
            function(__VA_ARGS__, at, RUN, is);              \
        else                                                 \
            function(__VA_ARGS__, at, 0, is);                \
    } while (0)

/* A panel of a small model ends before the processor has noticed that it is read in order. So its
 * factors and first codes are asked for at once, and later codes well ahead. */
DC_INLINE void prefetch_start(const dc_packed *p, const char *panel)
{
    for (size_t at = 0; at < AHEAD; at += ROW_SIZE)
        __builtin_prefetch(panel + at);
    for (size_t at = p->scales_at; at < DC_MIN(p->panel_size, p->scales_at + 4 * AHEAD);
         at += ROW_SIZE)
        __builtin_prefetch(panel + at);
}

DC_INLINE void prefetch_run(const strip *s, size_t at, shape is)
{
    for (size_t word = 0; word < (size_t)(is.bits + 1) / 2; word++)
        __builtin_prefetch(s->panel + at + word * ROW_SIZE + AHEAD);
}

DC_INLINE void extend(floats *chains, const strip *strips, const float *x, size_t at, size_t bit,
                      shape is)
{
    UNROLL
    for (int s = 0; s < N_STRIPS; s += DC_PANEL / LANES)
        prefetch_run(&strips[s], at, is);
    UNROLL_RUN
    for (size_t i = 0; i < RUN; i++) {
        UNROLL
        for (int s = 0; s < N_STRIPS; s++)
            chains[s] =
                floats_fma(all(x[i]), weights_at(&strips[s], at, bit + i * is.bits, is), chains[s]);
    }
}

typedef struct {
    void *out;
    const dc_matrix *w;
    int column, n; /* whole panels */
    const float *x;
    int begin, end;
} job;

/* Strips past the last column repeat it. */
DC_INLINE void run_chains(const job *j, shape is)
{
    const dc_packed *p = dc_packed_of(j->w);
    const uint16_t *groups = dc_packed_groups(j->w, j->column);
    for (int first = 0; first < j->n; first += N_STRIPS * LANES) {
        strip strips[N_STRIPS];
        floats chains[N_STRIPS];
        UNROLL
        for (int s = 0; s < N_STRIPS; s++) {
            strips[s] = strip_at(j->w, j->column + DC_MIN(first + s * LANES, j->n - LANES));
            chains[s] = all(0);
            if (j->begin == 0 && strips[s].lane == 0) prefetch_start(p, strips[s].panel);
            enter_group(&strips[s], p, groups[j->begin]);
        }
        for (int k = j->begin; k < j->end; k += RUN) {
            if (k > j->begin && groups[k] != groups[k - 1]) {
                UNROLL
                for (int s = 0; s < N_STRIPS; s++)
                    enter_group(&strips[s], p, groups[k]);
            }
            AT_RUN(k, is, extend, chains, strips, j->x + k);
        }
        UNROLL
        for (int s = 0; s < N_STRIPS; s++)
            ((floats *)j->out)[first / LANES + s] = chains[s];
    }
}

/* Two neighbouring k of a strip, into the layout of panel_index. */
DC_INLINE void store_pair(char *to, floats even, floats odd, dc_dtype dtype)
{
    if (dtype == DC_BF16) {
        *(loose_words *)to = (words)even | (words)odd >> 16;
    } else if (dtype == DC_FP16) {
        *(loose_halves *)to = floats_to_fp16(even);
        *(loose_halves *)(to + ROW_SIZE / 2) = floats_to_fp16(odd);
    } else {
        *(loose_words *)to = (words)even;
        *(loose_words *)(to + ROW_SIZE) = (words)odd;
    }
}

DC_INLINE void store_run(char *to, const strip *s, size_t at, size_t bit, shape is)
{
    prefetch_run(s, at + (size_t)3 * AHEAD, is);
    UNROLL
    for (size_t i = 0; i < RUN; i += 2)
        store_pair(to + i * DC_PANEL * dc_dtype_size(is.dtype),
                   weights_at(s, at, bit + i * is.bits, is),
                   weights_at(s, at, bit + (i + 1) * is.bits, is), is.dtype);
}

DC_INLINE void unpack(const job *j, shape is)
{
    const dc_packed header = *dc_packed_of(j->w), *p = &header; /* which no store can change */
    size_t k_size = DC_PANEL * dc_dtype_size(is.dtype), end = j->w->k,
           end_of_runs = p->has_runs ? end / RUN * RUN : 0;
    for (int first = 0; first < j->n; first += LANES) {
        const uint16_t *groups = dc_packed_groups(j->w, j->column + first);
        strip s = strip_at(j->w, j->column + first);
        char *to = (char *)j->out + first / DC_PANEL * DC_ROUND_UP(end, 2) * k_size +
                   s.lane * (is.dtype == DC_FP16 ? 2 : 4);
        if (s.lane == 0) prefetch_start(p, s.panel);
        for (size_t k = 0; k < end_of_runs; k += RUN) {
            enter_group(&s, p, groups[k]);
            AT_RUN(k, is, store_run, to + k * k_size, &s);
        }
        for (size_t k = end_of_runs; k < end; k += 2) {
            floats pair[2] = { 0 };
            for (size_t i = k; i < DC_MIN(k + 2, end); i++) {
                enter_group(&s, p, groups[i]);
                pair[i - k] = weights_at(&s, 0, i * is.bits, is);
            }
            store_pair(to + k * k_size, pair[0], pair[1], is.dtype);
        }
    }
}

/* The switches make constants of their arguments. With a sanitizer's checks in every copy, they
 * would take minutes to compile. */
#ifdef DC_SANITIZED
#define BY_SHAPE(function, j)                                \
    const dc_coding *coding = &dc_packed_of((j)->w)->coding; \
    function(j, (shape){ coding->bits, coding->levels, (j)->w->dtype });
#else
#define BY_DTYPE(function, j, ...)                                     \
    switch ((j)->w->dtype) {                                           \
    case DC_FP32: function(j, (shape){ __VA_ARGS__, DC_FP32 }); break; \
    case DC_FP16: function(j, (shape){ __VA_ARGS__, DC_FP16 }); break; \
    default: function(j, (shape){ __VA_ARGS__, DC_BF16 });             \
    }
#define SHAPE_CASE(bits, levels, function, j) \
    case DC_CODE_KIND(bits, levels):          \
        BY_DTYPE(function, j, bits, levels) break;
#define BY_SHAPE(function, j)                              \
    switch (dc_code_kind(&dc_packed_of((j)->w)->coding)) { \
        DC_EACH_CODE_KIND(SHAPE_CASE, function, j)         \
    default: abort();                                      \
    }
#endif

void SIMD(packed_chains)(float *out, const dc_matrix *w, int column, int n_panels, const float *x,
                         int begin, int end)
{
    job j = { out, w, column, n_panels * DC_PANEL, x, begin, end };
    BY_SHAPE(run_chains, &j)
}

void *SIMD(room_to_unpack)(const dc_matrix *w, int n_panels)
{
    return dc_alloc_lines(DC_ROUND_UP((size_t)w->k, 2) * n_panels * DC_PANEL *
                          dc_dtype_size(w->dtype));
}

dc_matrix SIMD(unpack)(void *room, const dc_matrix *w, int column, int n_panels)
{
    job j = { room, w, column, n_panels * DC_PANEL };
    BY_SHAPE(unpack, &j)
    return (dc_matrix){ room, .stride = DC_ROUND_UP((size_t)w->k, 2) * DC_PANEL, j.n, w->k,
                        w->dtype };
}
