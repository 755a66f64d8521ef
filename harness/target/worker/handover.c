#include "harness/target/worker/handover.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>

enum { FILES_SIZE = DC_N_JOB_FILES * sizeof(int) };

typedef struct {
    struct msghdr header;
    struct iovec data;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(FILES_SIZE)];
} message;

static void lay_out(message *out, dc_handover *handover)
{
    *out = (message){ .header = { .msg_iov = &out->data,
                                  .msg_iovlen = 1,
                                  .msg_control = out->control,
                                  .msg_controllen = sizeof out->control },
                      .data = { &handover->stays, sizeof handover->stays } };
}

bool dc_handover_send(int socket, dc_handover handover)
{
    message m;
    lay_out(&m, &handover);
    struct cmsghdr *files = (struct cmsghdr *)m.control;
    files->cmsg_level = SOL_SOCKET;
    files->cmsg_type = SCM_RIGHTS;
    files->cmsg_len = CMSG_LEN(FILES_SIZE);
    memcpy(CMSG_DATA(files), handover.files, FILES_SIZE);
    return sendmsg(socket, &m.header, MSG_NOSIGNAL) > 0;
}

bool dc_handover_receive(dc_handover *out, int socket)
{
    message m;
    lay_out(&m, out);
    ssize_t size;
    do
        size = recvmsg(socket, &m.header, MSG_CMSG_CLOEXEC);
    while (size < 0 && errno == EINTR);
    const struct cmsghdr *files = size > 0 ? CMSG_FIRSTHDR(&m.header) : NULL;
    if (!files || files->cmsg_len != CMSG_LEN(FILES_SIZE)) return false;
    memcpy(out->files, CMSG_DATA(files), FILES_SIZE);
    return true;
}
