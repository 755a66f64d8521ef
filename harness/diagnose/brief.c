#include "harness/diagnose/brief.h"

enum { BRIEF_TOKENS = 2, MOST_SPARE_TOKENS = 8 };

bool dc_case_shows_ops(const dc_case *c)
{
    return c->runner->target->explain &&
           (!c->runner->target->can.probe || (c->runs[0].probing && !c->is_whole));
}

static unsigned added_ops(const dc_case *c)
{
    unsigned ops = 0;
    for (int i = 0; i < c->n_runs; i++)
        ops |= c->runs[i].engine.pin & ~c->sources[i]->settings.engine.pin;
    return ops;
}

static bool adds_pins(const dc_case *c)
{
    return added_ops(c) || c->runs[0].torch.pin.n > c->sources[0]->settings.torch.pin.n;
}

/* Whether each prompt has the same first steps, however soon the others end. */
static bool begins_alike(const dc_settings *run, int n_prompts)
{
    const dc_engine_settings *e = &run->engine;
    const dc_workload *w = &run->workload;
    if (w->traffic.concurrency || w->decode_vs_prefill || e->kv_blocks || e->prefix_cache)
        return false;
    return e->batch == 1 || (e->batch >= n_prompts && !e->prefill_chunk);
}

/* Recorded plans tell when an op that is still free first sums in another order. Most such sums
 * round to the same value, so it gets a few steps more. Held-out prompts are one more than the
 * case's own, and count only by the steps that their confirmation had. */
static int tokens_by_plans(const dc_case *c)
{
    if (c->confirms || !(c->held_out || adds_pins(c))) return 0;
    for (int i = 0; c->held_out && i < c->n_runs; i++)
        if (!begins_alike(&c->runs[i], c->prompts.count + 1)) return 0;
    int n = 0;
    for (int op = 0; op < DC_N_OPS; op++) {
        int own = added_ops(c) >> op & 1 ? 0 : c->finding->tokens_to_other_plans[op];
        if (own && (!n || own < n)) n = own;
    }
    return n + DC_MIN(n, MOST_SPARE_TOKENS);
}

/* Without plans, most findings show by the first decoding step, and pins that reach held-out
 * prompts seldom fail there. A static cache is sized for the whole output. */
int dc_brief_tokens(const dc_case *c)
{
    int n = !dc_case_shows_ops(c)         ? tokens_by_plans(c)
            : c->held_out && adds_pins(c) ? 0
                                          : BRIEF_TOKENS;
    bool is_worth = c->runner->target->can.reprompt && !c->max_tokens &&
                    !dc_streq(c->axis, "generate.max_tokens");
    for (int i = 0; i < c->n_runs; i++)
        is_worth &= !dc_streq(c->runs[i].torch.cache, "static");
    for (int i = c->prompts.first; i < c->prompts.first + c->prompts.count; i++)
        is_worth &=
            dc_prompt_settings(&c->runner->inputs->prompts.at[i], c->runs).generate.max_tokens >
            DC_MAX(2 * n, 4 * BRIEF_TOKENS);
    return is_worth ? n : 0;
}

/* Of pins, the question is whether anything is left; of held-out prompts, how many show the
 * finding. */
bool dc_brief_settles(const dc_case *c, const dc_trial *brief)
{
    if (!brief || dc_trial_has_errors(brief)) return false;
    if (adds_pins(c)) return brief->findings.n;
    const dc_finding *f = dc_case_shown_in(c, brief);
    return f && (!c->held_out || f->n_prompts == brief->inputs.prompts.n);
}
