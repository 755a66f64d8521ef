#include "engine/load/tokenizer/tiktoken.h"

#include "base/file.h"
#include "engine/load/tokenizer/bpe.h"
#include "engine/load/tokenizer/patterns.h"
#include "engine/load/tokenizer/stages.h"

#include <string.h>

enum { MAX_FILE_SIZE = 1 << 28, N_QWEN_EXTRAS = 205, N_KIMI_SPECIALS = 256 };

#define BASE64 "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"

/* Spells the bytes as byte-level BPE does. Returns what follows them. */
static const char *read_token(dc_text *out, const char *at)
{
    unsigned bits = 0, n_bits = 0;
    for (const char *end = at + strspn(at, BASE64); at < end; at++) {
        bits = bits << 6 | (unsigned)(strchr(BASE64, *at) - BASE64);
        n_bits += 6;
        if (n_bits < 8) continue;
        n_bits -= 8;
        dc_text_add_code_point(out, dc_byte_to_character((int)(bits >> n_bits & 0xff)));
    }
    return at + strspn(at, "=");
}

/* The special tokens are numbered on from the ranks, so those must count up from 0. */
static dc_status read_ranks(json_t *vocab, const char *text, size_t size, const char *path,
                            dc_error *err)
{
    for (const char *at = text; at < text + size; at += strspn(at, "\r\n")) {
        dc_text token = { 0 };
        const char *gap = read_token(&token, at);
        char *end;
        long rank = strtol(gap, &end, 10), n = (long)json_object_size(vocab);
        bool is_valid = token.size && *gap == ' ' && end > gap && rank == n &&
                        strchr("\r\n", *end) && !json_object_get(vocab, token.bytes);
        if (is_valid) json_object_set_new(vocab, token.bytes, json_integer(rank));
        free(token.bytes);
        if (!is_valid)
            return dc_fail(err, "%s:%ld: expected a new token in base64, and the rank %ld", path,
                           n + 1, n);
        at = end;
    }
    return DC_OK;
}

static json_t *qwen_specials(int first_id)
{
    static const char *const named[] = { "<|endoftext|>", "<|im_start|>", "<|im_end|>" };
    json_t *tokens = json_array();
    for (int i = 0; i < DC_COUNT(named) + N_QWEN_EXTRAS; i++)
        json_array_append_new(tokens,
                              json_pack("{si so sb}", "id", first_id + i, "content",
                                        i < DC_COUNT(named)
                                            ? json_string(named[i])
                                            : json_sprintf("<|extra_%d|>", i - DC_COUNT(named)),
                                        "normalized", true));
    return tokens;
}

/* tokenizer_config.json names some of them. */
static dc_status kimi_specials(json_t **out, int first_id, const char *folder, dc_error *err)
{
    char *path = dc_format("%s/tokenizer_config.json", folder);
    json_t *config;
    dc_status st = dc_json_load(&config, path, JSON_DECODE_INT_AS_REAL | DC_JSON_OF_PYTHON, err);
    *out = json_array();
    for (int id = first_id; st == DC_OK && id < first_id + N_KIMI_SPECIALS; id++) {
        char key[64];
        snprintf(key, sizeof key, "added_tokens_decoder.%d.content", id);
        json_t *name = json_incref(dc_json_at(config, key));
        json_array_append_new(*out,
                              json_pack("{si so}", "id", id, "content",
                                        name ? name : json_sprintf("<|reserved_token_%d|>", id)));
    }
    json_decref(config);
    free(path);
    return st == DC_OK ? DC_OK : DC_ERROR;
}

/* The letters of the script. To a recent PCRE2, \p{Han} also has the punctuation that goes with it.
 */
#define HAN                                                                                     \
    "(?:(?=[\\p{Lo}\\p{Nl}\\x{2e80}-\\x{2fd5}\\x{3005}\\x{303b}\\x{16fe2}-\\x{16ff1}])(?![\\x{" \
    "3006}\\x{303c}])\\p{Han})"
#define NOT_HAN(letter) "(?:(?!" HAN ")" letter ")"
#define KIMI_WORDS                                          \
    HAN "+|" DC_CASED(NOT_HAN(DC_UPPER), NOT_HAN(DC_LOWER), \
                      DC_CONTRACTION "?") "|\\p{N}{1,3}|" DC_SIGNS "[\\r\\n]*|" DC_SPACES

dc_status dc_tiktoken_read(json_t **out, const char *folder, const char *name, dc_error *err)
{
    bool is_qwen = dc_streq(name, DC_QWEN_RANKS);
    const char *words = is_qwen ? DC_GPT4_WORDS("\\p{N}") : KIMI_WORDS;
    char *path = dc_format("%s/%s", folder, name);
    dc_text text = { 0 };
    json_t *vocab = json_object(), *specials = NULL;
    dc_status st = dc_file_read(&text, path, MAX_FILE_SIZE, err);
    if (st == DC_OK)
        st = read_ranks(vocab, text.size ? text.bytes : "?", DC_MAX(text.size, 1), path, err);
    if (st == DC_OK && is_qwen) specials = qwen_specials((int)json_object_size(vocab));
    if (st == DC_OK && !is_qwen)
        st = kimi_specials(&specials, (int)json_object_size(vocab), folder, err);
    free(text.bytes);
    free(path);
    json_t *splitter = json_pack("{ss s[{ss s{ss} ss} {ss sb}]}", "type", "Sequence",
                                 "pretokenizers", "type", "Split", "pattern", "Regex", words,
                                 "behavior", "Isolated", "type", "ByteLevel", "use_regex", false);
    json_t *model = json_pack("{so s[] sb sb}", "vocab", vocab, "merges", DC_MERGES_BY_ID, true,
                              "ignore_merges", true);
    *out = json_pack("{so* so so so* s{ss}}", "normalizer",
                     is_qwen ? json_pack("{ss}", "type", "NFC") : NULL, "pre_tokenizer", splitter,
                     "model", model, "added_tokens", specials, "decoder", "type", "ByteLevel");
    return st;
}
