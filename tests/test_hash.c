/* The hash of a large checkpoint, and its cache. */
#include "engine/load/hash.h"
#include "engine/load/hash_cache.h"
#include "tests/sandbox.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

/* Two groups of tensors. */
enum { N_TENSORS = 3, TENSOR_SIZE = 8 << 20, AN_HOUR = 3600 };

/* Goldens hold this: one SHA-256 over the configuration, and each name, type, shape and content. */
static const char RELEASED[] = "71481d52eccac67a8fe4fb8dbb36929a7242a60b3066cbb37909dfccc545b012";

static void save_model(void)
{
    static const char *const names[N_TENSORS] = { "a", "b", "c" };
    unsigned char *bytes = dc_alloc(TENSOR_SIZE + N_TENSORS, 1);
    dc_stored_tensor tensors[N_TENSORS];
    for (int i = 0; i < N_TENSORS; i++) {
        bytes[TENSOR_SIZE + i - 1] = i + 1;
        tensors[i] = (dc_stored_tensor){ (char *)names[i],    "F32",     1,
                                         { TENSOR_SIZE / 4 }, bytes + i, TENSOR_SIZE };
    }
    OK(dc_safetensors_save("m/model.safetensors", tensors, N_TENSORS, &err));
    write_file("m/config.json", "{}");
    setenv("XDG_CACHE_HOME", kept(dc_format("%s/cache", kept(dc_path_absolute(".")))), 1);
    free(bytes);
}

/* As it would be opened so much later. */
static dc_checkpoint *open_after(int seconds)
{
    dc_checkpoint *c;
    OK(dc_checkpoint_open(&c, "m", &err));
    for (int i = 0; i < c->files.n; i++)
        c->files.at[i].mapping.stamp.seen.tv_sec += seconds;
    return c;
}

static struct {
    bool was_read;
    const char *said;
} latest;

static void note_reading(void *context, const char *label, double fraction)
{
    latest.was_read = true;
}

static void note_line(void *context, const char *line)
{
    latest.said = FORMAT("%s", line);
}

static const char *hash_now(void)
{
    dc_checkpoint *c = open_after(AN_HOUR);
    latest.was_read = false;
    dc_hash hash = dc_checkpoint_hash(c, &(dc_progress){ note_reading, NULL, note_line });
    dc_checkpoint_free(c);
    return FORMAT("%s", hash.hex);
}

/* Keeps the size, the inode and the time of modification, as some ways to copy do. */
static void overwrite_last_byte(void)
{
    struct stat before, after;
    int fd = open("m/model.safetensors", O_WRONLY);
    ck_assert_int_eq(fstat(fd, &before), 0);
    do { /* until the clock has ticked, as it would have in an hour */
        ck_assert_int_eq(pwrite(fd, "x", 1, before.st_size - 1), 1);
        ck_assert_int_eq(futimens(fd, (struct timespec[]){ before.st_atim, before.st_mtim }), 0);
        ck_assert_int_eq(fstat(fd, &after), 0);
    } while (after.st_ctim.tv_sec == before.st_ctim.tv_sec &&
             after.st_ctim.tv_nsec == before.st_ctim.tv_nsec);
    close(fd);
}

START_TEST(a_checkpoint_is_hashed_again_only_when_it_or_its_entry_changes)
{
    save_model();
    ck_assert_str_eq(hash_now(), RELEASED);
    ck_assert(latest.was_read);
    ck_assert_str_eq(hash_now(), RELEASED);
    ck_assert(!latest.was_read);

    dc_strings entries = { 0 };
    OK(dc_path_list(&entries, "cache/detcheck/hashes", "", &err));
    ck_assert_int_eq(entries.n, 1);
    write_file(entries.at[0], FORMAT("x%s", read_file(entries.at[0]) + 1));
    dc_strings_free(&entries);
    ck_assert_str_eq(hash_now(), RELEASED);

    write_file("m/config.json", "{\"a\": 1}");
    ck_assert_str_ne(hash_now(), RELEASED);
    write_file("m/config.json", "{}");
    overwrite_last_byte();
    ck_assert_str_ne(hash_now(), RELEASED);
}
END_TEST

START_TEST(a_cache_that_cannot_be_written_is_mentioned_and_fails_nothing)
{
    save_model();
    write_file("cache", "no folder");
    ck_assert_str_eq(hash_now(), RELEASED);
    ck_assert(latest.said);
    CONTAINS(latest.said, "the model will be hashed again next time");
}
END_TEST

static const char *entry_of(const dc_checkpoint *c)
{
    return kept(dc_hash_cache_entry(c, (dc_hash){ "" }));
}

START_TEST(an_entry_is_of_one_state_of_every_file_and_none_is_of_a_new_file)
{
    save_builtin("builtin:tiny-llama", "m", 2);
    setenv("XDG_CACHE_HOME", "/cache", 1);
    dc_checkpoint *c = open_after(AN_HOUR);
    dc_mapping *last = &c->files.at[1].mapping, was = *last, others[7];
    const char *entry = entry_of(c);
    CONTAINS(entry, "/cache/detcheck/hashes/");
    for (int i = 0; i < DC_COUNT(others); i++)
        others[i] = was;
    others[0].size++;
    others[1].stamp.device++;
    others[2].stamp.inode++;
    others[3].stamp.modified.tv_nsec ^= 1;
    others[4].stamp.changed.tv_nsec ^= 1;
    others[5].stamp.seen.tv_sec = was.stamp.changed.tv_sec + 2; /* within a tick of FAT's clock */
    others[6].stamp.changed.tv_sec = 1;
    for (int i = 0; i < DC_COUNT(others); i++) {
        *last = others[i];
        if (i < 5)
            ck_assert_str_ne(entry_of(c), entry);
        else
            ck_assert_ptr_null(entry_of(c));
    }
    *last = was;
    dc_checkpoint_free(c);
}
END_TEST

void hash_suite(TCase *tests)
{
    ADD(a_checkpoint_is_hashed_again_only_when_it_or_its_entry_changes);
    ADD(a_cache_that_cannot_be_written_is_mentioned_and_fails_nothing);
    ADD(an_entry_is_of_one_state_of_every_file_and_none_is_of_a_new_file);
}
