#include "harness/scenario/settings.h"

#include <limits.h>
#include <stddef.h>
#include <string.h>
#include <strings.h>

typedef enum { COUNT, CHOICE, FLAG, NUMBER, OTHER } value_type;

struct dc_setting {
    const char *name, *section;
    bool is_unordered;
    bool is_quiet;   /* left out at its default, so that a golden which lacks it still matches */
    bool is_negated; /* a FLAG that is on by default, and whose field says that it is off */
    int offset, size;
    value_type type;
    const char *evidence;
    double low, high;         /* of a COUNT or a NUMBER */
    double off;               /* the value of a NUMBER that is not in use */
    const char *const *words; /* of a CHOICE; or the one word by which a COUNT is 0 */
    dc_status (*read)(void *field, const dc_node *value, dc_error *err);
    json_t *(*to_json)(const void *field);
    const char *when_off; /* the JSON that spells what `to_json` leaves out */
    const char *resolved_in;
};

static dc_status read_dtype(void *field, const dc_node *value, dc_error *err)
{
    *(int *)field = dc_dtype_by_name(value->text);
    return *(int *)field >= 0 ? DC_OK : dc_node_choice(field, value, "dtype", dc_dtype_names, err);
}

static json_t *dtype_to_json(const void *field)
{
    return *(const int *)field < 0 ? NULL : json_string(dc_dtype_names[*(const int *)field]);
}

static dc_status read_kv_dtype(void *field, const dc_node *value, dc_error *err)
{
    int is_fp8 = dc_format_by_name(value->text) == DC_E4M3;
    if (!is_fp8)
        DC_TRY(dc_node_choice(&is_fp8, value, "kv_dtype",
                              (const char *const[]){ "auto", "fp8", NULL }, err));
    *(bool *)field = is_fp8;
    return DC_OK;
}

static json_t *kv_dtype_to_json(const void *field)
{
    return *(const bool *)field ? json_string("fp8") : NULL;
}

static dc_status read_pin(void *field, const dc_node *value, dc_error *err)
{
    unsigned *pin = field;
    const char *names[DC_N_OPS + 1] = { NULL };
    for (int op = 0, n = 0; op < DC_N_OPS; op++)
        if (dc_op_is_pinnable(op)) names[n++] = dc_op_names[op];
    *pin = 0;
    for (int i = 0; i < dc_node_count(value); i++) {
        int choice = 0;
        DC_TRY(dc_node_choice(&choice, dc_node_at(value, i), "pin", names, err));
        *pin |= 1U << dc_name_index(dc_op_names, names[choice]);
    }
    return DC_OK;
}

static json_t *pin_to_json(const void *field)
{
    json_t *ops = json_array();
    for (int op = 0; op < DC_N_OPS; op++)
        if (dc_op_is_pinnable(op) && *(const unsigned *)field >> op & 1)
            json_array_append_new(ops, json_string(dc_op_names[op]));
    return ops;
}

/* Each is a name, or {name: parameter}. */
static dc_status read_faults(void *field, const dc_node *value, dc_error *err)
{
    dc_fault_set *set = field;
    *set = (dc_fault_set){ 0 };
    for (int i = 0; i < dc_node_count(value); i++) {
        const dc_node *name = dc_node_at(value, i), *parameter = NULL;
        if (name->kind == DC_NODE_MAP && name->keys.n == 1) {
            parameter = name->items.at[0];
            name = name->keys.at[0];
        }
        int fault = 0;
        DC_TRY(dc_node_choice(&fault, name, "a fault", dc_fault_names, err));
        if (parameter && !dc_fault_defaults[fault])
            return dc_node_fail(err, name, "the fault %s has no parameter", dc_fault_names[fault]);
        set->planted |= 1U << fault;
        set->parameters[fault] = dc_fault_defaults[fault];
        DC_TRY(dc_node_int(&set->parameters[fault], parameter, dc_fault_names[fault], 1, 1 << 24,
                           err));
    }
    return DC_OK;
}

static json_t *faults_to_json(const void *field)
{
    const dc_fault_set *set = field;
    json_t *faults = set->planted ? json_array() : NULL;
    for (int i = 0; i < DC_N_FAULTS; i++)
        if (set->planted >> i & 1)
            json_array_append_new(faults, set->parameters[i] ? json_pack("{si}", dc_fault_names[i],
                                                                         set->parameters[i])
                                                             : json_string(dc_fault_names[i]));
    return faults;
}

