#include "harness/diagnose/judge.h"

#include "graph/shard.h"
#include "harness/compare/elements.h"
#include "harness/diagnose/op_dump.h"
#include "harness/diagnose/replay.h"
#include "harness/diagnose/rerun.h"

#include <string.h>

enum { MAX_TIED_LISTED = 16 };

typedef struct {
    dc_runner *r;
    dc_finding *f;
    dc_run *runs[2], *replays[2];
} inquiry;

/* An op that some audit found outside its bound. */
typedef struct {
    int op;               /* -1 for none */
    const dc_run *source; /* whose outcome has it, and its tensors */
    int side;
} conviction;

static const dc_violation *violation_in(const dc_run *source, int op)
{
    const dc_audit_stats *stats = source ? source->outcome.audit : NULL;
    return stats && stats->violations[op].n_elements ? &stats->violations[op] : NULL;
}

static void move_to(dc_finding *f, const dc_runner *r, const dc_run *run, const dc_violation *v,
                    int op)
{
    dc_output_id id = dc_runner_id(r, run, v->at.request);
    dc_finding_place(f, &r->inputs->model->graph, v->at.tap, v->at.position,
                     dc_runner_output(r, run, 0, id.prompt)->n_prompt);
    f->place.op = op;
    dc_finding_convict(f, v, id, true);
}

static void show_plan_alone(dc_finding *f)
{
    dc_finding_add(f, "plans", json_pack("[O]", dc_json_at(f->details, "violation.plan")));
}

void dc_judge_add_violations(dc_findings *found, const dc_runner *r, const dc_run *run)
{
    const dc_run *other = run->against ? run->against->audited : NULL;
    for (int op = 0; op < DC_N_OPS; op++) {
        const dc_violation *v = violation_in(run->audited, op);
        if (!v) continue;
        bool is_news = !violation_in(other, op);
        dc_finding *f =
            dc_finding_new(DC_FOUND_VIOLATION, other && is_news ? run->spec->axis : NULL,
                           (dc_output_id){ 0 }, dc_runner_id(r, run, v->at.request));
        move_to(f, r, run, v, op);
        show_plan_alone(f);
        dc_rerun_mark(f, run);
        if (is_news && r->depth == DC_TO_EXPLAIN)
            dc_op_dump_encode(f, r->inputs->model, run->audited, dc_op_names[op], NULL);
        DC_PUSH(*found, f);
    }
}

/* Two outputs of one run share its audit, so only their own rows tell them apart. */
static bool convicts(const inquiry *q, int side, int op)
{
    if (q->runs[0] == q->runs[1]) return q->replays[side]->outcome.focus->violations[op].n_elements;
    return violation_in(q->replays[side], op) || violation_in(q->runs[side]->audited, op);
}

/* The earliest violation that can explain a difference: one at its own tap, or one that only one
 * side has. A bug that both share elsewhere is a finding of its own. */
static conviction find_conviction(const inquiry *q)
{
    conviction first = { -1 };
    for (int side = 1; side >= 0; side--) {
        const dc_run *sources[] = { q->replays[side], q->runs[side]->audited };
        for (int i = 0; i < DC_COUNT(sources); i++) {
            for (int op = 0; op < DC_N_OPS; op++) {
                const dc_violation *v = violation_in(sources[i], op);
                if (!v || (v->at.tap != q->f->place.tap && convicts(q, !side, op))) continue;
                if (first.op < 0 || v->at.tap < violation_in(first.source, first.op)->at.tap)
                    first = (conviction){ op, sources[i], side };
            }
        }
    }
    return first;
}

/* One finding speaks of one output, so it goes along to the prompt that has the bug. */
static void turn_to(const inquiry *q, int prompt)
{
    dc_finding *f = q->f;
    bool is_copies = dc_streq(f->axis, "copies");
    if (prompt == f->ids[DC_RUN].prompt || prompt == f->ids[DC_AGAINST].prompt) return;
    dc_terms terms = dc_runner_terms(q->r, q->runs[DC_AGAINST], q->runs[DC_RUN], f->axis);
    int other = is_copies ? q->r->inputs->prompts.at[prompt].original : prompt;
    dc_pair_describe(
        f, &(dc_pair){ &terms,
                       { dc_runner_side(q->r, q->runs[DC_AGAINST], f->ids[DC_AGAINST].pass, other),
                         dc_runner_side(q->r, q->runs[DC_RUN], f->ids[DC_RUN].pass, prompt) } });
}

static void leave_place(dc_finding *f)
{
    if (f->facts.is_located) dc_finding_set_aside(f);
    dc_json_extend(f->details, json_pack("{sn sn}", "elements", "plans_differ"));
}

/* A sample may have passed over an earlier layer, so a larger one is taken. It cannot have where
 * the runs first differ at that very tap. Returns the share that was judged, if it still may have.
 */
