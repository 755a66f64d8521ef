/* Packs weights into panels, and looks embeddings up in them. */
#include "base/mem.h"
#include "kernels/cpu/simd/simd.h"

#include <string.h>

typedef struct {
    const dc_matrix *matrix;
    const dc_weights *weights;
} packing;

/* Turns DC_PANEL columns of `n_words` 32-bit words each into rows. */
static void transpose_words(uint32_t *panel, const uint32_t *columns, size_t n_words)
{
    for (size_t i = 0; i < n_words; i++)
        for (size_t lane = 0; lane < DC_PANEL; lane++)
            panel[i * DC_PANEL + lane] = columns[lane * n_words + i];
}

static void pack_panel(const dc_matrix *w, void *panel, const void *columns)
{
    size_t k = w->stride / DC_PANEL;
    if (w->dtype == DC_FP32) {
        transpose_words(panel, columns, k);
    } else if (w->dtype == DC_FP16) {
        for (size_t i = 0; i < k; i++)
            for (size_t lane = 0; lane < DC_PANEL; lane++)
                ((uint16_t *)panel)[i * DC_PANEL + lane] =
                    ((const uint16_t *)columns)[lane * k + i];
    } else {
        uint32_t *pairs = panel, tiny = 0;
        transpose_words(pairs, columns, k / 2);
        for (size_t i = 0; i < w->stride / 2; i++) {
            pairs[i] = pairs[i] << 16 | pairs[i] >> 16;
            tiny |= (uint32_t)is_tiny_bf16(pairs[i]) | (uint32_t)is_tiny_bf16(pairs[i] >> 16);
        }
        if (tiny) ((matrix_notes *)w->host)->has_tiny = true;
    }
}

static void pack_panels(const void *context, size_t begin, size_t end)
{
    const packing *job = context;
    const dc_matrix *w = job->matrix;
    size_t panel_size = w->stride * dc_dtype_size(w->dtype), column_size = panel_size / DC_PANEL;
    char *columns = dc_alloc(panel_size, 1);
    for (size_t panel = begin; panel < end; panel++) {
        int first = (int)panel * DC_PANEL;
        if (first + DC_PANEL > w->n) memset(columns, 0, panel_size);
        for (int j = first; j < DC_MIN(first + DC_PANEL, w->n); j++)
            dc_weights_column(columns + (j - first) * column_size, w->dtype, job->weights, j);
        pack_panel(w, (char *)w->data + panel * panel_size, columns);
    }
    free(columns);
}

size_t SIMD(load_matrix)(dc_device *device, dc_matrix *out, const dc_weights *weights)
{
    size_t n_panels = DC_CEIL_DIV(out->n, DC_PANEL);
    out->stride = DC_ROUND_UP((size_t)out->k, 2) * DC_PANEL;
    out->host = dc_alloc(1, sizeof(matrix_notes));
    size_t size = n_panels * out->stride * dc_dtype_size(out->dtype);
    out->data = dc_device_alloc(device, size);
    if (out->data)
        dc_cpu_share(device, pack_panels, &(packing){ out, weights }, n_panels, out->stride);
    return size;
}

static void embed_rows(const void *context, size_t begin, size_t end)
{
    const dc_embed_args *a = context;
    const dc_matrix *table = &a->table, *learned = &a->learned;
    for (size_t r = begin; r < end; r++) {
        float *out = a->out + r * table->k;
        for (int i = 0; i < table->k; i++)
            out[i] = weight_at(table, a->tokens[r], i);
        for (int i = 0; a->scale != 0 && i < table->k; i++)
            out[i] *= a->scale;
        for (int i = 0; learned->data && i < table->k; i++)
            out[i] += weight_at(learned, a->positions[r], i);
        round_all(out, table->k, table->dtype);
    }
}

void SIMD(embed)(dc_device *device, const dc_embed_args *a)
{
    dc_cpu_share(device, embed_rows, a, a->rows, 8 * (size_t)a->table.k);
}
