#include "kernels/packer.h"

#include "base/mem.h"
#include "kernels/collectives.h"

#include <string.h>

_Static_assert(sizeof(dc_packed) <= DC_PACKED_HEADER, "the header must fit its room");

/* The groups that a shard reads, from the start of a block on if it has several. */
static dc_span groups_of(const dc_weights *w)
{
    const dc_quantised *q = w->quantised;
    if (q->group_of) return (dc_span){ 0, dc_quantised_n_groups(q) };
    int log_block = dc_formats[q->format].coding.log_block, first = w->first_k / q->group;
    if (log_block != DC_LOG_WHOLE_COLUMN) first = first >> log_block << log_block;
    return (dc_span){ first, DC_CEIL_DIV(w->first_k + w->k, q->group) - first };
}

static bool are_alike(const dc_weights *a, const dc_weights *b)
{
    const dc_quantised *p = a->quantised, *q = b->quantised;
    return q && p->format == q->format && p->group == q->group && p->k == q->k &&
           a->first_k == b->first_k && !p->zeros.bytes == !q->zeros.bytes &&
           !p->group_of == !q->group_of;
}

static unsigned add_plane(dc_packed *p, bool is_there, size_t n, dc_dtype dtype)
{
    if (!is_there) return 0;
    size_t at = p->panel_size;
    p->panel_size += DC_ROUND_UP(n * DC_PANEL * dc_dtype_size(dtype), 64);
    return (unsigned)at;
}

/* Experts that scatter their groups each have a table. 0 if one panel would need two. */
static int count_panels_a_table(const dc_weights *weights, const dc_weights *first)
{
    int n_panels = DC_CEIL_DIV(weights->n, DC_PANEL), span = n_panels * DC_PANEL;
    const void *order = first->quantised->group_of;
    for (int j = 0; j < weights->n; j++) {
        int column = j;
        const dc_weights *own = dc_weights_owner(weights, &column);
        if (own && !are_alike(first, own)) return 0;
        if (!own || own->quantised->group_of == order) continue;
        order = own->quantised->group_of;
        span = DC_MIN(span, j);
        if (span < DC_PANEL || j % DC_PANEL || j % span) return 0;
    }
    return span / DC_PANEL;
}

bool dc_packer_plan(dc_packed *p, const dc_weights *weights)
{
    const dc_weights *first =
        weights->n && weights->k ? dc_weights_owner(weights, &(int){ 0 }) : NULL;
    if (!first || !first->quantised) return false;
    const dc_quantised *q = first->quantised;
    dc_coding coding = dc_formats[q->format].coding;
    *p = (dc_packed){ coding, .panels_a_table = count_panels_a_table(weights, first) };
    int n_groups = groups_of(first).count, n_blocks = ((n_groups - 1) >> coding.log_block) + 1;
    if (!p->panels_a_table || n_groups > UINT16_MAX) return false;
    p->has_runs =
        !q->group_of &&
        (n_groups == 1 || (q->group % DC_PACKED_RUN == 0 && first->first_k % DC_PACKED_RUN == 0));
    add_plane(p, true, DC_CEIL_DIV((size_t)weights->k * coding.bits, 32), DC_FP32);
    p->scales_at = add_plane(p, true, n_blocks, coding.factors);
    p->mins_at = add_plane(p, coding.has_mins, n_blocks, coding.factors);
    p->subscales_at = add_plane(p, coding.log_block, n_groups, DC_BF16);
    p->submins_at = add_plane(p, coding.has_mins && coding.log_block, n_groups, DC_BF16);
    p->zeros_at = add_plane(p, q->zeros.bytes, n_groups, DC_BF16);
    size_t n_panels = DC_CEIL_DIV(weights->n, DC_PANEL),
           n_tables = DC_CEIL_DIV(n_panels, p->panels_a_table);
    p->tables_at = DC_PACKED_HEADER + n_panels * p->panel_size;
    p->size = p->tables_at + n_tables * weights->k * sizeof(uint16_t);
    return true;
}

