#include "harness/check/shards.h"

#include "base/version.h"
#include "harness/compare/outputs.h"
#include "harness/mismatch/summary.h"
#include "harness/result/result.h"
#include "harness/result/verdict.h"

#include <string.h>

enum { MAX_SHARDS = 10000 };

dc_status dc_shard_parse(json_t **shard, const char *text, dc_error *err)
{
    char *rest;
    long index = strtol(text, &rest, 10), n = *rest == '/' ? strtol(rest + 1, &rest, 10) : 0;
    if (*rest || index < 1 || index > n || n > MAX_SHARDS)
        return dc_fail(err, "--shard must be I/N, with I from 1 to N, such as 2/4");
    *shard = json_pack("{si si}", "index", (int)index, "of", (int)n);
    return DC_OK;
}

void dc_shard_begin(json_t *shard, dc_scenario *scenario, const dc_inputs *inputs)
{
    json_t *ids = json_array(), *all = json_pack("[sso]", DC_VERSION, inputs->model_hash.hex,
                                                 dc_node_to_json(scenario->root));
    for (const dc_prompt *p = inputs->prompts.at; p < inputs->prompts.at + inputs->prompts.n; p++)
        json_array_append_new(all, p->given ? json_incref(p->given)
                                            : dc_json_from_ints(p->ids.at, p->ids.n));
    for (int i = 0; i < scenario->matrix.runs.n; i++)
        json_array_append_new(ids, json_string(scenario->matrix.runs.at[i].id));
    char *text = json_dumps(all, JSON_COMPACT);
    dc_hash hash = dc_sha256(text, strlen(text));
    dc_json_extend(shard, json_pack("{ss so}", "check_sha256", hash.hex, "runs", ids));
    dc_matrix_keep_shard(&scenario->matrix, dc_json_int(shard, "index") - 1,
                         dc_json_int(shard, "of"));
    free(text);
    json_decref(all);
}

static dc_status check_complete(const json_t *shards, dc_error *err)
{
    const json_t *first = json_array_get(shards, 0), *shard;
    const char *name = dc_json_string(first, "scenario");
    int n = dc_json_int(first, "shard.of");
    bool is_there[MAX_SHARDS + 1] = { 0 };
    size_t i;
    json_array_foreach (shards, i, shard) {
        int index = dc_json_int(shard, "shard.index");
        if (dc_json_int(shard, "shard.of") != n || index < 1 || index > n || n > MAX_SHARDS ||
            !json_equal(dc_json_at(shard, "shard.check_sha256"),
                        dc_json_at(first, "shard.check_sha256")))
            return dc_fail(err,
                           "%s: shard %d/%d belongs to another check than shard %d/%d: its "
                           "scenario, model, prompts or detcheck differ",
                           name, index, dc_json_int(shard, "shard.of"),
                           dc_json_int(first, "shard.index"), n);
        if (!json_is_array(dc_json_at(shard, "errors")) ||
            !json_is_object(dc_json_at(shard, "expect.wanted")))
            return dc_fail(err, "%s: the result of shard %d/%d is damaged", name, index, n);
        const json_t *commits[] = { dc_json_at(first, "environment.commit"),
                                    dc_json_at(shard, "environment.commit") };
        if (commits[0] && commits[1] && !json_equal(commits[0], commits[1]))
            return dc_fail(
                err,
                "%s: shard %d/%d comes from another commit than shard %d/%d, perhaps from an "
                "earlier night",
                name, index, n, dc_json_int(first, "shard.index"), n);
        if (is_there[index]) return dc_fail(err, "%s: shard %d/%d is there twice", name, index, n);
        is_there[index] = true;
    }
    for (int index = 1; index <= n; index++)
        if (!is_there[index]) return dc_fail(err, "%s: shard %d/%d is missing", name, index, n);
    return DC_OK;
}

static void add_unless_there(json_t *list, const json_t *more, const char *key)
{
    size_t i, j;
    json_t *item, *known;
    json_array_foreach (more, i, item) {
        bool is_new = true;
        json_array_foreach (list, j, known)
            is_new &= !json_equal(key ? dc_json_at(known, key) : known,
                                  key ? dc_json_at(item, key) : item);
        if (is_new) json_array_append(list, item);
    }
}

