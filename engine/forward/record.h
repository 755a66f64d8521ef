/* record.h: the recorder. Each rank fingerprints the columns that it owns, where they lie, and the
 * host adds the ranks' sums once a step. Of a replicated tap, it compares them. It only reads, so
 * it changes no result. */
#ifndef DC_RECORD_H
#define DC_RECORD_H

#include "engine/forward/pass.h"

int dc_record_rows(const dc_pass *p, const dc_tap *tap);

void dc_record_begin(dc_pass *p);
dc_plan *dc_record_plan(dc_pass *p, const dc_rank *rank); /* of the current tap */
dc_tap_kind dc_record_tap(dc_pass *p);                    /* the current tap is done */
/* The current tap's order of summation is data on the device. A digest of it joins the plan. */
void dc_record_order(dc_pass *p, const dc_rank *rank, const float *order, int n);

void dc_record_parts(dc_pass *p); /* the current tap is about to be all-reduced */

/* The current tap on the host: all of it, which the caller frees, or some columns of one rank's. */
float *dc_record_download(const dc_pass *p);
void dc_record_download_columns(float *whole, const dc_pass *p, const dc_rank *rank,
                                dc_span columns);

void dc_record_collect(dc_pass *p); /* after the ranks were waited for */

#endif
