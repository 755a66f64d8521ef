#include "engine/load/tokenizer/stages.h"

#include "engine/load/tokenizer/patterns.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <string.h>
#include <utf8proc.h>

typedef dc_status stage_fn(dc_pieces *out, const dc_stage *stage, const dc_piece *in,
                           dc_error *err);

typedef enum { ISOLATED, REMOVED, WITH_PREVIOUS, WITH_NEXT, CONTIGUOUS } behaviour;

struct dc_stage {
    stage_fn *run;
    const json_t *spec;
    pcre2_code *pattern;
    behaviour behaviour; /* what becomes of its matches */
    bool is_inverted;    /* what lies between them counts as the matches */
};

static bool spells_itself(int byte)
{
    return (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte <= 0xff && byte != 0xad);
}

int dc_byte_to_character(int byte)
{
    if (spells_itself(byte)) return byte;
    return 0x100 + (byte <= 0x20 ? byte : byte == 0xad ? 67 : byte - 0x7f + 33);
}

int dc_character_to_byte(int character)
{
    int n = character - 0x100;
    if (n < 0) return spells_itself(character) ? character : -1;
    return n <= 0x20 ? n : n < 67 ? n - 33 + 0x7f : n == 67 ? 0xad : -1;
}

/* Takes `text` over. */
static dc_status emit(dc_pieces *out, dc_text text, bool opens_text)
{
    if (text.size)
        DC_PUSH(*out, (dc_piece){ text, opens_text });
    else
        free(text.bytes);
    return DC_OK;
}

static void emit_part(dc_pieces *out, const dc_piece *in, size_t begin, size_t end)
{
    dc_text part = { 0 };
    dc_text_add(&part, in->text.bytes + begin, end - begin);
    emit(out, part, in->opens_text && begin == 0);
}

