#include "harness/check/session.h"

#include <stdarg.h>

dc_track dc_output_track(const dc_session *s, dc_output o)
{
    return (dc_track){ o.run->outcome.recording, o.pass * s->subject->prompts.n + o.prompt };
}

json_t *dc_output_json(const dc_session *s, dc_output o)
{
    return json_array_get(dc_json_at(o.run->outcome.json, "requests"),
                          dc_output_track(s, o).request);
}

dc_status dc_session_run(dc_outcome *out, const dc_session *s, dc_job *job, const char *purpose,
                         const char *id, dc_error *err)
{
    char *label = dc_format("%s: %s %s", s->scenario->name, purpose, id);
    dc_status st = dc_worker_run(out, job, &s->subject->model->taps, s->progress, label, err);
    free(label);
    dc_job_release(job);
    return st;
}

DC_PRINTF(2, 0) static void append(json_t *list, const char *format, va_list args)
{
    char message[2048];
    vsnprintf(message, sizeof message, format, args);
    for (size_t i = 0; i < json_array_size(list); i++)
        if (dc_streq(json_string_value(json_array_get(list, i)), message)) return;
    json_array_append_new(list, dc_json_from_string(message));
}

void dc_session_note(dc_session *s, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    append(dc_json_at(s->result, "notes"), format, args);
    va_end(args);
}

void dc_session_error(dc_session *s, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    append(dc_json_at(s->result, "errors"), format, args);
    va_end(args);
}
