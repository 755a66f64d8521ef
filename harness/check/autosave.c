#include "harness/check/autosave.h"

#include "base/clock.h"
#include "harness/result/verdict.h"

/* Saving takes a twentieth of the time at most. */
enum { MIN_PAUSE_SECONDS = 1, PAUSE_PER_COST = 20 };

/* Grows whenever a run starts or ends. */
static long long work_of(const json_t *result)
{
    return (long long)json_array_size(dc_json_at(result, "runs")) +
           dc_json_long(result, "comparisons");
}

static void save_now(dc_autosave *a)
{
    const dc_runner *r = a->runner;
    double start = dc_seconds();
    json_t *copy = json_deep_copy(r->result);
    dc_json_add_line(dc_json_at(copy, "errors"),
                     "the check did not finish: detcheck was killed, or is still running");
    dc_verdict_settle(copy, r->scenario->expect);
    dc_secrets_hide_in_json(copy, &r->scenario->secrets);
    a->save(copy, r->folder, r->scenario->path);
    json_decref(copy);
    double end = dc_seconds();
    a->due = end + DC_MAX(MIN_PAUSE_SECONDS, PAUSE_PER_COST * (end - start));
    a->saved_work = work_of(r->result);
}

static void show(void *context, const char *label, double fraction)
{
    dc_autosave *a = context;
    dc_progress_show(a->shown, label, fraction);
    if (dc_seconds() > a->due && work_of(a->runner->result) != a->saved_work) save_now(a);
}

static void say(void *context, const char *line)
{
    dc_progress_say(((dc_autosave *)context)->shown, line);
}

void dc_autosave_start(dc_autosave *a, dc_runner *r, dc_saver *save)
{
    *a = (dc_autosave){ { show, a, say }, r->progress, r, save };
    r->progress = &a->progress;
    save_now(a);
}
