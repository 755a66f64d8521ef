#include "tools/gpusim/fabric.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

/* No rank can be more than one collective ahead of another, so two sets of messages are enough. */
struct fabric {
    atomic_int posted[FABRIC_MAX_RANKS];
    fabric_message messages[2][FABRIC_MAX_RANKS];
};

bool fabric_create(char *name, size_t size)
{
    int fd = memfd_create("gpusim-fabric", MFD_CLOEXEC);
    snprintf(name, size, "/proc/%d/fd/%d", (int)getpid(), fd);
    return fd >= 0 && ftruncate(fd, sizeof(fabric)) == 0;
}

fabric *fabric_open(const char *name)
{
    int fd = open(name, O_RDWR | O_CLOEXEC);
    if (fd < 0) return NULL;
    fabric *f = mmap(NULL, sizeof *f, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    return f == MAP_FAILED ? NULL : f;
}

fabric_message *fabric_message_of(fabric *f, int number, int rank)
{
    return &f->messages[number % 2][rank];
}

void fabric_post(fabric *f, int number, int rank)
{
    f->posted[rank] = number;
}

bool fabric_has_all(const fabric *f, int number, int n_ranks)
{
    for (int rank = 0; rank < n_ranks; rank++)
        if (f->posted[rank] < number) return false;
    return true;
}
