#include "base/watch.h"

#include "base/clock.h"

#include <signal.h>

static volatile sig_atomic_t interrupted;

static void on_interrupt(int signal)
{
    interrupted = 1;
}

void dc_catch_interrupts(void)
{
    struct sigaction action = { .sa_handler = on_interrupt, .sa_flags = SA_RESETHAND }, hangup;
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    sigaction(SIGHUP, NULL, &hangup);
    if (hangup.sa_handler != SIG_IGN) sigaction(SIGHUP, &action, NULL); /* not under nohup */
}

bool dc_is_interrupted(void)
{
    return interrupted;
}

dc_status dc_watch_check(const dc_watch *w, dc_error *err)
{
    if (interrupted) return dc_fail(err, "interrupted");
    return w->deadline > 0 && dc_seconds() > w->deadline ? dc_fail(err, "the time budget ran out")
                                                         : DC_OK;
}
