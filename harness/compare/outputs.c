#include "harness/compare/outputs.h"

#include <limits.h>
#include <math.h>
#include <string.h>

unsigned dc_output_lacks(const dc_output *o)
{
    return (o->text ? 0 : DC_FIELD_TEXT) | (o->finish ? 0 : DC_FIELD_FINISH) |
           (o->margins.n ? 0 : DC_FIELD_MARGINS);
}

bool dc_are_cut_differently(const dc_output *a, const dc_output *b)
{
    return a->n_prompt >= 0 && b->n_prompt >= 0 && a->n_prompt != b->n_prompt;
}

static bool share_ids(const dc_output *a, const dc_output *b)
{
    return a->has_ids && b->has_ids;
}

static bool share_tokens(const dc_output *a, const dc_output *b)
{
    return share_ids(a, b) || (a->pieces && b->pieces);
}

int dc_first_other_token(const dc_output *a, const dc_output *b)
{
    if (!share_tokens(a, b) || dc_are_cut_differently(a, b)) return -1;
    for (int i = 0; i < DC_MIN(dc_output_length(a), dc_output_length(b)); i++)
        if (share_ids(a, b)
                ? a->ids.at[i] != b->ids.at[i]
                : !json_equal(json_array_get(a->pieces, i), json_array_get(b->pieces, i)))
            return i;
    return -1;
}

/* The bytes of its first `n` tokens, if the rule can spell those; or else of its own text. */
static dc_text text_of(const dc_rule *rule, const dc_output *o, int n)
{
    dc_text text = { 0 };
    dc_text_add(&text, "", 0);
    if (rule->tokenizer && o->has_ids)
        dc_tokenizer_decode(&text, rule->tokenizer, o->ids.at, DC_MIN(n, o->ids.n));
    else if (o->text)
        dc_text_add(&text, json_string_value(o->text), json_string_length(o->text));
    return text;
}

static size_t shared_bytes(const char *a, size_t a_size, const char *b, size_t b_size)
{
    size_t n = 0;
    while (n < DC_MIN(a_size, b_size) && a[n] == b[n])
        n++;
    return n;
}

int dc_shorter_side(const dc_output *a, const dc_output *b)
{
    if (share_tokens(a, b))
        return dc_first_other_token(a, b) < 0 && dc_output_length(a) != dc_output_length(b)
                   ? dc_output_length(b) < dc_output_length(a)
                   : -1;
    size_t m = json_string_length(a->text), n = json_string_length(b->text);
    size_t shared = shared_bytes(json_string_value(a->text), m, json_string_value(b->text), n);
    return m != n && shared == DC_MIN(m, n) ? n < m : -1;
}

static dc_gaps gaps_of(const dc_doubles *a, const dc_doubles *b, int n, double tolerance)
{
    dc_gaps gaps = { -1, 0 };
    for (int i = DC_MIN(n, DC_MIN(a->n, b->n)) - 1; i >= 0; i--) {
        double x = a->at[i], y = b->at[i], gap = fabs(x - y);
        if (x == y || (isnan(x) && isnan(y))) continue;
        if (!(gap <= tolerance)) gaps.first = i;
        if (x != DC_MISSING && y != DC_MISSING) gaps.largest = fmax(gaps.largest, gap);
    }
    return gaps;
}

dc_gaps dc_logprob_gaps(const dc_output *a, const dc_output *b, double tolerance)
{
    if (dc_are_cut_differently(a, b))
        return gaps_of(&a->prompt_logprobs, &b->prompt_logprobs, INT_MAX, tolerance);
    int parting = dc_first_other_token(a, b);
    return gaps_of(&a->logprobs, &b->logprobs, parting < 0 ? INT_MAX : parting, tolerance);
}

static bool numbers_differ(const dc_doubles *a, const dc_doubles *b, double tolerance)
{
    return a->n != b->n || gaps_of(a, b, a->n, tolerance).first >= 0;
}

static bool texts_differ(const dc_rule *rule, const dc_output *a, const dc_output *b)
{
    dc_text x = text_of(rule, a, INT_MAX), y = text_of(rule, b, INT_MAX);
    bool differ = x.size != y.size || memcmp(x.bytes, y.bytes, x.size) != 0;
    free(x.bytes);
    free(y.bytes);
    return differ;
}

static bool finishes_differ(const dc_output *a, const dc_output *b)
{
    return (a->finish || b->finish) && !dc_streq(a->finish, b->finish);
}

/* A trace without logits is stored as one digest. Two that are at hand are compared row by row. */
static bool stored_tensors_differ(const dc_output *a, const dc_output *b)
{
    if (a->trace && b->trace) return false;
    if (a->tensors_hash && b->tensors_hash) return !dc_streq(a->tensors_hash, b->tensors_hash);
    return (a->tensors_hash || b->tensors_hash) && dc_output_is_empty(a) && dc_output_is_empty(b);
}

