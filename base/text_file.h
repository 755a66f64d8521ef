/* text_file.h: the one place where a file that a person or an editor saved becomes UTF-8. */
#ifndef DC_TEXT_FILE_H
#define DC_TEXT_FILE_H

#include "base/text.h"

enum { DC_MAX_TEXT_FILE = 256 << 20 };

/* Fills the empty `out` from UTF-8, with or without a BOM, or from UTF-16 with one. Line endings
 * stay as they are. A NUL is an error, so the text is one C string. */
dc_status dc_text_file_read(dc_text *out, const char *path, size_t max_size, dc_error *err);

#endif
