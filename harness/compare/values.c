/* What two tracks prove that have all their values and need have no plans, as traces do. Nothing
 * can be run again, so rounding is accounted for only if every tensor that differs was judged
 * against the model, and the logits explain the choice at which the tokens part. */
#include "engine/serve/sampler.h"
#include "harness/compare/bare_attention.h"
#include "harness/compare/buffers.h"
#include "harness/compare/elements.h"
#include "harness/compare/hints.h"
#include "harness/compare/pair.h"
#include "harness/compare/track_audit.h"
#include "harness/recording/trace.h"
#include "harness/result/result.h"

#define BOTH_FAIL "both traces fail here, so they may come from different weights than this model's"

typedef struct {
    dc_finding *finding;
    const dc_pair *pair;
    const dc_track *a, *b;
    dc_track_audit audits[2];
    dc_location location;
} examination;

int dc_first_violation(const dc_audit_stats *stats, unsigned ops)
{
    int first = -1;
    for (int op = 0; stats && op < DC_N_OPS; op++) {
        const dc_violation *v = &stats->violations[op];
        if (ops >> op & 1 && v->n_elements &&
            (first < 0 || v->at.tap < stats->violations[first].at.tap))
            first = op;
    }
    return first;
}

static dc_status check_fit(const dc_track *track, const dc_model *model, dc_error *err)
{
    const dc_config *c = &model->config;
    for (const dc_tap *t = track->graph->taps.at; t < track->graph->taps.at + track->graph->taps.n;
         t++) {
        int own = dc_graph_find(&model->graph, t->name);
        if (t->op != DC_OP_OPAQUE && t->layer >= c->n_layers)
            return dc_fail(err, "it has %s, and the model has %d layers", t->name, c->n_layers);
        if (own >= 0 && t->width != model->graph.taps.at[own].width)
            return dc_fail(err, "its %s is %d wide, and the model's %d", t->name, t->width,
                           model->graph.taps.at[own].width);
    }
    for (int i = 0; i < track->tokens.n; i++)
        if (track->tokens.at[i] >= c->vocab || (c->family->position_table && i >= c->context))
            return dc_fail(err, "its token %d lies outside the model's vocabulary or context", i);
    return DC_OK;
}

static dc_status prepare_audit(dc_track_audit *a, const dc_side *side, const dc_terms *terms,
                               dc_error *err)
{
    if (check_fit(&side->track, terms->model, err) != DC_OK)
        return dc_fail(err, "%s is not a trace of this model: %s",
                       side->output->trace ? side->output->trace : side->id.run, err->message);
    dc_track_audit_open(a, &side->track, &terms->model->graph);
    return DC_OK;
}

static int tap_of_model(const examination *e, int tap)
{
    const dc_model *model = e->pair->terms->model;
    return model ? dc_graph_find(&model->graph, e->a->graph->taps.at[tap].name) : -1;
}

static bool has_judge(const examination *e)
{
    return e->pair->terms->model || e->pair->sides[0].replay;
}

static bool passed_both_replays(const examination *e, int tap)
{
    int n_sound = 0;
    size_t i;
    const json_t *name;
    for (int side = 0; side < 2; side++)
        json_array_foreach (dc_json_at(e->pair->sides[side].replay, "sound"), i, name)
            n_sound += dc_streq(json_string_value(name), e->a->graph->taps.at[tap].name);
    return n_sound == 2;
}

static bool is_sound_on_both_sides(examination *e, dc_site site)
{
    if (passed_both_replays(e, site.tap)) return true;
    int tap = tap_of_model(e, site.tap), n_sound = 0;
    for (dc_track_audit *a = e->audits; tap >= 0 && a < e->audits + 2; a++)
        n_sound += dc_audit_stored_row(&a->stats, &a->rows, tap, site.position);
    return n_sound == 2;
}

static bool explains_jump(void *context, dc_site site)
{
    examination *e = context;
    return has_judge(e) ? is_sound_on_both_sides(e, site)
                        : dc_bare_attention_is_sound(e->a, e->b, site);
}

/* The token that a side chose after `position`, or -1. */
static int choice_at(const dc_track *t, int position)
{
    int tap = dc_graph_find_role(t->graph, DC_ROLE_CHOICE);
    const float *id = dc_track_row(t, (dc_site){ tap, position }).values;
    if (position + 1 < t->n_prompt) return -1;
    if (id && *id >= 0 && *id < 1e9) return (int)*id;
    return position + 1 < t->tokens.n ? t->tokens.at[position + 1] : -1;
}

