/* frequencies.h: finds RoPE whose frequencies were rounded to 16 bits, as `model.half()` does to a
 * buffer of them. That is no noise: the angles' error grows with the position, without limit.
 *
 * On a short sequence it is still inside every element's envelope. But rounding moves each
 * frequency by a known amount, so the errors of all the angles together form a known pattern. We
 * measure by what angle each pair was turned, and ask how much of that pattern is in it. */
#ifndef DC_FREQUENCIES_H
#define DC_FREQUENCIES_H

#include "audit/stored.h"

/* True if the rows of a RoPE tap fit rounded frequencies, and rule out the exact ones. `out` is
 * then about the frequency that moved most. */
bool dc_find_rounded_frequencies(dc_violation *out, const dc_stored_rows *rows, int tap);

#endif
