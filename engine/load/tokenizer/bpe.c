#include "engine/load/tokenizer/bpe.h"

#include <string.h>
#include <utf8proc.h>

static int id_of(const dc_bpe *bpe, const char *bytes, size_t size)
{
    char *token = dc_strndup(bytes, size);
    const json_t *id = strlen(token) == size ? json_object_get(bpe->vocab, token) : NULL;
    free(token);
    return json_is_integer(id) ? (int)json_integer_value(id) : -1;
}

static int by_pair(const void *left, const void *right)
{
    const dc_merge *a = left, *b = right;
    if (a->left != b->left) return a->left < b->left ? -1 : 1;
    return (a->right > b->right) - (a->right < b->right);
}

/* A merge is written "a b" or ["a", "b"]. */
static dc_status add_merge(dc_bpe *bpe, const json_t *entry, dc_error *err)
{
    const char *left = json_string_value(json_is_array(entry) ? json_array_get(entry, 0) : entry);
    const char *right = json_string_value(json_array_get(entry, 1));
    size_t left_size = !left ? 0 : right ? strlen(left) : strcspn(left, " ");
    if (left && !right && left[left_size]) right = left + left_size + 1;
    if (!left || !right) return dc_fail(err, "merge %d is not a pair", bpe->merges.n);

    char *both = dc_format("%.*s%s", (int)left_size, left, right);
    dc_merge merge = { id_of(bpe, left, left_size), id_of(bpe, right, strlen(right)), bpe->merges.n,
                       id_of(bpe, both, strlen(both)) };
    free(both);
    if (merge.left < 0 || merge.right < 0 || merge.merged < 0)
        return dc_fail(err, "merge %d names a token that the vocabulary lacks", merge.rank);
    DC_PUSH(bpe->merges, merge);
    return DC_OK;
}

/* `ranks` may be NULL. The work grows with the square of a token's length. */
static dc_status derive_merges(dc_bpe *bpe, const json_t *ranks, dc_error *err)
{
    enum { LONGEST_TOKEN = 4096 };
    const char *token;
    const json_t *id;
    json_object_foreach (bpe->vocab, token, id) {
        int merged = (int)json_integer_value(id),
            rank = ranks ? (int)json_integer_value(json_array_get(ranks, merged)) : merged;
        if (strlen(token) > LONGEST_TOKEN) return dc_fail(err, "token %d is too long", merged);
        for (size_t size = strlen(token), cut = 1; cut < size; cut++) {
            int left = id_of(bpe, token, cut),
                right = left < 0 ? -1 : id_of(bpe, token + cut, size - cut);
            if (right >= 0) DC_PUSH(bpe->merges, (dc_merge){ left, right, rank, merged });
        }
    }
    return DC_OK;
}

dc_status dc_bpe_read(dc_bpe *out, const json_t *spec, dc_error *err)
{
    const char *type = dc_json_string(spec, "type"), *unknown = dc_json_string(spec, "unk_token");
    const json_t *merges = dc_json_at(spec, "merges");
    *out = (dc_bpe){ .vocab = dc_json_at(spec, "vocab"),
                     .fuse_unknown = dc_json_bool(spec, "fuse_unk"),
                     .byte_fallback = dc_json_bool(spec, "byte_fallback"),
                     .ignore_merges = dc_json_bool(spec, "ignore_merges") };
    if ((*type && !dc_streq(type, "BPE")) || !json_is_object(out->vocab) || !json_is_array(merges))
        return dc_fail(err, "its model is '%s'; only BPE with a vocab and merges is supported",
                       type);
    if (dc_json_number(spec, "dropout") != 0 ||
        *dc_json_string(spec, "continuing_subword_prefix") ||
        *dc_json_string(spec, "end_of_word_suffix"))
        return dc_fail(err, "BPE with dropout, a subword prefix or a word suffix is not supported");
    out->unknown = *unknown ? id_of(out, unknown, strlen(unknown)) : -1;
    for (size_t i = 0; i < json_array_size(merges); i++)
        DC_TRY(add_merge(out, json_array_get(merges, i), err));
    if (dc_json_bool(spec, DC_MERGES_BY_ID))
        DC_TRY(derive_merges(out, dc_json_at(spec, DC_RANKS_BY_ID), err));
    if (out->merges.n) qsort(out->merges.at, out->merges.n, sizeof(dc_merge), by_pair);
    return DC_OK;
}

