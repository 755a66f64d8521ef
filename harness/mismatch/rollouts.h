/* rollouts.h: sampled sequences, each with two logprobs for a token: the sampler's and the
 * trainer's. The gap of a token is always the trainer's less the sampler's. */
#ifndef DC_ROLLOUTS_H
#define DC_ROLLOUTS_H

#include "base/json.h"

#include <math.h>

enum { DC_SAMPLER, DC_TRAINER };          /* the two sides, as indices */
extern const char *const dc_side_names[]; /* "rollout" and "trainer" */

/* It owns its arrays. What it lacks is NULL or empty. */
typedef struct {
    char *id;
    int line;            /* of its file, or its row there; from 1 */
    int n;               /* the length of the response, and of the next three */
    double *logprobs[2]; /* by side; DC_NO_LOGPROB for a null */
    bool *mask;          /* the tokens that count; NULL for all */
    dc_ints tokens;      /* the prompt, if that is known, and then the response; -1 for padding */
    dc_text pieces;      /* the text of each token of the response, with a NUL after it */
    bool is_left_padded; /* in the file, by its attention or prompt mask */
} dc_rollout;

#define DC_NO_LOGPROB 1e308

typedef DC_LIST(dc_rollout) dc_rollouts;

void dc_rollout_release(dc_rollout *rollout); /* leaves it zeroed */
void dc_rollouts_release(dc_rollouts *rollouts);

/* Masked tokens at the start of the response join the prompt. Those at its end go, and so does
 * padding before the prompt. */
void dc_rollout_trim(dc_rollout *rollout);

static inline int dc_rollout_n_prompt(const dc_rollout *r) /* 0 if that is not known */
{
    return r->tokens.n ? r->tokens.n - r->n : 0;
}

static inline bool dc_rollout_counts(const dc_rollout *r, int i)
{
    return !r->mask || r->mask[i];
}

static inline double dc_rollout_gap(const dc_rollout *r, int i)
{
    return r->logprobs[DC_TRAINER][i] - r->logprobs[DC_SAMPLER][i];
}

/* It counts, and both its logprobs are finite. */
static inline bool dc_rollout_has_gap(const dc_rollout *r, int i)
{
    return dc_rollout_counts(r, i) && isfinite(dc_rollout_gap(r, i));
}

/* Every token that has a gap, as index `i` of the rollout `r`. */
#define EACH_GAP(r, i, rollouts)                                                             \
    for (const dc_rollout *r = (rollouts)->at; r && r < (rollouts)->at + (rollouts)->n; r++) \
        for (int i = 0; i < r->n; i++)                                                       \
            if (dc_rollout_has_gap(r, i))

#endif
