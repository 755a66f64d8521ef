#include "engine/load/tokenizer/tokenizer.h"

#include "base/file.h"
#include "engine/load/tokenizer/bpe.h"
#include "engine/load/tokenizer/stages.h"
#include "engine/load/tokenizer/tiktoken.h"

#include <string.h>
#include <utf8proc.h>

enum { MAX_ID = 1 << 22 };

typedef struct {
    dc_text text; /* after the normalizer, if `normalized` */
    int id;
    bool normalized, strips_left, strips_right;
} added_token;

struct dc_tokenizer {
    json_t *spec; /* NULL for the tokenizer of bytes */
    dc_stages normalizer, pre_tokenizer;
    dc_bpe bpe;
    DC_LIST(added_token) added;
    dc_ints before, after; /* the frame */

    DC_LIST(const char *) tokens; /* by id; NULL in the gaps */
    bool byte_level, byte_fallback;
    const char *space_marker;
};

static bool is_id(const json_t *value)
{
    return json_is_integer(value) && json_integer_value(value) >= 0 &&
           json_integer_value(value) < MAX_ID;
}

static dc_status name_token(dc_tokenizer *t, const char *token, const json_t *id, dc_error *err)
{
    json_int_t number = json_integer_value(id);
    if (!is_id(id)) return dc_fail(err, "token '%s' has no valid id", token);
    while (t->tokens.n <= number)
        DC_PUSH(t->tokens, NULL);
    t->tokens.at[number] = token;
    return DC_OK;
}

static dc_status read_added_token(dc_tokenizer *t, const json_t *entry, dc_error *err)
{
    const char *content = dc_json_string(entry, "content");
    if (dc_json_bool(entry, "single_word"))
        return dc_fail(err, "added token '%s': single_word is not supported", content);
    DC_TRY(name_token(t, content, json_object_get(entry, "id"), err));
    added_token token = { .id = dc_json_int(entry, "id"),
                          .normalized = dc_json_bool(entry, "normalized"),
                          .strips_left = dc_json_bool(entry, "lstrip"),
                          .strips_right = dc_json_bool(entry, "rstrip") };
    dc_pieces pieces;
    dc_status st = dc_stages_run(&pieces, token.normalized ? &t->normalizer : &(dc_stages){ 0 },
                                 content, strlen(content), true, err);
    for (int i = 0; i < pieces.n; i++)
        dc_text_add(&token.text, pieces.at[i].text.bytes, pieces.at[i].text.size);
    if (token.text.size) {
        DC_PUSH(t->added, token);
        t->tokens.at[token.id] = token.text.bytes;
    }
    dc_pieces_free(&pieces);
    return st;
}

static dc_status read_post_processor(dc_tokenizer *t, const json_t *spec, dc_error *err)
{
    const char *type = dc_json_string(spec, "type");
    size_t i;
    const json_t *item;
    json_array_foreach (dc_json_at(spec, "processors"), i, item)
        DC_TRY(read_post_processor(t, item, err));
    if (!spec || dc_streq(type, "ByteLevel") || dc_streq(type, "Sequence")) return DC_OK;
    if (!dc_streq(type, "TemplateProcessing"))
        return dc_fail(err, "the post-processor '%s' is not supported", type);
    dc_ints *side = &t->before;
    json_array_foreach (dc_json_at(spec, "single"), i, item) {
        if (dc_json_at(item, "Sequence")) side = &t->after;
        const json_t *special = json_object_get(dc_json_at(spec, "special_tokens"),
                                                dc_json_string(item, "SpecialToken.id"));
        const json_t *ids = dc_json_at(special, "ids");
        for (size_t j = 0; j < json_array_size(ids); j++) {
            if (!is_id(json_array_get(ids, j)))
                return dc_fail(err, "the post-processor adds a token that has no valid id");
            DC_PUSH(*side, (int)json_integer_value(json_array_get(ids, j)));
        }
    }
    return DC_OK;
}

static dc_status read_decoder(dc_tokenizer *t, const json_t *spec, dc_error *err)
{
    static const char *const about_whole_texts[] = { "Sequence", "Fuse", "Strip", NULL };
    const char *type = dc_json_string(spec, "type");
    size_t i;
    const json_t *item;
    json_array_foreach (dc_json_at(spec, "decoders"), i, item)
        DC_TRY(read_decoder(t, item, err));
    if (dc_streq(type, "ByteLevel"))
        t->byte_level = true;
    else if (dc_streq(type, "ByteFallback"))
        t->byte_fallback = true;
    else if (dc_streq(type, "Metaspace"))
        t->space_marker = dc_json_string(spec, "replacement");
    else if (dc_streq(type, "Replace") && dc_streq(dc_json_string(spec, "content"), " "))
        t->space_marker = dc_json_string(spec, "pattern.String");
    else if (spec && dc_name_index(about_whole_texts, type) < 0)
        return dc_fail(err, "the decoder '%s' is not supported", type);
    return DC_OK;
}

