#include "harness/mismatch/row.h"

#include <ctype.h>
#include <limits.h>
#include <string.h>
#include <strings.h>

typedef enum {
    ROLLOUT = DC_SAMPLER,
    TRAINER = DC_TRAINER,
    LOGPROBS,
    MASK,
    ATTENTION_MASK,
    PROMPT_MASK,
    PROMPT_IDS,
    OUTPUT_IDS,
    TOKENS, /* the last that is a list of numbers */
    RESPONSE_LENGTH,
    SAMPLE_MASK,
    PIECES,
    ID,
} field;
_Static_assert(ID + 1 == DC_N_FIELDS, "dc_fields has room for each");

/* The first name is the role's own. For the two sides it is only that, and no field's. */
static const char *const usual_names[DC_N_FIELDS][8] = {
    [ROLLOUT] = { "rollout", "rollout_logprobs", "rollout_log_probs", "generation_logprobs",
                  "sampling_per_token_logps" },
    [TRAINER] = { "trainer", "trainer_logprobs", "prev_logprobs", "old_log_probs",
                  "old_per_token_logps" },
    [LOGPROBS] = { "logprobs", "log_probs" },
    [MASK] = { "mask", "loss_mask", "loss_masks", "response_mask", "token_loss_mask",
               "completion_mask" },
    [ATTENTION_MASK] = { "attention_mask" },
    [PROMPT_MASK] = { "prompt_mask" },
    [PROMPT_IDS] = { "prompt_ids", "prompt_token_ids" },
    [OUTPUT_IDS] = { "output_ids", "responses", "response_ids", "completion_ids" },
    [TOKENS] = { "tokens", "token_ids", "input_ids" },
    [RESPONSE_LENGTH] = { "response_length", "response_lengths" },
    [SAMPLE_MASK] = { "sample_mask", "sample_loss_mask" },
    [PIECES] = { "pieces" },
    [ID] = { "id", "request_id" },
};

dc_status dc_fields_map(dc_fields *fields, const char *role_is_name, dc_error *err)
{
    const char *roles[DC_N_FIELDS + 1] = { 0 };
    size_t size = strcspn(role_is_name, "=");
    for (int f = 0; f < DC_N_FIELDS; f++) {
        roles[f] = usual_names[f][0];
        if (strlen(roles[f]) != size || !dc_starts_with(role_is_name, roles[f]) ||
            !role_is_name[size])
            continue;
        fields->names[f] = role_is_name + size + 1;
        return DC_OK;
    }
    char *all = dc_name_list(roles);
    dc_error_set(err, "--field needs ROLE=NAME, where ROLE is %s", all);
    free(all);
    return DC_ERROR;
}

dc_status dc_fields_check_met(const dc_fields *fields, dc_error *err)
{
    for (int f = 0; f < DC_N_FIELDS; f++)
        if (fields->names[f] && *fields->names[f] && !(fields->met & 1U << f))
            return dc_fail(err, "no row has the field '%.60s', which --field names for %s",
                           fields->names[f], usual_names[f][0]);
    return DC_OK;
}

bool dc_fields_count_all(const dc_fields *fields)
{
    return dc_streq(fields->names[MASK], "");
}

void dc_fields_list(dc_strings *out, const dc_fields *fields)
{
    for (int f = 0; f < DC_N_FIELDS; f++) {
        for (const char *const *name = usual_names[f]; *name; name++)
            DC_PUSH(*out, dc_strdup(*name));
        if (!fields->names[f]) continue;
        char *own = dc_strdup(fields->names[f]);
        for (char *c = own; *c; c++)
            *c = (char)tolower((unsigned char)*c);
        DC_PUSH(*out, own);
        DC_PUSH(*out, dc_strndup(own, strcspn(own, ".")));
    }
}

typedef struct {
    const char *key; /* NULL if the row lacks it */
    const json_t *json;
    dc_numbers list;
} found;

