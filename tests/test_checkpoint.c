/* Checkpoint folders: whole, sharded, damaged and unsupported. */
#include "base/file.h"
#include "base/safetensors.h"
#include "tests/sandbox.h"

#include <stdint.h>
#include <unistd.h>

#define FROM_FOLDER \
    "model: m\nprompts: [{ids: [5, 17, 42]}]\ngenerate: {max_tokens: 4}\nvary: {restarts: 2}\n"

static void refused_with(const char *message)
{
    command c = run_scenario(FROM_FOLDER, "");
    EXITS(c, 2);
    CONTAINS(c.err, message);
    ck_assert_str_eq(c.out, "");
}

START_TEST(a_saved_builtin_is_the_same_model_however_it_is_sharded)
{
    save_builtin("builtin:tiny-llama", "m", 1 + 2 * _i);
    command folder = run_scenario(FROM_FOLDER, ""),
            builtin = run_scenario(FROM_FOLDER, "--set model=builtin:tiny-llama");
    EXITS(folder, 0);
    const json_t *a = item(item(folder.result, "runs", 0), "requests", 0),
                 *b = item(item(builtin.result, "runs", 0), "requests", 0);
    ck_assert_str_eq(string_at(a, "logits_sha256"), string_at(b, "logits_sha256"));
    ck_assert_str_eq(string_at(folder.result, "model.sha256"),
                     string_at(builtin.result, "model.sha256"));
    ck_assert(json_is_null(json_object_get(a, "text")));
}
END_TEST

START_TEST(text_needs_a_tokenizer)
{
    save_builtin("builtin:tiny-llama", "m", 1);
    command c = run_scenario("model: m\nprompts:\n  - Hello\nvary: {restarts: 2}\n", "");
    EXITS(c, 2);
    CONTAINS(c.err, "s.yaml:3: a text prompt needs a tokenizer");
}
END_TEST

START_TEST(generation_ends_at_eos_unless_told_otherwise)
{
    save_builtin("builtin:tiny-llama", "m", 1);
    const json_t *free_running =
        item(item(run_scenario(FROM_FOLDER, "").result, "runs", 0), "requests", 0);
    write_file("m/generation_config.json",
               FORMAT("{\"eos_token_id\": [255, %d]}",
                      (int)json_integer_value(item(free_running, "output_ids", 0))));
    command c = run_scenario(FROM_FOLDER, "--set 'vary={generate.ignore_eos: [false, true]}'");
    EXITS(c, 0);
    const json_t *stopped = item(item(c.result, "runs", 0), "requests", 0);
    ck_assert_str_eq(string_at(stopped, "finish"), "eos");
    ck_assert_int_eq(count(stopped, "output_ids"), 1);
    ck_assert_int_eq(count(item(item(c.result, "runs", 1), "requests", 0), "output_ids"), 4);
}
END_TEST

static const struct {
    const char *key, *value, *message;
} configs[] = {
    { "model_type", "\"mamba\"",
      "m/config.json:2: model_type is \"mamba\", which is not supported" },
    { "model_type", NULL, "m/config.json: model_type is null" },
    { "architectures", "[\"LlamaForSequenceClassification\"]",
      "config.json:12: architectures names" },
    { "hidden_act", "\"mish\"", "config.json:12: hidden_act is \"mish\"" },
    { "rope_scaling", "{\"rope_type\": \"dynamic\", \"factor\": 4}",
      "config.json:13: rope_type is \"dynamic\"" },
    { "rope_scaling", "{\"type\": \"longrope\", \"short_factor\": [1]}",
      "short_factor must be a list of 8 numbers" },
    { "rope_scaling", "{\"type\": \"yarn\", \"beta_slow\": 40}", "beta_fast is below beta_slow" },
    { "rope_scaling", "{\"mrope_section\": [4, 2, 2]}", "mrope_section is not a supported RoPE" },
    { "model_type", "\"llava\"", "text_config must be an object" },
    { "rope_scaling", "{\"type\": \"linear\"}", "factor must be a positive number" },
    { "rope_parameters", "{\"mscale\": 2}", "mscale is not a supported RoPE parameter" },
    { "quantization_config", "{\"quant_method\": \"bitsandbytes\"}",
      "quant_method is \"bitsandbytes\", which is not supported" },
    { "quantization_config", "{\"quant_method\": \"gptq\", \"bits\": 3}",
      "bits is not supported here unless it is 4" },
    { "quantization_config", "{\"quant_method\": \"awq\", \"version\": \"gemv\"}",
      "version is \"gemv\", which is not supported" },
    { "quantization_config", "{\"quant_method\": \"fp8\", \"weight_block_size\": [0, 1]}",
      "weight_block_size must be two sizes" },
    { "quantization_config",
      "{\"quant_method\": \"compressed-tensors\", \"config_groups\": {\"a\": {\"weights\": "
      "{\"num_bits\": 4}, \"input_activations\": {\"type\": \"int\"}}}}",
      "type is \"int\", which is not supported" },
    { "quantization_config", "7", "quantization_config must be an object" },
    { "sliding_window", "64", "sliding_window is not supported" },
    { "partial_rotary_factor", "0.5", "partial_rotary_factor is not supported" },
    { "hidden_size", "\"wide\"", "config.json:5: hidden_size must be a whole number" },
    { "num_key_value_heads", "3", "must divide the 8 attention heads" },
    { "intermediate_size", "321", "has the shape [320, 128], but config.json implies [321, 128]" },
    { "num_hidden_layers", "5", "lacks the tensor 'layers.4.input_layernorm.weight'" },
    { "num_hidden_layers", "3", "'model.layers.3.input_layernorm.weight' has no place" },
    { "attention_bias", "true", "lacks the tensor 'layers.0.self_attn.q_proj.bias'" },
};

