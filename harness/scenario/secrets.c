#include "harness/scenario/secrets.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* A shorter value, such as vLLM's "EMPTY", keeps nothing out, and would cross out common words. */
enum { SHORTEST = 6, TELLING_START = 10 };

bool dc_is_secret_name(const char *variable)
{
    static const char *const endings[] = { "KEY", "TOKEN", "SECRET", "PASSWORD" };
    for (int i = 0; i < DC_COUNT(endings); i++)
        if (dc_ends_with(variable, endings[i])) return true;
    return false;
}

void dc_secrets_add(dc_strings *secrets, const char *value)
{
    for (int i = 0; i < secrets->n; i++)
        if (dc_streq(secrets->at[i], value)) return;
    if (value && strlen(value) >= SHORTEST) DC_PUSH(*secrets, dc_strdup(value));
}

void dc_secrets_hide(char *bytes, size_t size, const dc_strings *secrets)
{
    for (int i = 0; i < secrets->n && size; i++) {
        const char *secret = secrets->at[i];
        for (char *at = bytes;
             (at = memmem(at, bytes + size - at, secret, DC_MIN(strlen(secret), TELLING_START)));)
            for (const char *c = secret; *c && at < bytes + size && *at == *c; c++)
                *at++ = 'x';
    }
}

void dc_secrets_hide_in_json(json_t *value, const dc_strings *secrets)
{
    if (!secrets->n) return;
    if (json_is_string(value)) {
        char *text = dc_strndup(json_string_value(value), json_string_length(value));
        dc_secrets_hide(text, json_string_length(value), secrets);
        json_string_setn(value, text, json_string_length(value));
        free(text);
    }
    size_t i;
    const char *key;
    json_t *member;
    json_array_foreach (value, i, member)
        dc_secrets_hide_in_json(member, secrets);
    json_object_foreach (value, key, member)
        dc_secrets_hide_in_json(member, secrets);
}

void dc_secrets_hide_in_file(const char *path, const dc_strings *secrets)
{
    int fd = secrets->n ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (fd < 0) return;
    off_t size = lseek(fd, 0, SEEK_END);
    char *bytes =
        size > 0 ? mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0) : MAP_FAILED;
    close(fd);
    if (bytes == MAP_FAILED) return;
    dc_secrets_hide(bytes, size, secrets);
    munmap(bytes, size);
}
