#include "harness/compare/comparison.h"

#include "harness/recording/trace.h"

#include <limits.h>
#include <string.h>

enum {
    SAMPLER_OPS = 1 << DC_OP_SCORES | 1 << DC_OP_SAMPLE | 1 << DC_OP_LOGPROB | 1 << DC_OP_APPEND |
                  1 << DC_OP_STOP
};

static const dc_generate *generate_of(const dc_side *side)
{
    return side->track.generate ? side->track.generate : side->generate;
}

dc_tristate dc_pair_same_sampler(const dc_pair *pair, dc_op op)
{
    const dc_generate *a = generate_of(&pair->sides[0]), *b = generate_of(&pair->sides[1]);
    if (!a || !b) return DC_NOT_KNOWN;
    if (!(op == DC_OP_STOP ? dc_end_alike(a, b) : dc_choose_alike(a, b))) return DC_NO;
    return pair->sides[0].track.generate && pair->sides[1].track.generate ? DC_YES : DC_NOT_KNOWN;
}

static bool was_told_to_end_sooner(const dc_side *shorter, const dc_side *longer)
{
    static const char *const own_ends[] = { "eos", "eos_token", "stop", NULL };
    const dc_generate *x = shorter->generate, *y = longer->generate;
    if (!x || !y) return false;
    bool ended_early = shorter->output->finish &&
                       dc_name_index(own_ends, shorter->output->finish) >= 0 &&
                       dc_output_length(shorter->output) < x->max_tokens;
    return (x->max_tokens < y->max_tokens && !ended_early) || (!x->ignore_eos && y->ignore_eos) ||
           (x->stop[0] && memcmp(x->stop, y->stop, sizeof x->stop) != 0) ||
           (x->stop_ids.n && memcmp(&x->stop_ids, &y->stop_ids, sizeof x->stop_ids) != 0);
}

/* Both sides are recordings of fingerprints, and not traces. */
static bool is_live(const dc_pair *pair)
{
    const dc_track *a = &pair->sides[0].track, *b = &pair->sides[1].track;
    return a->graph && b->graph && !a->is_whole && !b->is_whole;
}

static bool is_cut(const dc_pair *pair)
{
    return pair->terms->cuts_prompts &&
           dc_are_cut_differently(pair->sides[0].output, pair->sides[1].output);
}

/* What follows from settings that differ is not compared: how an output ends, or a token's lead. */
static dc_rule rule_of(const dc_pair *pair)
{
    dc_rule rule = pair->terms->rule;
    if (pair->terms->is_forced || dc_pair_same_sampler(pair, DC_OP_STOP) == DC_NO)
        rule.skipped |= DC_FIELD_FINISH | DC_FIELD_TEXT;
    if (dc_pair_same_sampler(pair, DC_OP_SAMPLE) == DC_NO ||
        (pair->terms->is_forced && (!is_live(pair) || pair->terms->is_served)))
        rule.skipped |= DC_FIELD_MARGINS;
    return rule;
}

/* In the logits, or `before` them: in the last tensor that every position has. */
static bool logits_differ(const dc_pair *pair, bool before)
{
    const dc_track *a = &pair->sides[0].track, *b = &pair->sides[1].track;
    int tap = dc_graph_find_role(a->graph, DC_ROLE_LOGITS);
    if (before && tap == 0) return false;
    return dc_count_differing(a, b, tap - before);
}

/* Prompts of different lengths share no output, only positions; and one output may be a beginning
 * of the other because it was told to stop sooner. Then what they share is compared. Recordings
 * show that in the logits, or for prompts in all that those would be made from. */
