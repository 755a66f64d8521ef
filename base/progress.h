/* progress.h: long jobs report how far they are; whoever started them decides how to show it. */
#ifndef DC_PROGRESS_H
#define DC_PROGRESS_H

typedef struct {
    /* `fraction` runs from 0 to 1. A NULL label means that the job is over, and a negative
     * fraction that nothing is new. */
    void (*show)(void *context, const char *label, double fraction);
    void *context;
    void (*say)(void *context, const char *line); /* at once and for good; may be NULL */
} dc_progress;

/* `progress` may be NULL. */
static inline void dc_progress_show(const dc_progress *progress, const char *label, double fraction)
{
    if (progress) progress->show(progress->context, label, fraction);
}

/* For a long wait that knows no more than was last shown. */
static inline void dc_progress_tick(const dc_progress *progress)
{
    dc_progress_show(progress, "", -1);
}

static inline void dc_progress_say(const dc_progress *progress, const char *line)
{
    if (progress && progress->say) progress->say(progress->context, line);
}

#endif
