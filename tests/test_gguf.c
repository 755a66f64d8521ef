/* GGUF files that are written here: whole, split, damaged and unsupported. tests/full/test_gguf.py
 * has every family, and the oracles. */
#include "audit/stored.h"
#include "base/digest.h"
#include "engine/model/model.h"
#include "tests/sandbox.h"

#include <unistd.h>

#define FROM_FILE "model: m.gguf\nprompts: [{ids: [5, 17, 42]}]\ngenerate: {max_tokens: 4}\n" AGAIN

enum { U32 = 4, F32 = 6, BOOL, STRING, ARRAY };                 /* of values */
enum { AS_F32 = 0, AS_Q8_0 = 8, AS_BF16 = 30, ALIGNMENT = 32 }; /* of tensors */

static void add_integer(dc_text *out, uint64_t value, size_t size)
{
    dc_text_add(out, &value, size);
}

static void add_string(dc_text *out, const char *string)
{
    add_integer(out, strlen(string), 8);
    dc_text_puts(out, string);
}

static int type_of(const json_t *value)
{
    return json_is_array(value)     ? ARRAY
           : json_is_string(value)  ? STRING
           : json_is_boolean(value) ? BOOL
           : json_is_real(value)    ? F32
                                    : U32;
}

static void add_value(dc_text *out, const json_t *value)
{
    size_t i;
    const json_t *element;
    switch (type_of(value)) {
    case STRING: add_string(out, json_string_value(value)); break;
    case BOOL: add_integer(out, json_is_true(value), 1); break;
    case F32: add_integer(out, dc_bits((float)json_real_value(value)), 4); break;
    case U32: add_integer(out, json_integer_value(value), 4); break;
    default:
        add_integer(out, type_of(json_array_get(value, 0)), 4);
        add_integer(out, json_array_size(value), 8);
        json_array_foreach (value, i, element)
            add_value(out, element);
    }
}

static void pad(dc_text *out)
{
    while (out->size % ALIGNMENT)
        add_integer(out, 0, 1);
}

/* Without its layer. */
static const char *gguf_name(const char *name)
{
    static const char *const names[][2] = {
        { "embed_tokens", "token_embd" }, { "lm_head", "output" },
        { "model.norm", "output_norm" },  { "input_layer", "attn_norm" },
        { "post_att", "ffn_norm" },       { "q_proj", "attn_q" },
        { "k_proj", "attn_k" },           { "v_proj", "attn_v" },
        { "o_proj", "attn_output" },      { "gate_proj", "ffn_gate" },
        { "up_proj", "ffn_up" },          { "down_proj", "ffn_down" },
    };
    int i = 0;
    while (!strstr(name, names[i][0]))
        i++;
    return names[i][1];
}

/* Q8_0 with one scale for all blocks. */
static void add_row(dc_text *out, const float *row, int n, int type)
{
    for (int i = 0; i < n; i++) {
        float value = row[i];
        if (type == AS_Q8_0 && i % 32 == 0) add_integer(out, 0x2400, 2); /* 1/64 in fp16 */
        if (type == AS_Q8_0) add_integer(out, (int)fmaxf(fminf(value * 64, 127), -127), 1);
        if (type == AS_BF16) add_integer(out, dc_bits(dc_round(value, DC_BF16)) >> 16, 2);
        if (type == AS_F32) add_integer(out, dc_bits(value), 4);
    }
}

static void add_tensor(dc_text *header, dc_text *data, const dc_stored_tensor *t, int type)
{
    enum { HEAD = 16 };
    const char *name = gguf_name(t->name), *layers = strstr(t->name, "layers.");
    add_string(header, layers ? FORMAT("blk.%c.%s.weight", layers[strlen("layers.")], name)
                              : FORMAT("%s.weight", name));
    add_integer(header, t->n_dims, 4);
    for (int d = t->n_dims - 1; d >= 0; d--)
        add_integer(header, t->shape[d], 8);
    add_integer(header, type, 4);
    add_integer(header, data->size, 8);
    int k = (int)t->shape[t->n_dims - 1];
    bool is_rotated = dc_streq(name, "attn_q") || dc_streq(name, "attn_k");
    for (size_t i = 0; i < t->size / sizeof(float) / k; i++) {
        size_t row = is_rotated ? i - i % HEAD + i % HEAD / 2 + i % 2 * (HEAD / 2) : i;
        add_row(data, (const float *)t->bytes + row * k, k, type);
    }
    pad(data);
}

