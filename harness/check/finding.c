#include "harness/check/finding.h"

#include "harness/run/plan_words.h"
#include "harness/trace/pair.h"

/* A row-parallel layer is a matmul and an all-reduce behind one tap. The all-reduce is named when
 * it is what differs: always if the ranks do, since K is cut for its sake. So it is
 * where the matmul is ours and the same, and a library is free to sum in another order. */
static dc_op op_of(const dc_plan *a, const dc_plan *b)
{
    bool may_differ =
        !dc_plan_same_reduction(a, b) || (a->vendor.library == DC_OWN && dc_plan_is_hidden(a));
    bool in_reduction = a->ranks != b->ranks || (dc_plan_same_op(a, b) && may_differ);
    return in_reduction ? DC_OP_ALLREDUCE : (dc_op)a->op;
}

void dc_finding_place(json_t *finding, const dc_tap *tap, int position, const char *op)
{
    dc_json_extend(finding, json_pack("{si so ss ss}", "position", position, "layer",
                                      tap->layer < 0 ? json_null() : json_integer(tap->layer),
                                      "tensor", tap->name, "op", op));
}

static bool has_timed_tactics(dc_output output)
{
    return !dc_streq(dc_json_string(output.run->outcome.json, "observed.tactics"), "usual");
}

/* Sets the fields that say where `site` is and how each side computed it. */
static void locate(json_t *out, const dc_session *s, dc_output first, dc_output second,
                   dc_site site)
{
    dc_track a = dc_output_track(s, first), b = dc_output_track(s, second);
    dc_plan_pair pair = dc_compare_plans(a, b, site);
    dc_plan x = dc_track_plan(a, site, pair.ranks[0]), y = dc_track_plan(b, site, pair.ranks[1]);
    char *cause =
        pair.differ ? dc_plan_explain(&x, &y, has_timed_tactics(first) || has_timed_tactics(second))
                    : NULL;
    dc_finding_place(out, &dc_track_taps(a)->taps.at[site.tap], site.position,
                     dc_op_names[op_of(&x, &y)]);
    dc_json_extend(out,
                   json_pack("{s[oo] sb ss?}", "plans", dc_plan_to_json(&x), dc_plan_to_json(&y),
                             "plans_differ", pair.differ, "cause", cause));
    if (pair.differ || dc_track_n_ranks(b) == 1)
        json_object_set_new(out, "rank", json_integer(pair.ranks[1]));
    free(cause);
}

/* The inputs of a first difference are equal. If the plans are too, and are ours, nothing excuses
 * it but other settings for the sampler, or inputs that were revised. */
static const char *classify(const dc_session *s, const dc_contrast *c, const json_t *finding)
{
    const dc_tap *tap = &s->subject->model->graph.taps.at[c->site.tap];
    if (tap->roles & DC_ROLE_SAMPLER) return dc_settings_differ(s, c->a, c->b) ? "sampling" : "bug";
    bool is_hidden = dc_json_bool(json_array_get(dc_json_at(finding, "plans"), 0), "hidden");
    /* Ranks that share a KV head compute a copy each, and only one is recorded. Ours are equal by
     * construction; a vendor's need not be. */
    for (int side = 0; tap->op == DC_OP_ATTENTION && side < 2; side++) {
        const json_t *observed = dc_json_at((side ? c->b : c->a).run->json, "observed");
        is_hidden |= dc_streq(dc_json_string(observed, "matmul"), "vendor") &&
                     dc_json_int(observed, "ranks") > 1;
    }
    if (is_hidden || dc_json_bool(finding, "plans_differ")) return "unknown";
    return dc_was_revised(dc_output_track(s, c->a), c->site.tap) ||
                   dc_was_revised(dc_output_track(s, c->b), c->site.tap)
               ? "unknown"
               : "bug";
}

/* Each side's text, cut where the tokens part. */
static json_t *texts(const dc_session *s, const dc_contrast *c)
{
    if (!s->subject->tokenizer ||
        dc_output_prompt_length(s, c->a) != dc_output_prompt_length(s, c->b))
        return json_null();
    int index = dc_first_other_token(dc_output_json(s, c->a), dc_output_json(s, c->b));
    json_t *sides = json_array();
    for (int side = 0; side < 2; side++) {
        dc_ints ids =
            dc_json_to_ints(dc_json_at(dc_output_json(s, side ? c->b : c->a), "output_ids"));
        dc_text text = { 0 };
        dc_tokenizer_decode(&text, s->subject->tokenizer, ids.at, index < 0 ? ids.n : index);
        size_t cut = text.size;
        if (index >= 0)
            dc_tokenizer_decode(&text, s->subject->tokenizer, ids.at + index, ids.n - index);
        for (int n = 0; n < 3 && cut > 0 && (text.bytes[cut] & 0xc0) == 0x80; n++)
            cut--; /* to the start of a character that the tokens split */
        json_array_append_new(
            sides, json_pack("{so so}", "shared", dc_json_from_bytes(text.bytes, cut), "rest",
                             dc_json_from_bytes(text.bytes + cut, text.size - cut)));
        free(text.bytes);
        free(ids.at);
    }
    return sides;
}

