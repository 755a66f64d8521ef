/* Changing bytes mostly breaks JSON, which tests only jansson. So three times in four, an input
 * that is JSON, or a safetensors file, has one of its values replaced, removed or repeated instead.
 */
#include "base/random.h"
#include "tools/fuzz/fuzz.h"

#include <string.h>

typedef struct {
    json_t *parent;
    const char *key; /* or NULL, in an array */
    size_t index;
} place;

typedef DC_LIST(place) places;

static void list_places(places *all, json_t *value)
{
    enum { MAX_PLACES_IN_ARRAY = 4 }; /* or long lists of numbers would get all the attention */
    const char *key;
    size_t i;
    json_t *member;
    json_object_foreach (value, key, member) {
        DC_PUSH(*all, (place){ value, key });
        list_places(all, member);
    }
    json_array_foreach (value, i, member) {
        if (i < MAX_PLACES_IN_ARRAY || !json_is_number(member))
            DC_PUSH(*all, (place){ value, NULL, i });
        list_places(all, member);
    }
}

static json_t *value_at(place p)
{
    return p.key ? json_object_get(p.parent, p.key) : json_array_get(p.parent, p.index);
}

static json_t *replacement(const json_t *old, const places *all, dc_random *random)
{
    static const char *const odd[] = { "null",
                                       "true",
                                       "false",
                                       "0",
                                       "1",
                                       "-1",
                                       "2",
                                       "255",
                                       "65536",
                                       "2147483647",
                                       "-2147483648",
                                       "4294967297",
                                       "9223372036854775807",
                                       "0.5",
                                       "1e308",
                                       "-1e-320",
                                       "\"\"",
                                       "\"nan\"",
                                       "\"\\u0000\"",
                                       "[]",
                                       "{}",
                                       "[[]]",
                                       "[null]" };
    int way = dc_random_int(random, 0, 3);
    if (way == 0) return json_deep_copy(value_at(all->at[dc_random_int(random, 0, all->n - 1)]));
    if (way == 1 && json_is_integer(old))
        return json_integer(json_integer_value(old) ^ (1 << dc_random_int(random, 0, 4)));
    if (way == 1 && json_string_length(old)) {
        uint8_t text[256];
        size_t size = DC_MIN(json_string_length(old), sizeof text);
        memcpy(text, json_string_value(old), size);
        return dc_json_from_bytes((char *)text, LLVMFuzzerMutate(text, size, sizeof text));
    }
    return json_loads(odd[dc_random_int(random, 0, DC_COUNT(odd) - 1)],
                      JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
}

static void change_a_value(json_t *root, dc_random *random)
{
    places all = { 0 };
    list_places(&all, root);
    if (all.n == 0) return;
    place p = all.at[dc_random_int(random, 0, all.n - 1)],
          donor = all.at[dc_random_int(random, 0, all.n - 1)];
    int way = dc_random_int(random, 0, 7);
    if (way == 0 && p.key)
        json_object_del(p.parent, p.key);
    else if (way == 0)
        json_array_remove(p.parent, p.index);
    else if (way == 1 && p.key && donor.key)
        json_object_set_new(p.parent, donor.key, json_deep_copy(value_at(donor)));
    else if (way == 1 && !p.key)
        json_array_append_new(p.parent, json_deep_copy(value_at(p)));
    else if (p.key)
        json_object_set_new(p.parent, p.key, replacement(value_at(p), &all, random));
    else
        json_array_set_new(p.parent, p.index, replacement(value_at(p), &all, random));
    free(all.at);
}

size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t max_size, unsigned seed)
{
    dc_random random = { seed };
    uint64_t n = UINT64_MAX;
    if (size >= sizeof n) memcpy(&n, bytes, sizeof n);
    size_t start = size >= sizeof n && n <= size - sizeof n ? sizeof n : 0,
           end = start ? start + n : size;
    json_t *root = dc_random_int(&random, 0, 3)
                       ? json_loadb((char *)bytes + start, end - start, JSON_ALLOW_NUL, NULL)
                       : NULL;
    for (int i = dc_random_int(&random, 1, 3); root && i > 0; i--)
        change_a_value(root, &random);
    char *text = json_dumps(root, JSON_COMPACT);
    json_decref(root);
    n = text ? strlen(text) : 0;
    bool fits = text && start + n + size - end <= max_size;
    if (fits) {
        memmove(bytes + start + n, bytes + end, size - end);
        memcpy(bytes + start, text, n);
        memcpy(bytes, &n, start);
    }
    free(text);
    return fits ? start + n + size - end : LLVMFuzzerMutate(bytes, size, max_size);
}
