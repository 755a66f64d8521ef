/* config_keys.h: typed reading of config.json. The first failure is kept, with the file and line,
 * and later reads give harmless values, so that a caller checks once, at the end. */
#ifndef DC_CONFIG_KEYS_H
#define DC_CONFIG_KEYS_H

#include "base/json.h"

typedef struct {
    const char *path;
    json_t *given, *defaults; /* a key is read only if the defaults have it */
    dc_status status;
    dc_error *err;
    const char *within; /* the key of the object that `given` is, or NULL */
} dc_keys;

void dc_keys_accept(dc_keys *keys, const char *defaults); /* a JSON object of more of those */

void dc_keys_fail(dc_keys *keys, const char *key, const char *format, ...) DC_PRINTF(3, 4);

/* The same, for a sound value that we do not compute. */
#define dc_keys_refuse(keys, ...)           \
    do {                                    \
        if ((keys)->status != DC_OK) break; \
        dc_keys_fail(keys, __VA_ARGS__);    \
        (keys)->status = DC_UNSUPPORTED;    \
    } while (0)

/* `spellings` is one key, or several with spaces between. NULL for null or for no such key. */
const json_t *dc_keys_get(const dc_keys *keys, const char *spellings, const char **key);

/* These give `fallback` where dc_keys_get gives NULL. */
int dc_keys_int(dc_keys *keys, const char *spellings, int low, int high, int fallback);
double dc_keys_positive(dc_keys *keys, const char *spellings, double fallback);
bool dc_keys_bool(dc_keys *keys, const char *spellings, bool fallback);
int dc_keys_choice(dc_keys *keys, const char *spellings, const char *const *names, int fallback);

/* Refuses, or notes, the keys that the defaults lack. */
void dc_keys_check_the_rest(dc_keys *keys, dc_strings *notes);

#endif