static dc_status read_tuning(void *field, const dc_node *value, dc_error *err)
{
    static const char *const keys[] = { "import", "export", "clock", NULL };
    dc_tuning_files *t = field;
    *t = (dc_tuning_files){ 0 };
    DC_TRY(dc_node_check_keys(value, "tuning", keys, err));
    DC_TRY(dc_node_string(&t->import, dc_node_get(value, "import"), "tuning.import", err));
    DC_TRY(dc_node_string(&t->export, dc_node_get(value, "export"), "tuning.export", err));
    return dc_node_int(&t->clock, dc_node_get(value, "clock"), "tuning.clock", 1, INT_MAX, err);
}

static json_t *tuning_to_json(const void *field)
{
    const dc_tuning_files *t = field;
    if (!t->import && !t->export && !t->clock) return NULL;
    return json_pack("{ss* ss* so*}", "import", t->import, "export", t->export, "clock",
                     t->clock ? json_integer(t->clock) : NULL);
}

static dc_status read_name(void *field, const dc_node *value, dc_error *err)
{
    return dc_node_string(field, value, "this", err);
}

static json_t *name_to_json(const void *field)
{
    const char *name = *(const char *const *)field;
    return name ? dc_json_from_string(name) : NULL;
}

static dc_status read_seed(void *field, const dc_node *value, dc_error *err)
{
    return dc_node_long(field, value, "seed", LLONG_MIN, LLONG_MAX, err);
}

static json_t *seed_to_json(const void *field)
{
    return *(const long long *)field ? json_integer(*(const long long *)field) : NULL;
}

static dc_status read_stop(void *field, const dc_node *value, dc_error *err)
{
    char *at = memset(field, 0, DC_MAX_STOP_BYTES), *end = at + DC_MAX_STOP_BYTES - 1;
    for (int i = 0; i < dc_node_count(value); i++) {
        const char *stop = "";
        DC_TRY(dc_node_string(&stop, dc_node_at(value, i), "a stop string", err));
        if (strlen(stop) >= (size_t)(end - at))
            return dc_node_fail(err, value, "the stop strings can have about %d bytes in all",
                                DC_MAX_STOP_BYTES);
        at = stpcpy(at, stop) + 1;
    }
    return DC_OK;
}

static json_t *stop_to_json(const void *field)
{
    json_t *strings = *(const char *)field ? json_array() : NULL;
    for (const char *stop = field; *stop; stop += strlen(stop) + 1)
        json_array_append_new(strings, dc_json_from_string(stop));
    return strings;
}

static dc_status read_stop_ids(void *field, const dc_node *value, dc_error *err)
{
    dc_stop_ids *ids = field;
    if (dc_node_count(value) > DC_MAX_STOP_IDS)
        return dc_node_fail(err, value, "there can be %d stop ids", DC_MAX_STOP_IDS);
    for (ids->n = 0; ids->n < dc_node_count(value); ids->n++)
        DC_TRY(
            dc_node_int(&ids->at[ids->n], dc_node_at(value, ids->n), "a stop id", 0, INT_MAX, err));
    return DC_OK;
}

static json_t *stop_ids_to_json(const void *field)
{
    const dc_stop_ids *ids = field;
    return ids->n ? dc_json_from_ints(ids->at, ids->n) : NULL;
}

#define FIELD(field) .offset = offsetof(dc_settings, field), sizeof((dc_settings *)0)->field
#define ENGINE(key, field) #key, "engine", FIELD(field)
#define GENERATE(key) "generate." #key, "generate", FIELD(generate.key)
#define TORCH(key) "torch." #key, "torch", FIELD(torch.key)
#define NAME(evidence) OTHER, evidence, .read = read_name, name_to_json, .is_unordered = true
#define WORKLOAD(key, field) #key, "workload", FIELD(workload.field)
#define WORDS(...) .words = ((const char *const[]){ __VA_ARGS__, NULL })

