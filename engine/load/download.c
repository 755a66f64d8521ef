#include "engine/load/download.h"

#include "base/curl.h"
#include "base/digest.h"
#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum { MAX_REDIRECTS = 5, MAX_TRIES = 4, MAX_WAIT_S = 60, MAX_TEXT_SIZE = 1 << 25 };

typedef struct {
    CURL *curl;
    struct curl_slist *headers;
    char cause[CURL_ERROR_SIZE];
} request;

static long timeout_from(const char *variable)
{
    const char *value = getenv(variable);
    long seconds = value ? strtol(value, NULL, 10) : 0;
    return seconds > 0 ? DC_MIN(seconds, 3600) : 10;
}

static void request_start(request *r, const char *url, const char *token)
{
    *r = (request){ 0 };
    r->headers = curl_slist_append(NULL, "Accept-Encoding: identity");
    if (token) {
        char *line = dc_format("Authorization: Bearer %s", token);
        r->headers = curl_slist_append(r->headers, line);
        free(line);
    }
    r->curl = dc_curl_new(url, r->headers, r->cause);
}

static dc_status request_finish(request *r, dc_error *err)
{
    CURLcode code = curl_easy_perform(r->curl);
    dc_status st = code == CURLE_OK
                       ? DC_OK
                       : dc_fail(err, "%s", *r->cause ? r->cause : curl_easy_strerror(code));
    curl_easy_cleanup(r->curl);
    curl_slist_free_all(r->headers);
    return st;
}

typedef struct {
    dc_remote_file file;
    bool has_linked_etag, has_linked_size;
    char location[2048];
    long wait_s;
} head_reply;

/* The value of a header line, without quotes, if the line has this name. */
static const char *value_of(char *line, const char *name)
{
    size_t n = strlen(name);
    if (strncasecmp(line, name, n) != 0 || line[n] != ':') return NULL;
    char *value = line + n + 1 + strspn(line + n + 1, " ");
    if (dc_starts_with(value, "W/")) value += 2;
    if (*value == '"') value[strcspn(value + 1, "\"") + 1] = '\0';
    return value + (*value == '"');
}

static size_t read_header(char *bytes, size_t size, size_t count, void *context)
{
    head_reply *reply = context;
    dc_remote_file *file = &reply->file;
    char *line = dc_strndup(bytes, size * count);
    line[strcspn(line, "\r\n")] = '\0';
    const char *value = strchr(line, ' ');
    if (value && dc_starts_with(line, "HTTP/"))
        *reply = (head_reply){ .file.status = strtol(value, NULL, 10), .file.size = -1 };
    if ((value = value_of(line, "x-repo-commit")))
        snprintf(file->commit, sizeof file->commit, "%s", value);
    if ((value = value_of(line, "x-error-code")))
        snprintf(file->error_code, sizeof file->error_code, "%s", value);
    if ((value = value_of(line, "location")))
        snprintf(reply->location, sizeof reply->location, "%s", value);
    if ((value = value_of(line, "retry-after"))) reply->wait_s = strtol(value, NULL, 10);
    if ((value = value_of(line, "ratelimit")) && (value = strstr(value, "t=")))
        reply->wait_s = strtol(value + 2, NULL, 10);

    if ((value = value_of(line, "x-linked-etag"))) reply->has_linked_etag = true;
    if (value || (!reply->has_linked_etag && (value = value_of(line, "etag"))))
        snprintf(file->etag, sizeof file->etag, "%s", value);
    if ((value = value_of(line, "x-linked-size"))) reply->has_linked_size = true;
    if (value || (!reply->has_linked_size && file->status == 200 &&
                  (value = value_of(line, "content-length"))))
        file->size = strtoll(value, NULL, 10);
    free(line);
    return size * count;
}

static dc_status head_once(head_reply *reply, const char *url, const char *token, dc_error *err)
{
    request r;
    request_start(&r, url, token);
    curl_easy_setopt(r.curl, CURLOPT_NOBODY, 1L);
    curl_easy_setopt(r.curl, CURLOPT_TIMEOUT, timeout_from("HF_HUB_ETAG_TIMEOUT"));
    curl_easy_setopt(r.curl, CURLOPT_HEADERFUNCTION, read_header);
    curl_easy_setopt(r.curl, CURLOPT_HEADERDATA, reply);
    return request_finish(&r, err);
}

/* A redirect to a path is a renamed repository, and is followed. One to a URL is the CDN. */
dc_status dc_download_head(dc_remote_file *out, const char *url, const char *token, dc_error *err)
{
    const char *host = strstr(url, "://");
    int origin_size = host ? (int)(host + 3 - url) + (int)strcspn(host + 3, "/") : 0;
    char *next = dc_strdup(url);
    head_reply reply = { 0 };
    dc_status st = DC_OK;
    for (int n_redirects = 0, n_tries = 1; (st = head_once(&reply, next, token, err)) == DC_OK;) {
        bool moved =
            reply.file.status / 100 == 3 && reply.location[0] == '/' && reply.location[1] != '/';
        if (moved && n_redirects++ < MAX_REDIRECTS) {
            free(next);
            next = dc_format("%.*s%s", origin_size, url, reply.location);
        } else if (reply.file.status == 429 && n_tries++ < MAX_TRIES &&
                   reply.wait_s <= MAX_WAIT_S) {
            sleep((unsigned)DC_MAX(reply.wait_s, 1));
        } else {
            break;
        }
    }
    *out = reply.file;
    free(next);
    return st;
}

static size_t add_to_text(char *bytes, size_t size, size_t count, void *text)
{
    dc_text_add(text, bytes, size * count);
    return ((dc_text *)text)->size <= MAX_TEXT_SIZE ? size * count : 0;
}