/* Saves a share of builtin:tiny-llama. `changes` is a JSON object, in which null deletes a key. */
static void save_part(const char *path, int type, const char *changes, int part, int n_parts)
{
    dc_checkpoint *c;
    OK(dc_checkpoint_open(&c, "builtin:tiny-llama", &err));
    static const char *const copied[][2] = {
        { "llama.context_length", "max_position_embeddings" },
        { "llama.embedding_length", "hidden_size" },
        { "llama.block_count", "num_hidden_layers" },
        { "llama.feed_forward_length", "intermediate_size" },
        { "llama.attention.head_count", "num_attention_heads" },
        { "llama.attention.head_count_kv", "num_key_value_heads" },
    };
    json_t *keys = kept_json(json_pack("{ss sf}", "general.architecture", "llama",
                                       "llama.attention.layer_norm_rms_epsilon", 1e-6)),
           *value;
    for (int i = 0; i < DC_COUNT(copied); i++)
        json_object_set(keys, copied[i][0], field_at(c->config, copied[i][1]));
    if (n_parts > 1)
        dc_json_extend(keys, json_pack("{si si si}", "split.no", part, "split.count", n_parts,
                                       "split.tensors.count", c->tensors.n));
    dc_json_extend(keys, json_loads(changes, 0, NULL));
    const char *key;
    void *next;
    json_object_foreach_safe (keys, next, key, value)
        if (json_is_null(value)) json_object_del(keys, key);

    dc_text file = { 0 }, data = { 0 };
    int first = part * c->tensors.n / n_parts, end = (part + 1) * c->tensors.n / n_parts;
    dc_text_puts(&file, "GGUF");
    add_integer(&file, 3, 4);
    add_integer(&file, end - first, 8);
    add_integer(&file, json_object_size(keys), 8);
    json_object_foreach (keys, key, value) {
        add_string(&file, key);
        add_integer(&file, type_of(value), 4);
        add_value(&file, value);
    }
    for (const dc_stored_tensor *t = c->tensors.at + first; t < c->tensors.at + end; t++)
        add_tensor(&file, &data, t, t->n_dims == 2 ? type : AS_F32);
    pad(&file);
    dc_text_add(&file, data.bytes, data.size);
    OK(dc_file_write(path, file.bytes, file.size, &err));
    free(file.bytes);
    free(data.bytes);
    dc_checkpoint_free(c);
}

static void save(int type, const char *changes)
{
    save_part("m.gguf", type, changes, 0, 1);
}

static dc_text bytes_of(const char *path)
{
    dc_text text = { 0 };
    OK(dc_file_read(&text, path, 1 << 26, &err));
    kept(text.bytes);
    return text;
}

static const json_t *first_request(command c)
{
    EXITS(c, 0);
    return item(item(c.result, "runs", 0), "requests", 0);
}

static const char *logits_of(const char *model)
{
    return string_at(first_request(run_scenario(FROM_FILE, FORMAT("--set model=%s", model))),
                     "logits_sha256");
}

/* Quickly, and in little memory. */
static void refused_with(const char *message)
{
    write_file("s.yaml", FROM_FILE);
#ifdef DC_SANITIZED /* which reserves terabytes */
    command c = detcheck_after("ulimit -t 20", "run s.yaml --out out");
#else
    command c = detcheck_after("ulimit -t 20 && ulimit -d 200000", "run s.yaml --out out");
#endif
    EXITS(c, 2);
    CONTAINS(c.err, message);
    CONTAINS(c.err, "m.gguf: ");
    ck_assert_msg(!strstr(c.err, "config.json") && !strstr(c.err, "torch"), "%s", c.err);
}

START_TEST(a_converted_builtin_has_its_bits_and_the_hash_of_its_file)
{
    save(AS_BF16, "{}");
    dc_text file = bytes_of("m.gguf");
    command c = run_scenario(FROM_FILE, "");
    ck_assert_str_eq(string_at(first_request(c), "logits_sha256"), logits_of("builtin:tiny-llama"));
    dc_hash hash = dc_sha256(file.bytes, file.size);
    ck_assert_str_eq(string_at(c.result, "model.sha256"), hash.hex);
    ck_assert_int_eq(count(c.result, "notes"), 0);

    ck_assert_int_eq(rename("m.gguf", "sha256-blob"), 0);
    ck_assert_str_eq(logits_of("sha256-blob"), logits_of("builtin:tiny-llama"));
}
END_TEST

