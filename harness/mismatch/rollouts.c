#include "harness/mismatch/rollouts.h"

#include <string.h>

const char *const dc_side_names[] = { "rollout", "trainer" };

void dc_rollout_release(dc_rollout *r)
{
    free(r->id);
    free(r->logprobs[DC_SAMPLER]);
    free(r->logprobs[DC_TRAINER]);
    free(r->mask);
    free(r->tokens.at);
    free(r->pieces.bytes);
    *r = (dc_rollout){ 0 };
}

void dc_rollouts_release(dc_rollouts *rollouts)
{
    for (int i = 0; i < rollouts->n; i++)
        dc_rollout_release(&rollouts->at[i]);
    free(rollouts->at);
    *rollouts = (dc_rollouts){ 0 };
}

/* Frees the array, and gives a copy of a part. */
static void *slice(void *array, int first, int n, size_t size)
{
    void *part = array ? dc_memdup((char *)array + first * size, n, size) : NULL;
    free(array);
    return part;
}

void dc_rollout_trim(dc_rollout *r)
{
    int first = 0, end = r->n;
    while (first < end && !dc_rollout_counts(r, end - 1))
        end--;
    while (first < end && !dc_rollout_counts(r, first))
        first++;
    int n_padding = 0;
    while (n_padding < dc_rollout_n_prompt(r) + first && n_padding < r->tokens.n &&
           r->tokens.at[n_padding] < 0)
        n_padding++;
    if (end - first == r->n && !n_padding) return;
    if (r->tokens.n) {
        r->tokens.capacity = r->tokens.n -= n_padding + r->n - end;
        r->tokens.at = slice(r->tokens.at, n_padding, r->tokens.n, sizeof(int));
    }
    size_t skipped = 0;
    for (int i = 0; r->pieces.size && i < first; i++)
        skipped += strlen(r->pieces.bytes + skipped) + 1;
    if (skipped) memmove(r->pieces.bytes, r->pieces.bytes + skipped, r->pieces.size -= skipped);
    r->n = end - first;
    for (int side = 0; side < 2; side++)
        r->logprobs[side] = slice(r->logprobs[side], first, r->n, sizeof(double));
    r->mask = slice(r->mask, first, r->n, sizeof(bool));
}
