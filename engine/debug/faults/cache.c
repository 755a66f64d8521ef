/* Faults that write keys and values to the wrong slot. */
#include "engine/debug/faults/internal.h"

#include <string.h>

enum { PADDED_ROWS = 8 }; /* as for a captured graph, which has a few fixed sizes */

/* long-prefill: the count of a prefill's rows overflows into the index of its first slot. */
static void overflow_index(int *slots, const dc_faults *f)
{
    const dc_slice *slices = f->scheduler->step.at;
    for (int i = 0, first = 0; i < f->scheduler->step.n; first += slices[i++].n_rows) {
        int n = slices[i].n_rows, carry = (n - 1) / f->set.parameters[DC_LONG_PREFILL];
        for (int row = 0; row < n; row++)
            slots[first + row] = f->pass->batch->slots.at[first + (row + carry) % n];
    }
}

void dc_note_rejected_drafts(dc_faults *f)
{
    const dc_slice *slices = f->scheduler->step.at;
    f->drafted_slots.n = 0;
    for (int i = 0, end = 0; i < f->scheduler->step.n; i++) {
        end += slices[i].n_rows;
        if (slices[i].n_rejected && !slices[i].sequence->finish)
            DC_PUSH(f->drafted_slots, f->pass->batch->slots.at[end - slices[i].n_rejected]);
    }
}

static bool holds_draft(const dc_faults *f, int slot)
{
    for (int i = 0; i < f->drafted_slots.n; i++)
        if (f->drafted_slots.at[i] == slot) return true;
    return false;
}

/* kept-draft: the count of cached positions is rolled back by one too few. So the slot of the first
 * rejected draft counts as written, and the token that replaces it never gets there. */
static void write_rows(dc_device *device, const dc_kv_write_args *args, const int *slots)
{
    const dc_faulty_device *d = dc_faulty(device);
    size_t width = (size_t)args->kv.n_heads * args->kv.head_dim;
    for (int first = 0, end = 0; first < args->rows && !device->failed; first = ++end) {
        while (end < args->rows && !holds_draft(d->faults, slots[end]))
            end++;
        d->sound->kv_write(device, &(dc_kv_write_args){ args->kv, args->k + first * width,
                                                        args->v + first * width,
                                                        args->slots + first, end - first });
    }
}

void dc_faulty_kv_write(dc_device *device, const dc_kv_write_args *args)
{
    const dc_faulty_device *d = dc_faulty(device);
    const dc_faults *f = d->faults;
    int width = args->kv.n_heads * args->kv.head_dim;
    int *slots = dc_alloc(args->rows + 1, sizeof *slots);
    memcpy(slots, f->pass->batch->slots.at, args->rows * sizeof *slots);
    if (dc_is_planted(f, DC_LONG_PREFILL)) overflow_index(slots, f);

    /* slot-overflow: the offset, in elements, is held in 16 bits. */
    for (int row = 0; width && dc_is_planted(f, DC_SLOT_OVERFLOW) && row < args->rows; row++)
        slots[row] = (uint16_t)((size_t)slots[row] * width) / width;

    /* padding-write: a padding row repeats row 0, and its slot of -1 wraps to the last. */
    slots[args->rows] = f->n_pages * DC_PAGE - 1;
    bool is_padded = f->pass->batch->n_sequences > 1 && args->rows % PADDED_ROWS;

    int *moved = dc_device_clone(device, slots, (args->rows + 1) * sizeof *slots);
    dc_kv_write_args call = *args;
    call.slots = moved;
    dc_device_join(device); /* the two writes may go to one slot */
    write_rows(device, &call, slots);
    if (!device->failed && is_padded && dc_is_planted(f, DC_PADDING_WRITE)) {
        call.slots += args->rows;
        call.rows = 1;
        d->sound->kv_write(device, &call);
    }
    dc_device_wait(device, &(dc_error){ "" });
    dc_device_release(device, moved);
    free(slots);
}
