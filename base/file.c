#include "base/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

static dc_status fail_on(const char *path, const char *verb, dc_error *err)
{
    int cause = errno;
    dc_error_set(err, "%s: cannot %s: %s", path, verb, strerror(cause));
    return cause == ENOENT ? DC_NOT_FOUND : DC_ERROR;
}

dc_status dc_file_read(dc_text *out, const char *path, size_t max_size, dc_error *err)
{
    FILE *file = fopen(path, "rbe");
    if (!file) return fail_on(path, "read", err);
    dc_status st = DC_OK;
    char block[1 << 16];
    struct stat info;
    bool is_too_large = fstat(fileno(file), &info) == 0 && (size_t)info.st_size > max_size;
    size_t total = is_too_large ? SIZE_MAX : 0;
    for (size_t n = sizeof block; n == sizeof block && total <= max_size; total += n) {
        n = fread(block, 1, sizeof block, file);
        dc_text_add(out, block, n);
    }
    if (ferror(file))
        st = fail_on(path, "read", err);
    else if (total > max_size)
        st = dc_fail(err, "%s: larger than the limit of %zu MiB", path, max_size >> 20);
    fclose(file);
    return st;
}

bool dc_fd_write(int fd, const void *bytes, size_t size)
{
    for (size_t at = 0; at < size;) {
        ssize_t n = write(fd, (const char *)bytes + at, size - at);
        if (n < 0 && errno != EINTR) return false;
        if (n > 0) at += (size_t)n;
    }
    return true;
}

dc_status dc_draft_begin(dc_draft *out, const char *path, dc_error *err)
{
    char *folder = dc_path_folder(path);
    dc_status st = dc_path_make_folders(folder, err);
    free(folder);
    DC_TRY(st);
    unsigned tag; /* a process id is not enough: containers that share a folder repeat them */
    if (getrandom(&tag, sizeof tag, 0) != sizeof tag) return fail_on(path, "name a draft", err);
    *out = (dc_draft){ NULL, path, dc_format("%s.%08x.tmp", path, tag) };
    out->file = fopen(out->draft_path, "wbex");
    if (out->file) return DC_OK;
    st = fail_on(path, "write", err);
    free(out->draft_path);
    return st;
}

dc_status dc_draft_commit(dc_draft *d, dc_error *err)
{
    bool is_whole = fflush(d->file) == 0 && !ferror(d->file) && fsync(fileno(d->file)) == 0 &&
                    rename(d->draft_path, d->path) == 0;
    dc_status st = is_whole ? DC_OK : fail_on(d->path, "write", err);
    if (!is_whole) unlink(d->draft_path);
    fclose(d->file);
    free(d->draft_path);
    return st;
}

dc_status dc_file_write(const char *path, const void *bytes, size_t size, dc_error *err)
{
    dc_draft draft;
    DC_TRY(dc_draft_begin(&draft, path, err));
    if (size) fwrite(bytes, 1, size, draft.file);
    return dc_draft_commit(&draft, err);
}

dc_status dc_file_write_in(const char *folder, const char *name, const void *bytes, size_t size,
                           dc_error *err)
{
    char *path = dc_path_resolve(folder, name);
    dc_status st = dc_file_write(path, bytes, size, err);
    free(path);
    return st;
}

dc_status dc_file_map_fd(dc_mapping *out, int fd, const char *name, dc_error *err)
{
    *out = (dc_mapping){ 0 };
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    struct stat info;
    if (fstat(fd, &info) != 0) return fail_on(name, "read", err);
    if (!S_ISREG(info.st_mode)) return dc_fail(err, "%s: not a regular file", name);
    if (info.st_size == 0) return DC_OK;
    void *bytes = mmap(NULL, (size_t)info.st_size, PROT_READ, MAP_SHARED, fd, 0);
    if (bytes == MAP_FAILED && errno == ENOMEM)
        return dc_fail(
            err, "%s: its %.1f GiB do not fit the memory that this process may map (see ulimit -v)",
            name, (double)info.st_size / 0x1p30);
    if (bytes == MAP_FAILED) return fail_on(name, "map", err);
    *out = (dc_mapping){ bytes,
                         (size_t)info.st_size,
                         { info.st_dev, info.st_ino, info.st_mtim, info.st_ctim, now } };
    return DC_OK;
}

