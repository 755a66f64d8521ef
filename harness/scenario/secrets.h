/* secrets.h: keys and passwords, wherever a scenario holds them. They are crossed out of all that
 * detcheck prints or writes, before it does so. */
#ifndef DC_SECRETS_H
#define DC_SECRETS_H

#include "harness/scenario/node.h"

bool dc_is_secret_name(const char *name);                    /* of a variable, a field or a flag */
void dc_secrets_add(dc_strings *secrets, const char *value); /* NULL adds nothing */

/* Adds what follows a secret's name: in a mapping, in an argv, and within a string, as in
 * --api-key=K, HF_TOKEN=K, ?key=K, Bearer K or https://user:K@host. `node` may be NULL. */
void dc_secrets_collect(dc_strings *secrets, const dc_node *node);

/* In place. A quotation may end inside a secret, so its start is enough. */
void dc_secrets_hide(char *bytes, size_t size, const dc_strings *secrets);
void dc_secrets_hide_in_json(json_t *value, const dc_strings *secrets);

/* A dc_output_filter. It holds back an end that may be the start of a secret. */
size_t dc_secrets_filter(char *bytes, size_t size, const void *secrets);

#endif
