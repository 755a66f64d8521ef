/* Faults in the recurrent state of a delta net. */
#include "engine/debug/faults/internal.h"

/* state-grid: states are cached at multiples of a chunk, and a hit may end at any page. It goes on
 * from the last cached state, so the positions in between are never taken in. Returns the position
 * of that state, or -1 if the slice has no such hit. */
static int stale_checkpoint(const dc_faults *f, const dc_slice *slice)
{
    bool is_off_grid = slice->inherits && slice->first % DC_SCAN_CHUNK;
    return dc_is_planted(f, DC_STATE_GRID) && is_off_grid
               ? slice->first / DC_SCAN_CHUNK * DC_SCAN_CHUNK
               : -1;
}

/* stale-state: a recycled slot is not cleared. draft-in-state: drafts go into the sequence's own
 * slot, and the state is then taken to be that of the accepted ones. */
void dc_spoil_states(dc_faults *f, dc_batch *batch)
{
    for (int i = 0; i < batch->scans.n; i++) {
        dc_scan_sequence *scan = &batch->scans.at[i];
        const dc_slice *slice = &f->scheduler->step.at[i];
        if (dc_is_planted(f, DC_STALE_STATE) && scan->state < f->n_used_states)
            scan->is_blank = false;
        if (stale_checkpoint(f, slice) >= 0) {
            scan->start = slice->first;
            scan->is_blank &= stale_checkpoint(f, slice) == 0;
        }
        if (!dc_is_planted(f, DC_DRAFT_IN_STATE)) continue;
        scan->keep += slice->n_drafts;
        if (!scan->is_blank && slice->scan.start) scan->start = slice->first;
    }
    f->n_used_states = f->scheduler->n_states;
}

/* Our engine caches no state, so state-grid's is made here, by a scan that ends before its rows. */
static void restore_checkpoint(dc_device *device, const dc_scan_args *args, dc_scan_sequence scan,
                               int checkpoint)
{
    scan.n_rows = checkpoint - scan.start;
    scan.start = 0;
    scan.is_blank = true;
    dc_scan_sequence *on_device = dc_device_clone(device, &scan, sizeof scan);
    dc_scan_args call = *args;
    call.sequences = on_device;
    call.n_sequences = 1;
    if (!device->failed) dc_faulty(device)->sound->scan(device, &call);
    dc_device_wait(device, &(dc_error){ "" });
    dc_device_release(device, on_device);
}

void dc_faulty_scan(dc_device *device, const dc_scan_args *args)
{
    const dc_faults *f = dc_faulty(device)->faults;
    for (int i = 0; i < args->n_sequences; i++) {
        int checkpoint = stale_checkpoint(f, &f->scheduler->step.at[i]);
        if (checkpoint > 0)
            restore_checkpoint(device, args, f->pass->batch->scans.at[i], checkpoint);
    }
    if (!device->failed) dc_faulty(device)->sound->scan(device, args);
}
