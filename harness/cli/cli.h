/* cli.h: the commands, and what they share. Results go to stdout; errors and progress to stderr. */
#ifndef DC_CLI_H
#define DC_CLI_H

#include "base/progress.h"
#include "harness/result/verdict.h"

/* Each takes the arguments from its own name on, and returns the exit status. */
int dc_command_run(int argc, char **argv);
int dc_command_diff(int argc, char **argv);
int dc_command_mismatch(int argc, char **argv);
int dc_command_trace(int argc, char **argv);
int dc_command_report(int argc, char **argv);
int dc_command_init(int argc, char **argv);
int dc_command_doctor(int argc, char **argv);
int dc_command_selftest(int argc, char **argv);

/* Writes the reports and shows the verdict; returns the exit status. The scenario is never removed.
 */
int dc_cli_publish(const json_t *result, const char *folder, const char *scenario_path);

/* Only writes them. */
dc_status dc_cli_save(const json_t *result, const char *folder, const char *scenario_path,
                      dc_error *err);

/* Adds an array of results to the folder's history.json, and writes its index.html and summary.md.
 * These link to each report that is already at folder/NAME. */
dc_status dc_cli_index(const json_t *results, const char *folder, dc_error *err);

/* The same for a result that stands alone. If the folder `is_own`, summary.md stays the report's.
 * Its verdict stands whatever becomes of this, so a failure is only told. */
void dc_cli_remember(const json_t *result, const char *folder, bool is_own);

/* Waits until no other process is writing the folder's index. Closing `fd` lets the next one in. */
dc_status dc_cli_lock(int *fd, const char *folder, dc_error *err);

bool dc_cli_help(int argc, char **argv, const char *usage); /* prints it if it is asked for */

/* What getopt_long's ':' or '?' means, as an error of that command. */
dc_status dc_cli_bad_option(int option, char **argv, const char *command, dc_error *err);

int dc_cli_error(const char *format, ...) DC_PRINTF(1, 2); /* returns DC_EXIT_ERROR */
bool dc_cli_colour(void);

/* Silent for a short job. For a long one, a bar on a terminal, or a line now and then in a log. */
const dc_progress *dc_cli_progress(void);

#endif
