/* gateway.h: what may stand between a URL and its model, and make equal replies prove nothing. The
 * calls that send requests are for the time after a pass. */
#ifndef DC_GATEWAY_H
#define DC_GATEWAY_H

#include "harness/target/sender.h"

/* Fails if a cache answers in the model's place. A server that we did not start is tested for that
 * once, and any other when two of its replies have had one id. */
dc_status dc_gateway_refuse_replays(dc_sender *sender, dc_error *err);

/* Whether the reply to a request that was sent `again` came too soon to have been decoded. */
bool dc_gateway_is_too_quick(const dc_timing *first, const dc_timing *again);

/* A balancer that takes 4 replicas in turn would give each of 8 prompts the same replica in every
 * pass, and the first axis to change that would get the blame. This sends requests of one token
 * until those since `n_before` are no multiple of 2, 3 or 5. */
dc_status dc_gateway_shift_turns(dc_sender *sender, long long n_before, dc_error *err);

#endif
