/* stored.h: audits the stored rows of one request, of any engine, within the envelopes. It judges
 * each op whose inputs are held, and knows no file format. */
#ifndef DC_STORED_H
#define DC_STORED_H

#include "audit/stats.h"
#include "graph/generate.h"
#include "graph/graph.h"

typedef struct {
    const dc_graph *graph; /* the model's, with its weights */
    dc_ints tokens;        /* all within its vocabulary, and within a learned table of positions */
    int n_prompt;
    dc_dtype dtype;
    int kv_dtype;       /* any format, or -1 */
    bool is_recomputed; /* attention read keys that were not stored, from this position on: */
    int recomputed_from;

    /* Without settings, only `logprob` of the sampler's taps is judged. Stop strings never are. */
    const dc_generate *generate;

    bool (*read)(float *out, void *context, int tap, int position); /* false if it is not held */
    void *context;
    dc_ints forced; /* with `generate`: the output, if it was given and not chosen */

    double kv_scale;    /* of all that is in fp8 */
    const int *formats; /* by tap, in which each is stored; or NULL if none is in fp8 */

    const int *rope_table; /* as in dc_request_facts */
} dc_stored_rows;

/* Adds to `stats`. It stops after the first tap that fails, whose violation is then its earliest
 * row. `coverage` is a share, or 0 to choose one. judged[tap] becomes true for each tap of which
 * some element was judged, and no row lacks its inputs; it may be NULL. */
void dc_audit_stored(dc_audit_stats *stats, bool *judged, const dc_stored_rows *rows,
                     double coverage);

/* Judges that share of one tap's first rows. A violation is at its earliest wrong row. */
dc_audit_stats dc_audit_stored_tap(const dc_stored_rows *rows, int tap, int n_positions,
                                   double share);

/* Judges one row in full. True if that could be done and it is within its envelope. A violation
 * joins `stats`, at the tap's earliest wrong row; the counts stay as they are. */
bool dc_audit_stored_row(dc_audit_stats *stats, const dc_stored_rows *rows, int tap, int position);

#endif
