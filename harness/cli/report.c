#include "harness/report/report.h"
#include "base/file.h"
#include "harness/check/shards.h"
#include "harness/cli/cli.h"
#include "harness/report/record.h"
#include "harness/result/result.h"

#include <fcntl.h>
#include <getopt.h>
#include <string.h>
#include <unistd.h>

static const char usage[] =
    "Usage: detcheck report DIR... --out DIR\n"
    "\n"
    "Renders reports from result.json alone. Each DIR is a report's folder, a result.json, or a\n"
    "folder of reports' folders. The shards of a scenario are merged.\n"
    "\n"
    "  --out DIR  where the report goes. Several results get DIR/NAME each, under DIR/index.html,\n"
    "             and so does a single one, if that index is there. All join DIR/history.json. Of\n"
    "             several results of one scenario, the latest is rendered\n"
    "\n"
    "Exit status: the worst among the latest results of the scenarios that were given;\n"
    "2 if one cannot be read or written.\n";

/* results[i] was read in folders.at[i]. */
typedef struct {
    json_t *results;
    dc_strings folders;
} inputs;

static bool holds(const char *folder, const char *name)
{
    char *path = dc_path_resolve(folder, name);
    bool found = dc_path_exists(path);
    free(path);
    return found;
}

static dc_status load_result(inputs *in, const char *path, dc_error *err)
{
    json_t *result;
    DC_TRY(dc_result_load(&result, path, err));
    json_array_append_new(in->results, result);
    DC_PUSH(in->folders, dc_path_is_folder(path) ? dc_strdup(path) : dc_path_folder(path));
    return DC_OK;
}

static dc_status load(inputs *in, const char *path, dc_error *err)
{
    if (!dc_path_is_folder(path) || holds(path, "result.json")) return load_result(in, path, err);
    dc_strings entries = { 0 };
    int n_before = in->folders.n;
    dc_status st = dc_path_list(&entries, path, "", err);
    for (int i = 0; st == DC_OK && i < entries.n; i++)
        if (holds(entries.at[i], "result.json")) st = load_result(in, entries.at[i], err);
    dc_strings_free(&entries);
    if (st != DC_OK || in->folders.n > n_before) return st;
    return dc_fail(err, "%s: there is no result.json in this folder, or in one directly below it",
                   path);
}

/* The folder in which `result` was read; for a merged one, that of a part which names the file. */
static const char *source_of(const inputs *in, const json_t *result, const char *name)
{
    const char *folder = NULL;
    for (int i = 0; i < in->folders.n; i++) {
        const json_t *part = json_array_get(in->results, i);
        if (part == result) return in->folders.at[i];
        if (!json_equal(dc_json_at(part, "scenario"), dc_json_at(result, "scenario"))) continue;
        json_t *files = dc_record_files(part);
        if (!folder && json_object_get(files, name)) folder = in->folders.at[i];
        json_decref(files);
    }
    return folder;
}

/* A link is not followed: it could put any file of this machine into a published folder. */
static dc_status copy_file(const char *to, const char *from, dc_error *err)
{
    int fd = open(from, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0) return DC_NOT_FOUND;
    dc_mapping file;
    dc_status st = dc_file_map_fd(&file, fd, from, err);
    close(fd);
    if (st == DC_OK) st = dc_file_write(to, file.bytes, file.size, err);
    dc_file_unmap(&file);
    return st;
}

/* A result may come without its files. Then none of those that `replaced` left may pass for one. */
static dc_status copy_files(const inputs *in, const json_t *result, const json_t *replaced,
                            const char *folder, dc_error *err)
{
    json_t *files = dc_record_files(result), *value,
           *stale = dc_record_files(json_equal(replaced, result) ? NULL : replaced);
    dc_status st = DC_OK;
    const char *name;
    json_object_foreach (files, name, value) {
        const char *source = source_of(in, result, name);
        if (!source || st == DC_ERROR) continue;
        char *from = dc_path_resolve(source, name), *to = dc_path_resolve(folder, name);
        st = copy_file(to, from, err);
        if (st == DC_NOT_FOUND && json_object_get(stale, name)) unlink(to);
        free(to);
        free(from);
    }
    json_decref(stale);
    json_decref(files);
    return st == DC_ERROR ? st : DC_OK;
}

