#include "harness/check/mismatch.h"

#include "base/clock.h"
#include "base/file.h"
#include "harness/check/diff.h"
#include "harness/mismatch/dump.h"
#include "harness/mismatch/pairing.h"
#include "harness/result/verdict.h"
#include "harness/scenario/emit.h"

void dc_mismatch_explain(dc_finding *f, const json_t *summary)
{
    f->facts.is_in_sampler |= dc_gap_is_in_sampler(summary);
    dc_finding_add(f, "temperature", json_incref(dc_gap_temperature(summary)));
    dc_finding_add(f, "mismatch", dc_gap_brief(summary));
}

dc_finding *dc_mismatch_finding(const json_t *summary, const char *axis, const char *against,
                                const char *run)
{
    const json_t *worst = json_array_get(dc_json_at(summary, "worst"), 0);
    int prompt = dc_json_int(worst, "sequence");
    dc_finding *f =
        dc_finding_new(DC_FOUND_DIFFERENCE, axis, (dc_output_id){ against, .prompt = prompt },
                       (dc_output_id){ run, .prompt = prompt });
    f->kind = DC_FOUND_MISMATCH;
    if (dc_json_at(worst, "position")) f->place.position = dc_json_int(worst, "position");
    dc_mismatch_explain(f, summary);
    dc_finding_add(f, "excused", json_boolean(dc_json_bool(summary, "passes")));
    return f;
}

typedef struct {
    const dc_mismatch_options *options;
    json_t *result;
    dc_fields fields;
    dc_rollouts sets[2]; /* in the end, the first has both sides */
    const char *paired_by;
    dc_scorer scorer;
    dc_fit_rows rows;
} mismatch;

/* A file of probabilities, or of losses, would otherwise be reported as one huge gap, and one of
 * zeros that stand in for logprobs would equal another. */
static dc_status check_side(const dc_rollouts *set, int side, const char *path, dc_error *err)
{
    bool has_any = false, has_negative = false;
    for (const dc_rollout *r = set->at; r < set->at + set->n; r++) {
        for (int i = 0; r->logprobs[side] && i < r->n; i++) {
            double logprob = r->logprobs[side][i];
            if (!dc_rollout_counts(r, i)) continue;
            if (logprob == DC_NO_LOGPROB)
                return dc_fail(err,
                               "%s: the %s's logprob %d is null in row %d of the rollouts, and no "
                               "mask leaves it out",
                               path, dc_side_names[side], i, r->line);
            has_any |= !isnan(logprob);
            has_negative |= logprob < 0;
        }
    }
    if (has_negative || !has_any) return DC_OK;
    return dc_fail(err, "%s: none of the %s's values is negative, so they are not logprobs", path,
                   dc_side_names[side]);
}

/* The length of a run of one whole number, on both sides, that goes from `first` by `step`. A
 * certain token has a logprob of 0 too, so that is padding only if it `may_be_zero`. */
static int count_padding(const dc_rollout *r, int first, int step, bool may_be_zero)
{
    double value = r->logprobs[DC_SAMPLER][first];
    int n = 0;
    for (int i = first; n < r->n && dc_rollout_has_gap(r, i); i += step, n++)
        if (r->logprobs[DC_SAMPLER][i] != value || r->logprobs[DC_TRAINER][i] != value) break;
    return n > 1 && value == floor(value) && (value != 0 || may_be_zero) ? n : 0;
}

/* Padding that no mask leaves out has no gap, so enough of it brings any mean within its limit. */
static dc_status check_padding(const mismatch *m, dc_error *err)
{
    long long n_tokens = 0, n_padding = 0;
    bool differs = false;
    EACH_GAP (r, i, m->sets) {
        n_tokens++;
        differs |= dc_rollout_gap(r, i) != 0;
    }
    bool may_be_zero = differs && !m->fields.has_mask;
    for (const dc_rollout *r = m->sets->at; r < m->sets->at + m->sets->n; r++)
        if (r->n)
            n_padding += DC_MIN(r->n, count_padding(r, 0, 1, may_be_zero) +
                                          count_padding(r, r->n - 1, -1, may_be_zero));
    if (!n_padding || 20 * n_padding < n_tokens || dc_fields_count_all(&m->fields)) return DC_OK;
    return dc_fail(err,
                   "%s: %lld of %lld tokens look like padding: at an end of a rollout, both sides "
                   "repeat one whole number. Give a mask that is 0 there, or count them with "
                   "--field mask=",
                   m->options->paths[0], n_padding, n_tokens);
}

