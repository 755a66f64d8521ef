/* write.h: our engine's captured rows, as traces. */
#ifndef DC_TRACE_WRITE_H
#define DC_TRACE_WRITE_H

#include "harness/run/subject.h"
#include "harness/run/worker.h"

DC_NONNULL char *dc_trace_path(const char *folder, int request); /* the caller frees it */

/* One file for each of the subject's prompts, from an outcome that captured everything. */
dc_status dc_traces_write(const char *folder, const dc_subject *subject, const dc_outcome *outcome,
                          dc_dtype dtype, dc_error *err);

#endif
