/* One finding: its sentences by topic, each with the picture that goes with it. */
#include "harness/report/escape.h"
#include "harness/report/record.h"
#include "harness/report/view.h"
#include "harness/result/output.h"

#include <math.h>
#include <string.h>

enum { MAX_SHARED_BYTES = 800, MAX_GROUPS = 12, MAX_MEMBERS = 12, MAX_TRIED = 64 };

static json_t *said(const json_t *finding, unsigned topics)
{
    return dc_view_lines(dc_words_finding(finding, topics));
}

static const json_t *of_side(const json_t *value, const char *pair, int side)
{
    return json_array_get(dc_json_at(value, pair), side);
}

/* The texts may part inside a token, so this is the longest end of it with which `rest` starts; or
 * else one character. */
static size_t size_of_parting(const char *rest, const json_t *token)
{
    for (const char *end = json_string_value(token); end && *end; end++)
        if (dc_starts_with(rest, end)) return strlen(end);
    size_t size = *rest != '\0';
    while ((rest[size] & 0xc0) == 0x80)
        size++;
    return size;
}

static json_t *text_view(const json_t *f, int side)
{
    const json_t *text = of_side(f, "texts", side);
    const char *rest = dc_json_string(text, "rest");
    size_t size = json_string_length(dc_json_at(text, "rest")),
           parting = size_of_parting(rest, of_side(f, "token.texts", side));
    double margin = dc_json_to_double(of_side(f, "token.margins", side));
    return json_pack("{so so* so* so sO* so*}", "name", dc_view_text(dc_words_side(f, side)),
                     "shared", dc_view_tail(dc_json_at(text, "shared"), MAX_SHARED_BYTES),
                     "parting", size ? dc_json_from_bytes(rest, parting) : NULL, "rest",
                     dc_json_from_bytes(rest + parting, size - parting), "token_id",
                     of_side(f, "token.ids", side), "margin",
                     isnan(margin) ? NULL : json_sprintf("%.3g", margin));
}

json_t *dc_view_output(const json_t *f)
{
    json_t *lines = said(f, DC_TOPIC_OUTPUT), *texts = json_array();
    bool parts = json_string_length(dc_json_at(of_side(f, "texts", 0), "rest")) ||
                 json_string_length(dc_json_at(of_side(f, "texts", 1), "rest"));
    for (int side = 0; parts && side < 2; side++)
        json_array_append_new(texts, text_view(f, side));
    return json_pack("{sb so so}", "has_output", parts || json_array_size(lines), "output_lines",
                     lines, "texts", texts);
}

/* The fields of one plan, with a mark on those in which the other differs. */
static json_t *plan_view(const json_t *f, int side)
{
    static const char *const keys[] = { "tactic",  "rows",  "terms",        "splits",
                                        "segment", "dtype", "partial_dtype" };
    const json_t *plan = of_side(f, "plans", side), *other = of_side(f, "plans", !side);
    if (!json_is_object(plan)) return NULL;
    json_t *fields = json_array();
    for (int i = 0; i < DC_COUNT(keys); i++) {
        const json_t *value = dc_json_at(plan, keys[i]);
        if (!value) continue;
        json_array_append_new(fields,
                              json_pack("{ss sO sb}", "key", keys[i], "value", value, "differs",
                                        other && !json_equal(value, dc_json_at(other, keys[i]))));
    }
    return json_pack("{so ss so}", "name", dc_view_text(dc_words_side(f, other ? side : 1)),
                     "description", dc_json_string(plan, "description"), "fields", fields);
}

static json_t *op_view(const json_t *f)
{
    if (!dc_json_at(f, "tensor")) return NULL;
    json_t *plans = json_array();
    for (int side = 0; side < 2; side++)
        json_array_append_new(plans, plan_view(f, side));
    bool has_floats = !dc_streq(dc_json_string(f, "op"), "sample");
    return json_pack("{so so ss ss so so so*}", "against_name", dc_view_text(dc_words_side(f, 0)),
                     "run_name", dc_view_text(dc_words_side(f, 1)), "tensor",
                     dc_json_string(f, "tensor"), "op_name",
                     dc_json_at(f, "op") ? dc_json_string(f, "op") : "op", "plans", plans, "lines",
                     said(f, DC_TOPIC_ELEMENTS), "bits",
                     has_floats ? dc_view_bits(dc_json_at(f, "elements")) : NULL);
}

static json_t *spread_view(const json_t *f)
{
    json_t *heat = dc_view_heat_map(f), *charts = json_array(), *lines = said(f, DC_TOPIC_GROWTH);
    char *title = dc_format("Positions that differ after each layer, of %d",
                            dc_json_int(f, "spread.positions"));
    json_array_append_new(
        charts, dc_view_bars(dc_json_at(f, "growth.by_layer"), "Relative error after each layer"));
    json_array_append_new(charts, dc_view_bars(dc_json_at(f, "spread.differing_by_layer"), title));
    free(title);
    return json_pack("{sb so* so so}", "has_spread",
                     heat || json_array_size(charts) || json_array_size(lines), "heat", heat,
                     "charts", charts, "spread_lines", lines);
}