static double look_earlier(const inquiry *q, conviction *c)
{
    enum { LARGER = 8 };
    const dc_run *run = q->runs[c->side];
    int tap = violation_in(c->source, c->op)->at.tap;
    double share = dc_share_judged(run->audited->outcome.audit, 1U << c->op);
    if (share == 1 || tap == q->f->place.tap || q->r->inputs->model->graph.taps.at[tap].layer < 1)
        return 1;
    const dc_run *closer = dc_replay_closer(q->r, run, 1U << c->op, LARGER * share);
    if (violation_in(closer, c->op) && violation_in(closer, c->op)->at.tap < tap)
        c->source = closer;
    bool is_first =
        q->r->inputs->model->graph.taps.at[violation_in(c->source, c->op)->at.tap].layer < 1;
    return is_first ? 1 : closer ? fmin(LARGER * share, 1) : share;
}

static void convict(const inquiry *q, conviction c)
{
    dc_finding *f = q->f;
    double share = look_earlier(q, &c);
    dc_violation first = *violation_in(c.source, c.op), *v = &first;
    const dc_violation *whole = violation_in(q->runs[c.side]->audited, c.op);
    if (whole) first.n_elements = DC_MAX(first.n_elements, whole->n_elements);
    int prompt = dc_runner_id(q->r, c.source, v->at.request).prompt;
    bool is_here = v->at.tap == f->place.tap && v->at.position == f->place.position &&
                   prompt == f->ids[c.side].prompt;
    if (!is_here) leave_place(f);
    move_to(f, q->r, q->runs[c.side], v, c.op);
    if (!is_here) show_plan_alone(f);
    if (share < 1)
        dc_finding_lacks(f,
                         "%.2g%% of this op's work was checked, so an earlier layer may have the "
                         "bug too; see diagnose.coverage",
                         100 * share);
    turn_to(q, prompt);
    f->guilty = (unsigned)convicts(q, DC_AGAINST, c.op) << DC_AGAINST |
                (unsigned)convicts(q, DC_RUN, c.op) << DC_RUN;
    if (!f->guilty) f->guilty = 1U << DC_RUN;
    dc_op_dump_encode(f, q->r->inputs->model, c.source, dc_op_names[c.op],
                      is_here ? q->replays[!c.side] : NULL);
}

static const float *focus_of(const dc_run *replay, const char *name)
{
    const dc_dump_record *dump = dc_recording_dump(replay->outcome.recording, "focus", name);
    return dump ? (const float *)(dump + 1) : NULL;
}

static void describe_elements(const inquiry *q, const dc_tap *tap)
{
    dc_finding *f = q->f;
    const dc_engine_settings *first = &q->runs[0]->settings.engine,
                             *second = &q->runs[1]->settings.engine;
    const float *a = focus_of(q->replays[0], "output"), *b = focus_of(q->replays[1], "output");
    if (!a || !b) return;
    bool is_narrow = first->dtype == second->dtype && tap->dtype < 0;
    dc_finding_add(f, "elements",
                   dc_elements_to_json(a, b, tap->width, is_narrow ? first->dtype : DC_FP32));
    int column = 0;
    while (column + 1 < tap->width && dc_bits(a[column]) == dc_bits(b[column]))
        column++;
    dc_sharding sharding = dc_sharding_of(second->tp, dc_engine_numerics(second));
    if (!dc_shard_of(&sharding, tap, 0).replicated || f->place.rank < 0)
        f->place.rank = dc_shard_owner(&sharding, tap, column);
}

static void describe_tie(const inquiry *q, const dc_tap *scores_tap)
{
    const float *scores = focus_of(q->replays[DC_RUN], scores_tap->name);
    float best = -INFINITY;
    dc_ints ids = { 0 };
    for (int id = 0; scores && id < scores_tap->width; id++) {
        if (scores[id] > best) ids.n = 0;
        best = dc_max(best, scores[id]);
        if (scores[id] == best && ids.n < MAX_TIED_LISTED) DC_PUSH(ids, id);
    }
    q->f->is_tied = ids.n > 1;
    if (q->f->is_tied) {
        json_t *texts = json_array();
        for (int i = 0; i < ids.n; i++)
            json_array_append_new(texts, dc_inputs_text(q->r->inputs, &ids.at[i], 1));
        dc_finding_add(q->f, "tied",
                       json_pack("{so so so}", "score", dc_json_from_float(best), "ids",
                                 dc_json_from_ints(ids.at, ids.n), "texts", texts));
    }
    free(ids.at);
}

