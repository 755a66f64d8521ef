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
