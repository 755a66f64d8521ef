#include "engine/load/hub.h"

#include "engine/load/checkpoint.h"
#include "engine/load/download.h"
#include "engine/load/gguf/file.h"
#include "engine/load/tokenizer/tokenizer.h"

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
    const char *gguf;   /* the path of the file that is wanted, or NULL for a checkpoint's folder */
    const char *tag;    /* by which to choose that file, or NULL */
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

static bool is_gguf_path(const char *path, size_t size)
{
    size_t n = strlen(".gguf");
    return size > n && strspn(path, WORD "/+") >= size && !memcmp(path + size - n, ".gguf", n) &&
           path[0] != '/' && !strstr(path, "..") && !strstr(path, "//") && !strstr(path, "./");
}

bool dc_hub_is_id(const char *text)
{
    size_t org = strspn(text, WORD);
    if (!org || text[0] == '.' || text[org] != '/' || strstr(text, "..")) return false;
    const char *name = text + org + 1, *rest = name + strspn(name, WORD);
    if (rest == name) return false;
    size_t size = strcspn(rest, "@");
    if (!size && is_gguf_path(name, rest - name)) return false; /* a file in a folder */
    bool has_tag = *rest == ':' && size > 1 && strspn(rest + 1, WORD) == size - 1;
    if (has_tag || (*rest == '/' && is_gguf_path(rest + 1, size - 1))) rest += size;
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
    const char *rest = slash + 1 + strspn(slash + 1, WORD);
    repo->name = keep(repo, dc_strndup(repo->id, rest - repo->id));
    if (*rest == '/') repo->gguf = keep(repo, dc_strndup(rest + 1, strcspn(rest + 1, "@")));
    if (*rest == ':') repo->tag = keep(repo, dc_strndup(rest + 1, strcspn(rest + 1, "@")));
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

static void add_encoded(dc_text *url, const char *part, const char *plain)
{
    for (; *part; part++)
        dc_text_printf(url, strchr(plain, *part) ? "%c" : "%%%02X", (unsigned char)*part);
}

static const char *url_of(repository *repo, const char *revision, const char *file)
{
    dc_text url = { 0 };
    dc_text_printf(&url, "%s/%s/resolve/", repo->endpoint, repo->name);
    add_encoded(&url, revision, WORD);
    dc_text_puts(&url, "/");
    add_encoded(&url, file, WORD "/");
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
    if (dc_streq(remote->error_code, "EntryNotFound"))
        return dc_fail(
            err, "%s has no %s%s", repo->name, file,
            repo->gguf ? "" : "; of a repository of GGUF files, name one, as in org/name:Q4_K_M");
    return dc_fail(err, "the hub answers %ld for %s of %s", remote->status, file, repo->id);
}

static dc_status refuse_offline(const repository *repo, dc_error *err)
{
    return dc_fail(err, "%s is not in %s, and HF_HUB_OFFLINE forbids a download", repo->id,
                   repo->folder);
}

static bool is_passing_failure(const dc_remote_file *remote)
{
    return remote->status >= 500 || remote->status == 429;
}

static dc_status fail_to_reach(const repository *repo, dc_error *err)
{
    return dc_fail(err, "cannot reach %s for %s: %s", repo->endpoint, repo->id, err->message);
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
    DC_TRY(dc_path_make_folders(keep(repo, dc_path_folder(link)), err));
    const char *target = keep(repo, dc_format("../../blobs/%s", remote.etag));
    for (const char *slash = file; (slash = strchr(slash, '/')); slash++)
        target = keep(repo, dc_format("../%s", target));
    if (!dc_path_exists(link)) unlink(link); /* a link whose blob was deleted */
    if (symlink(target, link) != 0 && errno != EEXIST)
        return dc_fail(err, "%s: cannot link: %s", link, strerror(errno));
    return DC_OK;
}

/* Of a checkpoint's folder, after its config.json. */
static dc_status fetch_the_rest(repository *repo, dc_error *err)
{
    static const char *const optional[] = { "generation_config.json", "tokenizer_config.json",
                                            "chat_template.jinja" };
    static const char index[] = "model.safetensors.index.json";
    for (int i = 0; i < DC_COUNT(optional); i++)
        if (fetch_file(repo, optional[i], err) == DC_ERROR) return DC_ERROR;
    dc_status st = DC_NOT_FOUND;
    for (const char *const *name = dc_tokenizer_files; *name && st == DC_NOT_FOUND; name++)
        st = fetch_file(repo, *name, err);
    if (st == DC_ERROR) return st;
    st = fetch_file(repo, "model.safetensors", err);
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

/* The files that show a snapshot to be there: config.json, or all of the GGUF model's. */
static dc_strings needed_files(const repository *repo)
{
    dc_strings files = { 0 };
    dc_gguf_split_names(&files, repo->gguf ? repo->gguf : "config.json");
    return files;
}

static const char *ref_of(repository *repo)
{
    return keep(repo, dc_format("%s/refs/%s", repo->folder, repo->revision));
}

/* The commit that the revision had when it was last fetched, or NULL. */
static const char *known_commit(repository *repo)
{
    const char *commit =
        is_hex(repo->revision, 40) ? repo->revision : read_word(repo, ref_of(repo));
    return commit && is_hex(commit, 40) ? commit : NULL;
}

static dc_status list_at_hub(dc_strings *out, dc_remote_file *remote, repository *repo,
                             dc_error *err)
{
    dc_text url = { 0 }, text = { 0 };
    dc_text_printf(&url, "%s/api/models/%s/revision/", repo->endpoint, repo->name);
    add_encoded(&url, repo->revision, WORD);
    dc_status st = dc_download_text(&text, remote, url.bytes, repo->token, err);
    json_t *answer = text.size ? json_loadb(text.bytes, text.size, 0, NULL) : NULL, *file;
    if (st == DC_OK && remote->status >= 400) st = refuse(repo, remote, "the list of files", err);
    if (st == DC_OK && !dc_json_at(answer, "siblings"))
        st = dc_fail(err, "%s does not list files like a Hugging Face hub", repo->endpoint);
    size_t i;
    json_array_foreach (dc_json_at(answer, "siblings"), i, file)
        DC_PUSH(*out, dc_strdup(dc_json_string(file, "rfilename")));
    json_decref(answer);
    free(text.bytes);
    free(url.bytes);
    return st;
}

/* A repository has its GGUF files at the top, or one folder down. */
static void list_in_cache(dc_strings *out, repository *repo)
{
    dc_error ignored;
    dc_strings paths = { 0 };
    const char *snapshot = cached(repo, "snapshots", "");
    dc_path_list(&paths, snapshot, "", &ignored);
    for (int i = 0, n_at_top = paths.n; i < n_at_top; i++)
        dc_path_list(&paths, paths.at[i], "", &ignored);
    for (int i = 0; i < paths.n; i++) {
        const char *name = paths.at[i] + strlen(snapshot);
        DC_PUSH(*out, dc_strdup(name + strspn(name, "/")));
    }
    dc_strings_free(&paths);
}

/* The name of a model's first or only file, without what numbers it and without ".gguf". The caller
 * frees it. NULL for any other file, such as a vision tower's. */
static char *stem_of_model(const char *path)
{
    if (!is_gguf_path(path, strlen(path)) || strstr(path, "mmproj")) return NULL;
    dc_strings files = { 0 };
    dc_gguf_split_names(&files, path);
    size_t size = strlen(path) - strlen(files.n > 1 ? "-00001-of-00002.gguf" : ".gguf");
    char *stem = dc_streq(files.at[0], path) ? dc_strndup(path, size) : NULL;
    dc_strings_free(&files);
    return stem;
}

static bool ends_with_tag(const char *stem, const char *tag)
{
    ptrdiff_t at = (ptrdiff_t)strlen(stem) - (ptrdiff_t)strlen(tag);
    return at >= 0 && !strcasecmp(stem + at, tag) && (at == 0 || strchr("-_./", stem[at - 1]));
}

static dc_status choose_among(repository *repo, const dc_strings *files, dc_error *err)
{
    dc_text all = { 0 }, fitting = { 0 };
    int n_fitting = 0;
    for (int i = 0; i < files->n; i++) {
        char *stem = stem_of_model(files->at[i]);
        if (stem) dc_text_printf(&all, "%s%s", all.size ? ", " : "", files->at[i]);
        if (stem && ends_with_tag(stem, repo->tag)) {
            dc_text_printf(&fitting, "%s%s", n_fitting++ ? ", " : "", files->at[i]);
            repo->gguf = keep(repo, dc_strdup(files->at[i]));
        }
        free(stem);
    }
    keep(repo, all.bytes);
    keep(repo, fitting.bytes);
    if (n_fitting > 1)
        return dc_fail(err, "%s fits several files; name one as %s/FILE: %s", repo->id, repo->name,
                       fitting.bytes);
    return n_fitting ? DC_OK
                     : dc_fail(err, "%s has no GGUF file for %s; it has %s", repo->name, repo->tag,
                               all.size ? all.bytes : "none");
}

/* Where the hub does not answer, the cache may. The step after this one then says so. */
static dc_status choose_by_tag(repository *repo, dc_error *err)
{
    dc_strings files = { 0 };
    dc_remote_file remote = { 0 };
    dc_status st =
        is_offline() ? refuse_offline(repo, err) : list_at_hub(&files, &remote, repo, err);
    if (st == DC_OK) {
        st = choose_among(repo, &files, err);
    } else if (!remote.status || is_passing_failure(&remote)) {
        if (!is_offline()) fail_to_reach(repo, err);
        if ((repo->commit = known_commit(repo))) list_in_cache(&files, repo);
        if (choose_among(repo, &files, &(dc_error){ "" }) == DC_OK) st = DC_OK;
    }
    dc_strings_free(&files);
    return st;
}

static dc_status find_commit_and_fetch(repository *repo, const dc_strings *files, dc_strings *notes,
                                       dc_error *err)
{
    const char *known = repo->commit = known_commit(repo), *first = files->at[0];
    bool is_cached = known;
    for (int i = 0; is_cached && i < files->n; i++)
        is_cached = dc_path_exists(cached(repo, "snapshots", files->at[i]));
    if (is_offline()) return is_cached ? DC_OK : refuse_offline(repo, err);

    dc_remote_file remote;
    dc_status st = dc_download_head(&remote, url_of(repo, repo->revision, first), repo->token, err);
    if (st == DC_OK && is_passing_failure(&remote)) st = refuse(repo, &remote, first, err);
    if (st != DC_OK && !is_cached) return fail_to_reach(repo, err);
    if (st != DC_OK) {
        DC_PUSH(*notes,
                dc_format("the hub could not be reached (%s), so %s is the cached commit %.12s",
                          err->message, repo->id, known));
        return DC_OK;
    }
    if (remote.status >= 400) return refuse(repo, &remote, first, err);
    if (!is_hex(remote.commit, 40))
        return dc_fail(err, "%s does not answer like a Hugging Face hub", repo->endpoint);

    repo->commit = keep(repo, dc_strdup(remote.commit));
    for (int i = 0; i < files->n; i++)
        DC_TRY(fetch_file(repo, files->at[i], err));
    if (!repo->gguf) DC_TRY(fetch_the_rest(repo, err));
    /* The ref moves last, so that it never leads to half a snapshot. */
    if (is_hex(repo->revision, 40) || dc_streq(known, repo->commit)) return DC_OK;
    return dc_file_write(ref_of(repo), repo->commit, 40, err);
}

dc_status dc_hub_fetch(char **source, dc_strings *notes, const char *id,
                       const dc_progress *progress, dc_error *err)
{
    repository repo = { .id = id, .progress = progress };
    locate(&repo);
    dc_status st = repo.tag ? choose_by_tag(&repo, err) : DC_OK;
    dc_strings files = needed_files(&repo);
    if (st == DC_OK) st = find_commit_and_fetch(&repo, &files, notes, err);
    *source = st != DC_OK ? NULL
              : repo.gguf ? dc_strdup(cached(&repo, "snapshots", files.at[0]))
                          : dc_format("%s/snapshots/%s", repo.folder, repo.commit);
    dc_strings_free(&files);
    dc_strings_free(&repo.strings);
    return st == DC_OK ? DC_OK : DC_ERROR;
}
