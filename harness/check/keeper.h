/* keeper.h: keeps the result so far on disk while a check runs. However detcheck is killed, its
 * folder then holds an error with the finished runs, and not last night's pass. */
#ifndef DC_KEEPER_H
#define DC_KEEPER_H

#include "harness/check/session.h"

typedef struct {
    dc_progress progress; /* takes the session's place, since every wait reports to that */
    const dc_progress *shown;
    const dc_session *session;
    long long kept_work;
    double due;
} dc_keeper;

/* Keeps the empty result at once. `keeper` must last as long as the session. */
void dc_keeper_start(dc_keeper *keeper, dc_session *s);

#endif
