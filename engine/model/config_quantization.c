#include "engine/model/config_quantization.h"

#include "kernels/formats.h"

enum { MAX_GROUP = 1 << 20 };

/* Reads an object inside config.json with `read`, and passes a failure on. */
static void read_within(void *out, dc_keys *outer, const char *key, const json_t *object,
                        const char *defaults, void (*read)(void *out, dc_keys *keys))
{
    if (!json_is_object(object)) dc_keys_fail(outer, key, "must be an object");
    if (outer->status != DC_OK) return;
    dc_keys keys = *outer;
    keys.given = (json_t *)object;
    keys.defaults = json_object();
    keys.within = key;
    dc_keys_accept(&keys, defaults);
    read(out, &keys);
    outer->status = keys.status;
    json_decref(keys.defaults);
}

#define CHOICE(keys, key, ...) \
    dc_keys_choice(keys, key, (const char *const[]){ __VA_ARGS__, NULL }, 0)

static void require_bits(dc_keys *keys, const char *spellings, int bits)
{
    const char *key;
    const json_t *value = dc_keys_get(keys, spellings, &key);
    if (json_number_value(value) != bits)
        dc_keys_refuse(keys, key, "is not supported here unless it is %d", bits);
}

/* Returns a block's width along K, or 0 if there are no blocks. */
static int read_block(dc_quantization *q, dc_keys *keys, const char *spelling)
{
    const char *key;
    const json_t *block = dc_keys_get(keys, spelling, &key);
    if (!block) return 0;
    double n = json_number_value(json_array_get(block, 0)),
           k = json_number_value(json_array_get(block, 1));
    if (json_array_size(block) != 2 || !(n >= 1 && n <= MAX_GROUP && k >= 1 && k <= MAX_GROUP)) {
        dc_keys_fail(keys, key, "must be two sizes");
        return 0;
    }
    DC_PUSH(q->block_columns, (int)n);
    DC_PUSH(q->groups, (int)k);
    return (int)k;
}

static void read_group(dc_quantization *q, dc_keys *keys)
{
    int group = dc_keys_int(keys, "group_size q_group_size", -1, MAX_GROUP, -1);
    if (group > 0) DC_PUSH(q->groups, group);
}

static void read_fp8(dc_quantization *q, dc_keys *keys)
{
    dc_keys_accept(keys, "{\"fmt\": null, \"activation_scheme\": null, \"weight_block_size\": null,"
                         " \"scale_fmt\": null}");
    CHOICE(keys, "fmt", "e4m3", "float8_e4m3fn");
    int group = read_block(q, keys, "weight_block_size");
    bool is_static = CHOICE(keys, "activation_scheme", "dynamic", "static");
    q->inputs[DC_FP8_LEVELS] =
        (dc_input_rule){ is_static ? DC_INPUT_FIXED
                         : group   ? DC_INPUT_BY_ROW
                                   : DC_INPUT_BY_BATCH,
                         { DC_FP8_LEVELS, group,
                           .is_power_of_two = CHOICE(keys, "scale_fmt", "float", "ue8m0") } };
}

static void read_awq(dc_quantization *q, dc_keys *keys)
{
    dc_keys_accept(keys, "{\"bits\": 4, \"w_bit\": 4, \"group_size\": 128, \"q_group_size\": 128,"
                         " \"version\": null, \"format\": null, \"zero_point\": true}");
    require_bits(keys, "bits w_bit", 4);
    CHOICE(keys, "version format", "gemm", "GEMM");
    if (!dc_keys_bool(keys, "zero_point", true))
        dc_keys_refuse(keys, "zero_point", "is not supported unless it is true");
    read_group(q, keys);
    q->has_groups_in_runs = true;
    q->qweight_format = DC_AWQ;
}

static void read_gptq(dc_quantization *q, dc_keys *keys)
{
    dc_keys_accept(keys, "{\"bits\": 4, \"group_size\": 128, \"checkpoint_format\": null,"
                         " \"format\": null, \"desc_act\": false}");
    require_bits(keys, "bits", 4);
    read_group(q, keys);
    q->has_groups_in_runs = !dc_keys_bool(keys, "desc_act", false);
    q->qweight_format =
        CHOICE(keys, "checkpoint_format format", "gptq", "gptq_v2") ? DC_GPTQ_V2 : DC_GPTQ;
}

/* One of compressed-tensors' `config_groups`. */
typedef struct {
    dc_quantization *all;
    dc_levels weights;
    dc_input_rule input;
} scheme;

static const char *const scheme_keys =
    "{\"type\": \"int\", \"num_bits\": 8, \"strategy\": null, \"group_size\": null,"
    " \"block_structure\": null, \"dynamic\": false, \"symmetric\": true, \"actorder\": null}";

static dc_levels read_float_levels(dc_keys *keys)
{
    if (dc_keys_int(keys, "num_bits", 1, 64, 8) == 4) return DC_FP4_LEVELS;
    require_bits(keys, "num_bits", 8);
    return DC_FP8_LEVELS;
}

static bool scatters_groups(const dc_keys *keys)
{
    const json_t *order = dc_keys_get(keys, "actorder", &(const char *){ NULL });
    const char *name = json_string_value(order);
    return json_is_true(order) || dc_streq(name, "group") || dc_streq(name, "dynamic");
}

static void read_weights(void *out, dc_keys *keys)
{
    scheme *s = out;
    if (CHOICE(keys, "type", "int", "float"))
        s->weights = read_float_levels(keys);
    else
        require_bits(keys, "num_bits", 4);
    s->all->has_symmetric_ints |= !s->weights && dc_keys_bool(keys, "symmetric", true);
    s->all->has_groups_in_runs |= !s->weights && !scatters_groups(keys);
    read_group(s->all, keys);
    read_block(s->all, keys, "block_structure");
}

