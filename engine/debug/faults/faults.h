/* faults.h: small versions of reported bugs, for detcheck to find. Each is a real mechanism, and
 * memory-safe. Those in kernels wrap the devices' op tables; the others have a hook here, which is
 * called only if some fault is planted. Nothing that judges a run can see this. */
#ifndef DC_FAULTS_H
#define DC_FAULTS_H

#include "engine/debug/faults/names.h"
#include "engine/exec/pass.h"
#include "engine/serve/scheduler.h"

typedef struct dc_faults dc_faults;

/* NULL if the set is empty. The ranks must be loaded, and the devices must outlive the faults. */
dc_faults *dc_faults_plant(const dc_fault_set *set, dc_pass *pass, dc_scheduler *scheduler,
                           int n_pages, int n_positions);
void dc_faults_free(dc_faults *faults); /* accepts NULL */

/* After the step's rows are laid out, and after its tokens are appended. */
void dc_faults_begin_step(dc_faults *faults, dc_batch *batch);
void dc_faults_end_step(dc_faults *faults);

/* The sequence whose penalties the sampler applies to `s`, and the position of its draw. */
const dc_sequence *dc_faults_penalised_as(const dc_faults *faults, const dc_sequence *s);
int dc_faults_draw_position(const dc_faults *faults, const dc_sequence *s, int position);

void dc_faults_export_tuning(const dc_faults *faults, json_t *file);

#endif
