/* digest.h: SHA-256 as lower-case hex, and the SHA-1 by which git names small files. */
#ifndef DC_DIGEST_H
#define DC_DIGEST_H

#include <stddef.h>

typedef struct dc_digest dc_digest;

typedef struct {
    char hex[65];
} dc_hash;

dc_digest *dc_digest_sha256(void);
dc_digest *dc_digest_sha1(void);
void dc_digest_add(dc_digest *digest, const void *bytes, size_t size);
dc_hash dc_digest_finish(dc_digest *digest); /* frees it */

dc_hash dc_sha256(const void *bytes, size_t size);

#endif
