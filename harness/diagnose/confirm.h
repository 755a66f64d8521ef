/* confirm.h: a fix is never guessed: it is a change under which a trial's runs agreed. One that a
 * search has found may fit only the prompts that it was found on, so it must also hold on others.
 */
#ifndef DC_CONFIRM_H
#define DC_CONFIRM_H

#include "harness/diagnose/case.h"

/* On the case's own prompts for a `held_out` of 0, and on other ones for each other number. Those
 * confirm the fix, in fresh processes. */
dc_trial *dc_fix_try(dc_case changed, int held_out);
bool dc_fix_works(const dc_case *c, const dc_trial *trial); /* `trial` may be NULL */

/* How a --set gives `axis` this value, which it takes over. `key` is its name outside `vary`. */
json_t *dc_fix_set(const dc_case *c, const char *axis, const char *key, json_t *value);

/* A finding's "fix", and its "held_out". `c` is the case without the fix, and `fixed` the trial
 * with it. Takes `set` over. */
json_t *dc_fix_describe(const dc_case *c, json_t *set, const dc_trial *fixed);
json_t *dc_fix_describe_held_out(const dc_case *c, int held_out);

#endif
