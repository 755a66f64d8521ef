#include "harness/compare/hints.h"

#include "harness/compare/growth.h"

#include <math.h>
#include <string.h>

/* A hint is given if it leaves no more than this share of the difference. */
static const double LEFT_OVER = 0.2;
enum { MAX_SHIFT = 4 };

static double distance(const float *a, const float *b, int width)
{
    return sqrt(dc_gap_of(a, b, width).difference);
}

static int ascending(const void *left, const void *right)
{
    return (*(const float *)left > *(const float *)right) -
           (*(const float *)left < *(const float *)right);
}

/* Any two long rows of one distribution look alike when sorted, so this asks for more. */
static bool is_permuted(const float *a, const float *b, int width)
{
    float *x = dc_memdup(a, width, sizeof *x), *y = dc_memdup(b, width, sizeof *y);
    qsort(x, width, sizeof *x, ascending);
    qsort(y, width, sizeof *y, ascending);
    bool fits = distance(x, y, width) < LEFT_OVER / 8 * distance(a, b, width);
    free(x);
    free(y);
    return fits;
}

static json_t *hint_at_scale(const float *a, const float *b, int width)
{
    double aa = 0, ab = 0, bb = 0;
    for (int i = 0; i < width; i++) {
        if (dc_are_masked(a[i], b[i])) continue;
        aa += (double)a[i] * a[i];
        ab += (double)a[i] * b[i];
        bb += (double)b[i] * b[i];
    }
    return sqrt(fmax(bb - ab * ab / aa, 0)) < LEFT_OVER * distance(a, b, width) && aa > 0
               ? json_sprintf("the second row is the first times %.4g", ab / aa)
               : NULL;
}

static bool read_row(float *out, const dc_track *track, int tap, int position)
{
    const float *values = dc_track_row(track, (dc_site){ tap, position }).values;
    return values && memcpy(out, values, track->graph->taps.at[tap].width * sizeof *out);
}

json_t *dc_hints(const dc_track *first, const dc_track *second, dc_site site, int n_positions)
{
    json_t *hints = json_array();
    if (site.tap < 0) return hints;
    int width = first->graph->taps.at[site.tap].width, position = site.position,
        other = dc_site_in(second, first->graph, site).tap;
    float *a = dc_alloc(4 * (size_t)width, sizeof *a), *b = a + width, *x = b + width,
          *y = x + width;
    double gap = read_row(a, first, site.tap, position) && read_row(b, second, other, position)
                     ? distance(a, b, width)
                     : 0;
    if (gap > 0 && isfinite(gap)) {
        json_array_append_new(hints, hint_at_scale(a, b, width));
        if (is_permuted(a, b, width))
            json_array_append_new(
                hints, json_string("the rows have the same values in another order of columns"));
        for (int shift = -MAX_SHIFT; shift <= MAX_SHIFT; shift++)
            if (shift && read_row(x, first, site.tap, position + shift) &&
                distance(x, b, width) < LEFT_OVER * gap)
                json_array_append_new(hints,
                                      json_sprintf("the second row is the first trace's at "
                                                   "position %d: positions are shifted by %d",
                                                   position + shift, shift));
        bool has_next = position + 1 < n_positions && read_row(x, first, site.tap, position + 1) &&
                        read_row(y, second, other, position + 1);
        for (int i = 0; has_next && i < width; i++)
            if (!dc_are_masked(a[i], b[i])) x[i] += b[i] - a[i];
        if (has_next && !json_array_size(hints) && distance(x, y, width) < LEFT_OVER * gap)
            json_array_append_new(
                hints,
                json_string(
                    "the next row differs by the same vector, as a missing bias would make it"));
    }
    free(a);
    return hints;
}