/* How many of the shared positions differ at the end of each layer. */
static json_t *spread(dc_track a, dc_track b)
{
    const dc_graph *taps = dc_track_taps(a);
    json_t *counts = json_array();
    for (int tap = 0; tap < taps->taps.n; tap++)
        if (taps->taps.at[tap].roles & DC_ROLE_STREAM)
            json_array_append_new(counts, json_integer(dc_tally_tap(a, b, tap).n_differing));
    return json_pack("{si so}", "positions", dc_shared_positions(a, b), "differing_by_layer",
                     counts);
}

json_t *dc_finding_blank(const char *kind, const char *run, const char *against, const char *axis,
                         int prompt)
{
    json_t *finding = json_pack("{ss ss s[s] ss? ss? si si}", "kind", kind, "run", run, "runs", run,
                                "against", against, "axis", axis, "prompt", prompt, "pass", 0);
    dc_json_extend(finding, json_pack("{sn sn sn sn sn s[] ss sn sn sn sn sn sn}", "position",
                                      "layer", "tensor", "op", "rank", "plans", "class", "unknown",
                                      "side", "cause", "audit", "fix", "threshold", "repro"));
    return finding;
}

json_t *dc_finding_of_anomaly(const dc_session *s, dc_output output, dc_site site, int rank,
                              const char *axis, const char *kind)
{
    json_t *finding = dc_finding_blank(kind, output.run->id, NULL, axis, output.prompt);
    json_object_set_new(finding, "pass", json_integer(output.pass));
    locate(finding, s, output, output, site);
    json_array_remove(dc_json_at(finding, "plans"), 1);
    dc_json_extend(finding,
                   json_pack("{ss ss si sb}", "class", "bug", "side", "run", "rank", rank,
                             "in_prompt", site.position < dc_output_prompt_length(s, output)));
    return finding;
}

static void add_recordings(json_t *finding, const dc_session *s, const dc_contrast *c)
{
    dc_track a = dc_output_track(s, c->a), b = dc_output_track(s, c->b);
    if (c->site.tap >= 0) {
        locate(finding, s, c->a, c->b, c->site);
        json_object_set_new(finding, "class", json_string(classify(s, c, finding)));
    }
    dc_site plans = dc_first_plan_difference(a, b);
    json_t *first_plans = plans.tap < 0 ? json_null() : json_object();
    if (plans.tap >= 0) locate(first_plans, s, c->a, c->b, plans);
    for (int side = 0; side < 2 && dc_json_at(finding, "token"); side++) {
        int id = (int)json_integer_value(json_array_get(dc_json_at(finding, "token.ids"), side));
        json_array_set_new(dc_json_at(finding, "token.texts"), side,
                           dc_subject_text(s->subject, &id, 1));
    }
    dc_json_extend(finding,
                   json_pack("{so sb so so sn}", "first_plan_difference", first_plans, "in_prompt",
                             c->site.position < dc_output_prompt_length(s, c->b), "texts",
                             texts(s, c), "spread", spread(a, b), "elements"));
}

/* Another engine shows no tensors, unless it is a command that wrote traces. */
static void add_what_is_shown(json_t *finding, const dc_session *s, const dc_contrast *c)
{
    const json_t *a = dc_output_json(s, c->a), *b = dc_output_json(s, c->b);
    dc_trace_pair pair = { { dc_json_string(a, "trace"), dc_json_string(b, "trace") },
                           { c->a.run->id, c->b.run->id } };
    dc_error why = { "no tensors are on show, so only the outputs can be compared" };
    bool is_located = false;
    if (*pair.paths[0] && *pair.paths[1]) dc_trace_pair_compare(&is_located, finding, &pair, &why);
    if (is_located) return;
    if (dc_settings_differ(s, c->a, c->b) && dc_json_at(finding, "token") &&
        !dc_json_at(finding, "logprobs"))
        json_object_set_new(finding, "class", json_string("sampling"));
    else
        json_object_set_new(finding, "missing", dc_json_from_string(why.message));
}

json_t *dc_finding_new(const dc_session *s, const dc_contrast *c, const char *axis)
{
    json_t *finding = dc_finding_blank("difference", c->b.run->id, c->a.run->id, axis, c->b.prompt);
    dc_json_extend(finding, json_pack("{si si s{si si} so}", "pass", c->b.pass, "against_prompt",
                                      c->a.prompt, "outputs", "compared", c->n_compared,
                                      "differing", c->n_differing, "prompts",
                                      dc_json_from_ints(c->prompts.at, c->prompts.n)));
    dc_outputs_describe(finding, dc_output_json(s, c->a), dc_output_json(s, c->b),
                        s->compare.tolerance);
    (s->subject->model ? add_recordings : add_what_is_shown)(finding, s, c);
    return finding;
}

const char *dc_first_op_with_other_plans(const dc_session *s, dc_output a, dc_output b)
{
    dc_track tracks[] = { dc_output_track(s, a), dc_output_track(s, b) };
    dc_site site = dc_first_plan_difference(tracks[0], tracks[1]);
    if (site.tap < 0) return NULL;
    dc_plan_pair pair = dc_compare_plans(tracks[0], tracks[1], site);
    dc_plan x = dc_track_plan(tracks[0], site, pair.ranks[0]),
            y = dc_track_plan(tracks[1], site, pair.ranks[1]);
    return dc_op_names[op_of(&x, &y)];
}