/* Nothing tells a copy from two engines that agree to the bit, so this is no error. */
static void note_copies(const mismatch *m)
{
    enum { BEYOND_CHANCE = 8 };
    int n_equal = 0;
    for (const dc_rollout *r = m->sets->at; r < m->sets->at + m->sets->n; r++) {
        int n_uncertain = 0;
        bool is_equal = true;
        for (int i = 0; i < r->n; i++) {
            if (!dc_rollout_counts(r, i)) continue;
            is_equal &= dc_rollout_gap(r, i) == 0;
            n_uncertain += r->logprobs[DC_SAMPLER][i] < 0;
        }
        n_equal += is_equal && n_uncertain >= BEYOND_CHANCE;
    }
    if (n_equal && !dc_json_at(m->result, "model.side"))
        dc_result_note(m->result,
                       "%d of the %d rollouts have no gap at all. That shows nothing if one side "
                       "was copied from the other, as a trainer that reuses the sampler's logprobs "
                       "does",
                       n_equal, m->sets->n);
}

static dc_status pair_files(mismatch *m, dc_error *err)
{
    const char *const *paths = m->options->paths;
    for (int side = 0; side < 2; side++)
        if (m->sets[side].n && !m->sets[side].at[0].logprobs[side])
            return dc_fail(err,
                           "%s has only the %s's logprobs; give the rollouts first, and then the "
                           "trainer's file",
                           paths[side], dc_side_names[!side]);
    dc_pairing pairing;
    DC_TRY(dc_rollouts_pair(&pairing, m->sets, err));
    dc_rollouts_release(&m->sets[DC_TRAINER]);
    m->paired_by = pairing.by;
    if (!m->sets[0].n)
        return dc_fail(err, "no rollout of %s has the %s of one in %s", paths[0], pairing.by,
                       paths[1]);
    if (dc_streq(pairing.by, "order"))
        dc_result_note(
            m->result,
            "the rollouts were paired by their order, for lack of ids or tokens in both files");
    for (int side = 0; side < 2; side++)
        if (pairing.n_alone[side])
            dc_result_error(
                m->result, "%s has no partner, by %s, for %d rollout%s of %s, the first in row %d",
                paths[!side], pairing.by, pairing.n_alone[side], dc_plural(pairing.n_alone[side]),
                paths[side], pairing.first_alone[side]);
    return DC_OK;
}

static dc_status read_files(mismatch *m, dc_error *err)
{
    const dc_mismatch_options *o = m->options;
    for (int side = 0; side < 2 && o->paths[side]; side++)
        DC_TRY(dc_dump_read(
            &m->sets[side],
            &(dc_dump){ o->paths[side], side, !o->paths[1], &m->fields, o->progress }, err));
    DC_TRY(dc_fields_check_met(&m->fields, err));
    if (o->paths[1]) DC_TRY(pair_files(m, err));
    if (dc_streq(m->fields.used[0], m->fields.used[1]) &&
        (!o->paths[1] || dc_path_is_same(o->paths[0], o->paths[1])))
        return dc_fail(err, "%s: '%s' would be compared with itself", o->paths[0],
                       m->fields.used[0]);
    for (int side = 0; side < 2; side++)
        DC_TRY(check_side(m->sets, side, o->paths[o->paths[1] ? side : 0], err));
    for (int i = 0; i < m->sets->n; i++)
        if (m->sets->at[i].n) return DC_OK;
    return dc_fail(err, "%s: every token is masked or missing, so there is nothing to compare",
                   o->paths[0]);
}

static dc_status score(mismatch *m, dc_error *err)
{
    const dc_rollout *first = m->sets->at;
    int missing = !first->logprobs[DC_TRAINER]   ? DC_TRAINER
                  : !first->logprobs[DC_SAMPLER] ? DC_SAMPLER
                                                 : -1;
    if (!m->options->model)
        return missing < 0
                   ? DC_OK
                   : dc_fail(err,
                             "%s has only the %s's logprobs. Give a second file, name the other "
                             "field with --field %s=NAME, or score it with --model",
                             m->options->paths[0], dc_side_names[!missing], dc_side_names[missing]);
    DC_TRY(dc_scorer_open(&m->scorer, err));
    if (missing >= 0) DC_TRY(dc_scorer_score(&m->scorer, m->sets, missing, err));
    json_object_set_new(dc_json_at(m->result, "model"), "side",
                        dc_json_from_string(missing < 0 ? NULL : dc_side_names[missing]));
    return dc_scorer_sample(&m->rows, &m->scorer, m->sets, err);
}

static void name_model(json_t *scenario, const dc_scorer *s)
{
    char *name = dc_path_is_folder(s->model) ? dc_path_absolute(s->model) : dc_strdup(s->model);
    const char *dtype = s->dtype < 0 ? NULL : dc_dtype_names[s->dtype];
    dc_json_extend(scenario, s->kind == DC_ENGINE_SCORER
                                 ? json_pack("{so s{ss ss}}", "model", dc_json_from_string(name),
                                             "engine", "dtype", dtype, "numerics", "tuned")
                                 : json_pack("{s{so ss*}}", "torch", "model",
                                             dc_json_from_string(name), "dtype", dtype));
    free(name);
}

/* Its prompt is all that came before the worst token. Our engine can feed that one token at a time,
 * as the sampler computed it. */
