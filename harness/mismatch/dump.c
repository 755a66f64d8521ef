#include "harness/mismatch/dump.h"

#include "base/embed.h"
#include "base/file.h"
#include "base/process.h"
#include "base/text_file.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

DC_EMBED(dc_dump_script, "harness/mismatch/dump.py");

#define MAX_FILE ((size_t)4 << 30)
enum { MAX_LINE = 64 << 20, MAX_TOKENS = 100000000, MAX_ROLLOUTS = 5000000 };

typedef struct {
    const dc_dump *dump;
    dc_rollouts *out;
    dc_json_line line;
    long long n_tokens;
} reading;

static dc_status add_row(reading *r, const json_t *row, int number, dc_error *err)
{
    DC_PUSH(*r->out, (dc_rollout){ .line = number });
    dc_rollout *added = &r->out->at[r->out->n - 1];
    DC_TRY(dc_row_read(added, row, &r->line, r->dump->fields, r->dump->side, err));
    for (int side = 0; side < 2; side++)
        if (!added->logprobs[side] != !r->out->at[0].logprobs[side])
            return dc_fail(err, "the %s's logprobs are in only one of this row and the first",
                           dc_side_names[side]);
    if (r->dump->trims) dc_rollout_trim(added);
    r->n_tokens += DC_MAX(added->n, added->tokens.n);
    if (r->n_tokens > MAX_TOKENS || r->out->n > MAX_ROLLOUTS)
        return dc_fail(err, "a file can hold %d tokens and %d rollouts; split it", MAX_TOKENS,
                       MAX_ROLLOUTS);
    return DC_OK;
}

/* json.dump of a list of rows gives one line too. */
static dc_status add_line(reading *r, const dc_text *text, int number, dc_error *err)
{
    if (strspn(text->bytes, " \t\r\n") == text->size) return DC_OK;
    DC_TRY(dc_json_line_parse(&r->line, text, err));
    const json_t *json = r->line.json;
    if (!json_is_array(json)) return add_row(r, json, number, err);
    for (size_t i = 0; i < json_array_size(json); i++)
        if (add_row(r, json_array_get(json, i), (int)i + 1, err) != DC_OK)
            return dc_fail(err, "row %zu: %s", i + 1, err->message);
    return DC_OK;
}

/* With an indent, json.dump spreads that list over all lines, and they are read as one. */
static dc_status read_line(dc_text *out, dc_text_reader *reader, dc_error *err)
{
    DC_TRY(dc_text_reader_line(out, reader, MAX_LINE, err));
    if (reader->line > 1 || !out->size || out->bytes[0] != '[' || strchr(out->bytes, ']'))
        return DC_OK;
    dc_text next = { 0 };
    dc_status st;
    while ((st = dc_text_reader_line(&next, reader, MAX_LINE, err)) == DC_OK && next.size &&
           out->size <= MAX_LINE)
        dc_text_add(out, next.bytes, next.size);
    if (st == DC_OK && next.size)
        st = dc_fail(err, "%s: a JSON list can have %d MiB; write one row on each line",
                     reader->path, MAX_LINE >> 20);
    free(next.bytes);
    return st;
}

/* `size` is of the file, or 0 if its lines come from Python. */
static dc_status read_lines(dc_rollouts *out, const dc_dump *dump, int fd, double size,
                            dc_error *err)
{
    reading r = { dump, out };
    dc_text_reader reader;
    dc_text text = { 0 };
    int number = 0;
    dc_status st = dc_text_reader_open_fd(&reader, fd, dump->path, MAX_FILE, err);
    while (st == DC_OK && (st = read_line(&text, &reader, err)) == DC_OK && text.size) {
        if (add_line(&r, &text, ++number, err) != DC_OK)
            st = dc_fail(err, "%s:%d: %s", dump->path, number, err->message);
        if (reader.line % 256 == 0)
            dc_progress_show(dump->progress, "reading rollouts",
                             size > 0 ? (double)gzoffset(reader.file) / size : 0);
    }
    dc_text_reader_close(&reader);
    dc_json_line_release(&r.line);
    free(text.bytes);
    return st;
}

static void explain_end(dc_error *err, const dc_process *python, int log, const char *path)
{
    dc_mapping said = { 0 };
    dc_file_map_fd(&said, log, path, err);
    const char *text = said.size ? (const char *)said.bytes : "";
    size_t end = said.size - (said.size && text[said.size - 1] == '\n'), start = end;
    while (start > 0 && text[start - 1] != '\n')
        start--;
    if (start < end)
        dc_error_set(err, "%.*s", (int)DC_MIN(end - start, 700), text + start);
    else
        dc_process_explain_end(err, python, "Python");
    dc_error_set(err, "%s: %s", path, err->message);
    dc_file_unmap(&said);
}

static dc_status read_by_python(dc_rollouts *out, const dc_dump *dump, const char *kind,
                                dc_error *err)
{
    const char *given = getenv("DETCHECK_PYTHON");
    const char *words[] = { given && *given ? given : "python3", "-c", dc_dump_script, kind,
                            dump->path };
    int log, ends[2];
    DC_TRY(dc_file_scratch(&log, err));
    if (pipe2(ends, O_CLOEXEC) != 0) {
        close(log);
        return dc_fail(err, "cannot make a pipe: %s", strerror(errno));
    }
    dc_strings argv = { 0 };
    for (int i = 0; i < DC_COUNT(words); i++)
        DC_PUSH(argv, dc_strdup(words[i]));
    DC_PUSH(argv, dc_format("%zu", MAX_FILE));
    dc_fields_list(&argv, dump->fields);
    DC_PUSH(argv, NULL);
    dc_process python = { 0 };
    dc_status st = dc_process_start(
        &python, &(dc_program){ argv.at, .n_fds = 3, .fds = { DC_DEV_NULL, ends[1], log } }, err);
    close(ends[1]);
    if (st != DC_OK) {
        dc_error_set(err, "%s: Python is needed to read it: %s; see DETCHECK_PYTHON", dump->path,
                     err->message);
        close(ends[0]);
    } else if ((st = read_lines(out, dump, ends[0], 0, err)) == DC_OK &&
               (!dc_process_wait(&python, DC_FOREVER) || python.status != 0)) {
        explain_end(err, &python, log, dump->path);
        st = DC_ERROR;
    }
    dc_process_stop(&python);
    dc_strings_free(&argv);
    close(log);
    return st;
}

dc_status dc_dump_read(dc_rollouts *out, const dc_dump *dump, dc_error *err)
{
    static const char *const kinds[] = { "pt",      "pth",         "bin", "npy",    "npz",
                                         "parquet", "safetensors", "pkl", "pickle", NULL };
    struct stat info;
    if (stat(dump->path, &info) != 0)
        return dc_fail(err, "%s: cannot read: %s", dump->path, strerror(errno));
    if ((size_t)info.st_size > MAX_FILE)
        return dc_fail(err, "%s: larger than the limit of %zu MiB", dump->path, MAX_FILE >> 20);
    char *kind = dc_text_file_kind(dump->path);
    dc_status st = dc_name_index(kinds, kind) >= 0
                       ? read_by_python(out, dump, kind, err)
                       : read_lines(out, dump, open(dump->path, O_RDONLY | O_CLOEXEC),
                                    (double)info.st_size, err);
    free(kind);
    return st != DC_OK || out->n ? st : dc_fail(err, "%s: it holds no rollouts", dump->path);
}
