/* autosave.h: keeps the result so far on disk while a check runs. However detcheck is killed, its
 * folder then holds an error with the finished runs, and not last night's pass. */
#ifndef DC_AUTOSAVE_H
#define DC_AUTOSAVE_H

#include "harness/runner/runner.h"

typedef void dc_saver(const json_t *result, const char *folder, const char *scenario_path);

typedef struct {
    dc_progress progress; /* takes the runner's place, since every wait reports to that */
    const dc_progress *shown;
    const dc_runner *runner;
    dc_saver *save;
    long long saved_work;
    double due;
} dc_autosave;

/* Saves the empty result at once. `autosave` must last as long as the runner. */
void dc_autosave_start(dc_autosave *autosave, dc_runner *runner, dc_saver *save);

#endif
