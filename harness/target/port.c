#include "harness/target/port.h"

#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/un.h>
#include <unistd.h>

/* An abstract socket's name leaves no file, and belongs to the network namespace, as ports do. */
static bool take(int *claim, const char *name, size_t size)
{
    struct sockaddr_un address = { AF_UNIX };
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "detcheck %.*s", (int)size, name);
    *claim = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (*claim < 0 || bind(*claim, (struct sockaddr *)&address, sizeof address) == 0 ||
        errno != EADDRINUSE)
        return true;
    close(*claim);
    *claim = -1;
    return false;
}

bool dc_claim_host_of(int *claim, const char *url)
{
    const char *host = strstr(url, "//") + 2;
    return take(claim, host, strcspn(host, "/?"));
}

static int unbound_port(void)
{
    struct sockaddr_in address = { AF_INET, 0, { htonl(INADDR_LOOPBACK) } };
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (bind(fd, (struct sockaddr *)&address, sizeof address) == 0)
        getsockname(fd, (struct sockaddr *)&address, &(socklen_t){ sizeof address });
    close(fd);
    return ntohs(address.sin_port);
}

int dc_free_port(int *claim)
{
    for (;;) {
        char name[8];
        int port = unbound_port(), size = snprintf(name, sizeof name, "%d", port);
        if (take(claim, name, (size_t)size) || !port) return port;
    }
}