static dc_status write_scenario(dc_finding *f, const mismatch *m, const json_t *worst,
                                dc_error *err)
{
    enum { N_GENERATED = 8 };
    const dc_rollout *r = &m->sets->at[dc_json_int(worst, "sequence")];
    int n_ids = dc_json_int(worst, "position"), index = dc_json_int(worst, "index");
    if (!n_ids) {
        dc_finding_lacks(
            f, "no scenario was written: the worst rollout lacks its prompt's ids. If the file has "
               "them, name them with --field tokens=NAME or --field prompt_ids=NAME");
        return DC_OK;
    }
    json_t *scenario = json_pack("{ss}", "name", "worst"),
           *vary = json_pack("{sb s[ii]}", "decode_vs_prefill", true, "batch", 1, 4);
    if (m->options->model) name_model(scenario, &m->scorer);
    if (dc_json_at(scenario, "engine"))
        json_object_set_new(vary, "prefill_chunk", json_pack("[si]", "whole", 1));
    dc_json_extend(scenario, json_pack("{s[{so}] s{si sb} so}", "prompts", "ids",
                                       dc_json_from_ints(r->tokens.at, n_ids), "generate",
                                       "max_tokens", DC_MIN(DC_MAX(r->n - index, 2), N_GENERATED),
                                       "ignore_eos", true, "vary", vary));
    dc_text text = { 0 };
    dc_text_printf(
        &text, "# The rollout of row %d, up to its token %d, which has the largest gap.\n%s",
        r->line, index,
        m->options->model ? ""
                          : "# Add your model or server, or run it with --set torch.model=NAME.\n");
    dc_yaml_emit(&text, scenario);
    char *path = dc_path_resolve(m->options->folder, "worst.yaml");
    dc_status st = dc_file_write(path, text.bytes, text.size, err);
    dc_finding_add(f, "repro",
                   json_pack("{ss sb si si sb sb}", "file", "worst.yaml", "verified", false,
                             "prompts", 1, "prompt_tokens", n_ids, "needs_model",
                             !m->options->model, "builtin",
                             dc_json_at(scenario, "engine") != NULL));
    free(path);
    free(text.bytes);
    json_decref(scenario);
    return st;
}

static dc_status judge(mismatch *m, dc_error *err)
{
    const dc_mismatch_options *o = m->options;
    json_t *summary = dc_gap_summarize(
        &(dc_gap){ m->sets, &o->limits, &m->rows, m->scorer.dtype, m->scorer.inputs.tokenizer,
                   .model_is_neutral = !dc_json_at(m->result, "model.side") });
    dc_json_extend(summary, json_pack("{s[oo] ss?}", "files", dc_json_from_string(o->paths[0]),
                                      dc_json_from_string(o->paths[1]), "paired_by", m->paired_by));
    json_object_set_new(summary, "fields",
                        json_pack("[oo]", dc_json_from_string(m->fields.used[0]),
                                  dc_json_from_string(m->fields.used[1])));
    json_object_set_new(dc_json_at(summary, "noise"), "assumed", json_boolean(o->dtype < 0));
    json_object_set_new(m->result, "mismatch", summary);
    dc_result_count(
        m->result, NULL,
        (dc_coverage){ dc_json_long(summary, "sequences"), dc_json_long(summary, "tokens") });
    note_copies(m);
    if (!dc_json_long(summary, "differing")) return DC_OK;
    if (dc_scorer_spell(&m->scorer, dc_json_at(summary, "worst"), err) != DC_OK)
        dc_result_note(m->result, "tokens have no text: %s", err->message);
    dc_finding *f = dc_mismatch_finding(summary, "mismatch", "rollout", "trainer");
    dc_status st = write_scenario(f, m, json_array_get(dc_json_at(summary, "worst"), 0), err);
    dc_diff_report(m->result, f);
    return st;
}

dc_status dc_mismatch(json_t **result, const dc_mismatch_options *o, dc_error *err)
{
    double start = dc_seconds();
    mismatch m = { o, dc_result_blank("mismatch", o->command, (dc_compare){ DC_ON_LOGPROBS }),
                   o->fields };
    m.scorer = (dc_scorer){ o->model, o->scorer, o->dtype, o->folder, o->progress, m.result };
    dc_status st = read_files(&m, err);
    if (st == DC_OK) st = score(&m, err);
    if (st == DC_OK) st = check_padding(&m, err);
    if (st == DC_OK) st = judge(&m, err);
    dc_diff_settle(m.result, start);
    if (dc_json_int(m.result, "exit_status") == DC_EXIT_FAILED)
        json_object_set_new(dc_json_at(m.result, "expect"), "reason",
                            json_string(o->limits.given ? "the gap is not within the limits"
                                                        : "without --limit, any difference fails"));
    *result = st == DC_OK ? json_incref(m.result) : NULL;
    dc_progress_show(o->progress, NULL, 1);
    dc_fit_rows_release(&m.rows);
    dc_scorer_close(&m.scorer);
    dc_rollouts_release(&m.sets[DC_SAMPLER]);
    dc_rollouts_release(&m.sets[DC_TRAINER]);
    json_decref(m.result);
    return st;
}
