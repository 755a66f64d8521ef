/* auditor.h: judges an engine's op calls as it makes them, each against fp64 from its own inputs.
 * So an op is never blamed for what it was given, and harmless noise cannot hide a later bug. It
 * only reads, and changes no result. Of several processes, the leader judges; the auditors of the
 * others only send it what it reads. */
#ifndef DC_AUDITOR_H
#define DC_AUDITOR_H

#include "engine/audit/ledger.h"
#include "engine/forward/pass.h"
#include "engine/serve/scheduler.h"

/* A tensor that the auditor hands over as evidence. */
typedef struct {
    const char *subject; /* "focus", or the op whose first violation this is */
    const char *name;    /* "output" starts a subject afresh */
    const void *elements;
    int rows, width;
    bool is_double;
} dc_exhibit;

typedef struct {
    /* The share of each kind of work that is judged, chosen by a hash of its place. The KV cache,
     * the choice of experts and the choice of tokens are always judged in full. */
    double shares[DC_N_WORKS];
    unsigned ops;  /* bit 1 << op for each op to judge */
    dc_spot focus; /* a row to judge in full, by its tap (or -1), step and place */

    /* The request that a row counts for, or -1 to leave it alone. */
    int (*request_of)(void *context, const dc_sequence *sequence, int position);
    void (*exhibit)(void *context, const dc_exhibit *exhibit);
    void *context;
} dc_audit_options;

typedef struct dc_auditor dc_auditor;

/* Becomes the pass's inspector. Its ranks must be loaded. */
dc_auditor *dc_auditor_new(const dc_audit_options *options, dc_pass *pass, int n_pages);
void dc_auditor_free(dc_auditor *auditor); /* accepts NULL */

void dc_auditor_begin_step(dc_auditor *auditor, const dc_slice *slices, int n_slices);

/* Before the token joins its sequence. */
void dc_auditor_judge_choice(dc_auditor *auditor, int output, const float *scores, int token);

const dc_ledger *dc_auditor_ledger(const dc_auditor *auditor);
const dc_ledger *dc_auditor_focus(const dc_auditor *auditor); /* of that row alone */

/* Shares that keep an audit of so many rows, and of so many keys seen by them, in proportion to
 * the run: everything while that is quick, and never less than 1 in 64 up to a ceiling. */
void dc_audit_shares(double *shares, const dc_model *model, double n_rows, double n_outputs,
                     double n_keys);

#endif
