/* fields.h: finds a field of a row of JSON that somebody else's program wrote. */
#ifndef DC_FIELDS_H
#define DC_FIELDS_H

#include "base/json.h"

/* As it is spelled, or else in any letter case; or else as a dotted path. NULL if it is absent or
 * null. */
json_t *dc_field(const json_t *row, const char *name);

/* The first of `names`, which NULL ends, that the row has. `name` may be NULL. */
json_t *dc_field_among(const char **name, const json_t *row, const char *const *names);

bool dc_is_among(const char *const *names, const char *name); /* in any letter case */

DC_NONNULL char *
dc_field_names(const json_t *row); /* "a, b, c", for a message; the caller frees it */

#endif
