#include "tests/sandbox.h"

#include "engine/load/checkpoint.h"

#include "tests/platform.h"

#include <limits.h>
#include <spawn.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static char project[PATH_MAX], build[PATH_MAX], sandboxes[] = "/tmp/detcheck-tests-XXXXXX";
static dc_strings strings;
static DC_LIST(json_t *) values;

void open_sandboxes(void)
{
    if (!getcwd(project, sizeof project) || !realpath("/proc/self/exe", build) ||
        !mkdtemp(sandboxes))
        abort();
    *strrchr(build, '/') = '\0';
}

void close_sandboxes(void)
{
    dc_path_remove_scratch(dc_strdup(sandboxes));
}

void enter_sandbox(void)
{
    char *folder = FORMAT("%s/XXXXXX", sandboxes);
    ck_assert(mkdtemp(folder) && chdir(folder) == 0);
    /* No test may reach a hub, or the user's own cache. */
    setenv("HF_HUB_OFFLINE", "1", 1);
    setenv("HF_HUB_CACHE", folder, 1);
    unsetenv("GITHUB_STEP_SUMMARY"); /* or write into the summary of the job that runs it */
    hide_gpus();
}

static double cpu_seconds(int who)
{
    struct rusage usage;
    getrusage(who, &usage);
    return (double)(usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) +
           1e-6 * (double)(usage.ru_utime.tv_usec + usage.ru_stime.tv_usec);
}

/* Each test has a process of its own, so these are its times and those of what it started. */
static void log_time(const char *path)
{
    FILE *file = fopen(path[0] == '/' ? path : in_project(path), "a");
    ck_assert_msg(file, "cannot append to %s", path);
    fprintf(file, "%.2f %s\n", cpu_seconds(RUSAGE_SELF) + cpu_seconds(RUSAGE_CHILDREN),
            tcase_name());
    fclose(file);
}

void leave_sandbox(void)
{
    const char *times = getenv("TEST_TIMES");
    if (times) log_time(times);
    if (getenv("TEST_LINES")) dprintf(STDOUT_FILENO, "passed %s\n", tcase_name());
    dc_strings_free(&strings);
    while (values.n)
        json_decref(values.at[--values.n]);
}

char *kept(char *string)
{
    DC_PUSH(strings, string);
    return string;
}

json_t *kept_json(json_t *json)
{
    DC_PUSH(values, json);
    return json;
}

const char *in_project(const char *path)
{
    return FORMAT("%s/%s", project, path);
}

const char *in_build(const char *path)
{
    return FORMAT("%s/%s", build, path);
}

void write_file(const char *path, const char *text)
{
    OK(dc_file_write(path, text, strlen(text), &err));
}

void write_json_text(const char *path, const char *json)
{
    char *text = kept(dc_strdup(json));
    for (char *quote = text; (quote = strchr(quote, '\''));)
        *quote = '"';
    write_file(path, text);
}

const char *read_file(const char *path)
{
    dc_text text = { 0 };
    OK(dc_file_read(&text, path, 1 << 28, &err));
    return kept(dc_text_take(&text));
}

json_t *read_json(const char *path)
{
    json_t *json;
    OK(dc_json_load(&json, path, JSON_REJECT_DUPLICATES, &err));
    return kept_json(json);
}

pid_t start_detcheck_after(const char *setup, const char *arguments)
{
    const char *line =
        FORMAT("%s && exec '%s' >stdout 2>stderr %s", setup, in_build("detcheck"), arguments);
    unlink("out/result.json");
    pid_t pid; /* not forked, since a signal must never reach a copy of the test's own handlers */
    ck_assert_int_eq(posix_spawn(&pid, "/bin/sh", NULL, NULL,
                                 (char *[]){ "sh", "-c", (char *)line, NULL }, environ),
                     0);
    return pid;
}

pid_t start_detcheck(const char *arguments)
{
    return start_detcheck_after("true", arguments);
}

void spare_coverage(void)
{
    setenv("GCOV_PREFIX", "coverage", 1);
}

command detcheck_after(const char *setup, const char *arguments)
{
    return finish_detcheck(start_detcheck_after(setup, arguments));
}

