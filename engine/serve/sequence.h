/* sequence.h: one request, from its prompt to its last token. The caller owns it, and lends it to
 * an engine until it is finished. */
#ifndef DC_SEQUENCE_H
#define DC_SEQUENCE_H

#include "base/digest.h"
#include "base/mem.h"

#include <stdbool.h>

typedef struct {
    int max_tokens;
    bool ignore_eos;
} dc_generate;

/* One generated token, as the model chose it. */
typedef struct {
    int token;
    float logprob;
    float margin; /* of the highest logit over the next */
    int n_ties;   /* tokens that share the highest logit */
} dc_choice;

typedef enum { DC_UNFINISHED, DC_FINISHED_LENGTH, DC_FINISHED_EOS } dc_finish;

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
} dc_sequence;

dc_sequence *dc_sequence_new(int tag, const dc_ints *prompt, const dc_generate *generate);
void dc_sequence_free(dc_sequence *sequence); /* accepts NULL */

/* Adds the next token, and sets `finish` if it is the last. */
void dc_sequence_append(dc_sequence *sequence, dc_choice choice, const dc_ints *eos);

#endif
