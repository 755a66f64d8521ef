#include "harness/diagnose/cause.h"

#include "harness/check/outputs.h"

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

bool dc_same_kind_of_tensor(const json_t *a, const json_t *b)
{
    return dc_streq(name_in_layer(a), name_in_layer(b));
}

bool dc_same_symptom(const json_t *a, const json_t *b)
{
    return agree_on(a, b, "class") && agree_on(a, b, "op") &&
           (dc_finding_is(a, "bug") ? dc_same_kind_of_tensor(a, b) : agree_on(a, b, "axis"));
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
    bool is_anomaly =
        s->subject->model && !lead->runs[0] && !dc_json_at(lead->finding, "violation");
    return is_anomaly && dc_json_at(known, "violation") && lists(known, lead->runs[1]->id) &&
           dc_graph_find(&s->subject->model->graph, dc_json_string(known, "tensor")) <=
               lead->site.tap;
}

static bool hash_alike(const json_t *a, const json_t *b)
{
    return dc_streq(dc_request_hash(a), dc_request_hash(b)) && agree_on(a, b, "tokens_sha256");
}

static void add_to_group(json_t *groups, const json_t *request, json_t *member)
{
    size_t i = 0;
    while (i < json_array_size(groups) && !hash_alike(json_array_get(groups, i), request))
        i++;
    if (i == json_array_size(groups))
        json_array_append_new(groups, dc_hash_group_new(request, "members"));
    json_array_append_new(dc_json_at(json_array_get(groups, i), "members"), member);
}

/* The outputs of the lead's prompt that had the same settings, in groups of equal hashes. */
static json_t *group_outputs(const dc_session *s, const dc_lead *lead, const char *unit,
                             const dc_run *runs, int n_runs)
{
    const dc_run_spec *specs = s->scenario->matrix.runs.at;
    const dc_prompts *prompts = &s->subject->prompts;
    json_t *groups = json_array();
    dc_output o = { lead->runs[1], 0, lead->prompts[1] };
    for (; dc_streq(unit, "repeats") && dc_output_json(s, o); o.pass++)
        add_to_group(groups, dc_output_json(s, o), json_integer(o.pass));
    for (int i = lead->prompts[0];
         dc_streq(unit, "copies") && i < prompts->n && prompts->at[i].original == lead->prompts[0];
         i++)
        add_to_group(groups, dc_output_json(s, (dc_output){ o.run, 0, i }), json_integer(i));
    for (o.run = runs; dc_streq(unit, "restarts") && o.run < runs + n_runs; o.run++) {
        const dc_run_spec *spec = o.run->spec, *first = lead->runs[0]->spec;
        if (o.run->outcome.json &&
            (spec == first || (dc_streq(spec->axis, unit) && specs + spec->against == first)))
            add_to_group(groups, dc_output_json(s, o), json_string(o.run->id));
    }
    return groups;
}

/* How many outputs lie outside the largest group. The passes of another engine's run, on any other
 * axis, are held to the run that it is compared with. NULL if there is only one to count. */
static json_t *describe_flakiness(const dc_session *s, const dc_lead *lead, const dc_run *runs,
                                  int n_runs)
{
    const char *axis = dc_json_string(lead->finding, "axis");
    bool is_foreign_axis = !s->subject->model && dc_setting_find(axis);
    const char *unit = is_foreign_axis ? "repeats" : axis;
    json_t *groups = group_outputs(s, lead, unit, runs, n_runs), *group;
    size_t i, n = 0, n_usual = 0;
    json_array_foreach (groups, i, group) {
        size_t size = json_array_size(dc_json_at(group, "members"));
        n += size;
        if (!is_foreign_axis || hash_alike(group, dc_output_json(s, dc_lead_output(lead, 0))))
            n_usual = DC_MAX(n_usual, size);
    }
    json_t *flaky = n > 1 ? json_pack("{si si ss sO}", "differing", (int)(n - n_usual), "of",
                                      (int)n, "unit", unit, "groups", groups)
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
    json_t *flaky = lead->runs[0] ? describe_flakiness(s, lead, runs, n_runs) : NULL;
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
