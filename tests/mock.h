/* mock.h: tests/mock/server.py, which speaks each api and misbehaves on request. */
#ifndef DC_MOCK_H
#define DC_MOCK_H

#include "tests/sandbox.h"

#define SLOW "--seconds, 0.15, --token-seconds, 0.01"

/* A scenario that starts it. `flags` are elements of a YAML list, and `rest` may go on with the
 * keys of `server`. */
const char *mock_server(const char *api, const char *flags, const char *rest);

/* Runs `detcheck run URL OPTIONS -- COMMAND`. Here `flags` are words for the shell. */
command run_with_mock(const char *api, const char *flags, const char *options);

/* Starts it as somebody else would, and returns its URL. It ends with the test. */
const char *start_mock(const char *api, const char *flags);

int count_survivors(void); /* of all the processes that mocks have had in this test */

/* The test fails if the terminal, or any file in out/, holds that. */
void assert_nowhere(const char *secret);

#endif
