#include "engine/serve/scheduler.h"

#include "kernels/ops.h"

/* The last page first, so that the cache loses the ends of its chains before their starts. */
static void keep_cached(dc_scheduler *s, dc_sequence *sequence, int n_positions)
{
    while (sequence->pages.n > DC_CEIL_DIV(n_positions, DC_PAGE))
        dc_kv_pool_give_back(s->pool, sequence->pages.at[--sequence->pages.n]);
    sequence->n_cached = n_positions;
}

static void drop_pages(dc_scheduler *s, dc_sequence *sequence)
{
    keep_cached(s, sequence, 0);
    if (sequence->n_scanned) DC_PUSH(s->free_states, sequence->state);
    sequence->n_scanned = sequence->chunks = 0;
}

/* What a sequence's next page is cached after. Each table of RoPE makes other keys of the same
 * tokens, so each has chains of its own. */
static int key_of(const dc_scheduler *s, const dc_sequence *sequence, int n_before)
{
    int previous = n_before ? sequence->pages.at[n_before - 1] : -1 - sequence->rope_table;
    return s->key_of_previous ? s->key_of_previous(previous) : previous;
}

/* A row that predicts a token must be computed, so hits end before the frontier. */
static void take_cached_prefix(dc_scheduler *s, dc_sequence *sequence)
{
    for (; sequence->n_cached + DC_PAGE <= dc_sequence_frontier(sequence);
         sequence->n_cached += DC_PAGE) {
        int page = dc_kv_pool_take_cached(s->pool, key_of(s, sequence, sequence->pages.n),
                                          sequence->tokens.at + sequence->n_cached);
        if (page < 0) return;
        DC_PUSH(sequence->pages, page);
    }
}

/* The latest arrivals after `index` give up their pages, and will compute them again. */
static void preempt_for(dc_scheduler *s, int index, int n_pages)
{
    for (int i = DC_MIN(s->queue.n, s->max_batch) - 1;
         i > index && dc_kv_pool_n_free(s->pool) < n_pages; i--) {
        s->n_preemptions += s->queue.at[i]->pages.n > 0;
        drop_pages(s, s->queue.at[i]);
    }
}

/* False if the sequence has to wait. One that is not running yet preempts nobody, unless it is
 * first. */
static bool admit(dc_scheduler *s, int index, int *n_prefill_rows)
{
    dc_sequence *sequence = s->queue.at[index];
    bool is_new = sequence->pages.n == 0;
    if (is_new && s->prefix_cache) take_cached_prefix(s, sequence);
    int n_rows = sequence->tokens.n - sequence->n_cached;
    if (s->prefill_chunk) n_rows = DC_MIN(n_rows, s->prefill_chunk);
    bool has_room =
        n_rows == 1 || *n_prefill_rows == 0 || *n_prefill_rows + n_rows <= DC_MAX_PREFILL_ROWS;

    int n_pages = DC_CEIL_DIV(sequence->n_cached + n_rows, DC_PAGE) - sequence->pages.n;
    if (has_room && (!is_new || index == 0)) preempt_for(s, index, n_pages);
    if (!has_room || dc_kv_pool_n_free(s->pool) < n_pages) {
        s->n_stalls += has_room;
        if (is_new) drop_pages(s, sequence);
        return false;
    }
    while (n_pages-- > 0)
        DC_PUSH(sequence->pages, dc_kv_pool_take(s->pool));
    if (is_new)
        sequence->state = s->free_states.n ? s->free_states.at[--s->free_states.n] : s->n_states++;
    if (n_rows > 1) *n_prefill_rows += n_rows;
    dc_scan_history scan = { sequence->n_scanned, .is_prefill = n_rows > 1, sequence->chunks };
    DC_PUSH(s->step, (dc_slice){ sequence, sequence->n_cached, n_rows,
                                 .inherits = is_new && sequence->n_cached > 0, .scan = scan });
    sequence->n_scanned = sequence->n_cached + n_rows;
    sequence->chunks = dc_scan_chunks_until(scan, sequence->n_scanned);
    return true;
}

/* Drafts take only the pages that are left when all have theirs, so they make nobody wait. */
static void add_drafts(dc_scheduler *s, dc_slice *slice)
{
    dc_sequence *sequence = slice->sequence;
    if (!sequence->choices.n || slice->first != sequence->tokens.n - 1) return;
    long room =
        (long)(sequence->pages.n + dc_kv_pool_n_free(s->pool)) * DC_PAGE - sequence->tokens.n;
    dc_sequence_draft(sequence, (int)DC_MIN(room, s->max_drafts));
    slice->n_drafts = sequence->n_drafts;
    slice->n_rows += slice->n_drafts;
    while (sequence->pages.n * DC_PAGE < sequence->tokens.n)
        DC_PUSH(sequence->pages, dc_kv_pool_take(s->pool));
}

dc_status dc_scheduler_plan(dc_scheduler *s, dc_error *err)
{
    int n_prefill_rows = 0;
    bool is_open = true; /* once one has to wait, no later one may start */
    s->step.n = 0;
    for (int i = 0; i < DC_MIN(s->queue.n, s->max_batch); i++)
        if (is_open || s->queue.at[i]->pages.n) is_open &= admit(s, i, &n_prefill_rows);
    for (int i = 0; s->max_drafts && i < s->step.n; i++)
        add_drafts(s, &s->step.at[i]);
    return s->step.n ? DC_OK : dc_fail(err, "the KV cache is too small for one sequence");
}

void dc_scheduler_advance(dc_scheduler *s)
{
    for (const dc_slice *slice = s->step.at; slice < s->step.at + s->step.n; slice++) {
        dc_sequence *sequence = slice->sequence;
        keep_cached(s, sequence, dc_slice_end(slice));
        for (int i = slice->first / DC_PAGE; s->prefix_cache && i < sequence->n_cached / DC_PAGE;
             i++)
            dc_kv_pool_publish(s->pool, sequence->pages.at[i], key_of(s, sequence, i),
                               sequence->tokens.at + (size_t)i * DC_PAGE);
    }
    dc_scheduler_sweep(s);
}

void dc_scheduler_sweep(dc_scheduler *s)
{
    int n_kept = 0;
    for (int i = 0; i < s->queue.n; i++) {
        if (s->queue.at[i]->finish)
            drop_pages(s, s->queue.at[i]);
        else
            s->queue.at[n_kept++] = s->queue.at[i];
    }
    s->queue.n = n_kept;
}

void dc_scheduler_release(dc_scheduler *s)
{
    dc_kv_pool_free(s->pool);
    free(s->free_states.at);
    free(s->queue.at);
    free(s->step.at);
}
