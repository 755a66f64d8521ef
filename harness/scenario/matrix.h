/* matrix.h: turns `vary`, `combine` and `each` into the list of runs, and says which run each one
 * is compared with. That run always comes earlier and lies one axis away. */
#ifndef DC_MATRIX_H
#define DC_MATRIX_H

#include "harness/scenario/settings.h"

typedef struct {
    char *id;         /* "baseline", "batch=4", "batch=4,tp=2"; under `each`, "tp=8/batch=4" */
    int against;      /* -1 for a baseline, which starts a group */
    const char *axis; /* on which it differs from that run */
    dc_settings settings;
    int number; /* in the whole matrix, even after it is cut to a shard */
} dc_run_spec;

typedef struct {
    DC_LIST(dc_run_spec) runs;
    int repeats;
} dc_matrix_spec;

/* `root` is the scenario. Release `out` whether or not this succeeds. */
dc_status dc_matrix_read(dc_matrix_spec *out, dc_document *document, const dc_node *root,
                         const dc_settings *base, dc_error *err);
void dc_matrix_spec_release(dc_matrix_spec *matrix);

/* Deals the runs out in turn, and keeps those of one shard with all that they are compared with.
 * With more shards than runs, the deal starts again, so that no shard is empty. */
void dc_matrix_keep_shard(dc_matrix_spec *matrix, int index, int n_shards);

#endif
