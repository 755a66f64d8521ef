#include "harness/scenario/settings.h"

#include <stddef.h>
#include <string.h>
#include <strings.h>

typedef enum { COUNT, CHOICE, DTYPE, FLAG, OPS } value_type;

struct dc_setting {
    const char *name;
    int offset;
    value_type type;
    const char *evidence;
    int high;                 /* of a COUNT, which starts at 1 */
    const char *const *words; /* of a CHOICE; or the one word by which a COUNT is 0 */
};

#define ENGINE(field) offsetof(dc_settings, engine.field)
#define GENERATE(field) offsetof(dc_settings, generate.field)
#define WORDS(...) .words = ((const char *const[]){ __VA_ARGS__, NULL })

static const dc_setting table[] = {
    { "backend", ENGINE(backend), CHOICE, "backend", WORDS("auto", "cpu", "cuda") },
    { "dtype", ENGINE(dtype), DTYPE, "dtype", .words = dc_dtype_names },
    { "numerics", ENGINE(tuned), CHOICE, "tuned_ops", WORDS("invariant", "tuned") },
    { "pin", ENGINE(pin), OPS, "tuned_ops", .words = dc_pinnable_names },
    { "matmul", ENGINE(matmul), CHOICE, "matmul", WORDS("auto", "own", "vendor") },
    { "batch", ENGINE(batch), COUNT, "max_batch", 4096 },
    { "tp", ENGINE(tp), COUNT, "ranks", DC_MAX_RANKS },
    { "collectives", ENGINE(collectives), CHOICE, "collectives", WORDS("auto", "local", "nccl") },
    { "threads", ENGINE(threads), COUNT, "threads", 256, WORDS("auto") },
    { "isa", ENGINE(isa), CHOICE, "kernels", .words = dc_isa_names },
    { "prefill_chunk", ENGINE(prefill_chunk), COUNT, "max_chunk", 1 << 24, WORDS("whole") },
    { "timeout", ENGINE(timeout), COUNT, NULL, 1000000 },
    { "generate.max_tokens", GENERATE(max_tokens), COUNT, NULL, 1 << 24 },
    { "generate.ignore_eos", GENERATE(ignore_eos), FLAG },
};

dc_settings dc_settings_default(void)
{
    return (dc_settings){
        .engine = { .dtype = DC_DTYPE_OF_CHECKPOINT, .batch = 1, .tp = 1, .timeout = 900 },
        .generate = { .max_tokens = 32 }
    };
}

const char *dc_setting_name_at(int i)
{
    return i < DC_COUNT(table) ? table[i].name : NULL;
}

const dc_setting *dc_setting_find(const char *name)
{
    for (int i = 0; i < DC_COUNT(table); i++)
        if (dc_streq(table[i].name, name)) return &table[i];
    return NULL;
}

const char *dc_setting_evidence(const dc_setting *setting)
{
    return setting->evidence;
}

static dc_status read_count(int *out, const dc_setting *s, const dc_node *value, dc_error *err)
{
    if (s->words && (!strcasecmp(value->text, s->words[0]) || dc_streq(value->text, "0"))) {
        *out = 0;
        return DC_OK;
    }
    if (dc_node_int(out, value, s->name, 1, s->high, err) == DC_OK) return DC_OK;
    return s->words ? dc_fail(err, "%s; it can also be '%s'", err->message, s->words[0]) : DC_ERROR;
}

static dc_status read_dtype(int *out, const dc_node *value, dc_error *err)
{
    static const char *const others[] = { "float32", "float16", "bfloat16", "f32", "f16",
                                          "bf16",    "float",   "half",     NULL };
    if (dc_node_choice(out, value, "dtype", others, err) != DC_OK)
        return dc_node_choice(out, value, "dtype", dc_dtype_names, err);
    *out %= 3;
    return DC_OK;
}

static dc_status read_ops(unsigned *out, const dc_setting *s, const dc_node *value, dc_error *err)
{
    *out = 0;
    for (int i = 0; i < dc_node_count(value); i++) {
        int op = 0;
        DC_TRY(dc_node_choice(&op, dc_node_at(value, i), s->name, s->words, err));
        *out |= 1U << op;
    }
    return DC_OK;
}

dc_status dc_setting_apply(dc_settings *settings, const dc_setting *s, const dc_node *value,
                           dc_error *err)
{
    void *field = (char *)settings + s->offset;
    switch (s->type) {
    case COUNT: return read_count(field, s, value, err);
    case CHOICE: return dc_node_choice(field, value, s->name, s->words, err);
    case DTYPE: return read_dtype(field, value, err);
    case FLAG: return dc_node_bool(field, value, s->name, err);
    case OPS: return read_ops(field, s, value, err);
    }
    return DC_OK;
}

/* NULL if the setting belongs to the other section. */
static const char *key_in(const dc_setting *s, const char *section)
{
    const char *dot = strchr(s->name, '.');
    if (dc_streq(section, "engine")) return dot ? NULL : s->name;
    return dot ? dot + 1 : NULL;
}

dc_status dc_settings_read(dc_settings *settings, const char *section, const dc_node *map,
                           dc_error *err)
{
    const char *keys[DC_COUNT(table) + 2] = { 0 };
    int n_keys = 0;
    for (int i = 0; i < DC_COUNT(table); i++)
        if (key_in(&table[i], section)) keys[n_keys++] = key_in(&table[i], section);
    if (dc_streq(section, "generate")) keys[n_keys] = "temperature";
    DC_TRY(dc_node_check_keys(map, section, keys, err));
    DC_TRY(
        dc_node_number(&(double){ 0 }, dc_node_get(map, "temperature"), "temperature", 0, 0, err));
    for (int i = 0; i < DC_COUNT(table); i++) {
        const dc_node *value = dc_node_get(map, key_in(&table[i], section));
        if (value) DC_TRY(dc_setting_apply(settings, &table[i], value, err));
    }
    return DC_OK;
}

static json_t *value_of(const dc_settings *settings, const dc_setting *s)
{
    const void *field = (const char *)settings + s->offset;
    if (s->type == FLAG) return json_boolean(*(const bool *)field);
    int value = *(const int *)field;
    if (s->type == COUNT)
        return value || !s->words ? json_integer(value) : json_string(s->words[0]);
    if (s->type != OPS) return value < 0 ? json_null() : json_string(s->words[value]);
    json_t *ops = json_array();
    for (int op = 0; s->words[op]; op++)
        if (value >> op & 1) json_array_append_new(ops, json_string(s->words[op]));
    return ops;
}

json_t *dc_settings_to_json(const dc_settings *settings, const char *section)
{
    json_t *json = json_object();
    for (int i = 0; i < DC_COUNT(table); i++) {
        const char *key = key_in(&table[i], section);
        if (key) json_object_set_new(json, key, value_of(settings, &table[i]));
    }
    return json;
}
