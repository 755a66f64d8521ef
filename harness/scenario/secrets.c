#include "harness/scenario/secrets.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <string.h>

/* A shorter value, such as vLLM's "EMPTY", keeps nothing out, and would cross out common words. */
enum { SHORTEST = 6, TELLING_START = 10 };

/* A tokenizer's special tokens are no secrets. */
#define NAME_END \
    "(key|(?<!bos.|eos.|eot.|pad.|unk.|stop.)token|secret|passw(or)?d|credentials?|authorization)"
#define VALUE "[\"']?((bearer|basic) +)?+\\K[^\\s\"'&$-][^\\s\"'&]*"

typedef enum { NAME, VALUE_IN_TEXT } pattern;

/* The first match from `*end` on, as the bytes from *start to *end. */
static bool find(size_t *start, size_t *end, pattern which, const char *text)
{
    static const char *const sources[] = {
        NAME_END "$",
        NAME_END "[\"']?[=:] *" VALUE "|--[\\w-]*" NAME_END " +" VALUE "|\\bbearer +" VALUE
                 "|://[^/:@\\s]*:\\K[^/@\\s]+(?=@)",
    };
    static pcre2_code *compiled[DC_COUNT(sources)];
    if (!compiled[which])
        compiled[which] = pcre2_compile((PCRE2_SPTR)sources[which], PCRE2_ZERO_TERMINATED,
                                        PCRE2_CASELESS, &(int){ 0 }, &(size_t){ 0 }, NULL);
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    bool is_found = pcre2_match(compiled[which], (PCRE2_SPTR)text, PCRE2_ZERO_TERMINATED, *end, 0,
                                match, NULL) >= 0;
    *start = is_found ? pcre2_get_ovector_pointer(match)[0] : 0;
    *end = is_found ? pcre2_get_ovector_pointer(match)[1] : 0;
    pcre2_match_data_free(match);
    return is_found;
}

bool dc_is_secret_name(const char *name)
{
    return find(&(size_t){ 0 }, &(size_t){ 0 }, NAME, name);
}

void dc_secrets_add(dc_strings *secrets, const char *value)
{
    for (int i = 0; i < secrets->n; i++)
        if (dc_streq(secrets->at[i], value)) return;
    if (value && strlen(value) >= SHORTEST) DC_PUSH(*secrets, dc_strdup(value));
}

/* --api-key takes all words up to the next flag, as vLLM's does. */
static void collect(dc_strings *secrets, const dc_node *node, bool is_secret)
{
    if (is_secret && !strstr(node->text, "${")) dc_secrets_add(secrets, node->text);
    for (size_t start, end = 0; find(&start, &end, VALUE_IN_TEXT, node->text);) {
        char *value = dc_strndup(node->text + start, end - start);
        dc_secrets_add(secrets, value);
        free(value);
    }
    const char *flag = "";
    for (int i = 0; i < node->items.n; i++) {
        const dc_node *item = node->items.at[i];
        bool is_flag = item->text[0] == '-';
        collect(secrets, item,
                node->kind == DC_NODE_MAP ? dc_is_secret_name(node->keys.at[i]->text)
                                          : is_secret || (!is_flag && dc_is_secret_name(flag)));
        if (is_flag || !dc_streq(flag, "--api-key"))
            flag = is_flag && !strchr(item->text, '=') ? item->text : "";
    }
}

void dc_secrets_collect(dc_strings *secrets, const dc_node *node)
{
    if (node) collect(secrets, node, false);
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

/* Of the longest end of the bytes with which a secret starts. */
static size_t size_of_open_end(const char *bytes, size_t size, const dc_strings *secrets)
{
    size_t longest = 0;
    for (int i = 0; i < secrets->n; i++)
        for (size_t n = DC_MIN(strlen(secrets->at[i]), size); n > longest; n--)
            if (!memcmp(bytes + size - n, secrets->at[i], n)) longest = n;
    return longest;
}

size_t dc_secrets_filter(char *bytes, size_t size, const void *secrets)
{
    for (size_t n; (n = size_of_open_end(bytes, size, secrets));)
        size -= n;
    dc_secrets_hide(bytes, size, secrets);
    return size;
}