START_TEST(an_unsupported_config_is_refused)
{
    save_builtin("builtin:tiny-llama", "m", 1);
    edit_json("m/config.json", configs[_i].key, configs[_i].value);
    refused_with(configs[_i].message);
}
END_TEST

START_TEST(pytorch_is_offered_for_an_unsupported_model_and_not_for_a_broken_one)
{
    save_builtin("builtin:tiny-llama", "m", 1);
    edit_json("m/config.json", "hidden_size", "-1");
    refused_with("hidden_size must be");
    ck_assert_ptr_null(strstr(read_file("stderr"), "torch:"));
    edit_json("m/config.json", "model_type", "\"mamba\"");
    refused_with("{torch: {model: \"m\"}, prompts:");
}
END_TEST

/* Two more tensors, in a file of their own. */
static void add_tensors(const char *first, const char *second)
{
    dc_stored_tensor more[] = { { (char *)first, "F32", 1, { 1 }, &(float){ 0 }, 4 },
                                { (char *)second, "F32", 1, { 1 }, &(float){ 0 }, 4 } };
    OK(dc_safetensors_save("m/more.safetensors", more, 2, &err));
    edit_json("m/model.safetensors.index.json", "weight_map",
              "{\"a\": \"part-0.safetensors\", \"b\": \"part-1.safetensors\", \"c\": "
              "\"more.safetensors\"}");
}

START_TEST(vision_weights_and_prediction_heads_are_noted_where_the_config_allows_them)
{
    save_builtin("builtin:tiny-llama", "m", 2);
    add_tensors("model.layers.4.eh_proj.weight", "vision_tower.patches");
    refused_with("'model.layers.4.eh_proj.weight' has no place");
    edit_json("m/config.json", "num_nextn_predict_layers", "1");
    refused_with("'vision_tower.patches' has no place");
    write_file("m/config.json", FORMAT("{\"model_type\": \"llava\",\n\"vision_config\": "
                                       "{\"hidden_size\": 7},\n\"text_config\": %s}",
                                       read_file("m/config.json")));
    command c = run_scenario(FROM_FOLDER, "");
    EXITS(c, 0);
    CONTAINS(c.out, "the vision weights (1 tensor) are unused");
    CONTAINS(c.out, "the extra prediction heads (1 tensor) are unused");

    write_file("m/config.json", "{\"model_type\": \"llava\",\n\"vision_config\": {\"hidden_size\": "
                                "7},\n\"text_config\": {\"hidden_size\": 0}}");
    refused_with("config.json:3: hidden_size must be");
}
END_TEST

START_TEST(runs_on_both_sides_of_longropes_threshold_are_not_compared)
{
    static const char scenario[] = "model: builtin:tiny-phi\nprompts: [{random: {length: 80}}]\n"
                                   "generate: {max_tokens: 2}\n";
    command c = run_scenario(scenario, "--set 'vary={length: [62, 63]}'");
    EXITS(c, 2);
    CONTAINS(c.err, "from 64 tokens to 65, and past 64 the model takes another LongRoPE table");
    EXITS(run_scenario(scenario, "--set 'vary={length: [63, 80]}'"), 0);
}
END_TEST

