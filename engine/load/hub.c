#include "engine/load/hub.h"

#include "engine/load/checkpoint.h"
#include "engine/load/download.h"
#include "engine/load/tokenizer/tokenizer.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <strings.h>
#include <sys/file.h>
#include <unistd.h>

#define WORD "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_."

typedef struct {
    const char *id, *revision, *endpoint;
    const char *name;   /* org/name */
    const char *token;  /* or NULL */
    const char *folder; /* CACHE/models--org--name */
    const char *locks;
    const char *commit;
    const dc_progress *progress;
    dc_strings strings; /* owns the above */
} repository;

static char *keep(repository *repo, char *string)
{
    DC_PUSH(repo->strings, string);
    return string;
}

bool dc_hub_is_id(const char *text)
{
    size_t org = strspn(text, WORD);
    if (!org || text[0] == '.' || text[org] != '/' || strstr(text, "..")) return false;
    const char *name = text + org + 1, *rest = name + strspn(name, WORD);
    if (rest == name) return false;
    return !*rest || (*rest == '@' && rest[1] && !rest[1 + strspn(rest + 1, WORD "/+")]);
}

static bool is_hex(const char *text, size_t size)
{
    return strlen(text) == size && strspn(text, "0123456789abcdef") == size;
}

static const char *variable(const char *name, const char *fallback)
{
    const char *value = getenv(name);
    return value && *value ? value : fallback;
}

static bool is_offline(void)
{
    const char *value = variable("HF_HUB_OFFLINE", variable("TRANSFORMERS_OFFLINE", ""));
    return !strcmp(value, "1") || !strcasecmp(value, "on") || !strcasecmp(value, "yes") ||
           !strcasecmp(value, "true");
}

/* The first word of a small file; NULL if there is none. */
static const char *read_word(repository *repo, const char *path)
{
    dc_text text = { 0 };
    dc_error ignored;
    dc_file_read(&text, path, 1 << 20, &ignored);
    char *word = keep(repo, dc_text_take(&text));
    word[strcspn(word, " \r\n")] = '\0';
    return *word ? word : NULL;
}

static void locate(repository *repo)
{
    const char *at = strchr(repo->id, '@'), *slash = strchr(repo->id, '/');
    repo->name = keep(repo, dc_strndup(repo->id, strcspn(repo->id, "@")));
    repo->revision = at ? at + 1 : "main";
    char *endpoint = keep(repo, dc_strdup(variable("HF_ENDPOINT", "https://huggingface.co")));
    if (dc_ends_with(endpoint, "/")) endpoint[strlen(endpoint) - 1] = '\0';
    repo->endpoint = endpoint;

    const char *home =
        keep(repo, dc_format("%s/huggingface", variable("XDG_CACHE_HOME", "~/.cache")));
    home = keep(repo, dc_path_resolve(".", variable("HF_HOME", home)));
    const char *cache = variable("HUGGINGFACE_HUB_CACHE", keep(repo, dc_format("%s/hub", home)));
    cache = keep(repo, dc_path_resolve(".", variable("HF_HUB_CACHE", cache)));
    int org_size = (int)(slash - repo->id);
    const char *entry =
        keep(repo, dc_format("models--%.*s--%s", org_size, repo->name, repo->name + org_size + 1));
    repo->folder = keep(repo, dc_format("%s/%s", cache, entry));
    repo->locks = keep(repo, dc_format("%s/.locks/%s", cache, entry));

    const char *saved =
        read_word(repo, variable("HF_TOKEN_PATH", keep(repo, dc_format("%s/token", home))));
    repo->token = variable("HF_TOKEN", variable("HUGGING_FACE_HUB_TOKEN", saved));
}

static void add_encoded(dc_text *url, const char *part)
{
    for (; *part; part++)
        dc_text_printf(url, strchr(WORD, *part) ? "%c" : "%%%02X", (unsigned char)*part);
}

