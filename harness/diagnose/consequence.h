/* consequence.h: what became of a difference: its size after each layer, the first expert that it
 * changed, and the tokens that were tied where the sampler chose. */
#ifndef DC_CONSEQUENCE_H
#define DC_CONSEQUENCE_H

#include "harness/diagnose/replay.h"

/* Adds "growth" to the finding, and where they apply "experts" and "tied". Both replays ran. */
void dc_consequences_add(const dc_session *s, const dc_lead *lead, const dc_replay *replays);

#endif
