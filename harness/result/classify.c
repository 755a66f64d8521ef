/* The classifier. classify.h says why it is one pure function; this says how to read it.
 *
 * Two runs gave different bits. The recordings name the first row that differs: one position of one
 * tensor, whose inputs were still equal. Four classes can come of that, and they are tried in turn.
 *
 * 1. A `bug`, if some op is outside its bound, or if the difference is still there in fp64.
 *    Rounding shrinks with precision, so neither can be rounding. This needs no first row: a wrong
 *    op is a bug even where both runs have it.
 *
 * 2. `sampling`, if the logits are equal and the runs chose differently, unless both are known to
 *    have had the same settings. Another seed or temperature is the user's doing.
 *
 * 3. A `bug`, if nothing could have made the first row differ: the sampler had equal logits and
 *    equal settings, or an op had equal inputs and summed in the same order. Both results may be
 *    within their bounds, as when a race flips a last bit, but one computation gave two answers.
 *
 * 4. A `reordering`, if the first row is within its bound on both sides, no fact speaks against
 *    rounding, and the whole difference is accounted for. The last matters most. A harmless
 *    reordering in layer 0 changes every later row, and so would hide a bug in layer 5. Only a
 * rerun that removes the reordering, or an audit of every row that differs, shows that none is
 * there.
 *
 * All else is `unknown`. A jump in the error, or a replay that did not repeat the run, is not proof
 * of a bug, but it rules out case 4. So does any evidence that a target cannot give.
 *
 * To add a kind of evidence, add a fact whose zero means "not known", and let the code that gathers
 * it set that fact alone. tests/test_classify.c has the cases. */
#include "harness/result/classify.h"

#include <stddef.h>

const char *const dc_class_names[] = { "unknown", "reordering", "sampling", "bug", NULL };

bool dc_may_be_rounding(const dc_facts *f)
{
    return f->is_located && !f->is_violation && !f->is_in_sampler && !f->same_arithmetic &&
           !f->survives_widening && !f->jumps && f->is_repeatable != DC_NO &&
           f->is_sound != DC_NO && f->is_accounted_for != DC_NO;
}

dc_class dc_classify(const dc_facts *f)
{
    if (f->is_violation || f->survives_widening) return DC_BUG;
    if (f->is_in_sampler && f->same_sampler != DC_YES) return DC_SAMPLING;
    if (f->is_located && (f->is_in_sampler || f->same_arithmetic)) return DC_BUG;
    if (dc_may_be_rounding(f) && f->is_sound == DC_YES && f->is_accounted_for == DC_YES)
        return DC_REORDERING;
    return DC_UNKNOWN;
}
