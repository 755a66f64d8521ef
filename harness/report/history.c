#include "harness/report/history.h"

#include "base/digest.h"
#include "base/version.h"
#include "harness/report/record.h"
#include "harness/report/view.h"
#include "harness/result/verdict.h"

#include <string.h>

enum { FORMAT = 1, MAX_ENTRIES = 90, MAX_FACTS = 48, MAX_TEXT = 200 };

static bool is_entry(const json_t *entry)
{
    return *dc_json_string(entry, "id") && json_is_string(dc_json_at(entry, "started")) &&
           json_is_integer(dc_json_at(entry, "exit_status")) &&
           json_is_object(dc_json_at(entry, "environment"));
}

static bool is_sound(const json_t *history)
{
    const char *name;
    json_t *scenarios = dc_json_at(history, "scenarios"), *entries, *entry;
    json_object_foreach (scenarios, name, entries) {
        size_t i;
        json_array_foreach (entries, i, entry)
            if (!is_entry(entry)) return false;
        if (i == 0) return false;
    }
    return json_is_object(scenarios) && dc_json_long(history, "format") == FORMAT &&
           dc_streq(dc_json_string(history, "detcheck"), "history");
}

dc_status dc_history_load(json_t **out, const char *path, dc_error *err)
{
    dc_status st = dc_json_load(out, path, 0, err);
    if (st == DC_NOT_FOUND) {
        *out = json_pack("{ss si s{}}", "detcheck", "history", "format", FORMAT, "scenarios");
        return DC_OK;
    }
    if (st != DC_OK) return dc_fail(err, "%s; mend it, or move it away", err->message);
    if (is_sound(*out)) return DC_OK;
    bool is_newer = dc_json_long(*out, "format") > FORMAT;
    json_decref(*out);
    *out = NULL;
    if (is_newer)
        return dc_fail(
            err, "%s: this history has a newer format than detcheck " DC_VERSION " reads", path);
    return dc_fail(err, "%s: this is not a history, or it is damaged; mend it, or move it away",
                   path);
}

/* A long text ends in a digest of the whole, so that a change in the rest still shows. */
static json_t *shortened(const char *text)
{
    size_t size = strlen(text);
    if (size <= MAX_TEXT) return dc_json_from_string(text);
    return json_sprintf("%.*s… (%.8s)", (int)dc_utf8_valid_prefix(text, MAX_TEXT), text,
                        dc_sha256(text, size).hex);
}

static json_t *environment_of(const json_t *result)
{
    json_t *all = dc_view_flat(dc_json_at(result, "environment")), *kept = json_object(), *value;
    if (dc_json_at(result, "model.sha256"))
        json_object_set(all, "model.sha256", dc_json_at(result, "model.sha256"));
    const char *key;
    json_object_foreach (all, key, value) {
        if (json_object_size(kept) == MAX_FACTS || strlen(key) > MAX_TEXT) continue;
        char *text = dc_words_value(value);
        json_object_set_new(kept, key, shortened(text));
        free(text);
    }
    json_decref(all);
    return kept;
}

/* All errors share one headline, so the first error itself says more. */
static char *headline_of(const json_t *result)
{
    const char *error = dc_words_item(dc_json_at(result, "errors"), 0);
    return *error ? dc_strdup(error) : dc_words_headline(result);
}

static json_t *entry_of(const json_t *result)
{
    char *whole = json_dumps(result, JSON_ENCODE_ANY | JSON_SORT_KEYS),
         *headline = headline_of(result);
    json_t *entry = json_pack(
        "{so so si so so so}", "id", json_sprintf("%.16s", dc_sha256(whole, strlen(whole)).hex),
        "started", shortened(dc_json_string(result, "started")), "exit_status",
        dc_record_status(result), "verdict", shortened(dc_json_string(result, "verdict")),
        "headline", shortened(headline), "environment", environment_of(result));
    free(headline);
    free(whole);
    return entry;
}

static const char *time_at(const json_t *entries, size_t i)
{
    return dc_json_string(json_array_get(entries, i), "started");
}

dc_onset dc_history_onset(const json_t *entries)
{
    int last = (int)json_array_size(entries) - 1,
        trouble = dc_record_status(json_array_get(entries, last));
    dc_onset onset = { -1, -1 };
    for (int i = last; i >= 0 && trouble != DC_EXIT_PASSED && onset.before < 0; i--) {
        int status = dc_record_status(json_array_get(entries, i));
        if (status == trouble)
            onset.first = i;
        else if (status != DC_EXIT_ERROR)
            onset.before = i;
    }
    return onset;
}

/* The two entries of an onset stay, however old they are. */
static void drop_oldest_entry(json_t *entries)
{
    dc_onset onset = dc_history_onset(entries);
    int oldest = 0;
    while (oldest == onset.before || oldest == onset.first)
        oldest++;
    json_array_remove(entries, oldest);
}

static void insert(json_t *entries, json_t *entry)
{
    size_t place = 0;
    for (size_t i = 0; i < json_array_size(entries); i++) {
        if (json_equal(dc_json_at(json_array_get(entries, i), "id"), dc_json_at(entry, "id")))
            return;
        if (strcmp(time_at(entries, i), dc_json_string(entry, "started")) <= 0) place = i + 1;
    }
    json_array_insert(entries, place, entry);
}

void dc_history_add(json_t *history, const json_t *result)
{
    json_t *scenarios = dc_json_at(history, "scenarios"), *entry = entry_of(result),
           *key = shortened(dc_json_string(result, "scenario"));
    const char *name = json_string_value(key);
    if (!json_object_get(scenarios, name)) json_object_set_new(scenarios, name, json_array());
    json_t *entries = json_object_get(scenarios, name);
    insert(entries, entry);
    while (json_array_size(entries) > MAX_ENTRIES)
        drop_oldest_entry(entries);
    json_decref(key);
    json_decref(entry);
}