static const dc_setting table[] = {
    { ENGINE(backend, engine.backend), CHOICE, "backend", WORDS("auto", "cpu", "cuda") },
    { ENGINE(dtype, engine.dtype), OTHER, "dtype", .read = read_dtype, dtype_to_json },
    { ENGINE(kv_dtype, engine.has_fp8_cache), OTHER, "kv_dtype", .read = read_kv_dtype,
      kv_dtype_to_json, "\"auto\"" },
    { ENGINE(quantize_activations, engine.keeps_activations), FLAG, "quantized_activations",
      .is_quiet = true, .is_negated = true },
    { ENGINE(numerics, engine.tuned), CHOICE, "tuned_ops", WORDS("invariant", "tuned") },
    { ENGINE(pin, engine.pin), OTHER, "tuned_ops", .read = read_pin, pin_to_json },
    { ENGINE(matmul, engine.matmul), CHOICE, "matmul", WORDS("auto", "own", "vendor") },
    { ENGINE(tensor_cores, engine.tensor_cores), CHOICE, "tensor_cores",
      .words = dc_tensor_cores_names, .is_quiet = true },
    { ENGINE(tensor_core_attention, engine.tensor_core_attention), FLAG, "tensor_core_attention",
      .is_quiet = true },
    { ENGINE(cuda_graphs, engine.cuda_graphs), FLAG, "graphs", .is_quiet = true },
    { ENGINE(fusion, engine.unfused), FLAG, "fused_ops", .is_quiet = true, .is_negated = true },
    { ENGINE(autotune, engine.autotune), FLAG, "tactics" },
    { ENGINE(tuning, tuning), OTHER, "tactics", .read = read_tuning, tuning_to_json, "{}" },
    { ENGINE(batch, engine.batch), COUNT, "max_batch", 1, 4096 },
    { ENGINE(tp, engine.tp), COUNT, "ranks", 1, DC_MAX_RANKS },
    { ENGINE(expert_parallel, engine.expert_parallel), FLAG, "expert_parallel", .is_quiet = true },
    { ENGINE(collectives, engine.collectives), CHOICE, "collectives",
      WORDS("auto", "local", "nccl", "mpi") },
    { ENGINE(hosts, cluster.hosts), OTHER, "hosts", .read = dc_cluster_read_hosts,
      dc_cluster_to_json, "[]" },
    { ENGINE(mpirun, cluster.arguments), OTHER, "mpirun", .read = dc_cluster_read_arguments,
      dc_cluster_to_json, "[]" },
    { ENGINE(threads, engine.threads), COUNT, "threads", 1, 256, WORDS("auto"),
      .resolved_in = "threads" },
    { ENGINE(isa, engine.isa), CHOICE, "kernels", .words = dc_isa_names },
    { ENGINE(prefill_chunk, engine.prefill_chunk), COUNT, "max_chunk", 1, 1 << 24, WORDS("whole"),
      .resolved_in = "max_prompt" },
    { ENGINE(speculate, engine.speculate), COUNT, "drafts", 0, 64, .is_quiet = true },
    { ENGINE(prefix_cache, engine.prefix_cache), FLAG, "cache_hits" },
    { ENGINE(kv_blocks, engine.kv_blocks), COUNT, "pool_shortages", 1, 1 << 24, WORDS("auto"),
      .resolved_in = "pool_blocks" },
    { ENGINE(timeout, engine.timeout), COUNT, NULL, 1, 1000000 },
    { ENGINE(faults, engine.faults), OTHER, "faults", .read = read_faults, faults_to_json, "[]" },

    { TORCH(model), NAME("source") },
    { TORCH(load), NAME("source") },
    { TORCH(dtype), OTHER, "dtype", .read = read_dtype, dtype_to_json },
    { TORCH(attention), NAME("attention") },
    { TORCH(cache), NAME("cache") },
    { TORCH(compile), FLAG, "compiled" },
    { TORCH(device), NAME("device") },
    { TORCH(threads), COUNT, "threads", 1, 256, WORDS("auto"), .resolved_in = "threads" },
    { TORCH(pin), OTHER, "pin", .read = dc_pins_read, dc_pins_to_json, "[]" },
    { TORCH(widen), FLAG, "widened" },
    { TORCH(python), NAME(NULL) },
    { TORCH(host), NAME(NULL) },
    { TORCH(calls), FLAG },
    { GENERATE(max_tokens), COUNT, NULL, 1, 1 << 24 },
    { GENERATE(ignore_eos), FLAG },
    { GENERATE(temperature), NUMBER, NULL, 0, 100, .off = -1 },
    { GENERATE(top_k), COUNT, NULL, 1, 1 << 24, WORDS("none") },
    { GENERATE(top_p), NUMBER, NULL, 1e-9, 1 },
    { GENERATE(seed), OTHER, .read = read_seed, seed_to_json, "0", .is_unordered = true },
    { GENERATE(presence_penalty), NUMBER, NULL, -100, 100 },
    { GENERATE(frequency_penalty), NUMBER, NULL, -100, 100 },
    { GENERATE(repetition_penalty), NUMBER, NULL, 0.01, 100 },
    { GENERATE(stop), OTHER, .read = read_stop, stop_to_json, "[]" },
    { GENERATE(stop_ids), OTHER, .read = read_stop_ids, stop_ids_to_json, "[]" },

    { WORKLOAD(traffic, traffic), OTHER, "steps_digest", .read = dc_traffic_read,
      dc_traffic_to_json, "\"none\"" },
    { WORKLOAD(history, history), OTHER, "history", .read = dc_history_read, dc_history_to_json,
      "\"cold\"" },
    { WORKLOAD(order, order), CHOICE, "steps_digest", .words = dc_order_names },
    { WORKLOAD(length, length), COUNT, "max_prompt", 1, 1 << 24, WORDS("whole"),
      .resolved_in = "max_prompt" },
    { WORKLOAD(decode_vs_prefill, decode_vs_prefill), FLAG, "rescored_rows" },
    { WORKLOAD(schedules, schedule), COUNT, "steps_digest", 1, INT_MAX, WORDS("none"),
      .is_unordered = true },
};

