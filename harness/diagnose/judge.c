#include "harness/diagnose/judge.h"

#include "harness/check/elements.h"
#include "harness/check/finding.h"
#include "harness/diagnose/cause.h"
#include "harness/diagnose/consequence.h"
#include "harness/diagnose/exhibit.h"

/* An op that some audit found outside its bound. */
typedef struct {
    const char *op;
    const json_t *violation;
    const dc_outcome *outcome; /* that has its exhibits */
    int side;
} conviction;

static json_t *violations_of(const dc_outcome *outcome)
{
    return outcome ? dc_json_at(outcome->json, "audit.violations") : NULL;
}

static void move_to(json_t *finding, const dc_session *s, const dc_run *run, const char *op,
                    const json_t *violation)
{
    int request = dc_json_int(violation, "request"), position = dc_json_int(violation, "position"),
        n_prompts = s->subject->prompts.n;
    dc_output output = { run, request / n_prompts, request % n_prompts };
    json_t *details = json_pack("{ss si}", "run", run->id, "pass", output.pass);
    json_object_update(details, (json_t *)violation);
    json_object_del(details, "tap");
    json_object_del(details, "request");
    dc_finding_place(finding, &s->subject->model->graph.taps.at[dc_json_int(violation, "tap")],
                     position, op);
    dc_json_extend(finding, json_pack("{ss si si sb sn so}", "class", "bug", "prompt",
                                      output.prompt, "rank", dc_json_int(violation, "rank"),
                                      "in_prompt", position < dc_output_prompt_length(s, output),
                                      "cause", "violation", details));
}

void dc_judge_add_violations(dc_leads *leads, const dc_session *s, dc_run *run,
                             const dc_run *against)
{
    const dc_outcome *outcome = dc_run_audit(run), *other = against ? dc_run_audit(against) : NULL;
    const char *op;
    json_t *violation;
    json_object_foreach (violations_of(outcome), op, violation) {
        bool is_news = !dc_json_at(violations_of(other), op);
        dc_lead lead = { dc_finding_blank("audit", run->id, NULL,
                                          other && is_news ? run->spec->axis : NULL, 0),
                         { NULL, run },
                         .site = { dc_json_int(violation, "tap") } };
        move_to(lead.finding, s, run, op, violation);
        lead.prompts[1] = dc_json_int(lead.finding, "prompt");
        dc_json_extend(lead.finding, json_pack("{ss s[O] si}", "side", "run", "plans",
                                               dc_json_at(violation, "plan"), "pass",
                                               dc_json_int(lead.finding, "violation.pass")));
        if (is_news && !s->options.is_trial)
            dc_exhibit_encode(&lead.exhibit, s, lead.finding, run, outcome, op, NULL);
        DC_PUSH(*leads, lead);
    }
}

static bool convicts(const dc_lead *lead, const dc_replay *replays, int side, const char *op)
{
    if (dc_json_at(violations_of(replays[side].outcome), op) && lead->runs[0] != lead->runs[1])
        return true;
    if (lead->runs[0] != lead->runs[1])
        return dc_json_at(violations_of(dc_run_audit(lead->runs[side])), op);
    /* Two outputs of one run share its audit, so only their own rows tell them apart. */
    return dc_json_at(dc_json_at(replays[side].outcome->json, "audit.focus.violations"), op);
}

/* The earliest violation that can explain a difference: one at its own tap, or one that only one
 * side has. A bug that both share elsewhere is a finding of its own. */
static conviction find_conviction(const dc_lead *lead, const dc_replay *replays)
{
    conviction first = { 0 };
    for (int side = 1; side >= 0; side--) {
        const dc_outcome *sources[] = { replays[side].outcome, dc_run_audit(lead->runs[side]) };
        for (int i = 0; i < DC_COUNT(sources); i++) {
            const char *op;
            json_t *violation;
            json_object_foreach (violations_of(sources[i]), op, violation) {
                int tap = dc_json_int(violation, "tap");
                if (tap != lead->site.tap && convicts(lead, replays, !side, op)) continue;
                if (!first.op || tap < dc_json_int(first.violation, "tap"))
                    first = (conviction){ op, violation, sources[i], side };
            }
        }
    }
    return first;
}

static bool is_row_sound(const dc_replay *replay)
{
    const json_t *focus = dc_json_at(replay->outcome->json, "audit.focus");
    return !json_object_size(dc_json_at(focus, "violations")) &&
           json_equal(dc_json_at(focus, "judged"), dc_json_at(focus, "computed"));
}

