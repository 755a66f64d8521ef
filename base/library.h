/* library.h: shared libraries that are opened at run time, and stay open.
 *
 * List the functions in a macro, as X(name) each. DC_FUNCTION then declares a struct's members and
 * DC_SYMBOL fills a table for them, both under whatever versioned name the header gives each. */
#ifndef DC_LIBRARY_H
#define DC_LIBRARY_H

#include "base/status.h"

#include <stddef.h>

typedef struct {
    const char *name;
    size_t offset;
} dc_symbol;

#define DC_STRING(name) #name
#define DC_FUNCTION(name) __typeof__(name) *name;
#define DC_SYMBOL(type, name) { DC_STRING(name), offsetof(type, name) },

/* Fills all of `functions` or fails. `symbols` ends with a NULL name. Returns the handle. */
void *dc_library_open(void *functions, const char *file, const dc_symbol *symbols, dc_error *err);

#endif
