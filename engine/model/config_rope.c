#include "engine/model/config_rope.h"

#include "kernels/precise.h"

#define ORIGINAL "original_max_position_embeddings"

/* One object of RoPE's parameters, and the keys around it. */
typedef struct {
    dc_config *config;
    dc_keys *outer, inner;
} source;

static double read_factor(source *s, double fallback)
{
    double factor = dc_keys_positive(&s->inner, "factor", fallback);
    if (factor < 1) dc_keys_fail(&s->inner, "factor", "must be at least 1");
    return factor;
}

/* As in transformers, a key beside the object goes before the one in it. */
static double read_original_context(source *s)
{
    dc_keys_accept(s->outer, "{\"" ORIGINAL "\": null}");
    double context = dc_keys_positive(s->outer, ORIGINAL,
                                      dc_keys_positive(&s->inner, ORIGINAL, s->config->context));
    if (context < 2) dc_keys_fail(&s->inner, ORIGINAL, "must be at least 2");
    return context;
}

static void read_llama3(dc_rope *rope, source *s)
{
    rope->factor = read_factor(s, 0);
    rope->low_factor = dc_keys_positive(&s->inner, "low_freq_factor", 0);
    rope->high_factor = dc_keys_positive(&s->inner, "high_freq_factor", 0);
    rope->original_context = dc_keys_positive(&s->inner, ORIGINAL, s->config->context);
    if (rope->high_factor < rope->low_factor)
        dc_keys_fail(&s->inner, "high_freq_factor", "is below low_freq_factor");
}

/* In these keys, 0 stands for "not given". */
static double read_optional(dc_keys *keys, const char *key, double fallback)
{
    const json_t *value = dc_json_at(keys->given, key);
    bool is_given = value && !(json_is_number(value) && json_number_value(value) == 0);
    return is_given ? dc_keys_positive(keys, key, 0) : fallback;
}

static void read_yarn(dc_rope *rope, source *s)
{
    dc_keys *keys = &s->inner;
    dc_keys_accept(keys, "{\"attention_factor\": null, \"beta_fast\": null, \"beta_slow\": null,"
                         " \"mscale\": null, \"mscale_all_dim\": null, \"truncate\": null}");
    if (rope->theta <= 1) dc_keys_fail(keys, "rope_theta", "must be above 1 for YaRN");
    rope->original_context = read_original_context(s);
    rope->factor = read_factor(s, s->config->context / rope->original_context);
    rope->low_factor = read_optional(keys, "beta_slow", 1);
    rope->high_factor = read_optional(keys, "beta_fast", 32);
    if (rope->high_factor < rope->low_factor) dc_keys_fail(keys, "beta_fast", "is below beta_slow");
    rope->has_whole_ramp = dc_keys_bool(keys, "truncate", true);
    double growth = 0.1 * dc_precise_log(rope->factor), own = read_optional(keys, "mscale", 0),
           all = read_optional(keys, "mscale_all_dim", 0);
    double sharpness = (1 + all * growth) * (1 + all * growth); /* of latent attention's scores */
    if (s->config->latent.kv_rank)
        s->config->scale_base = (float)(s->config->head_dim / sharpness / sharpness);
    rope->magnitude =
        dc_keys_positive(keys, "attention_factor",
                         own > 0 && all > 0 ? (1 + own * growth) / (1 + all * growth) : 1 + growth);
}

static void read_divisors(float *out, int n, dc_keys *keys, const char *key)
{
    const json_t *list = dc_json_at(keys->given, key);
    bool is_valid = json_array_size(list) == (size_t)n;
    for (int i = 0; i < n; i++) {
        double divisor = json_number_value(json_array_get(list, i));
        is_valid &= divisor >= 0.1 && divisor < 1e30;
        out[i] = is_valid ? (float)divisor : 1;
    }
    if (!is_valid) dc_keys_fail(keys, key, "must be a list of %d numbers, each at least 0.1", n);
}

/* `factors` is our own key, for a checkpoint that has one for each pair. */
static void read_linear(dc_rope *rope, source *s)
{
    if (!dc_json_at(s->inner.given, "factors")) {
        rope->factor = read_factor(s, 0);
        return;
    }
    dc_keys_accept(&s->inner, "{\"factors\": null}");
    rope->divisors = dc_alloc(rope->n_pairs, sizeof *rope->divisors);
    read_divisors(rope->divisors, rope->n_pairs, &s->inner, "factors");
}

static void read_longrope(dc_rope *rope, source *s)
{
    dc_keys *keys = &s->inner;
    dc_keys_accept(keys,
                   "{\"attention_factor\": null, \"short_factor\": null, \"long_factor\": null}");
    rope->original_context = read_original_context(s);
    rope->divisors = dc_alloc(2 * (size_t)rope->n_pairs, sizeof *rope->divisors);
    read_divisors(rope->divisors, rope->n_pairs, keys, "short_factor");
    read_divisors(rope->divisors + rope->n_pairs, rope->n_pairs, keys, "long_factor");
    double factor = dc_keys_positive(keys, "factor", s->config->context / rope->original_context);
    rope->magnitude = dc_keys_positive(
        keys, "attention_factor",
        factor > 1 ? sqrt(1 + dc_precise_log(factor) / dc_precise_log(rope->original_context)) : 1);
}