typedef struct {
    json_t *result;
    json_t *runs;     /* by id */
    json_t *findings; /* by the id of their run */
} merger;

static void file_finding(merger *m, json_t *finding)
{
    const char *run = dc_json_string(finding, "run");
    if (!json_object_get(m->findings, run)) json_object_set_new(m->findings, run, json_array());
    json_array_append_new(json_object_get(m->findings, run), finding);
}

static int level_of(const json_t *result)
{
    return DC_MAX(dc_name_index(dc_compare_names, dc_json_string(result, "compared")), 0);
}

/* A run that several shards needed has been restarted, on other machines too. */
static void compare_twins(merger *m, const json_t *known, const json_t *twin)
{
    dc_compare compare = { level_of(m->result), dc_json_number(m->result, "tolerance") };
    compare.is_given = compare.on > DC_ON_LOGPROBS || compare.tolerance > 0;
    dc_rule rule = { compare };
    const char *id = dc_json_string(known, "id");
    dc_outputs a = dc_outputs_read(dc_json_at(known, "requests")),
               b = dc_outputs_read(dc_json_at(twin, "requests"));
    for (int i = 0; i < DC_MIN(a.n, b.n); i++) {
        if (!dc_outputs_differ(&rule, &a.at[i], &b.at[i])) continue;
        dc_output_id output = { id, .prompt = i };
        dc_finding *f = dc_finding_new(DC_FOUND_DIFFERENCE, "restarts", output, output);
        dc_outputs_describe(f, &rule, &a.at[i], &b.at[i]);
        dc_finding_lacks(f, "it gave other outputs in two shards, whose tensors were not kept");
        file_finding(m, dc_finding_to_json(f));
        dc_finding_free(f);
        break;
    }
    dc_outputs_release(&a);
    dc_outputs_release(&b);
}

static void add_shard(merger *m, const json_t *shard)
{
    static const char *const lists[] = { "errors", "notes", "coverage.switched_off" };
    size_t i;
    json_t *item;
    json_array_foreach (dc_json_at(shard, "runs"), i, item) {
        const json_t *known = json_object_get(m->runs, dc_json_string(item, "id"));
        if (known) compare_twins(m, known, item);
        if (!known) json_object_set_new(m->runs, dc_json_string(item, "id"), json_deep_copy(item));
    }
    json_array_foreach (dc_json_at(shard, "findings"), i, item)
        file_finding(m, json_deep_copy(item));
    if (level_of(shard) > level_of(m->result))
        json_object_set(m->result, "compared", dc_json_at(shard, "compared"));
    dc_gap_keep_worse(m->result, dc_json_at(shard, "mismatch"));
    for (int l = 0; l < DC_COUNT(lists); l++)
        add_unless_there(dc_json_at(m->result, lists[l]), dc_json_at(shard, lists[l]), NULL);
    add_unless_there(dc_json_at(m->result, "controls"), dc_json_at(shard, "controls"), "run");
    if (dc_streq(dc_json_string(m->result, "golden.status"), "match"))
        json_object_set(m->result, "golden", dc_json_at(shard, "golden"));
    json_object_set_new(
        m->result, "seconds",
        json_real(fmax(dc_json_number(m->result, "seconds"), dc_json_number(shard, "seconds"))));
}

static bool is_within_one_run(const json_t *finding)
{
    return dc_streq(dc_json_string(finding, "axis"), "restarts") ||
           dc_streq(dc_json_string(finding, "axis"), "repeats");
}

static const char *baseline_of(const merger *m, const char *id)
{
    for (size_t n = json_object_size(m->runs);
         n > 0 && dc_json_at(json_object_get(m->runs, id), "against"); n--)
        id = dc_json_string(json_object_get(m->runs, id), "against");
    return id;
}

static void add_finding(merger *m, json_t *findings, json_t *finding)
{
    size_t i;
    json_t *known;
    json_array_foreach (findings, i, known) {
        if (!dc_streq(baseline_of(m, dc_json_string(known, "run")),
                      baseline_of(m, dc_json_string(finding, "run"))))
            continue;
        bool tells_less = !dc_json_at(finding, "tensor") && is_within_one_run(finding) &&
                          is_within_one_run(known);
        if (!tells_less && !dc_same_symptom(dc_symptom_read(known), dc_symptom_read(finding)))
            continue;
        if (!tells_less)
            add_unless_there(dc_json_at(known, "runs"), dc_json_at(finding, "runs"), NULL);
        return;
    }
    json_array_append(findings, finding);
}

