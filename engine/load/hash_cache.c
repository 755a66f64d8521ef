#include "engine/load/hash_cache.h"

#include "base/version.h"

#include <string.h>

/* A write within the clock tick of the last one leaves a file's times as they were, and a tick can
 * be 2 s. Images that are built to be reproducible give all files a made-up time before 2000. */
enum { SETTLED_SECONDS = 3, YEAR_2000 = 946684800, N_DIGITS = 64 };

static bool shows_changes(const dc_file_stamp *s)
{
    return s->changed.tv_sec > YEAR_2000 &&
           DC_MAX(s->changed.tv_sec, s->modified.tv_sec) + SETTLED_SECONDS < s->seen.tv_sec;
}

static void add_file(dc_text *key, const dc_mapping *file)
{
    const dc_file_stamp *s = &file->stamp;
    dc_text_printf(key, "%zu %llu %llu %lld.%09ld %lld.%09ld\n", file->size,
                   (unsigned long long)s->device, (unsigned long long)s->inode,
                   (long long)s->modified.tv_sec, s->modified.tv_nsec, (long long)s->changed.tv_sec,
                   s->changed.tv_nsec);
}

char *dc_hash_cache_entry(const dc_checkpoint *c, dc_hash config)
{
    dc_text key = { 0 };
    dc_text_printf(&key, "%s %s\n", DC_VERSION, config.hex);

    /* The numbers of devices mean other disks after a boot, and on hosts that share a home. */
    bool is_sure = c->files.n > 0 && dc_file_read(&key, "/proc/sys/kernel/random/boot_id", 1 << 20,
                                                  &(dc_error){ "" }) == DC_OK;
    for (int i = 0; i < c->files.n; i++) {
        is_sure &= shows_changes(&c->files.at[i].mapping.stamp);
        add_file(&key, &c->files.at[i].mapping);
    }
    const char *home = getenv("XDG_CACHE_HOME");
    char *spelt = dc_format("%s/detcheck/hashes/%s", home && *home ? home : "~/.cache",
                            dc_sha256(key.bytes, key.size).hex),
         *path = dc_path_resolve(".", spelt);
    free(spelt);
    free(key.bytes);
    if (is_sure && *path == '/') return path;
    free(path);
    return NULL;
}

/* The hash, and a seal that ties it to the entry's name. The caller frees it. */
static char *text_of(const char *entry, dc_hash hash)
{
    char *sealed = dc_format("%s %s", strrchr(entry, '/'), hash.hex),
         *text = dc_format("%s %s\n", hash.hex, dc_sha256(sealed, strlen(sealed)).hex);
    free(sealed);
    return text;
}

bool dc_hash_cache_read(dc_hash *out, const char *entry)
{
    dc_text found = { 0 };
    *out = (dc_hash){ "" };
    if (dc_file_read(&found, entry, 1 << 20, &(dc_error){ "" }) == DC_OK && found.size > N_DIGITS)
        memcpy(out->hex, found.bytes, N_DIGITS);
    char *wanted = text_of(entry, *out);
    bool is_whole = dc_streq(found.bytes, wanted);
    free(wanted);
    free(found.bytes);
    return is_whole;
}

dc_status dc_hash_cache_write(const char *entry, dc_hash hash, dc_error *err)
{
    char *text = text_of(entry, hash);
    dc_status st = dc_file_write(entry, text, strlen(text), err);
    free(text);
    return st;
}
