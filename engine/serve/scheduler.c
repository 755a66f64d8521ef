#include "engine/serve/scheduler.h"

#include "kernels/ops.h"

dc_status dc_scheduler_plan(dc_scheduler *s, dc_error *err)
{
    int n_prefill_rows = 0;
    s->step.n = 0;
    for (int i = 0; i < DC_MIN(s->queue.n, s->max_batch); i++) {
        dc_sequence *sequence = s->queue.at[i];
        int n_rows = sequence->tokens.n - sequence->n_cached;
        if (s->prefill_chunk) n_rows = DC_MIN(n_rows, s->prefill_chunk);
        if (n_rows > 1) {
            if (n_prefill_rows && n_prefill_rows + n_rows > DC_MAX_PREFILL_ROWS) continue;
            n_prefill_rows += n_rows;
        }
        while (sequence->pages.n * DC_PAGE < sequence->n_cached + n_rows) {
            int page = dc_kv_pool_take(s->pool);
            if (page < 0) return dc_fail(err, "the KV cache is full");
            DC_PUSH(sequence->pages, page);
        }
        DC_PUSH(s->step, (dc_slice){ sequence, sequence->n_cached, n_rows });
    }
    return DC_OK;
}

void dc_scheduler_advance(dc_scheduler *s)
{
    for (int i = 0; i < s->step.n; i++)
        s->step.at[i].sequence->n_cached += s->step.at[i].n_rows;
    int n_kept = 0;
    for (int i = 0; i < s->queue.n; i++) {
        dc_sequence *sequence = s->queue.at[i];
        while (sequence->finish && sequence->pages.n)
            dc_kv_pool_give_back(s->pool, sequence->pages.at[--sequence->pages.n]);
        if (!sequence->finish) s->queue.at[n_kept++] = sequence;
    }
    s->queue.n = n_kept;
}

void dc_scheduler_release(dc_scheduler *s)
{
    dc_kv_pool_free(s->pool);
    free(s->queue.at);
    free(s->step.at);
}