void dc_packer_begin(const dc_packer *packer, const dc_packed *plan)
{
    dc_packed *p = memset(packer->to, 0, DC_PACKED_HEADER);
    *p = *plan;
    uint16_t *table = (uint16_t *)((char *)p + p->tables_at);
    for (int j = 0; j < packer->from->n; j += p->panels_a_table * DC_PANEL) {
        const dc_weights *w = dc_weights_owner(packer->from, &(int){ j });
        for (int k = 0, first = groups_of(w).first; k < w->k; k++)
            *table++ = (uint16_t)(dc_quantised_group_of(w->quantised, w->first_k + k) - first);
    }
}

static void put_codes(uint32_t *words, const uint8_t *codes, int n, int bits)
{
    uint64_t waiting = 0;
    int n_waiting = 0;
    for (int k = 0; k < n; k++) {
        waiting |= (uint64_t)codes[k] << n_waiting;
        n_waiting += bits;
        if (n_waiting < 32) continue;
        *words = (uint32_t)waiting;
        words += DC_PANEL;
        waiting >>= 32;
        n_waiting -= 32;
    }
    if (n_waiting) *words = (uint32_t)waiting;
}

/* The least level is 2^-9, and a sum can cancel 23 bits. */
static bool is_tiny(float factor)
{
    return factor != 0 && fabsf(factor) < 0x1p-32f;
}

static void put_group(dc_packed *p, char *panel, int lane, int index, dc_group g)
{
    size_t own = (size_t)index * DC_PANEL + lane,
           shared = (size_t)(index >> p->coding.log_block) * DC_PANEL + lane;
    dc_store(panel + p->scales_at, shared, dc_round(g.scale, DC_FP32), p->coding.factors);
    if (p->mins_at)
        dc_store(panel + p->mins_at, shared, dc_round(g.min, DC_FP32), p->coding.factors);
    if (p->subscales_at) dc_store(panel + p->subscales_at, own, g.subscale, DC_BF16);
    if (p->submins_at) dc_store(panel + p->submins_at, own, g.submin, DC_BF16);
    if (p->zeros_at) dc_store(panel + p->zeros_at, own, g.zero, DC_BF16);
    if (is_tiny(dc_group_step(&p->coding, g)) || is_tiny(dc_group_offset(&p->coding, g)))
        __atomic_store_n(&p->has_tiny, true, __ATOMIC_RELAXED);
}

/* Kernels do not look for NaNs among the codes. One makes its group's scale a NaN instead, which
 * does the same to every sum. */
static void put_column(dc_packed *p, char *panel, int lane, const dc_weights *w, int column)
{
    dc_decoded d = dc_weights_decode(w, column);
    put_codes((uint32_t *)panel + lane, d.codes + w->first_k, w->k, p->coding.bits);
    for (int k = w->first_k; p->coding.levels == DC_FP8_LEVELS && k < w->first_k + w->k; k++)
        if (dc_code_is_nan(d.codes[k], DC_FP8_LEVELS))
            d.groups[dc_quantised_group_of(w->quantised, k)].scale = NAN;
    dc_span groups = groups_of(w);
    for (int g = 0; g < groups.count; g++)
        put_group(p, panel, lane, g, d.groups[groups.first + g]);
    free(d.groups);
}

void dc_packer_fill(const void *context, size_t begin, size_t end)
{
    const dc_packer *packer = context;
    dc_packed *p = packer->to;
    for (int j = (int)begin * DC_PANEL; j < (int)end * DC_PANEL; j++) {
        char *panel = (char *)dc_packed_panel(p, j);
        int column = j, lane = j % DC_PANEL;
        if (lane == 0) memset(panel, 0, p->panel_size);
        const dc_weights *own =
            j < packer->from->n ? dc_weights_owner(packer->from, &column) : NULL;
        if (own)
            put_column(p, panel, lane, own, column);
        else if (p->coding.divides) /* padding must be zero, and not 0 / 0 */
            dc_store(panel + p->scales_at, lane, 1, DC_FP32);
    }
}
