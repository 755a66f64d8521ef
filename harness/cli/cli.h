/* cli.h: the commands, and what they share. Results go to stdout; errors and progress to stderr. */
#ifndef DC_CLI_H
#define DC_CLI_H

#include "base/progress.h"
#include "harness/check/verdict.h"

/* Each takes the arguments from its own name on, and returns the exit status. */
int dc_command_run(int argc, char **argv);
int dc_command_doctor(int argc, char **argv);
int dc_command_selftest(int argc, char **argv);

int dc_cli_error(const char *format, ...) DC_PRINTF(1, 2); /* returns DC_EXIT_ERROR */
bool dc_cli_colour(void);

/* Silent for a short job. For a long one, a bar on a terminal, or a line now and then in a log. */
const dc_progress *dc_cli_progress(void);

#endif
