/* Shrinking is greedy: each step tries a smaller case, and keeps it if the finding stays. */
#include "harness/diagnose/follow.h"

static bool adopt(dc_case *c, const dc_case *smaller)
{
    dc_trial *trial = dc_case_try(smaller, DC_TO_LOCATE);
    const dc_finding *again = dc_case_shown_in(smaller, trial);
    bool shows = again && dc_same_kind_of_tensor(dc_symptom_of(again), dc_symptom_of(c->finding)) &&
                 !dc_trial_has_errors(trial);
    dc_trial_free(trial);
    if (shows) *c = *smaller;
    return shows;
}

/* The finding's own prompt, or else ever shorter stretches of prompts around it. */
static void drop_prompts(dc_case *c)
{
    int own = c->finding->ids[DC_RUN].prompt;
    dc_case smaller = *c;
    smaller.prompts = (dc_span){ own, 1 };
    if (c->prompts.count == 1 || adopt(c, &smaller)) return;
    for (int from_end = 1; from_end >= 0; from_end--) {
        for (int cut = c->prompts.count / 2; cut > 0; cut /= 2) {
            do {
                smaller = *c;
                smaller.prompts =
                    (dc_span){ c->prompts.first + (from_end ? 0 : cut), c->prompts.count - cut };
            } while (smaller.prompts.count > 1 && adopt(c, &smaller));
        }
    }
}

/* Each setting that brings neighbours or a past, back to its default. */
static void drop_circumstances(dc_case *c)
{
    static const char *const names[] = { "traffic",      "history",   "order",
                                         "batch",        "tp",        "prefill_chunk",
                                         "prefix_cache", "kv_blocks", "speculate" };
    dc_settings defaults = dc_settings_default();
    for (int i = 0; i < DC_COUNT(names); i++) {
        dc_case smaller = *c;
        bool changed = false;
        for (int run = 0; run < c->n_runs && !dc_streq(names[i], c->axis); run++)
            changed |= dc_setting_copy(&smaller.runs[run], &defaults, dc_setting_find(names[i])) &&
                       run == 0;
        if (changed) adopt(c, &smaller);
    }
}

/* Lowers the int at `offset` in the case from `now`: to `least` at once, or by a few halvings. */
static void lower(dc_case *c, size_t offset, int least, int now)
{
    for (int n_tries = 0, value = least; value < now && n_tries < 7;
         n_tries++, value = (least + now) / 2) {
        dc_case smaller = *c;
        *(int *)((char *)&smaller + offset) = value;
        if (adopt(c, &smaller))
            now = value;
        else
            least = value + 1;
    }
}

void dc_shrink(dc_case *c)
{
    drop_prompts(c);
    int length = 0, max_tokens = 0;
    for (int i = c->prompts.first; i < c->prompts.first + c->prompts.count; i++) {
        const dc_prompt *prompt = &c->runner->inputs->prompts.at[i];
        length = DC_MAX(length, prompt->ids.n + (int)json_string_length(prompt->given));
        max_tokens = DC_MAX(max_tokens, dc_prompt_settings(prompt, c->runs).generate.max_tokens);
    }
    if (!dc_streq(c->axis, "generate.max_tokens"))
        lower(c, offsetof(dc_case, max_tokens), 1, max_tokens);
    drop_circumstances(c);
    if (c->runs[1].workload.traffic.concurrency)
        lower(c, offsetof(dc_case, runs[1].workload.traffic.concurrency), 1,
              c->runs[1].workload.traffic.concurrency);
    if (c->runner->target->can.replay) lower(c, offsetof(dc_case, repeats), 2, c->repeats);
    int least = dc_streq(c->axis, "length")
                    ? DC_MAX(c->runs[0].workload.length, c->runs[1].workload.length)
                    : 1;
    lower(c, offsetof(dc_case, prompt_length), least, length);
}
