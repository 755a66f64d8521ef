#include "harness/diagnose/merge.h"

#include "harness/diagnose/inside.h"
#include "harness/diagnose/judge.h"
#include "harness/diagnose/replay.h"
#include "harness/diagnose/widen.h"
#include "harness/runner/entry.h"

dc_run *dc_neighbour_of(const dc_runner *r, const dc_finding *f)
{
    if (f->kind == DC_FOUND_DIFFERENCE) return dc_runner_run_of(r, f, DC_AGAINST);
    return f->axis ? dc_runner_run_of(r, f, DC_RUN)->against : NULL;
}

static dc_finding *judge(dc_runner *r, dc_finding *f)
{
    bool is_by_design = f->is_hidden && dc_finding_class(f) == DC_SAMPLING;
    if (!(r->target->can.replay || r->target->can.probe) || r->depth == DC_TO_LOCATE ||
        is_by_design)
        return f;
    const char *why_not = !r->scenario->diagnose.audit ? "the scenario turns the audit off"
                          : !dc_runner_has_time(r)     ? "the time budget ran out before the audit"
                                                       : NULL;
    if (!why_not && r->target->can.probe) return dc_judge_inside(r, f);
    if (!why_not) return (r->target->explain ? dc_judge_by_widening : dc_judge)(r, f);
    if (f->facts.is_located) dc_finding_lacks(f, "%s", why_not);
    return f;
}

/* Tensors that differ while the outputs agree are a finding only if that is a bug. */
static bool is_reported(dc_runner *r, const dc_finding *f)
{
    const dc_run *run = dc_runner_run_of(r, f, DC_RUN);
    if (!f->is_hidden) return true;
    if (dc_finding_counts(f)) {
        for (int i = 0; i < r->runs.n; i++)
            if (dc_streq(r->runs.at[i]->id, run->id))
                dc_entry_set_status(r->runs.at[i], "diverged");
        return true;
    }
    if (f->place.tensor)
        dc_result_note(r->result, "%s: tensors differ, first %s at position %d, but the %s agree",
                       run->id, f->place.tensor, f->place.position,
                       dc_compare_names[r->compare.on]);
    if (dc_finding_class(f) == DC_UNKNOWN)
        dc_result_switch_off(r->result, "checking the tensors that differ");
    return false;
}

static bool lists(const dc_finding *f, const char *run)
{
    size_t i;
    const json_t *id;
    json_array_foreach (dc_json_at(f->details, "runs"), i, id)
        if (dc_streq(json_string_value(id), run)) return true;
    return false;
}

/* A NaN, or ranks that disagree, may only follow from a bug that the run has at an earlier tap.
 * With no tensor to go by, one axis of a server need not have one cause, alone and under load. */
static bool explains(const dc_runner *r, const dc_finding *known, const dc_finding *f)
{
    if (r->target->can.schedules_itself && dc_setting_find(f->axis) &&
        dc_neighbour_of(r, f) != dc_neighbour_of(r, known))
        return false;
    if (dc_same_symptom(dc_symptom_of(known), dc_symptom_of(f))) return true;
    return f->kind > DC_FOUND_VIOLATION && f->place.tensor && known->violation_pass >= 0 &&
           lists(known, f->ids[DC_RUN].run) && known->place.tap <= f->place.tap;
}

static void absorb(const dc_runner *r, dc_finding *known, dc_finding *f)
{
    const char *id = f->ids[DC_RUN].run;
    if (!lists(known, id) && !dc_streq(known->ids[DC_AGAINST].run, id)) {
        json_array_append_new(dc_json_at(known->details, "runs"), json_string(id));
        if (dc_neighbour_of(r, f) == dc_neighbour_of(r, known) && dc_streq(known->axis, f->axis))
            DC_PUSH(known->others, f->ids[DC_RUN].index);
    }
    dc_finding_free(f);
}

static void merge(dc_findings *out, int first, const dc_runner *r, dc_finding *f)
{
    int known = first;
    while (known < out->n && !explains(r, out->at[known], f))
        known++;
    if (known < out->n)
        absorb(r, out->at[known], f);
    else
        DC_PUSH(*out, f);
}

void dc_judge_and_merge(dc_findings *out, dc_runner *r, dc_findings *found, const dc_run *baseline)
{
    int first = out->n;
    for (int i = 0; i < found->n; i++)
        found->at[i] = judge(r, found->at[i]);
    for (int i = baseline->index; i < r->runs.n; i++) {
        const dc_run *run = r->runs.at[i];
        if (!run->audited || !(run->entry || run->role >= DC_PINNED)) continue;
        int n_before = found->n;
        dc_judge_add_violations(found, r, run);
        if (found->n > n_before && !run->entry)
            dc_result_add_audit(r->result, NULL, run->audited->outcome.audit);
    }
    for (int is_single = 0; is_single < 2; is_single++) { /* a difference has more to tell */
        for (int i = 0; i < found->n; i++) {
            dc_finding *f = found->at[i];
            if (!f || (f->kind != DC_FOUND_DIFFERENCE) != is_single) continue;
            found->at[i] = NULL;
            if (is_reported(r, f))
                merge(out, first, r, f);
            else
                dc_finding_free(f);
        }
    }
    dc_findings_release(found);
    for (int i = first; i < out->n && r->depth == DC_TO_EXPLAIN; i++)
        if (out->at[i]->kind == DC_FOUND_DIFFERENCE && out->at[i]->facts.is_repeatable == DC_YES &&
            out->at[i]->place.tensor)
            dc_replay_consequences(r, out->at[i]);
}
