/* packed.h: a quantised matrix in a device's memory. Compiled as C and as CUDA.
 *
 * Every format and every back end has this one layout, so kernels differ only by the width and the
 * meaning of a code. After the header comes a panel for each DC_PANEL columns. A panel has planes,
 * in which each element is followed by those of the other columns, so one load serves sixteen
 * outputs. The codes of a column are a stream of bits in 32-bit words, from the lowest bit up.
 * Last come tables that give each k its group, since a shard may start within one, and GPTQ may
 * scatter them. */
#ifndef DC_PACKED_H
#define DC_PACKED_H

#include "kernels/codes.h"
#include "kernels/ops.h"

enum { DC_PACKED_HEADER = 128, DC_PACKED_RUN = 16 /* of k, which kernels decode together */ };

typedef struct {
    dc_coding coding;
    bool has_runs; /* every whole run lies in one group */
    bool has_tiny; /* some weight may be below 2^-56 without being zero */
    int panels_a_table;
    size_t panel_size, tables_at, size; /* in bytes, as all places are */

    /* Within a panel, which starts with its codes; 0 for a plane that the format lacks. The first
     * two are by block, in the coding's type; the others are bf16, by group. */
    unsigned scales_at, mins_at, subscales_at, submins_at, zeros_at;
} dc_packed;

DC_INLINE const dc_packed *dc_packed_of(const dc_matrix *w)
{
    return (const dc_packed *)w->data;
}

DC_INLINE const char *dc_packed_panel(const dc_packed *p, int column)
{
    return (const char *)p + DC_PACKED_HEADER + column / DC_PANEL * p->panel_size;
}

DC_INLINE const uint16_t *dc_packed_groups(const dc_matrix *w, int column)
{
    const dc_packed *p = dc_packed_of(w);
    return (const uint16_t *)((const char *)p + p->tables_at) +
           (size_t)(column / DC_PANEL / p->panels_a_table) * w->k;
}

DC_INLINE dc_group dc_packed_group(const dc_packed *p, int column, int index)
{
    const char *panel = dc_packed_panel(p, column);
    size_t own = (size_t)index * DC_PANEL + column % DC_PANEL,
           shared = (size_t)(index >> p->coding.log_block) * DC_PANEL + column % DC_PANEL;
    dc_group g = { dc_load(panel + p->scales_at, shared, p->coding.factors), 0, 1, 0,
                   (float)p->coding.zero };
    if (p->subscales_at) g.subscale = dc_load(panel + p->subscales_at, own, DC_BF16);
    if (p->mins_at) g.min = dc_load(panel + p->mins_at, shared, p->coding.factors);
    if (p->submins_at) g.submin = dc_load(panel + p->submins_at, own, DC_BF16);
    if (p->zeros_at) g.zero = dc_load(panel + p->zeros_at, own, DC_BF16);
    return g;
}

/* The code that starts at that bit of a column's words. */
DC_INLINE uint32_t dc_packed_code(const uint32_t *words, size_t bit, int bits)
{
    uint32_t code = words[bit / 32 * DC_PANEL] >> bit % 32;
    if (bit % 32 + bits > 32) code |= words[(bit / 32 + 1) * DC_PANEL] << (32 - bit % 32);
    return code & ((1U << bits) - 1);
}

DC_INLINE float dc_packed_weight(const dc_matrix *w, int column, int k)
{
    const dc_packed *p = dc_packed_of(w);
    const uint32_t *words = (const uint32_t *)dc_packed_panel(p, column) + column % DC_PANEL;
    uint32_t code = dc_packed_code(words, (size_t)k * p->coding.bits, p->coding.bits);
    dc_group group = dc_packed_group(p, column, dc_packed_groups(w, column)[k]);
    return dc_round(dc_code_value(&p->coding, group, code), w->dtype);
}

#endif