/* The first position after which the sides chose different tokens, or -1. */
static int find_parting(const examination *e)
{
    const dc_terms *terms = e->pair->terms;
    if (terms->frees_choices && !e->a->generate) {
        dc_result_switch_off(terms->result, DC_FORCED_CHOICES);
        return -1;
    }
    for (int i = 0; i < e->location.n_positions; i++) {
        int x = choice_at(e->a, i), y = choice_at(e->b, i);
        if (x >= 0 && y >= 0 && x != y) return i;
    }
    return -1;
}

/* Whether it chose a token with the highest logit, wherever it has logits from `position` on. */
static dc_tristate is_greedy(const dc_track *t, int position)
{
    int tap = dc_graph_find_role(t->graph, DC_ROLE_LOGITS);
    dc_tristate answer = DC_NOT_KNOWN;
    for (; position < t->tokens.n && answer != DC_NO; position++) {
        int token = choice_at(t, position);
        const float *logits = dc_track_row(t, (dc_site){ tap, position }).values;
        if (!logits || token < 0) continue;
        int vocab = t->graph->taps.at[tap].width;
        answer = dc_tristate_of(
            token < vocab && logits[token] == logits[dc_top_token(logits, vocab, &(float){ 0 })]);
    }
    return answer;
}

static bool shows_an_output(const dc_track *t)
{
    return t->n_prompt || dc_graph_find_role(t->graph, DC_ROLE_LOGITS) >= 0 ||
           dc_graph_find_role(t->graph, DC_ROLE_CHOICE) >= 0;
}

/* Whether the logits explain the parting. If it is the sampler that does, it sets those facts. */
static dc_tristate explain_parting(const examination *e, int position)
{
    dc_facts *facts = &e->finding->facts;
    dc_tristate x = is_greedy(e->a, position), y = is_greedy(e->b, position),
                same = dc_pair_same_sampler(e->pair, DC_OP_SAMPLE);
    if (x == DC_YES && y == DC_YES) return DC_YES;
    if (same == DC_YES && !dc_sampler_is_plain(e->a->generate))
        return DC_YES; /* the audit's to judge */
    if (same != DC_NO && (x == DC_NOT_KNOWN || y == DC_NOT_KNOWN)) return DC_NOT_KNOWN;
    facts->is_in_sampler = same != DC_NOT_KNOWN || x != y;
    facts->same_sampler = same;
    return DC_NO;
}

static void place(examination *e, const dc_track *in, dc_site site)
{
    dc_finding_place(e->finding, in->graph, site.tap, site.position,
                     DC_MAX(e->a->n_prompt, e->b->n_prompt));
    dc_site first = dc_site_in(e->a, in->graph, site), second = dc_site_in(e->b, in->graph, site);
    dc_row x = dc_track_row(e->a, first), y = dc_track_row(e->b, second);
    json_t *elements = json_null();
    if (x.values && y.values && x.fingerprint != y.fingerprint &&
        site.position < e->location.n_positions)
        elements = dc_elements_to_json(x.values, y.values, in->graph->taps.at[site.tap].width,
                                       dc_shared_dtype(e->a, e->b, first));
    dc_finding_add(e->finding, "elements", elements);
}

static void place_beyond_rounding(examination *e, const dc_track *in, dc_site site)
{
    place(e, in, site);
    json_t *json = dc_finding_place_to_json(e->finding);
    json_object_del(json, "elements");
    dc_finding_add(e->finding, "beyond_rounding", json);
    dc_finding_add(
        e->finding, "hints",
        dc_hints(e->a, e->b, dc_site_in(e->a, in->graph, site), e->location.n_positions));
}

