#include "base/text_file.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <iconv.h>
#include <stdint.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

/* Deflate's own limit is about 1,030 to 1. Real text stays under 10, and padded arrays under 100.
 */
enum { BLOCK = 1 << 16, MAX_EXPANSION = 200, FREE_EXPANSION = 64 << 20 };

static const char bom[] = "\xef\xbb\xbf";

static bool is_utf16(const char *bytes)
{
    return dc_starts_with(bytes, "\xff\xfe") || dc_starts_with(bytes, "\xfe\xff");
}

static dc_status fail_to_read(const char *path, dc_error *err)
{
    int cause = errno;
    dc_error_set(err, "%s: cannot read: %s", path, strerror(cause));
    return cause == ENOENT ? DC_NOT_FOUND : DC_ERROR;
}

static dc_status check_size(const dc_text_reader *r, size_t size, dc_error *err)
{
    return size <= r->max_size
               ? DC_OK
               : dc_fail(err, "%s: larger than the limit of %zu MiB", r->path, r->max_size >> 20);
}

dc_status dc_text_reader_open_fd(dc_text_reader *out, int fd, const char *name, size_t max_size,
                                 dc_error *err)
{
    struct stat info;
    *out = (dc_text_reader){ .path = name, .max_size = max_size };
    if (fd < 0 || fstat(fd, &info) != 0 || !(out->file = gzdopen(fd, "rb"))) {
        dc_status st = fail_to_read(name, err);
        if (fd >= 0) close(fd);
        return st;
    }
    out->block = (dc_text){ dc_alloc(BLOCK + 1, 1), 0, BLOCK + 1 };
    return check_size(out, info.st_size, err);
}

void dc_text_reader_close(dc_text_reader *r)
{
    if (r->file) gzclose(r->file);
    free(r->block.bytes);
}

/* It is empty at the end. */
static dc_status read_block(dc_text_reader *r, dc_error *err)
{
    int n = gzread(r->file, r->block.bytes, BLOCK), cause;
    gzerror(r->file, &cause);
    if (cause == Z_ERRNO) return fail_to_read(r->path, err);
    if (cause != Z_OK)
        return dc_fail(err, "%s: its gzip data is %s", r->path,
                       cause == Z_BUF_ERROR ? "cut short" : "damaged");
    r->block.bytes[n] = '\0';
    r->block.size = n;
    r->n_used = 0;
    r->size += n;
    if (!gzdirect(r->file) && r->size > FREE_EXPANSION &&
        r->size / MAX_EXPANSION > (size_t)gzoffset(r->file))
        return dc_fail(err, "%s: it expands to over %d times its size; unpack it, if that is right",
                       r->path, MAX_EXPANSION);
    return check_size(r, r->size, err);
}

dc_status dc_text_reader_line(dc_text *out, dc_text_reader *r, size_t max_line, dc_error *err)
{
    out->size = 0;
    dc_text_add(out, "", 0);
    r->line += r->line < INT32_MAX;
    for (const char *end = NULL; !end;) {
        bool is_start = r->size == 0;
        if (r->n_used == r->block.size) DC_TRY(read_block(r, err));
        if (r->block.size == 0) break;
        if (is_start && is_utf16(r->block.bytes))
            return dc_fail(err, "%s: this is UTF-16; save the file as UTF-8", r->path);
        if (is_start && dc_starts_with(r->block.bytes, bom)) r->n_used = strlen(bom);
        const char *start = r->block.bytes + r->n_used;
        end = memchr(start, '\n', r->block.size - r->n_used);
        size_t size = end ? (size_t)(end + 1 - start) : r->block.size - r->n_used;
        if (out->size + size > max_line)
            return dc_fail(err, "%s:%d: this line is longer than the limit of %zu MiB", r->path,
                           r->line, max_line >> 20);
        dc_text_add(out, start, size);
        r->n_used += size;
    }
    return DC_OK;
}

char *dc_text_file_kind(const char *path)
{
    char *name = dc_strdup(basename(path));
    for (char *c = name; *c; c++)
        *c = (char)tolower((unsigned char)*c);
    if (dc_ends_with(name, ".gz")) name[strlen(name) - strlen(".gz")] = '\0';
    const char *dot = strrchr(name, '.');
    char *kind = dc_strdup(dot ? dot + 1 : "");
    free(name);
    return kind;
}

static dc_status read_whole(dc_text *out, const char *path, size_t max_size, dc_error *err)
{
    dc_text_reader r;
    dc_status st =
        dc_text_reader_open_fd(&r, open(path, O_RDONLY | O_CLOEXEC), path, max_size, err);
    while (st == DC_OK && (st = read_block(&r, err)) == DC_OK) {
        dc_text_add(out, r.block.bytes, r.block.size);
        if (r.block.size == 0) break;
    }
    dc_text_reader_close(&r);
    return st;
}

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
    DC_TRY(read_whole(out, path, max_size, err));
    if (is_utf16(out->bytes) && !convert_from_utf16(out))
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
