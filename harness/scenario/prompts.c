#include "harness/scenario/prompts.h"

#include "base/file.h"
#include "base/random.h"
#include "engine/load/tokenizer/chat.h"
#include "harness/scenario/prompt_file/prompt_file.h"

#include <limits.h>
#include <string.h>

enum { MAX_PROMPTS = 100000, MAX_TOKENS_IN_ALL = 1 << 26, ASSUMED_VOCAB = 10000 };

typedef struct {
    dc_prompts *out;
    const dc_prompt_context *context;
    long n_tokens;
    dc_chat *chat;  /* once it is needed */
    json_t *unused; /* the names of what its template was given, and has no use for */
} reader;

/* What an entry says besides its content. A file's rows inherit it. */
typedef struct {
    int copies;
    const dc_node *generate;
    int arrival;
    const dc_node *entry; /* the innermost */
} options;

static int vocab_of(const reader *r)
{
    return r->context->config ? r->context->config->vocab : INT_MAX;
}

static dc_status add_copies(reader *r, dc_prompt prompt, size_t size, options o, dc_error *err)
{
    if (size == 0) return dc_node_fail(err, prompt.source, "this prompt is empty");
    r->n_tokens += (long)size * o.copies;
    if (r->out->n + o.copies > MAX_PROMPTS || r->n_tokens > MAX_TOKENS_IN_ALL)
        return dc_node_fail(err, prompt.source,
                            "a scenario can have %d prompts, with %d tokens in all; 'limit' "
                            "takes the first of a file's",
                            MAX_PROMPTS, MAX_TOKENS_IN_ALL);
    for (int copy = 0, original = r->out->n; copy < o.copies; copy++)
        DC_PUSH(*r->out, (dc_prompt){ dc_ints_copy(&prompt.ids), original, o.generate,
                                      prompt.source, json_incref(prompt.given), o.arrival });
    return DC_OK;
}

static dc_status add(reader *r, const dc_ints *ids, const dc_node *source, options o, dc_error *err)
{
    for (int i = 0; i < ids->n; i++)
        if (ids->at[i] < 0 || ids->at[i] >= vocab_of(r))
            return dc_node_fail(err, source,
                                "token id %d is outside the model's vocabulary of %d (0 to %d)",
                                ids->at[i], vocab_of(r), vocab_of(r) - 1);
    return add_copies(r, (dc_prompt){ *ids, .source = source }, ids->n, o, err);
}

static dc_status add_text(reader *r, const dc_text *text, bool framed, const dc_node *node,
                          options o, dc_error *err)
{
    const dc_prompt_context *c = r->context;
    if (!c->tokenizer)
        return dc_node_fail(
            err, node, "a text prompt needs a tokenizer, so give 'ids' or 'random' instead (%s)",
            c->why_no_tokenizer);
    dc_encoding encoding;
    dc_status st =
        dc_tokenizer_encode(&encoding, c->tokenizer, text->bytes, text->size, framed, err);
    if (st != DC_OK) dc_node_error(err, node, "%s", err->message);
    if (st == DC_OK && encoding.n_dropped)
        DC_PUSH(
            *c->notes,
            dc_format(
                "%s:%d: the tokenizer has no token for %d byte%s of this prompt, and dropped them",
                node->file, node->line, encoding.n_dropped, dc_plural(encoding.n_dropped)));
    if (st == DC_OK) st = add(r, &encoding.ids, node, o, err);
    free(encoding.ids.at);
    return st;
}

static dc_status read_text(reader *r, const dc_node *node, options o, dc_error *err)
{
    if (node->kind != DC_NODE_SCALAR)
        return dc_node_fail(
            err, node, "a prompt must be a text or a mapping; write token ids as 'ids: [...]'");
    if (r->context->config)
        return add_text(r, &(dc_text){ node->text, node->size }, true, node, o, err);
    json_t *given = json_stringn(node->text, node->size);
    dc_status st =
        given ? add_copies(r, (dc_prompt){ .source = node, .given = given }, node->size, o, err)
              : dc_node_fail(err, node, "this prompt is not UTF-8, so JSON cannot carry it");
    json_decref(given);
    return st;
}

/* OpenAI's API allows a content in parts. Templates for text expect one string, and would print the
 * list; so the parts are joined by line ends, as vLLM joins them. */
