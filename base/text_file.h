/* text_file.h: the one place where a file that a person or a program saved becomes text. Any of
 * them may be gzipped. */
#ifndef DC_TEXT_FILE_H
#define DC_TEXT_FILE_H

#include "base/text.h"

enum { DC_MAX_TEXT_FILE = 256 << 20 };

/* Fills the empty `out` from UTF-8, with or without a BOM, or from UTF-16 with one. Line endings
 * stay as they are. A NUL is an error, so the text is one C string. */
dc_status dc_text_file_read(dc_text *out, const char *path, size_t max_size, dc_error *err);

/* A file of any length, line by line. It is not converted from UTF-16, nor checked to be UTF-8. */
typedef struct {
    struct gzFile_s *file;
    const char *path; /* borrowed */
    size_t max_size, size;
    int line;      /* the number of the latest */
    dc_text block; /* the latest that was read, */
    size_t n_used; /* and how much of it has been handed out */
} dc_text_reader;

/* Close `out` whether or not this succeeds. It takes `fd` over, which may be the -1 of a failed
 * open. */
dc_status dc_text_reader_open_fd(dc_text_reader *out, int fd, const char *name, size_t max_size,
                                 dc_error *err);
void dc_text_reader_close(dc_text_reader *reader);

/* Replaces `out` by the next line, with its line feed. It is empty at the end of the file. */
dc_status dc_text_reader_line(dc_text *out, dc_text_reader *reader, size_t max_line, dc_error *err);

/* The last extension of a path, or the one before .gz, in lower case and without the dot. The
 * caller frees it. */
DC_NONNULL char *dc_text_file_kind(const char *path);

#endif
