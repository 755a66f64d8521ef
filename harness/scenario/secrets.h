/* secrets.h: the API key, and the values of variables that are named like secrets. They are crossed
 * out of all that detcheck writes, wherever a server or a scenario has put them. */
#ifndef DC_SECRETS_H
#define DC_SECRETS_H

#include "base/json.h"

bool dc_is_secret_name(const char *variable);
void dc_secrets_add(dc_strings *secrets, const char *value); /* NULL adds nothing */

/* In place. A quotation may end inside a secret, so its start is enough. */
void dc_secrets_hide(char *bytes, size_t size, const dc_strings *secrets);
void dc_secrets_hide_in_json(json_t *value, const dc_strings *secrets);
void dc_secrets_hide_in_file(const char *path, const dc_strings *secrets);

#endif