static void add_elements(const dc_session *s, const dc_lead *lead, const dc_replay *replays)
{
    const dc_model *model = s->subject->model;
    const dc_tap *tap = &model->graph.taps.at[lead->site.tap];
    const dc_engine_settings *first = &lead->runs[0]->settings->engine,
                             *second = &lead->runs[1]->settings->engine;
    bool is_narrow = first->dtype == second->dtype && tap->dtype < 0;
    json_t *elements = dc_elements_to_json(replays[0].row, replays[1].row, tap->width,
                                           is_narrow ? first->dtype : DC_FP32);
    int column = dc_json_int(json_array_get(dc_json_at(elements, "first"), 0), "index");
    dc_sharding sharding = dc_sharding_of(second->tp, dc_engine_numerics(second));
    json_object_set_new(lead->finding, "elements", elements);
    if (!dc_shard_of(&sharding, tap, 0).replicated || !dc_json_at(lead->finding, "rank"))
        json_object_set_new(lead->finding, "rank",
                            json_integer(dc_shard_owner(&sharding, tap, column)));
}

/* What describes the first difference moves aside, where the bug lies elsewhere. */
static void set_difference_aside(json_t *finding, bool is_benign)
{
    static const char *const keys[] = {
        "prompt", "position", "layer",        "tensor", "op",
        "rank",   "plans",    "plans_differ", "cause",  "elements"
    };
    json_t *difference = json_pack("{sb}", "within_bounds", is_benign);
    for (int i = 0; i < DC_COUNT(keys); i++)
        json_object_set(difference, keys[i], json_object_get(finding, keys[i]));
    dc_json_extend(finding, json_pack("{so sn sn}", "first_difference", difference, "elements",
                                      "plans_differ"));
}

static void convict(const dc_session *s, dc_lead *lead, const dc_replay *replays, conviction c)
{
    bool is_here = dc_json_int(c.violation, "tap") == lead->site.tap &&
                   dc_json_int(c.violation, "position") == lead->site.position &&
                   dc_json_int(c.violation, "request") % s->subject->prompts.n == lead->prompts[1];
    if (!is_here) {
        set_difference_aside(lead->finding, is_row_sound(&replays[0]) && is_row_sound(&replays[1]));
        json_object_set_new(lead->finding, "plans",
                            json_pack("[O]", dc_json_at(c.violation, "plan")));
    }
    move_to(lead->finding, s, lead->runs[c.side], c.op, c.violation);
    bool guilty[] = { convicts(lead, replays, 0, c.op), convicts(lead, replays, 1, c.op) };
    json_object_set_new(lead->finding, "side",
                        json_string(guilty[0] && guilty[1] ? "both"
                                    : guilty[0]            ? "against"
                                                           : "run"));
    dc_exhibit_encode(&lead->exhibit, s, lead->finding, lead->runs[c.side], c.outcome, c.op,
                      is_here ? replays[!c.side].outcome : NULL);
}

static void settle(dc_session *s, dc_lead *lead, const dc_replay *replays)
{
    json_t *finding = lead->finding;
    add_elements(s, lead, replays);
    dc_consequences_add(s, lead, replays);
    json_object_set_new(
        finding, "audit",
        json_pack(
            "{s[oo]}", "error_over_bound",
            dc_json_rounded(dc_json_number(replays[0].outcome->json, "audit.focus.worst"), 3),
            dc_json_rounded(dc_json_number(replays[1].outcome->json, "audit.focus.worst"), 3)));
    conviction c = find_conviction(lead, replays);
    if (c.op) {
        convict(s, lead, replays, c);
        return;
    }
    dc_exhibit_encode(&lead->exhibit, s, finding, lead->runs[1], replays[1].outcome, "focus",
                      replays[0].outcome);
    if (dc_finding_is(finding, "unknown") && is_row_sound(&replays[0]) && is_row_sound(&replays[1]))
        json_object_set_new(finding, "class", json_string("reordering"));
    else if (dc_finding_is(finding, "unknown"))
        json_object_set_new(finding, "missing",
                            json_string("the op's inputs are not finite, so fp64 cannot judge it"));
}

/* A row that no replay repeats is judged by the recordings alone. Its side is then the guilty one.
 */
static void give_up(const dc_lead *lead, const dc_replay *replay, int side)
{
    if (replay->outcome) json_object_set_new(lead->finding, "replayed", json_false());
    if (replay->outcome && dc_finding_is(lead->finding, "bug"))
        json_object_set_new(lead->finding, "side", json_string(side ? "run" : "against"));
    char *why = dc_format("a replay of %s could not show that row: %s", lead->runs[side]->id,
                          replay->why_not.message);
    json_object_set_new(lead->finding, "missing", dc_json_from_string(why));
    free(why);
}

void dc_judge(dc_session *s, dc_lead *lead)
{
    dc_replay replays[2] = { { 0 }, { 0 } };
    int side = 1; /* which has at least the other's passes, so one audit serves both */
    for (; side >= 0 && lead->runs[side]; side--) {
        dc_replay_side(&replays[side], s, lead, side);
        if (!replays[side].row) break;
    }
    if (side < 0)
        settle(s, lead, replays);
    else if (lead->runs[side])
        give_up(lead, &replays[side], side);
    else
        dc_exhibit_encode(&lead->exhibit, s, lead->finding, lead->runs[1], replays[1].outcome,
                          "focus", NULL);
    dc_outcome_release(&replays[0].own);
    dc_outcome_release(&replays[1].own);
}
