#include "base/curl.h"

#include "base/status.h"
#include "base/version.h"

#include <stdlib.h>

CURL *dc_curl_new(const char *url, struct curl_slist *headers, char *cause)
{
    CURL *curl = curl_easy_init();
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "detcheck/" DC_VERSION);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, cause);
#if LIBCURL_VERSION_NUM >= 0x075500
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
#else
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS, (long)(CURLPROTO_HTTP | CURLPROTO_HTTPS));
#endif
    static const char *const bundles[] = { "SSL_CERT_FILE", "CURL_CA_BUNDLE",
                                           "REQUESTS_CA_BUNDLE" };
    for (int i = 0; i < DC_COUNT(bundles); i++) {
        const char *path = getenv(bundles[i]);
        if (path && *path) curl_easy_setopt(curl, CURLOPT_CAINFO, path);
    }
    return curl;
}
