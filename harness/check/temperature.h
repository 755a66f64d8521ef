/* temperature.h: whether a reference's logprobs are ours at another temperature, as they are when a
 * sampler reports them after its own scaling. */
#ifndef DC_TEMPERATURE_H
#define DC_TEMPERATURE_H

#include "base/file.h"
#include "base/json.h"

/* From the logits that were captured for `request` on the reference's tokens: the temperature, if
 * one removes nine tenths of the gap; else NULL. */
json_t *dc_fit_temperature(const dc_mapping *parcels, int request, int n_prompt,
                           const json_t *reference);

#endif
