/* A checkpoint's files. */
#include "engine/engine.h"
#include "engine/load/gguf/vocabulary.h"
#include "tools/fuzz/fuzz.h"

void fuzz_safetensors(const char *bytes, size_t size)
{
    dc_safetensors file;
    save("t.safetensors", bytes, size);
    bool is_sound = dc_safetensors_open(&file, "t.safetensors", &ignored) == DC_OK;
    for (int i = 0; is_sound && i < file.tensors.n; i++)
        dc_sha256(file.tensors.at[i].bytes, file.tensors.at[i].size);
    dc_safetensors_close(&file);
}

void take_a_step(const dc_model *model)
{
    dc_engine *engine;
    dc_engine_options options = { { DC_BACKEND_CPU, .batch = 1, .tp = 2, .threads = 1 }, 1, 2 };
    if (dc_engine_new(&engine, model, &options, &ignored) != DC_OK) return;
    dc_sequence *s =
        dc_sequence_new(0, &(dc_ints){ (int[]){ 0 }, 1 }, &(dc_generate){ .max_tokens = 1 });
    dc_engine_submit(engine, s);
    must(dc_engine_step(engine, &ignored));
    dc_engine_free(engine);
    dc_sequence_free(s);
}

/* Each builtin's weights get the configuration in turn. Their own become seeds. */
void fuzz_config(const char *bytes, size_t size)
{
    static const char *const builtins[] = { "tiny-llama", "tiny-moe",      "tiny-neox",
                                            "tiny-qwen",  "tiny-phi",      "tiny-gemma",
                                            "tiny-oss",   "tiny-deepseek", "tiny-hybrid",
                                            "tiny-fp8",   "tiny-fp4" };
    for (int i = 0; i < DC_COUNT(builtins); i++) {
        char path[64];
        snprintf(path, sizeof path, "%s/model.safetensors", builtins[i]);
        if (!dc_path_exists(path)) {
            dc_checkpoint *c;
            char name[64];
            snprintf(name, sizeof name, DC_BUILTIN_PREFIX "%s", builtins[i]);
            must(dc_checkpoint_open(&c, name, &ignored));
            must(dc_safetensors_save(path, c->tensors.at, c->tensors.n, &ignored));
            snprintf(name, sizeof name, "corpus/%s.json", builtins[i]);
            must(dc_json_save(name, c->config, &ignored));
            dc_checkpoint_free(c);
        }
        snprintf(path, sizeof path, "%s/config.json", builtins[i]);
        save(path, bytes, size);
        dc_model *model;
        if (dc_model_open(&model, builtins[i], &ignored) != DC_OK) continue;
        take_a_step(model);
        dc_model_free(model);
    }
}

/* Frees the tokenizer. */
static void try_out(dc_tokenizer *tokenizer)
{
    static const char text[] = "<s>aab  a's 12\n\tb\0 e\xcc\x81 深度 ";
    dc_encoding encoding;
    dc_text decoded = { 0 };
    if (dc_tokenizer_encode(&encoding, tokenizer, text, sizeof text - 1, true, &ignored) == DC_OK)
        dc_tokenizer_decode(&decoded, tokenizer, encoding.ids.at, encoding.ids.n);
    dc_tokenizer_decode(&decoded, tokenizer, (int[]){ 0, 1, 9, 255, 1 << 20 }, 5);
    free(decoded.bytes);
    free(encoding.ids.at);
    dc_tokenizer_free(tokenizer);
}

void fuzz_tokenizer(const char *bytes, size_t size)
{
    dc_tokenizer *tokenizer;
    save("tokenizer.json", bytes, size);
    if (dc_tokenizer_open(&tokenizer, ".", &ignored) == DC_OK) try_out(tokenizer);
}

void fuzz_tiktoken(const char *bytes, size_t size)
{
    dc_tokenizer *tokenizer;
    const char *name = dc_tokenizer_files[1 + size % 2];
    save(name, bytes, size);
    save("tokenizer_config.json", "{}", 2);
    if (dc_tokenizer_open(&tokenizer, ".", &ignored) == DC_OK) try_out(tokenizer);
    remove(name);
}

void fuzz_gguf(const char *bytes, size_t size)
{
    dc_model *model;
    dc_tokenizer *tokenizer;
    save("m.gguf", bytes, size);
    if (dc_model_open(&model, "m.gguf", &ignored) != DC_OK) return;
    if (dc_model_tokenizer(&tokenizer, model, &ignored) == DC_OK) try_out(tokenizer);
    json_decref(dc_gguf_chat_config(model->checkpoint->files.at));
    take_a_step(model);
    dc_model_free(model);
}