static void read_inputs(void *out, dc_keys *keys)
{
    dc_input_rule *rule = &((scheme *)out)->input;
    const char *key;
    CHOICE(keys, "type", "float");
    int group = dc_keys_int(keys, "group_size", -1, MAX_GROUP, -1);
    rule->rounding = (dc_rounding){ read_float_levels(keys), DC_MAX(group, 0) };
    bool is_dynamic = !json_is_false(dc_keys_get(keys, "dynamic", &key));
    if (!dc_keys_bool(keys, "symmetric", true))
        dc_keys_refuse(keys, "symmetric", "is not supported for activations unless it is true");
    if (rule->rounding.levels == DC_FP4_LEVELS) {
        if (group != 16)
            dc_keys_refuse(keys, "group_size",
                           "is not supported for fp4 activations unless it is 16");
        rule->scale = DC_INPUT_BY_ROW;
    } else if (is_dynamic) {
        bool is_local = CHOICE(keys, "strategy", "tensor", "token", "group") || group > 0;
        rule->scale = is_local ? DC_INPUT_BY_ROW : DC_INPUT_BY_BATCH;
    } else {
        CHOICE(keys, "strategy", "tensor");
        rule->scale = DC_INPUT_FIXED;
    }
}

static void read_scheme(void *out, dc_keys *keys)
{
    scheme s = { out, .input.scale = DC_INPUT_PLAIN };
    const char *key;
    const json_t *weights = dc_keys_get(keys, "weights", &key);
    read_within(&s, keys, key, weights, scheme_keys, read_weights);
    const json_t *inputs = dc_keys_get(keys, "input_activations", &key);
    if (inputs) read_within(&s, keys, key, inputs, scheme_keys, read_inputs);
    if (dc_keys_get(keys, "output_activations", &key))
        dc_keys_refuse(keys, key, "is not supported unless it is null");
    dc_input_rule *known = &s.all->inputs[s.weights];
    if (known->scale &&
        (known->scale != s.input.scale || known->rounding.levels != s.input.rounding.levels ||
         known->rounding.group != s.input.rounding.group))
        dc_keys_refuse(keys, "config_groups",
                       "gives weights of one type two kinds of activations, "
                       "which is not supported");
    *known = s.input;
}

static void read_compressed_tensors(dc_quantization *q, dc_keys *keys)
{
    dc_keys_accept(keys, "{\"config_groups\": null, \"sparsity_config\": null,"
                         " \"transform_config\": null}");
    const char *key, *name;
    const char *sparse = dc_json_string(dc_keys_get(keys, "sparsity_config", &key), "format");
    if (*sparse && !dc_streq(sparse, "dense"))
        dc_keys_refuse(keys, key, "is not supported unless its format is dense");
    if (json_object_size(dc_keys_get(keys, "transform_config", &key)))
        dc_keys_refuse(keys, key, "is not supported unless it is empty");
    const json_t *groups = dc_keys_get(keys, "config_groups", &key), *group;
    json_object_foreach ((json_t *)groups, name, group)
        read_within(
            q, keys, name, group,
            "{\"weights\": null, \"input_activations\": null, \"output_activations\": null}",
            read_scheme);
}

static void read_modelopt(dc_quantization *q, dc_keys *keys)
{
    enum { BY_TOKEN, BY_BLOCK, FP8, NVFP4, NVFP4_WEIGHTS, BLOCK = 128 };
    int algorithm =
        dc_keys_choice(keys, "quant_algo",
                       (const char *const[]){ "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "FP8",
                                              "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION", NULL },
                       -1);
    if (algorithm == BY_TOKEN)
        q->inputs[DC_FP8_LEVELS] = (dc_input_rule){ DC_INPUT_BY_ROW, { DC_FP8_LEVELS } };
    if (algorithm == FP8)
        q->inputs[DC_FP8_LEVELS] = (dc_input_rule){ DC_INPUT_FIXED, { DC_FP8_LEVELS } };
    if (algorithm == NVFP4)
        q->inputs[DC_FP4_LEVELS] = (dc_input_rule){ DC_INPUT_BY_ROW, { DC_FP4_LEVELS, 16 } };
    if (algorithm == NVFP4_WEIGHTS) q->inputs[DC_FP4_LEVELS].scale = DC_INPUT_PLAIN;
    if (algorithm != BY_BLOCK) return;
    q->inputs[DC_FP8_LEVELS].scale = DC_INPUT_PLAIN;
    DC_PUSH(q->groups, BLOCK);
    DC_PUSH(q->block_columns, BLOCK);
}

static void read_method(void *out, dc_keys *keys)
{
    static const char *const names[] = {
        "modelopt", "compressed-tensors", "fp8", "awq", "gptq", "mxfp4", NULL
    };
    static void (*const readers[])(dc_quantization *, dc_keys *) = {
        read_modelopt, read_compressed_tensors, read_fp8, read_awq, read_gptq, NULL
    };
    const char *key;
    int method =
        dc_keys_choice(keys, "quant_method", names, dc_keys_get(keys, "quant_algo", &key) ? 0 : -1);
    if (readers[method]) readers[method](out, keys);
}

void dc_quantization_read(dc_quantization *out, dc_keys *keys)
{
    dc_keys_accept(keys, "{\"quantization_config\": null, \"compression_config\": null}");
    const char *key;
    const json_t *stated = dc_keys_get(keys, "quantization_config compression_config", &key);
    out->is_stated = stated != NULL;
    if (stated)
        read_within(out, keys, key, stated, "{\"quant_method\": null, \"quant_algo\": null}",
                    read_method);
}

void dc_quantization_release(dc_quantization *q)
{
    free(q->groups.at);
    free(q->block_columns.at);
}
