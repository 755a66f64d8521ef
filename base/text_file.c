#include "base/text_file.h"

#include "base/file.h"

#include <iconv.h>
#include <stdint.h>
#include <string.h>

static bool convert_from_utf16(dc_text *text)
{
    size_t in_left = text->size, out_left = 2 * text->size;
    dc_text converted = { dc_alloc(out_left + 1, 1), 0, out_left + 1 };
    char *in = text->bytes, *end = converted.bytes;
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    bool is_open = (intptr_t)converter != -1;
    bool is_whole = is_open && iconv(converter, &in, &in_left, &end, &out_left) != (size_t)-1;
    if (is_open) iconv_close(converter);
    converted.size = end - converted.bytes;
    free(text->bytes);
    *text = converted;
    return is_whole;
}

dc_status dc_text_file_read(dc_text *out, const char *path, size_t max_size, dc_error *err)
{
    static const char bom[] = "\xef\xbb\xbf";
    DC_TRY(dc_file_read(out, path, max_size, err));
    bool is_utf16 =
        dc_starts_with(out->bytes, "\xff\xfe") || dc_starts_with(out->bytes, "\xfe\xff");
    if (is_utf16 && !convert_from_utf16(out))
        return dc_fail(err, "%s: cannot read it as UTF-16; save it as UTF-8", path);
    if (dc_starts_with(out->bytes, bom)) {
        out->size -= strlen(bom);
        memmove(out->bytes, out->bytes + strlen(bom), out->size + 1);
    }
    size_t n_valid = strnlen(out->bytes, dc_utf8_valid_prefix(out->bytes, out->size));
    if (n_valid == out->size) return DC_OK;
    int line = 1;
    for (size_t i = 0; i < n_valid; i++)
        line += out->bytes[i] == '\n';
    return dc_fail(err, "%s:%d: this is not UTF-8 text; save the file as UTF-8", path, line);
}