static bool outputs_differ(const dc_pair *pair)
{
    const dc_side *sides = pair->sides;
    const dc_output *a = sides[0].output, *b = sides[1].output;
    dc_rule rule = rule_of(pair);
    int shorter = dc_shorter_side(a, b);
    if (sides[0].track.is_sketched && sides[1].track.is_sketched)
        return logits_differ(pair, false) || logits_differ(pair, true);
    if (!is_cut(pair) &&
        !(shorter >= 0 && was_told_to_end_sooner(&sides[shorter], &sides[!shorter])))
        return dc_outputs_differ(&rule, a, b);
    if (is_live(pair) && rule.compare.on == DC_ON_LOGITS && logits_differ(pair, is_cut(pair)))
        return true;
    return (is_cut(pair) || dc_level_of(&rule, a, b) <= DC_ON_LOGPROBS) &&
           dc_logprob_gaps(a, b, rule.compare.tolerance).first >= 0;
}

void dc_pair_describe(dc_finding *f, const dc_pair *pair)
{
    dc_rule rule = rule_of(pair);
    for (int side = 0; side < 2; side++)
        f->ids[side] = pair->sides[side].id;
    dc_outputs_describe(f, &rule, pair->sides[0].output, pair->sides[1].output);
    if (is_live(pair)) dc_plans_describe(f, pair);
}

static void note_what_is_left_out(dc_comparison *c, const dc_pair *pair, const dc_location *l)
{
    const dc_side *sides = pair->sides;
    json_t *result = c->terms.result;
    int n_shared = 0;
    for (int side = 0; side < 2; side++) {
        const dc_track *own = &sides[side].track, *other = &sides[!side].track;
        const char *example = NULL;
        n_shared = own->graph->taps.n;
        for (int i = own->graph->taps.n - 1; i >= 0; i--) {
            if (dc_graph_find(other->graph, own->graph->taps.at[i].name) >= 0) continue;
            example = own->graph->taps.at[i].name;
            n_shared--;
        }
        if (example)
            dc_result_note(
                result,
                "%d of the %d taps of %s, such as %s, are in it alone, and were not compared",
                own->graph->taps.n - n_shared, own->graph->taps.n, sides[side].id.run, example);
        if (own->tokens.n > other->tokens.n && l->n_positions == other->tokens.n &&
            c->terms.only_tensors)
            dc_result_note(
                result,
                "a trace of %s goes on past the end of its partner, and was compared up to there",
                sides[side].id.run);
    }
    if (l->n_rows_alone && !is_cut(pair))
        dc_result_note(result, "some rows are in only one of %s and %s, and were not compared",
                       sides[0].id.run, sides[1].id.run);
    if (c->n_taps && c->n_taps_shared <= n_shared) return;
    c->n_taps_shared = n_shared;
    c->n_taps = sides[0].track.graph->taps.n + sides[1].track.graph->taps.n - n_shared;
}

/* What the tensors add to `f`, which is hidden unless the outputs differ. A command's traces are
 * the strongest that it offers, so unless `compare` narrows it, any tensor of theirs counts. */