static bool is_usual(const dc_fields *fields, field f, const char *key)
{
    for (int other = 0; other < DC_N_FIELDS; other++)
        if (dc_streq(fields->names[other], key)) return false;
    for (const char *const *name = usual_names[f] + (f <= TRAINER); *name; name++)
        if (!strcasecmp(*name, key)) return true;
    return false;
}

static bool are_equal(dc_numbers a, dc_numbers b)
{
    bool is_so = a.at && b.at && a.n == b.n;
    for (int i = 0; is_so && i < a.n; i++)
        is_so = a.at[i] == b.at[i];
    return is_so;
}

/* A name of the user's comes first. The usual ones still serve the other file, which may lack it.
 */
static dc_status find(found *out, const json_t *row, const dc_json_line *line, dc_fields *fields,
                      field f, dc_error *err)
{
    const char *key = fields->names[f];
    if (key && !*key) return DC_OK;
    json_t *value = key ? json_object_get(row, key) : NULL;
    if (key && !value) value = dc_json_at(row, key);
    if (value) {
        fields->met |= 1U << f;
        *out = (found){ key, value, dc_json_line_numbers(line, value) };
        return DC_OK;
    }
    json_object_foreach ((json_t *)row, key, value) {
        if (json_is_null(value) || !is_usual(fields, f, key)) continue;
        found next = { key, value, dc_json_line_numbers(line, value) };
        if (out->key && f != ID && !are_equal(out->list, next.list))
            return dc_fail(err, "both '%s' and '%s' could be meant; choose with --field %s=NAME",
                           out->key, key, usual_names[f][0]);
        if (!out->key || !strcasecmp(key, "id")) *out = next;
    }
    return DC_OK;
}

static dc_status fail_for_no_logprobs(const json_t *row, dc_error *err)
{
    dc_text keys = { 0 };
    const char *key;
    json_t *value;
    json_object_foreach ((json_t *)row, key, value)
        if (keys.size < 400) dc_text_printf(&keys, "%s%.40s", keys.size ? ", " : "", key);
    dc_error_set(err,
                 "it has no logprobs under a usual name; use --field rollout=NAME and --field "
                 "trainer=NAME. Its fields are: %s",
                 keys.size ? keys.bytes : "none");
    free(keys.bytes);
    return DC_ERROR;
}

static dc_status fail_for_lengths(const found *a, const found *b, dc_error *err)
{
    return dc_fail(err, "'%s' has %d values and '%s' has %d", a->key, a->list.n, b->key, b->list.n);
}

/* vLLM writes -9999 for minus infinity. */
static dc_status read_logprobs(dc_rollout *out, const found *all, dc_error *err)
{
    if (all[ROLLOUT].key && all[TRAINER].key && all[ROLLOUT].list.n != all[TRAINER].list.n)
        return fail_for_lengths(&all[ROLLOUT], &all[TRAINER], err);
    for (int side = 0; side < 2; side++) {
        if (!all[side].key) continue;
        out->n = all[side].list.n;
        out->logprobs[side] = dc_memdup(all[side].list.at, out->n, sizeof(double));
        for (int i = 0; i < out->n; i++)
            if (out->logprobs[side][i] <= -9999) out->logprobs[side][i] = -INFINITY;
    }
    return DC_OK;
}

static dc_status check_mask(const found *mask, dc_error *err)
{
    for (int i = 0; i < mask->list.n; i++)
        if (mask->list.at[i] != 0 && mask->list.at[i] != 1)
            return dc_fail(err, "'%s' must hold only 0 and 1, and its value %d is neither",
                           mask->key, i);
    return DC_OK;
}

/* A number, which NeMo-RL wraps in a list; or NaN. */
static double number_of(const found *f)
{
    if (json_is_boolean(f->json)) return json_is_true(f->json);
    return f->list.n == 1            ? f->list.at[0]
           : json_is_number(f->json) ? json_number_value(f->json)
                                     : NAN;
}

static void mask_out(dc_rollout *out, int i)
{
    if (!out->mask) out->mask = memset(dc_alloc(out->n, sizeof(bool)), true, out->n);
    out->mask[i] = false;
}

