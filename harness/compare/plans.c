/* What two recordings prove by themselves. The inputs of a first difference are equal. If its plans
 * are too, and are ours, nothing excuses it. */
#include "harness/compare/pair.h"
#include "harness/result/plan_words.h"

typedef struct {
    bool differ; /* in the arithmetic that they do; otherwise they are those of rank 0 */
    dc_plan plans[2];
    int rank; /* of the second */
} plan_pair;

/* The first ranks whose plans for that row differ. With unequal numbers of ranks, a column may have
 * moved between any two, so all must agree. */
static plan_pair compare_plans(const dc_track *a, const dc_track *b, dc_site site)
{
    dc_row x = dc_track_row(a, site), y = dc_track_row(b, dc_site_in(b, a->graph, site));
    int m = a->n_ranks, n = b->n_ranks;
    if (!x.is_recorded || !y.is_recorded || !m || !n) return (plan_pair){ false };
    for (int i = 0; i < (m == n ? n : n + m); i++) {
        int rank = i < n ? i : 0;
        plan_pair pair = { true,
                           { dc_row_plan(x, m == n ? i : DC_MAX(i - n, 0), site.position),
                             dc_row_plan(y, rank, site.position) },
                           rank };
        if (!dc_plan_same(&pair.plans[0], &pair.plans[1])) return pair;
    }
    return (plan_pair){ false,
                        { dc_row_plan(x, 0, site.position), dc_row_plan(y, 0, site.position) } };
}

static dc_site first_other_plan(const dc_track *a, const dc_track *b)
{
    int n_positions = a->n_ranks ? dc_shared_positions(a, b) : 0;
    for (dc_site at = { 0 }; at.tap < a->graph->taps.n; at.tap++) {
        for (at.position = 0; at.position < n_positions; at.position++) {
            dc_site start = { 0, at.position };
            int n_versions =
                DC_MAX(dc_track_row(a, start).n_versions, dc_track_row(b, start).n_versions);
            for (at.version = 0; at.version < n_versions; at.version++)
                if (compare_plans(a, b, at).differ) return at;
        }
    }
    return (dc_site){ -1 };
}

/* A row-parallel layer is a matmul and an all-reduce behind one tap. The all-reduce is named when
 * it is what differs: always if the ranks do, since K is cut for its sake. So it is where the
 * matmul is ours and the same, and a library is free to sum in another order. An all-reduce of
 * experts is part of `moe`, whose pin removes it. */
static dc_op op_of(const plan_pair *pair)
{
    const dc_plan *a = &pair->plans[0], *b = &pair->plans[1];
    bool may_differ =
        !dc_plan_same_reduction(a, b) || (a->vendor.library == DC_OWN && dc_plan_is_hidden(a));
    bool in_reduction = a->ranks != b->ranks || (dc_plan_same_op(a, b) && may_differ);
    return in_reduction && a->op != DC_OP_MOE ? DC_OP_ALLREDUCE : (dc_op)a->op;
}

int dc_first_op_with_other_plans(const dc_track *a, const dc_track *b)
{
    dc_site site = first_other_plan(a, b);
    if (site.tap < 0) return -1;
    plan_pair pair = compare_plans(a, b, site);
    return op_of(&pair);
}

/* Behind a row-parallel tap, both the matmul and the all-reduce may differ. */
static unsigned differing_ops(const plan_pair *pair)
{
    if (!pair->differ) return 0;
    bool in_reduction =
        pair->plans[0].op != DC_OP_MOE && !dc_plan_same_reduction(&pair->plans[0], &pair->plans[1]);
    return 1U << op_of(pair) | (unsigned)in_reduction << DC_OP_ALLREDUCE;
}

void dc_plans_survey(int n_tokens[DC_N_OPS], const dc_track *a, const dc_track *b)
{
    for (dc_site at = { 0 }; at.tap < a->graph->taps.n; at.tap++) {
        if (!dc_op_is_pinnable(a->graph->taps.at[at.tap].op)) continue;
        for (at.position = 0; at.position < DC_MIN(a->tokens.n, b->tokens.n); at.position++) {
            plan_pair pair = compare_plans(a, b, at);
            unsigned ops = differing_ops(&pair);
            int n = DC_MAX(at.position + 2 - DC_MIN(a->n_prompt, b->n_prompt), 1);
            for (int op = 0; op < DC_N_OPS; op++)
                if (ops >> op & 1 && (!n_tokens[op] || n < n_tokens[op])) n_tokens[op] = n;
        }
    }
}