/* At the earliest violation, if either side has one. */
static bool convict(examination *e)
{
    const dc_violation *v[2] = { 0 };
    for (int side = 0; side < 2; side++) {
        int op = dc_first_violation(&e->audits[side].stats, ~0U);
        if (op >= 0) v[side] = &e->audits[side].stats.violations[op];
    }
    int side = v[DC_RUN] && (!v[DC_AGAINST] || v[DC_RUN]->at.tap <= v[DC_AGAINST]->at.tap);
    if (!v[side]) return false;
    dc_finding *f = e->finding;
    const dc_track_audit *own = &e->audits[side];
    dc_site site = { v[side]->at.tap, v[side]->at.position };
    place_beyond_rounding(e, own->track, dc_site_in(own->track, own->rows.graph, site));
    f->place.tap = site.tap;
    f->place.op = own->rows.graph->taps.at[site.tap].op;
    dc_finding_convict(f, v[side], f->ids[side], false);
    bool is_shared = v[!side] && v[!side]->at.tap == site.tap;
    f->guilty = 1U << side | (unsigned)is_shared << !side;
    if (v[side]->frequencies != DC_FP32)
        dc_finding_hint(f,
                        "the angles fit an inv_freq that was rounded to %s, as casting a model "
                        "does; keep it in fp32",
                        dc_dtype_names[v[side]->frequencies]);
    else if (is_shared)
        dc_finding_hint(f, BOTH_FAIL);
    return true;
}

/* The same, by the replays. */
static bool convict_by_replay(examination *e)
{
    const json_t *v[2];
    int taps[2]; /* in the order of the first side, where it has them */
    for (int side = 0; side < 2; side++) {
        v[side] = dc_json_at(e->pair->sides[side].replay, "violation");
        taps[side] = dc_graph_find(e->a->graph, dc_json_string(v[side], "tensor"));
    }
    int side = v[DC_RUN] && (!v[DC_AGAINST] || taps[DC_RUN] <= taps[DC_AGAINST]);
    if (!v[side]) return false;
    dc_finding *f = e->finding;
    const dc_track *own = &e->pair->sides[side].track;
    place_beyond_rounding(e, own,
                          (dc_site){ dc_graph_find(own->graph, dc_json_string(v[side], "tensor")),
                                     dc_json_int(v[side], "position") });
    bool is_shared = v[!side] && taps[0] == taps[1];
    f->facts.is_violation = true;
    f->guilty = 1U << side | (unsigned)is_shared << !side;
    dc_finding_add(f, "replay",
                   json_pack("{so so so}", "run", dc_json_from_string(f->ids[side].run), "error",
                             dc_json_rounded(dc_json_number(v[side], "error"), 3), "bound",
                             dc_json_rounded(dc_json_number(v[side], "bound"), 3)));
    if (is_shared) dc_finding_hint(f, BOTH_FAIL);
    return true;
}

/* Without a model, at the first attention before any jump that the sides define differently. */
static bool find_other_attention(examination *e)
{
    const dc_location *l = &e->location;
    for (int i = 0; !has_judge(e) && i < l->differing_taps.n; i++) {
        dc_site site = { l->differing_taps.at[i] };
        int odd;
        if (site.tap == l->jump.tap) break;
        if (!dc_bare_attention_differs(&site, &odd, e->a, e->b)) continue;
        place_beyond_rounding(e, e->a, site);
        e->finding->facts.is_accounted_for = DC_NO;
        dc_finding_lacks(e->finding,
                         "%s has plain causal attention here, and %s has another scale or mask, or "
                         "a bug; add --model to find out which is right",
                         e->pair->sides[!odd].id.run, e->pair->sides[odd].id.run);
        return true;
    }
    return false;
}

/* The first position that a side did not turn by that table of LongRoPE's, or -1. */
static int first_off_table(const examination *e, int tap, int table)
{
    int first = -1;
    for (int side = 0; side < 2; side++) {
        dc_stored_rows rows = e->audits[side].rows;
        rows.rope_table = &table;
        int n = (int)fmin(e->location.n_positions, rows.graph->taps.at[tap].rope.original_context);
        dc_violation v = dc_audit_stored_tap(&rows, tap, n, 1).violations[DC_OP_ROPE];
        if (v.n_elements && (first < 0 || v.at.position < first)) first = v.at.position;
    }
    return first;
}

/* Each side may be right by its own table, and then they compute two functions. All layers have the
 * same table, so the first tap that was judged tells. */
