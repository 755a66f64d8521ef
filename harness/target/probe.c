#include "harness/target/probe.h"

#include "base/clock.h"
#include "base/embed.h"
#include "base/file.h"
#include "harness/target/api.h"
#include "harness/target/python.h"
#include "harness/target/reply.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

DC_EMBED(dc_llama_probe, DC_LLAMA_PROBE);

#define LIBRARY "llama-server-probe.so"

enum { SECONDS_TO_BEGIN = 10 };

/* A folder on PYTHONPATH with these in it counts as an installed package. */
static const char *const plugin_files[][2] = {
    { "detcheck_probe-0.dist-info/METADATA",
      "Metadata-Version: 2.1\nName: detcheck-probe\nVersion: 0\n" },
    { "detcheck_probe-0.dist-info/entry_points.txt",
      "[vllm.general_plugins]\ndetcheck = detcheck_probe.served:in_vllm_plugin\n"
      "[sglang.srt.plugins]\ndetcheck = detcheck_probe.served:in_sglang_plugin\n" },
};

void dc_probe_release(dc_probe *p)
{
    if (!p->folder) return;
    dc_strings kept = { 0 };
    dc_path_list(&kept, p->folder, ".calls", &(dc_error){ "" });
    for (int i = 0; i < kept.n; i++)
        unlink(kept.at[i]);
    dc_strings_free(&kept);
    close(p->lock);
    if (p->is_scratch)
        dc_path_remove_scratch(p->folder);
    else
        free(p->folder);
    free(p->recording);
    json_decref(p->begun);
}

/* The lock also tells a probe that we are still there. */
static dc_status take_folder(dc_probe *p, const char *shared, dc_error *err)
{
    char *folder = NULL;
    DC_TRY(shared ? dc_path_make_folders(shared, err) : dc_path_make_scratch(&folder, err));
    if (shared) folder = dc_path_absolute(shared);
    char *path = dc_path_resolve(folder, "lock");
    int lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    dc_status st =
        lock >= 0 && flock(lock, LOCK_EX | LOCK_NB) == 0
            ? DC_OK
            : dc_fail(err, "%s: %s", path,
                      errno == EWOULDBLOCK ? "another check is using this probe" : strerror(errno));
    free(path);
    if (st == DC_OK) *p = (dc_probe){ folder, !shared, lock };
    if (st != DC_OK && lock >= 0) close(lock);
    if (st != DC_OK) free(folder);
    return st;
}

static dc_status unpack(dc_probe *p, const dc_scenario *scenario, dc_error *err)
{
    DC_TRY(take_folder(p, scenario->probe_folder, err));
    for (int i = 0; i < DC_COUNT(plugin_files); i++)
        DC_TRY(dc_file_write_in(p->folder, plugin_files[i][0], plugin_files[i][1],
                                strlen(plugin_files[i][1]), err));
    DC_TRY(dc_file_write_in(p->folder, LIBRARY, dc_llama_probe, DC_SIZE_OF(dc_llama_probe), err));
    return dc_python_unpack(p->folder, err);
}

/* As the server would get it; or NULL. */
static const char *variable_of(const dc_launch *launch, const char *name)
{
    size_t n = strlen(name);
    for (int i = 0; i < launch->env.n; i++)
        if (!strncmp(launch->env.at[i], name, n) && launch->env.at[i][n] == '=')
            return launch->env.at[i] + n + 1;
    return launch->start.n ? getenv(name) : NULL;
}

static json_t *variables_for(const dc_probe *p, const dc_launch *launch, const json_t *kind)
{
    const char *path = dc_json_string(kind, "path"), *filter = dc_json_string(kind, "filter"),
               *before = variable_of(launch, path), *allowed = variable_of(launch, filter);
    json_t *list = json_array();
    dc_json_add_line(list, "DETCHECK_PROBE=%s", p->folder);
    dc_json_add_line(list, "%s=%s%s%s%s", path, p->folder,
                     dc_streq(path, "LD_PRELOAD") ? "/" LIBRARY : "", before && *before ? ":" : "",
                     before ? before : "");
    if (*filter && allowed) dc_json_add_line(list, "%s=detcheck,%s", filter, allowed);
    return list;
}

static char *joined(const json_t *words)
{
    dc_text line = { 0 };
    for (size_t i = 0; i < json_array_size(words); i++)
        dc_text_add_shell_word(&line, json_string_value(json_array_get(words, i)));
    return dc_text_take(&line);
}

