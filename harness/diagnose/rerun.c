#include "harness/diagnose/rerun.h"

#include "harness/diagnose/judge.h"
#include "harness/diagnose/replay.h"

/* Between logprobs in fp32. Rounding leaves about a thousandth of it. */
static const double LARGE_GAP = 0.01;

static const unsigned ALL_OPS = ~0U;

/* With `pins` of ALL_OPS, runs all round as their baseline does, so nothing that rounding decides
 * is left to differ. A tuning file holds tactics for one dtype, and means nothing without tuned
 * matmuls. */
static dc_run *variant_of(dc_runner *r, dc_run *run, dc_run_role role, unsigned pins)
{
    if (!run) return NULL;
    dc_run **variant = role == DC_PINNED ? &run->pinned : &run->widened;
    while (*variant && (*variant)->pins != pins)
        variant = &(*variant)->sibling;
    if (*variant) return *variant;
    dc_run *v = *variant = dc_runner_add_like(r, run, role);
    v->pins = pins;
    v->against = variant_of(r, run->against, role, pins);
    v->scored = variant_of(r, run->scored, role, pins);
    dc_engine_settings *e = &v->settings.engine;
    v->settings.tuning = (dc_tuning_files){ .clock = run->settings.tuning.clock };
    if (role == DC_WIDENED) {
        v->settings.torch.widen = true;
        v->restarts = run->role == DC_CONTROL;
        e->dtype = DC_FP32;
        e->tensor_cores = DC_NO_TENSOR_CORES;
        e->tensor_core_attention = e->has_fp8_cache = false;
        e->keeps_activations = true;
        return v;
    }
    e->pin |= pins;
    if (pins != ALL_OPS) return v;
    const dc_engine_settings *model = v->against ? &v->against->settings.engine : e;
    e->dtype = model->dtype;
    e->tensor_cores = model->tensor_cores;
    e->tensor_core_attention = model->tensor_core_attention;
    e->has_fp8_cache = model->has_fp8_cache;
    e->keeps_activations = model->keeps_activations;
    e->tuned = e->autotune = false;
    e->pin = 0;
    e->matmul = DC_MATMUL_AUTO;
    v->settings.tuning.clock = 0;
    return v;
}

/* `leader`, unless NULL, is the run whose tokens it is to follow. */
static dc_status make(dc_runner *r, dc_run *run, int n_passes, const dc_run *leader, dc_error *err)
{
    if (!run || dc_runner_n_passes(r, run) >= n_passes) return DC_OK;
    if (!dc_runner_has_time(r)) return dc_fail(err, "the time budget ran out");
    if (!dc_inputs_fit_in_memory(r->inputs, &run->settings.engine))
        return dc_fail(err, "the weights do not fit in memory");
    DC_TRY(make(r, run->scored, 1, leader, err));
    dc_job job = dc_runner_job(r, run, n_passes);
    job.audit.ops = run->role == DC_WIDENED && r->inputs->model ? ~0U : 0;
    for (int i = 0; leader && !run->scored && i < job.requests.n; i++)
        job.requests.at[i].forced = dc_ints_copy(&dc_runner_output(r, leader, 0, i)->ids);
    run->audited = run->latest_replay = NULL;
    if (run->role == DC_PINNED && run->pins != ALL_OPS) dc_runner_offer(r, run, &job);
    return dc_runner_launch(r, run, &job, run->role == DC_PINNED ? "pinning" : "widening", err);
}

void dc_rerun_mark(dc_finding *f, const dc_run *run)
{
    if (run->role >= DC_PINNED)
        dc_finding_add(f, "uncovered_by",
                       json_string(run->role == DC_PINNED ? "pinning" : "widening"));
}

static bool has_violation(const dc_run *run)
{
    return run->audited && dc_first_violation(run->audited->outcome.audit, ~0U) >= 0;
}

static bool is_large(const dc_finding *in_fp32)
{
    return in_fp32->max_gap > LARGE_GAP || in_fp32->tokens_part;
}

