#include "harness/diagnose/cause.h"

#include <string.h>

bool dc_finding_is(const json_t *finding, const char *class)
{
    return dc_streq(dc_json_string(finding, "class"), class);
}

static bool agree_on(const json_t *a, const json_t *b, const char *key)
{
    return dc_streq(dc_json_string(a, key), dc_json_string(b, key));
}

static const char *name_in_layer(const json_t *finding)
{
    const char *tensor = dc_json_string(finding, "tensor"), *dot = strrchr(tensor, '.');
    return dot ? dot + 1 : tensor;
}

bool dc_same_symptom(const json_t *a, const json_t *b)
{
    return agree_on(a, b, "class") && agree_on(a, b, "op") &&
           (dc_finding_is(a, "bug") ? dc_streq(name_in_layer(a), name_in_layer(b))
                                    : agree_on(a, b, "axis"));
}

static bool lists(const json_t *finding, const char *run)
{
    size_t i;
    const json_t *id;
    json_array_foreach (dc_json_at(finding, "runs"), i, id)
        if (dc_streq(json_string_value(id), run)) return true;
    return false;
}

/* A NaN, or ranks that disagree, may only follow from a bug that the run has at an earlier tap. */
static bool explains(const dc_session *s, const json_t *known, const dc_lead *lead)
{
    if (dc_same_symptom(known, lead->finding)) return true;
    bool is_anomaly = !lead->runs[0] && !dc_json_at(lead->finding, "violation");
    return is_anomaly && dc_json_at(known, "violation") && lists(known, lead->runs[1]->id) &&
           dc_model_tap(s->subject->model, dc_json_string(known, "tensor")) <= lead->site.tap;
}

static void add_to_group(json_t *groups, const json_t *request, json_t *member)
{
    size_t i;
    json_t *group;
    json_array_foreach (groups, i, group) {
        if (!agree_on(group, request, "logits_sha256") ||
            !agree_on(group, request, "tokens_sha256"))
            continue;
        json_array_append_new(dc_json_at(group, "members"), member);
        return;
    }
    json_array_append_new(groups,
                          json_pack("{ss ss s[o]}", "logits_sha256",
                                    dc_json_string(request, "logits_sha256"), "tokens_sha256",
                                    dc_json_string(request, "tokens_sha256"), "members", member));
}

/* Of outputs that had the same settings: the groups of equal hashes, and how many lie outside the
 * largest. NULL on other axes. */
static json_t *describe_flakiness(const dc_session *s, const dc_lead *lead, const dc_run *runs,
                                  int n_runs)
{
    const char *axis = dc_json_string(lead->finding, "axis");
    const dc_run_spec *specs = s->scenario->matrix.runs.at;
    const dc_prompts *prompts = &s->subject->prompts;
    json_t *groups = json_array();
    dc_output o = { lead->runs[1], 0, lead->prompts[1] };
    for (; dc_streq(axis, "repeats") && o.pass < s->scenario->matrix.repeats; o.pass++)
        add_to_group(groups, dc_output_json(s, o), json_integer(o.pass));
    for (int i = lead->prompts[0];
         dc_streq(axis, "copies") && i < prompts->n && prompts->at[i].original == lead->prompts[0];
         i++)
        add_to_group(groups, dc_output_json(s, (dc_output){ o.run, 0, i }), json_integer(i));
    for (o.run = runs; dc_streq(axis, "restarts") && lead->runs[0] && o.run < runs + n_runs;
         o.run++) {
        const dc_run_spec *spec = o.run->spec, *first = lead->runs[0]->spec;
        if (o.run->outcome.json &&
            (spec == first || (dc_streq(spec->axis, axis) && specs + spec->against == first)))
            add_to_group(groups, dc_output_json(s, o), json_string(o.run->id));
    }
    size_t i, n = 0, largest = 0;
    const json_t *group;
    json_array_foreach (groups, i, group) {
        n += json_array_size(dc_json_at(group, "members"));
        largest = DC_MAX(largest, json_array_size(dc_json_at(group, "members")));
    }
    json_t *flaky = n > largest ? json_pack("{si si sO}", "differing", (int)(n - largest), "of",
                                            (int)n, "groups", groups)
                                : NULL;
    json_decref(groups);
    return flaky;
}

static const dc_run_spec *against_of(const dc_session *s, const dc_lead *lead)
{
    if (lead->runs[0]) return lead->runs[0]->spec;
    return dc_json_at(lead->finding, "axis")
               ? &s->scenario->matrix.runs.at[lead->runs[1]->spec->against]
               : NULL;
}

static dc_cause *cause_of(const dc_session *s, const dc_lead *lead, const dc_run *runs, int n_runs)
{
    dc_cause *cause = dc_alloc(1, sizeof *cause);
    *cause = (dc_cause){ lead->finding, against_of(s, lead), .exhibit = lead->exhibit };
    if (lead->runs[0])
        cause->tuning = json_incref(dc_json_at(lead->runs[0]->outcome.json, "tuning"));
    DC_PUSH(cause->runs, lead->runs[1]->spec);
    json_t *flaky = describe_flakiness(s, lead, runs, n_runs);
    if (flaky) json_object_set_new(lead->finding, "flaky", flaky);
    return cause;
}

static void absorb(const dc_session *s, dc_cause *cause, const dc_lead *lead)
{
    const char *id = lead->runs[1]->id;
    bool is_named =
        lists(cause->finding, id) || dc_streq(dc_json_string(cause->finding, "against"), id);
    if (!is_named) json_array_append_new(dc_json_at(cause->finding, "runs"), json_string(id));
    if (!is_named && against_of(s, lead) == cause->against &&
        agree_on(cause->finding, lead->finding, "axis"))
        DC_PUSH(cause->runs, lead->runs[1]->spec);
    json_decref(lead->finding);
    free(lead->exhibit.bytes);
}

void dc_causes_add(dc_session *s, const dc_leads *leads, const dc_run *runs, int n_runs)
{
    int first = s->causes.n;
    for (int is_single = 0; is_single < 2; is_single++) { /* a difference has more to tell */
        for (int i = 0; i < leads->n; i++) {
            const dc_lead *lead = &leads->at[i];
            if ((lead->runs[0] == NULL) != is_single) continue;
            int known = first;
            while (known < s->causes.n && !explains(s, s->causes.at[known]->finding, lead))
                known++;
            if (known < s->causes.n)
                absorb(s, s->causes.at[known], lead);
            else
                DC_PUSH(s->causes, cause_of(s, lead, runs, n_runs));
        }
    }
}

void dc_cause_free(dc_cause *cause)
{
    json_decref(cause->finding);
    json_decref(cause->tuning);
    free(cause->runs.at);
    free(cause->exhibit.bytes);
    free(cause);
}