/* The two prompts begin alike, and only the first is long. */
START_TEST(a_page_of_one_longrope_table_is_no_hit_for_the_other)
{
    command c = run_scenario(
        "model: builtin:tiny-phi\nprompts:\n"
        "  - {text: One prompt that fills more than a page, generate: {max_tokens: 30}}\n"
        "  - One prompt that fills more than a page\n  - One prompt that fills more than two "
        "pages\n"
        "generate: {max_tokens: 2}\naudit: true\nvary: {prefix_cache: [false, true]}\n",
        "");
    EXITS(c, 0);
    const json_t *run = item(c.result, "runs", 1);
    ck_assert_int_eq(int_at(item(run, "requests", 1), "cached_tokens"), 0);
    ck_assert_int_eq(int_at(item(run, "requests", 2), "cached_tokens"), 32);
}
END_TEST

START_TEST(an_unknown_config_key_is_noted)
{
    save_builtin("builtin:tiny-llama", "m", 1);
    edit_json("m/config.json", "secret_sauce", "2");
    command c = run_scenario(FROM_FOLDER, "");
    EXITS(c, 0);
    CONTAINS(c.out, "does not use: secret_sauce");
}
END_TEST

static const int cuts[] = { 0, 5, 100, 1000000 };

START_TEST(a_truncated_checkpoint_is_refused)
{
    save_builtin("builtin:tiny-llama", "m", 1);
    ck_assert_int_eq(truncate("m/model.safetensors", cuts[_i]), 0);
    refused_with("the file is truncated");
    CONTAINS(read_file("stderr"), "m/model.safetensors: ");
}
END_TEST

#define TENSOR(name, shape, offsets) \
    "\"" name "\":{\"dtype\":\"F32\",\"shape\":[" shape "],\"data_offsets\":[" offsets "]}"

/* Eight bytes of data follow each. */
static const struct {
    const char *header, *message;
} headers[] = {
    { "{" TENSOR("a", "3", "0,8") "}", "has 8 bytes, but its shape needs 12" },
    { "{" TENSOR("a", "4611686018427387904,4", "0,0") "}", "impossible shape" },
    { "{" TENSOR("a", "-2", "0,8") "}", "impossible shape" },
    { "{" TENSOR("a", "2", "8,0") "}", "impossible data_offsets" },
    { "{" TENSOR("a", "1", "0,4") "}", "4 bytes follow the last tensor" },
    { "{" TENSOR("a", "2", "0,8") "," TENSOR("b", "1", "4,8") "}", "overlaps another" },
    { "{" TENSOR("a", "1", "0,4") "," TENSOR("a", "1", "4,8") "}", "duplicate" },
    { "[]", "not a JSON object" },
};

START_TEST(a_header_that_lies_is_refused)
{
    save_builtin("builtin:tiny-llama", "m", 1);
    dc_text file = { 0 };
    dc_text_add(&file, &(uint64_t){ strlen(headers[_i].header) }, 8);
    dc_text_printf(&file, "%s12345678", headers[_i].header);
    OK(dc_file_write("m/model.safetensors", kept(file.bytes), file.size, &err));
    refused_with(headers[_i].message);
}
END_TEST

START_TEST(an_index_cannot_leave_its_folder_or_name_a_missing_file)
{
    save_builtin("builtin:tiny-llama", "m", 2);
    unlink("m/part-1.safetensors");
    refused_with("m/part-1.safetensors: cannot read");
    edit_json("m/model.safetensors.index.json", "weight_map", "{\"a\": \"../other.safetensors\"}");
    refused_with("must be in a .safetensors file of the same folder");
}
END_TEST

void checkpoint_suite(TCase *tests)
{
    ADD_LOOP(a_saved_builtin_is_the_same_model_however_it_is_sharded, 2);
    ADD(text_needs_a_tokenizer);
    ADD(generation_ends_at_eos_unless_told_otherwise);
    ADD_TABLE(an_unsupported_config_is_refused, configs);
    ADD(pytorch_is_offered_for_an_unsupported_model_and_not_for_a_broken_one);
    ADD(vision_weights_and_prediction_heads_are_noted_where_the_config_allows_them);
    ADD(runs_on_both_sides_of_longropes_threshold_are_not_compared);
    ADD(a_page_of_one_longrope_table_is_no_hit_for_the_other);
    ADD(an_unknown_config_key_is_noted);
    ADD_TABLE(a_truncated_checkpoint_is_refused, cuts);
    ADD_TABLE(a_header_that_lies_is_refused, headers);
    ADD(an_index_cannot_leave_its_folder_or_name_a_missing_file);
}
