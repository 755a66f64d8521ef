#include "harness/mismatch/summary.h"

#include "harness/mismatch/charts.h"

#include <string.h>

enum { N_WORST = 10, N_BEFORE = 16, N_AFTER = 4, MAX_TEXT = 600 };

typedef struct {
    const dc_rollout *rollout;
    int index;
    double gap; /* infinite if a logprob is not finite */
} token;

/* The worst first. Returns how many there are. */
static int find_worst(token worst[N_WORST + 1], const dc_rollouts *rollouts)
{
    int n = 0;
    for (const dc_rollout *r = rollouts->at; r < rollouts->at + rollouts->n; r++) {
        for (int i = 0; i < r->n; i++) {
            double gap = fabs(dc_rollout_gap(r, i));
            if (!dc_rollout_counts(r, i) || gap == 0) continue;
            token next = { r, i, isnan(gap) ? INFINITY : gap };
            int place = n;
            for (; place > 0 && worst[place - 1].gap < next.gap; place--)
                worst[place] = worst[place - 1];
            worst[place] = next;
            n += n < N_WORST;
        }
    }
    return n;
}

/* Of the response's tokens from `first` to `end`, where negative ones are the prompt's. */
static json_t *text_of(const dc_rollout *r, const dc_tokenizer *tokenizer, int first, int end)
{
    dc_text text = { 0 };
    dc_text_add(&text, "", 0);
    const char *piece = r->pieces.bytes;
    for (int i = 0; piece && i < end; i++, piece += strlen(piece) + 1)
        if (i >= first) dc_text_add(&text, piece, strnlen(piece, MAX_TEXT));
    if (!piece)
        dc_tokenizer_decode(&text, tokenizer, r->tokens.at + dc_rollout_n_prompt(r) + first,
                            end - first);
    json_t *json = dc_json_from_bytes(text.bytes, text.size);
    free(text.bytes);
    return json;
}

static json_t *describe_token(const token *t, const dc_gap *gap)
{
    const dc_rollout *r = t->rollout;
    int n_prompt = dc_rollout_n_prompt(r), i = t->index;
    const int cuts[] = { DC_MAX(i - N_BEFORE, -n_prompt), i, i + 1, DC_MIN(i + 1 + N_AFTER, r->n) };
    json_t *ids = json_array(), *texts = json_array();
    for (int part = 0; part < 3; part++) {
        if (r->tokens.n)
            json_array_append_new(ids, dc_json_from_ints(r->tokens.at + n_prompt + cuts[part],
                                                         cuts[part + 1] - cuts[part]));
        if (r->pieces.size || (r->tokens.n && gap->tokenizer))
            json_array_append_new(texts, text_of(r, gap->tokenizer, cuts[part], cuts[part + 1]));
    }
    return json_pack("{si so si si so? s[oo] so so}", "sequence", (int)(r - gap->rollouts->at),
                     "id", dc_json_from_string(r->id), "row", r->line, "index", i, "position",
                     n_prompt ? json_integer(n_prompt + i) : NULL, "logprobs",
                     dc_json_from_float((float)r->logprobs[0][i]),
                     dc_json_from_float((float)r->logprobs[1][i]), "ids", ids, "texts", texts);
}

json_t *dc_gap_summarize(const dc_gap *gap)
{
    dc_gap_stats stats = dc_gap_stats_of(gap->rollouts);
    bool differs = stats.n_differing > stats.n_not_finite;
    dc_fit fit = differs ? dc_fit_samplers(gap->rows, dc_noise_of(gap->dtype)) : (dc_fit){ 0 };
    json_t *summary = dc_gap_stats_to_json(&stats, gap->limits), *list = json_array(),
           *patterns =
               differs ? dc_patterns_find(gap->rollouts, fit.settings, gap->dtype) : json_array();
    if (gap->model_is_neutral) json_object_set(summary, "stray", fit.stray);
    json_decref(fit.stray);
    json_decref(fit.settings);
    token worst[N_WORST + 1];
    for (int i = 0, n = find_worst(worst, gap->rollouts); i < n; i++)
        json_array_append_new(list, describe_token(&worst[i], gap));
    bool may_be_noise = stats.n_differing && !json_array_size(patterns);
    dc_json_extend(summary,
                   json_pack("{sb so so? so so*}", "passes", dc_gap_stats_pass(&stats, gap->limits),
                             "patterns", patterns, "noise",
                             may_be_noise ? dc_noise_describe(&stats, gap->dtype) : NULL, "worst",
                             list, "charts",
                             stats.n_differing ? dc_gap_charts(gap->rollouts) : NULL));
    return summary;
}

void dc_gap_keep_worse(json_t *result, json_t *summary)
{
    const json_t *kept = dc_json_at(result, "mismatch");
    if (!kept || dc_json_number(summary, "mean_abs") > dc_json_number(kept, "mean_abs"))
        json_object_set(result, "mismatch", summary);
}

json_t *dc_gap_brief(const json_t *summary)
{
    json_t *brief = json_copy((json_t *)summary);
    json_object_del(brief, "charts");
    return brief;
}

json_t *dc_gap_temperature(const json_t *summary)
{
    const json_t *first = json_array_get(dc_json_at(summary, "patterns"), 0);
    bool is_so = dc_streq(dc_json_string(first, "name"), "temperature") &&
                 dc_streq(dc_json_string(first, "side"), dc_side_names[DC_SAMPLER]);
    return is_so ? dc_json_at(first, "value") : NULL;
}

bool dc_gap_is_in_sampler(const json_t *summary)
{
    size_t i;
    const json_t *pattern;
    json_array_foreach (dc_json_at(summary, "patterns"), i, pattern)
        if (!dc_json_at(pattern, "side")) return false;
    return i > 0;
}
