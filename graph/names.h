/* names.h: the standard names of taps, which tracers use too, so that any two engines can be
 * compared. The set is open: a builder or a trace may have other names. */
#ifndef DC_NAMES_H
#define DC_NAMES_H

#include "graph/graph.h"

/* A tap with the usual op, roles, dtype and layer of that name, which it borrows, and no edges.
 * For another name it gives an opaque tap, with the layer of a `layers.N.` prefix if there is one,
 * and returns false. */
bool dc_tap_of_name(dc_tap *out, const char *name);

const char *dc_tap_short_name(const dc_tap *tap); /* without `layers.N.` */

/* How many layers have run their attention when the tap is made: INT_MAX after the last. A name
 * that is not standard counts as late as it could be. */
int dc_tap_layers_attended(const dc_tap *tap);

/* For traces that do not state their order: standard names in order of execution; other names of a
 * layer just before that layer's `out`; all others just before `final_norm`; and among themselves
 * in natural order, so that blocks.2 comes before blocks.10. */
int dc_tap_names_compare(const char *a, const char *b);

/* The order in which `tensors_sha256` digests a trace's taps. Stored digests depend on it, so it
 * never changes: names that were not standard in format 1 come last, sorted as text. */
int dc_tap_names_compare_format_1(const char *a, const char *b);

#endif