/* Whether some row of a tap before `tap` changed when it was computed again. Later rows may then
 * have read either version, so equal fingerprints no longer prove equal inputs. */
static bool was_revised(const dc_track *track, int tap)
{
    for (dc_site at = { 0 }; at.position < track->tokens.n; at.position++) {
        int n_versions = dc_track_row(track, (dc_site){ 0, at.position }).n_versions;
        for (at.version = 1; at.version < n_versions; at.version++) {
            for (at.tap = 0; at.tap < tap; at.tap++) {
                dc_row again = dc_track_row(track, at),
                       first = dc_track_row(track, (dc_site){ at.tap, at.position });
                if (again.is_recorded && first.is_recorded &&
                    again.fingerprint != first.fingerprint)
                    return true;
            }
        }
    }
    return false;
}

static plan_pair place(dc_finding *f, const dc_pair *pair, dc_site site)
{
    const dc_side *a = &pair->sides[DC_AGAINST], *b = &pair->sides[DC_RUN];
    plan_pair p = compare_plans(&a->track, &b->track, site);
    bool were_timed = a->has_timed_tactics || b->has_timed_tactics;
    char *cause = p.differ ? dc_plan_explain(&p.plans[0], &p.plans[1], were_timed) : NULL;
    dc_finding_place(f, a->track.graph, site.tap, site.position, b->output->n_prompt);
    f->place.version = site.version;
    f->place.op = op_of(&p);
    if (p.differ || b->track.n_ranks == 1) f->place.rank = p.rank;
    dc_json_extend(f->details, json_pack("{s[oo] sb ss?}", "plans", dc_plan_to_json(&p.plans[0]),
                                         dc_plan_to_json(&p.plans[1]), "plans_differ", p.differ,
                                         "cause", cause));
    free(cause);
    return p;
}

void dc_plans_examine(dc_finding *f, const dc_pair *pair, dc_site site)
{
    const dc_side *a = &pair->sides[DC_AGAINST], *b = &pair->sides[DC_RUN];
    const dc_tap *tap = &a->track.graph->taps.at[site.tap];
    plan_pair p = place(f, pair, site);

    /* Ranks that share a KV head compute a copy each, and only one is recorded. Ours must be equal;
     * a vendor's need not be. */
    bool is_hidden = dc_plan_is_hidden(&p.plans[0]) ||
                     (tap->op == DC_OP_ATTENTION && (a->has_vendor_ranks || b->has_vendor_ranks));
    if (dc_op_is_pinnable(f->place.op)) f->pins = json_pack("[[s]]", dc_op_names[f->place.op]);
    f->facts.is_located = true;
    f->facts.is_in_sampler = tap->roles & DC_ROLE_SAMPLER;
    f->facts.same_sampler = dc_pair_same_sampler(pair, tap->op);
    f->facts.same_arithmetic = !p.differ && !is_hidden && !was_revised(&a->track, site.tap) &&
                               !was_revised(&b->track, site.tap);
}

void dc_plans_describe(dc_finding *f, const dc_pair *pair)
{
    const dc_track *a = &pair->sides[DC_AGAINST].track, *b = &pair->sides[DC_RUN].track;
    json_t *counts = json_array(), *first_plans = json_null();
    for (int tap = 0; tap < a->graph->taps.n; tap++)
        if (a->graph->taps.at[tap].roles & DC_ROLE_STREAM)
            json_array_append_new(counts, json_integer(dc_count_differing(a, b, tap)));
    dc_site site = first_other_plan(a, b);
    if (site.tap >= 0) {
        dc_finding *there = dc_finding_new(f->kind, NULL, f->ids[DC_AGAINST], f->ids[DC_RUN]);
        place(there, pair, site);
        first_plans = dc_finding_place_to_json(there);
        dc_finding_free(there);
    }
    dc_json_extend(f->details, json_pack("{so s{si so} sn}", "first_plan_difference", first_plans,
                                         "spread", "positions", dc_shared_positions(a, b),
                                         "differing_by_layer", counts, "elements"));
}
