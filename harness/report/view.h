/* view.h: a view is a part of a result, arranged for a template. All functions return a new value,
 * and NULL stands for nothing to show. Every list in a view is bounded. */
#ifndef DC_VIEW_H
#define DC_VIEW_H

#include "harness/report/words.h"

json_t *dc_view_text(char *text);              /* takes it over */
json_t *dc_view_lines(dc_lines lines);         /* the same; each has a `label` and a `text` */
json_t *dc_view_cut(size_t n, size_t n_shown); /* how many are left out */

/* The last `max_size` bytes of a string, and how many were `cut` before that `text`. */
json_t *dc_view_tail(const json_t *string, size_t max_size);

/* A long string of our own, which it takes over, as a list of pieces that no template cuts. */
enum { DC_VIEW_PIECE = 128 };
json_t *dc_view_pieces(char *text);

/* Nested objects as one, with dotted keys and without nulls. */
json_t *dc_view_flat(const json_t *object);

/* The `hash`, its `letter` and its `tint`, which are the same wherever it is on a page. `chips` is
 * an object that keeps them. The first hash of each `column` is grey; tints repeat, and letters do
 * not. */
json_t *dc_view_chip(json_t *chips, const char *column, const char *hash);

/* What every report starts with: `result`, `headline`, `subject`, `grade`, `errors`, `digest`. */
json_t *dc_view_overview(const json_t *result);

json_t *dc_view_finding(const json_t *finding, json_t *chips);
json_t *dc_view_output(const json_t *difference);          /* its two texts, and how they part */
json_t *dc_view_runs(const json_t *result, json_t *chips); /* the matrix of runs by prompts */
json_t *dc_view_coverage(const json_t *result);            /* totals, and the values of each axis */
json_t *dc_view_gap(const json_t *result);                 /* between two sets of logprobs */

/* The pictures of a finding. */
json_t *dc_view_heat_map(const json_t *finding);
json_t *dc_view_bars(const json_t *by_layer, const char *title);
json_t *dc_view_bits(const json_t *elements);

#endif
