/* Request traces, in the forms of Mooncake and of Azure. They have no text: a request becomes
 * `random` tokens of its length, which equal hashes make equal. */
#include "harness/scenario/prompt_file/internal.h"

#include <math.h>
#include <string.h>
#include <time.h>

enum { DEFAULT_LIMIT = 1000, MAX_LENGTH = 1 << 24, FIRST_SEED = 1 << 20 };

static const char *const inputs[] = { "input_length", "ContextTokens", NULL }, *const outputs[] = {
    "output_length", "GeneratedTokens", NULL
};

bool dc_names_a_length(const char *name)
{
    return dc_is_among(inputs, name);
}

bool dc_is_request_of_trace(const json_t *row)
{
    return dc_field_among(NULL, row, inputs);
}

static dc_status read_length(int *out, dc_row_reader *r, const json_t *row,
                             const char *const *names, dc_error *err)
{
    const char *name = names[r->is_table];
    const json_t *value = dc_field_among(&name, row, names);
    if (!value) return dc_row_fail(err, r, "this request has no %s", name);
    dc_row_use(r, row, value);
    const char *text = json_string_value(value);
    if (text && strchr(text, '.') && strlen(strchr(text, '.')) == strlen(".000"))
        return dc_row_fail(err, r, "the %s '%s' may have a thousands separator", name, text);
    DC_TRY(dc_node_int(out, dc_node_from_json(&r->ids, value, r->at.file, r->at.line), name, 0,
                       MAX_LENGTH, err));
    if (*out == 0) dc_row_remark(r, "a length of 0 is taken as 1");
    *out = DC_MAX(*out, 1);
    return DC_OK;
}

/* Milliseconds, or a date and time as in ISO 8601. A NaN for anything else. */
static double milliseconds_of(const json_t *value)
{
    if (!json_is_string(value)) return json_is_number(value) ? json_number_value(value) : NAN;
    const char *text = json_string_value(value);
    char *end;
    double number = strtod(text, &end);
    if (end != text && !*end) return number;
    struct tm date = { 0 }, zone = { 0 };
    const char *at = strptime(text, "%Y-%m-%d", &date);
    at = at && (*at == ' ' || *at == 'T') ? strptime(at + 1, "%H:%M:%S", &date) : NULL;
    if (!at) return NAN;
    double fraction = *at == '.' ? strtod(at, &end) : 0;
    if (*at == '.') at = end;
    if (*at) at = strptime(at, "%z", &zone);
    return at && !*at ? 1000 * ((double)(timegm(&date) - zone.tm_gmtoff) + fraction) : NAN;
}

static dc_status read_arrival(double *out, dc_row_reader *r, const json_t *row, dc_error *err)
{
    const json_t *value = dc_field(row, "timestamp");
    double time = milliseconds_of(value);
    if (!isfinite(time))
        return dc_row_fail(err, r,
                           "a request's timestamp must be in milliseconds, or like 2024-01-31 "
                           "10:00:00.5, and not '%.60s'",
                           json_is_string(value) ? json_string_value(value) : "");
    dc_row_use(r, row, value);
    if (r->n_prompts == 0) r->first_arrival = time;
    *out = round(time - r->first_arrival);
    return *out >= 0 ? DC_OK
                     : dc_row_fail(err, r, "this request comes before the first; sort the trace");
}

/* A last block that is not full may lack its hash. */
static dc_status add_blocks(json_t *random, dc_row_reader *r, const json_t *row, int length,
                            dc_error *err)
{
    json_t *given = dc_field(row, "hash_ids");
    if (!given) return DC_OK;
    dc_row_use(r, row, given);
    json_t *hashes =
        json_is_string(given) ? json_loads(json_string_value(given), 0, NULL) : json_incref(given);
    int size = r->options.block_size ? r->options.block_size : DC_TRACE_BLOCK,
        n = (int)json_array_size(hashes);
    bool is_list = json_is_array(hashes);
    dc_json_extend(random, json_pack("{so? si}", "blocks", hashes, "block_size", size));
    if (!is_list) return dc_row_fail(err, r, "hash_ids must be a list of whole numbers");
    return n == length / size || n == DC_CEIL_DIV(length, size)
               ? DC_OK
               : dc_row_fail(err, r,
                             "%d hash_ids do not fit %d tokens in blocks of %d; give the trace's "
                             "'block_size'",
                             n, length, size);
}

dc_status dc_read_request_of_trace(dc_row_reader *r, const json_t *row, dc_error *err)
{
    int n_input, n_output, context = r->options.context;
    double arrival;
    DC_TRY(read_length(&n_input, r, row, inputs, err));
    DC_TRY(read_length(&n_output, r, row, outputs, err));
    DC_TRY(read_arrival(&arrival, r, row, err));
    if (!r->options.limit) r->options.limit = DEFAULT_LIMIT;
    json_t *random = json_pack("{si}", "seed", FIRST_SEED + r->n_prompts);
    dc_status st = add_blocks(random, r, row, n_input, err);
    if (context && n_input + n_output > context) {
        dc_row_remark(r, "some requests are cut to fit the model's context of %d", context);
        n_output = DC_MIN(n_output, DC_MAX(context / 2, context - n_input));
        n_input = DC_MIN(n_input, context - n_output);
    }
    json_object_set_new(random, "length", json_integer(n_input));
    /* Not every server can be told to go on past an end token. */
    json_t *entry =
        json_pack("{so s{si so*} sf}", "random", random, "generate", "max_tokens", n_output,
                  "ignore_eos", context ? json_true() : NULL, "arrival", arrival);
    if (st == DC_OK) st = dc_row_deliver(r, dc_row_node(r, entry), err);
    json_decref(entry);
    return st;
}