/* A difference that fp32 does not make small may be from a row that a sampled audit passed over. */
static dc_status audit_in_full(dc_runner *r, dc_run *run, dc_error *err)
{
    if (has_violation(run) || dc_share_judged(run->audited->outcome.audit, ~0U) == 1) return DC_OK;
    dc_run *closer = dc_replay_closer(r, run, ~0U, 1);
    if (closer) run->audited = closer;
    return closer ? DC_OK
                  : dc_fail(err,
                            "the difference stays large, and there was no time to check every row");
}

/* *left is what rounding cannot explain in that variant of the finding's runs, judged; or NULL.
 * Where *pins leave a difference that is no plain bug, they become ALL_OPS. */
static dc_status rerun(dc_finding **left, dc_runner *r, const dc_finding *f, dc_run_role role,
                       unsigned *pins, dc_error *err)
{
    dc_run *own = dc_runner_run_of(r, f, DC_RUN), *run = variant_of(r, own, role, *pins),
           *against = variant_of(r, dc_runner_run_of(r, f, DC_AGAINST), role, *pins);
    bool takes_all = role == DC_PINNED && dc_streq(f->axis, "repeats");
    *left = NULL;
    DC_TRY(
        make(r, run, takes_all ? dc_runner_n_passes(r, own) : f->ids[DC_RUN].pass + 1, NULL, err));
    DC_TRY(make(r, against, 1, NULL, err));
    dc_finding *found = dc_runner_compare(r, against, run, f->axis);
    if (!found) return DC_OK;
    if (role == DC_WIDENED && is_large(found) &&
        (audit_in_full(r, run, err) != DC_OK ||
         (!has_violation(run) && audit_in_full(r, against, err) != DC_OK))) {
        dc_finding_lacks(found, "even in fp32 %s", err->message);
        *left = found;
        return DC_OK;
    }
    bool is_suspect =
        role == DC_PINNED
            ? !found->is_hidden || dc_finding_class(found) != DC_SAMPLING
            : has_violation(run) || has_violation(against) || dc_finding_class(found) == DC_BUG;
    if (is_suspect && role == DC_PINNED && *pins != ALL_OPS && dc_finding_class(found) != DC_BUG) {
        dc_finding_free(found);
        *pins = ALL_OPS;
        return rerun(left, r, f, role, pins, err);
    }
    if (is_suspect) found = dc_judge(r, found);
    if (is_suspect && (role == DC_PINNED || dc_finding_class(found) == DC_BUG))
        *left = found;
    else
        dc_finding_free(found);
    return DC_OK;
}

dc_status dc_rerun_widened(dc_finding **left, dc_runner *r, const dc_finding *f, dc_error *err)
{
    dc_run *first = dc_runner_run_of(r, f, DC_AGAINST),
           *against = variant_of(r, first, DC_WIDENED, 0),
           *run = variant_of(r, dc_runner_run_of(r, f, DC_RUN), DC_WIDENED, 0);

    /* Only a last pass can be forced, and a prompt that is cut otherwise has another output. */
    bool follows = r->target->can.force && !f->ids[DC_RUN].pass && !dc_streq(f->axis, "length") &&
                   !dc_streq(f->axis, "copies");

    /* In this order, so that a run which restarts does not share its process with the other. */
    if (against != run) DC_TRY(make(r, against, 1, follows ? first : NULL, err));
    DC_TRY(make(r, run, f->ids[DC_RUN].pass + 1, follows ? first : NULL, err));
    *left = dc_runner_compare(r, against, run, f->axis);
    return DC_OK;
}