/* Early Phi-3 checkpoints call LongRoPE "su", and some even "yarn". */
static dc_rope_scaling read_scaling(source *s)
{
    static const char *const types[] = { "default",  "linear", "llama3", "yarn",
                                         "longrope", "su",     NULL };
    int scaling = dc_keys_choice(&s->inner, "rope_type type", types, DC_ROPE_PLAIN);
    if (scaling == DC_ROPE_YARN && dc_json_at(s->inner.given, "long_factor")) return DC_ROPE_LONG;
    return DC_MIN(scaling, DC_ROPE_LONG);
}

static int read_n_pairs(source *s)
{
    const json_t *known = s->outer->defaults;
    bool may_be_partial =
        json_object_get(known, "rotary_pct") || json_object_get(known, "partial_rotary_factor");
    double part =
        dc_keys_positive(&s->inner, "partial_rotary_factor",
                         dc_keys_positive(s->outer, "partial_rotary_factor rotary_pct", 1));
    int n_turned =
        (int)((s->config->latent.kv_rank ? s->config->latent.rope_dim : s->config->head_dim) *
              DC_MIN(part, 1));
    if (part > 1 || n_turned % 2 || (part != 1 && !may_be_partial))
        dc_keys_refuse(&s->inner, part == 1 ? "head_dim" : "partial_rotary_factor",
                       "leaves %d elements to RoPE, which is not supported", n_turned);
    return n_turned / 2;
}

/* `given` is the value of the key `name`, or NULL. */
static dc_rope read_table(dc_config *c, dc_keys *keys, const char *name, json_t *given,
                          const char *theta_keys)
{
    if (given && !json_is_object(given)) dc_keys_fail(keys, name, "must be an object");
    double theta = dc_keys_positive(keys, theta_keys, 0);
    source s = { c, keys, { keys->path, given, json_object(), keys->status, keys->err, name } };
    dc_keys_accept(&s.inner,
                   "{\"rope_type\": null, \"type\": null, \"rope_theta\": null, \"factor\": null,"
                   " \"low_freq_factor\": null, \"high_freq_factor\": null,"
                   " \"" ORIGINAL "\": null, \"partial_rotary_factor\": null}");
    if (c->family->has_mrope)
        dc_keys_accept(&s.inner, "{\"mrope_section\": null, \"mrope_interleaved\": null}");

    dc_rope rope = { .scaling = read_scaling(&s), .magnitude = 1 };
    rope.theta = dc_keys_positive(&s.inner, "rope_theta", theta);
    if (rope.theta < 1) dc_keys_fail(&s.inner, "rope_theta", "must be at least 1");
    rope.n_pairs = read_n_pairs(&s);
    if (rope.scaling == DC_ROPE_LINEAR) read_linear(&rope, &s);
    if (rope.scaling == DC_ROPE_LLAMA3) read_llama3(&rope, &s);
    if (rope.scaling == DC_ROPE_YARN) read_yarn(&rope, &s);
    if (rope.scaling == DC_ROPE_LONG) read_longrope(&rope, &s);

    const json_t *value;
    json_object_foreach (given, name, value)
        if (!json_is_null(value) && !json_object_get(s.inner.defaults, name))
            dc_keys_refuse(&s.inner, name, "is not a supported RoPE parameter");
    if (keys->status == DC_OK) keys->status = s.inner.status;
    json_decref(s.inner.defaults);
    return rope;
}

/* Gemma 3 has an object for each type of layer. In older files `rope_scaling` is for the full ones.
 */
static void read_by_layer_type(dc_config *c, dc_keys *keys)
{
    json_t *all = dc_json_at(keys->given, "rope_parameters"),
           *old = dc_json_at(keys->given, "rope_scaling"),
           *full = dc_json_at(all, "full_attention"),
           *sliding = dc_json_at(all, "sliding_attention");
    if (all && (old || !json_is_object(all) ||
                json_object_size(all) != (size_t)(full != NULL) + (sliding != NULL)))
        dc_keys_fail(
            keys, "rope_parameters",
            "must have full_attention and sliding_attention alone, and no rope_scaling beside it");
    c->rope = read_table(c, keys, old ? "rope_scaling" : "full_attention", old ? old : full,
                         "rope_theta");
    c->sliding_rope = read_table(c, keys, "sliding_attention", sliding, "rope_local_base_freq");
    if (c->rope.scaling == DC_ROPE_LONG || c->sliding_rope.scaling == DC_ROPE_LONG)
        dc_keys_refuse(keys, "long_factor", "is not supported for one type of layer");
}

/* Older files have rope_theta beside rope_scaling; newer ones have both in rope_parameters. */
void dc_config_read_rope(dc_config *c, dc_keys *keys)
{
    dc_keys_accept(keys, "{\"rope_scaling\": null, \"rope_parameters\": null}");
    const char *name = dc_json_at(keys->given, "rope_scaling") ? "rope_scaling" : "rope_parameters";
    json_t *given = dc_json_at(keys->given, name);
    if (json_object_get(keys->defaults, "rope_local_base_freq"))
        read_by_layer_type(c, keys);
    else
        c->rope = read_table(c, keys, name, given ? given : dc_json_at(keys->defaults, name),
                             "rope_theta rotary_emb_base");
}