/* `n_known` is the length of the whole sequence, or 0. */
static dc_status read_masks(dc_rollout *out, const found *all, const found *logprobs, int n_known,
                            dc_error *err)
{
    for (const found *mask = &all[MASK]; mask <= &all[ATTENTION_MASK]; mask++) {
        int extra = mask->list.n - out->n;
        if (!mask->key) continue;
        if (extra < 0 || (extra && mask->list.n != n_known && mask == &all[MASK]))
            return fail_for_lengths(mask, logprobs, err);
        for (int i = 0; i < extra && mask == &all[MASK]; i++)
            if (mask->list.at[i])
                return dc_fail(err, "'%s' counts token %d, which has no logprob", mask->key, i);
        for (int i = 0; i < out->n; i++)
            if (!mask->list.at[extra + i]) mask_out(out, i);
    }
    if (all[MASK].key && !out->mask)
        out->mask = memset(dc_alloc(out->n, sizeof(bool)), true, out->n);

    double length = all[RESPONSE_LENGTH].key ? number_of(&all[RESPONSE_LENGTH]) : out->n,
           counts = all[SAMPLE_MASK].key ? number_of(&all[SAMPLE_MASK]) : 1;
    bool is_whole = out->n >= n_known - 1 && all[TOKENS].key && !all[OUTPUT_IDS].key;
    if (length != out->n && !(is_whole && length >= 0 && length < out->n))
        return dc_fail(err, "'%s' is %g, and '%s' has %d values", all[RESPONSE_LENGTH].key, length,
                       logprobs->key, out->n);
    if (!(counts >= 0)) return dc_fail(err, "'%s' must be 0 or 1", all[SAMPLE_MASK].key);
    int n_before = counts == 0 ? out->n : out->n - (int)length;
    if (is_whole && all[PROMPT_IDS].key)
        n_before = DC_MAX(n_before, DC_MIN(out->n, all[PROMPT_IDS].list.n - (n_known - out->n)));
    for (int i = 0; i < n_before; i++)
        mask_out(out, i);
    return DC_OK;
}

/* Whatever stands in a masked place, such as -100, need not be a token. */
static dc_status add_ids(dc_rollout *out, const found *ids, int n_known, dc_error *err)
{
    for (int i = 0; i < ids->list.n; i++) {
        double id = ids->list.at[i];
        int place = out->tokens.n - (n_known - out->n);
        bool is_id = id >= 0 && id <= INT_MAX && id == floor(id);
        if (!is_id && place >= 0 && dc_rollout_counts(out, place))
            return dc_fail(err, "value %d of '%s' is not a token id", i, ids->key);
        out->tokens.at[out->tokens.n++] = is_id ? (int)id : -1;
    }
    return DC_OK;
}

/* Padding on the left becomes -1, which trimming drops: a model must not read it. */
static dc_status mark_left_padding(dc_rollout *out, const found *all, dc_error *err)
{
    const found *mask = &all[all[PROMPT_MASK].key ? PROMPT_MASK : ATTENTION_MASK];
    if (all[PROMPT_MASK].key && all[PROMPT_IDS].key && mask->list.n != all[PROMPT_IDS].list.n)
        return fail_for_lengths(mask, &all[PROMPT_IDS], err);
    if (!all[PROMPT_MASK].key && mask->list.n != out->tokens.n) return DC_OK;
    int n = 0, n_prompt = all[PROMPT_MASK].key ? dc_rollout_n_prompt(out) : out->tokens.n;
    while (n < DC_MIN(mask->list.n, n_prompt) && !mask->list.at[n])
        n++;
    for (int i = 0; i < n; i++)
        out->tokens.at[i] = -1;
    return DC_OK;
}