dc_finding *dc_rerun_replace(const dc_runner *r, dc_finding *f, dc_finding *left)
{
    dc_finding_set_aside(f);
    json_object_set(left->details, "first_difference", dc_json_at(f->details, "first_difference"));
    dc_rerun_mark(left, dc_runner_run_of(r, left, DC_RUN));
    static const char *const of_outputs[] = { "token", "texts", "logprobs", "lengths" };
    for (int i = 0; left->facts.survives_widening && i < DC_COUNT(of_outputs); i++) {
        json_object_del(left->details, of_outputs[i]); /* those were forced */
        if (left->ids[DC_RUN].prompt == f->ids[DC_RUN].prompt)
            json_object_set(left->details, of_outputs[i],
                            json_object_get(f->details, of_outputs[i]));
    }
    left->is_hidden = f->is_hidden;
    left->n_restarts = f->n_restarts;
    dc_finding_free(f);
    return left;
}

static void survey_plans(const dc_runner *r, dc_finding *f)
{
    for (int prompt = 0; prompt < r->inputs->prompts.n; prompt++) {
        dc_side a = dc_runner_side(r, dc_runner_run_of(r, f, DC_AGAINST), 0, prompt),
                b = dc_runner_side(r, dc_runner_run_of(r, f, DC_RUN), 0, prompt);
        dc_plans_survey(f->tokens_to_other_plans, &a.track, &b.track);
    }
}

/* The ops whose plans differ, which are the likeliest fix. All others then keep the kernels that
 * showed the finding. Pins do not undo another dtype, tactics, or what is on no axis. */
static unsigned first_pins(const dc_finding *f, const dc_run *against, const dc_run *run)
{
    const dc_engine_settings *a = &against->settings.engine, *b = &run->settings.engine;
    if (!dc_setting_find(f->axis) || a->dtype != b->dtype || a->tensor_cores != b->tensor_cores ||
        a->tensor_core_attention != b->tensor_core_attention ||
        a->has_fp8_cache != b->has_fp8_cache || a->keeps_activations != b->keeps_activations ||
        against->outcome.tuning || run->outcome.tuning)
        return ALL_OPS;
    unsigned ops = 0;
    for (int op = 0; op < DC_N_OPS; op++)
        ops |= (unsigned)(f->tokens_to_other_plans[op] || op == f->place.op) << op;
    return ops & DC_PINNABLE_OPS ? ops & DC_PINNABLE_OPS : ALL_OPS;
}

dc_finding *dc_rerun_to_account(dc_runner *r, dc_finding *f)
{
    const dc_run *against = dc_runner_run_of(r, f, DC_AGAINST),
                 *run = dc_runner_run_of(r, f, DC_RUN);
    if (run->role >= DC_PINNED || !r->target->can.pin) {
        dc_finding_lacks(f, "its first row is within the rounding bound, but no pin removes it");
        return f;
    }
    survey_plans(r, f);
    dc_finding *left;
    dc_error err;
    unsigned pins = first_pins(f, against, run);
    if (rerun(&left, r, f, DC_PINNED, &pins, &err) != DC_OK) {
        dc_finding_lacks(f,
                         "its first row is within the rounding bound, but the runs could not be "
                         "made with their ops pinned: %s",
                         err.message);
        return f;
    }
    if (left) return dc_rerun_replace(r, f, left);

    bool is_narrow =
             against->settings.engine.dtype != DC_FP32 || run->settings.engine.dtype != DC_FP32,
         widens = r->target->can.widen && (is_narrow || is_large(f));
    bool fails = widens && rerun(&left, r, f, DC_WIDENED, &(unsigned){ 0 }, &err) != DC_OK;
    if (left) return dc_rerun_replace(r, f, left);
    unsigned tuned = dc_engine_numerics(&against->settings.engine).tuned_ops |
                     dc_engine_numerics(&run->settings.engine).tuned_ops;
    unsigned own = r->inputs->model ? dc_graph_ops(&r->inputs->model->graph) : 0;
    dc_settings pinned = { .engine.pin = pins & tuned & (DC_COMMON_PINS | own) };
    f->facts.is_accounted_for = DC_YES;
    dc_finding_add(f, "accounted",
                   json_pack("{so sb so*}", "pinned", dc_settings_get(&pinned, "pin"), "widened",
                             widens && !fails, "why_not_widened",
                             fails ? dc_json_from_string(err.message) : NULL));
    return f;
}