/* "truncation" and "padding" are left alone, as in transformers: a prompt is never cut or padded.
 */
static dc_status read_pipeline(dc_tokenizer *t, dc_error *err)
{
    DC_TRY(dc_stages_add(&t->normalizer, dc_json_at(t->spec, "normalizer"), err));
    DC_TRY(dc_stages_add(&t->pre_tokenizer, dc_json_at(t->spec, "pre_tokenizer"), err));
    DC_TRY(dc_bpe_read(&t->bpe, dc_json_at(t->spec, "model"), err));
    const char *token;
    const json_t *entry;
    size_t i;
    json_object_foreach (t->bpe.vocab, token, entry)
        DC_TRY(name_token(t, token, entry, err));
    json_array_foreach (dc_json_at(t->spec, "added_tokens"), i, entry)
        DC_TRY(read_added_token(t, entry, err));
    DC_TRY(read_post_processor(t, dc_json_at(t->spec, "post_processor"), err));
    return read_decoder(t, dc_json_at(t->spec, "decoder"), err);
}

dc_tokenizer *dc_tokenizer_of_bytes(void)
{
    return dc_alloc(1, sizeof(dc_tokenizer));
}

dc_status dc_tokenizer_new(dc_tokenizer **out, json_t *spec, const char *path, dc_error *err)
{
    dc_tokenizer *t = dc_alloc(1, sizeof *t);
    t->spec = spec;
    t->space_marker = "";
    dc_status st =
        read_pipeline(t, err) == DC_OK ? DC_OK : dc_fail(err, "%s: %s", path, err->message);
    json_object_del(dc_json_at(spec, "model"), "merges"); /* half of its memory */
    if (st != DC_OK) dc_tokenizer_free(t);
    *out = st == DC_OK ? t : NULL;
    return st;
}

const char *const dc_tokenizer_files[] = { "tokenizer.json", DC_QWEN_RANKS, DC_KIMI_RANKS, NULL };

static const char *file_in(const char *folder)
{
    for (const char *const *name = dc_tokenizer_files; *name; name++) {
        char *path = dc_format("%s/%s", folder, *name);
        bool exists = dc_path_exists(path);
        free(path);
        if (exists) return *name;
    }
    return *dc_tokenizer_files;
}

dc_status dc_tokenizer_open(dc_tokenizer **out, const char *folder, dc_error *err)
{
    const char *name = file_in(folder);
    char *path = dc_format("%s/%s", folder, name);
    json_t *spec;
    *out = NULL;
    dc_status st = name == *dc_tokenizer_files ? dc_json_load(&spec, path, 0, err)
                                               : dc_tiktoken_read(&spec, folder, name, err);
    if (st == DC_OK)
        st = dc_tokenizer_new(out, spec, path, err);
    else
        json_decref(spec);
    free(path);
    return st;
}

void dc_tokenizer_free(dc_tokenizer *t)
{
    if (!t) return;
    for (int i = 0; i < t->added.n; i++)
        free(t->added.at[i].text.bytes);
    dc_stages_free(&t->normalizer);
    dc_stages_free(&t->pre_tokenizer);
    free(t->added.at);
    free(t->bpe.merges.at);
    free(t->before.at);
    free(t->after.at);
    free(t->tokens.at);
    json_decref(t->spec);
    free(t);
}

static size_t read_character(int *character, const char *at, const char *end)
{
    utf8proc_ssize_t size = utf8proc_iterate((const utf8proc_uint8_t *)at, end - at, character);
    return size > 0 ? (size_t)size : 1;
}

static const char *skip_spaces(const char *at, const char *end)
{
    for (int c; at < end;) {
        size_t size = read_character(&c, at, end);
        if ((c < '\t' || c > '\r') && c != 0x85 && utf8proc_category_string(c)[0] != 'Z') break;
        at += size;
    }
    return at;
}

static const char *trim_spaces(const char *begin, const char *end)
{
    const char *kept = begin;
    for (int c; (begin = skip_spaces(begin, end)) < end; kept = begin)
        begin += read_character(&c, begin, end);
    return kept;
}

