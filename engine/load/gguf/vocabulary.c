#include "engine/load/gguf/vocabulary.h"

#include "engine/load/tokenizer/bpe.h"
#include "engine/load/tokenizer/patterns.h"
#include "kernels/dtype.h"

#include <math.h>
#include <string.h>

#define KEY(name) "tokenizer.ggml." name
#define TEMPLATE "tokenizer.chat_template"
#define SPACE_MARKER "\xe2\x96\x81"

enum { MAX_TOKENS = 1 << 22 };
enum { NORMAL = 1, UNKNOWN, CONTROL, USER_DEFINED }; /* types of token */

/* The file names its pre-tokenizer, and does not describe it. */
typedef struct {
    const char *names; /* between spaces */
    const char *patterns[4];
    bool ignores_merges, adds_bos;
} pre_tokenizer;

/* clang-format off */
static const pre_tokenizer pre_tokenizers[] = {
    { " gpt-2 phi-2 olmo mpt ", { DC_GPT2_WORDS } },
    { " smollm starcoder refact ", { "\\p{N}", DC_GPT2_WORDS } },
    { " llama-bpe llama3 llama-v3 falcon3 pixtral ", { DC_GPT4_WORDS("\\p{N}{1,3}") }, true, true },
    { " dbrx smaug-bpe ", { DC_GPT4_WORDS("\\p{N}{1,3}") } },
    { " qwen2 deepseek-r1-qwen ", { DC_GPT4_WORDS("\\p{N}") } },
    { " qwen35 ",
      { DC_CONTRACTION "|" DC_LEAD "[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|" DC_SPACES } },
    { " tekken ", { DC_CASED(DC_UPPER, DC_LOWER, "") "|\\p{N}|" DC_SIGNS "[\\r\\n/]*|" DC_SPACES }, true, true },
    { " gpt-4o ", { DC_CASED(DC_UPPER, DC_LOWER, DC_CONTRACTION "?") "|\\p{N}{1,3}|" DC_SIGNS "[\\r\\n/]*|" DC_SPACES } },
    { " deepseek-v3 ",
      { "\\p{N}{1,3}", "[\\x{4e00}-\\x{9fa5}\\x{3040}-\\x{30ff}]+",
        "[!-/:-@\\[-`{-~][A-Za-z]+|[^\\r\\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+|"
        " ?[\\p{P}\\p{S}]+[\\r\\n]*|" DC_SPACES } },
    { " default ", { "[\\p{P}$+<=>^~|]+", DC_GPT2_WORDS, "\\p{N}+", "[0-9]{3}" } },
};
/* clang-format on */

static const pre_tokenizer *find_pre_tokenizer(const dc_gguf *file)
{
    const char *name = dc_gguf_string(file, KEY("pre"));
    char *word = dc_format(" %s ", *name ? name : "default");
    const pre_tokenizer *found = NULL;
    for (int i = 0; i < DC_COUNT(pre_tokenizers) && !strchr(name, ' '); i++)
        if (strstr(pre_tokenizers[i].names, word)) found = &pre_tokenizers[i];
    free(word);
    return found;
}

static bool is_sentencepiece(const dc_gguf *file)
{
    return dc_streq(dc_gguf_string(file, KEY("model")), "llama");
}

/* -1 if there is none. `usual` is SentencePiece's own. */
static int special_id(const dc_gguf *file, const char *key, int usual)
{
    double id = dc_gguf_number(file, key, is_sentencepiece(file) ? usual : -1);
    return id >= 0 && id < MAX_TOKENS ? (int)id : -1;
}

static json_t *next_text(dc_gguf_array *strings)
{
    size_t size;
    const char *bytes = dc_gguf_next_string(&size, strings);
    return dc_json_from_bytes(bytes, size);
}

/* NULL if there is no such token. */
static json_t *text_of(const dc_gguf *file, int id)
{
    dc_gguf_array tokens = dc_gguf_strings(file, KEY("tokens"));
    if (id < 0 || id >= tokens.n) return NULL;
    for (int i = 0; i < id; i++)
        dc_gguf_next_string(&(size_t){ 0 }, &tokens);
    return next_text(&tokens);
}

static bool adds_bos(const dc_gguf *file)
{
    const pre_tokenizer *pre = find_pre_tokenizer(file);
    return dc_gguf_number(file, KEY("add_bos_token"),
                          is_sentencepiece(file) || (pre && pre->adds_bos)) != 0;
}

/* The file cannot say that a token swallows the spaces after it, as most of Phi-3's do. llama.cpp
 * goes by the model's name. */
static bool strips_right(const dc_gguf *file, const char *token)
{
    static const char *const plain[] = { "<unk>", "<s>", "<|endoftext|>", NULL };
    const char *name = dc_gguf_string(file, "general.name");
    return (strcasestr(name, "phi-3") || strcasestr(name, "phi3")) &&
           dc_name_index(plain, token) < 0;
}