static dc_status examine_tensors(bool *is_found, dc_finding *f, dc_comparison *c,
                                 const dc_pair *pair, dc_error *err)
{
    const dc_terms *terms = pair->terms;
    const dc_track *a = &pair->sides[0].track, *b = &pair->sides[1].track;
    const char *paths[] = { pair->sides[0].output->trace, pair->sides[1].output->trace };
    for (int side = 0; side < 2; side++)
        if (!paths[side]) paths[side] = pair->sides[side].id.run;
    DC_TRY(dc_check_widths(a, b, paths, err));
    unsigned ignored = is_cut(pair)                              ? SAMPLER_OPS
                       : rule_of(pair).skipped & DC_FIELD_FINISH ? 1 << DC_OP_STOP
                                                                 : 0;
    if (is_live(pair)) {
        dc_location l = dc_locate(a, b, (dc_search){ ignored });
        c->coverage.n_rows += l.n_rows;
        c->n_taps = DC_MAX(a->graph->taps.n, b->graph->taps.n);
        c->n_taps_shared = 0;
        for (int i = 0; i < a->graph->taps.n; i++)
            c->n_taps_shared += dc_site_in(b, a->graph, (dc_site){ i }).tap >= 0;
        *is_found = l.first.tap >= 0;
        if (*is_found)
            (a->n_ranks && b->n_ranks ? dc_plans_examine : dc_modules_examine)(f, pair, l.first);
        return DC_OK;
    }

    dc_location l;
    dc_status st = dc_values_examine(is_found, &l, f, pair, ignored, err);
    dc_location_release(&l);
    DC_TRY(st);
    bool must_compute = terms->only_tensors || dc_output_is_empty(pair->sides[0].output);
    if (must_compute && (!l.n_rows || (!*is_found && !l.n_computed_rows)))
        return dc_fail(err,
                       l.n_rows ? "%s and %s share only embed, which is looked up and not "
                                  "computed, or rows of zeros"
                                : "%s and %s share no row of any tap",
                       paths[0], paths[1]);
    c->coverage.n_rows += l.n_rows;
    note_what_is_left_out(c, pair, &l);
    if (*is_found && (terms->only_tensors || is_cut(pair) || !terms->rule.compare.is_given))
        f->is_hidden = false;
    return DC_OK;
}

/* Higher for a graver finding; among equals, for an earlier tap, and then for outputs that read
 * differently. */
static long gravity(const dc_finding *f)
{
    long grade = dc_finding_class(f) == DC_BUG   ? 3
                 : f->is_hidden                  ? 0
                 : dc_may_be_rounding(&f->facts) ? 1
                                                 : 2;
    long earliness = f->place.tensor ? INT_MAX - f->place.tap : 0;
    return grade << 32 | earliness << 1 | f->is_reworded;
}

/* A recording of a prompt is evidence, unless it was to go on and be about decoding. */
static bool is_void(const dc_pair *pair, const dc_side *side)
{
    bool was_to_go_on = is_live(pair) && side->generate->max_tokens > 1 && !is_cut(pair);
    return was_to_go_on ? dc_output_ends_at_once(side->output) : dc_output_is_void(side->output);
}

static void count(dc_comparison *c, const dc_pair *pair, bool differs)
{
    const dc_output *a = pair->sides[0].output, *b = pair->sides[1].output;
    int prompt = pair->sides[DC_RUN].id.prompt;
    c->n_pairs++;
    if (!differs && is_void(pair, &pair->sides[0]) && is_void(pair, &pair->sides[1])) return;
    c->coverage.n_outputs++;
    if (!is_cut(pair))
        c->coverage.n_tokens += DC_MAX(DC_MIN(dc_output_length(a), dc_output_length(b)), 0);
    if (!differs) return;
    dc_rule rule = rule_of(pair);
    int position = dc_first_other_position(&rule, a, b);
    c->has_lengths |= c->n_differing && b->n_prompt != c->n_prompt;
    c->position = c->n_differing && position != c->position ? -1 : position;
    c->n_prompt = b->n_prompt;
    c->n_reworded += dc_outputs_read_differently(&rule, a, b);
    c->n_differing++;
    if (!c->prompts.n || c->prompts.at[c->prompts.n - 1] != prompt) DC_PUSH(c->prompts, prompt);
    double gap = dc_logprob_gaps(a, b, 0).largest;
    if (gap > c->max_gap) c->max_gap_prompt = prompt;
    c->max_gap = DC_MAX(c->max_gap, gap);
}

