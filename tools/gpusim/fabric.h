/* fabric.h: what joins the stand-in NCCL's ranks where each has a process: memory that they share,
 * so they must be on one host. */
#ifndef GPUSIM_FABRIC_H
#define GPUSIM_FABRIC_H

#include <stdbool.h>
#include <stddef.h>

enum { FABRIC_MAX_RANKS = 16, FABRIC_MAX_BYTES = 1 << 24 };

typedef struct fabric fabric;

/* Writes the name by which other processes can open it for as long as this one lives. */
bool fabric_create(char *name, size_t size);
fabric *fabric_open(const char *name); /* NULL if there is none. It stays open. */

typedef struct {
    int device, kind, dtype;
    size_t count;
    unsigned char bytes[FABRIC_MAX_BYTES];
} fabric_message;

/* Collectives are numbered from 1. A rank fills in its message for one and posts it, and can read
 * everybody's from when all have posted until it posts the next. */
fabric_message *fabric_message_of(fabric *f, int number, int rank);
void fabric_post(fabric *f, int number, int rank);
bool fabric_has_all(const fabric *f, int number, int n_ranks);

#endif
