/* record.h: the recorder. It only reads, so it changes no result.
 *
 * Each rank fingerprints its columns of a tap where they lie, and the host fetches the sums once a
 * step. A fingerprint is additive, so that of a row is the sum of what its owners found. Columns
 * that several ranks hold (all of a replicated tap, or a KV head that two ranks' queries read) are
 * summed apart from the rest, by each of them, and the host compares the copies. */
#ifndef DC_RECORD_H
#define DC_RECORD_H

#include "engine/exec/pass.h"

void dc_record_begin(dc_pass *p);   /* makes room for the tops too */
void dc_record_parts(dc_pass *p);   /* the current tap is about to be all-reduced */
void dc_record_tap(dc_pass *p);     /* the current tap is done */
void dc_record_show(dc_pass *p);    /* and now an observer or an inspector may see it */
void dc_record_collect(dc_pass *p); /* the sums and the tops, in one download a rank */

/* The current tap's order of summation is data on the device. A digest of it joins the plan. */
void dc_record_order(const dc_pass *p, const dc_rank *rank, const float *order, int n);

/* One row of a tap that the host computes after the pass. NULL stands for that row of the logits.
 */
void dc_record_host_row(dc_pass *p, int tap, int output, const float *row);

/* The current tap on the host: all of it, which the caller frees, or some columns of one rank's. */
float *dc_record_download(const dc_pass *p);
void dc_record_download_columns(float *whole, const dc_pass *p, const dc_rank *rank,
                                dc_span columns);

#endif
