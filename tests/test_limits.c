/* Files that ask for too much are refused, in little memory and with little work. */
#include "base/safetensors.h"
#include "tests/sandbox.h"

#include <unistd.h>

/* A sanitizer reserves terabytes of address space. */
#ifdef DC_SANITIZED
#define CRAMPED "ulimit -t 60"
#else
#define CRAMPED "ulimit -t 60 && ulimit -v 2000000"
#endif

static void refused_after(const char *limits, const char *yaml, const char *message)
{
    write_file("s.yaml", yaml);
    command c = detcheck_after(limits, "run s.yaml --out out");
    EXITS(c, 2);
    CONTAINS(c.err, message);
    ck_assert_str_eq(dc_json_string(c.result, "verdict"), "error");
    ck_assert_int_eq(count(c.result, "runs"), 0);
}

static void refused(const char *yaml, const char *message)
{
    refused_after(CRAMPED, yaml, message);
}

static const char *repeated(const char *part, int n)
{
    dc_text text = { 0 };
    while (n-- > 0)
        dc_text_puts(&text, part);
    return kept(dc_text_take(&text));
}

/* Each anchor holds `n` aliases of the one before. */
static const char *chain_of_aliases(const char *first, int n, int length)
{
    dc_text yaml = { 0 };
    dc_text_printf(&yaml, TINY "prompts:\n  - &a0 %s\n", first);
    for (int i = 1; i < length; i++)
        dc_text_printf(&yaml, "  - &a%d [%s]\n", i, repeated(FORMAT("*a%d,", i - 1), n));
    return kept(yaml.bytes);
}

START_TEST(alias_bombs_and_deep_nesting_are_refused)
{
    refused(chain_of_aliases("x", 2, 60), "more than 4000000 values");
    refused(chain_of_aliases(repeated("x", 1 << 20), 9, 5), "more than 256 MiB, with its aliases");
    refused(chain_of_aliases("x", 1, 2000), "nested more than 32 deep");
    refused(FORMAT("prompts: %s", repeated("[", 1000000)), "nested more than 32 deep");
    write_file("p.json", repeated("[", 1000000));
    refused(TINY "prompts: {file: p.json}\n", "maximum parsing depth");
}
END_TEST

static const struct {
    const char *yaml, *message;
} excesses[] = {
    { SHORT "vary: {restarts: 1000, schedules: 999}\ncombine: all\n",
      "this makes 1000000 runs, and the limit is 10000" },
    { SHORT "vary: {restarts: 4294967298}\n", "restarts must be a whole number from 1 to 10000" },
    { SHORT "vary: {repeats: 99999999999999999999}\n", "repeats must be a whole number" },
    { TINY "prompts: [{random: {length: 16777216, count: 100000}}]\n",
      "100000 prompts, with 67108864 tokens in all" },
    { TINY "prompts: [{text: a, copies: 100000}]\nvary: {repeats: 100000}\n",
      "repeats times prompts can be 10000000 at most" },
};

START_TEST(a_count_beyond_its_limit_is_refused)
{
    refused(excesses[_i].yaml, excesses[_i].message);
}
END_TEST

START_TEST(a_huge_or_endless_file_is_refused)
{
    write_file("p.txt", "");
    ck_assert_int_eq(truncate("p.txt", 1L << 36), 0);
    refused(TINY "prompts: {file: p.txt}\n", "p.txt: larger than the limit of 256 MiB");
    ck_assert_int_eq(symlink("/dev/zero", "zero.txt"), 0);
    refused(TINY "prompts: {file: zero.txt}\n", "larger than the limit");
    write_file("p.csv", repeated("1,", 4000001));
    refused(TINY "prompts: {file: p.csv}\n", "p.csv:1: more than 4000000 values");
    write_file("p.csv", repeated("1\n", 20000000));
    refused(TINY "prompts: {file: p.csv}\n", "p.csv:100001: a scenario can have 100000 prompts");
}
END_TEST

/* One layer with 2 TiB of weights in bf16, all of it holes in the file. */
static void save_huge_model(void)
{
    enum { VOCAB = 1 << 22, HIDDEN = 1 << 18 };
    static const struct {
        const char *name;
        int n, k;
    } shapes[] = {
        { "embed_tokens", VOCAB, HIDDEN },          { "norm", HIDDEN },
        { "layers.0.input_layernorm", HIDDEN },     { "layers.0.post_attention_layernorm", HIDDEN },
        { "layers.0.self_attn.q_proj", 2, HIDDEN }, { "layers.0.self_attn.k_proj", 2, HIDDEN },
        { "layers.0.self_attn.v_proj", 2, HIDDEN }, { "layers.0.self_attn.o_proj", HIDDEN, 2 },
        { "layers.0.mlp.gate_proj", 2, HIDDEN },    { "layers.0.mlp.up_proj", 2, HIDDEN },
        { "layers.0.mlp.down_proj", HIDDEN, 2 }
    };
    dc_stored_tensor tensors[DC_COUNT(shapes)];
    size_t size = 0;
    for (int i = 0; i < DC_COUNT(shapes); i++) {
        tensors[i] = (dc_stored_tensor){ FORMAT("model.%s.weight", shapes[i].name),
                                         "BF16",
                                         1 + (shapes[i].k > 0),
                                         { shapes[i].n, shapes[i].k },
                                         .size = 2 * (size_t)shapes[i].n * DC_MAX(shapes[i].k, 1) };
        size += tensors[i].size;
    }
    dc_text header = { 0 };
    dc_safetensors_add_header(&header, tensors, DC_COUNT(tensors), NULL);
    OK(dc_file_write("m/model.safetensors", kept(header.bytes), header.size, &err));
    ck_assert_int_eq(truncate("m/model.safetensors", (off_t)(header.size + size)), 0);
    write_file("m/config.json", FORMAT("{\"model_type\": \"llama\", \"vocab_size\": %d, "
                                       "\"hidden_size\": %d, \"intermediate_size\": 2, "
                                       "\"num_hidden_layers\": 1, \"num_attention_heads\": 1, "
                                       "\"head_dim\": 2, \"tie_word_embeddings\": true}",
                                       VOCAB, HIDDEN));
}

START_TEST(a_model_larger_than_memory_is_refused_before_it_is_read)
{
    static const char yaml[] = "model: m\nprompts: [{ids: [1]}]\n" AGAIN;
    save_huge_model();
    refused_after("ulimit -t 60", yaml,
                  "s.yaml:1: the weights take 2048.0 GiB in bf16, and there are ");
    refused(yaml, "GiB");
}
END_TEST

static const struct {
    const char *source, *message;
} templates[] = {
    { "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
      "the chat template did not finish" },
    { "{{ 'x' * 10 ** 10 }}", "the chat template failed: MemoryError" },
    { "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}",
      "the chat template failed: maximum recursion" },
};

START_TEST(a_chat_template_that_never_ends_is_ended)
{
    save_builtin("builtin:tiny-llama", "m", 1);
    write_file("m/chat_template.jinja", templates[_i].source);
    refused("model: m\nprompts: [{messages: [{role: user, content: a}]}]\n" AGAIN,
            templates[_i].message);
}
END_TEST

void limits_suite(TCase *tests)
{
    ADD(alias_bombs_and_deep_nesting_are_refused);
    ADD_TABLE(a_count_beyond_its_limit_is_refused, excesses);
    ADD(a_huge_or_endless_file_is_refused);
    ADD(a_model_larger_than_memory_is_refused_before_it_is_read);
    ADD_TABLE(a_chat_template_that_never_ends_is_ended, templates);
}
