/* follow.h: the steps that follow a finding up, each by trials of its case. */
#ifndef DC_FOLLOW_H
#define DC_FOLLOW_H

#include "harness/diagnose/case.h"

/* Sets "fix" if runs confirm one, and "causes". `tuning_file` is where it may save tactics. */
void dc_find_fix(const dc_runner *runner, dc_finding *finding, const char *tuning_file);

/* Sets "pinned" and "causes" of a probed server, whose pins confirm a cause and are no fix. */
void dc_find_pins(const dc_runner *runner, dc_finding *finding);

/* A fix, by giving one var the value that another of the scenario's runs has. */
void dc_try_other_launches(const dc_case *c);

/* Tries `diagnose.remedies` on all variations of each baseline that has findings. They go to the
 * result's "remedies", and the first that holds becomes the "fix" of those findings. */
void dc_try_remedies(const dc_runner *runner, const dc_findings *findings);

/* Sets the finding's "threshold" if the case's axis is numeric, and moves the case's runs to it.
 * Their new values live in `document`. A bug that it meets, if none of `known`, joins the result.
 */
void dc_find_threshold(dc_case *c, dc_document *document, const dc_findings *known);

/* Drops prompts, neighbours and tokens for as long as the case shows its finding. */
void dc_shrink(dc_case *c);

#endif
