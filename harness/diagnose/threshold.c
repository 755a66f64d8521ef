/* The search for the value of a numeric axis at which a finding starts. Bisection finds a boundary;
 * other values on both of its sides then show whether it is the only one. It goes by steps from the
 * good value to the bad one: of 1 between integers, and otherwise of a power of ten. */
#include "harness/diagnose/follow.h"

#include <string.h>

enum { N_SPOT_CHECKS = 4, MAX_SCANNED = 12 };

typedef struct {
    int step;
    bool shows, differs; /* this finding; any finding */
} point;

typedef struct {
    dc_case c;
    dc_document *document;
    double good, bad, stride;
    bool is_integral;
    int n_steps;
    DC_LIST(point) tried;
    bool failed;
} search;

/* NaN if it is no number. `whole` and `auto` are the numbers that the run was seen to use. */
static double read_value(bool *is_integer, const dc_case *c, int run)
{
    const char *field = dc_setting_resolved_in(dc_setting_find(c->axis));
    json_t *given = dc_settings_get(&c->runs[run], c->axis), *value = given;
    if (json_is_string(given) && field)
        value = dc_json_at(c->sources[run]->outcome.observed, field);
    char *rest = NULL;
    double number =
        json_is_string(value) ? strtod(json_string_value(value), &rest) : json_number_value(value);
    if (rest ? *rest || rest == json_string_value(value) : !json_is_number(value)) number = NAN;
    *is_integer &= json_is_integer(value);
    json_decref(given);
    return number;
}

static json_t *value_at(const search *q, int step)
{
    double value = step == q->n_steps ? q->bad : q->good + step * q->stride;
    return q->is_integral ? json_integer(llrint(value)) : dc_json_rounded(value, 12);
}

static void move(const search *q, dc_settings *run, int step)
{
    json_t *value = value_at(q, step);
    char *text = json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(12));
    dc_settings_set(run, q->c.axis,
                    dc_node_scalar(q->document, text, strlen(text), "the search", 0),
                    &(dc_error){ "" });
    free(text);
    json_decref(value);
}

static bool shows(search *q, int step)
{
    for (int i = 0; i < q->tried.n; i++)
        if (q->tried.at[i].step == step) return q->tried.at[i].shows;
    move(q, &q->c.runs[1], step);
    dc_trial *trial = dc_case_try(&q->c, DC_TO_LOCATE);
    bool is_bad = dc_case_shown_in(&q->c, trial);
    if (trial) DC_PUSH(q->tried, (point){ step, is_bad, !dc_trial_agrees(trial) });
    q->failed |= !trial;
    dc_trial_free(trial);
    return is_bad;
}

static int bisect(search *q, int good, int bad)
{
    while (bad - good > 1 && !q->failed) {
        int middle = good + (bad - good) / 2;
        if (shows(q, middle))
            bad = middle;
        else
            good = middle;
    }
    return bad;
}

/* The first step strictly between the two that shows the finding, or `to`: of all, or of a few. */
static int scan(search *q, int from, int to, bool stops)
{
    int n = to - from - 1, n_checks = stops && n <= MAX_SCANNED ? n : DC_MIN(n, N_SPOT_CHECKS);
    for (int i = 1; i <= n_checks && !q->failed; i++) {
        int step = from + (int)((long long)(to - from) * i / (n_checks + 1));
        if (shows(q, step) && stops) return step;
    }
    return to;
}

static int by_step(const void *a, const void *b)
{
    return ((const point *)a)->step - ((const point *)b)->step;
}

/* The closest pair that was tried, which is adjacent unless the search was cut short. */
typedef struct {
    int good, bad, first_differing;
} boundary;

static boundary describe(search *q)
{
    qsort(q->tried.at, q->tried.n, sizeof(point), by_step);
    json_t *tried = json_array();
    boundary b = { 0 };
    bool is_monotonic = true;
    for (const point *p = q->tried.at; p < q->tried.at + q->tried.n; p++) {
        is_monotonic &= p->shows || !b.bad;
        if (!b.bad && !p->shows) b.good = p->step;
        if (!b.bad && p->shows) b.bad = p->step;
        if (!b.first_differing && p->differs) b.first_differing = p->step;
        json_array_append_new(tried, json_pack("{so sb sb}", "value", value_at(q, p->step), "shows",
                                               p->shows, "differs", p->differs));
    }
    dc_finding_add(q->c.finding, "threshold",
                   json_pack("{so so sb sb sb so so}", "good", value_at(q, b.good), "bad",
                             value_at(q, b.bad), "exact", q->is_integral && b.bad - b.good == 1,
                             "complete", b.bad - b.good == 1, "monotonic", is_monotonic,
                             "first_differing", value_at(q, b.first_differing), "tried", tried));
    return b;
}

/* A value that differs in another way was not among the scenario's, so nothing has audited it. */
static void look_for_bugs(search *q, int step, const dc_findings *known)
{
    json_t *result = q->c.runner->result;
    move(q, &q->c.runs[1], step);
    dc_trial *trial = q->c.runner->inputs->model ? dc_case_try(&q->c, DC_TO_CLASSIFY) : NULL;
    for (int i = 0; trial && i < trial->findings.n; i++) {
        dc_symptom symptom = dc_symptom_of(trial->findings.at[i]);
        bool is_new = symptom.class == DC_BUG;
        for (int j = 0; j < known->n; j++)
            is_new &= !dc_same_symptom(dc_symptom_of(known->at[j]), symptom);
        if (!is_new) continue;
        json_array_append_new(dc_json_at(result, "findings"),
                              dc_finding_to_json(trial->findings.at[i]));
        dc_result_note(result,
                       "the search for a threshold met a bug at %s; add that value to follow it up",
                       trial->scenario->matrix.runs.at[1].id);
    }
    dc_trial_free(trial);
}

/* False if there is nothing to search. */
static bool lay_out(search *q)
{
    const dc_case *c = &q->c;
    if (!c->axis || !dc_setting_is_ordered(dc_setting_find(c->axis)) || c->finding->guilty == 3)
        return false;
    q->is_integral = true;
    q->good = read_value(&q->is_integral, c, 0);
    q->bad = read_value(&q->is_integral, c, 1);
    double distance = fabs(q->bad - q->good);
    if (!(distance > 0 && distance < INT32_MAX)) return false;
    q->stride =
        copysign(q->is_integral ? 1 : pow(10, floor(log10(distance) + 1e-9) - 2), q->bad - q->good);
    q->n_steps = (int)ceil(distance / fabs(q->stride) - 1e-6);
    return true;
}

void dc_find_threshold(dc_case *c, dc_document *document, const dc_findings *known)
{
    search q = { *c, document };
    if (!lay_out(&q)) return;
    DC_PUSH(q.tried, (point){ 0, false }); /* the scenario's own runs showed these two */
    DC_PUSH(q.tried, (point){ q.n_steps, true, true });
    int bad, earlier = q.n_steps;
    do {
        bad = bisect(&q, 0, earlier);
        earlier = scan(&q, 0, bad, true);
    } while (earlier != bad && !q.failed);
    scan(&q, bad, q.n_steps, false);
    boundary b = describe(&q);
    if (b.first_differing != b.bad) look_for_bugs(&q, b.first_differing, known);
    if (b.bad != q.n_steps) move(&q, &c->runs[1], b.bad);
    if (dc_finding_class(c->finding) == DC_BUG && b.good) move(&q, &c->runs[0], b.good);
    free(q.tried.at);
}
