/* The search for the value of a numeric axis at which a finding starts. Bisection finds a boundary;
 * other values on both of its sides then show whether it is the only one. */
#include "harness/diagnose/follow.h"

enum { N_SPOT_CHECKS = 4, MAX_SCANNED = 12 };

typedef struct {
    int value;
    bool shows, differs; /* this finding; any finding */
} point;

typedef struct {
    const dc_session *s;
    dc_case c;
    int direction; /* from good to bad */
    DC_LIST(point) tried;
    bool failed;
} search;

/* NULL if the axis is not numeric. */
static int *field_of(dc_settings *run, const char *axis)
{
    return dc_streq(axis, "length")          ? &run->workload.length
           : dc_streq(axis, "batch")         ? &run->engine.batch
           : dc_streq(axis, "prefill_chunk") ? &run->engine.prefill_chunk
           : dc_streq(axis, "kv_blocks")     ? &run->engine.kv_blocks
                                             : NULL;
}

/* `whole` and `auto` are the numbers that the run was seen to use. */
static int value_of(const dc_session *s, dc_case *c, int run)
{
    int value = *field_of(&c->runs[run], c->axis);
    size_t i;
    const json_t *entry;
    json_array_foreach (dc_json_at(s->result, "runs"), i, entry)
        if (!value && dc_streq(dc_json_string(entry, "id"), c->ids[run]))
            value = dc_json_int(entry, dc_streq(c->axis, "kv_blocks") ? "observed.pool_blocks"
                                                                      : "observed.max_prompt");
    return value;
}

static bool shows(search *q, int value)
{
    for (int i = 0; i < q->tried.n; i++)
        if (q->tried.at[i].value == value) return q->tried.at[i].shows;
    *field_of(&q->c.runs[1], q->c.axis) = value;
    json_t *result = dc_case_try(q->s, &q->c);
    bool is_bad = dc_case_shows(&q->c, result);
    if (result)
        DC_PUSH(q->tried,
                (point){ value, is_bad, json_array_size(dc_json_at(result, "findings")) });
    q->failed |= !result;
    json_decref(result);
    return is_bad;
}

static int bisect(search *q, int good, int bad)
{
    while (abs(bad - good) > 1 && !q->failed) {
        int middle = good + (bad - good) / 2;
        *(shows(q, middle) ? &bad : &good) = middle;
    }
    return bad;
}

/* The first value strictly between the two that shows the finding, or `to`: of all, or of a few. */
static int scan(search *q, int from, int to, bool stops)
{
    int n = abs(to - from) - 1, n_checks = stops && n <= MAX_SCANNED ? n : DC_MIN(n, N_SPOT_CHECKS);
    for (int i = 1; i <= n_checks && !q->failed; i++) {
        int value = from + (int)((long long)(to - from) * i / (n_checks + 1));
        if (shows(q, value) && stops) return value;
    }
    return to;
}

static int by_value(const void *a, const void *b)
{
    return ((const point *)a)->value - ((const point *)b)->value;
}

/* The closest pair that was tried, which is adjacent unless the search was cut short. */
static json_t *describe(search *q, int *good, int *bad)
{
    qsort(q->tried.at, q->tried.n, sizeof(point), by_value);
    json_t *tried = json_array();
    bool has_started = false, is_monotonic = true;
    int differing = 0;
    for (int i = 0; i < q->tried.n; i++) {
        point p = q->tried.at[q->direction > 0 ? i : q->tried.n - 1 - i];
        if (!has_started) *(p.shows ? bad : good) = p.value;
        is_monotonic &= p.shows || !has_started;
        has_started |= p.shows;
        if (p.differs && !differing) differing = p.value;
        json_array_append_new(tried, json_pack("{si sb sb}", "value", p.value, "shows", p.shows,
                                               "differs", p.differs));
    }
    return json_pack("{si si sb sb si so}", "good", *good, "bad", *bad, "exact",
                     abs(*bad - *good) == 1, "monotonic", is_monotonic, "first_differing",
                     differing, "tried", tried);
}

/* A value that differs in another way was not among the scenario's, so nothing has audited it. */
static void look_for_bugs(search *q, int value)
{
    *field_of(&q->c.runs[1], q->c.axis) = value;
    json_t *result = q->s->subject->model ? dc_case_check(q->s, &q->c) : NULL, *found;
    size_t i;
    json_array_foreach (dc_json_at(result, "findings"), i, found) {
        bool is_new = dc_finding_is(found, "bug");
        for (int known = 0; known < q->s->causes.n; known++)
            is_new &= !dc_same_symptom(q->s->causes.at[known]->finding, found);
        if (is_new) json_array_append(dc_json_at(q->s->result, "findings"), found);
        if (is_new)
            dc_session_note(
                q->s,
                "the search for a threshold met a bug at %s=%d; add that value to follow it up",
                q->c.axis, value);
    }
    json_decref(result);
}

void dc_find_threshold(const dc_session *s, dc_case *c, json_t *finding)
{
    if (!field_of(c->runs, c->axis) || dc_streq(dc_json_string(finding, "side"), "both")) return;
    int good = value_of(s, c, 0), bad = value_of(s, c, 1);
    if (good == bad) return;
    search q = { s, *c, good < bad ? 1 : -1 };
    DC_PUSH(q.tried, (point){ good, false }); /* the scenario's own runs showed these two */
    DC_PUSH(q.tried, (point){ bad, true, true });
    int boundary = bad, earlier = bad;
    do {
        boundary = bisect(&q, good, earlier);
        earlier = scan(&q, good, boundary, true);
    } while (earlier != boundary && !q.failed);
    scan(&q, boundary, bad, false);
    json_object_set_new(finding, "threshold", describe(&q, &good, &boundary));
    if (dc_json_int(finding, "threshold.first_differing") != boundary)
        look_for_bugs(&q, dc_json_int(finding, "threshold.first_differing"));
    if (boundary != bad) *field_of(&c->runs[1], c->axis) = boundary;
    if (dc_finding_is(finding, "bug") && good != value_of(s, c, 0))
        *field_of(&c->runs[0], c->axis) = good;
    free(q.tried.at);
}