static dc_status join_parts(json_t *message, const dc_node *parts, dc_error *err)
{
    dc_text text = { 0 };
    dc_status st = DC_OK;
    for (int i = 0; i < parts->items.n && st == DC_OK; i++) {
        const dc_node *part = dc_node_find(parts->items.at[i], "text");
        dc_text_puts(&text, i ? "\n" : "");
        if (part && part->kind == DC_NODE_SCALAR)
            dc_text_add(&text, part->text, part->size);
        else
            st = dc_fail(err, "part %d of a message has no text, and the engine supports only text",
                         i);
    }
    json_object_set_new(message, "content",
                        dc_json_from_bytes(text.size ? text.bytes : "", text.size));
    free(text.bytes);
    return st;
}

/* A template prints a content that is missing as "None", or as nothing. */
static dc_status add_message(json_t *messages, const reader *r, const dc_node *message,
                             dc_error *err)
{
    const dc_node *content = dc_node_get(message, "content"), *role = dc_node_get(message, "role");
    bool calls_tools = dc_node_get(message, "tool_calls") || dc_node_get(message, "function_call");
    size_t i = json_array_size(messages);
    if (!role || !role->size || (!content && !calls_tools))
        return dc_fail(err, "message %zu needs a role and a content", i);
    if (content && content->kind == DC_NODE_MAP)
        return dc_fail(err, "the content of message %zu must be a text, or a list of parts", i);
    json_t *json = dc_node_to_json(message);
    json_array_append_new(messages, json);
    if (content && content->size) /* text, even if it looks like a number */
        json_object_set_new(json, "content", dc_json_from_bytes(content->text, content->size));
    bool has_parts = content && content->kind == DC_NODE_LIST;
    return has_parts && r->context->config ? join_parts(json, content, err) : DC_OK;
}

static dc_status read_chat(json_t *chat, const reader *r, const dc_node *node, const dc_node *entry,
                           dc_error *err)
{
    const dc_node *tools = dc_node_get(entry, "tools"),
                  *arguments = dc_node_get(entry, "chat_template_kwargs");
    if (!dc_node_count(node)) return dc_fail(err, "messages cannot be empty");
    if (tools && tools->kind != DC_NODE_LIST) return dc_fail(err, "tools must be a list");
    if (arguments && arguments->kind != DC_NODE_MAP)
        return dc_fail(err, "chat_template_kwargs must be a mapping");
    for (int i = 0; i < dc_node_count(node); i++)
        DC_TRY(add_message(dc_json_at(chat, "messages"), r, dc_node_at(node, i), err));
    if (tools) json_object_set_new(chat, "tools", dc_node_to_json(tools));
    if (arguments) json_object_set_new(chat, "chat_template_kwargs", dc_node_to_json(arguments));
    return DC_OK;
}

static dc_status read_messages(reader *r, const dc_node *node, options o, dc_error *err)
{
    const dc_prompt_context *c = r->context;
    json_t *chat = json_pack("{s[]}", "messages");
    dc_text text = { 0 };
    dc_status st = read_chat(chat, r, node, o.entry, err);
    if (st == DC_OK && c->config && !r->chat) st = dc_chat_start(&r->chat, c->checkpoint, err);
    if (st == DC_OK && c->config) st = dc_chat_render(&text, r->unused, r->chat, chat, err);
    json_t *given = json_object_size(chat) > 1 ? chat : dc_json_at(chat, "messages");
    st = st != DC_OK ? dc_node_fail(err, node, "%s", err->message)
         : c->config ? add_text(r, &text, false, node, o, err)
                     : add_copies(r, (dc_prompt){ .source = node, .given = given }, 1, o, err);
    free(text.bytes);
    json_decref(chat);
    return st;
}

json_t *dc_given_messages(json_t *given)
{
    return json_is_array(given) ? given : dc_json_at(given, "messages");
}

static dc_status read_ids(reader *r, const dc_node *node, options o, dc_error *err)
{
    dc_ints ids = { dc_alloc(dc_node_count(node), sizeof(int)), dc_node_count(node) };
    dc_status st = DC_OK;
    for (int i = 0; i < ids.n && st == DC_OK; i++) {
        st = dc_node_int(&ids.at[i], dc_node_at(node, i), "a token id", 0, vocab_of(r) - 1, err);
        if (st != DC_OK && r->context->config)
            dc_error_set(err, "%s: the model's vocabulary has %d tokens", err->message,
                         r->context->config->vocab);
    }
    if (st == DC_OK) st = add(r, &ids, node, o, err);
    free(ids.at);
    return st;
}

/* A block is a function of its number alone, so prompts that start with equal numbers share a
 * prefix.
 */
