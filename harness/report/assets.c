#include "harness/report/assets.h"

#include "base/embed.h"

#include <openssl/evp.h>
#include <openssl/sha.h>
#include <string.h>

#define EACH_ASSET(X) \
    X(page, css)      \
    X(page, js)       \
    X(head, html)     \
    X(report, html)   \
    X(runs, html)     \
    X(finding, html)  \
    X(output, html)   \
    X(heat, html)     \
    X(bars, html)     \
    X(gap, html)      \
    X(index, html)    \
    X(index, md)      \
    X(summary, md)    \
    X(junit, xml)

#define EMBED(stem, type) \
    DC_EMBED(dc_asset_##stem##_##type, "harness/report/assets/" #stem "." #type);
EACH_ASSET(EMBED)

const char *dc_asset(const char *name)
{
#define FIND(stem, type) \
    if (dc_streq(name, #stem "." #type)) return dc_asset_##stem##_##type;
    EACH_ASSET(FIND)
    abort();
}

static void admit(dc_text *out, const char *directive, const char *source)
{
    unsigned char hash[SHA256_DIGEST_LENGTH], base64[2 * SHA256_DIGEST_LENGTH];
    SHA256((const unsigned char *)source, strlen(source), hash);
    EVP_EncodeBlock(base64, hash, sizeof hash);
    dc_text_printf(out, "; %s 'sha256-%s'", directive, (const char *)base64);
}

void dc_asset_add_policy(dc_text *out)
{
    dc_text_puts(out, "default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:");
    admit(out, "style-src", dc_asset_page_css);
    admit(out, "script-src", dc_asset_page_js);
}