dc_status dc_download_text(dc_text *out, dc_remote_file *remote, const char *url, const char *token,
                           dc_error *err)
{
    request r;
    head_reply reply = { 0 };
    request_start(&r, url, token);
    curl_easy_setopt(r.curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(r.curl, CURLOPT_MAXREDIRS, (long)MAX_REDIRECTS);
    curl_easy_setopt(r.curl, CURLOPT_TIMEOUT, timeout_from("HF_HUB_ETAG_TIMEOUT"));
    curl_easy_setopt(r.curl, CURLOPT_HEADERFUNCTION, read_header);
    curl_easy_setopt(r.curl, CURLOPT_HEADERDATA, &reply);
    curl_easy_setopt(r.curl, CURLOPT_WRITEFUNCTION, add_to_text);
    curl_easy_setopt(r.curl, CURLOPT_WRITEDATA, out);
    dc_status st = request_finish(&r, err);
    *remote = reply.file;
    return st;
}

typedef struct {
    CURL *curl;
    int fd, write_errno;
    long long size, expected;
    bool started;
    char *label;
    const dc_progress *progress;
} transfer;

static size_t append(char *bytes, size_t size, size_t count, void *context)
{
    transfer *t = context;
    long status = 0;
    curl_easy_getinfo(t->curl, CURLINFO_RESPONSE_CODE, &status);
    bool starts_over = !t->started && status != 206; /* the server ignored our Range */
    if (starts_over) t->size = 0;
    t->started = true;
    t->size += (long long)(size * count);
    if (t->size > t->expected) return 0;
    if ((starts_over && ftruncate(t->fd, 0) != 0) || !dc_fd_write(t->fd, bytes, size * count)) {
        t->write_errno = errno;
        return 0;
    }
    dc_progress_show(t->progress, t->label, (double)t->size / (double)t->expected);
    return size * count;
}

static dc_status get_the_rest(transfer *t, const char *url, const char *token, dc_error *err)
{
    request r;
    char range[32];
    request_start(&r, url, token);
    snprintf(range, sizeof range, "%lld-", t->size);
    if (t->size) curl_easy_setopt(r.curl, CURLOPT_RANGE, range);
    curl_easy_setopt(r.curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(r.curl, CURLOPT_MAXREDIRS, (long)MAX_REDIRECTS);
    curl_easy_setopt(r.curl, CURLOPT_FAILONERROR, 1L);
    curl_easy_setopt(r.curl, CURLOPT_CONNECTTIMEOUT, timeout_from("HF_HUB_DOWNLOAD_TIMEOUT"));
    curl_easy_setopt(r.curl, CURLOPT_LOW_SPEED_TIME, timeout_from("HF_HUB_DOWNLOAD_TIMEOUT"));
    curl_easy_setopt(r.curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(r.curl, CURLOPT_WRITEFUNCTION, append);
    curl_easy_setopt(r.curl, CURLOPT_WRITEDATA, t);
    t->curl = r.curl;
    t->started = false;
    return request_finish(&r, err);
}

/* A large file's etag is its SHA-256; a small one's is its name in git. */
static dc_status verify(const char *path, const char *etag, dc_error *err)
{
    dc_mapping file;
    DC_TRY(dc_file_map(&file, path, err));
    bool from_git = strlen(etag) == 40;
    dc_digest *digest = from_git ? dc_digest_sha1() : dc_digest_sha256();
    char prefix[32];
    if (from_git)
        dc_digest_add(digest, prefix, snprintf(prefix, sizeof prefix, "blob %zu", file.size) + 1);
    dc_digest_add(digest, file.bytes, file.size);
    dc_hash hash = dc_digest_finish(digest);
    dc_file_unmap(&file);
    return dc_streq(hash.hex, etag) ? DC_OK
                                    : dc_fail(err, "its checksum is %s, not %s", hash.hex, etag);
}

dc_status dc_download_file(const char *path, const char *url, const char *token,
                           const dc_remote_file *remote, const dc_progress *progress, dc_error *err)
{
    char *partial = dc_format("%s.incomplete", path);
    transfer t = { .expected = remote->size < 0 ? LLONG_MAX : remote->size, .progress = progress };
    const char *name = strrchr(url, '/') + 1;
    t.label = remote->size < 0
                  ? dc_format("downloading %s", name)
                  : dc_format("downloading %s (%.0f MB)", name, (double)remote->size / 1e6);
    t.fd = open(partial, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (t.fd < 0) t.write_errno = errno;

    dc_status st = DC_ERROR;
    for (int n_tries = 0; st != DC_OK && n_tries < MAX_TRIES && !t.write_errno; n_tries++) {
        if (remote->size < 0 && ftruncate(t.fd, 0) != 0) t.write_errno = errno; /* cannot resume */
        t.size = lseek(t.fd, 0, SEEK_END);
        if (t.size < t.expected && get_the_rest(&t, url, token, err) != DC_OK) continue;
        st = verify(partial, remote->etag, err);
        if (st != DC_OK && ftruncate(t.fd, 0) != 0) t.write_errno = errno;
    }
    dc_progress_show(progress, NULL, 1);
    if (st == DC_OK && (fsync(t.fd) != 0 || rename(partial, path) != 0)) t.write_errno = errno;
    if (t.write_errno)
        st = dc_fail(err, "%s: cannot write: %s", partial, strerror(t.write_errno));
    else if (st != DC_OK)
        st = dc_fail(err, "%s: the download failed %d times: %s", url, MAX_TRIES, err->message);
    if (t.fd >= 0) close(t.fd);
    free(t.label);
    free(partial);
    return st;
}