static json_t *members_view(const json_t *members)
{
    dc_text text = { 0 };
    size_t n = json_array_size(members);
    for (size_t i = 0; i < DC_MIN(n, MAX_MEMBERS); i++) {
        char *member = dc_words_value(json_array_get(members, i));
        dc_text_printf(&text, "%s%s", i ? ", " : "", member);
        free(member);
    }
    if (n > MAX_MEMBERS) dc_text_printf(&text, " and %zu more", n - MAX_MEMBERS);
    return dc_view_text(dc_text_take(&text));
}

static json_t *flaky_view(const json_t *f, json_t *chips)
{
    const json_t *all = dc_json_at(f, "flaky.groups");
    if (!json_array_size(all)) return NULL;
    json_t *groups = json_array();
    char *column = dc_format("%d", dc_json_int(f, "prompt"));
    for (size_t i = 0; i < DC_MIN(json_array_size(all), MAX_GROUPS); i++) {
        const json_t *group = json_array_get(all, i), *members = dc_json_at(group, "members");
        size_t n = json_array_size(members);
        json_t *view = dc_view_chip(chips, column, dc_request_hash(group));
        if (!view) view = json_object();
        dc_json_extend(view, json_pack("{sI so so}", "count", (json_int_t)n, "percent",
                                       json_sprintf("%.1f", 100 * (double)n /
                                                                fmax(dc_json_number(f, "flaky.of"),
                                                                     (double)n + !n)),
                                       "members", members_view(members)));
        json_array_append_new(groups, view);
    }
    free(column);
    return json_pack("{so ss so so*}", "lines", said(f, DC_TOPIC_FLAKINESS), "unit",
                     dc_json_string(f, "flaky.unit"), "groups", groups, "more_groups",
                     dc_view_cut(json_array_size(all), MAX_GROUPS));
}

static json_t *threshold_view(const json_t *f)
{
    if (!dc_json_at(f, "threshold")) return NULL;
    const json_t *tried = dc_json_at(f, "threshold.tried");
    json_t *points = json_array();
    for (size_t i = 0; i < DC_MIN(json_array_size(tried), MAX_TRIED); i++) {
        const json_t *point = json_array_get(tried, i), *value = dc_json_at(point, "value");
        json_array_append_new(points, json_pack("{sO* ss sb}", "value", value, "state",
                                                dc_json_bool(point, "shows")     ? "shows"
                                                : dc_json_bool(point, "differs") ? "other"
                                                                                 : "free",
                                                "is_edge",
                                                json_equal(value, dc_json_at(f, "threshold.bad"))));
    }
    return json_pack("{so ss so so*}", "lines", said(f, DC_TOPIC_THRESHOLD), "axis",
                     dc_json_string(f, "axis"), "points", points, "more_points",
                     dc_view_cut(json_array_size(tried), MAX_TRIED));
}

static json_t *link_view(const char *file)
{
    return file ? json_pack("{ss so}", "file", file, "url", dc_view_text(dc_escape_url(file)))
                : NULL;
}

static json_t *repro_view(const json_t *f)
{
    if (!dc_json_at(f, "repro") && !dc_json_at(f, "tensors") && !dc_json_at(f, "script"))
        return NULL;
    json_t *links = json_array();
    json_array_append_new(links, link_view(dc_record_repro(f)));
    json_array_append_new(links, link_view(dc_record_tensors(f)));
    json_array_append_new(links, link_view(dc_record_script(f)));
    return json_pack("{so so}", "lines", said(f, DC_TOPIC_REPRO), "links", links);
}

/* The class, the cause, the place and the fix: what a reader who goes no further should know. */
static json_t *answer_view(const json_t *f)
{
    dc_lines lines =
        dc_words_finding(f, DC_TOPIC_CLASS | DC_TOPIC_PLACE | DC_TOPIC_CHANGES | DC_TOPIC_FIX);
    if (!dc_json_at(f, "fix") && !json_array_size(dc_json_at(f, "causes")) &&
        !dc_words_is_diff(dc_json_string(f, "axis")))
        DC_SAY(&lines, "fix", "no run has confirmed one");
    return dc_view_lines(lines);
}

json_t *dc_view_finding(const json_t *f, json_t *chips)
{
    json_t *view = json_pack(
        "{so ss so so* so* so* so*}", "title", dc_view_text(dc_words_finding_title(f)), "class",
        dc_json_string(f, "class"), "answer", answer_view(f), "op", op_view(f), "flaky",
        flaky_view(f, chips), "threshold", threshold_view(f), "repro", repro_view(f));
    dc_json_extend(view, dc_view_output(f));
    dc_json_extend(view, spread_view(f));
    return view;
}
