/* The functions of llama.cpp that the probe stands in for, once LD_PRELOAD has put it first. Each
 * calls the real one. The probe wakes at the first llama_decode, which a server makes while it
 * loads, so in a shell or any other program it does nothing. */
#include "probes/llama_server/probe.h"
#include "probes/llama_server/sources.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

#define EXPORTED __attribute__((visibility("default")))

/* Declares a hook, and starts its definition. */
#define HOOK(result, name, ...)        \
    EXPORTED result name(__VA_ARGS__); \
    result name(__VA_ARGS__)

/* Gives a hook `real`, the function that it hides. */
#define FIND_REAL(hook, symbol)            \
    static __typeof__(hook) *_Atomic real; \
    if (!real) real = find_real(symbol, __builtin_return_address(0))

enum { STATE_IS_PARTIAL = 1 }; /* a checkpoint, which leaves the sequence's cells as they are */

static dc_recorder *const recorder = &dc_probe.recorder;
static _Atomic bool is_awake, is_loading = true;
static _Thread_local bool is_in_batch;

/* A library that was opened privately, as Python opens them, is found only through its caller. */
static void *find_real(const char *symbol, void *caller)
{
    void *found = dlsym(RTLD_NEXT, symbol), *library;
    Dl_info info;
    if (!found && dladdr(caller, &info) &&
        (library = dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD)))
        found = dlsym(library, symbol);
    return found;
}

static void wake(void)
{
    const char *folder = getenv("DETCHECK_PROBE");
    if (!folder || !*folder) return;
    dc_probe.unfit = dc_host_bind();
    is_awake = !dc_probe.unfit;
    dc_orders_listen(folder);
}

/* A server with llama.cpp linked in never calls a hook, and should still say so. */
__attribute__((constructor)) static void wake_if_static(void)
{
    if (dc_streq(program_invocation_short_name, "llama-server") &&
        !dlsym(RTLD_NEXT, "llama_decode"))
        wake();
}

/* ---- The model ---- */

HOOK(void, ggml_backend_tensor_set, void *tensor, const void *bytes, size_t offset, size_t size)
{
    FIND_REAL(ggml_backend_tensor_set, "ggml_backend_tensor_set");
    real(tensor, bytes, offset, size);
    if (!is_loading || offset || !getenv("DETCHECK_PROBE") || !dlsym(RTLD_NEXT, "llama_decode"))
        return;
    dc_probe_lock();
    dc_source_note(tensor, bytes, size);
    dc_probe_unlock();
}

/* Passed on unread, with room to spare for any build's fields. */
typedef struct {
    void *words[64];
} context_params;

/* A server makes its own context before that of a draft model, but may use that one first. */
HOOK(void *, llama_init_from_model, void *model, context_params params)
{
    FIND_REAL(llama_init_from_model, "llama_init_from_model");
    void *context = real(model, params);
    dc_probe_lock();
    if (!dc_probe.context) dc_probe.context = context;
    dc_probe_unlock();
    return context;
}

/* ---- Batches and steps ---- */

static void begin_batch(void *batch)
{
    dc_recorder_begin_batch(recorder, batch);
}

static void end_batch(void *unused)
{
    dc_recorder_end_batch(recorder);
}

HOOK(int32_t, llama_decode, void *context, dc_batch batch)
{
    FIND_REAL(llama_decode, "llama_decode");
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, wake);
    is_loading = false;
    if (!is_awake) return real(context, batch);

    dc_probe_lock();
    /* A warm-up leaves these out. */
    bool is_served = batch.positions && batch.n_sequences && batch.sequences && batch.is_output;
    bool was_in_batch = is_in_batch;
    is_in_batch = context == dc_probe.context && is_served && dc_probe_record(begin_batch, &batch);
    int32_t status = real(context, batch);
    if (is_in_batch && status == 0) dc_probe_record(end_batch, NULL);
    is_in_batch = was_in_batch;
    dc_probe_unlock();
    return status;
}

typedef struct {
    void *scheduler, *graph;
    const dc_tensor *node;
    bool answer;
} question;

static void begin_step(void *argument)
{
    question *q = argument;
    q->answer = dc_recorder_begin_step(recorder, q->scheduler, q->graph);
}

static void ask(void *argument)
{
    question *q = argument;
    q->answer = dc_recorder_wants(recorder, q->node);
}

static void visit(void *unused)
{
    dc_recorder_visit(recorder);
}

static void end_step(void *unused)
{
    dc_recorder_end_step(recorder);
}

static bool on_node(dc_tensor *node, bool is_asking, void *unused)
{
    question q = { .node = node };
    dc_probe_record(is_asking ? ask : visit, &q);
    return q.answer || !is_asking; /* false after a visit would end the step */
}

