#include "harness/result/finding.h"

#include "harness/result/plan_words.h"

#include <stdarg.h>
#include <string.h>

dc_finding *dc_finding_new(dc_finding_kind kind, const char *axis, dc_output_id against,
                           dc_output_id run)
{
    dc_finding *f = dc_alloc(1, sizeof *f);
    *f = (dc_finding){ .kind = kind,
                       .axis = axis,
                       .ids = { against, run },
                       .place = { NULL, -1, -1, -1, 0, -1, -1 },
                       .facts.is_violation = kind != DC_FOUND_DIFFERENCE,
                       .guilty = kind == DC_FOUND_DIFFERENCE ? 0 : 1U << DC_RUN,
                       .violation_pass = -1,
                       .details =
                           json_pack("{s[o] s[]}", "runs", dc_json_from_string(run.run), "plans") };
    return f;
}

void dc_finding_free(dc_finding *f)
{
    if (!f) return;
    json_decref(f->details);
    json_decref(f->pins);
    free(f->place.tensor);
    free(f->others.at);
    free(f->op_dump.bytes);
    free(f);
}

void dc_findings_release(dc_findings *findings)
{
    for (int i = 0; i < findings->n; i++)
        dc_finding_free(findings->at[i]);
    free(findings->at);
    *findings = (dc_findings){ 0 };
}

void dc_findings_put_bugs_first(dc_findings *findings)
{
    for (int i = 0, n_bugs = 0; i < findings->n; i++) {
        dc_finding *f = findings->at[i], **place = findings->at + n_bugs;
        if (dc_finding_class(f) != DC_BUG) continue;
        memmove(place + 1, place, (i - n_bugs++) * sizeof(dc_finding *));
        *place = f;
    }
}

static json_t *if_known(int value)
{
    return value < 0 ? json_null() : json_integer(value);
}

static json_t *place_to_json(const dc_place *p)
{
    return json_pack("{so so so ss? so}", "position", if_known(p->position), "layer",
                     if_known(p->layer), "tensor", dc_json_from_string(p->tensor), "op",
                     p->op < 0 ? NULL : dc_op_names[p->op], "rank", if_known(p->rank));
}

json_t *dc_finding_to_json(const dc_finding *f)
{
    static const char *const kinds[] = { "difference", "audit", "not_finite", "ranks_disagree",
                                         "mismatch" },
                             *const sides[] = { NULL, "against", "run", "both" };
    const dc_output_id *against = &f->ids[DC_AGAINST], *run = &f->ids[DC_RUN];
    json_t *json =
        json_pack("{ss so so ss? si si}", "kind", kinds[f->kind], "run",
                  dc_json_from_string(run->run), "against", dc_json_from_string(against->run),
                  "axis", f->axis, "prompt", run->prompt, "pass", run->pass);
    if (against->run) json_object_set_new(json, "against_prompt", json_integer(against->prompt));
    dc_json_extend(json, place_to_json(&f->place));
    dc_json_extend(json, json_pack("{ss ss? sn sn sn sn sn}", "class",
                                   dc_class_names[dc_finding_class(f)], "side", sides[f->guilty],
                                   "cause", "audit", "fix", "threshold", "repro"));
    json_object_update(json, f->details);
    if (f->is_hidden) json_object_set_new(json, "outputs_agree", json_true());
    if (f->facts.is_repeatable == DC_NO) json_object_set_new(json, "replayed", json_false());
    return json;
}

void dc_finding_place(dc_finding *f, const dc_graph *graph, int tap, int position, int n_prompt)
{
    const dc_tap *t = graph ? &graph->taps.at[tap] : &(dc_tap){ .layer = -1, .op = DC_OP_OPAQUE };
    free(f->place.tensor);
    f->place = (dc_place){ .tensor = t->name ? dc_strdup(t->name) : NULL,
                           .tap = tap,
                           .layer = t->layer,
                           .position = position,
                           .op = t->op == DC_OP_OPAQUE ? -1 : (int)t->op,
                           .rank = -1 };
    dc_finding_add(f, "in_prompt", n_prompt > 0 ? json_boolean(position < n_prompt) : json_null());
}

