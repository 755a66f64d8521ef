#include "probes/llama_server/rows.h"

/* What the graph's inputs say of a row. What they do not say is -1. */
typedef struct {
    int token, position, sequence;
} clues;

static clues clues_of(const dc_survey *s, int row)
{
    int32_t token, position = -1;
    int64_t cell = -1;
    dc_host.ggml_backend_tensor_get(s->tokens, &token, row * sizeof token, sizeof token);
    if (s->positions && row < s->positions->ne[0])
        dc_host.ggml_backend_tensor_get(s->positions, &position, row * sizeof position,
                                        sizeof position);
    if (s->cells && s->cells_per_sequence && row < s->cells->ne[0])
        dc_host.ggml_backend_tensor_get(s->cells, &cell, row * sizeof cell, sizeof cell);
    return (clues){ token, position, cell < 0 ? -1 : cell / s->cells_per_sequence };
}

/* Sequences that share a cache keep the batch's order, so among equals the first is the one. If
 * only the token fits, the server has a wrong position or cell, which the recording should show. */
static int find_in_batch(const dc_recorder *r, clues c, int start)
{
    const dc_batch *b = &r->batch;
    int best = -1, best_fit = -1;
    for (int i = start; i < b->n_tokens && best_fit < 3; i++) {
        if (r->tokens.at[i].is_computed || b->tokens[i] != c.token) continue;
        int fit = 2 * (c.sequence < 0 || b->sequences[i][0] == c.sequence) +
                  (c.position < 0 || b->positions[i] == c.position);
        if (fit <= best_fit) continue;
        best = i;
        best_fit = fit;
    }
    if (best < 0) dc_give_up("a graph has a token that its batch lacks; " DC_TESTED);
    return best;
}

/* Goes by the tokens so far, since later ones are not known yet. */
static bool is_captured(const dc_wishes *w, const dc_cells *cells)
{
    if (!w->capture_stride || (cells->n - 1) % w->capture_stride) return false;
    for (int i = 0; i < cells->n && i < w->capture_tokens.n; i++)
        if (cells->at[i].token >= 0 && cells->at[i].token != w->capture_tokens.at[i]) return false;
    return true;
}

void dc_rows_match(dc_recorder *r, int n_mirror_floats)
{
    const dc_batch *b = &r->batch;
    r->rows.n = r->outputs.n = 0;
    for (int index = 0, start = 0; index < r->survey.tokens->ne[0]; index++) {
        while (start < b->n_tokens && r->tokens.at[start].is_computed)
            start++;
        int i = find_in_batch(r, clues_of(&r->survey, index), start);
        r->tokens.at[i].is_computed = true;
        dc_row row = { .record = { .position = b->positions[i],
                                   .token = b->tokens[i],
                                   .row = index,
                                   .output = b->is_output[i] ? r->outputs.n : -1 },
                       .sequence = b->sequences[i][0],
                       .in_batch = i };
        dc_sequences_add(&r->sequences, &row.record, row.sequence, n_mirror_floats);
        row.is_captured = is_captured(&r->wishes, &r->sequences.live.at[row.sequence].cells);
        if (b->is_output[i]) DC_PUSH(r->outputs, index);
        DC_PUSH(r->rows, row);
    }
}