static dc_status overlay_blocks(dc_ints *ids, const dc_node *random, int vocab, dc_error *err)
{
    const dc_node *blocks = dc_node_get(random, "blocks");
    int size = DC_TRACE_BLOCK;
    DC_TRY(dc_node_int(&size, dc_node_get(random, "block_size"), "block_size", 1, 1 << 24, err));
    for (int b = 0; b < DC_MIN(dc_node_count(blocks), DC_CEIL_DIV(ids->n, size)); b++) {
        long long number;
        DC_TRY(dc_node_long(&number, dc_node_at(blocks, b), "a block's number", LLONG_MIN,
                            LLONG_MAX, err));
        for (int i = 0; i < DC_MIN(size, ids->n - b * size); i++)
            ids->at[b * size + i] =
                (int)(dc_random_at(dc_random_at(number, UINT32_MAX), i) % vocab);
    }
    return DC_OK;
}

/* Token i of prompt n is a function of (seed, n, i), so a longer prompt extends a shorter one. */
static dc_status read_random(reader *r, const dc_node *node, options o, dc_error *err)
{
    static const char *const keys[] = { "length", "seed",   "count",      "shared_prefix",
                                        "vocab",  "blocks", "block_size", NULL };
    int length = 0, count = 1, shared = 0, vocab = r->context->config ? vocab_of(r) : ASSUMED_VOCAB;
    long long seed = 0;
    DC_TRY(dc_node_check_keys(node, "random", keys, err));
    DC_TRY(dc_node_int(&length, dc_node_get(node, "length"), "random.length", 1, 1 << 24, err));
    if (!length) return dc_node_fail(err, node, "random needs a length");
    DC_TRY(dc_node_long(&seed, dc_node_get(node, "seed"), "random.seed", 0, LLONG_MAX, err));
    DC_TRY(dc_node_int(&count, dc_node_get(node, "count"), "random.count", 1, MAX_PROMPTS, err));
    DC_TRY(dc_node_int(&shared, dc_node_get(node, "shared_prefix"), "random.shared_prefix", 0,
                       length, err));
    DC_TRY(dc_node_int(&vocab, dc_node_get(node, "vocab"), "random.vocab", 1, vocab_of(r), err));
    dc_ints ids = { dc_alloc(length, sizeof(int)), length };
    dc_status st = DC_OK;
    for (int n = 0; n < count && st == DC_OK; n++) {
        for (int i = 0; i < length; i++)
            ids.at[i] = (int)(dc_random_at(dc_random_at(seed, i < shared ? 0 : n), i) % vocab);
        st = overlay_blocks(&ids, node, vocab, err);
        if (st == DC_OK) st = add(r, &ids, node, o, err);
    }
    free(ids.at);
    return st;
}

static dc_status read_entry(reader *r, const dc_node *entry, options o, dc_error *err);

typedef struct {
    reader *reader;
    options options;
} file_entry;

static dc_status take_row(void *context, const dc_node *prompt, dc_error *err)
{
    const file_entry *entry = context;
    return read_entry(entry->reader, prompt, entry->options, err);
}

static dc_status read_file(reader *r, const dc_node *node, options o, dc_error *err)
{
    const char *name = "";
    dc_prompt_file_options own = { .context =
                                       r->context->config ? r->context->config->context : 0 };
    DC_TRY(dc_node_string(&name, node, "file", err));
    DC_TRY(dc_node_string(&own.key, dc_node_get(o.entry, "key"), "key", err));
    DC_TRY(dc_node_int(&own.limit, dc_node_get(o.entry, "limit"), "limit", 1, MAX_PROMPTS, err));
    DC_TRY(dc_node_int(&own.block_size, dc_node_get(o.entry, "block_size"), "block_size", 1,
                       1 << 24, err));
    char *path = dc_path_resolve(r->context->folder, name);
    dc_prompt_sink sink = { take_row, &(file_entry){ r, o }, r->context->document,
                            r->context->notes };
    dc_status st = dc_prompt_file_read(&sink, path, own, err);
    free(path);
    return st == DC_NOT_FOUND ? dc_node_fail(err, node, "%s", err->message) : st;
}

static dc_status read_options(options *o, dc_document *document, const dc_node *entry,
                              dc_error *err)
{
    const dc_node *own = dc_node_get(entry, "generate");
    double arrival = o->arrival;
    DC_TRY(dc_node_number(&arrival, dc_node_get(entry, "arrival"), "arrival", 0, INT_MAX, err));
    o->arrival = (int)arrival;
    o->entry = entry;
    DC_TRY(dc_node_int(&o->copies, dc_node_get(entry, "copies"), "copies", 1, MAX_PROMPTS, err));
    DC_TRY(dc_settings_read(&(dc_settings){ 0 }, "generate", own, err));
    if (!own) return DC_OK;
    dc_node *merged = dc_node_new(document, DC_NODE_MAP, own->file, own->line);
    const dc_node *layers[] = { o->generate, own };
    for (int layer = 0; layer < 2; layer++)
        for (int i = 0; layers[layer] && i < layers[layer]->keys.n; i++)
            dc_node_put(merged, layers[layer]->keys.at[i], layers[layer]->items.at[i]);
    o->generate = merged;
    return DC_OK;
}

