/* curl.h: a libcurl handle as all our requests have it: HTTP and HTTPS only, with the certificates
 * that the environment names. */
#ifndef DC_CURL_H
#define DC_CURL_H

#include <curl/curl.h>

/* `headers` and `cause`, of CURL_ERROR_SIZE bytes, must outlive it. */
CURL *dc_curl_new(const char *url, struct curl_slist *headers, char *cause);

#endif
