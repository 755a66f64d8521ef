#include "base/status.h"

#include <stdarg.h>
#include <stdio.h>

void dc_error_set(dc_error *err, const char *format, ...)
{
    dc_error fresh;
    va_list args;
    va_start(args, format);
    vsnprintf(fresh.message, sizeof fresh.message, format, args);
    va_end(args);
    *err = fresh;
}