static dc_status read_tokens(dc_rollout *out, const found *all, const found *logprobs,
                             dc_error *err)
{
    const found *whole = &all[TOKENS], *prompt = &all[PROMPT_IDS], *output = &all[OUTPUT_IDS];
    bool is_whole = whole->key && !(output->key && prompt->key);
    int n_known = is_whole ? whole->list.n : output->key ? prompt->list.n + output->list.n : 0;
    if (output->key && output->list.n != out->n) return fail_for_lengths(output, logprobs, err);
    if (is_whole && output->key &&
        (n_known < out->n ||
         !are_equal(output->list, (dc_numbers){ whole->list.at + n_known - out->n, out->n })))
        return dc_fail(
            err, "'%s' does not end with '%s'; if it is the prompt, use --field prompt_ids=%s",
            whole->key, output->key, whole->key);
    if (is_whole && n_known < out->n) return fail_for_lengths(whole, logprobs, err);
    DC_TRY(read_masks(out, all, logprobs, n_known, err));
    if (!n_known) return DC_OK;
    out->tokens = (dc_ints){ dc_alloc(n_known, sizeof(int)), 0, n_known };
    DC_TRY(add_ids(out, is_whole ? whole : prompt, n_known, err));
    if (!is_whole) DC_TRY(add_ids(out, output, n_known, err));
    return mark_left_padding(out, all, err);
}

static dc_status read_pieces(dc_rollout *out, const found *pieces, dc_error *err)
{
    for (int i = 0; pieces->key && i < out->n; i++) {
        const char *piece = json_string_value(json_array_get(pieces->json, i));
        if (!piece || json_array_size(pieces->json) != (size_t)out->n)
            return dc_fail(err, "'%s' must hold a text for each logprob", pieces->key);
        dc_text_add(&out->pieces, piece, strlen(piece) + 1);
    }
    return DC_OK;
}

static dc_status read_id(dc_rollout *out, const found *id, dc_error *err)
{
    if (!id->key) return DC_OK;
    out->id = json_is_string(id->json)    ? dc_strdup(json_string_value(id->json))
              : json_is_integer(id->json) ? dc_format("%lld", json_integer_value(id->json))
              : !isnan(number_of(id))     ? dc_format("%.17g", number_of(id))
                                          : NULL;
    return out->id ? DC_OK : dc_fail(err, "'%s' must be a text or a number", id->key);
}

dc_status dc_row_read(dc_rollout *out, const json_t *row, const dc_json_line *line,
                      dc_fields *fields, int own_side, dc_error *err)
{
    found all[DC_N_FIELDS] = { 0 };
    if (!json_is_object(row)) return dc_fail(err, "each line must be a JSON object");
    for (int f = 0; f < DC_N_FIELDS; f++) {
        DC_TRY(find(&all[f], row, line, fields, f, err));
        if (f <= TOKENS && all[f].key && !all[f].list.at)
            return dc_fail(err,
                           "'%s' must be one list of numbers; to leave it out, use --field %s=",
                           all[f].key, usual_names[f][0]);
        if (f >= MASK && f <= PROMPT_MASK) DC_TRY(check_mask(&all[f], err));
    }
    fields->has_mask |= all[MASK].key != NULL;
    int side = all[own_side].key ? !own_side : own_side;
    if (!all[side].key && !dc_streq(fields->names[side], "")) all[side] = all[LOGPROBS];
    const found *logprobs = &all[all[ROLLOUT].key ? ROLLOUT : TRAINER];
    if (!logprobs->key) return fail_for_no_logprobs(row, err);
    for (side = own_side; side < 2; side++) /* the trainer's file has no say in the sampler's */
        if (all[side].key)
            snprintf(fields->used[side], sizeof fields->used[side], "%s", all[side].key);
    DC_TRY(read_logprobs(out, all, err));
    DC_TRY(read_tokens(out, all, logprobs, err));
    for (int f = ATTENTION_MASK; f <= PROMPT_MASK; f++)
        out->is_left_padded |= all[f].list.n && !all[f].list.at[0];
    DC_TRY(read_pieces(out, &all[PIECES], err));
    return read_id(out, &all[ID], err);
}