static const char *url_of(repository *repo, const char *revision, const char *file)
{
    dc_text url = { 0 };
    dc_text_printf(&url, "%s/%s/resolve/", repo->endpoint, repo->name);
    add_encoded(&url, revision);
    dc_text_puts(&url, "/");
    add_encoded(&url, file);
    return keep(repo, dc_text_take(&url));
}

/* `part` is "snapshots" or ".no_exist". */
static const char *cached(repository *repo, const char *part, const char *file)
{
    return keep(repo, dc_format("%s/%s/%s/%s", repo->folder, part, repo->commit, file));
}

static dc_status refuse(const repository *repo, const dc_remote_file *remote, const char *file,
                        dc_error *err)
{
    if (dc_streq(remote->error_code, "GatedRepo"))
        return dc_fail(err, "%s is gated: accept its terms on the hub and set HF_TOKEN",
                       repo->name);
    if (dc_streq(remote->error_code, "RevisionNotFound"))
        return dc_fail(err, "%s has no revision '%s'", repo->name, repo->revision);
    if (dc_streq(remote->error_code, "RepoNotFound") || remote->status == 401)
        return dc_fail(err, "the hub has no model %s, or it is private and needs HF_TOKEN",
                       repo->name);
    return dc_fail(err, "the hub answers %ld for %s of %s", remote->status, file, repo->id);
}