/* The callback is set for each step, since llama.cpp resets it only when it builds a new graph. */
HOOK(int, ggml_backend_sched_graph_compute_async, void *scheduler, void *graph)
{
    FIND_REAL(ggml_backend_sched_graph_compute_async, "ggml_backend_sched_graph_compute_async");
    question q = { scheduler, graph };
    if (is_in_batch) dc_probe_record(begin_step, &q);
    if (!q.answer) return real(scheduler, graph);
    dc_host.ggml_backend_sched_set_eval_callback(scheduler, on_node, NULL);
    int status = real(scheduler, graph);
    dc_host.ggml_backend_sched_set_eval_callback(scheduler, NULL, NULL);
    dc_probe_record(end_step, NULL);
    return status;
}

static void add_choice(void *index_and_token)
{
    const int *pair = index_and_token;
    dc_recorder_add_choice(recorder, pair[0], pair[1]);
}

/* This one is C++, so its name vouches for its parameters. */
EXPORTED int32_t dc_sample(void *, void *, int, bool) __asm__(DC_SAMPLE_SYMBOL);
int32_t dc_sample(void *sampler, void *context, int index, bool grammar_first)
{
    FIND_REAL(dc_sample, DC_SAMPLE_SYMBOL);
    int32_t token = real(sampler, context, index, grammar_first);
    if (!is_awake) return token;
    dc_probe_lock();
    if (context == dc_probe.context) dc_probe_record(add_choice, (int[]){ index, token });
    dc_probe_unlock();
    return token;
}

/* ---- The KV cache ---- */

static void follow(void *event)
{
    dc_sequences_follow(&recorder->sequences, event);
}

/* `owner` is a context, or its memory. */
static void report(void *owner, dc_cache_event event)
{
    if (!is_awake) return;
    if (event.position < 0) event.position = 0;
    dc_probe_lock();
    void *context = dc_probe.context;
    if (context && (owner == context || owner == dc_host.llama_get_memory(context)))
        dc_probe_record(follow, &event);
    dc_probe_unlock();
}

HOOK(void, llama_free, void *context)
{
    FIND_REAL(llama_free, "llama_free");
    report(context, (dc_cache_event){ DC_FORGET, .sequence = -1 });
    dc_probe_lock();
    if (context == dc_probe.context) {
        dc_probe.context = NULL;
        dc_sources_forget();
        is_loading = true;
    }
    dc_probe_unlock();
    real(context);
}

HOOK(void, llama_memory_clear, void *memory, bool clears_data)
{
    FIND_REAL(llama_memory_clear, "llama_memory_clear");
    real(memory, clears_data);
    report(memory, (dc_cache_event){ DC_FORGET, .sequence = -1 });
}

HOOK(bool, llama_memory_seq_rm, void *memory, int32_t sequence, int32_t start, int32_t end)
{
    FIND_REAL(llama_memory_seq_rm, "llama_memory_seq_rm");
    bool is_removed = real(memory, sequence, start, end);
    report(memory, (dc_cache_event){ end < 0 ? DC_TRIM : DC_FORGET, sequence, start });
    return is_removed;
}

HOOK(void, llama_memory_seq_cp, void *memory, int32_t from, int32_t to, int32_t start, int32_t end)
{
    FIND_REAL(llama_memory_seq_cp, "llama_memory_seq_cp");
    real(memory, from, to, start, end);
    bool is_whole = start <= 0 && end < 0;
    report(memory, (dc_cache_event){ is_whole ? DC_COPY : DC_FORGET, to, .source = from });
}

/* Moved keys are rotated again, and are no longer the recorded ones. */
HOOK(void, llama_memory_seq_add, void *memory, int32_t sequence, int32_t start, int32_t end,
     int32_t shift)
{
    FIND_REAL(llama_memory_seq_add, "llama_memory_seq_add");
    real(memory, sequence, start, end, shift);
    if (shift) report(memory, (dc_cache_event){ DC_FORGET, sequence, start + (shift < 0) * shift });
}

HOOK(size_t, llama_state_seq_get_data_ext, void *context, uint8_t *to, size_t size,
     int32_t sequence, uint32_t flags)
{
    FIND_REAL(llama_state_seq_get_data_ext, "llama_state_seq_get_data_ext");
    size_t n = real(context, to, size, sequence, flags);
    if (!(flags & STATE_IS_PARTIAL))
        report(context, (dc_cache_event){ DC_SAVE, sequence, .address = to, .size = n });
    return n;
}

HOOK(size_t, llama_state_seq_set_data_ext, void *context, const uint8_t *from, size_t size,
     int32_t sequence, uint32_t flags)
{
    FIND_REAL(llama_state_seq_set_data_ext, "llama_state_seq_set_data_ext");
    size_t n = real(context, from, size, sequence, flags);
    if (!(flags & STATE_IS_PARTIAL))
        report(context, (dc_cache_event){ DC_RESTORE, sequence, .address = from, .size = n });
    return n;
}

HOOK(size_t, llama_state_seq_load_file, void *context, const char *path, int32_t sequence,
     int32_t *tokens, size_t room, size_t *n_tokens)
{
    FIND_REAL(llama_state_seq_load_file, "llama_state_seq_load_file");
    size_t n = real(context, path, sequence, tokens, room, n_tokens);
    report(context, (dc_cache_event){ DC_FORGET, sequence });
    return n;
}
