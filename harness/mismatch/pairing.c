#include "harness/mismatch/pairing.h"

#include "base/random.h"

#include <string.h>

/* What every rollout of both files has, and so can go into a key. */
typedef struct {
    bool id, response, prompt;
} key_parts;

typedef struct {
    uint64_t key;
    int index;
} entry;

typedef DC_LIST(entry) entries;

static uint64_t key_of(const dc_rollout *r, key_parts parts)
{
    uint64_t key = 0;
    for (const char *c = r->id; parts.id && *c; c++)
        key = dc_random_at(key, (unsigned char)*c);
    for (int i = parts.prompt ? 0 : dc_rollout_n_prompt(r); parts.response && i < r->tokens.n; i++)
        key = dc_random_at(key, (uint64_t)r->tokens.at[i] + 512);
    return key;
}

static int by_key(const void *a, const void *b)
{
    const entry *x = a, *y = b;
    return x->key != y->key ? (x->key > y->key) - (x->key < y->key) : x->index - y->index;
}

/* A sampler's rollout waits until it has both logprobs; a trainer's, until it has given its own. */
static bool is_waiting(const dc_rollout *r, int side)
{
    return !r->logprobs[DC_TRAINER] == (side == DC_SAMPLER);
}

static entries list_waiting(const dc_rollouts *set, int side, key_parts parts)
{
    entries list = { 0 };
    for (int i = 0; i < set->n; i++)
        if (is_waiting(&set->at[i], side)) DC_PUSH(list, (entry){ key_of(&set->at[i], parts), i });
    if (list.n) qsort(list.at, list.n, sizeof *list.at, by_key);
    return list;
}

static dc_status check_alike(const dc_rollout *a, const dc_rollout *b, dc_error *err)
{
    if (a->n != b->n) return dc_fail(err, "one has %d logprobs and the other %d", a->n, b->n);
    for (int i = 0; a->mask && b->mask && i < a->n; i++)
        if (a->mask[i] != b->mask[i]) return dc_fail(err, "their masks differ at token %d", i);
    for (int i = 0; a->tokens.n && b->tokens.n && i < a->n; i++) {
        int x = a->tokens.at[a->tokens.n - a->n + i], y = b->tokens.at[b->tokens.n - b->n + i];
        if (x != y && dc_rollout_counts(a, i) && dc_rollout_counts(b, i))
            return dc_fail(err, "token %d is %d in one and %d in the other", i, x, y);
    }
    return DC_OK;
}

#define SWAP(type, a, b)  \
    do {                  \
        type held_ = (a); \
        (a) = (b);        \
        (b) = held_;      \
    } while (0)

static dc_status join(dc_rollout *a, dc_rollout *b, dc_error *err)
{
    if (a->n != b->n || (a->mask && b->mask)) {
        dc_rollout_trim(a);
        dc_rollout_trim(b);
    }
    if (check_alike(a, b, err) != DC_OK)
        return dc_fail(err, "row %d of the rollouts and row %d of the trainer's are a pair, but %s",
                       a->line, b->line, err->message);
    SWAP(double *, a->logprobs[DC_TRAINER], b->logprobs[DC_TRAINER]);
    if (!a->mask) SWAP(bool *, a->mask, b->mask);
    if (a->tokens.n <= a->n && b->tokens.n > a->tokens.n) SWAP(dc_ints, a->tokens, b->tokens);
    a->is_left_padded |= b->is_left_padded;
    if (!a->pieces.size) SWAP(dc_text, a->pieces, b->pieces);
    dc_rollout_release(b);
    return DC_OK;
}

/* Rollouts with equal keys are paired in their order, unless `needs_unique`. */
static dc_status pair_by(dc_rollouts sets[2], key_parts parts, bool needs_unique, dc_error *err)
{
    entries a = list_waiting(&sets[DC_SAMPLER], DC_SAMPLER, parts),
            b = list_waiting(&sets[DC_TRAINER], DC_TRAINER, parts);
    dc_status st = DC_OK;
    for (int i = 0, j = 0; i < a.n && j < b.n && st == DC_OK;) {
        uint64_t x = a.at[i].key, y = b.at[j].key;
        dc_rollout *own = &sets[DC_SAMPLER].at[a.at[i].index];
        if (x == y && needs_unique &&
            ((i + 1 < a.n && a.at[i + 1].key == x) || (j + 1 < b.n && b.at[j + 1].key == x)))
            st = dc_fail(err, "several rollouts have the id '%.60s', and no tokens pair them",
                         own->id);
        else if (x == y)
            st = join(own, &sets[DC_TRAINER].at[b.at[j].index], err);
        i += x <= y;
        j += y <= x;
    }
    free(a.at);
    free(b.at);
    return st;
}

static key_parts shared_parts(const dc_rollouts sets[2])
{
    key_parts parts = { true, true, true };
    for (int side = 0; side < 2; side++) {
        for (const dc_rollout *r = sets[side].at; r < sets[side].at + sets[side].n; r++) {
            if (!is_waiting(r, side)) continue;
            parts.id &= r->id != NULL;
            parts.response &= r->tokens.n > 0 || !r->n;
            parts.prompt &= dc_rollout_n_prompt(r) > 0 || !r->n;
        }
    }
    return parts;
}

static void trim_all(dc_rollouts *set)
{
    for (int i = 0; i < set->n; i++)
        dc_rollout_trim(&set->at[i]);
}

/* One file may have a mask for both, so tokens are first tried as they stand. Or one may be padded
 * and the other not, so they are tried again trimmed. An id that is left has other tokens in each
 * file, which `join` refuses, or another prompt, which the logprobs will show. */
static dc_status pair_all(dc_rollouts sets[2], key_parts parts, dc_error *err)
{
    if (!parts.id && !parts.response && sets[0].n != sets[1].n)
        return dc_fail(err,
                       "the files have %d and %d rollouts, and no ids or tokens to pair them by",
                       sets[0].n, sets[1].n);
    DC_TRY(pair_by(sets, parts, parts.id && !parts.response, err));
    trim_all(&sets[DC_SAMPLER]);
    trim_all(&sets[DC_TRAINER]);
    parts.prompt = shared_parts(sets).prompt;
    DC_TRY(pair_by(sets, parts, false, err));
    return parts.id ? pair_by(sets, (key_parts){ .id = true }, true, err) : DC_OK;
}

dc_status dc_rollouts_pair(dc_pairing *out, dc_rollouts sets[2], dc_error *err)
{
    dc_rollouts *pairs = &sets[DC_SAMPLER];
    for (int i = 0; i < pairs->n; i++) { /* the other file's count */
        free(pairs->at[i].logprobs[DC_TRAINER]);
        pairs->at[i].logprobs[DC_TRAINER] = NULL;
    }
    key_parts parts = shared_parts(sets);
    *out = (dc_pairing){ parts.id ? "id" : parts.response ? "tokens" : "order" };
    DC_TRY(pair_all(sets, parts, err));
    for (int side = 0; side < 2; side++)
        for (const dc_rollout *r = sets[side].at; r < sets[side].at + sets[side].n; r++)
            if (is_waiting(r, side) && r->n && !out->n_alone[side]++)
                out->first_alone[side] = r->line;
    int n_kept = 0;
    for (int i = 0; i < pairs->n; i++) {
        if (is_waiting(&pairs->at[i], DC_SAMPLER))
            dc_rollout_release(&pairs->at[i]);
        else
            pairs->at[n_kept++] = pairs->at[i];
    }
    pairs->n = n_kept;
    trim_all(pairs);
    return DC_OK;
}