static void judge_row(const inquiry *q)
{
    const dc_tap *taps = q->r->inputs->model->graph.taps.at, *tap = &taps[q->f->place.tap];
    json_t *errors = json_array(), *widths = json_array();
    int n_sound = 0;
    for (int side = 0; side < 2; side++) {
        const dc_audit_stats *focus = q->replays[side]->outcome.focus;
        n_sound += focus_of(q->replays[side], "output") && dc_first_violation(focus, ~0U) < 0 &&
                   !memcmp(focus->n_judged, focus->n_computed, sizeof focus->n_judged);
        json_array_append_new(errors, dc_json_rounded(focus->worst, 3));
        json_array_append_new(widths, dc_json_rounded(dc_audit_width(focus), 3));
    }
    q->f->facts.is_sound = n_sound == 2 ? DC_YES : DC_NOT_KNOWN;
    dc_finding_add(q->f, "audit",
                   json_pack("{so so}", "error_over_bound", errors, "bound_over_rms", widths));
    describe_elements(q, tap);
    if (tap->roles & DC_ROLE_CHOICE) describe_tie(q, &taps[tap->inputs[0]]);
}

/* The sides whose own row `replay`, which is of the side `side`, did not repeat. */
static unsigned unrepeated_sides(const inquiry *q, const dc_run *replay, int side)
{
    const dc_finding *f = q->f;
    dc_site site = { f->place.tap, f->place.position, f->place.version };
    unsigned sides = 0;
    for (int i = 0; i <= side; i++) {
        if (q->runs[i] != q->runs[side]) continue;
        dc_side was = dc_runner_side(q->r, q->runs[i], f->ids[i].pass, f->ids[i].prompt),
                is = dc_runner_side(q->r, replay, f->ids[i].pass, f->ids[i].prompt);
        sides |= (unsigned)(dc_track_row(&was.track, site).fingerprint !=
                            dc_track_row(&is.track, site).fingerprint)
                 << i;
    }
    return sides;
}

/* A run that its own replay does not repeat acquits nothing. Where the two part under equal plans,
 * that is a bug, and the recordings alone have located it. */
static void give_up(const inquiry *q, const dc_finding *departure, int side)
{
    dc_finding *f = q->f;
    f->facts.is_repeatable = DC_NO;
    if (dc_finding_class(f) == DC_BUG) {
        if (f->kind == DC_FOUND_DIFFERENCE) f->guilty = unrepeated_sides(q, q->replays[side], side);
    } else if (dc_finding_class(departure) == DC_BUG) {
        leave_place(f);
        dc_finding_place(
            f, &q->r->inputs->model->graph, departure->place.tap, departure->place.position,
            dc_runner_output(q->r, q->runs[side], 0, departure->ids[DC_RUN].prompt)->n_prompt);
        dc_json_extend(f->details, json_pack("{sO sn}", "plans",
                                             dc_json_at(departure->details, "plans"), "cause"));
        f->place.rank = departure->place.rank;
        f->facts = departure->facts;
        f->facts.is_repeatable = DC_NO;
        f->guilty = 1U << side;
        turn_to(q, departure->ids[DC_RUN].prompt);
    }
    dc_finding_lacks(f,
                     "a replay of %s could not show that row: it computed other values this time",
                     q->runs[side]->id);
}

/* False unless that side's replay ran, and was true to its recording. */
static bool replay(inquiry *q, int side)
{
    dc_error err;
    if (dc_replay_side(&q->replays[side], q->r, q->f, side, &err) != DC_OK) {
        dc_finding_lacks(q->f, "a replay of %s could not show that row: %s", q->runs[side]->id,
                         err.message);
        return false;
    }
    dc_finding *departure = dc_replay_departure(q->r, q->runs[side], q->replays[side]);
    if (departure) give_up(q, departure, side);
    dc_finding_free(departure);
    return !departure;
}

dc_finding *dc_judge(dc_runner *r, dc_finding *f)
{
    inquiry q = { r, f, { dc_runner_run_of(r, f, DC_AGAINST), dc_runner_run_of(r, f, DC_RUN) } };

    /* The second side has at least the other's passes, so if they are one run, one audit serves. */
    if (!replay(&q, DC_RUN) || (q.runs[DC_AGAINST] && !replay(&q, DC_AGAINST))) return f;
    f->facts.is_repeatable = DC_YES;
    if (q.runs[DC_AGAINST] && f->facts.is_located) judge_row(&q);
    conviction c = q.runs[DC_AGAINST] ? find_conviction(&q) : (conviction){ -1 };
    if (c.op >= 0) {
        convict(&q, c);
        return f;
    }
    if (f->facts.is_located)
        dc_op_dump_encode(f, r->inputs->model, q.replays[DC_RUN], "focus", q.replays[DC_AGAINST]);
    if (!dc_may_be_rounding(&f->facts)) return f;
    if (f->facts.is_sound == DC_YES) return dc_rerun_to_account(r, f);
    dc_finding_lacks(f, "the op's inputs are not finite, so it cannot be checked in fp64");
    return f;
}
