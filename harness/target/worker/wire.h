/* wire.h: how MPI's ranks answer the process that started mpirun. All that joins them is standard
 * output, which passes through ssh and terminals and may hold other people's messages. So bytes
 * travel as marked and numbered lines of text, and a line that is lost or cut is noticed. */
#ifndef DC_WIRE_H
#define DC_WIRE_H

#include "base/text.h"

#include <stdio.h>

/* The first two are streams, which rank 0 closes with END. */
typedef enum {
    DC_WIRE_RESULT,
    DC_WIRE_RECORDING,
    DC_WIRE_N_STREAMS,
    DC_WIRE_STEP = DC_WIRE_N_STREAMS, /* a double: the fraction that is done */
    DC_WIRE_END,
    DC_WIRE_ERROR, /* a message, from any rank */
} dc_wire_channel;

enum { DC_WIRE_PAYLOAD = 3000 }; /* so that a line is written to a pipe in one piece */

/* One end: `fd` is the sender's. */
typedef struct {
    int fd;
    long n_frames;
} dc_wire;

bool dc_wire_send(dc_wire *wire, dc_wire_channel channel, const void *bytes, size_t size);
FILE *dc_wire_open(dc_wire *wire, dc_wire_channel channel); /* sends all that is written to it */

typedef struct {
    dc_wire_channel channel;
    size_t size;
    unsigned char bytes[DC_WIRE_PAYLOAD];
} dc_frame;

/* `line` has no newline. DC_NOT_FOUND if it is somebody else's. */
dc_status dc_wire_receive(dc_frame *out, dc_wire *wire, const char *line, dc_error *err);

#endif