static unsigned fields_of(const dc_rule *rule)
{
    bool is_narrowed = rule->compare.is_given && rule->compare.on != DC_ON_LOGITS;
    return is_narrowed ? 0 : DC_ALL_FIELDS & ~rule->skipped;
}

/* Results and goldens of earlier releases have neither these nor the best tokens. Reasoning and
 * tool calls are text, which only `compare: tokens` leaves out. */
static const char *first_other_part(const dc_rule *rule, const dc_output *a, const dc_output *b)
{
    if (!a->parts || !b->parts || rule->skipped & DC_FIELD_TEXT ||
        (rule->compare.is_given && rule->compare.on == DC_ON_TOKENS))
        return NULL;
    const char *key;
    json_t *value;
    for (int side = 0; side < 2; side++)
        json_object_foreach ((json_t *)(side ? b : a)->parts, key, value)
            if (!json_equal(value, json_object_get((side ? a : b)->parts, key))) return key;
    return NULL;
}

static int first_other_top(const dc_rule *rule, const dc_output *a, const dc_output *b)
{
    size_t n = DC_MAX(json_array_size(a->top), json_array_size(b->top));
    for (size_t i = 0; i < n && a->parts && b->parts && fields_of(rule) & DC_FIELD_MARGINS; i++)
        if (!json_equal(json_array_get(a->top, i), json_array_get(b->top, i))) return (int)i;
    return -1;
}

bool dc_outputs_read_differently(const dc_rule *rule, const dc_output *a, const dc_output *b)
{
    return dc_first_other_token(a, b) >= 0 || dc_shorter_side(a, b) >= 0 ||
           first_other_part(rule, a, b) || (a->text && b->text && !json_equal(a->text, b->text));
}

int dc_first_other_position(const dc_rule *rule, const dc_output *a, const dc_output *b)
{
    int first = dc_logprob_gaps(a, b, rule->compare.tolerance).first;
    if (first < 0) first = dc_first_other_token(a, b);
    if (first < 0 || dc_are_cut_differently(a, b)) return first;
    return b->n_prompt >= 0 ? b->n_prompt + first : -1;
}

int dc_level_of(const dc_rule *rule, const dc_output *a, const dc_output *b)
{
    int offered = DC_MAX(DC_MAX(dc_output_offers(a), dc_output_offers(b)), DC_ON_LOGPROBS);
    return rule->compare.is_given ? rule->compare.on : DC_MIN(rule->compare.on, offered);
}

/* Its pieces are all that it shows of its tokens, and they end before its text does. */
static bool has_text_beyond_tokens(const dc_output *o)
{
    size_t n_bytes = 0;
    for (size_t i = 0; i < json_array_size(o->pieces); i++)
        n_bytes += json_string_length(json_array_get(o->pieces, i));
    return !o->has_ids && n_bytes < json_string_length(o->text);
}

bool dc_outputs_differ(const dc_rule *rule, const dc_output *a, const dc_output *b)
{
    dc_compare compare = rule->compare;
    compare.on = dc_level_of(rule, a, b);
    unsigned fields = fields_of(rule);
    bool are_empty = dc_output_is_empty(a) && dc_output_is_empty(b);
    if ((are_empty || !compare.is_given) && stored_tensors_differ(a, b)) return true;
    if (fields & DC_FIELD_FINISH && finishes_differ(a, b)) return true;
    if (are_empty) return false;
    if (first_other_part(rule, a, b) || first_other_top(rule, a, b) >= 0) return true;
    if ((int)DC_MAX(dc_output_offers(a), dc_output_offers(b)) > compare.on ||
        dc_are_cut_differently(a, b))
        return true;

    bool has_text = a->text || b->text || rule->tokenizer;
    bool by_text = compare.on == DC_ON_TEXT ? has_text : !share_tokens(a, b);
    if (by_text)
        return !has_text || texts_differ(rule, a, b) ||
               (compare.on <= DC_ON_LOGPROBS &&
                numbers_differ(&a->logprobs, &b->logprobs, compare.tolerance));
    if (dc_output_length(a) != dc_output_length(b) || dc_first_other_token(a, b) >= 0) return true;
    if (has_text_beyond_tokens(a) || has_text_beyond_tokens(b))
        fields |= DC_FIELD_TEXT & ~rule->skipped;
    if (fields & DC_FIELD_TEXT && !rule->tokenizer && texts_differ(rule, a, b)) return true;
    if (fields & DC_FIELD_MARGINS && numbers_differ(&a->margins, &b->margins, 0)) return true;
    if (compare.on == DC_ON_LOGITS && !dc_streq(a->logits_hash, b->logits_hash)) return true;
    return compare.on <= DC_ON_LOGPROBS &&
           numbers_differ(&a->logprobs, &b->logprobs, compare.tolerance);
}

static json_t *pair_at(const dc_output *a, const dc_output *b, const char *list, int index)
{
    return json_pack("[O?O?]", json_array_get(dc_json_at(a->json, list), index),
                     json_array_get(dc_json_at(b->json, list), index));
}