static dc_status fail_for_silence(dc_probe *p, const dc_link *link, dc_error *err)
{
    json_t *variables = variables_for(p, &link->launch, dc_json_at(link->api, "probe"));
    char *line = joined(variables);
    dc_error_set(err,
                 link->launch.start.n
                     ? "the probe does not answer, so the server has not loaded it. It was started "
                       "with %s; for a container, name a shared folder in server.probe, and pass "
                       "those on. Tested with %s"
                     : "the probe does not answer. Start the server with these variables, and with "
                       "the folder's path as the server sees it: %s. Tested with %s",
                 line, dc_json_string(link->api, "probe.tested"));
    free(line);
    json_decref(variables);
    p->is_absent = !p->begun;
    return DC_ERROR;
}

/* NULL if there is none. An error may quote a path, or part of a name, that is not UTF-8. */
static json_t *read_reply(const char *path)
{
    dc_mapping file;
    if (dc_file_map(&file, path, &(dc_error){ "" }) != DC_OK) return NULL;
    json_t *reply = dc_reply_parse((const char *)file.bytes, file.size, NULL);
    dc_file_unmap(&file);
    return reply;
}

/* Frees `lines`. The caller owns *reply, which is NULL after a failure. */
static dc_status order(json_t **reply, dc_probe *p, const dc_link *link, char *lines, int seconds,
                       const dc_watch *watch, dc_error *err)
{
    char *id = dc_format("%016llx-%d", link->nonce, ++p->n_orders),
         *text = dc_format("id %s\n%s", id, lines), *path = dc_path_resolve(p->folder, "reply");
    dc_status st = dc_file_write_in(p->folder, "order", text, strlen(text), err);
    *reply = NULL;
    for (double end = dc_seconds() + seconds; st == DC_OK; poll(NULL, 0, 3)) {
        json_decref(*reply);
        *reply = read_reply(path);
        if (dc_streq(dc_json_string(*reply, "id"), id)) break;
        st = dc_seconds() > end ? fail_for_silence(p, link, err) : dc_watch_check(watch, err);
    }
    if (st == DC_OK && dc_json_at(*reply, "error"))
        st = dc_fail(err, "the probe says: %s", dc_json_string(*reply, "error"));
    json_object_del(*reply, "id");
    if (st != DC_OK) json_decref(*reply);
    if (st != DC_OK) *reply = NULL;
    free(path);
    free(text);
    free(id);
    free(lines);
    return st;
}

static dc_status begin(dc_probe *p, dc_link *link, const dc_job *job, const dc_watch *watch,
                       dc_error *err)
{
    const dc_torch_settings *precision = &job->settings.torch;
    free(p->recording);
    p->recording = dc_format("recording-%016llx-%d", link->nonce, p->n_orders);
    dc_text text = { 0 };
    dc_text_printf(&text, "do begin\nrecording %s\nlimit %lld\n", p->recording,
                   (long long)link->launch.max_recording_mib << 20);
    if (precision->widen) dc_text_puts(&text, "pin all\n");
    for (int i = 0; i < precision->pin.n; i++)
        dc_text_printf(&text, "pin %.*s\n", (int)strcspn(precision->pin.at[i], "\n"),
                       precision->pin.at[i]);
    if (job->focus) dc_text_printf(&text, "focus %s\n", job->focus);
    if (job->capture.scope == DC_CAPTURE_ALL) dc_text_puts(&text, "capture all\n");
    if (job->capture.scope == DC_CAPTURE_STREAM) {
        dc_text_printf(&text, "capture %d", job->capture.stride);
        for (int i = 0; i < job->captured.n; i++)
            dc_text_printf(&text, " %d", job->captured.at[i]);
        dc_text_puts(&text, "\n");
    }
    json_t *reply;
    DC_TRY(order(&reply, p, link, dc_text_take(&text), p->is_absent ? 0 : SECONDS_TO_BEGIN, watch,
                 err));
    json_decref(p->begun);
    p->begun = reply;
    return DC_OK;
}

/* What the job adds to the launch as it is written. */
static dc_status plan_additions(json_t **out, dc_probe *p, const dc_link *link, const dc_job *job,
                                dc_error *err)
{
    dc_probing probing = job->settings.probing;
    dc_launch written;
    json_t *api = NULL;
    dc_status st = dc_launch_read(&written, link->scenario, &job->settings.vars, NULL, err);
    if (st == DC_OK) st = dc_api_load(&api, written.api, err);
    if (st == DC_OK && !p->folder) st = unpack(p, link->scenario, err);
    const json_t *kind = dc_json_at(api, "probe");
    const char *flags = probing == DC_WITHOUT_GRAPHS                     ? "without_graphs"
                        : probing == DC_PROBED_EAGERLY && p->needs_flags ? "eager"
                                                                         : "";
    if (st == DC_OK && written.start.n)
        *out = json_pack("{so sO*}", "env", variables_for(p, &written, kind), "flags",
                         dc_json_at(kind, flags));
    json_decref(api);
    dc_launch_release(&written);
    return st;
}