static const added_token *longest_added_at(const dc_tokenizer *t, const char *at, size_t size,
                                           bool normalized)
{
    const added_token *best = NULL;
    for (int i = 0; i < t->added.n; i++) {
        const added_token *token = &t->added.at[i];
        if (token->text.bytes[0] == *at && token->normalized == normalized &&
            token->text.size <= size && memcmp(token->text.bytes, at, token->text.size) == 0 &&
            (!best || token->text.size > best->text.size))
            best = token;
    }
    return best;
}

static dc_status encode_piece(dc_encoding *out, const dc_tokenizer *t, const dc_piece *piece,
                              bool normalized, dc_error *err);

/* Text that holds no added token goes on to the normalizer, or after that to the model. */
static dc_status encode_between(dc_encoding *out, const dc_tokenizer *t, const dc_piece *piece,
                                const char *begin, const char *end, bool normalized, dc_error *err)
{
    dc_pieces pieces;
    dc_status st = dc_stages_run(&pieces, normalized ? &t->pre_tokenizer : &t->normalizer, begin,
                                 end - begin, piece->opens_text && begin == piece->text.bytes, err);
    for (int i = 0; i < pieces.n && st == DC_OK; i++) {
        if (normalized)
            dc_bpe_encode(out, &t->bpe, &pieces.at[i].text);
        else
            st = encode_piece(out, t, &pieces.at[i], true, err);
    }
    dc_pieces_free(&pieces);
    return st;
}

/* Added tokens are cut out twice: some from the raw text, and the others once it is normalized. */
static dc_status encode_piece(dc_encoding *out, const dc_tokenizer *t, const dc_piece *piece,
                              bool normalized, dc_error *err)
{
    const char *done = piece->text.bytes, *end = done + piece->text.size;
    for (const char *at = done; at < end;) {
        const added_token *token = longest_added_at(t, at, end - at, normalized);
        if (!token) {
            at++;
            continue;
        }
        if (at > done)
            DC_TRY(encode_between(out, t, piece, done,
                                  token->strips_left ? trim_spaces(done, at) : at, normalized,
                                  err));
        DC_PUSH(out->ids, token->id);
        at += token->text.size;
        done = token->strips_right ? skip_spaces(at, end) : at;
    }
    return encode_between(out, t, piece, done, end, normalized, err);
}

dc_status dc_tokenizer_encode(dc_encoding *out, const dc_tokenizer *t, const char *text,
                              size_t size, bool framed, dc_error *err)
{
    *out = (dc_encoding){ 0 };
    if (!t->spec) {
        for (size_t i = 0; i < size; i++)
            DC_PUSH(out->ids, (unsigned char)text[i]);
        return DC_OK;
    }
    size_t n_valid = dc_utf8_valid_prefix(text, size);
    if (n_valid < size) return dc_fail(err, "the text is not UTF-8 from byte %zu on", n_valid);
    for (int i = 0; framed && i < t->before.n; i++)
        DC_PUSH(out->ids, t->before.at[i]);
    DC_TRY(encode_piece(out, t, &(dc_piece){ { (char *)text, size }, true }, false, err));
    for (int i = 0; framed && i < t->after.n; i++)
        DC_PUSH(out->ids, t->after.at[i]);
    return DC_OK;
}

/* A token with a character that spells no byte is an added one, and stands for itself. */
static void add_byte_level(dc_text *out, const char *token)
{
    size_t before = out->size;
    for (const char *at = token, *end = token + strlen(token); at < end;) {
        int character;
        at += read_character(&character, at, end);
        int byte = dc_character_to_byte(character);
        if (byte < 0) {
            out->size = before;
            dc_text_puts(out, token);
            return;
        }
        dc_text_add(out, &(unsigned char){ byte }, 1);
    }
}

void dc_tokenizer_decode(dc_text *out, const dc_tokenizer *t, const int *ids, int n_ids)
{
    dc_text_add(out, "", 0);
    for (int i = 0; i < n_ids; i++) {
        const char *token =
            ids[i] >= 0 && ids[i] < t->tokens.n && t->tokens.at[ids[i]] ? t->tokens.at[ids[i]] : "";
        if (!t->spec)
            dc_text_add(out, &(unsigned char){ ids[i] }, 1);
        else if (t->byte_level)
            add_byte_level(out, token);
        else if (t->byte_fallback && strlen(token) == 6 && dc_starts_with(token, "<0x"))
            dc_text_add(out, &(unsigned char){ strtol(token + 3, NULL, 16) }, 1);
        else
            dc_text_add_replaced(out, token, strlen(token), t->space_marker, " ");
    }
}