static dc_status add_tokens(json_t *spec, const dc_gguf *file, dc_error *err)
{
    dc_gguf_array tokens = dc_gguf_strings(file, KEY("tokens")),
                  types = dc_gguf_numbers(file, KEY("token_type"));
    if (!tokens.n || tokens.n > MAX_TOKENS)
        return dc_fail(err, KEY("tokens") " must have 1 to %d strings", MAX_TOKENS);
    if (types.n && types.n != tokens.n)
        return dc_fail(err, KEY("token_type") " has %d types for %d tokens", types.n, tokens.n);
    json_t *vocab = dc_json_at(spec, "model.vocab"), *added = dc_json_at(spec, "added_tokens");
    for (int id = 0; tokens.n; id++) {
        json_t *text = next_text(&tokens);
        const char *token = json_string_value(text);
        double type = types.n ? dc_gguf_next_number(&types) : NORMAL;
        bool has_nul = strlen(token) < json_string_length(text);
        json_object_set_new(vocab, token, json_integer(id));
        if (type >= UNKNOWN && type <= USER_DEFINED)
            json_array_append_new(added, json_pack("{si sO sb}", "id", id, "content", text,
                                                   "rstrip", strips_right(file, token)));
        json_decref(text);
        if (has_nul) return dc_fail(err, "token %d holds a NUL", id);
    }
    return DC_OK;
}

static dc_status describe_byte_level(json_t *spec, const dc_gguf *file, dc_error *err)
{
    const pre_tokenizer *pre = find_pre_tokenizer(file);
    if (!pre)
        return dc_fail(err, "the pre-tokenizer '%.64s' is not supported",
                       dc_gguf_string(file, KEY("pre")));
    json_t *stages = json_array(), *model = dc_json_at(spec, "model");
    for (int i = 0; i < DC_COUNT(pre->patterns) && pre->patterns[i]; i++)
        json_array_append_new(stages, json_pack("{ss s{ss} ss}", "type", "Split", "pattern",
                                                "Regex", pre->patterns[i], "behavior", "Isolated"));
    json_array_append_new(stages, json_pack("{ss sb}", "type", "ByteLevel", "use_regex", false));
    dc_json_extend(spec, json_pack("{s{ss so} s{ss}}", "pre_tokenizer", "type", "Sequence",
                                   "pretokenizers", stages, "decoder", "type", "ByteLevel"));
    json_object_set_new(model, "ignore_merges", json_boolean(pre->ignores_merges));
    dc_gguf_array merges = dc_gguf_strings(file, KEY("merges"));
    if (!dc_gguf_value(file, KEY("merges")) || merges.n > MAX_TOKENS)
        return dc_fail(err, KEY("merges") " must have up to %d strings", MAX_TOKENS);
    while (merges.n)
        json_array_append_new(dc_json_at(model, "merges"), next_text(&merges));
    return DC_OK;
}

/* An integer that falls as the score rises. */
static int rank_of(double score)
{
    int size = (int)(dc_bits((float)fmin(fabs(score), 1e38)) & 0x7fffffff);
    return score > 0 ? -size : size;
}

/* SentencePiece lists no merges: it joins the two neighbours that spell the token with the highest
 * score. Each stretch between special tokens gets a space in front. */
static dc_status describe_sentencepiece(json_t *spec, const dc_gguf *file, dc_error *err)
{
    dc_gguf_array scores = dc_gguf_numbers(file, KEY("scores"));
    int n_tokens = dc_gguf_strings(file, KEY("tokens")).n;
    if (scores.n != n_tokens)
        return dc_fail(err, KEY("scores") " has %d scores for %d tokens", scores.n, n_tokens);
    json_t *ranks = json_array();
    while (scores.n)
        json_array_append_new(ranks, json_integer(rank_of(dc_gguf_next_number(&scores))));
    dc_json_extend(dc_json_at(spec, "model"),
                   json_pack("{sb so sb so*}", DC_MERGES_BY_ID, true, DC_RANKS_BY_ID, ranks,
                             "byte_fallback", true, "unk_token",
                             text_of(file, special_id(file, KEY("unknown_token_id"), 0))));
    const char *prefix = dc_gguf_number(file, KEY("add_space_prefix"), 1) != 0 ? " " : "";
    dc_json_extend(spec,
                   json_pack("{s{ss s[{ss ss} {ss s{ss} ss}]} s{ss s[{ss ss} {ss}]}}", "normalizer",
                             "type", "Sequence", "normalizers", "type", "Prepend", "prepend",
                             prefix, "type", "Replace", "pattern", "String", " ", "content",
                             SPACE_MARKER, "decoder", "type", "Sequence", "decoders", "type",
                             "Metaspace", "replacement", SPACE_MARKER, "type", "ByteFallback"));
    return DC_OK;
}