static dc_status examine(dc_comparison *c, const dc_pair *pair, dc_error *err)
{
    const dc_side *a = &pair->sides[DC_AGAINST], *b = &pair->sides[DC_RUN];
    dc_finding *f = dc_finding_new(DC_FOUND_DIFFERENCE, c->terms.axis, a->id, b->id);
    bool differ = !c->terms.only_tensors && outputs_differ(pair), is_located = false;
    f->is_hidden = !differ;
    f->tokens_part = dc_first_other_token(a->output, b->output) >= 0;
    f->is_reworded =
        f->tokens_part ||
        (b->output->parts && dc_outputs_read_differently(&c->terms.rule, a->output, b->output));
    bool is_one_wide = a->track.is_sketched != b->track.is_sketched,
         has_tensors = a->track.graph && b->track.graph && !is_one_wide;
    dc_status st = has_tensors ? examine_tensors(&is_located, f, c, pair, err) : DC_OK;
    if (differ && !is_located) {
        f->facts.is_in_sampler =
            f->tokens_part && dc_pair_same_sampler(pair, DC_OP_SAMPLE) == DC_NO &&
            dc_logprob_gaps(a->output, b->output, c->terms.rule.compare.tolerance).first < 0;
        if (!f->facts.is_in_sampler)
            dc_finding_lacks(f, "%s",
                             has_tensors ? "the outputs differ, but no recorded tensor does"
                             : is_one_wide
                                 ? "only one run is in fp64, so their tensors cannot be compared"
                                 : "detcheck cannot see this target's tensors, so it can "
                                   "compare only the outputs");
    }
    if (st == DC_OK) count(c, pair, !f->is_hidden);
    if (st == DC_OK && (differ || is_located) &&
        (!c->finding || gravity(f) > gravity(c->finding))) {
        dc_pair_describe(f, pair);
        dc_finding *lesser = c->finding;
        c->finding = f;
        f = lesser;
    }
    dc_finding_free(f);
    return st;
}

dc_status dc_comparison_add(dc_comparison *c, dc_side against, dc_side run, dc_error *err)
{
    dc_pair pair = { &c->terms, { against, run } };
    dc_trace traces[2] = { 0 };
    bool have_tensors =
        (against.track.graph || against.output->trace) && (run.track.graph || run.output->trace);
    dc_status st = DC_OK;
    for (int side = 0; side < 2 && have_tensors && st == DC_OK; side++) {
        if (pair.sides[side].track.graph) continue;
        if (dc_trace_open(&traces[side], pair.sides[side].output->trace, err) != DC_OK)
            st = DC_ERROR;
        pair.sides[side].track = traces[side].track;
    }
    if (st == DC_OK) st = examine(c, &pair, err);
    dc_trace_close(&traces[0]);
    dc_trace_close(&traces[1]);
    return st;
}

dc_finding *dc_comparison_finish(dc_comparison *c, json_t *run)
{
    dc_finding *f = c->finding;
    json_t *coverage = dc_json_at(c->terms.result, "coverage");
    const json_t *fewest = json_array_get(dc_json_at(coverage, "taps"), 0);
    dc_result_count(c->terms.result, run, c->coverage);
    if (c->n_taps && (!fewest || c->n_taps_shared < json_integer_value(fewest)))
        json_object_set_new(coverage, "taps", json_pack("[ii]", c->n_taps_shared, c->n_taps));
    if (f) {
        json_t *outputs = json_pack("{sI si}", "compared", (json_int_t)c->coverage.n_outputs,
                                    "differing", c->n_differing);
        if (c->max_gap > 0)
            dc_json_extend(outputs, json_pack("{so si}", "max_gap", dc_json_rounded(c->max_gap, 6),
                                              "max_gap_prompt", c->max_gap_prompt));
        if (!f->place.tensor || c->terms.is_served)
            dc_json_extend(outputs,
                           json_pack("{si so*}", "reworded", c->n_reworded, "position",
                                     c->has_lengths && c->position >= 0 && !c->terms.cuts_prompts
                                         ? json_integer(c->position)
                                         : NULL));
        dc_finding_add(f, "outputs", outputs);
        dc_finding_add(f, "prompts", dc_json_from_ints(c->prompts.at, c->prompts.n));
        f->is_hidden = !c->n_differing;
        f->n_prompts = c->prompts.n;
        f->max_gap = c->max_gap;
    }
    free(c->prompts.at);
    return f;
}
