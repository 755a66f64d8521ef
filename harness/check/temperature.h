/* temperature.h: whether a reference's logprobs are ours at another temperature, as they are when a
 * sampler reports them after its own scaling. */
#ifndef DC_TEMPERATURE_H
#define DC_TEMPERATURE_H

#include "harness/recording/track.h"
#include "harness/result/output.h"

/* From the logits that a track captured on the reference's tokens: the temperature, if
 * one removes nine tenths of the gap; else NULL. */
json_t *dc_fit_temperature(const dc_track *track, const dc_output *reference);

#endif