static bool find_other_rope_table(examination *e)
{
    const dc_model *model = e->pair->terms->model;
    for (int tap = 0; model && tap < model->graph.taps.n; tap++) {
        const dc_tap *t = &model->graph.taps.at[tap];
        if (t->op != DC_OP_ROPE || dc_rope_n_tables(&t->rope) == 1 || !e->audits[0].judged[tap] ||
            !e->audits[1].judged[tap])
            continue;
        int off_short = first_off_table(e, tap, 0), off_long = first_off_table(e, tap, 1);
        if (off_short < 0 || off_long < 0) return false;
        dc_site site = { tap, DC_MAX(off_short, off_long) };
        place_beyond_rounding(e, e->a, dc_site_in(e->a, &model->graph, site));
        e->finding->facts.is_accounted_for = DC_NO;
        dc_finding_lacks(e->finding,
                         "the traces do not keep to one LongRoPE table; engines choose it by "
                         "whether a request, its batch or their own context passes %g tokens",
                         t->rope.original_context);
        return true;
    }
    return false;
}

static void add_lower_positions(examination *e)
{
    json_t *places = e->location.n_lower ? json_array() : NULL;
    for (const dc_site *s = e->location.lower; s < e->location.lower + e->location.n_lower; s++)
        json_array_append_new(places,
                              json_pack("{so si}", "tensor",
                                        dc_json_from_string(e->a->graph->taps.at[s->tap].name),
                                        "position", s->position));
    dc_finding_add(e->finding, "lower_positions", places);
}

static bool has_scores(const examination *e, int layer)
{
    for (int i = 0; i < e->a->graph->taps.n; i++) {
        const dc_tap *tap = &e->a->graph->taps.at[i];
        if (tap->layer == layer && tap->roles & DC_ROLE_ROUTER_SCORES && passed_both_replays(e, i))
            return true;
    }
    return false;
}

/* The first tap before the sampler that differs and was not judged on both sides, or NULL. */
static const char *first_unjudged(const examination *e)
{
    for (int i = 0; i < e->location.differing_taps.n; i++) {
        const dc_tap *tap = &e->a->graph->taps.at[e->location.differing_taps.at[i]];
        int own = tap_of_model(e, e->location.differing_taps.at[i]);
        bool is_judged = own >= 0 && e->audits[0].judged[own] && e->audits[1].judged[own];
        is_judged |= passed_both_replays(e, e->location.differing_taps.at[i]);
        /* A replay takes the experts as they were chosen. Any but a near tie has made a jump. */
        is_judged |=
            e->pair->sides[0].replay && tap->roles & DC_ROLE_ROUTING && has_scores(e, tap->layer);
        if (!is_judged && !(tap->roles & DC_ROLE_SAMPLER)) return tap->name;
    }
    return NULL;
}

/* For a difference that no audit convicted and that makes no jump. */
static void account(examination *e, int parting)
{
    dc_finding *f = e->finding;
    if (f->facts.is_in_sampler) return;
    bool is_of_input = parting >= 0 && !shows_an_output(e->a) && !shows_an_output(e->b);
    dc_tristate choice = is_of_input ? DC_NO : parting < 0 ? DC_YES : explain_parting(e, parting);
    const char *unjudged = first_unjudged(e);
    f->facts.is_accounted_for = choice == DC_YES && unjudged ? DC_NOT_KNOWN : choice;
    int token = dc_graph_find_role(e->b->graph, DC_ROLE_CHOICE);
    if (f->facts.is_in_sampler && token >= 0)
        place(e, e->b, (dc_site){ token, parting });
    else if (f->facts.is_in_sampler || !f->facts.is_located)
        dc_finding_place(f, NULL, -1, e->location.n_positions, 0);

    if (dc_finding_class(f) != DC_UNKNOWN) return;
    if (is_of_input)
        dc_finding_lacks(f,
                         "the tokens differ at position %d, so these may be two prompts; if that "
                         "token was generated, state prompt_tokens in the metadata",
                         parting + 1);
    else if (!f->facts.is_located)
        dc_finding_lacks(f,
                         "the tokens differ, though every tensor that both traces hold is equal");
    else if (choice == DC_NO)
        dc_finding_lacks(
            f, "the tokens differ at a random draw, and the traces do not say how it was made");
    else if (!has_judge(e))
        dc_finding_lacks(f, "the error never jumps, but telling rounding from a small bug needs "
                            "the weights; add --model");
    else if (unjudged || f->facts.is_sound != DC_YES)
        dc_finding_lacks(f, "the error never jumps, but the traces lack the inputs to check %s",
                         unjudged ? unjudged : f->place.tensor);
    else
        dc_finding_lacks(
            f,
            "the error never jumps, but the traces lack the logits where the tokens first differ");
}