static json_t *result_in(const char *folder)
{
    json_t *result;
    dc_result_load(&result, folder, &(dc_error){ "" });
    return result;
}

static int report_one(const inputs *in, const json_t *result, const char *out)
{
    json_t *replaced = result_in(out);
    dc_error err;
    dc_status st = copy_files(in, result, replaced, out, &err);
    json_decref(replaced);
    if (st != DC_OK) return dc_cli_error("%s", err.message);
    int status = dc_cli_publish(result, out, "");
    dc_cli_remember(result, out, true);
    return status;
}

static bool is_later(const json_t *a, const json_t *b)
{
    return strcmp(dc_json_string(a, "started"), dc_json_string(b, "started")) > 0;
}

/* By the name of each scenario's folder. */
static json_t *latest_of(const json_t *results)
{
    json_t *latest = json_object(), *result;
    size_t i;
    json_array_foreach (results, i, result) {
        char *name = dc_record_folder(dc_json_string(result, "scenario"));
        if (!is_later(json_object_get(latest, name), result)) json_object_set(latest, name, result);
        free(name);
    }
    return latest;
}

/* A later report that is already there stays, so old nights can be added at any time. */
static dc_status save_latest(const inputs *in, json_t *latest, const char *out, dc_error *err)
{
    int lock;
    DC_TRY(dc_cli_lock(&lock, out, err));
    dc_status st = DC_OK;
    const char *name;
    const json_t *result;
    json_object_foreach (latest, name, result) {
        char *folder = dc_path_resolve(out, name);
        json_t *present = result_in(folder);
        bool is_due = !is_later(present, result);
        if (st == DC_OK && is_due) st = copy_files(in, result, present, folder, err);
        if (st == DC_OK && is_due) st = dc_cli_save(result, folder, "", err);
        json_decref(present);
        free(folder);
    }
    close(lock);
    return st;
}

static int report_several(const inputs *in, const json_t *results, const char *out)
{
    json_t *latest = latest_of(results);
    dc_error err;
    dc_status st = save_latest(in, latest, out, &err);
    if (st == DC_OK) st = dc_cli_index(results, out, &err);

    char *index_path = dc_path_resolve(out, "index.html");
    dc_text screen = { 0 };
    dc_report_terminal_list(&screen, latest, st == DC_OK ? index_path : NULL, dc_cli_colour());
    fputs(screen.bytes, stdout);
    int worst = st == DC_OK ? DC_EXIT_PASSED : dc_cli_error("%s", err.message);
    const char *name;
    const json_t *result;
    json_object_foreach (latest, name, result)
        worst = DC_MAX(worst, dc_record_status(result));
    free(screen.bytes);
    free(index_path);
    json_decref(latest);
    return worst;
}

static dc_status read_arguments(const char **out, int argc, char **argv, dc_error *err)
{
    static const struct option options[] = { { "out", required_argument, NULL, 'o' }, { 0 } };
    for (int option; (option = getopt_long(argc, argv, ":", options, NULL)) != -1; *out = optarg)
        if (option != 'o') return dc_cli_bad_option(option, argv, "report", err);
    if (optind == argc) return dc_fail(err, "which results? See 'detcheck report --help'");
    return **out ? DC_OK : dc_fail(err, "--out needs a folder; see 'detcheck report --help'");
}

int dc_command_report(int argc, char **argv)
{
    if (dc_cli_help(argc, argv, usage)) return DC_EXIT_PASSED;
    const char *out = "";
    inputs in = { json_array() };
    json_t *results = NULL;
    dc_error err;
    dc_status st = read_arguments(&out, argc, argv, &err);
    for (int i = optind; st == DC_OK && i < argc; i++)
        st = load(&in, argv[i], &err);
    if (st == DC_OK) st = dc_shards_merge(&results, in.results, &err);
    int status = st != DC_OK ? dc_cli_error("%s", err.message)
                 : json_array_size(results) == 1 &&
                         (!holds(out, "history.json") || holds(out, "report.html"))
                     ? report_one(&in, json_array_get(results, 0), out)
                     : report_several(&in, results, out);
    json_decref(results);
    json_decref(in.results);
    dc_strings_free(&in.folders);
    return status;
}