/* Under the lock that huggingface_hub takes, so that two programs never write one blob. */
static dc_status fetch_blob(repository *repo, const char *url, const dc_remote_file *remote,
                            dc_error *err)
{
    const char *blobs = keep(repo, dc_format("%s/blobs", repo->folder));
    const char *blob = keep(repo, dc_format("%s/%s", blobs, remote->etag));
    const char *lock_path = keep(repo, dc_format("%s/%s.lock", repo->locks, remote->etag));
    DC_TRY(dc_path_make_folders(blobs, err));
    DC_TRY(dc_path_make_folders(repo->locks, err));
    int lock = open(lock_path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    dc_status st = DC_OK;
    if (lock >= 0 && flock(lock, LOCK_EX | LOCK_NB) != 0)
        dc_progress_say(repo->progress,
                        keep(repo, dc_format("waiting for another process that downloads %s",
                                             strrchr(url, '/') + 1)));
    if (lock < 0 || flock(lock, LOCK_EX) != 0)
        st = dc_fail(err, "%s: cannot lock: %s", lock_path, strerror(errno));
    else if (!dc_path_exists(blob))
        st = dc_download_file(blob, url, repo->token, remote, repo->progress, err);
    if (lock >= 0) close(lock);
    return st;
}

/* DC_NOT_FOUND if the commit has no such file. */
static dc_status fetch_file(repository *repo, const char *file, dc_error *err)
{
    const char *link = cached(repo, "snapshots", file), *absence = cached(repo, ".no_exist", file);
    const char *url = url_of(repo, repo->commit, file);
    if (dc_path_exists(link)) return DC_OK;
    dc_remote_file remote = { .status = 404 };
    if (!dc_path_exists(absence) && dc_download_head(&remote, url, repo->token, err) != DC_OK)
        return dc_fail(err, "%s: %s", url, err->message);
    if (remote.status == 404) {
        if (dc_streq(remote.error_code, "EntryNotFound"))
            dc_file_write(absence, "", 0, err); /* saves a request; the cache may be read-only */
        dc_error_set(err, "%s has no %s", repo->id, file);
        return DC_NOT_FOUND;
    }
    if (remote.status >= 400) return refuse(repo, &remote, file, err);
    if (!is_hex(remote.etag, 40) && !is_hex(remote.etag, 64))
        return dc_fail(err, "%s: the reply has no checksum to verify the file by", url);

    DC_TRY(fetch_blob(repo, url, &remote, err));
    DC_TRY(dc_path_make_folders(cached(repo, "snapshots", ""), err));
    if (!dc_path_exists(link)) unlink(link); /* a link whose blob was deleted */
    if (symlink(keep(repo, dc_format("../../blobs/%s", remote.etag)), link) != 0 && errno != EEXIST)
        return dc_fail(err, "%s: cannot link: %s", link, strerror(errno));
    return DC_OK;
}

static dc_status fetch_snapshot(repository *repo, dc_error *err)
{
    static const char *const optional[] = { "generation_config.json", "tokenizer.json",
                                            "tokenizer_config.json", "chat_template.jinja" };
    static const char index[] = "model.safetensors.index.json";
    DC_TRY(fetch_file(repo, "config.json", err));
    for (int i = 0; i < DC_COUNT(optional); i++)
        if (fetch_file(repo, optional[i], err) == DC_ERROR) return DC_ERROR;
    if (!dc_path_exists(cached(repo, "snapshots", "tokenizer.json")) &&
        fetch_file(repo, DC_QWEN_RANKS, err) == DC_ERROR)
        return DC_ERROR;
    dc_status st = fetch_file(repo, "model.safetensors", err);
    if (st != DC_NOT_FOUND) return st;
    st = fetch_file(repo, index, err);
    if (st == DC_NOT_FOUND)
        return dc_fail(err, "%s has no weights in safetensors format", repo->id);

    dc_strings shards = { 0 };
    if (st == DC_OK) st = dc_checkpoint_shard_names(&shards, cached(repo, "snapshots", index), err);
    for (int i = 0; i < shards.n && st == DC_OK; i++)
        st = fetch_file(repo, shards.at[i], err);
    dc_strings_free(&shards);
    return st;
}

static dc_status find_commit_and_fetch(repository *repo, dc_strings *notes, dc_error *err)
{
    const char *ref = keep(repo, dc_format("%s/refs/%s", repo->folder, repo->revision));
    bool pinned = is_hex(repo->revision, 40);
    const char *known = pinned ? repo->revision : read_word(repo, ref);
    repo->commit = known;
    bool is_cached =
        known && is_hex(known, 40) && dc_path_exists(cached(repo, "snapshots", "config.json"));
    if (is_offline())
        return is_cached ? DC_OK
                         : dc_fail(err, "%s is not in %s, and HF_HUB_OFFLINE forbids a download",
                                   repo->id, repo->folder);

    dc_remote_file remote;
    dc_status st =
        dc_download_head(&remote, url_of(repo, repo->revision, "config.json"), repo->token, err);
    if (st == DC_OK && (remote.status >= 500 || remote.status == 429))
        st = refuse(repo, &remote, "config.json", err);
    if (st != DC_OK && !is_cached)
        return dc_fail(err, "cannot reach %s for %s: %s", repo->endpoint, repo->id, err->message);
    if (st != DC_OK) {
        DC_PUSH(*notes,
                dc_format("the hub could not be reached (%s), so %s is the cached commit %.12s",
                          err->message, repo->id, known));
        return DC_OK;
    }
    if (remote.status >= 400) return refuse(repo, &remote, "config.json", err);
    if (!is_hex(remote.commit, 40))
        return dc_fail(err, "%s does not answer like a Hugging Face hub", repo->endpoint);

    repo->commit = keep(repo, dc_strdup(remote.commit));
    DC_TRY(fetch_snapshot(repo, err));
    /* The ref moves last, so that it never leads to half a snapshot. */
    return pinned || dc_streq(known, repo->commit) ? DC_OK
                                                   : dc_file_write(ref, repo->commit, 40, err);
}

dc_status dc_hub_fetch(char **folder, dc_strings *notes, const char *id,
                       const dc_progress *progress, dc_error *err)
{
    repository repo = { .id = id, .progress = progress };
    locate(&repo);
    dc_status st = find_commit_and_fetch(&repo, notes, err);
    *folder = st == DC_OK ? dc_format("%s/snapshots/%s", repo.folder, repo.commit) : NULL;
    dc_strings_free(&repo.strings);
    return st == DC_OK ? DC_OK : DC_ERROR;
}