START_TEST(a_quantised_file_runs_in_fp32_and_is_invariant)
{
    save(AS_Q8_0, "{}");
    command c =
        run_scenario(FROM_FILE, "--set 'vary={tp: [1, 3], prefill_chunk: [8, 2], batch: [1, 2]}'"
                                " --set audit=true");
    EXITS(c, 0);
    ck_assert_str_eq(string_at(first_request(c), "logits_sha256"),
                     logits_of("m.gguf --set engine.dtype=fp32"));
}
END_TEST

START_TEST(a_factor_for_each_pair_is_linear_scaling_if_they_are_equal)
{
    save_builtin("builtin:tiny-llama", "m", 1);
    const char *plain = logits_of("m");
    edit_json("m/config.json", "rope_scaling",
              "{\"type\": \"linear\", \"factors\": [4, 4, 4, 4, 4, 4, 4, 4]}");
    save(AS_BF16, "{\"llama.rope.scaling.factor\": 4.0}");
    ck_assert_str_eq(logits_of("m.gguf"), logits_of("m"));
    ck_assert_str_ne(logits_of("m.gguf"), plain);
}
END_TEST

START_TEST(a_split_model_needs_all_its_files_and_links_keep_their_names)
{
    const char *first = "m-00001-of-00003.gguf";
    for (int i = 0; i < 3; i++) {
        save_part(FORMAT("blob-%d", i), AS_BF16, "{}", i, 3);
        ck_assert_int_eq(symlink(FORMAT("blob-%d", i), FORMAT("m-0000%d-of-00003.gguf", i + 1)), 0);
    }
    ck_assert_str_eq(logits_of(first), logits_of("builtin:tiny-llama"));
    CONTAINS(detcheck(FORMAT("init --model %s", first)).out, "/m-00001-of-00003.gguf\"");

    CONTAINS(run_scenario(FROM_FILE, "--set model=m-00002-of-00003.gguf").err,
             "name the first of the model's files");
    CONTAINS(run_scenario(FROM_FILE, "--set model=blob-0").err,
             "it is one of 3 files, so its name must end like -00001-of-00003.gguf");
    ck_assert_int_eq(rename("blob-2", "blob-1"), 0);
    CONTAINS(run_scenario(FROM_FILE, FORMAT("--set model=%s", first)).err,
             "m-00002-of-00003.gguf: by its metadata, it is not file 2 of 3");
    unlink("blob-1");
    CONTAINS(run_scenario(FROM_FILE, FORMAT("--set model=%s", first)).err,
             "m-00002-of-00003.gguf: cannot read");
}
END_TEST

static const struct {
    const char *changes, *message;
} headers[] = {
    { "{\"general.architecture\": \"mamba\"}", "general.architecture is 'mamba', which is not" },
    { "{\"general.type\": \"adapter\"}", "general.type is 'adapter', so this is not a model" },
    { "{\"general.alignment\": 24}", "general.alignment must be a power of two" },
    { "{\"llama.block_count\": null}", "its header lacks llama.block_count" },
    { "{\"llama.block_count\": 5}", "lacks the tensor 'layers.4." },
    { "{\"llama.block_count\": 3}", "has no place in the LlamaForCausalLM that its header" },
    { "{\"llama.block_count\": 4000000000}", "num_hidden_layers must be a whole number" },
    { "{\"llama.feed_forward_length\": 32}", "[320, 128], but its header implies [32, 128]" },
    { "{\"llama.attention.head_count\": 0}", "num_attention_heads must be a whole number" },
    { "{\"llama.attention.head_count_kv\": [2, 2, 2, 1]}", "num_key_value_heads must be a whole" },
    { "{\"llama.attention.layer_norm_rms_epsilon\": null}", "lacks the epsilon" },
    { "{\"llama.attention.causal\": false}", "is_causal is not supported" },
    { "{\"llama.logit_scale\": 8.0}", "llama.logit_scale is not supported unless it is 0" },
    { "{\"llama.rope.dimension_count\": 8}", "leaves 8 elements to RoPE" },
    { "{\"llama.rope.scaling.factor\": \"two\"}", "llama.rope.scaling.factor must be a number" },
    { "{\"llama.rope.scaling.factor\": 2, \"llama.rope.scaling.type\": \"ntk\"}",
      "\"ntk\", which" },
    { "{\"a\": [[1]]}", "key 'a': an array of arrays is not supported" },
};