dc_settings dc_settings_default(void)
{
    return (dc_settings){
        .engine = { .dtype = DC_DTYPE_OF_CHECKPOINT, .batch = 1, .tp = 1, .timeout = 900 },
        .torch.dtype = DC_DTYPE_OF_CHECKPOINT,
        .generate = { .max_tokens = 32, .temperature = -1 }
    };
}

const char *dc_setting_name_at(int i)
{
    return i < DC_COUNT(table) ? table[i].name : NULL;
}

const dc_setting *dc_setting_find(const char *name)
{
    static const dc_setting any_var = { "vars", .evidence = "launch" };
    if (name && dc_starts_with(name, DC_VARS_PREFIX)) return &any_var;
    for (int i = 0; i < DC_COUNT(table); i++)
        if (dc_streq(table[i].name, name)) return &table[i];
    return NULL;
}

const char *dc_setting_evidence(const dc_setting *setting)
{
    return setting->evidence;
}

bool dc_setting_is_ordered(const dc_setting *setting)
{
    return !setting->is_unordered;
}

const char *dc_setting_resolved_in(const dc_setting *setting)
{
    return setting->resolved_in;
}

/* 0 and -1 are how servers spell "off". */
static dc_status read_count(int *out, const dc_setting *s, const dc_node *value, dc_error *err)
{
    if (s->words && (!strcasecmp(value->text, s->words[0]) || dc_streq(value->text, "0") ||
                     dc_streq(value->text, "-1"))) {
        *out = 0;
        return DC_OK;
    }
    if (dc_node_int(out, value, s->name, (int)s->low, (int)s->high, err) == DC_OK) return DC_OK;
    return s->words ? dc_fail(err, "%s; it can also be '%s'", err->message, s->words[0]) : DC_ERROR;
}

static dc_status read_flag(bool *out, const dc_setting *s, const dc_node *value, dc_error *err)
{
    bool is_on = *out != s->is_negated;
    DC_TRY(dc_node_bool(&is_on, value, s->name, err));
    *out = is_on != s->is_negated;
    return DC_OK;
}

static dc_status apply(dc_settings *settings, const dc_setting *s, const dc_node *value,
                       dc_error *err)
{
    void *field = (char *)settings + s->offset;
    switch (s->type) {
    case COUNT: return read_count(field, s, value, err);
    case CHOICE: return dc_node_choice(field, value, s->name, s->words, err);
    case FLAG: return read_flag(field, s, value, err);
    case NUMBER: return dc_node_number(field, value, s->name, s->low, s->high, err);
    default: return s->read(field, value, err);
    }
}

/* NULL if the setting belongs to another section. */
static const char *key_in(const dc_setting *s, const char *section)
{
    const char *dot = strchr(s->name, '.');
    return !dc_streq(s->section, section) ? NULL : dot ? dot + 1 : s->name;
}

