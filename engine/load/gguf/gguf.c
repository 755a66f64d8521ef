#include "engine/load/gguf/gguf.h"

#include "engine/load/gguf/translation.h"

#include <stdarg.h>

void dc_gguf_fail(dc_translation *t, dc_status status, const char *format, ...)
{
    if (t->status != DC_OK) return;
    char cause[768];
    va_list args;
    va_start(args, format);
    vsnprintf(cause, sizeof cause, format, args);
    va_end(args);
    dc_error_set(t->err, "%s: %s", t->checkpoint->source, cause);
    t->status = status;
}

static dc_status add_file(dc_checkpoint *c, const char *path, dc_error *err)
{
    dc_gguf file;
    dc_status st = dc_gguf_open(&file, path, err);
    DC_PUSH(c->files, file);
    return st == DC_NOT_FOUND ? DC_ERROR : st;
}

static dc_status add_splits(dc_checkpoint *c, const dc_strings *paths, dc_error *err)
{
    double n_files = dc_gguf_number(c->files.at, "split.count", 1),
           n_missing = dc_gguf_number(c->files.at, "split.tensors.count", 0);
    if (n_files <= 1) return DC_OK;
    if (n_files != paths->n)
        return dc_fail(
            err, "%s: it is one of %.0f files, so its name must end like -00001-of-%05.0f.gguf",
            c->source, n_files, n_files);
    if (!dc_streq(c->source, paths->at[0]))
        return dc_fail(err, "%s: name the first of the model's files, %s", c->source, paths->at[0]);
    for (int i = 0; i < paths->n; i++) {
        if (i > 0) DC_TRY(add_file(c, paths->at[i], err));
        const dc_gguf *file = &c->files.at[i];
        if (dc_gguf_number(file, "split.no", -1) != i ||
            dc_gguf_number(file, "split.count", 0) != n_files)
            return dc_fail(err, "%s: by its metadata, it is not file %d of %d", file->path, i + 1,
                           paths->n);
        n_missing -= file->tensors.n;
    }
    if (n_missing == 0) return DC_OK;
    return dc_fail(err, "%s: its %d files do not hold split.tensors.count tensors between them",
                   c->source, paths->n);
}

dc_status dc_gguf_read_checkpoint(dc_checkpoint *c, dc_error *err)
{
    DC_TRY(add_file(c, c->source, err));
    dc_strings paths = { 0 };
    dc_gguf_split_names(&paths, c->source);
    dc_status st = add_splits(c, &paths, err);
    dc_strings_free(&paths);
    DC_TRY(st);

    c->config_path = dc_strdup(c->source);
    c->config_name = "its header";
    c->is_gguf = c->has_outputs_first = true;
    dc_translation t = { c, c->files.at, .unread = json_object(), .taken = json_array(),
                         .err = err };
    t.architecture = dc_gguf_find_architecture(&t);
    if (t.status == DC_OK) dc_gguf_translate_config(&t);
    if (t.status == DC_OK) dc_gguf_translate_tensors(&t);
    json_decref(t.unread);
    json_decref(t.taken);
    return t.status;
}