START_TEST(a_header_that_is_wrong_or_unsupported_is_explained)
{
    save(AS_Q8_0, headers[_i].changes);
    refused_with(headers[_i].message);
}
END_TEST

START_TEST(a_key_that_we_do_not_know_is_noted)
{
    save(AS_Q8_0, "{\"llama.novelty\": 3, \"general.novelty\": 3}");
    const char *note = json_string_value(item(run_scenario(FROM_FILE, "").result, "notes", 0));
    ck_assert(
        dc_ends_with(note, "m.gguf has keys that this architecture does not use: llama.novelty"));
}
END_TEST

/* The integer that lies `offset` bytes past the end of `after` is overwritten. A tensor's name is
 * followed by its rank, its two lengths, its type and its place. */
static const struct {
    const char *after;
    int offset, size;
    uint64_t value;
    const char *message;
} damages[] = {
    { "GGUF", -4, 4, 0x46554748, "not a GGUF file" },
    { "GGUF", -4, 4, 0x73726576, "this is a Git LFS pointer" },
    { "GGUF", 0, 4, 1, "GGUF version 1 is not supported" },
    { "GGUF", 0, 4, 3 << 24, "a big-endian GGUF file" },
    { "GGUF", 4, 8, UINT64_MAX, "it claims 18446744073709551615 tensors" },
    { "GGUF", 4, 8, 16000, "m.gguf: " },
    { "GGUF", 12, 8, 1ULL << 32, "it claims 4294967296 keys" },
    { "GGUF", 20, 8, 1ULL << 63, "bytes for a string" },
    { "general.architecture", 0, 4, 13, "its type of value, 13, is unknown" },
    { "general.architecture", 4, 8, 1 << 25, "the file is truncated" },
    { "general.architecture", -1, 1, 0xff, "is no text" },
    { "list.b", -1, 1, 'a', "key 'list.a': it is there twice" },
    { "list.a", 8, 8, 1ULL << 61, "key 'list.a': it claims 2305843009213693952 elements" },
    { "list.b", 8, 8, 1 << 24, "key 'list.b': it " },
    { "blk.1.ffn_up.weight", 0, 4, 5, "it has 5 dimensions" },
    { "blk.1.ffn_up.weight", 4, 8, 0, "tensor 'blk.1.ffn_up.weight': its shape is impossible" },
    { "blk.1.ffn_up.weight", 12, 8, 1ULL << 62, "its shape is impossible" },
    { "blk.1.ffn_up.weight", 12, 8, INT32_MAX, "bytes do not fit" },
    { "blk.1.ffn_up.weight", 4, 8, 130, "rows of 130 values are not whole blocks of Q8_0" },
    { "blk.1.ffn_up.weight", 20, 4, 4, "its type, 4, is unknown" },
    { "blk.1.ffn_up.weight", 20, 4, 999, "its type, 999, is unknown" },
    { "blk.1.ffn_up.weight", 20, 4, 23,
      "its type, IQ4_XS, is not supported; it can be F32, F16, " },
    { "blk.1.ffn_up.weight", 20, 4, 2, "and those before it end at" },
    { "blk.1.ffn_up.weight", 24, 8, UINT64_MAX - 31, "it is at byte 18446744073709551584" },
    { "blk.1.ffn_up.weight", -15, 1, '2', "tensor 'layers.2.mlp.up_proj.weight' is in" },
};

START_TEST(a_damaged_file_is_explained)
{
    save(AS_Q8_0, "{\"list.a\": [1, 2], \"list.b\": [\"x\", \"y\"]}");
    dc_text file = bytes_of("m.gguf");
    const char *after = damages[_i].after;
    char *at = (char *)memmem(file.bytes, file.size, after, strlen(after)) + strlen(after);
    memcpy(at + damages[_i].offset, &damages[_i].value, damages[_i].size);
    OK(dc_file_write("m.gguf", file.bytes, file.size, &err));
    refused_with(damages[_i].message);
}
END_TEST

START_TEST(a_file_that_ends_anywhere_early_is_truncated)
{
    save(AS_Q8_0, "{\"list\": [\"x\", \"y\"]}");
    for (off_t size = (off_t)bytes_of("m.gguf").size - 1; size > 0;
         size -= size > 3000 ? size / 3 : 1) {
        dc_model *model;
        dc_error err;
        ck_assert_int_eq(truncate("m.gguf", size), 0);
        ck_assert_int_eq(dc_model_open(&model, "m.gguf", &err), DC_ERROR);
        CONTAINS(err.message, "the file is truncated");
    }
    ck_assert_int_eq(truncate("m.gguf", 0), 0);
    refused_with("the file is empty");
}
END_TEST

