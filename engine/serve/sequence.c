#include "engine/serve/sequence.h"

#include <string.h>

dc_sequence *dc_sequence_new(int tag, const dc_ints *prompt, const dc_generate *generate)
{
    dc_sequence *s = dc_alloc(1, sizeof *s);
    *s = (dc_sequence){ .tag = tag, .generate = *generate, .n_prompt = prompt->n };
    s->tokens = dc_ints_copy(prompt);
    return s;
}

void dc_sequence_free(dc_sequence *s)
{
    if (!s) return;
    if (s->logits_digest) dc_digest_finish(s->logits_digest);
    free(s->tokens.at);
    free(s->choices.at);
    free(s->pages.at);
    free(s->text.bytes);
    free(s);
}

void dc_sequence_prefill_forced(dc_sequence *s)
{
    for (int i = 0; i < s->forced.n - 1; i++)
        DC_PUSH(s->tokens, s->forced.at[i]);
}

/* Where the tokens go on after the latest earlier occurrence of their last `n`, or 0. */
static int find_repeat(const dc_ints *tokens, int n)
{
    int end = tokens->n - 1;
    while (end >= n &&
           memcmp(tokens->at + end - n, tokens->at + tokens->n - n, n * sizeof(int)) != 0)
        end--;
    return end >= n ? end : 0;
}

/* The last token of the output is never fed in, so it is not worth a guess. */
void dc_sequence_draft(dc_sequence *s, int most)
{
    enum { LONGEST_MATCH = 3 };
    most = DC_MIN(most, (s->forced.n ? s->forced.n : s->generate.max_tokens) - s->choices.n - 1);
    int from = 0;
    for (int n = LONGEST_MATCH; n > 0 && most > 0 && !from; n--)
        from = find_repeat(&s->tokens, n);
    for (; from && s->n_drafts < most; s->n_drafts++) {
        int token = s->tokens.at[from + s->n_drafts];
        DC_PUSH(s->tokens, token);
        s->has_drafted = true;
    }
}

static bool has(const int *ids, int n, int id)
{
    while (n > 0 && ids[n - 1] != id)
        n--;
    return n > 0;
}

/* Matching is on bytes, so a string may span tokens, and tokens may split its characters. */
static bool completes_stop_string(dc_sequence *s, int token, const dc_tokenizer *tokenizer)
{
    if (!s->generate.stop[0]) return false;
    size_t from = s->text.size > DC_MAX_STOP_BYTES ? s->text.size - DC_MAX_STOP_BYTES : 0;
    dc_tokenizer_decode(&s->text, tokenizer, &token, 1);
    for (const char *stop = s->generate.stop; *stop; stop += strlen(stop) + 1)
        if (memmem(s->text.bytes + from, s->text.size - from, stop, strlen(stop))) return true;
    return false;
}

static dc_finish finish_after(dc_sequence *s, int token, const dc_ints *eos,
                              const dc_tokenizer *tokenizer)
{
    const dc_generate *g = &s->generate;
    if (s->forced.n) return s->choices.n == s->forced.n ? DC_FINISHED_LENGTH : DC_UNFINISHED;
    if (!g->ignore_eos && has(eos->at, eos->n, token)) return DC_FINISHED_EOS;
    if (has(g->stop_ids.at, g->stop_ids.n, token) || completes_stop_string(s, token, tokenizer))
        return DC_FINISHED_STOP;
    return s->choices.n == g->max_tokens ? DC_FINISHED_LENGTH : DC_UNFINISHED;
}

bool dc_sequence_append(dc_sequence *s, dc_choice choice, const dc_ints *eos,
                        const dc_tokenizer *tokenizer)
{
    int position = s->n_prompt + s->choices.n,
        token = s->forced.n ? s->forced.at[s->choices.n] : choice.token;
    DC_PUSH(s->choices, choice);
    s->finish = finish_after(s, choice.token, eos, tokenizer);
    if (position < s->tokens.n && s->tokens.at[position] == token && !s->finish) {
        s->n_drafts -= s->n_drafts > 0;
        return true;
    }
    s->n_drafts = 0;
    s->tokens.n = position;
    DC_PUSH(s->tokens, token);
    return false;
}
