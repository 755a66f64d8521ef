#include "engine/serve/sequence.h"

#include <string.h>

dc_sequence *dc_sequence_new(int tag, const dc_ints *prompt, const dc_generate *generate)
{
    dc_sequence *s = dc_alloc(1, sizeof *s);
    *s = (dc_sequence){ .tag = tag, .generate = *generate, .n_prompt = prompt->n };
    s->tokens = (dc_ints){ dc_memdup(prompt->at, prompt->n, sizeof(int)), prompt->n, prompt->n };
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

void dc_sequence_append(dc_sequence *s, dc_choice choice, const dc_ints *eos,
                        const dc_tokenizer *tokenizer)
{
    const dc_generate *g = &s->generate;
    if (s->tokens.n == s->n_prompt + s->choices.n)
        DC_PUSH(s->tokens, s->forced.n ? s->forced.at[s->choices.n] : choice.token);
    DC_PUSH(s->choices, choice);
    if (s->choices.n == (s->forced.n ? s->forced.n : g->max_tokens)) s->finish = DC_FINISHED_LENGTH;
    if (s->forced.n) return;
    if (has(g->stop_ids.at, g->stop_ids.n, choice.token) ||
        completes_stop_string(s, choice.token, tokenizer))
        s->finish = DC_FINISHED_STOP;
    if (!g->ignore_eos && has(eos->at, eos->n, choice.token)) s->finish = DC_FINISHED_EOS;
}
