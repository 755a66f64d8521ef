#include "probes/llama_server/sources.h"

#include "probes/llama_server/guard.h"

#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct source {
    struct source *older;
    const void *tensor;
    size_t size;
    int fd; /* shared with the older ones of the same file */
    ino_t inode;
    off_t offset;
} source;

static source *newest;

/* The file stays open, in case another takes its name. */
static int open_once(const char *path, ino_t inode)
{
    for (const source *s = newest; s; s = s->older)
        if (s->inode == inode) return s->fd;
    return open(path, O_RDONLY | O_CLOEXEC);
}

/* A line of the list of mappings has: start-end permissions offset device inode path. */
static void find_in_mappings(source *s, uintptr_t address)
{
    FILE *mappings = fopen("/proc/self/maps", "re");
    if (!mappings) return;
    char *line = NULL;
    for (size_t room = 0; getline(&line, &room, mappings) > 0;) {
        unsigned long long start, end, offset, inode;
        int path = 0;
        sscanf(line, "%llx-%llx r--%*c %llx %*s %llu %n", &start, &end, &offset, &inode, &path);
        if (!path || !inode || address < start || address + s->size > end) continue;
        line[strcspn(line, "\n")] = 0;
        s->fd = open_once(line + path, inode);
        s->inode = inode;
        s->offset = offset + address - start;
        break;
    }
    free(line);
    fclose(mappings);
}

void dc_source_note(const void *tensor, const void *bytes, size_t size)
{
    source *s = malloc(sizeof *s);
    if (!s) return;
    *s = (source){ newest, tensor, size, .fd = -1 };
    find_in_mappings(s, (uintptr_t)bytes);
    if (s->fd >= 0)
        newest = s;
    else
        free(s);
}

void dc_sources_forget(void)
{
    for (source *s; (s = newest); free(s)) {
        newest = s->older;
        bool is_shared = false;
        for (const source *other = newest; other; other = other->older)
            is_shared |= other->fd == s->fd;
        if (!is_shared) close(s->fd);
    }
}

static const source *source_of(const void *tensor)
{
    const source *s = newest;
    while (s && s->tensor != tensor)
        s = s->older;
    return s;
}

bool dc_source_is_known(const void *tensor, size_t size)
{
    const source *s = source_of(tensor);
    return s && s->size == size;
}

void dc_source_read(void *out, const void *tensor, size_t offset, size_t size)
{
    const source *s = source_of(tensor);
    if (!s || pread(s->fd, out, size, s->offset + offset) != (ssize_t)size)
        dc_give_up("the probe cannot read a weight from the model's file");
}