dc_status dc_probe_raise(dc_probe *p, dc_link *link, const dc_job *job, bool fresh,
                         const dc_watch *watch, dc_error *err)
{
    json_t *additions = NULL;
    if (job->settings.probing) DC_TRY(plan_additions(&additions, p, link, job, err));
    DC_TRY(dc_link_raise(link, &job->settings.vars, additions, fresh, watch, err));
    if (!job->settings.probing) return DC_OK;
    DC_TRY(begin(p, link, job, watch, err));
    if (job->settings.probing != DC_PROBED_EAGERLY || dc_json_bool(p->begun, "eager")) return DC_OK;
    if (link->launch.start.n && !p->needs_flags) {
        p->needs_flags = true;
        return dc_probe_raise(p, link, job, true, watch, err);
    }
    char *flags = joined(dc_json_at(link->api, "probe.eager"));
    dc_error_set(err, "compiled code or graphs hide the server's modules; start it with %s", flags);
    free(flags);
    return DC_ERROR;
}

dc_status dc_probe_mark(int *out, dc_probe *p, dc_link *link, const dc_watch *watch, dc_error *err)
{
    json_t *reply;
    DC_TRY(
        order(&reply, p, link, dc_strdup("do mark\n"), link->launch.request_timeout, watch, err));
    *out = dc_json_int(reply, "requests");
    json_decref(reply);
    return DC_OK;
}

dc_status dc_probe_end(dc_recording **out, json_t **report, dc_probe *p, dc_link *link,
                       const dc_watch *watch, dc_error *err)
{
    char *path = dc_path_resolve(p->folder, p->recording);
    dc_status st =
        order(report, p, link, dc_strdup("do end\n"), link->launch.request_timeout, watch, err);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    *out = NULL;
    if (st == DC_OK) st = dc_recording_open(out, fd, err);
    if (fd >= 0) close(fd);
    unlink(path);
    free(path);
    json_object_update(*report, p->begun);
    dc_json_extend(*report,
                   json_pack("{ss sb sO*}", "recording", p->recording, "can_keep_compiling",
                             dc_json_at(link->api, "probe.without_graphs") != NULL, "added_flags",
                             dc_json_at(link->additions, "flags")));
    free(p->recording);
    p->recording = NULL;
    return st;
}

void dc_probe_add_notes(json_t *outcome, const json_t *report, const dc_pins *pins)
{
    json_t *notes = dc_json_at(outcome, "notes");
    const json_t *used = dc_json_at(report, "pin");
    if (!dc_json_bool(report, "eager"))
        dc_json_add_line(
            notes,
            "the server runs compiled code or graphs, so its probe records only logits and tokens");
    if (dc_json_at(report, "added_flags"))
        json_object_set_new(outcome, "switched_off",
                            json_string("compilation and graphs, for the probe"));
    for (int i = 0; i < pins->n; i++) {
        size_t at = 0;
        while (at < json_array_size(used) &&
               !dc_streq(json_string_value(json_array_get(used, at)), pins->at[i]))
            at++;
        if (at == json_array_size(used))
            dc_json_add_line(notes, "the pin %s had no effect in some run", pins->at[i]);
    }
}

void dc_probe_abandon(dc_probe *p)
{
    if (!p->recording) return;
    char *text = dc_format("id after-%s\ndo end\n", p->recording),
         *path = dc_path_resolve(p->folder, p->recording);
    dc_file_write_in(p->folder, "order", text, strlen(text), &(dc_error){ "" });
    unlink(path);
    free(path);
    free(text);
}

json_t *dc_probe_explain(dc_probe *p, dc_link *link, const dc_question *q, const dc_watch *watch)
{
    dc_text text = { 0 };
    dc_text_puts(&text, "do explain\n");
    for (int side = 0; side < 2; side++) {
        dc_text_printf(&text, "step %s %d\nlabel ",
                       dc_json_string(q->replays[side]->json, "probe.recording"), q->steps[side]);
        dc_text_add_visible(&text, q->labels[side], strlen(q->labels[side]));
        dc_text_puts(&text, "\n");
    }
    json_t *reply;
    order(&reply, p, link, dc_text_take(&text), link->launch.request_timeout, watch,
          &(dc_error){ "" });
    return reply;
}