static json_t *position_of(const dc_output *o, int index)
{
    return o->n_prompt < 0 ? json_null() : json_integer(o->n_prompt + index);
}

static json_t *describe_token(const dc_rule *rule, const dc_output *a, const dc_output *b,
                              int index)
{
    json_t *texts = pair_at(a, b, "pieces", index);
    for (int side = 0; side < 2 && rule->tokenizer && share_ids(a, b); side++) {
        dc_text piece = { 0 };
        dc_tokenizer_decode(&piece, rule->tokenizer, (side ? b : a)->ids.at + index, 1);
        json_array_set_new(texts, side, dc_json_from_bytes(piece.bytes, piece.size));
        free(piece.bytes);
    }
    return json_pack("{si so so so so so}", "index", index, "position", position_of(b, index),
                     "ids", pair_at(a, b, "output_ids", index), "texts", texts, "margins",
                     pair_at(a, b, "margins", index), "ties", pair_at(a, b, "ties", index));
}

static json_t *describe_logprobs(const dc_output *a, const dc_output *b, dc_gaps gaps)
{
    bool is_prompt = dc_are_cut_differently(a, b);
    return json_pack("{so so so so}", "index", is_prompt ? json_null() : json_integer(gaps.first),
                     "position", is_prompt ? json_integer(gaps.first) : position_of(b, gaps.first),
                     "values",
                     pair_at(a, b, is_prompt ? "prompt_logprobs" : "logprobs", gaps.first),
                     "max_gap", dc_json_rounded(gaps.largest, 6));
}

/* Each text, cut at the start of the first token that differs, or else of the first character. */
static json_t *describe_texts(const dc_rule *rule, const dc_output *a, const dc_output *b,
                              int token)
{
    bool is_spelled = rule->tokenizer && share_ids(a, b);
    if (!(is_spelled || (a->text && b->text)) || dc_are_cut_differently(a, b)) return json_null();
    dc_text texts[] = { text_of(rule, a, INT_MAX), text_of(rule, b, INT_MAX),
                        text_of(rule, a, token < 0 ? INT_MAX : token) };
    size_t shared = shared_bytes(texts[2].bytes, texts[2].size, texts[1].bytes, texts[1].size);
    json_t *sides = json_array();
    for (const dc_text *text = texts; text < texts + 2; text++) {
        size_t cut = DC_MIN(shared, text->size);
        for (int n = 0; n < 3 && cut > 0 && (text->bytes[cut] & 0xc0) == 0x80; n++)
            cut--;
        json_array_append_new(
            sides, json_pack("{so so}", "shared", dc_json_from_bytes(text->bytes, cut), "rest",
                             dc_json_from_bytes(text->bytes + cut, text->size - cut)));
    }
    for (int i = 0; i < DC_COUNT(texts); i++)
        free(texts[i].bytes);
    return sides;
}

void dc_outputs_describe(dc_finding *f, const dc_rule *rule, const dc_output *a, const dc_output *b)
{
    int token = dc_first_other_token(a, b);
    dc_gaps gaps = dc_logprob_gaps(a, b, rule->compare.tolerance),
            margins = gaps_of(&a->margins, &b->margins, INT_MAX, 0);
    int first = gaps.first >= 0 ? gaps.first : token;
    f->tokens_part = token >= 0;
    if (!f->place.tensor && first >= 0) f->place.position = dc_first_other_position(rule, a, b);
    dc_json_extend(f->details,
                   json_pack("{so so so s[ii]}", "token",
                             token < 0 ? json_null() : describe_token(rule, a, b, token),
                             "logprobs",
                             gaps.first < 0 ? json_null() : describe_logprobs(a, b, gaps), "texts",
                             describe_texts(rule, a, b, token), "lengths",
                             DC_MAX(dc_output_length(a), 0), DC_MAX(dc_output_length(b), 0)));
    json_object_del(f->details, "finishes");
    json_object_del(f->details, "margins");
    json_object_del(f->details, "part");
    json_object_del(f->details, "top");
    const char *part = first_other_part(rule, a, b);
    if (part)
        dc_finding_add(f, "part",
                       json_pack("{ss s[O?O?]}", "name", part, "values",
                                 json_object_get(a->parts, part), json_object_get(b->parts, part)));
    int top = first < 0 && margins.first < 0 ? first_other_top(rule, a, b) : -1;
    if (top >= 0)
        dc_finding_add(f, "top",
                       json_pack("{si so}", "index", top, "values", pair_at(a, b, "top", top)));
    if (token < 0 && fields_of(rule) & DC_FIELD_FINISH && finishes_differ(a, b))
        dc_finding_add(f, "finishes", json_pack("[s?s?]", a->finish, b->finish));
    if (first < 0 && fields_of(rule) & DC_FIELD_MARGINS && margins.first >= 0)
        dc_finding_add(f, "margins",
                       json_pack("{si so}", "index", margins.first, "values",
                                 pair_at(a, b, "margins", margins.first)));
}
