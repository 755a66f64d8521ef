#include "harness/mismatch/line.h"

#include "base/python_json.h"
#include "harness/mismatch/rollouts.h"

#include <string.h>

static const char *skip_spaces(const char *at)
{
    while (*at == ' ' || *at == '\t' || *at == '\r' || *at == '\n')
        at++;
    return at;
}

static bool is_digit(char c)
{
    return c >= '0' && c <= '9';
}

/* Returns its end, or NULL if no number starts here. */
static const char *read_number(double *out, const char *at)
{
    static const struct {
        const char *word;
        double value;
    } words[] = { { "true", 1 },      { "false", 0 },           { "null", DC_NO_LOGPROB },
                  { "NaN", NAN },     { "Infinity", INFINITY }, { "-Infinity", -INFINITY },
                  { "\"nan\"", NAN }, { "\"inf\"", INFINITY },  { "\"-inf\"", -INFINITY } };
    if (!is_digit(at[*at == '-'])) {
        for (int i = 0; i < DC_COUNT(words); i++) {
            *out = words[i].value;
            if (dc_starts_with(at, words[i].word)) return at + strlen(words[i].word);
        }
        return NULL;
    }
    const char *end = at;
    for (*out = 0; is_digit(*end) && end - at < 15; end++)
        *out = 10 * *out + (*end - '0');
    if (*end == ',' || *end == ']') return end; /* an id or a mask, at a tenth of strtod's cost */
    char *rest;
    *out = strtod(at, &rest);
    return rest;
}

/* `at` follows a bracket. Returns what follows the list, or NULL if it holds more than numbers. */
static const char *lift_list(dc_json_line *line, const char *at)
{
    int start = line->numbers.n;
    for (double value; (at = read_number(&value, skip_spaces(at))); at++) {
        DC_PUSH(line->numbers, value);
        at = skip_spaces(at);
        if (*at == ']') return at + 1;
        if (*at != ',') break;
    }
    line->numbers.n = start;
    return NULL;
}

static void lift_lists(dc_json_line *line, const dc_text *text)
{
    const char *copied = text->bytes;
    bool is_in_string = false;
    for (const char *at = copied, *end; *(at += strcspn(at, "\"\\["));) {
        char c = *at++;
        if (c == '\\' && *at) at++;
        if (c == '"') is_in_string = !is_in_string;
        if (c != '[' || is_in_string || !(end = lift_list(line, at))) continue;
        dc_text_add(&line->rest, copied, at - copied);
        dc_text_printf(&line->rest, "%d]", line->ends.n);
        DC_PUSH(line->ends, line->numbers.n);
        copied = at = end;
    }
    dc_text_add(&line->rest, copied, text->bytes + text->size - copied);
}

dc_status dc_json_line_parse(dc_json_line *line, const dc_text *text, dc_error *err)
{
    line->numbers.n = line->ends.n = 0;
    line->rest.size = 0;
    lift_lists(line, text);
    dc_python_json_mend(&line->rest, DC_NOT_FINITE_AS_STRING);
    json_error_t cause;
    json_decref(line->json);
    line->json = json_loadb(line->rest.bytes, line->rest.size,
                            JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, &cause);
    return line->json ? DC_OK : dc_fail(err, "each line must be a JSON object: %s", cause.text);
}

void dc_json_line_release(dc_json_line *line)
{
    json_decref(line->json);
    free(line->numbers.at);
    free(line->ends.at);
    free(line->rest.bytes);
}

dc_numbers dc_json_line_numbers(const dc_json_line *line, const json_t *value)
{
    static const double none[1];
    if (json_array_size(value) == 1 && json_is_array(json_array_get(value, 0)))
        value = json_array_get(value, 0);
    if (json_is_array(value) && !json_array_size(value)) return (dc_numbers){ none, 0 };
    const json_t *place = json_array_size(value) == 1 ? json_array_get(value, 0) : NULL;
    json_int_t k = json_is_integer(place) ? json_integer_value(place) : -1;
    if (k < 0 || k >= line->ends.n) return (dc_numbers){ 0 };
    int start = k ? line->ends.at[k - 1] : 0;
    return (dc_numbers){ line->numbers.at + start, line->ends.at[k] - start };
}
