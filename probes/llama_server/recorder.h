/* recorder.h: one recording, from its `begin` to its `end`.
 *
 * llama_decode cuts a batch into micro-batches, and runs a graph for each. That is a step. The
 * recorder surveys the graph, finds which of the batch's tokens its rows are, and has ggml's
 * scheduler stop at each tap. Those stops split no pair of ops that the CPU back end fuses. When
 * ops are pinned or in focus, it also stops at their kernels: see judge.h.
 *
 * Every function may give up (guard.h), and the recorder must then be dropped. */
#ifndef DC_LLAMA_RECORDER_H
#define DC_LLAMA_RECORDER_H

#include "probes/llama_server/sequences.h"
#include "probes/llama_server/survey.h"

#include <limits.h>

/* What `begin` asked for. */
typedef struct {
    char path[PATH_MAX];
    int64_t limit;
    bool pins[DC_N_KERNELS];
    char focus[96];
    bool captures_all;
    int capture_stride; /* or 0 */
    DC_LIST(int) capture_tokens;
} dc_wishes;

typedef struct {
    char name[96];
    int width;
    const char *opaque;
} dc_recorded_tap;

typedef struct {
    dc_row_record record;
    int sequence, in_batch;
    bool is_captured;
    bool reads_other_cells; /* than its request wrote, in the latest attention */
    int n_cells_read;
} dc_row;

/* One token of the batch. Its choice is made after its row is written, and is filled in. */
typedef struct {
    bool is_computed;
    int64_t choice_fingerprint, choice_value; /* offsets in the file, or 0 */
} dc_batch_token;

typedef struct {
    int n_judged;
    double worst;
    const char *unjudged;
    bool has_pinned[DC_N_KERNELS], is_inexact;
    char violation[768]; /* the first, as JSON */
} dc_verdict;

/* Blocks that are used again by each node. */
typedef struct {
    void *bytes;
    float *got, *exact, *bound; /* a kernel's result, as it lies in its node */
    float *inputs, *weights, *slack, *row;
    float *queries, *new_keys, *new_values, *mask; /* kept from one part of attention to the last */
    double *wide, *sums;
    uint64_t *hashes;
} dc_scratch;

typedef struct {
    dc_wishes wishes;
    dc_stream stream;
    dc_sequences sequences;
    dc_verdict verdict;
    dc_scratch scratch;
    int n_calls; /* that led to the focus */

    /* Of the model: */
    DC_LIST(dc_recorded_tap) taps; /* those of each survey, and then perhaps `token` */
    DC_LIST(uint64_t) keys;        /* of the fingerprint, by column */
    int focus;                     /* a tap, or -1 */
    int window;                    /* of sliding attention, or 0 */
    bool is_hybrid, is_permuted;

    /* Of the latest batch: */
    dc_batch batch;
    DC_LIST(dc_batch_token) tokens;

    /* Of the step: */
    void *scheduler;
    dc_survey survey;
    DC_LIST(dc_row) rows;
    DC_LIST(int) outputs;           /* the rows that give logits */
    DC_LIST(uint64_t) fingerprints; /* [row][tap] */
    int n_nodes, n_asked;
    int n_mirrored; /* floats of each row's mirror that earlier layers took */
} dc_recorder;

/* `r` is all zeros but for its wishes. */
void dc_recorder_begin(dc_recorder *r, void *model);
void dc_recorder_end(dc_recorder *r, FILE *reply);

void dc_recorder_begin_batch(dc_recorder *r, const dc_batch *batch);
void dc_recorder_end_batch(dc_recorder *r);
void dc_recorder_add_choice(dc_recorder *r, int in_batch, int token);

/* False if the graph is no step. Otherwise the scheduler must ask about each node in turn, and have
 * the recorder visit those that it wants once they are computed. */
bool dc_recorder_begin_step(dc_recorder *r, void *scheduler, void *graph);
bool dc_recorder_wants(dc_recorder *r, const dc_tensor *node);
void dc_recorder_visit(dc_recorder *r);
void dc_recorder_end_step(dc_recorder *r);

/* dc_fingerprint, but faster. */
uint64_t dc_recorder_fingerprint(dc_recorder *r, const float *row, int width);

/* The step's row that row `index` of a node with `n` rows belongs to. The last layer keeps only the
 * outputs, and some nodes have a row for each head. */
static inline const dc_row *dc_recorder_row(const dc_recorder *r, int64_t index, int64_t n)
{
    return &r->rows.at[n == r->outputs.n ? r->outputs.at[index] : index * r->rows.n / n];
}

#endif
