/* internal.h: what the files of this folder share. */
#ifndef DC_FAULTS_INTERNAL_H
#define DC_FAULTS_INTERNAL_H

#include "engine/debug/faults/faults.h"

enum { DC_WORKSPACE = 1021 };

/* A device's op table is the first member, so an op finds the rest from its device. */
typedef struct {
    dc_ops ops;
    const dc_ops *sound;
    dc_faults *faults;
    dc_device *device;
    float *long_angles;            /* batch-rope */
    float workspace[DC_WORKSPACE]; /* gate-overread: a ring that is never cleared */
    int workspace_at;
} dc_faulty_device;

typedef struct {
    const dc_sequence *sequence;
    int n_choices; /* that it had made when it was last admitted */
} dc_resume;

struct dc_faults {
    dc_fault_set set;
    const dc_pass *pass;
    const dc_scheduler *scheduler;
    int n_pages, n_positions;
    dc_faulty_device devices[DC_MAX_RANKS];
    int n_devices;
    DC_LIST(dc_resume) resumes;
    int n_used_states;     /* slots that some earlier step has written */
    dc_ints drafted_slots; /* of the first draft that each sequence had rejected in the last step */
};

static inline dc_faulty_device *dc_faulty(const dc_device *device)
{
    return (dc_faulty_device *)device->ops;
}

static inline bool dc_is_planted(const dc_faults *faults, dc_fault fault)
{
    return faults->set.planted >> fault & 1;
}

DC_NONNULL void *dc_fetch(dc_device *device, const void *memory,
                          size_t size); /* the caller frees it */

void dc_faulty_kv_write(dc_device *device, const dc_kv_write_args *args);
void dc_faulty_attention(dc_device *device, const dc_attention_args *args);
void dc_faulty_scan(dc_device *device, const dc_scan_args *args);
void dc_faulty_rope(dc_device *device, const dc_rope_args *args);
void dc_faulty_select_experts(dc_device *device, const dc_select_experts_args *args);
void dc_faulty_weigh_experts(dc_device *device, const dc_weigh_experts_args *args);
void dc_faulty_activate(dc_device *device, const dc_activate_args *args);
void dc_faulty_top(dc_device *device, const dc_top_args *args);
void dc_spoil_states(dc_faults *faults, dc_batch *batch);
void dc_note_rejected_drafts(dc_faults *faults);
void dc_keep_stale_inputs(dc_batch *batch, const dc_scheduler *scheduler);

#endif
