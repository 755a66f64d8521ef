/* Packed weights. Few rows of x take them straight from the registers, with a column in each thread
 * and a segment in each half of a warp. More rows share a plain copy, which the usual kernels
 * multiply. */
#include "kernels/cuda/device/segments.cuh"
#include "kernels/packed.h"

constexpr int RUN = DC_PACKED_RUN;

template <int BITS, dc_levels LEVELS>
DC_INLINE void decode_run(float (&out)[RUN], const dc_packed *p, dc_group group, int column, int k)
{
    constexpr int N_WORDS = (BITS + 1) / 2;
    const uint32_t *from = (const uint32_t *)dc_packed_panel(p, column) + column % DC_PANEL +
                           (size_t)k * BITS / 32 * DC_PANEL;
    uint32_t words[N_WORDS + 1] = {};
#pragma unroll
    for (size_t i = 0; i < N_WORDS; i++)
        words[i] = __ldg(from + i * DC_PANEL);
    if (BITS % 2 && k / RUN % 2) { /* it starts in the middle of a word */
#pragma unroll
        for (int i = 0; i < N_WORDS; i++)
            words[i] = words[i] >> 16 | words[i + 1] << 16;
    }
    float step = dc_group_step(&p->coding, group), offset = dc_group_offset(&p->coding, group);
#pragma unroll
    for (int i = 0; i < RUN; i++) {
        int word = i * BITS / 32, bit = i * BITS % 32;
        uint32_t code = words[word] >> bit | (bit + BITS > 32 ? words[word + 1] << (32 - bit) : 0);
        code &= (1U << BITS) - 1;
        float level = LEVELS == DC_INTEGERS /* a conversion is slower than an addition */
                          ? dc_from_bits(code | dc_bits(0x1p23f)) - (group.zero + 0x1p23f)
                          : dc_level(code, LEVELS);
        out[i] = fmaf(level, step, offset);
    }
}

/* Calls visit(k, weight) for each k of [begin, end), where `begin` starts a run. */
template <typename F>
DC_INLINE void each_weight(const dc_matrix &w, int column, int begin, int end, F visit)
{
    const dc_packed *p = dc_packed_of(&w);
    const uint16_t *groups = dc_packed_groups(&w, column);
    int k = begin, kind = dc_code_kind(&p->coding);
#pragma unroll 1
    for (int last = p->has_runs ? end - RUN : -1; k <= last; k += RUN) {
        float run[RUN] = {};
        dc_group group = dc_packed_group(p, column, groups[k]);
#define DECODE(bits, levels, ...) \
    if (kind == DC_CODE_KIND(bits, levels)) decode_run<bits, levels>(run, p, group, column, k);
        DC_EACH_CODE_KIND(DECODE, )
        if (w.dtype == DC_BF16) {
#pragma unroll
            for (float &x : run)
                x = dc_round(x, DC_BF16);
        } else if (w.dtype == DC_FP16) {
#pragma unroll
            for (float &x : run)
                x = dc_round(x, DC_FP16);
        }
#pragma unroll
        for (int i = 0; i < RUN; i++)
            visit(k + i, run[i]);
    }
#pragma unroll 1
    for (; k < end; k++)
        visit(k, dc_packed_weight(&w, column, k));
}

/* Launch <<<enough blocks for each run of each column, DC_FLAT_THREADS>>>. */
KERNEL(unpack, dc_unpack_args, DC_FLAT_THREADS)
{
    size_t column = flat_index() % a.to.stride, begin = flat_index() / a.to.stride * RUN;
    if (begin >= a.to.k) return;
    each_weight(
        a.from, a.first + column, begin, min((int)begin + RUN, a.to.k),
        [&](size_t k, float x) { dc_store(a.to.data, k * a.to.stride + column, x, a.to.dtype); });
}

/* Launch <<<(groups of ROWS, panels, calls), ROWS to DC_PACKED_SEGMENTS times DC_PANEL>>>. Thread
 * (r, column) also keeps that total of row r. */
template <int ROWS> DC_INLINE void packed_gemv(const calls<dc_matmul_args> &all)
{
    __shared__ float finished[DC_PACKED_SEGMENTS][ROWS][DC_PANEL];
    const call<dc_matmul_args> &m = all.at[blockIdx.z];
    int first_row = blockIdx.x * ROWS, n_rows = min(m.rows - first_row, ROWS);
    int lane = threadIdx.x % DC_PANEL, own = threadIdx.x / DC_PANEL,
        n_segments = blockDim.x / DC_PANEL, column = blockIdx.y * DC_PANEL + lane;
    if (n_rows <= 0 || column - lane >= m.n) return;

    bool is_routed = ROWS == 1 && m.experts;
    int first = dc_expert_first_column(&m, is_routed ? (int)m.experts[first_row] : 0);
    const float *x[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; r++)
        x[r] =
            m.x + (size_t)(is_routed ? first_row / m.fan : first_row + min(r, n_rows - 1)) * m.w.k;
    float total = 0.0f;
    for (int round = 0; round < m.w.k; round += n_segments * m.segment) {
        float chains[ROWS] = {};
        int begin = round + own * m.segment;
        each_weight(m.w, first + column, begin, min(begin + m.segment, m.w.k), [&](int k, float w) {
#pragma unroll
            for (int r = 0; r < ROWS; r++)
                chains[r] = fmaf(__ldg(x[r] + k), w, chains[r]);
        });
        if (round > 0) __syncthreads();
#pragma unroll
        for (int r = 0; r < ROWS; r++)
            finished[own][r][lane] = chains[r];
        __syncthreads();
        int n = own < n_rows ? min(n_segments, DC_CEIL_DIV(m.w.k - round, m.segment)) : 0;
        for (int i = 0; i < n; i++)
            total = add_chain(total, finished[i][own][lane], m.partial);
    }
    if (2 * warp_id() >= n_rows) return;
    row_writer writer(m.out, m.epilogue, (size_t)(first_row + min(own, n_rows - 1)) * m.n);
    if (own < n_rows && column < m.n)
        writer.put(column, dc_round(m.bias ? total + m.bias[column] : total, m.w.dtype));
    writer.finish<DC_PANEL>();
}

KERNEL(packed_gemv_1, calls<dc_matmul_args>, DC_PACKED_SEGMENTS *DC_PANEL)
{
    packed_gemv<1>(a);
}

KERNEL(packed_gemv_4, calls<dc_matmul_args>, DC_PACKED_SEGMENTS *DC_PANEL)
{
    packed_gemv<DC_GEMV_ROWS>(a);
}
