#include "engine/serve/sequence.h"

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
    free(s);
}

void dc_sequence_append(dc_sequence *s, dc_choice choice, const dc_ints *eos)
{
    DC_PUSH(s->tokens, s->forced.n ? s->forced.at[s->choices.n] : choice.token);
    DC_PUSH(s->choices, choice);
    if (s->choices.n == (s->forced.n ? s->forced.n : s->generate.max_tokens))
        s->finish = DC_FINISHED_LENGTH;
    for (int i = 0; i < eos->n && !s->forced.n && !s->generate.ignore_eos; i++)
        if (eos->at[i] == choice.token) s->finish = DC_FINISHED_EOS;
}
