/* classify.h: rounding or bug? The one place that decides, for every target.
 *
 * A finding does not store its class. It collects facts, each from one piece of evidence: the
 * recordings, an audit against fp64, a replay, or a rerun. The class is a pure function of those
 * facts, so it cannot depend on which command gathered them, or in what order.
 *
 * The burden of proof is not even. One piece of evidence makes a bug: an op outside its bound, two
 * results from the same arithmetic, or a difference that fp64 does not remove. Rounding needs all
 * of its evidence: the first row that differs is within its bound on both sides, and nothing of the
 * difference is left unexplained. Whatever was not tried counts against rounding, and gives
 * `unknown`. */
#ifndef DC_CLASSIFY_H
#define DC_CLASSIFY_H

#include <stdbool.h>

typedef enum { DC_UNKNOWN, DC_REORDERING, DC_SAMPLING, DC_BUG } dc_class;
extern const char *const dc_class_names[]; /* NULL ends it */

typedef enum { DC_NOT_KNOWN, DC_NO, DC_YES } dc_tristate;

/* Zeroed is a difference of which nothing is known. */
typedef struct {
    bool is_violation; /* an op is outside its bound, a value is not finite, or ranks disagree */
    bool is_located;   /* the first row that differs is known */

    bool is_in_sampler; /* the logits do not account for it: it starts with the choice of a token */
    dc_tristate same_sampler; /* both sides had the same settings for that step */

    bool same_arithmetic;   /* that row had equal inputs and equal plans, and no plan is hidden */
    bool survives_widening; /* in fp64, it still reaches the logits */
    bool jumps;             /* some row's error is far above that of all rows before it */
    dc_tristate is_repeatable; /* a replay had all the recorded fingerprints */
    dc_tristate is_sound;      /* that row is within its bound on both sides */

    /* Nothing is left of the difference with ops pinned, or in fp64; or, where nothing can be
     * run again, every tensor that differs was judged, and so was the choice at which the tokens
     * part. */
    dc_tristate is_accounted_for;
} dc_facts;

dc_class dc_classify(const dc_facts *facts);

/* No fact speaks against rounding, though some may be missing. */
bool dc_may_be_rounding(const dc_facts *facts);

static inline dc_tristate dc_tristate_of(bool is_so)
{
    return is_so ? DC_YES : DC_NO;
}

#endif
