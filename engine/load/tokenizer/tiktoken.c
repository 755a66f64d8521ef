#include "engine/load/tokenizer/tiktoken.h"

#include "base/file.h"
#include "engine/load/tokenizer/bpe.h"
#include "engine/load/tokenizer/stages.h"

#include <string.h>

enum { MAX_FILE_SIZE = 1 << 28, N_EXTRAS = 205 };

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

static json_t *special_tokens(int first_id)
{
    static const char *const named[] = { "<|endoftext|>", "<|im_start|>", "<|im_end|>" };
    json_t *tokens = json_array();
    for (int i = 0; i < DC_COUNT(named) + N_EXTRAS; i++)
        json_array_append_new(tokens,
                              json_pack("{si so sb}", "id", first_id + i, "content",
                                        i < DC_COUNT(named)
                                            ? json_string(named[i])
                                            : json_sprintf("<|extra_%d|>", i - DC_COUNT(named)),
                                        "normalized", true));
    return tokens;
}

dc_status dc_tiktoken_read_qwen(json_t **out, const char *path, dc_error *err)
{
    static const char words[] = "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}|"
                                " ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+";
    dc_text text = { 0 };
    json_t *vocab = json_object();
    dc_status st = dc_file_read(&text, path, MAX_FILE_SIZE, err);
    if (st == DC_OK)
        st = read_ranks(vocab, text.size ? text.bytes : "?", DC_MAX(text.size, 1), path, err);
    free(text.bytes);
    json_t *splitter = json_pack("{ss s[{ss s{ss} ss} {ss sb}]}", "type", "Sequence",
                                 "pretokenizers", "type", "Split", "pattern", "Regex", words,
                                 "behavior", "Isolated", "type", "ByteLevel", "use_regex", false);
    json_t *model = json_pack("{so s[] sb sb}", "vocab", vocab, "merges", DC_MERGES_BY_ID, true,
                              "ignore_merges", true);
    *out = json_pack("{s{ss} so so so s{ss}}", "normalizer", "type", "NFC", "pre_tokenizer",
                     splitter, "model", model, "added_tokens",
                     special_tokens((int)json_object_size(vocab)), "decoder", "type", "ByteLevel");
    return st;
}