/* Of the token that the post-processor puts on one side of a text, if it does. */
static dc_status add_to_frame(json_t *frame, const dc_gguf *file, const char *key, int usual,
                              dc_error *err)
{
    int id = special_id(file, key, usual);
    if (id < 0 || id >= dc_gguf_strings(file, KEY("tokens")).n)
        return dc_fail(err, "%s must name a token, since it is added to each text", key);
    json_array_append_new(dc_json_at(frame, "single"),
                          json_pack("{s{ss}}", "SpecialToken", "id", key));
    json_object_set_new(dc_json_at(frame, "special_tokens"), key, json_pack("{s[i]}", "ids", id));
    return DC_OK;
}

static dc_status describe(json_t *spec, const dc_gguf *file, dc_error *err)
{
    const char *model = dc_gguf_string(file, KEY("model"));
    if (!dc_streq(model, "gpt2") && !is_sentencepiece(file))
        return dc_fail(err,
                       KEY("model") " is '%.64s', which is not supported; it can be gpt2 or llama",
                       model);
    DC_TRY(add_tokens(spec, file, err));
    DC_TRY(
        (is_sentencepiece(file) ? describe_sentencepiece : describe_byte_level)(spec, file, err));
    json_t *frame = dc_json_at(spec, "post_processor");
    if (adds_bos(file)) DC_TRY(add_to_frame(frame, file, KEY("bos_token_id"), 1, err));
    json_array_append_new(dc_json_at(frame, "single"), json_pack("{s{}}", "Sequence"));
    if (dc_gguf_number(file, KEY("add_eos_token"), 0) == 0) return DC_OK;
    return add_to_frame(frame, file, KEY("eos_token_id"), 2, err);
}

dc_status dc_gguf_tokenizer(json_t **out, const dc_gguf *file, dc_error *err)
{
    static const char *const absent[] = { "", "none", "no_vocab", NULL };
    *out = NULL;
    if (dc_name_index(absent, dc_gguf_string(file, KEY("model"))) >= 0) {
        dc_error_set(err, "%s has no vocabulary", file->path);
        return DC_NOT_FOUND;
    }
    json_t *spec =
        json_pack("{s{s{} s[]} s[] s{ss s[] s{}}}", "model", "vocab", "merges", "added_tokens",
                  "post_processor", "type", "TemplateProcessing", "single", "special_tokens");
    dc_status st = describe(spec, file, err);
    *out = st == DC_OK ? json_incref(spec) : NULL;
    json_decref(spec);
    return st == DC_OK ? DC_OK : dc_fail(err, "%s: %s", file->path, err->message);
}

json_t *dc_gguf_chat_config(const dc_gguf *file)
{
    json_t *templates = json_array(), *value;
    const char *key;
    json_object_foreach (file->metadata, key, value)
        if (dc_streq(key, TEMPLATE) || dc_starts_with(key, TEMPLATE "."))
            json_array_append_new(
                templates,
                json_pack("{ss sO}", "name",
                          dc_streq(key, TEMPLATE) ? "default" : key + strlen(TEMPLATE "."),
                          "template", value));
    return json_pack("{so sb so* so* so* so*}", "chat_template", templates, "starts_with_bos",
                     adds_bos(file), "bos_token",
                     text_of(file, special_id(file, KEY("bos_token_id"), 1)), "eos_token",
                     text_of(file, special_id(file, KEY("eos_token_id"), 2)), "unk_token",
                     text_of(file, special_id(file, KEY("unknown_token_id"), 0)), "pad_token",
                     text_of(file, special_id(file, KEY("padding_token_id"), -1)));
}

/* The file has one EOS where generation_config.json had several, so llama.cpp knows the others by
 * their spelling. In gpt-oss, which has <|return|>, <|end|> only closes a message. */
json_t *dc_gguf_eos_ids(const dc_gguf *file)
{
    static const char *const endings[] = { "<|end|>",       "<|return|>",      "<|call|>",
                                           "<|eot_id|>",    "<|eom_id|>",      "<|im_end|>",
                                           "<|endoftext|>", "<|end_of_text|>", "<end_of_turn>" };
    int ids[DC_COUNT(endings) + 3], *stated = ids + DC_COUNT(endings);
    memset(ids, -1, sizeof ids);
    stated[0] = special_id(file, KEY("eos_token_id"), 2);
    stated[1] = special_id(file, KEY("eot_token_id"), -1);
    stated[2] = special_id(file, KEY("eom_token_id"), -1);
    dc_gguf_array tokens = dc_gguf_strings(file, KEY("tokens"));
    for (int id = 0; tokens.n; id++) {
        size_t size;
        const char *token = dc_gguf_next_string(&size, &tokens);
        for (int i = 0; size && *token == '<' && i < DC_COUNT(endings); i++)
            if (size == strlen(endings[i]) && memcmp(token, endings[i], size) == 0) ids[i] = id;
    }
    if (ids[1] >= 0) ids[0] = -1;
    json_t *list = json_array();
    for (int i = 0; i < DC_COUNT(ids); i++)
        if (ids[i] >= 0) json_array_append_new(list, json_real(ids[i]));
    return list;
}