#define GGML "\"tokenizer.ggml."
#define PIECES                                                                                        \
    GGML "model\": \"llama\", " GGML "token_type\": [2, 3, 3, 1, 1, 1, 1, 1, 1, 6, 3], " GGML         \
         "tokens\": [\"<unk>\", \"<s>\", \"</s>\", \"▁\", \"a\", \"b\", \"ab\", \"ba\", \"▁a\", " \
         "\"<0x21>\", \"<end_of_turn>\"], "
#define SCORES GGML "scores\": [0.0, 0.0, 0.0, 0.0, 0.0, 0.0, -2.0, -1.0, -3.0, 0.0, 0.0]"
#define PAIRS                                                                                \
    GGML "model\": \"gpt2\", " GGML "tokens\": [\"a\", \"Ġ\", \"1\", \"11\", \"Ġa\"], " GGML \
         "merges\": [\"1 1\", \"Ġ a\"], "
#define TEMPLATE "\"tokenizer.chat_template\": \"{{ messages[0].content }}{{ eos_token }}\""
#define CHAT "{messages: [{role: user, content: b}]}"

static const struct {
    const char *keys, *prompt, *outcome; /* the ids, or an error */
} vocabularies[] = {
    { PIECES SCORES, "'aba!</s>b'", "[1,8,7,9,2,3,5]" },
    { PIECES SCORES ", " GGML "add_space_prefix\": false, " GGML "add_bos_token\": false, " GGML
                    "add_eos_token\": true",
      "ab", "[6,2]" },
    { PIECES SCORES ", " TEMPLATE, CHAT, "[1,3,5,2]" },
    { PAIRS GGML "pre\": \"gpt-2\"", "'11 a'", "[3,4]" },
    { PAIRS GGML "pre\": \"smollm\"", "'11 a'", "[2,2,4]" },
    { PAIRS GGML "pre\": \"llama-bpe\", " GGML "bos_token_id\": 1", "a", "[1,0]" },
    { PIECES SCORES, CHAT, "has no chat template" },
    { PAIRS GGML "pre\": \"llama-bpe\"", "a", "bos_token_id must name a token" },
    { PAIRS GGML "pre\": \"bloom\"", "a", "m.gguf: the pre-tokenizer 'bloom' is not supported" },
    { PAIRS GGML "token_type\": [1]", "a", "has 1 types for 5 tokens" },
    { PIECES GGML "scores\": [\"high\"]", "a", "has 0 scores for 11 tokens" },
    { GGML "model\": \"t5\"", "a", "tokenizer.ggml.model is 't5', which is not supported" },
    { "", "a", "m.gguf has no vocabulary" },
};

START_TEST(a_prompt_goes_through_the_files_own_vocabulary)
{
    save(AS_Q8_0, FORMAT("{%s}", vocabularies[_i].keys));
    const char *outcome = vocabularies[_i].outcome;
    command c =
        run_scenario(FORMAT("model: m.gguf\nprompts: [%s]\ngenerate: {max_tokens: 1}\n" AGAIN,
                            vocabularies[_i].prompt),
                     "");
    if (*outcome == '[')
        ck_assert_str_eq(kept(json_dumps(field_at(first_request(c), "prompt_ids"), JSON_COMPACT)),
                         outcome);
    else
        CONTAINS(c.err, outcome);
}
END_TEST

START_TEST(the_end_of_a_turn_ends_a_generation_too)
{
    save(AS_Q8_0, "{" PIECES SCORES "}");
    dc_model *model;
    OK(dc_model_open(&model, "m.gguf", &err));
    json_t *eos = kept_json(dc_json_from_ints(model->config.eos.at, model->config.eos.n));
    ck_assert_str_eq(kept(json_dumps(eos, JSON_COMPACT)), "[10,2]");
    dc_model_free(model);
}
END_TEST

