#include "probes/llama_server/calls.h"
#include "probes/llama_server/probe.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

enum { BUSY_POLL_MS = 2, IDLE_POLL_MS = 20, POLLS_UNTIL_IDLE = 5000, POLLS_TO_A_LOOK = 50 };

static char folder[PATH_MAX - 16], order_path[PATH_MAX], reply_path[PATH_MAX], draft_path[PATH_MAX],
    lock_path[PATH_MAX];

typedef struct {
    char *lines; /* each ends in a zero */
    size_t size;
    FILE *reply;
} order;

/* The value of the first line with that key, or of the next after the value `previous`; or NULL. */
static const char *value_of(const order *o, const char *key, const char *previous)
{
    const char *line = previous ? strchr(previous, 0) + 1 : o->lines;
    for (; line < o->lines + o->size; line = strchr(line, 0) + 1)
        if (dc_starts_with(line, key) && line[strlen(key)] == ' ') return line + strlen(key) + 1;
    return NULL;
}

static const char *required(const order *o, const char *key, const char *previous)
{
    const char *value = value_of(o, key, previous);
    if (!value) dc_give_up("the order lacks a line '%s'", key);
    return value;
}

/* Reads a number, and moves past it. */
static int64_t take_number(const char **text, int64_t least, int64_t most)
{
    char *end;
    long long number = strtoll(*text, &end, 10);
    if (end == *text || (*end && *end != ' ') || number < least || number > most)
        dc_give_up("the order has '%.40s' where a number belongs", *text);
    *text = end + strspn(end, " ");
    return number;
}

/* A file's name is relative to the folder. */
static void resolve(char path[PATH_MAX], const char *name, size_t length)
{
    if (snprintf(path, PATH_MAX, "%s/%.*s", *name == '/' ? "" : folder, (int)length, name) >=
        PATH_MAX)
        dc_give_up("the order has a path that is too long");
}

static void read_wishes(dc_wishes *w, const order *o)
{
    const char *recording = required(o, "recording", NULL), *limit = value_of(o, "limit", NULL);
    resolve(w->path, recording, strlen(recording));
    w->limit = limit ? take_number(&limit, 0, INT64_MAX) : INT64_MAX;
    for (const char *pin = NULL; (pin = value_of(o, "pin", pin));)
        for (int kernel = 0; kernel < DC_N_KERNELS; kernel++)
            w->pins[kernel] |= dc_streq(pin, "all") || dc_streq(pin, dc_kernel_names[kernel]);
    const char *focus = value_of(o, "focus", NULL), *capture = value_of(o, "capture", NULL);
    if (focus) snprintf(w->focus, sizeof w->focus, "%s", focus);
    w->captures_all = capture && dc_streq(capture, "all");
    if (!capture || w->captures_all) return;
    w->capture_stride = take_number(&capture, 1, INT_MAX);
    while (*capture)
        DC_PUSH(w->capture_tokens, take_number(&capture, 0, INT_MAX));
}

static void begin(const order *o)
{
    dc_probe_reset("");
    if (!dc_probe.context)
        dc_give_up("the probe has seen no model that is still loaded; " DC_TESTED);
    read_wishes(&dc_probe.recorder.wishes, o);
    dc_recorder_begin(&dc_probe.recorder, dc_host.llama_get_model(dc_probe.context));
    dc_probe.is_recording = true;
    char engine[96];
    snprintf(engine, sizeof engine, "llama.cpp (ggml %s)", dc_host.ggml_version());
    dc_put_string(o->reply, ", \"eager\": true, \"engine\": ", engine);
}

static void mark(const order *o)
{
    if (!dc_probe.is_recording)
        dc_give_up("%s", *dc_probe.failure ? dc_probe.failure : "no recording is under way");
    fprintf(o->reply, ", \"requests\": %d", dc_probe.recorder.sequences.n_requests);
}

static void end(const order *o)
{
    mark(o);
    dc_recorder_end(&dc_probe.recorder, o->reply);
    dc_probe_reset("");
}

static void explain(const order *o)
{
    char paths[2][PATH_MAX];
    dc_side sides[2];
    const char *step = NULL, *label = NULL;
    for (int i = 0; i < 2; i++) {
        step = required(o, "step", step);
        label = required(o, "label", label);
        const char *number = strrchr(step, ' ');
        if (!number) dc_give_up("the order has a step without a number");
        resolve(paths[i], step, number - step);
        sides[i] = (dc_side){ paths[i], label, take_number(&number, 0, INT_MAX) };
    }
    dc_calls_explain(o->reply, sides);
}

