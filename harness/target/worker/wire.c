/* A line is MARK, the channel, the frame's number, its size and its bytes in base64. */
#include "harness/target/worker/wire.h"

#include "base/file.h"

#include <openssl/evp.h>
#include <string.h>

#define MARK "@detcheck"

static size_t encoded_size(size_t size)
{
    return DC_CEIL_DIV(size, 3) * 4;
}

static bool send_frame(dc_wire *wire, dc_wire_channel channel, const void *bytes, size_t size)
{
    char line[DC_WIRE_PAYLOAD / 3 * 4 + 64];
    int n = snprintf(line, sizeof line, MARK " %d %ld %zu ", channel, wire->n_frames++, size);
    n += EVP_EncodeBlock((unsigned char *)line + n, bytes, (int)size);
    line[n++] = '\n';
    return dc_fd_write(wire->fd, line, n);
}

bool dc_wire_send(dc_wire *wire, dc_wire_channel channel, const void *bytes, size_t size)
{
    const char *at = bytes;
    for (; size > DC_WIRE_PAYLOAD; at += DC_WIRE_PAYLOAD, size -= DC_WIRE_PAYLOAD)
        if (!send_frame(wire, channel, at, DC_WIRE_PAYLOAD)) return false;
    return send_frame(wire, channel, at, size);
}

typedef struct {
    dc_wire *wire;
    dc_wire_channel channel;
} stream;

static ssize_t write_stream(void *cookie, const char *bytes, size_t size)
{
    const stream *s = cookie;
    return dc_wire_send(s->wire, s->channel, bytes, size) ? (ssize_t)size : 0;
}

static int close_stream(void *cookie)
{
    free(cookie);
    return 0;
}

FILE *dc_wire_open(dc_wire *wire, dc_wire_channel channel)
{
    return fopencookie(dc_memdup(&(stream){ wire, channel }, 1, sizeof(stream)), "w",
                       (cookie_io_functions_t){ .write = write_stream, .close = close_stream });
}

dc_status dc_wire_receive(dc_frame *out, dc_wire *wire, const char *line, dc_error *err)
{
    char *at = strstr(line, MARK " ");
    if (!at) return DC_NOT_FOUND;
    unsigned long channel = strtoul(at + strlen(MARK), &at, 10);
    long number = strtol(at, &at, 10);
    out->channel = (dc_wire_channel)channel;
    out->size = strtoul(at, &at, 10);
    at += *at == ' ';
    size_t length = strcspn(at, "\r");
    bool is_in_turn = channel == DC_WIRE_ERROR || number == wire->n_frames++;
    if (is_in_turn && channel <= DC_WIRE_ERROR && out->size <= DC_WIRE_PAYLOAD &&
        length == encoded_size(out->size) &&
        EVP_DecodeBlock(out->bytes, (const unsigned char *)at, (int)length) >= 0)
        return DC_OK;
    return dc_fail(err, "the ranks' answer was damaged on its way; mpirun must pass their standard "
                        "output on as it is");
}
