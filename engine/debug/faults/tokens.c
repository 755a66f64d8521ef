/* Faults on the way from the logits to the next input. */
#include "engine/debug/faults/internal.h"

enum { SCAN_CHUNK = 16 };

/* argmax-tp: the kernel is given the width of rank 0's shard. argmax-tail: it scans whole chunks,
 * and leaves out the rest. */
void dc_faulty_top(dc_device *device, const dc_top_args *args)
{
    const dc_faulty_device *d = dc_faulty(device);
    const dc_pass *p = d->faults->pass;
    int width = args->width;
    if (dc_is_planted(d->faults, DC_ARGMAX_TP)) width = p->ranks[0].taps[p->tap].shard.held.count;
    if (dc_is_planted(d->faults, DC_ARGMAX_TAIL) && width > SCAN_CHUNK) width -= width % SCAN_CHUNK;
    if (width == args->width) {
        d->sound->top(device, args);
        return;
    }
    for (size_t row = 0; row < (size_t)args->rows && !device->failed; row++)
        d->sound->top(
            device, &(dc_top_args){ args->out + row, args->logits + row * args->width, 1, width });
}

static bool is_decoding(const dc_slice *slice)
{
    return slice->first >= slice->sequence->n_prompt && slice->n_rows == 1 + slice->n_drafts;
}

/* After the step's tokens have been appended. */
static bool has_chosen(const dc_slice *slice)
{
    return dc_slice_end(slice) == dc_sequence_frontier(slice->sequence) &&
           slice->sequence->choices.n;
}

/* stale-input-token: a decoding row that follows a prefill keeps its input of the step before. */
void dc_keep_stale_inputs(dc_batch *batch, const dc_scheduler *scheduler)
{
    const dc_slice *slices = scheduler->step.at;
    for (int i = 0, row = 0; i < scheduler->step.n; row += slices[i++].n_rows)
        if (is_decoding(&slices[i]) && row > i)
            batch->tokens.at[row] = slices[i].sequence->tokens.at[slices[i].first - 1];
}

/* idle-row-token: a request in a later chunk of its prefill chooses nothing, and the 0 that stands
 * in for its token goes to those that are decoding. */
static void append_idle_token(const dc_slice *slices, int n)
{
    bool is_chunking = false;
    for (int i = 0; i < n; i++)
        is_chunking |= slices[i].first > 0 && slices[i].n_rows > 1 + slices[i].n_drafts;
    for (int i = 0; is_chunking && i < n; i++) {
        dc_sequence *s = slices[i].sequence;
        if (is_decoding(&slices[i]) && has_chosen(&slices[i]) && !s->forced.n)
            s->tokens.at[s->tokens.n - 1] = 0;
    }
}

/* logprob-offset: in a step with a prefill, each request gets the logprob of the next. */
static void shift_logprobs(const dc_slice *slices, int n)
{
    dc_choice *previous = NULL;
    for (int i = 0; i < n; i++) {
        if (!has_chosen(&slices[i])) continue;
        const dc_sequence *s = slices[i].sequence;
        dc_choice *own = &s->choices.at[s->choices.n - 1];
        if (previous) previous->logprob = own->logprob;
        previous = own;
    }
}

/* neighbour-stop: the reason to finish is not cleared between one request and the next. */
static void carry_finish(const dc_slice *slices, int n)
{
    dc_finish finish = DC_UNFINISHED;
    for (int i = 0; i < n; i++) {
        if (!has_chosen(&slices[i])) continue;
        if (slices[i].sequence->finish) finish = slices[i].sequence->finish;
        slices[i].sequence->finish = finish;
    }
}

void dc_faults_end_step(dc_faults *f)
{
    const dc_slice *slices = f->scheduler->step.at;
    int n = f->scheduler->step.n;
    if (dc_is_planted(f, DC_IDLE_ROW_TOKEN)) append_idle_token(slices, n);
    if (dc_is_planted(f, DC_LOGPROB_OFFSET) && dc_batch_real_rows(f->pass->batch) > n)
        shift_logprobs(slices, n);
    if (dc_is_planted(f, DC_KEPT_DRAFT)) dc_note_rejected_drafts(f);
    if (dc_is_planted(f, DC_NEIGHBOUR_STOP)) carry_finish(slices, n);
}