/* `prompts: p.txt` is a text by the rules, and hardly ever by intent. */
static dc_status read_bare_text(reader *r, const dc_node *node, options o, dc_error *err)
{
    if (!dc_is_prompt_file_name(node->text)) return read_text(r, node, o, err);
    char *path = dc_path_resolve(r->context->folder, node->text);
    bool exists = dc_path_exists(path);
    free(path);
    if (exists)
        return dc_node_fail(err, node,
                            "'%s' is a file: write 'file: %s' for its prompts, or 'text: %s' for "
                            "its name",
                            node->text, node->text, node->text);
    if (!strpbrk(node->text, " \n"))
        DC_PUSH(*r->context->notes,
                dc_format("the prompt '%.200s' is read as a text; a file goes under 'file'",
                          node->text));
    return read_text(r, node, o, err);
}

static dc_status check_companions(const dc_node *entry, const char *kind, dc_error *err)
{
    static const char *const pairs[][2] = { { "key", "file" },
                                            { "limit", "file" },
                                            { "block_size", "file" },
                                            { "tools", "messages" },
                                            { "chat_template_kwargs", "messages" } };
    for (int i = 0; i < DC_COUNT(pairs); i++)
        if (dc_node_get(entry, pairs[i][0]) && !dc_streq(kind, pairs[i][1]))
            return dc_node_fail(err, entry, "'%s' goes with '%s' only", pairs[i][0], pairs[i][1]);
    return DC_OK;
}

static dc_status read_entry(reader *r, const dc_node *entry, options o, dc_error *err)
{
    static const char *const keys[] = { "text",    "ids",        "messages", "random",
                                        "file",    "copies",     "generate", "key",
                                        "limit",   "block_size", "tools",    "chat_template_kwargs",
                                        "arrival", NULL };
    static dc_status (*const readers[])(reader *, const dc_node *, options,
                                        dc_error *) = { read_text, read_ids, read_messages,
                                                        read_random, read_file };
    if (entry->kind != DC_NODE_MAP) return read_bare_text(r, entry, o, err);
    if (dc_node_check_keys(entry, "a prompt", keys, err) != DC_OK)
        return entry->keys.n == 1
                   ? dc_fail(err, "%s A text that holds ': ' needs quotes.", err->message)
                   : DC_ERROR;
    DC_TRY(read_options(&o, r->context->document, entry, err));
    int kind = 0, n_kinds = 0;
    for (int i = 0; i < DC_COUNT(readers); i++) {
        if (!dc_node_find(entry, keys[i])) continue;
        kind = i;
        n_kinds++;
    }
    if (n_kinds != 1)
        return dc_node_fail(err, entry,
                            "a prompt needs exactly one of text, ids, messages, random and file");
    DC_TRY(check_companions(entry, keys[kind], err));
    return readers[kind](r, dc_node_find(entry, keys[kind]), o, err);
}

dc_status dc_prompts_read(dc_prompts *out, const dc_node *list, const dc_prompt_context *context,
                          dc_error *err)
{
    *out = (dc_prompts){ 0 };
    reader r = { out, context, .unused = json_array() };
    dc_status st =
        dc_node_count(list) ? DC_OK : dc_node_fail(err, list, "this list of prompts is empty");
    for (int i = 0; i < dc_node_count(list) && st == DC_OK; i++)
        st = read_entry(&r, dc_node_at(list, i), (options){ .copies = 1, .arrival = -1 }, err);
    for (size_t i = 0; i < json_array_size(r.unused); i++)
        DC_PUSH(*context->notes, dc_format("the model's chat template does not use '%s'",
                                           json_string_value(json_array_get(r.unused, i))));
    json_decref(r.unused);
    dc_chat_stop(r.chat);
    return st;
}

void dc_prompts_release(dc_prompts *prompts)
{
    for (int i = 0; i < prompts->n; i++) {
        free(prompts->at[i].ids.at);
        json_decref(prompts->at[i].given);
    }
    free(prompts->at);
}

dc_settings dc_prompt_settings(const dc_prompt *prompt, const dc_settings *run)
{
    dc_settings settings = *run;
    dc_error checked_when_read;
    if (prompt->generate)
        dc_settings_read(&settings, "generate", prompt->generate, &checked_when_read);
    return settings;
}