/* Spells a character as tokens like <0xE2>, if the vocabulary has them all. */
static bool add_bytes(dc_ints *ids, const dc_bpe *bpe, const char *bytes, size_t size)
{
    int before = ids->n;
    for (size_t i = 0; i < size; i++) {
        char name[8];
        int id = id_of(bpe, name, snprintf(name, sizeof name, "<0x%02X>", (unsigned char)bytes[i]));
        if (id < 0) {
            ids->n = before;
            return false;
        }
        DC_PUSH(*ids, id);
    }
    return true;
}

static void add_characters(dc_encoding *out, const dc_bpe *bpe, const dc_text *word)
{
    bool after_unknown = false;
    for (size_t at = 0, size; at < word->size; at += size) {
        size = DC_MAX(utf8proc_utf8class[(unsigned char)word->bytes[at]], 1);
        int id = id_of(bpe, word->bytes + at, size);
        bool known =
            id >= 0 || (bpe->byte_fallback && add_bytes(&out->ids, bpe, word->bytes + at, size));
        if (!known && !(after_unknown && bpe->fuse_unknown)) id = bpe->unknown;
        if (id >= 0) DC_PUSH(out->ids, id);
        out->n_dropped += !known && bpe->unknown < 0;
        after_unknown = !known;
    }
}

/* A word's symbols as a linked list, and a heap of the merges that may apply. Without a
 * pre-tokenizer a word is the whole prompt, so rescanning it for each merge would not do. */
typedef struct {
    const dc_merge *merge;
    int at;
} candidate;

typedef struct {
    const dc_bpe *bpe;
    int *ids, *next, *previous, n;
    DC_LIST(candidate) heap;
} merger;

static bool goes_first(candidate a, candidate b)
{
    return a.merge->rank != b.merge->rank ? a.merge->rank < b.merge->rank : a.at < b.at;
}

static void offer(merger *m, int at)
{
    if (at < 0 || m->next[at] == m->n || !m->bpe->merges.n) return;
    dc_merge pair = { m->ids[at], m->ids[m->next[at]] };
    candidate new = { bsearch(&pair, m->bpe->merges.at, m->bpe->merges.n, sizeof pair, by_pair),
                      at };
    if (!new.merge) return;
    int i = m->heap.n;
    DC_PUSH(m->heap, new);
    for (; i > 0 && goes_first(new, m->heap.at[(i - 1) / 2]); i = (i - 1) / 2)
        m->heap.at[i] = m->heap.at[(i - 1) / 2];
    m->heap.at[i] = new;
}

static candidate take_first(merger *m)
{
    candidate *heap = m->heap.at, first = heap[0], last = heap[--m->heap.n];
    int i = 0;
    for (int child; (child = 2 * i + 1) < m->heap.n; i = child) {
        child += child + 1 < m->heap.n && goes_first(heap[child + 1], heap[child]);
        if (!goes_first(heap[child], last)) break;
        heap[i] = heap[child];
    }
    heap[i] = last;
    return first;
}

/* Returns how many of the ids are left. */
static int merge_all(int *ids, int n, const dc_bpe *bpe)
{
    merger m = { bpe, ids, dc_alloc(n, sizeof(int)), dc_alloc(n + 1, sizeof(int)), n };
    for (int i = 0; i < n; i++) {
        m.next[i] = i + 1;
        m.previous[i] = i - 1;
        offer(&m, i);
    }
    while (m.heap.n) {
        candidate c = take_first(&m);
        int right = m.next[c.at];
        if (ids[c.at] != c.merge->left || right == n || ids[right] != c.merge->right)
            continue; /* stale */
        ids[c.at] = c.merge->merged;
        ids[right] = -1;
        m.next[c.at] = m.next[right];
        m.previous[m.next[right]] = c.at;
        offer(&m, m.previous[c.at]);
        offer(&m, c.at);
    }
    int n_left = 0;
    for (int i = 0; i < n; i = m.next[i])
        ids[n_left++] = ids[i];
    free(m.heap.at);
    free(m.previous);
    free(m.next);
    return n_left;
}

void dc_bpe_encode(dc_encoding *out, const dc_bpe *bpe, const dc_text *word)
{
    int whole = bpe->ignore_merges ? id_of(bpe, word->bytes, word->size) : -1, first = out->ids.n;
    if (whole >= 0) {
        DC_PUSH(out->ids, whole);
        return;
    }
    add_characters(out, bpe, word);
    if (out->ids.n > first)
        out->ids.n = first + merge_all(out->ids.at + first, out->ids.n - first, bpe);
}