START_TEST(other_commands_take_a_file_too)
{
    save(AS_Q8_0, "{}");
    write_file("s.yaml", FROM_FILE);
    EXITS(detcheck("trace s.yaml --out a"), 0);
    EXITS(detcheck("trace s.yaml --out b --set 'engine={numerics: tuned, tp: 2}'"), 0);
    command c = detcheck("diff a b --model m.gguf --allow-rounding --out out");
    EXITS(c, 0);
    ck_assert_str_eq(string_at(item(c.result, "findings", 0), "class"), "reordering");

    write_file("r.jsonl", "{\"prompt_ids\": [1, 2], \"output_ids\": [3], \"logprobs\": [-5.5]}\n");
    c = detcheck("mismatch r.jsonl --model m.gguf --out out");
    ck_assert_msg(c.status < 2, "%s", c.err);
    ck_assert_str_eq(string_at(c.result, "model.scored_by"), "engine");
    CONTAINS(detcheck("mismatch r.jsonl --model m.gguf --scorer transformers --out out").err,
             "transformers cannot load m.gguf");
}
END_TEST

/* One row of layers.0.up and of its input, by an engine that may quantise that as Q8_0. */
enum { WIDTH = 128, N_COLUMNS = 320, WRONG_COLUMN = 101 };

typedef struct {
    int tap;
    float x[WIDTH], y[N_COLUMNS];
} product;

static bool read_product(float *out, void *context, int tap, int position)
{
    const product *p = context;
    if (tap == p->tap) return memcpy(out, p->y, sizeof p->y);
    return tap == p->tap - 2 && memcpy(out, p->x, sizeof p->x);
}

static const struct {
    float (*round)(float); /* NULL leaves the input as it is */
    float scale;           /* of one block of one column's weights */
    int first_wrong;       /* column, or -1 */
} engines[] = {
    { NULL, 1, -1 },
    { roundf, 1, -1 },
    { rintf, 1, -1 },
    { truncf, 1, 0 },
    { NULL, 1.01f, WRONG_COLUMN },
    { roundf, 1.01f, WRONG_COLUMN },
};

START_TEST(a_product_is_judged_on_its_input_as_the_engine_may_have_quantised_it)
{
    save(AS_Q8_0, "{}");
    dc_model *model;
    OK(dc_model_open(&model, "m.gguf", &err));
    product p = { dc_graph_find(&model->graph, "layers.0.up") };
    float taken[WIDTH], weights[WIDTH];
    for (int i = 0; i < WIDTH; i++) {
        /* The scale is 1 in each block, and element 1 is a tie. */
        p.x[i] = i % 32 == 0 ? 127 : i == 1 ? 2.5f : (float)(i * 37 % 101) + 0.3f * (float)(i % 4);
        taken[i] = engines[_i].round ? engines[_i].round(p.x[i]) : p.x[i];
    }
    for (int column = 0; column < N_COLUMNS; column++) {
        dc_weights_column(weights, DC_FP32, &model->graph.taps.at[p.tap].weight, column);
        for (int i = 0; i < WIDTH; i++)
            p.y[column] += taken[i] * weights[i] *
                           (column == WRONG_COLUMN && i / 32 == 1 ? engines[_i].scale : 1);
    }
    dc_audit_stats stats = { 0 };
    dc_stored_rows rows = {
        &model->graph, { (int[]){ 0 }, 1 }, .kv_dtype = -1, .read = read_product, .context = &p
    };
    dc_audit_stored(&stats, NULL, &rows, 0.01);
    const dc_violation *v = &stats.violations[DC_OP_MATMUL];
    ck_assert_int_gt(stats.n_judged[DC_WORK_MATMUL], 0);
    ck_assert_int_eq(v->n_elements ? v->column : -1, engines[_i].first_wrong);
    dc_model_free(model);
}
END_TEST

void gguf_suite(TCase *tests)
{
    ADD(a_converted_builtin_has_its_bits_and_the_hash_of_its_file);
    ADD(a_quantised_file_runs_in_fp32_and_is_invariant);
    ADD(a_factor_for_each_pair_is_linear_scaling_if_they_are_equal);
    ADD(a_split_model_needs_all_its_files_and_links_keep_their_names);
    ADD_TABLE(a_header_that_is_wrong_or_unsupported_is_explained, headers);
    ADD(a_key_that_we_do_not_know_is_noted);
    ADD_TABLE(a_damaged_file_is_explained, damages);
    ADD(a_file_that_ends_anywhere_early_is_truncated);
    ADD_TABLE(a_prompt_goes_through_the_files_own_vocabulary, vocabularies);
    ADD(the_end_of_a_turn_ends_a_generation_too);
    ADD(other_commands_take_a_file_too);
    ADD_TABLE(a_product_is_judged_on_its_input_as_the_engine_may_have_quantised_it, engines);
}