dc_status dc_settings_read(dc_settings *settings, const char *section, const dc_node *map,
                           dc_error *err)
{
    const char *keys[DC_COUNT(table) + 1] = { 0 };
    for (int i = 0, n_keys = 0; i < DC_COUNT(table); i++)
        if (key_in(&table[i], section)) keys[n_keys++] = key_in(&table[i], section);
    DC_TRY(dc_node_check_keys(map, section, keys, err));
    for (int i = 0; i < DC_COUNT(table); i++) {
        const dc_node *value = dc_node_get(map, key_in(&table[i], section));
        if (value) DC_TRY(apply(settings, &table[i], value, err));
    }
    return DC_OK;
}

static int integer_of(const dc_settings *settings, const dc_setting *s)
{
    const void *field = (const char *)settings + s->offset;
    return s->type == FLAG ? *(const bool *)field : *(const int *)field;
}

json_t *dc_setting_value(const dc_settings *settings, const dc_setting *s)
{
    const void *field = (const char *)settings + s->offset;
    if (s->type == NUMBER) return json_real(*(const double *)field);
    if (s->type == OTHER) {
        json_t *value = s->to_json(field);
        return value || !s->when_off ? value : json_loads(s->when_off, JSON_DECODE_ANY, NULL);
    }
    int value = integer_of(settings, s);
    if (s->type == FLAG) return json_boolean(value != s->is_negated);
    return s->words && (s->type == CHOICE || !value) ? json_string(s->words[value])
                                                     : json_integer(value);
}

dc_status dc_settings_set(dc_settings *settings, const char *axis, const dc_node *value,
                          dc_error *err)
{
    if (dc_starts_with(axis, DC_VARS_PREFIX))
        return dc_vars_set(&settings->vars, axis + strlen(DC_VARS_PREFIX), value, err);
    return apply(settings, dc_setting_find(axis), value, err);
}

json_t *dc_settings_get(const dc_settings *settings, const char *axis)
{
    if (dc_starts_with(axis, DC_VARS_PREFIX))
        return dc_node_to_literal(dc_vars_get(&settings->vars, axis + strlen(DC_VARS_PREFIX)));
    return dc_setting_value(settings, dc_setting_find(axis));
}

bool dc_setting_copy(dc_settings *to, const dc_settings *from, const dc_setting *s)
{
    json_t *was = dc_setting_value(to, s), *is = dc_setting_value(from, s);
    bool changes = !json_equal(was, is);
    memcpy((char *)to + s->offset, (const char *)from + s->offset, s->size);
    json_decref(was);
    json_decref(is);
    return changes;
}

/* The engine's plain keys are listed unless they are quiet; the others only when they are on. */
static json_t *value_of(const dc_settings *settings, const dc_setting *s)
{
    const void *field = (const char *)settings + s->offset;
    if (s->type == OTHER) return s->to_json(field);
    bool is_on = s->type == NUMBER
                     ? *(const double *)field != s->off
                     : (dc_streq(s->section, "engine") && !s->is_quiet) || integer_of(settings, s);
    return is_on ? dc_setting_value(settings, s) : NULL;
}

json_t *dc_settings_to_json(const dc_settings *settings, const char *section)
{
    json_t *json = json_object();
    for (int i = 0; i < DC_COUNT(table); i++) {
        json_t *value = key_in(&table[i], section) ? value_of(settings, &table[i]) : NULL;
        if (value) json_object_set_new(json, key_in(&table[i], section), value);
    }
    return json;
}

dc_status dc_settings_read_json(dc_settings *settings, const char *section, const json_t *json,
                                const char *source, dc_error *err)
{
    dc_document document = { 0 };
    dc_status st =
        dc_settings_read(settings, section, dc_node_from_json(&document, json, source, 0), err);
    dc_document_release(&document);
    return st;
}

bool dc_choose_alike(const dc_generate *a, const dc_generate *b)
{
    return a->temperature == b->temperature && a->top_k == b->top_k && a->top_p == b->top_p &&
           a->seed == b->seed && a->presence_penalty == b->presence_penalty &&
           a->frequency_penalty == b->frequency_penalty &&
           a->repetition_penalty == b->repetition_penalty;
}

bool dc_end_alike(const dc_generate *a, const dc_generate *b)
{
    return a->max_tokens == b->max_tokens && a->ignore_eos == b->ignore_eos &&
           !memcmp(a->stop, b->stop, sizeof a->stop) &&
           !memcmp(&a->stop_ids, &b->stop_ids, sizeof a->stop_ids);
}
