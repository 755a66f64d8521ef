/* escape.h: keeps any bytes from being anything but text in a document. Control characters, bidi
 * overrides and what is not UTF-8 are spelled out, as they are for a terminal. */
#ifndef DC_ESCAPE_H
#define DC_ESCAPE_H

#include "base/text.h"

typedef void dc_escape(dc_text *out, const char *bytes, size_t size, bool is_block);

/* HTML and XML 1.0, in content or a quoted attribute. A block keeps its line breaks. */
dc_escape dc_escape_markup;

/* GitHub's Markdown, anywhere but at the start of a line. A block is one line of indented code. */
dc_escape dc_escape_markdown;

/* A file's name as a relative URL. The caller frees it. */
DC_NONNULL char *dc_escape_url(const char *name);

#endif