dc_status dc_file_map(dc_mapping *out, const char *path, dc_error *err)
{
    *out = (dc_mapping){ 0 };
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0) return fail_on(path, "read", err);
    dc_status st = dc_file_map_fd(out, fd, path, err);
    close(fd);
    return st;
}

void dc_file_unmap(dc_mapping *mapping)
{
    if (mapping->bytes) munmap((void *)mapping->bytes, mapping->size);
    *mapping = (dc_mapping){ 0 };
}

static const char *scratch_root(void)
{
    const char *folder = getenv("TMPDIR");
    return folder && *folder ? folder : "/tmp";
}

dc_status dc_file_scratch(int *fd, dc_error *err)
{
    const char *folder = scratch_root();
    char *path = dc_format("%s/detcheck-XXXXXX", folder);
    *fd = mkostemp(path, O_CLOEXEC);
    dc_status st = *fd < 0 ? fail_on(folder, "make a scratch file (see TMPDIR)", err) : DC_OK;
    if (*fd >= 0) unlink(path);
    free(path);
    return st;
}

bool dc_path_exists(const char *path)
{
    return access(path, F_OK) == 0;
}

bool dc_path_is_folder(const char *path)
{
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

dc_status dc_path_make_folders(const char *folder, dc_error *err)
{
    char *path = dc_format("%s/", folder);
    dc_status st = DC_OK;
    for (char *slash = strchr(path + 1, '/'); slash && !st; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(path, 0777) != 0 && !dc_path_is_folder(path))
            st = fail_on(path, "make the folder", err);
        *slash = '/';
    }
    free(path);
    return st;
}

char *dc_path_folder(const char *path)
{
    const char *slash = strrchr(path, '/');
    if (!slash) return dc_strdup(".");
    return dc_strndup(path, slash == path ? 1 : (size_t)(slash - path));
}

char *dc_path_stem(const char *path)
{
    const char *slash = strrchr(path, '/');
    const char *name = slash ? slash + 1 : path;
    const char *dot = strrchr(name, '.');
    return dc_strndup(name, dot && dot != name ? (size_t)(dot - name) : strlen(name));
}

char *dc_path_resolve(const char *folder, const char *path)
{
    const char *home = getenv("HOME");
    if (home && (dc_starts_with(path, "~/") || dc_streq(path, "~")))
        return dc_format("%s%s", home, path + 1);
    if (path[0] == '/' || dc_streq(folder, ".")) return dc_strdup(path);
    return dc_format("%s%s%s", folder, dc_ends_with(folder, "/") ? "" : "/", path);
}

char *dc_path_absolute(const char *path)
{
    char *real = realpath(path, NULL);
    return real ? real : dc_strdup(path);
}

dc_status dc_path_make_scratch(char **folder, dc_error *err)
{
    *folder = dc_format("%s/detcheck-XXXXXX", scratch_root());
    if (mkdtemp(*folder)) {
        char *relative = *folder;
        *folder = dc_path_absolute(relative);
        free(relative);
        return DC_OK;
    }
    dc_error_set(err, "cannot make %s (see TMPDIR): %s", *folder, strerror(errno));
    free(*folder);
    *folder = NULL;
    return DC_ERROR;
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *place)
{
    remove(path);
    return 0;
}

void dc_path_remove_scratch(char *folder)
{
    if (folder) nftw(folder, remove_entry, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
    free(folder);
}

void dc_file_drop_pages(const dc_mapping *mapping)
{
    madvise((void *)mapping->bytes, mapping->size, MADV_DONTNEED);
}

dc_status dc_path_list(dc_strings *out, const char *folder, const char *suffix, dc_error *err)
{
    struct dirent **entries;
    int n = scandir(folder, &entries, NULL, versionsort);
    if (n < 0) return fail_on(folder, "list", err);
    for (int i = 0; i < n; i++) {
        const char *name = entries[i]->d_name;
        if (name[0] != '.' && dc_ends_with(name, suffix))
            DC_PUSH(*out, dc_format("%s%s%s", folder, dc_ends_with(folder, "/") ? "" : "/", name));
        free(entries[i]);
    }
    free(entries);
    return DC_OK;
}

bool dc_path_is_same(const char *a, const char *b)
{
    char *x = dc_path_absolute(a), *y = dc_path_absolute(b);
    bool is_same = dc_streq(x, y);
    free(x);
    free(y);
    return is_same;
}
