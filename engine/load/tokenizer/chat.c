#include "engine/load/tokenizer/chat.h"

#include "base/embed.h"
#include "base/file.h"
#include "base/process.h"
#include "engine/load/gguf/vocabulary.h"

#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

DC_EMBED(dc_chat_script, "engine/load/tokenizer/chat.py");

struct dc_chat {
    dc_process python;
    FILE *socket; /* read through stdio, and written with send, which raises no SIGPIPE */
};

static json_t *read_answer(dc_chat *chat)
{
    char *line = NULL;
    ssize_t size = getline(&line, &(size_t){ 0 }, chat->socket);
    json_t *answer = size > 0 ? json_loadb(line, size, JSON_ALLOW_NUL, NULL) : NULL;
    free(line);
    return answer;
}

/* A failure shows when the answer does not come. */
static void send_line(const dc_chat *chat, const json_t *json)
{
    char *dumped = json_dumps(json, JSON_COMPACT), *line = dc_format("%s\n", dumped);
    ssize_t n = 0;
    for (size_t at = 0, size = strlen(line); at < size && n >= 0; at += n)
        n = send(fileno(chat->socket), line + at, size - at, MSG_NOSIGNAL);
    free(line);
    free(dumped);
}

/* It runs in the root, because Python would import modules from the working directory. */
static dc_chat *start_with(char *python)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) return NULL;
    dc_chat *chat = dc_alloc(1, sizeof *chat);
    dc_program program = { .argv = (char *[]){ python, "-c", (char *)dc_chat_script, NULL },
                           .folder = "/",
                           .n_fds = 3,
                           .fds = { ends[1], ends[1], DC_DEV_NULL } };
    dc_process_start(&chat->python, &program, &(dc_error){ "" }); /* or no greeting comes */
    close(ends[1]);
    chat->socket = fdopen(ends[0], "r");
    json_t *greeting = read_answer(chat);
    json_decref(greeting);
    if (greeting) return chat;
    dc_chat_stop(chat);
    return NULL;
}

/* A path need not be UTF-8, so it goes as a list of its bytes. */
static json_t *describe_source(const dc_checkpoint *c)
{
    if (dc_checkpoint_is_builtin(c)) return json_object();
    if (c->is_gguf) return json_pack("{so}", "config", dc_gguf_chat_config(c->files.at));
    char *folder = dc_path_absolute(c->source);
    json_t *bytes = json_array();
    for (const char *at = folder; *at; at++)
        json_array_append_new(bytes, json_integer((unsigned char)*at));
    free(folder);
    return json_pack("{so}", "folder", bytes);
}

dc_status dc_chat_start(dc_chat **out, const dc_checkpoint *checkpoint, dc_error *err)
{
    const char *chosen = getenv("DETCHECK_PYTHON");
    char *here = dc_path_absolute("."); /* the link itself stays, since a venv is known by it */
    char *python = chosen && strchr(chosen, '/') ? dc_path_resolve(here, chosen)
                                                 : dc_strdup(chosen ? chosen : "python3");
    *out = start_with(python);
    free(python);
    free(here);
    if (!*out && !chosen) *out = start_with("/usr/bin/python3");
    if (!*out)
        return dc_fail(err, "chat templates need Python 3.10 with Jinja2: install "
                            "python3-jinja2, or set DETCHECK_PYTHON");
    json_t *source = describe_source(checkpoint);
    send_line(*out, source);
    json_decref(source);
    return DC_OK;
}

void dc_chat_stop(dc_chat *chat)
{
    if (!chat) return;
    fclose(chat->socket);
    dc_process_stop(&chat->python);
    free(chat);
}

dc_status dc_chat_render(dc_text *out, json_t *unused, dc_chat *chat, const json_t *request,
                         dc_error *err)
{
    send_line(chat, request);
    json_t *answer = read_answer(chat), *text = dc_json_at(answer, "text");
    dc_status st =
        text ? DC_OK
        : answer
            ? dc_fail(err, "the chat template failed: %s", dc_json_string(answer, "error"))
            : dc_fail(err,
                      "the chat template did not finish: it ran for 5 s, or Python was killed");
    dc_text_add(out, json_string_value(text), json_string_length(text));
    size_t i;
    const json_t *name;
    json_array_foreach (dc_json_at(answer, "unused"), i, name)
        if (json_is_string(name)) dc_json_add_line(unused, "%s", json_string_value(name));
    json_decref(answer);
    return st;
}
