/* What comes over HTTP beside the answers: a server's account of itself, and the hub's headers.
 * A thread of this process serves the input, on loopback. */
#include "engine/load/download.h"
#include "harness/target/about.h"
#include "harness/target/api.h"
#include "tools/fuzz/fuzz.h"

#include <arpa/inet.h>
#include <pthread.h>
#include <string.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static dc_text reply; /* to any request */

static void *serve(void *listener)
{
    for (int fd; (fd = accept(*(int *)listener, NULL, NULL)) >= 0; close(fd)) {
        char request[4096];
        if (read(fd, request, sizeof request) <= 0) continue;
        pthread_mutex_lock(&lock);
        send(fd, reply.bytes, reply.size, MSG_NOSIGNAL);
        pthread_mutex_unlock(&lock);
    }
    return NULL;
}

/* Returns the server's URL. */
static char *offer(const char *head, const char *bytes, size_t size)
{
    static int listener;
    static char *url;
    pthread_mutex_lock(&lock);
    reply.size = 0;
    dc_text_puts(&reply, head);
    dc_text_add(&reply, bytes, size);
    pthread_mutex_unlock(&lock);
    if (url) return url;

    struct sockaddr_in address = { AF_INET, 0, { htonl(INADDR_LOOPBACK) } };
    pthread_t thread;
    listener = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 16) ||
        getsockname(listener, (struct sockaddr *)&address, &(socklen_t){ sizeof address }) ||
        pthread_create(&thread, NULL, serve, &listener) || setenv("no_proxy", "*", 1))
        abort();
    return url = dc_format("http://127.0.0.1:%d", ntohs(address.sin_port));
}

/* The input is the body of every route: the models, the version, and Prometheus's counters. */
void fuzz_about(const char *bytes, size_t size)
{
    static json_t *apis;
    if (!apis) apis = dc_apis_load();
    dc_link link = { .launch = { .url = offer("HTTP/1.0 200 OK\r\n\r\n", bytes, size),
                                 .model = size % 2 ? (char[]){ "m" } : NULL,
                                 .request_timeout = 10,
                                 .max_reply_mib = 1 } };
    link.http = dc_http_new(&link.launch, NULL);
    const dc_watch watch = { 0 };
    char *kind = dc_about_kind(&link, &watch);
    link.api = json_object_get(apis, kind ? kind : "vllm");
    json_decref(dc_about_models(&link, &watch));
    json_decref(dc_about_server(&link, &watch));
    dc_about_cache(&link, &watch);
    free(kind);
    dc_http_free(link.http);
}

/* The input is the whole reply. Only a redirect to a path is followed, so it stays on loopback. */
void fuzz_hub(const char *bytes, size_t size)
{
    if (memmem(bytes, size, "429", 3)) return; /* after which it would sleep */
    dc_download_head(&(dc_remote_file){ 0 }, offer("", bytes, size), NULL, &ignored);
}