static void conclude(examination *e, int parting)
{
    dc_finding *f = e->finding;
    const dc_location *l = &e->location;
    dc_json_extend(f->details, json_pack("{sO sO* sn}", "growth", l->growth, "experts", l->experts,
                                         "beyond_rounding"));
    if (e->a->is_order_assumed && e->b->is_order_assumed)
        dc_finding_add(f, "order_assumed", json_true());
    if (l->first.tap >= 0) {
        const dc_tap *tap = &e->a->graph->taps.at[l->first.tap];
        f->facts =
            (dc_facts){ .is_located = true,
                        .is_in_sampler = tap->roles & DC_ROLE_SAMPLER,
                        .same_sampler = dc_pair_same_sampler(e->pair, tap->op),

                        .is_sound = is_sound_on_both_sides(e, l->first) ? DC_YES : DC_NOT_KNOWN };
        place(e, e->a, l->first);
        dc_finding_set_aside(f);
    }
    f->facts.jumps = l->jump.tap >= 0;
    if (convict(e) || convict_by_replay(e) || find_other_attention(e) || find_other_rope_table(e))
        return;
    if (!f->facts.jumps) {
        add_lower_positions(e);
        account(e, parting);
        return;
    }
    place_beyond_rounding(e, e->a, l->jump);
    dc_json_extend(dc_json_at(f->details, "beyond_rounding"),
                   json_pack("{so so}", "error", dc_json_rounded(l->jump_error, 3), "before",
                             dc_json_rounded(l->error_before, 3)));
    dc_finding_lacks(
        f, "%s",
        has_judge(e)
            ? "the traces lack the inputs of that op"
            : "telling a bug from an op that amplifies rounding needs the weights; add --model");
}

/* An engine that writes its 16-bit rows as floats, and does not say so, fails at once. */
static void doubt_dtypes(const examination *e)
{
    for (int side = 0; side < 2; side++)
        if (e->finding->guilty >> side & 1 && e->pair->sides[side].track.is_dtype_assumed)
            dc_finding_hint(e->finding,
                            "%s states no dtype, so it was held to fp32; if its engine computes in "
                            "16 bits, set \"dtype\" in its metadata",
                            e->pair->sides[side].id.run);
}

/* True if either side has a violation. */
static bool audit_both(examination *e)
{
    bool convicts = false;
    for (int side = 0; side < 2; side++)
        convicts |= dc_json_at(e->pair->sides[side].replay, "violation") != NULL;
    for (dc_track_audit *a = e->audits; e->pair->terms->model && a < e->audits + 2; a++) {
        dc_audit_stored(&a->stats, a->judged, &a->rows, e->pair->terms->coverage);
        dc_result_add_audit(e->pair->terms->result, NULL, &a->stats);
        convicts |= dc_first_violation(&a->stats, ~0U) >= 0;
    }
    return convicts;
}

dc_status dc_values_examine(bool *is_found, dc_location *location, dc_finding *f,
                            const dc_pair *pair, unsigned ignored_ops, dc_error *err)
{
    examination e = { f, pair, &pair->sides[DC_AGAINST].track, &pair->sides[DC_RUN].track };
    dc_status st = DC_OK;
    for (int side = 0; pair->terms->model && side < 2 && st == DC_OK; side++)
        st = prepare_audit(&e.audits[side], &pair->sides[side], pair->terms, err);
    if (st == DC_OK) {
        e.location = dc_locate(e.a, e.b, (dc_search){ ignored_ops, true, explains_jump, &e });
        int parting = ignored_ops >> DC_OP_SAMPLE & 1 ? -1 : find_parting(&e);
        *is_found = e.location.first.tap >= 0 || e.location.jump.tap >= 0 || parting >= 0 ||
                    (e.location.n_positions < DC_MIN(e.a->tokens.n, e.b->tokens.n) &&
                     !(ignored_ops >> DC_OP_SAMPLE & 1));
        if (*is_found || pair->terms->audits_all) *is_found |= audit_both(&e);
        if (*is_found) {
            conclude(&e, parting);
            doubt_dtypes(&e);
            dc_buffers_examine(f, pair);
        }
        dc_finding_add(f, "only_rounding",
                       *is_found ? json_boolean(dc_may_be_rounding(&f->facts)) : NULL);
    }
    *location = e.location;
    dc_track_audit_close(&e.audits[0]);
    dc_track_audit_close(&e.audits[1]);
    return st;
}
