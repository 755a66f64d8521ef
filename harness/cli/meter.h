/* meter.h: turns reports of progress into a bar for a terminal, or a few lines for a log, with the
 * time that is left at the pace so far. A fraction that falls is that of a new job. */
#ifndef DC_METER_H
#define DC_METER_H

#include "base/text.h"

/* Zeroed is between jobs. */
typedef struct {
    char label[201];
    double fraction;
    double first_time, first_fraction; /* of this job */
    double next_time;                  /* at which it shows something */
    int n_lines;
    bool has_bar;
} dc_meter;

/* Takes a report, as in progress.h, and adds to `out` what is to be printed at `now`, in seconds.
 */
void dc_meter_update(dc_text *out, dc_meter *meter, const char *label, double fraction, double now,
                     bool is_terminal);

#endif