command finish_detcheck(pid_t pid)
{
    int status;
    ck_assert_int_eq(waitpid(pid, &status, 0), pid);

    /* A worker that has stayed ends after its last result, so its leaks fail no run. */
    ck_assert_msg(!strstr(read_file("stderr"), "ERROR: LeakSanitizer"), "%.3000s",
                  read_file("stderr"));
    return (command){ WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status),
                      read_file("stdout"), read_file("stderr"),
                      dc_path_exists("out/result.json") ? read_json("out/result.json") : NULL };
}

command detcheck(const char *arguments)
{
    return finish_detcheck(start_detcheck(arguments));
}

command run_scenario(const char *yaml, const char *arguments)
{
    return diagnose_scenario(
        yaml,
        FORMAT("--set 'diagnose={fix: false, threshold: false, shrink: false}' %s", arguments));
}

command diagnose_scenario(const char *yaml, const char *arguments)
{
    write_file("s.yaml", yaml);
    return detcheck(FORMAT("run s.yaml --out out %s", arguments));
}

/* NULL if only the path's last key is absent. */
static json_t *look_up(const json_t *value, const char *path)
{
    for (const char *key = path;;) {
        size_t n = strcspn(key, ".");
        ck_assert_msg(json_is_object(value), "there is no object that could hold %s", path);
        json_t *member = json_object_getn(value, key, n);
        if (!key[n]) return member;
        value = member;
        key += n + 1;
    }
}

bool has_field(const json_t *value, const char *path)
{
    return look_up(value, path) != NULL;
}

bool is_null_at(const json_t *value, const char *path)
{
    const json_t *found = look_up(value, path);
    ck_assert_msg(found, "%s is absent", path);
    return json_is_null(found);
}

json_t *field_at(const json_t *value, const char *path)
{
    ck_assert_msg(!is_null_at(value, path), "%s is null", path);
    return look_up(value, path);
}

const char *string_at(const json_t *value, const char *path)
{
    const json_t *found = field_at(value, path);
    ck_assert_msg(json_is_string(found), "%s is not a string", path);
    return json_string_value(found);
}

const char *string_or_null_at(const json_t *value, const char *path)
{
    return is_null_at(value, path) ? "null" : string_at(value, path);
}

long long int_at(const json_t *value, const char *path)
{
    const json_t *found = field_at(value, path);
    ck_assert_msg(json_is_integer(found), "%s is not an integer", path);
    return json_integer_value(found);
}

double number_at(const json_t *value, const char *path)
{
    const json_t *found = field_at(value, path);
    ck_assert_msg(json_is_number(found), "%s is not a number", path);
    return json_number_value(found);
}

bool bool_at(const json_t *value, const char *path)
{
    const json_t *found = field_at(value, path);
    ck_assert_msg(json_is_boolean(found), "%s is not true or false", path);
    return json_is_true(found);
}

int count(const json_t *value, const char *list)
{
    const json_t *found = field_at(value, list);
    ck_assert_msg(json_is_array(found), "%s is not a list", list);
    return (int)json_array_size(found);
}

json_t *item(const json_t *value, const char *list, int i)
{
    ck_assert_msg(i >= 0 && i < count(value, list), "%s has no item %d", list, i);
    return json_array_get(field_at(value, list), i);
}

void save_builtin(const char *name, const char *folder, int n_files)
{
    dc_checkpoint *c;
    OK(dc_checkpoint_open(&c, name, &err));
    OK(dc_json_save(FORMAT("%s/config.json", folder), c->config, &err));
    json_t *map = json_object(), *index = kept_json(json_pack("{so}", "weight_map", map));
    for (int f = 0; f < n_files; f++) {
        int first = f * c->tensors.n / n_files, end = (f + 1) * c->tensors.n / n_files;
        const char *file = n_files == 1 ? "model.safetensors" : FORMAT("part-%d.safetensors", f);
        OK(dc_safetensors_save(FORMAT("%s/%s", folder, file), c->tensors.at + first, end - first,
                               &err));
        for (int i = first; i < end; i++)
            json_object_set_new(map, c->tensors.at[i].name, json_string(file));
    }
    if (n_files > 1)
        OK(dc_json_save(FORMAT("%s/model.safetensors.index.json", folder), index, &err));
    dc_checkpoint_free(c);
}

void edit_json(const char *path, const char *key, const char *value)
{
    json_t *json = read_json(path);
    if (value)
        ck_assert_int_eq(json_object_set_new(json, key, json_loads(value, JSON_DECODE_ANY, NULL)),
                         0);
    else
        json_object_del(json, key);
    OK(dc_json_save(path, json, &err));
}
