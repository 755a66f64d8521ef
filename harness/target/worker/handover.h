/* handover.h: how a job reaches a worker. Each has three new files, whose descriptors go over a
 * socket. The worker answers there with a double for each step, the fraction that is done; and if
 * it stays, with DC_JOB_DONE once the files are complete. */
#ifndef DC_HANDOVER_H
#define DC_HANDOVER_H

#include <stdbool.h>

enum { DC_WORKER_SOCKET = 3, DC_JOB_DONE = -1 };
enum { DC_JOB_FILE, DC_RESULT_FILE, DC_RECORDING_FILE, DC_N_JOB_FILES };

typedef struct {
    int files[DC_N_JOB_FILES];
    bool stays; /* for the next job, unless this one fails */
} dc_handover;

bool dc_handover_send(int socket, dc_handover handover); /* false with errno */
bool dc_handover_receive(dc_handover *out, int socket);  /* false if no more will come */

#endif