static void obey(void *argument)
{
    const order *o = argument;
    if (dc_probe.unfit) dc_give_up("%s", dc_probe.unfit);
    const char *verb = required(o, "do", NULL);
    if (dc_streq(verb, "begin"))
        begin(o);
    else if (dc_streq(verb, "mark"))
        mark(o);
    else if (dc_streq(verb, "end"))
        end(o);
    else if (dc_streq(verb, "explain"))
        explain(o);
    else
        dc_give_up("the probe does not know the order '%.40s'", verb);
}

/* Returns the reply, which the caller frees; or NULL. */
static char *answer(order *o, const char *id)
{
    char *text = NULL;
    size_t size;
    if (!(o->reply = open_memstream(&text, &size))) return NULL;
    dc_put_string(o->reply, "{\"id\": ", id);
    long after_id = ftell(o->reply);
    dc_probe_lock();
    const char *error = dc_guarded(obey, o);
    if (error) {
        fseek(o->reply, after_id, SEEK_SET);
        dc_put_string(o->reply, ", \"error\": ", error);
        const char *verb = value_of(o, "do", NULL);
        if (verb && dc_is_among(verb, "begin end")) dc_probe_reset(error);
    }
    dc_probe_unlock();
    fputs("}\n", o->reply);
    fclose(o->reply);
    return text;
}

/* The caller frees the text. NULL if the file cannot be read. */
static char *read_file(const char *path)
{
    FILE *file = fopen(path, "re");
    if (!file) return NULL;
    char *text = NULL;
    bool has_text = getdelim(&text, &(size_t){ 0 }, 0, file) > 0;
    fclose(file);
    if (has_text) return text;
    free(text);
    return NULL;
}

/* By this server, or by one that had the folder before it. */
static bool is_answered(const char *id)
{
    char *reply = read_file(reply_path), start[256];
    snprintf(start, sizeof start, "{\"id\": \"%s\"", id);
    bool found = reply && dc_starts_with(reply, start);
    free(reply);
    return found;
}

static bool send_reply(const char *text)
{
    FILE *file = fopen(draft_path, "we");
    if (!file) return false;
    bool is_written = fputs(text, file) >= 0;
    return fclose(file) == 0 && is_written && rename(draft_path, reply_path) == 0;
}

/* Returns the reply to a new order, or NULL. */
static char *take_order(char *latest_id, size_t id_size)
{
    order o = { .lines = read_file(order_path) };
    for (; o.lines && o.lines[o.size]; o.size++)
        if (o.lines[o.size] == '\n') o.lines[o.size] = 0;
    const char *id = o.lines ? value_of(&o, "id", NULL) : NULL;
    char *reply = NULL;
    if (id && strncmp(id, latest_id, id_size - 1) != 0) {
        snprintf(latest_id, id_size, "%s", id);
        if (!is_answered(id)) reply = answer(&o, id);
    }
    free(o.lines);
    return reply;
}

/* A check that was killed must not leave a server recording, or pinned. */
static void end_if_abandoned(void)
{
    dc_probe_lock();
    int lock = dc_probe.is_recording ? open(lock_path, O_RDONLY | O_CLOEXEC) : -1;
    if (lock >= 0 && flock(lock, LOCK_SH | LOCK_NB) == 0) dc_probe_reset("its check has ended");
    if (lock >= 0) close(lock);
    dc_probe_unlock();
}

static void *poll_folder(void *unused)
{
    char latest_id[128] = "", *reply = NULL;
    for (long n_idle = 0;; n_idle++) {
        char *newer = take_order(latest_id, sizeof latest_id);
        if (newer) {
            free(reply);
            reply = newer;
            n_idle = 0;
        }
        if (reply && send_reply(reply)) {
            free(reply);
            reply = NULL;
        }
        if (n_idle % POLLS_TO_A_LOOK == POLLS_TO_A_LOOK - 1) end_if_abandoned();
        long ms = n_idle < POLLS_UNTIL_IDLE ? BUSY_POLL_MS : IDLE_POLL_MS;
        nanosleep(&(struct timespec){ .tv_nsec = ms * 1000000 }, NULL);
    }
    return NULL;
}

void dc_orders_listen(const char *path)
{
    snprintf(folder, sizeof folder, "%s", path);
    snprintf(order_path, sizeof order_path, "%s/order", folder);
    snprintf(reply_path, sizeof reply_path, "%s/reply", folder);
    snprintf(lock_path, sizeof lock_path, "%s/lock", folder);
    snprintf(draft_path, sizeof draft_path, "%s/reply.new", folder);

    /* The server's signals are for its own threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    if (pthread_create(&thread, NULL, poll_folder, NULL) == 0) pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}
