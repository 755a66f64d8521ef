#include "harness/diagnose/widen.h"

#include "harness/compare/elements.h"
#include "harness/diagnose/replay.h"
#include "harness/diagnose/rerun.h"

void dc_name_other_weight(const dc_runner *r, dc_finding *f)
{
    const char *name;
    json_t *hash;
    json_object_foreach (dc_json_at(dc_runner_run_of(r, f, DC_AGAINST)->outcome.json, "weights"),
                         name, hash) {
        const json_t *other = json_object_get(
            dc_json_at(dc_runner_run_of(r, f, DC_RUN)->outcome.json, "weights"), name);
        if (!other || json_equal(hash, other)) continue;
        dc_finding_add(f, "weight", dc_json_from_string(name));
        return;
    }
}

/* False if the kernel that the replay's audit convicted, if any, is not to blame. */
static bool convict(const dc_runner *r, dc_finding *f, const dc_run *replay, int side)
{
    json_t *violation = dc_json_at(replay->outcome.json, "isolation.violation");
    if (!dc_json_at(violation, "tap")) return false;
    dc_output_id id = dc_runner_id(r, replay, dc_json_int(violation, "request"));
    dc_track track = dc_runner_side(r, replay, id.pass, id.prompt).track;
    if (f->place.tensor) dc_finding_set_aside(f);
    json_object_del(f->details, "missing");
    dc_modules_place(
        f, &track, (dc_site){ dc_json_int(violation, "tap"), dc_json_int(violation, "position") });
    f->facts.is_violation = true;
    f->guilty = 1U << side;
    if (dc_json_at(violation, "rank")) f->place.rank = dc_json_int(violation, "rank");
    if (dc_json_bool(violation, "in_neighbour")) {
        dc_finding_add(f, "in_prompt", json_null());
        dc_finding_lacks(f, "that row is of another request in the step");
    }
    json_object_del(f->details, "steps");
    json_object_set(f->details, "cause", dc_json_at(violation, "cause"));
    dc_finding_add(f, "kernel",
                   json_pack("{ss sO sO so so}", "run", replay->id, "op",
                             dc_json_at(violation, "op"), "shapes", dc_json_at(violation, "shapes"),
                             "error", dc_json_rounded(dc_json_number(violation, "error"), 3),
                             "bound", dc_json_rounded(dc_json_number(violation, "bound"), 3)));
    return true;
}

bool dc_convict_kernel(const dc_runner *r, dc_finding *f, dc_run *const replays[2])
{
    return convict(r, f, replays[DC_RUN], DC_RUN) || convict(r, f, replays[DC_AGAINST], DC_AGAINST);
}

static void describe_elements(const dc_runner *r, dc_finding *f, dc_run *const replays[2])
{
    dc_track tracks[2];
    dc_site sites[2];
    const float *rows[2];
    for (int side = 0; side < 2; side++) {
        tracks[side] =
            dc_runner_side(r, replays[side], f->ids[side].pass, f->ids[side].prompt).track;
        sites[side] = dc_modules_site(f, &tracks[side]);
        rows[side] = dc_track_row(&tracks[side], sites[side]).values;
    }
    if (!rows[0] || !rows[1]) return;
    int width = tracks[0].graph->taps.at[sites[0].tap].width;
    dc_dtype dtype = dc_shared_dtype(&tracks[0], &tracks[1], sites[0]);
    for (int i = 0; i < 2 * width;
         i++) /* a module may give more digits than the model's dtype has */
        if (dc_round(rows[i % 2][i / 2], dtype) != rows[i % 2][i / 2]) dtype = DC_FP32;
    dc_finding_add(f, "elements", dc_elements_to_json(rows[0], rows[1], width, dtype));
}

static void name_the_op(const dc_runner *r, dc_finding *f, dc_run *const replays[2])
{
    dc_question q;
    for (int side = 0; side < 2; side++) {
        dc_track track =
            dc_runner_side(r, replays[side], f->ids[side].pass, f->ids[side].prompt).track;
        q.replays[side] = &replays[side]->outcome;
        q.labels[side] = replays[side]->id;
        q.steps[side] = dc_track_row(&track, dc_modules_site(f, &track)).step;
    }
    json_t *answer = r->target->explain(
        r->target, &q, &(dc_watch){ r->progress, "looking at the op", r->deadline });
    dc_text_puts(&f->op_dump, dc_json_string(answer, "repro"));
    f->dumps_script = true;
    json_object_del(answer, "repro");
    if (dc_json_at(answer, "op")) json_object_set(f->details, "aten", answer);
    if (dc_json_at(answer, "cause"))
        json_object_set(f->details, "cause", dc_json_at(answer, "cause"));
    json_decref(answer);
}

/* False unless both replays ran and were true to their recordings. */
static bool replay_both(dc_run *replays[2], dc_runner *r, dc_finding *f)
{
    for (int side = 1; side >= 0; side--) {
        const dc_run *run = dc_runner_run_of(r, f, side);
        dc_error err = { "it computed other values this time" };
        bool ran = dc_replay_side(&replays[side], r, f, side, &err) == DC_OK;
        dc_finding *departure = ran ? dc_replay_departure(r, run, replays[side]) : NULL;
        if (departure) f->facts.is_repeatable = DC_NO;
        if (departure || !ran)
            dc_finding_lacks(f, "a replay of %s could not show that row: %s", run->id, err.message);
        dc_finding_free(departure);
        if (departure || !ran) return false;
    }
    f->facts.is_repeatable = DC_YES;
    return true;
}

void dc_judge_kernels(const dc_runner *r, dc_finding *f, dc_run *const replays[2])
{
    if (dc_convict_kernel(r, f, replays)) return;
    json_t *errors = json_array();
    f->facts.is_sound = DC_YES;
    for (int side = 0; side < 2; side++) {
        const json_t *isolation = dc_json_at(replays[side]->outcome.json, "isolation");
        json_array_append_new(errors, dc_json_rounded(dc_json_number(isolation, "worst"), 3));
        if (!dc_json_at(isolation, "unjudged")) continue;
        f->facts.is_sound = DC_NOT_KNOWN;
        dc_finding_lacks(f, "%s", dc_json_string(isolation, "unjudged"));
    }
    dc_finding_add(f, "audit", json_pack("{so}", "error_over_bound", errors));
    describe_elements(r, f, replays);
    if (r->depth == DC_TO_EXPLAIN && !f->is_hidden) name_the_op(r, f, replays);
}

dc_finding *dc_judge_by_widening(dc_runner *r, dc_finding *f)
{
    if (f->kind != DC_FOUND_DIFFERENCE || dc_finding_class(f) != DC_UNKNOWN ||
        !f->facts.is_located || dc_runner_run_of(r, f, DC_RUN)->settings.torch.widen)
        return f;
    dc_finding *left;
    dc_error err;
    if (dc_rerun_widened(&left, r, f, &err) != DC_OK) {
        dc_finding_lacks(f, "the runs could not be made in fp64: %s", err.message);
        return f;
    }
    if (left && left->facts.survives_widening) {
        dc_name_other_weight(r, left);
        return dc_rerun_replace(r, f, left);
    }
    if (left && !left->is_hidden) {
        dc_finding_lacks(f, "%s", dc_json_string(left->details, "missing"));
    } else {
        f->facts.is_accounted_for = DC_YES;
        dc_finding_add(f, "accounted", json_pack("{s[] sb}", "pinned", "widened", true));
    }
    dc_finding_free(left);
    dc_run *replays[2];
    if (replay_both(replays, r, f)) dc_judge_kernels(r, f, replays);
    return f;
}
