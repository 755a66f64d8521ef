/* follow.h: the steps that follow a finding up, each by trials of its case. */
#ifndef DC_FOLLOW_H
#define DC_FOLLOW_H

#include "harness/diagnose/case.h"

/* Sets "fix" if a run confirms one, and "causes". `tuning_file` is where it may save tactics. */
void dc_find_fix(const dc_session *s, const dc_cause *cause, const char *tuning_file);

/* Sets the finding's "threshold" if the case's axis is numeric, and moves the case's runs to it. */
void dc_find_threshold(const dc_session *s, dc_case *c, json_t *finding);

/* Drops prompts, neighbours and tokens for as long as the case shows its finding. */
void dc_shrink(const dc_session *s, dc_case *c);

#endif
