/* What two recordings of modules prove. They have no plans, so bits that differ prove nothing yet.
 * But widened runs have no rounding left to differ by. */
#include "harness/compare/pair.h"

static const json_t *about(const dc_track *track, const char *tap)
{
    return json_array_get(track->about, dc_graph_find(track->graph, tap));
}

/* The ops that lead to the tap, if both sides have the same; then each module around it. */
static json_t *list_pins(const json_t *a, const json_t *b)
{
    json_t *groups = json_array(), *name;
    if (json_equal(dc_json_at(a, "ops"), dc_json_at(b, "ops")))
        json_array_append(groups, dc_json_at(a, "ops"));
    const json_t *classes[] = { dc_json_at(a, "classes"), dc_json_at(b, "classes") };
    size_t i;
    json_array_foreach (classes[0], i, name)
        json_array_append_new(groups, json_pack("[OO*]", name, json_array_get(classes[1], i)));
    return groups;
}

void dc_modules_place(dc_finding *f, const dc_track *track, dc_site site)
{
    dc_finding_place(f, track->graph, site.tap, site.position, track->n_prompt);
    f->place.version = site.version;
    json_t *module = dc_json_at(about(track, f->place.tensor), "module");
    dc_finding_add(f, "module", module ? json_incref(module) : json_null());
}

dc_site dc_modules_site(const dc_finding *f, const dc_track *track)
{
    return (dc_site){ dc_graph_find(track->graph, f->place.tensor), f->place.position,
                      f->place.version };
}

static json_t *describe_step(const dc_finding *f, const dc_track *track)
{
    dc_row row = dc_track_row(track, dc_modules_site(f, track));
    return json_pack("{si si sb}", "rows", row.n_step_rows, "requests", row.n_step_requests,
                     "cached", row.is_inherited);
}

void dc_modules_examine(dc_finding *f, const dc_pair *pair, dc_site site)
{
    const dc_track *a = &pair->sides[DC_AGAINST].track, *b = &pair->sides[DC_RUN].track;
    const dc_tap *tap = &a->graph->taps.at[site.tap];
    dc_modules_place(f, a, site);
    f->pins = list_pins(about(a, tap->name), about(b, tap->name));
    if (pair->terms->is_served)
        dc_finding_add(f, "steps", json_pack("[oo]", describe_step(f, a), describe_step(f, b)));
    f->facts.is_located = true;
    f->facts.is_in_sampler = tap->roles & DC_ROLE_SAMPLER;
    f->facts.same_sampler = dc_pair_same_sampler(pair, tap->op);

    /* What never reaches an output is another way to the same result, as shifted positions are. */
    if (!a->is_sketched || f->is_hidden || f->facts.is_in_sampler) return;
    double error = dc_largest_sketch_gap(a, b, site.tap);
    for (const dc_side *side = pair->sides; side < pair->sides + 2; side++) {
        if (!(error < dc_json_number(side->opaque, "noise"))) continue;
        dc_finding_lacks(f,
                         "in fp64 the runs still differ at %s, but only by %.0e, and %s may round "
                         "to fewer bits whatever it is given",
                         tap->name, error, dc_json_string(side->opaque, "name"));
        return;
    }
    f->facts.survives_widening = true;
    dc_finding_add(f, "widened_error", dc_json_rounded(error, 1));
}