static dc_status normalize(dc_pieces *out, const dc_stage *stage, const dc_piece *in, dc_error *err)
{
    const char *form = dc_json_string(stage->spec, "type");
    int options = UTF8PROC_STABLE | (strchr(form, 'C') ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
                  (strchr(form, 'K') ? UTF8PROC_COMPAT : 0);
    utf8proc_uint8_t *bytes;
    utf8proc_ssize_t size = utf8proc_map((const utf8proc_uint8_t *)in->text.bytes,
                                         (utf8proc_ssize_t)in->text.size, &bytes, options);
    if (size < 0) return dc_fail(err, "%s: %s", form, utf8proc_errmsg(size));
    return emit(out, (dc_text){ (char *)bytes, size, size + 1 }, in->opens_text);
}

static dc_status emit_prefixed(dc_pieces *out, const char *prefix, const dc_piece *in)
{
    dc_text text = { 0 };
    dc_text_puts(&text, prefix);
    dc_text_add(&text, in->text.bytes, in->text.size);
    return emit(out, text, in->opens_text);
}

static dc_status prepend(dc_pieces *out, const dc_stage *stage, const dc_piece *in, dc_error *err)
{
    return emit_prefixed(out, dc_json_string(stage->spec, "prepend"), in);
}

static dc_status ensure_space(dc_pieces *out, const dc_stage *stage, const dc_piece *in,
                              dc_error *err)
{
    return emit_prefixed(out, in->text.bytes[0] == ' ' ? "" : " ", in);
}

static dc_status replace(dc_pieces *out, const dc_stage *stage, const dc_piece *in, dc_error *err)
{
    dc_text text = { 0 };
    dc_text_add_replaced(&text, in->text.bytes, in->text.size,
                         dc_json_string(stage->spec, "pattern.String"),
                         dc_json_string(stage->spec, "content"));
    return emit(out, text, in->opens_text);
}

static dc_status spell_bytes(dc_pieces *out, const dc_stage *stage, const dc_piece *in,
                             dc_error *err)
{
    dc_text text = { 0 };
    for (size_t i = 0; i < in->text.size; i++)
        dc_text_add_code_point(&text, dc_byte_to_character((unsigned char)in->text.bytes[i]));
    return emit(out, text, in->opens_text);
}

static dc_status mark_spaces(dc_pieces *out, const dc_stage *stage, const dc_piece *in,
                             dc_error *err)
{
    const char *marker = dc_json_string(stage->spec, "replacement");
    const char *scheme = dc_json_string(stage->spec, "prepend_scheme");
    bool wanted = dc_streq(scheme, "first") ? in->opens_text : !dc_streq(scheme, "never");
    if (json_is_false(json_object_get(stage->spec, "add_prefix_space"))) wanted = false;
    dc_text text = { 0 };
    if (wanted && in->text.bytes[0] != ' ' && !dc_starts_with(in->text.bytes, marker))
        dc_text_puts(&text, marker);
    dc_text_add_replaced(&text, in->text.bytes, in->text.size, " ", marker);
    return emit(out, text, in->opens_text);
}

/* Goes through a text's stretches in order, each a match or what lies between two. */
typedef struct {
    dc_pieces *out;
    const dc_stage *stage;
    const dc_piece *in;
    size_t begin, end; /* of the piece so far */
    bool after_match;
} splitter;

static void add_stretch(splitter *s, size_t end, bool is_match)
{
    if (end == s->end) return;
    is_match ^= s->stage->is_inverted;
    behaviour kind = s->stage->behaviour;
    bool joins = kind == WITH_PREVIOUS ? is_match && !s->after_match
                 : kind == WITH_NEXT   ? !is_match && s->after_match
                                       : kind == CONTIGUOUS && is_match == s->after_match;
    if (!joins) {
        emit_part(s->out, s->in, s->begin, s->end);
        s->begin = kind == REMOVED && is_match ? end : s->end;
    }
    s->end = end;
    s->after_match = is_match;
}

static dc_status split(dc_pieces *out, const dc_stage *stage, const dc_piece *in, dc_error *err)
{
    pcre2_match_data *match = pcre2_match_data_create_from_pattern(stage->pattern, NULL);
    splitter s = { out, stage, in };
    int code;
    while ((code = pcre2_match(stage->pattern, (PCRE2_SPTR)in->text.bytes, in->text.size, s.end,
                               PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match, NULL)) > 0) {
        const size_t *span = pcre2_get_ovector_pointer(match);
        add_stretch(&s, span[0], false);
        add_stretch(&s, span[1], true);
    }
    pcre2_match_data_free(match);
    if (code != PCRE2_ERROR_NOMATCH)
        return dc_fail(err, "the tokenizer's pattern failed with PCRE2 error %d", code);
    add_stretch(&s, in->text.size, false);
    emit_part(out, in, s.begin, s.end);
    return DC_OK;
}

static dc_status add(dc_stages *stages, stage_fn *run, const json_t *spec)
{
    DC_PUSH(*stages, dc_memdup(&(dc_stage){ run, spec, NULL }, 1, sizeof(dc_stage)));
    return DC_OK;
}

/* The patterns are written for Oniguruma, whose \s is Unicode's White_Space. PCRE2's also takes
 * U+180E, so the class is spelt out. */
static char *for_pcre2(const char *pattern)
{
    static const char spaces[] = "\\t-\\r\\x{85}\\p{Z}";
    dc_text out = { 0 };
    bool in_class = false;
    for (const char *c = pattern; *c; c++) {
        if (c[0] == '\\' && (c[1] == 's' || (c[1] == 'S' && !in_class)))
            dc_text_printf(&out, in_class ? "%s" : c[1] == 's' ? "[%s]" : "[^%s]", spaces);
        else
            dc_text_add(&out, c, c[0] == '\\' && c[1] ? 2 : 1);
        if (*c == '[' || *c == ']') in_class = *c == '[';
        if (c[0] == '\\' && c[1]) c++;
    }
    return dc_text_take(&out);
}

static dc_status add_pattern(dc_stages *stages, const char *pattern, dc_error *err)
{
    char *source = for_pcre2(pattern);
    int code;
    size_t offset;
    pcre2_code *compiled =
        pcre2_compile((PCRE2_SPTR)source, PCRE2_ZERO_TERMINATED,
                      PCRE2_UTF | PCRE2_UCP | PCRE2_NEVER_BACKSLASH_C, &code, &offset, NULL);
    free(source);
    if (!compiled) return dc_fail(err, "PCRE2 cannot compile the pattern %s", pattern);
    add(stages, split, NULL);
    stages->at[stages->n - 1]->pattern = compiled;
    return DC_OK;
}

static dc_status add_byte_level(dc_stages *stages, const json_t *spec, dc_error *err)
{
    if (dc_json_bool(spec, "add_prefix_space")) add(stages, ensure_space, spec);
    if (!json_is_false(json_object_get(spec, "use_regex")))
        DC_TRY(add_pattern(stages, DC_GPT2_WORDS, err));
    return add(stages, spell_bytes, spec);
}

static dc_status add_metaspace(dc_stages *stages, const json_t *spec, dc_error *err)
{
    add(stages, mark_spaces, spec);
    if (json_is_false(json_object_get(spec, "split"))) return DC_OK;
    const char *marker = dc_json_string(spec, "replacement");
    char *word = dc_format("\\Q%s\\E[^\\Q%s\\E]*", marker, marker);
    dc_status st = add_pattern(stages, word, err);
    free(word);
    return st;
}

static dc_status add_split(dc_stages *stages, const json_t *spec, dc_error *err)
{
    static const char *const behaviours[] = { "Isolated",       "Removed",    "MergedWithPrevious",
                                              "MergedWithNext", "Contiguous", NULL };
    int kind = dc_name_index(behaviours, dc_json_string(spec, "behavior"));
    dc_text pattern = { 0 };
    dc_text_puts(&pattern, dc_json_string(spec, "pattern.Regex"));
    for (const char *c = dc_json_string(spec, "pattern.String"); *c; c++)
        dc_text_printf(&pattern, (unsigned char)*c < 0x80 ? "\\x%02x" : "%c", *c);
    dc_status st = kind < 0 || !pattern.size
                       ? dc_fail(err, "the stage 'Split' is not supported in this form")
                       : add_pattern(stages, pattern.bytes, err);
    free(pattern.bytes);
    if (st != DC_OK) return st;
    stages->at[stages->n - 1]->behaviour = kind;
    stages->at[stages->n - 1]->is_inverted = dc_json_bool(spec, "invert");
    return DC_OK;
}

dc_status dc_stages_add(dc_stages *stages, const json_t *spec, dc_error *err)
{
    static const char *const forms[] = { "NFC", "NFD", "NFKC", "NFKD", NULL };
    if (!spec) return DC_OK;
    const char *type = dc_json_string(spec, "type");
    if (dc_streq(type, "Sequence")) {
        const json_t *list =
            dc_json_at(spec, dc_json_at(spec, "normalizers") ? "normalizers" : "pretokenizers");
        for (size_t i = 0; i < json_array_size(list); i++)
            DC_TRY(dc_stages_add(stages, json_array_get(list, i), err));
        return DC_OK;
    }
    if (dc_name_index(forms, type) >= 0) return add(stages, normalize, spec);
    if (dc_streq(type, "Prepend")) return add(stages, prepend, spec);
    if (dc_streq(type, "Replace") && dc_json_at(spec, "pattern.String"))
        return add(stages, replace, spec);
    if (dc_streq(type, "ByteLevel")) return add_byte_level(stages, spec, err);
    if (dc_streq(type, "Metaspace")) return add_metaspace(stages, spec, err);
    if (dc_streq(type, "Digits"))
        return add_pattern(stages, dc_json_bool(spec, "individual_digits") ? "\\p{N}" : "\\p{N}+",
                           err);
    if (dc_streq(type, "Split")) return add_split(stages, spec, err);
    return dc_fail(err, "the stage '%s' is not supported in this form", type);
}

void dc_stages_free(dc_stages *stages)
{
    for (int i = 0; i < stages->n; i++) {
        pcre2_code_free(stages->at[i]->pattern);
        free(stages->at[i]);
    }
    free(stages->at);
}

dc_status dc_stages_run(dc_pieces *out, const dc_stages *stages, const char *text, size_t size,
                        bool opens_text, dc_error *err)
{
    *out = (dc_pieces){ 0 };
    emit_part(out, &(dc_piece){ { (char *)text, size }, opens_text }, 0, size);
    dc_status st = DC_OK;
    for (int s = 0; s < stages->n && st == DC_OK; s++) {
        dc_pieces next = { 0 };
        for (int i = 0; i < out->n && st == DC_OK; i++)
            st = stages->at[s]->run(&next, stages->at[s], &out->at[i], err);
        dc_pieces_free(out);
        *out = next;
    }
    return st;
}

void dc_pieces_free(dc_pieces *pieces)
{
    for (int i = 0; i < pieces->n; i++)
        free(pieces->at[i].text.bytes);
    free(pieces->at);
}
