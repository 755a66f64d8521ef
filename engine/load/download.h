/* download.h: one file from a Hugging Face hub, over HTTP. */
#ifndef DC_DOWNLOAD_H
#define DC_DOWNLOAD_H

#include "base/progress.h"
#include "base/text.h"

#include <stdbool.h>

typedef struct {
    long status;     /* of HTTP */
    char commit[48]; /* these three are the hub's own word, never its CDN's */
    char etag[72];
    long long size; /* or -1 if the hub does not say */
    char error_code[48];
} dc_remote_file;

/* Fails only if no server answers. `token` may be NULL, and goes to no other host. */
dc_status dc_download_head(dc_remote_file *out, const char *url, const char *token, dc_error *err);

/* Appends a small document. Like the above, it fails only if no server answers. */
dc_status dc_download_text(dc_text *out, dc_remote_file *remote, const char *url, const char *token,
                           dc_error *err);

/* Continues PATH.incomplete, and renames it to `path` once its content matches the etag. */
dc_status dc_download_file(const char *path, const char *url, const char *token,
                           const dc_remote_file *remote, const dc_progress *progress,
                           dc_error *err);

#endif
