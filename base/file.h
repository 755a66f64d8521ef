/* file.h: files and paths. Errors name the file; one that does not exist is DC_NOT_FOUND. */
#ifndef DC_FILE_H
#define DC_FILE_H

#include "base/text.h"

#include <stdint.h>
#include <stdio.h>
#include <time.h>

/* What a write to a file, or another file in its place, would change. Times are since 1970. */
typedef struct {
    uint64_t device, inode;
    struct timespec modified, changed;
    struct timespec seen; /* when these were read */
} dc_file_stamp;

typedef struct {
    const unsigned char *bytes; /* NULL for an empty file */
    size_t size;
    dc_file_stamp stamp;
} dc_mapping;

/* Appends the file to `out`; one of more than `max_size` bytes is an error. */
dc_status dc_file_read(dc_text *out, const char *path, size_t max_size, dc_error *err);

/* Readers see the old content or the new, never a part. Makes missing folders. */
dc_status dc_file_write(const char *path, const void *bytes, size_t size, dc_error *err);
dc_status dc_file_write_in(const char *folder, const char *name, const void *bytes, size_t size,
                           dc_error *err);

/* The same, piece by piece: write to `file` between the two calls. It borrows `path`. */
typedef struct {
    FILE *file;
    const char *path;
    char *draft_path;
} dc_draft;

dc_status dc_draft_begin(dc_draft *out, const char *path, dc_error *err);
dc_status dc_draft_commit(dc_draft *draft, dc_error *err);

dc_status dc_file_map(dc_mapping *out, const char *path, dc_error *err);
dc_status dc_file_map_fd(dc_mapping *out, int fd, const char *name, dc_error *err);
void dc_file_drop_pages(const dc_mapping *mapping); /* they come back when they are read */
void dc_file_unmap(dc_mapping *mapping);            /* accepts a zeroed one */

/* A file in TMPDIR that has no name, so nothing is left behind however the process ends. */
dc_status dc_file_scratch(int *fd, dc_error *err);

/* A new folder in TMPDIR, for files that need names. Removing it frees the path, which may be NULL.
 */
dc_status dc_path_make_scratch(char **folder, dc_error *err);
void dc_path_remove_scratch(char *folder);

bool dc_fd_write(int fd, const void *bytes, size_t size); /* all of it, or false with errno */

bool dc_path_exists(const char *path);
bool dc_path_is_same(const char *a, const char *b); /* once links are followed */
bool dc_path_is_folder(const char *path);
/* Appends the paths of the entries whose names end in `suffix`, in order, but no hidden ones. */
dc_status dc_path_list(dc_strings *out, const char *folder, const char *suffix, dc_error *err);
dc_status dc_path_make_folders(const char *folder, dc_error *err);

/* The caller frees these. */
DC_NONNULL char *dc_path_folder(const char *path); /* "." for a bare name */
DC_NONNULL char *dc_path_stem(const char *path);   /* without folder and extension */
DC_NONNULL char *dc_path_resolve(const char *folder, const char *path); /* expands ~/ too */
DC_NONNULL char *dc_path_absolute(const char *path); /* as it is, if it does not exist */

#endif
