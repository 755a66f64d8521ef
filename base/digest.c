#include "base/digest.h"

#include <openssl/evp.h>
#include <stdio.h>
#include <unistd.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "hashes and file formats assume a little-endian machine"
#endif

/* Hashes that OpenSSL failed to compute would all be equal, so there is no going on. */
static void require(int succeeded)
{
    if (succeeded) return;
    fputs("detcheck: OpenSSL cannot compute a digest\n", stderr);
    _exit(2);
}

static dc_digest *start(const EVP_MD *kind)
{
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    require(context && EVP_DigestInit_ex(context, kind, NULL));
    return (dc_digest *)context;
}

dc_digest *dc_digest_sha256(void)
{
    return start(EVP_sha256());
}

dc_digest *dc_digest_sha1(void)
{
    return start(EVP_sha1());
}

void dc_digest_add(dc_digest *digest, const void *bytes, size_t size)
{
    require(EVP_DigestUpdate((EVP_MD_CTX *)digest, bytes, size));
}

dc_hash dc_digest_finish(dc_digest *digest)
{
    unsigned char raw[EVP_MAX_MD_SIZE];
    unsigned size = 0;
    require(EVP_DigestFinal_ex((EVP_MD_CTX *)digest, raw, &size));
    EVP_MD_CTX_free((EVP_MD_CTX *)digest);
    dc_hash hash = { { 0 } };
    for (size_t i = 0; i < size; i++)
        snprintf(hash.hex + 2 * i, 3, "%02x", raw[i]);
    return hash;
}

dc_hash dc_sha256(const void *bytes, size_t size)
{
    dc_digest *digest = dc_digest_sha256();
    dc_digest_add(digest, bytes, size);
    return dc_digest_finish(digest);
}