json_t *dc_finding_place_to_json(const dc_finding *f)
{
    static const char *const keys[] = { "in_prompt", "plans",    "plans_differ",
                                        "cause",     "elements", "module" };
    json_t *json = place_to_json(&f->place);
    for (int i = 0; i < DC_COUNT(keys); i++)
        json_object_set(json, keys[i], json_object_get(f->details, keys[i]));
    return json;
}

void dc_finding_set_aside(dc_finding *f)
{
    json_t *aside = dc_finding_place_to_json(f);
    dc_json_extend(aside, json_pack("{si sb}", "prompt", f->ids[DC_RUN].prompt, "within_bounds",
                                    f->facts.is_sound == DC_YES));
    dc_finding_add(f, "first_difference", aside);
}

void dc_finding_convict(dc_finding *f, const dc_violation *v, dc_output_id id, bool has_plan)
{
    json_t *json =
        json_pack("{so si si so sf sf sI}", "run", dc_json_from_string(id.run), "position",
                  v->at.position, "column", v->column, "value", dc_json_from_float(v->value),
                  "exact", isfinite(v->exact.value) ? v->exact.value : 0, "bound", v->exact.bound,
                  "elements", (json_int_t)v->n_elements);
    if (has_plan) {
        dc_json_extend(json, json_pack("{si si sb so}", "pass", id.pass, "rank", v->at.rank,
                                       "foreign_prefix", v->is_foreign, "plan",
                                       dc_plan_to_json(&v->plan)));
        f->place.rank = v->at.rank;
    }
    static const char *const aspects[] = { NULL, "margin", "ties", "frequency" };
    dc_json_extend(json,
                   json_pack("{ss* ss*}", "of", aspects[v->aspect], "frequencies",
                             v->frequencies == DC_FP32 ? NULL : dc_dtype_names[v->frequencies]));
    f->facts.is_violation = true;
    f->violation_pass = id.pass;
    dc_finding_add(f, "violation", json);
    dc_finding_add(f, "cause", json_null());
    json_object_del(f->details, "missing");
}

void dc_finding_excuse(dc_finding *f, bool is_allowed)
{
    dc_finding_add(f, "excused", json_boolean(is_allowed && dc_may_be_rounding(&f->facts)));
}

void dc_finding_hint(dc_finding *f, const char *format, ...)
{
    dc_error text;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text.message, sizeof text.message, format, arguments);
    va_end(arguments);
    if (!dc_json_at(f->details, "hints")) dc_finding_add(f, "hints", json_array());
    json_array_append_new(dc_json_at(f->details, "hints"), dc_json_from_string(text.message));
}

void dc_finding_lacks(dc_finding *f, const char *format, ...)
{
    dc_error text;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text.message, sizeof text.message, format, arguments);
    va_end(arguments);
    dc_finding_add(f, "missing", dc_json_from_string(text.message));
}

dc_symptom dc_symptom_of(const dc_finding *f)
{
    return (dc_symptom){ dc_finding_class(f), f->place.op < 0 ? "" : dc_op_names[f->place.op],
                         f->place.tensor ? f->place.tensor : "", f->axis ? f->axis : "" };
}

dc_symptom dc_symptom_read(const json_t *f)
{
    return (dc_symptom){ DC_MAX(dc_name_index(dc_class_names, dc_json_string(f, "class")), 0),
                         dc_json_string(f, "op"), dc_json_string(f, "tensor"),
                         dc_json_string(f, "axis") };
}

static const char *name_in_layer(const char *tensor)
{
    const char *dot = strrchr(tensor, '.');
    return dot ? dot + 1 : tensor;
}

bool dc_same_kind_of_tensor(dc_symptom a, dc_symptom b)
{
    return dc_streq(name_in_layer(a.tensor), name_in_layer(b.tensor));
}

bool dc_same_symptom(dc_symptom a, dc_symptom b)
{
    return a.class == b.class && dc_streq(a.op, b.op) &&
           (a.class == DC_BUG ? dc_same_kind_of_tensor(a, b) : dc_streq(a.axis, b.axis));
}
