/* watch.h: what can end a run from outside, whatever its target: an interrupt, or a deadline. */
#ifndef DC_WATCH_H
#define DC_WATCH_H

#include "base/progress.h"
#include "base/status.h"

#include <stdbool.h>

typedef struct {
    const dc_progress *progress;
    const char *label;
    double deadline; /* by dc_seconds, or 0 */
} dc_watch;

/* Fails if the run has to end. */
dc_status dc_watch_check(const dc_watch *watch, dc_error *err);

/* From now on, SIGINT, SIGTERM and SIGHUP fail this run and all later ones, and leave this process
 * to report. The same signal again ends it too. */
void dc_catch_interrupts(void);
bool dc_is_interrupted(void);

#endif
