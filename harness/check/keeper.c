#include "harness/check/keeper.h"

#include "base/clock.h"
#include "harness/check/verdict.h"

/* Saving takes a twentieth of the time at most. */
enum { MIN_PAUSE_SECONDS = 1, PAUSE_PER_COST = 20 };

/* Grows whenever a run starts or ends. */
static long long work_of(const json_t *result)
{
    return (long long)json_array_size(dc_json_at(result, "runs")) +
           dc_json_long(result, "comparisons");
}

static void keep(dc_keeper *k)
{
    const dc_session *s = k->session;
    double start = dc_seconds();
    json_t *copy = json_deep_copy(s->result);
    dc_json_add_line(dc_json_at(copy, "errors"),
                     "the check did not finish: detcheck was killed, or is still running");
    dc_verdict_settle(copy, s->scenario->expect);
    dc_secrets_hide_in_json(copy, &s->scenario->secrets);
    s->options.keep(copy, s->options.folder, s->scenario->path);
    json_decref(copy);
    double end = dc_seconds();
    k->due = end + DC_MAX(MIN_PAUSE_SECONDS, PAUSE_PER_COST * (end - start));
    k->kept_work = work_of(s->result);
}

static void show(void *context, const char *label, double fraction)
{
    dc_keeper *k = context;
    dc_progress_show(k->shown, label, fraction);
    if (dc_seconds() > k->due && work_of(k->session->result) != k->kept_work) keep(k);
}

static void say(void *context, const char *line)
{
    dc_progress_say(((dc_keeper *)context)->shown, line);
}

void dc_keeper_start(dc_keeper *k, dc_session *s)
{
    *k = (dc_keeper){ { show, k, say }, s->options.progress, s };
    s->options.progress = &k->progress;
    keep(k);
}
