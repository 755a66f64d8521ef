/* sequence.h: one request, from its prompt to its last token. The caller owns it, and lends it to
 * an engine until it is finished. */
#ifndef DC_SEQUENCE_H
#define DC_SEQUENCE_H

#include "base/digest.h"
#include "engine/load/tokenizer/tokenizer.h"
#include "graph/generate.h"

#include <stdint.h>

typedef struct {
    int token;     /* as the model chose it */
    float logprob; /* from the raw logits, of the token that went into the sequence */
    float margin;  /* of the highest score over the next */
    int n_ties;    /* tokens that share the highest score */
} dc_choice;

typedef struct {
    int tag; /* the caller's */
    dc_generate generate;
    int n_prompt;
    dc_ints tokens; /* the prompt, then the output */

    /* If there are any, these tokens are the output, whatever the model chooses. Borrowed. */
    dc_ints forced;

    DC_LIST(dc_choice) choices;
    dc_digest *logits_digest; /* if set, is fed every row of logits, as fp32 */
    dc_finish finish;

    /* The engine's: */
    int n_cached; /* positions whose keys and values are in `pages` */
    dc_ints pages;
    int n_drafts;     /* within a step: so many of the last `tokens` are guesses */
    bool has_drafted; /* in any step */
    int state;        /* while it has pages: its slot for a recurrent state, */
    int n_scanned;    /* which has taken in so many positions, */
    int chunks;       /* as in dc_scan_history */
    int rope_table;   /* see dc_rope_table_for */
    dc_text text;     /* of the output, if there are stop strings */
} dc_sequence;

dc_sequence *dc_sequence_new(int tag, const dc_ints *prompt, const dc_generate *generate);
void dc_sequence_free(dc_sequence *sequence); /* accepts NULL */

/* Makes the forced tokens known from the start, so that they are prefilled like a prompt. */
void dc_sequence_prefill_forced(dc_sequence *sequence);

/* The position whose row predicts the next token. So does every later row that is computed. */
static inline int dc_sequence_frontier(const dc_sequence *s)
{
    return s->n_prompt + s->choices.n - 1;
}

/* Guesses up to `most` further tokens: those that followed the latest earlier occurrence of the
 * sequence's last three tokens, or else of its last two or its last one. */
void dc_sequence_draft(dc_sequence *sequence, int most);

/* Adds the next token, and sets `finish` if it is the last. Only stop strings need a tokenizer.
 * Returns whether the token was there already and is to be fed in; if not, no draft is left. */
bool dc_sequence_append(dc_sequence *sequence, dc_choice choice, const dc_ints *eos,
                        const dc_tokenizer *tokenizer);

#endif
