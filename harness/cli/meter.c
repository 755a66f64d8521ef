#include "harness/cli/meter.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum { BAR = 20, COLUMNS = 79, FIRST_PAUSE = 10, LONGEST_PAUSE = 30, SECONDS_FOR_A_PACE = 3 };

static void take_report(dc_meter *m, const char *label, double fraction, double now)
{
    if (!*m->label || fraction < m->fraction) {
        m->first_time = now;
        m->first_fraction = fraction;
    }
    snprintf(m->label, sizeof m->label, "%s", label);
    m->fraction = fraction;
}

static void add_time_left(dc_text *out, const dc_meter *m, double now)
{
    double done = m->fraction - m->first_fraction, seconds = now - m->first_time;
    if (done <= 0 || seconds < SECONDS_FOR_A_PACE || m->fraction == 1) return;
    double left = seconds * (1 - m->fraction) / done;
    if (left < 100)
        dc_text_printf(out, ", %.0f s left", ceil(left));
    else if (left < 100 * 60)
        dc_text_printf(out, ", %.0f min left", left / 60);
    else
        dc_text_printf(out, ", %.1f h left", left / 3600);
}

static void add_bar(dc_text *out, const dc_meter *m, double now)
{
    dc_text_puts(out, "\r\033[K");
    size_t start = out->size;
    dc_text_printf(out, "[%-*.*s] %3.0f%%", BAR, (int)(m->fraction * BAR), "####################",
                   100 * m->fraction);
    add_time_left(out, m, now);
    dc_text_puts(out, " ");
    size_t used = DC_MIN(out->size - start, COLUMNS);
    dc_text_add_visible(out, m->label, strnlen(m->label, COLUMNS - used));
}

static void add_line(dc_text *out, const dc_meter *m, double now)
{
    dc_text_add_visible(out, m->label, strlen(m->label));
    if (m->fraction > 0) dc_text_printf(out, ": %.0f%%", 100 * m->fraction);
    add_time_left(out, m, now);
    dc_text_puts(out, "\n");
}

void dc_meter_update(dc_text *out, dc_meter *m, const char *label, double fraction, double now,
                     bool is_terminal)
{
    if (!label) {
        if (m->has_bar) dc_text_puts(out, "\r\033[K");
        *m = (dc_meter){ 0 };
        return;
    }
    if (fraction >= 0) take_report(m, label, fmin(fraction, 1), now);
    if (m->next_time == 0) m->next_time = now + (is_terminal ? 0.5 : FIRST_PAUSE);
    if (now < m->next_time || !*m->label) return;
    m->n_lines++;
    m->next_time =
        now + (is_terminal ? 0.1 : fmin(FIRST_PAUSE * (m->n_lines + 1.0), LONGEST_PAUSE));
    m->has_bar = is_terminal;
    (is_terminal ? add_bar : add_line)(out, m, now);
}
