/* probe.h: the state that the server's threads share with the one that takes orders. */
#ifndef DC_LLAMA_PROBE_H
#define DC_LLAMA_PROBE_H

#include "probes/llama_server/recorder.h"

typedef struct {
    const char *unfit; /* why this server cannot be probed, or NULL */
    void *context;     /* the llama_context that serves requests, and not a draft model's */
    bool is_recording;
    char failure[512]; /* that ended the latest recording early */
    dc_recorder recorder;
} dc_probe_state;

extern dc_probe_state dc_probe;

/* The lock is held for the whole of a batch, so an order takes effect between two. A thread
 * may take it again, since one hook can run inside another. */
void dc_probe_lock(void);
void dc_probe_unlock(void);

/* Does the work if a recording is under way, and ends that if the work gives up. Returns whether
 * it is still under way. */
bool dc_probe_record(void (*work)(void *), void *argument);

/* Frees a recording, finished or not. */
void dc_probe_reset(const char *failure);

/* Starts the thread that takes orders from a folder, as docs/formats.md has them. */
void dc_orders_listen(const char *path);

#endif