/* As in one check, no axis is blamed for a difference from a run that cannot repeat itself. */
static json_t *drop_inconclusive(merger *m, json_t *findings)
{
    json_t *kept = json_array(), *finding, *other, *id;
    size_t i, j;
    json_array_foreach (findings, i, finding) {
        bool is_void = false;
        json_array_foreach (findings, j, other)
            is_void |= is_within_one_run(other) &&
                       dc_setting_find(dc_json_string(finding, "axis")) &&
                       json_equal(dc_json_at(other, "against"), dc_json_at(finding, "against"));
        json_array_foreach (dc_json_at(finding, "runs"), j, id)
            if (is_void && json_is_string(id))
                json_object_set_new(json_object_get(m->runs, json_string_value(id)), "status",
                                    json_string("inconclusive"));
        if (!is_void) json_array_append(kept, finding);
    }
    json_decref(findings);
    return kept;
}

/* In the order of the whole matrix, with any controls last. Findings that say more come first. */
static void assemble(merger *m, const json_t *planned)
{
    json_t *ordered = json_object(), *runs = json_array(), *findings = json_array(), *item,
           *finding;
    size_t i;
    const char *id;
    json_array_foreach (planned, i, item)
        if (json_is_string(item))
            json_object_set(ordered, json_string_value(item),
                            json_object_get(m->runs, json_string_value(item)));
    if (json_object_size(ordered) < json_array_size(planned))
        json_array_append_new(dc_json_at(m->result, "errors"),
                              json_string("some runs are in no shard"));
    json_object_update_missing(ordered, m->runs);
    for (int is_vague = 0; is_vague < 2; is_vague++)
        json_object_foreach (ordered, id, item)
            json_array_foreach (json_object_get(m->findings, id), i, finding)
                if (dc_streq(dc_json_string(finding, "axis"), "restarts") *
                        dc_streq(dc_json_string(finding, "against"), id) ==
                    is_vague)
                    add_finding(m, findings, finding);
    json_object_del(m->result, "audit");
    json_object_del(m->result, "detection");
    dc_json_extend(dc_json_at(m->result, "coverage"),
                   json_pack("{si si si}", "outputs", 0, "tokens", 0, "rows", 0));
    dc_json_extend(m->result, json_pack("{si so so}", "comparisons", 0, "runs", runs, "findings",
                                        drop_inconclusive(m, findings)));
    json_object_foreach (ordered, id, item) {
        json_array_append(runs, item);
        dc_result_total_run(m->result, item);
    }
    json_decref(ordered);
}

static json_t *merge(const json_t *shards)
{
    const json_t *first = json_array_get(shards, 0), *shard;
    merger m = { json_deep_copy(first), json_object(), json_object() };
    size_t i;
    for (size_t index = 1; index <= json_array_size(shards); index++)
        json_array_foreach (shards, i, shard)
            if ((size_t)dc_json_int(shard, "shard.index") == index) add_shard(&m, shard);
    assemble(&m, dc_json_at(first, "shard.runs"));
    json_object_del(m.result, "shard");
    json_object_set_new(m.result, "shards", json_integer((json_int_t)json_array_size(shards)));
    dc_verdict_settle(m.result, dc_json_at(first, "expect.wanted"));
    json_decref(m.runs);
    json_decref(m.findings);
    return m.result;
}

dc_status dc_shards_merge(json_t **merged, const json_t *results, dc_error *err)
{
    json_t *by_name = json_object(), *result, *shards;
    size_t i;
    const char *name;
    *merged = json_array();
    json_array_foreach (results, i, result) {
        name = dc_json_string(result, "scenario");
        if (dc_json_at(result, "shard") && !json_object_get(by_name, name))
            json_object_set_new(by_name, name, json_array());
        json_array_append(dc_json_at(result, "shard") ? json_object_get(by_name, name) : *merged,
                          result);
    }
    dc_status st = DC_OK;
    json_object_foreach (by_name, name, shards) {
        if (st == DC_OK) st = check_complete(shards, err);
        if (st == DC_OK) json_array_append_new(*merged, merge(shards));
    }
    json_decref(by_name);
    return st;
}
