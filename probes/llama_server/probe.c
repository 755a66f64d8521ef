#include "probes/llama_server/probe.h"

#include <pthread.h>

dc_probe_state dc_probe;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER, turnstile = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local int n_holds;

/* A busy server would take a plain mutex back before the other thread woke. */
void dc_probe_lock(void)
{
    if (n_holds++) return;
    pthread_mutex_lock(&turnstile);
    pthread_mutex_lock(&lock);
    pthread_mutex_unlock(&turnstile);
}

void dc_probe_unlock(void)
{
    if (!--n_holds) pthread_mutex_unlock(&lock);
}

void dc_probe_reset(const char *failure)
{
    snprintf(dc_probe.failure, sizeof dc_probe.failure, "%s", failure);
    dc_stream_discard(&dc_probe.recorder.stream);
    dc_release_all();
    dc_probe.recorder = (dc_recorder){ 0 };
    dc_probe.is_recording = false;
}

bool dc_probe_record(void (*work)(void *), void *argument)
{
    const char *failure = dc_probe.is_recording ? dc_guarded(work, argument) : NULL;
    if (failure) dc_probe_reset(failure);
    return dc_probe.is_recording;
}
