/* Runs a GGUF model in llama.cpp on the CPU, and writes its tensors as traces for `detcheck diff`.
 * docs/engines.md has the command that compiles it. */
#define _POSIX_C_SOURCE 200809L

#include "detcheck_trace.h"

#include <dirent.h>
#include <fnmatch.h>
#include <getopt.h>
#include <llama.h>
#include <sys/stat.h>
#include <unistd.h>

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

static const char usage[] =
    "Usage: trace-llama-cpp --model FILE.gguf --out FOLDER (--prompt TEXT | --ids 5,17,42)...\n"
    "  --generate N         tokens to choose greedily after each prompt (0)\n"
    "  --kv-type TYPE       f32, f16 or bf16 (f16)\n"
    "  --flash-attn on|off  (off)\n"
    "  --ubatch N           tokens of the prompt in one pass (512)\n"
    "  --threads N          (1)\n"
    "  --all-logits         compute them for the whole prompt, which a server does not\n"
    "  --taps PATTERN       record only these, as in 'layers.*.out'\n"
    "  --overwrite          replace the traces in FOLDER\n";

__attribute__((noreturn, format(printf, 1, 2))) static void die(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("trace-llama-cpp: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    exit(2);
}

/* Has a byte to spare, which holds a string's terminator and makes a count of 0 valid. */
static void *resize(void *memory, size_t count, size_t size)
{
    memory = realloc(memory, count * size + 1);
    if (!memory) die("out of memory");
    return memory;
}

/* ---- From the graph's nodes to taps ---- */

typedef enum {
    FLAT,    /* [width, tokens] */
    HEADS,   /* [head size, heads, tokens] */
    ROTATED, /* the same, in the order that the model's RoPE wants */
} shape;

typedef struct {
    const char *node, *tap;
    shape shape;
    bool is_rope;
} rule;

/* A tap can take several nodes in a row, such as a product, its bias and a reshape. The last wins.
 * A node that llama.cpp leaves unnamed is known by its weight. */
static const rule rules[] = {
    { "embd", "embed", FLAT, false },
    { "inpL", "embed", FLAT, false },
    { "attn_norm", "attn_norm", FLAT, false },
    { "Qcur", "q", ROTATED, false },
    { "Kcur", "k", ROTATED, false },
    { "Vcur", "v", HEADS, false },
    { "Qcur_normed", "q_norm", ROTATED, false },
    { "Kcur_normed", "k_norm", ROTATED, false },
    { "Qcur", "q_rope", ROTATED, true },
    { "Kcur", "k_rope", ROTATED, true },
    { "kqv_out", "attn", FLAT, false },
    { "attn_output.weight", "attn_out", FLAT, false },
    { "attn_output.bias", "attn_out", FLAT, false },
    { "ffn_inp", "attn_residual", FLAT, false },
    { "ffn_norm", "mlp_norm", FLAT, false },
    { "ffn_gate", "gate", FLAT, false },
    { "ffn_gate_b", "gate", FLAT, false },
    { "ffn_up", "up", FLAT, false },
    { "ffn_up_b", "up", FLAT, false },
    { "ffn_swiglu", "act", FLAT, false },
    { "ffn_gelu", "act", FLAT, false },
    { "ffn_out", "mlp_out", FLAT, false },
    { "l_out", "out", FLAT, false },
    { "result_norm", "final_norm", FLAT, false },
    { "result_output", "logits", FLAT, false },
};

/* The rules are for these. Any other architecture gives the same names other meanings, and only the
 * last two rules hold for it. */
static const char *const architectures[] = { "llama", "gpt2", "qwen2", "qwen3" };

typedef struct {
    const rule *rule; /* NULL if the node is no tap */
    int layer;
} site;

static site site_named(const char *name, int layer, bool is_rope)
{
    for (int i = 0; i < COUNT(rules); i++)
        if (strcmp(rules[i].node, name) == 0 && rules[i].is_rope == is_rope)
            return (site){ &rules[i], layer };
    return (site){ NULL, layer };
}

/* Nodes are named as in "Qcur-3", and weights as in "blk.3.attn_output.bias". */
static site site_of(const struct ggml_tensor *node)
{
    char name[GGML_MAX_NAME], rest;
    int layer;
    site found = sscanf(node->name, "%63[^-]-%d%c", name, &layer, &rest) == 2
                     ? site_named(name, layer, node->op == GGML_OP_ROPE)
                     : site_named(node->name, DETCHECK_NO_LAYER, false);
    for (int i = 0; i < 2 && !found.rule && node->src[i]; i++)
        if (sscanf(node->src[i]->name, "blk.%d.%63s", &layer, name) == 2)
            found = site_named(name, layer, false);
    return found;
}

/* ---- What the graph rounds to ---- */

typedef enum { FP32, FP16, BF16 } precision; /* each is coarser than the one before */

static const char *const precision_names[] = { "fp32", "fp16", "bf16" };

typedef struct {
    precision ops, attention;
    bool has_int8_inputs; /* as quantised weights meet */
} rounding;

static void coarsen(precision *worst, enum ggml_type type)
{
    precision p = type == GGML_TYPE_BF16 ? BF16 : type == GGML_TYPE_F16 ? FP16 : FP32;
    if (p > *worst) *worst = p;
}

/* Every node's result is f32, but a product first converts its activations to the type of its other
 * operand, be that a weight or the KV cache. GELU is a table from f16 to f16. */
static void note_rounding(rounding *seen, const struct ggml_tensor *node)
{
    if (node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID) {
        coarsen(strstr(node->src[0]->name, "cache_") ? &seen->attention : &seen->ops,
                node->src[0]->type);
        seen->has_int8_inputs |= ggml_is_quantized(node->src[0]->type);
    }
    if (node->op == GGML_OP_FLASH_ATTN_EXT) coarsen(&seen->attention, node->src[1]->type);
    if ((node->op == GGML_OP_UNARY && ggml_get_unary_op(node) == GGML_UNARY_OP_GELU) ||
        (node->op == GGML_OP_GLU && ggml_get_glu_op(node) == GGML_GLU_OP_GEGLU))
        coarsen(&seen->ops, GGML_TYPE_F16);
}

/* ---- Recording ---- */

typedef struct {
    detcheck_trace trace;
    const char *pattern;
    bool has_match;
    bool knows_layers;
    bool pairs_neighbours; /* RoPE does, where transformers pairs the two halves of a head */
    rounding rounding;
    int n_fed, n_in_pass; /* n_fed includes the pass in progress */

    /* A copy of the latest tap, held back until no node can supersede it. */
    site held;
    struct ggml_tensor layout;
    char *bytes;
} recorder;

static bool wants(recorder *r, int layer, const char *tap)
{
    char name[64];
    snprintf(name, sizeof name, "layers.%d.%s", layer, tap);
    bool matches = fnmatch(r->pattern, layer == DETCHECK_NO_LAYER ? tap : name, 0) == 0;
    r->has_match |= matches;
    return matches;
}

static void copy_head(float *out, const float *head, int size, bool unzip)
{
    for (int i = 0; i < size; i++)
        out[unzip ? i / 2 + i % 2 * (size / 2) : i] = head[i];
}

/* After its attention, the last layer keeps only the rows whose logits are wanted. Those are always
 * the last of the pass. */
static void release_held(recorder *r)
{
    const rule *held = r->held.rule;
    if (!held) return;
    const struct ggml_tensor *t = &r->layout;
    int token_axis = held->shape == FLAT ? 1 : 2;
    int head_size = t->ne[0], n_heads = held->shape == FLAT ? 1 : t->ne[1];
    int n_rows = t->ne[token_axis], width = n_heads * head_size;
    if (t->type != GGML_TYPE_F32 || t->nb[0] != sizeof(float) || n_rows > r->n_in_pass ||
        ggml_nelements(t) != (int64_t)n_rows * width)
        die("the node %s is not laid out as expected in this version of llama.cpp", t->name);

    float *row = resize(NULL, width, sizeof *row);
    for (int i = 0; i < n_rows; i++) {
        for (int head = 0; head < n_heads; head++)
            copy_head(row + (size_t)head * head_size,
                      (const float *)(r->bytes + i * t->nb[token_axis] + head * t->nb[1]),
                      head_size, held->shape == ROTATED && r->pairs_neighbours);
        detcheck_trace_row(&r->trace, r->held.layer, held->tap, r->n_fed - n_rows + i, DETCHECK_F32,
                           row, width);
    }
    free(row);
    r->held.rule = NULL;
}

/* llama.cpp asks about each node, and calls again once it has computed one that is wanted. */
static bool on_node(struct ggml_tensor *node, bool is_asking, void *context)
{
    recorder *r = context;
    if (is_asking) note_rounding(&r->rounding, node);
    site at = site_of(node);
    if (at.rule && !r->knows_layers && at.rule < rules + COUNT(rules) - 2) at.rule = NULL;
    bool is_wanted = at.rule && wants(r, at.layer, at.rule->tap) && !ggml_is_empty(node);
    if (is_asking) return is_wanted;
    if (!is_wanted) return true; /* false would end the pass */
    if (r->held.rule && (r->held.layer != at.layer || strcmp(r->held.rule->tap, at.rule->tap) != 0))
        release_held(r);
    r->held = at;
    r->layout = *node;
    r->bytes = resize(r->bytes, ggml_nbytes(node), 1);
    ggml_backend_tensor_get(node, r->bytes, 0, ggml_nbytes(node));
    return true;
}

/* ---- The command line ---- */

typedef struct {
    const char *text;
    bool is_ids;
    llama_token *ids;
    int n_ids;
} prompt;

typedef struct {
    const char *model, *out, *taps;
    prompt *prompts;
    int n_prompts, n_generate, ubatch, n_threads;
    enum ggml_type kv_type;
    bool flash_attn, all_logits, overwrite;
} settings;

static int parse_number(const char *option, const char *text, int least, int most)
{
    char *end;
    long value = strtol(text, &end, 10);
    if (end == text || *end || value < least || value > most)
        die("--%s: '%s' is not a number from %d to %d", option, text, least, most);
    return (int)value;
}

static enum ggml_type parse_kv_type(const char *text)
{
    static const enum ggml_type types[] = { GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_BF16 };
    for (int i = 0; i < COUNT(types); i++)
        if (strcmp(text, ggml_type_name(types[i])) == 0) return types[i];
    die("--kv-type: '%s' is not f32, f16 or bf16", text);
}

static bool parse_switch(const char *option, const char *text)
{
    if (strcmp(text, "on") != 0 && strcmp(text, "off") != 0)
        die("--%s: '%s' is not on or off", option, text);
    return strcmp(text, "on") == 0;
}

static settings parse_settings(int argc, char **argv)
{
    static const struct option options[] = {
        { "model", required_argument, NULL, 'm' },
        { "out", required_argument, NULL, 'o' },
        { "prompt", required_argument, NULL, 'p' },
        { "ids", required_argument, NULL, 'i' },
        { "generate", required_argument, NULL, 'n' },
        { "kv-type", required_argument, NULL, 'k' },
        { "flash-attn", required_argument, NULL, 'f' },
        { "ubatch", required_argument, NULL, 'u' },
        { "threads", required_argument, NULL, 't' },
        { "all-logits", no_argument, NULL, 'a' },
        { "taps", required_argument, NULL, 'T' },
        { "overwrite", no_argument, NULL, 'w' },
        { "help", no_argument, NULL, 'h' },
        { NULL, 0, NULL, 0 },
    };
    settings s = { .taps = "*", .ubatch = 512, .n_threads = 1, .kv_type = GGML_TYPE_F16 };
    s.prompts = resize(NULL, argc, sizeof *s.prompts);
    for (int c; (c = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        switch (c) {
        case 'm': s.model = optarg; break;
        case 'o': s.out = optarg; break;
        case 'p':
        case 'i': s.prompts[s.n_prompts++] = (prompt){ .text = optarg, .is_ids = c == 'i' }; break;
        case 'n': s.n_generate = parse_number("generate", optarg, 0, 1 << 24); break;
        case 'k': s.kv_type = parse_kv_type(optarg); break;
        case 'f': s.flash_attn = parse_switch("flash-attn", optarg); break;
        case 'u': s.ubatch = parse_number("ubatch", optarg, 1, 1 << 24); break;
        case 't': s.n_threads = parse_number("threads", optarg, 1, GGML_MAX_N_THREADS); break;
        case 'a': s.all_logits = true; break;
        case 'T': s.taps = optarg; break;
        case 'w': s.overwrite = true; break;
        case 'h': fputs(usage, stdout); exit(0);
        default: fputs(usage, stderr); exit(2);
        }
    }
    if (optind < argc) die("unexpected argument '%s'; see --help", argv[optind]);
    if (!s.model || !s.out || !s.n_prompts)
        die("--model, --out and a prompt are needed; see --help");
    return s;
}

static void tokenize(prompt *p, const struct llama_vocab *vocab)
{
    int length = (int)strlen(p->text);
    if (p->is_ids) {
        char *list = memcpy(resize(NULL, length, 1), p->text, length + 1);
        p->ids = resize(NULL, length, sizeof *p->ids);
        for (char *id = strtok(list, ", "); id; id = strtok(NULL, ", "))
            p->ids[p->n_ids++] = parse_number("ids", id, 0, llama_vocab_n_tokens(vocab) - 1);
        free(list);
    } else {
        if (llama_vocab_type(vocab) == LLAMA_VOCAB_TYPE_NONE)
            die("the model has no vocabulary; give the prompt with --ids");
        int needed = -llama_tokenize(vocab, p->text, length, NULL, 0, true, true);
        p->ids = resize(NULL, needed, sizeof *p->ids);
        p->n_ids = llama_tokenize(vocab, p->text, length, p->ids, needed, true, true);
    }
    if (p->n_ids <= 0) die("the prompt '%s' has no tokens", p->text);
}

/* ---- The output folder ---- */

static void make_folders(const char *path)
{
    size_t length = strlen(path);
    for (size_t end = 1; end <= length; end++) {
        if (path[end] != '/' && end < length) continue;
        char *prefix = strndup(path, end);
        if (!prefix || (mkdir(prefix, 0777) != 0 && errno != EEXIST))
            die("cannot create %s: %s", path, strerror(errno));
        free(prefix);
    }
}

static void prepare_folder(const char *path, bool overwrite)
{
    make_folders(path);
    DIR *folder = opendir(path);
    if (!folder) die("cannot open %s: %s", path, strerror(errno));
    for (const struct dirent *entry; (entry = readdir(folder));) {
        size_t n_digits = strspn(entry->d_name, "0123456789");
        if (n_digits < 4 || strcmp(entry->d_name + n_digits, ".safetensors") != 0) continue;
        if (!overwrite) die("%s already holds traces; --overwrite replaces them", path);
        if (unlinkat(dirfd(folder), entry->d_name, 0) != 0)
            die("cannot remove %s/%s: %s", path, entry->d_name, strerror(errno));
    }
    closedir(folder);
}

static void save(recorder *r, const settings *s, int index)
{
    char text[4096];
    snprintf(text, sizeof text, "llama.cpp (ggml %s, commit %s)", ggml_version(), ggml_commit());
    detcheck_trace_metadata(&r->trace, "engine", text);
    snprintf(text, sizeof text, "%d", s->prompts[index].n_ids);
    detcheck_trace_metadata(&r->trace, "prompt_tokens", text);
    detcheck_trace_metadata(&r->trace, "dtype", precision_names[r->rounding.ops]);
    if (r->rounding.attention > r->rounding.ops)
        detcheck_trace_metadata(&r->trace, "kv_dtype", precision_names[r->rounding.attention]);
    if (r->rounding.has_int8_inputs) detcheck_trace_metadata(&r->trace, "matmul_inputs", "int8");

    if (snprintf(text, sizeof text, "%s/%04d.safetensors", s->out, index) >= (int)sizeof text)
        die("the path %s is too long", s->out);
    if (!r->has_match) die("--taps: no tap matches '%s'", s->taps);
    if (!detcheck_trace_save(&r->trace, text)) die("%s", r->trace.error);
    detcheck_trace_free(&r->trace);
    puts(text);
}

/* ---- Running the model ---- */

static void log_errors(enum ggml_log_level level, const char *text, void *context)
{
    (void)context;
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

static struct llama_model *load_model(const char *path)
{
    static ggml_backend_dev_t no_gpus[] = { NULL };
    struct llama_model_params params = llama_model_default_params();
    params.devices = no_gpus;
    struct llama_model *model = llama_model_load_from_file(path, params);
    if (!model) die("cannot load %s", path);
    return model;
}

static bool knows_layers(const struct llama_model *model)
{
    char name[64] = "";
    llama_model_meta_val_str(model, "general.architecture", name, sizeof name);
    for (int i = 0; i < COUNT(architectures); i++)
        if (strcmp(name, architectures[i]) == 0) return true;
    fprintf(stderr, "trace-llama-cpp: of a %s, only final_norm, logits and token are recorded\n",
            name);
    return false;
}

/* How many tokens the longest sequence feeds. The last that it generates is not fed. */
static int longest_sequence(const settings *s)
{
    int longest = 0;
    for (int i = 0; i < s->n_prompts; i++)
        if (s->prompts[i].n_ids > longest) longest = s->prompts[i].n_ids;
    return longest + (s->n_generate ? s->n_generate - 1 : 0);
}

static struct llama_context *new_context(struct llama_model *model, const settings *s, recorder *r)
{
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = longest_sequence(s);
    params.n_batch = params.n_ubatch = s->ubatch;
    params.n_threads = params.n_threads_batch = s->n_threads;
    params.type_k = params.type_v = s->kv_type;
    params.flash_attn_type =
        s->flash_attn ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.cb_eval = on_node;
    params.cb_eval_user_data = r;
    if ((int)params.n_ctx > llama_model_n_ctx_train(model))
        die("%u positions are needed, and the model has %d", params.n_ctx,
            llama_model_n_ctx_train(model));
    struct llama_context *context = llama_init_from_model(model, params);
    if (!context) die("llama.cpp refuses these settings");
    return context;
}

/* One pass through the graph, with logits for the last `n_logits` tokens. */
static void feed(struct llama_context *context, recorder *r, llama_token *ids, int n, int n_logits)
{
    struct llama_batch batch = llama_batch_get_one(ids, n);
    batch.logits = resize(NULL, n, sizeof *batch.logits);
    for (int i = 0; i < n; i++) {
        batch.logits[i] = i >= n - n_logits;
        detcheck_trace_token(&r->trace, ids[i]);
    }
    r->n_in_pass = n;
    r->n_fed += n;
    int status = llama_decode(context, batch);
    if (status != 0) die("llama_decode failed with status %d", status);
    llama_synchronize(context);
    release_held(r);
    free(batch.logits);
}

static llama_token choose_greedily(struct llama_context *context)
{
    int n_tokens = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
    const float *logits = llama_get_logits_ith(context, -1);
    llama_token best = 0;
    for (llama_token id = 1; id < n_tokens; id++)
        if (logits[id] > logits[best]) best = id;
    return best;
}

/* The prompt is cut into passes here and not by llama.cpp, so that each row's position is known. */
static void run(struct llama_context *context, recorder *r, const settings *s, const prompt *p)
{
    llama_memory_clear(llama_get_memory(context), true);
    r->n_fed = 0;
    while (r->n_fed < p->n_ids) {
        int n_left = p->n_ids - r->n_fed, n = n_left < s->ubatch ? n_left : s->ubatch;
        feed(context, r, p->ids + r->n_fed, n, s->all_logits ? n : n == n_left);
    }
    for (int i = 1; i <= s->n_generate; i++) {
        llama_token id = choose_greedily(context);
        if (wants(r, DETCHECK_NO_LAYER, "token"))
            detcheck_trace_row(&r->trace, DETCHECK_NO_LAYER, "token", r->n_fed - 1, DETCHECK_I32,
                               &id, 1);
        if (i < s->n_generate) feed(context, r, &id, 1, 1);
    }
}

int main(int argc, char **argv)
{
    settings s = parse_settings(argc, argv);
    llama_log_set(log_errors, NULL);
    ggml_backend_load_all();
    llama_backend_init();
    struct llama_model *model = load_model(s.model);
    for (int i = 0; i < s.n_prompts; i++)
        tokenize(&s.prompts[i], llama_model_get_vocab(model));

    recorder r = { .trace = DETCHECK_TRACE_INIT,
                   .pattern = s.taps,
                   .knows_layers = knows_layers(model),
                   .pairs_neighbours = llama_model_rope_type(model) == LLAMA_ROPE_TYPE_NORM };
    struct llama_context *context = new_context(model, &s, &r);
    prepare_folder(s.out, s.overwrite);
    for (int i = 0; i < s.n_prompts; i++) {
        run(context, &r, &s, &s.prompts[i]);
        save(&r, &s, i);
        free(s.prompts[i].ids);
    }

    free(r.bytes);
    free(s.prompts);
    llama_free(context);
    llama_model_free(model);
    llama_backend_free();
    return 0;
}
