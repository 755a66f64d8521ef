/* Faults in the ops that work row by row. */
#include "engine/debug/faults/internal.h"
#include "engine/exec/dispatch.h"
#include "engine/exec/rope.h"
#include "kernels/routing.h"

#include <sys/random.h>

/* The one whose call of the current tap writes there. */
static const dc_rank *rank_of(const dc_pass *pass, const float *out)
{
    const dc_rank *rank = pass->ranks;
    while (!rank->device || dc_rank_tensor(rank, pass->tap) != out)
        rank++;
    return rank;
}

/* batch-rope: one long sequence gives the whole step the table for long contexts. */
void dc_faulty_rope(dc_device *device, const dc_rope_args *args)
{
    dc_faulty_device *d = dc_faulty(device);
    const dc_faults *f = d->faults;
    dc_rope_args call = *args;
    if (dc_is_planted(f, DC_BATCH_ROPE) &&
        f->pass->batch->max_keys > f->set.parameters[DC_BATCH_ROPE]) {
        dc_rope stretched = { args->n_pairs, dc_pass_tap(f->pass)->rope.theta, DC_ROPE_LINEAR, 2,
                              1 };
        if (!d->long_angles) d->long_angles = dc_rope_load(device, &stretched, f->n_positions);
        call.positions = dc_dispatch_batch(f->pass, rank_of(f->pass, args->out)).paging.positions;
        call.angles = d->long_angles;
    }
    if (!device->failed) d->sound->rope(device, &call);
}

/* rank-ties: each rank starts its scan of the experts at its own. */
void dc_faulty_select_experts(dc_device *device, const dc_select_experts_args *args)
{
    const dc_faults *f = dc_faulty(device)->faults;
    if (!dc_is_planted(f, DC_RANK_TIES)) {
        dc_faulty(device)->sound->select_experts(device, args);
        return;
    }
    const dc_rank *rank = rank_of(f->pass, args->out);
    int n = args->n_experts, start = rank->index * n / f->pass->sharding.n_ranks;
    float *logits = dc_fetch(device, args->logits, sizeof(float) * args->rows * n),
          scanned[DC_MAX_EXPERTS];
    float *groups =
        args->groups ? dc_fetch(device, args->groups, sizeof(float) * args->rows * args->n_groups)
                     : NULL;
    dc_select_experts_args host = *args;
    host.groups = groups;
    float *out = dc_alloc((size_t)args->rows * args->n_slots, sizeof *out);
    for (size_t row = 0; row < (size_t)args->rows; row++) {
        float *chosen = out + row * args->n_slots;
        for (int i = 0; i < n; i++) {
            int expert = (start + i) % n;
            scanned[i] =
                dc_is_in_kept_group(&host, row, expert) ? logits[row * n + expert] : -INFINITY;
        }
        dc_select_experts_row(&(dc_select_experts_args){ chosen, scanned, 1, n, args->n_slots }, 0);
        for (int slot = 0; slot < args->n_slots; slot++)
            chosen[slot] = (float)((start + (int)chosen[slot]) % n);
    }
    dc_device_upload(device, args->out, out, sizeof *out * args->rows * args->n_slots);
    free(out);
    free(groups);
    free(logits);
}

/* gate-overread: each row is staged in a workspace, with one element of padding that nothing
 * writes, and the softmax runs over the padding too. */
void dc_faulty_weigh_experts(dc_device *device, const dc_weigh_experts_args *args)
{
    dc_faulty_device *d = dc_faulty(device);
    if (!dc_is_planted(d->faults, DC_GATE_OVERREAD)) {
        d->sound->weigh_experts(device, args);
        return;
    }
    size_t n = args->n_experts, n_slots = args->n_slots,
           size = sizeof(float) * args->rows * n_slots;
    float *logits = dc_fetch(device, args->logits, sizeof(float) * args->rows * n),
          *out = dc_fetch(device, args->experts, size);
    float staged[DC_MAX_EXPERTS + 1], experts[DC_MAX_EXPERTS + 1] = { 0 },
                                                               weights[DC_MAX_EXPERTS + 1];
    for (size_t row = 0; row < (size_t)args->rows; row++) {
        for (size_t i = 0; i <= n; i++) {
            float *cell = &d->workspace[d->workspace_at];
            d->workspace_at = (d->workspace_at + 1) % DC_WORKSPACE;
            if (i < n) *cell = logits[row * n + i];
            staged[i] = *cell;
        }
        for (size_t slot = 0; slot <= n_slots; slot++)
            experts[slot] = slot < n_slots ? out[row * n_slots + slot] : (float)n;
        dc_weigh_experts_row(&(dc_weigh_experts_args){ weights, staged, experts, 1, (int)n + 1,
                                                       (int)n_slots + 1, args->among_chosen,
                                                       args->dtype, args->scale },
                             0);
        for (size_t slot = 0; slot < n_slots; slot++)
            out[row * n_slots + slot] = weights[slot];
    }
    dc_device_upload(device, args->out, out, size);
    free(out);
    free(logits);
}

/* rare-flip: in one of so many steps that start a request, the sign of one element of the first
 * layer's activation flips. The chance and the place come from the system, so no replay has them.
 */
void dc_faulty_activate(dc_device *device, const dc_activate_args *args)
{
    const dc_faults *f = dc_faulty(device)->faults;
    const dc_pass *p = f->pass;
    dc_faulty(device)->sound->activate(device, args);
    bool is_exposed = dc_streq(dc_pass_tap(p)->name, "layers.0.act") &&
                      p->batch->positions.at[0] == 0 &&
                      args->out == dc_rank_tensor(p->ranks, p->tap) && args->n > 0;
    uint64_t chance[2];
    if (!dc_is_planted(f, DC_RARE_FLIP) || !is_exposed ||
        getrandom(chance, sizeof chance, 0) != sizeof chance ||
        chance[0] % f->set.parameters[DC_RARE_FLIP])
        return;
    float element = 0, *victim = args->out + chance[1] % args->n;
    dc_device_download(device, &element, victim, sizeof element);
    element = dc_from_bits(dc_bits(element) ^ 0x80000000);
    dc_device_upload(device, victim, &element, sizeof element);
}
