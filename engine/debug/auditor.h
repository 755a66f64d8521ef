/* auditor.h: feeds the audit from an engine as it runs.
 *
 * After each op, the auditor copies the result to the host as each rank has it, and keeps it until
 * the last op that reads it. So every op is judged from its own inputs: it is never blamed for what
 * it was given, and harmless noise cannot hide a later bug. Attention's inputs come from a mirror
 * of the KV cache, which is itself compared with the device's in every step.
 *
 * It only reads: the engine runs the same code with it as without. Of several processes, the leader
 * judges; the auditors of the others only send it what it reads. */
#ifndef DC_AUDITOR_H
#define DC_AUDITOR_H

#include "audit/op_check.h"
#include "engine/exec/pass.h"
#include "engine/serve/scheduler.h"

/* One of the tensors that a reader needs to check a row by hand. */
typedef struct {
    const char *subject; /* "focus", or the op whose first violation this is */
    const char *name;    /* "output" starts a subject afresh */
    const void *elements;
    int rows, width;
    bool is_double;
} dc_op_dump;

typedef struct {
    double shares[DC_N_WORKS]; /* see op_check.h; the KV cache is always compared in full */
    unsigned ops;              /* bit 1 << op for each op to judge */
    dc_row_id focus;           /* a row to judge in full, by its tap (or -1), step and row */

    /* The request that a row counts for, or -1 to leave it alone. */
    int (*request_of)(void *context, const dc_sequence *sequence, int position);
    void (*dump)(void *context, const dc_op_dump *dump);
    void *context;
} dc_audit_options;

typedef struct dc_auditor dc_auditor;

/* Becomes the pass's inspector. Its ranks must be loaded. Only stop strings need a tokenizer. */
dc_auditor *dc_auditor_new(const dc_audit_options *options, dc_pass *pass, int n_pages,
                           const dc_tokenizer *tokenizer);
void dc_auditor_free(dc_auditor *auditor); /* accepts NULL */

void dc_auditor_begin_step(dc_auditor *auditor, const dc_slice *slices, int n_slices);

const dc_audit_stats *dc_auditor_stats(const dc_auditor *auditor);
const dc_audit_stats *dc_auditor_focus(const dc_auditor *auditor); /* of that row alone */

#endif
