/* From results to their files, and to the terminal. */
#include "base/file.h"
#include "harness/cli/cli.h"
#include "harness/report/history.h"
#include "harness/report/record.h"
#include "harness/report/report.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

/* The files of the findings that the new report replaces would pass for its own. */
static void remove_outdated_files(const json_t *result, const char *folder,
                                  const char *scenario_path)
{
    char *path = dc_path_resolve(folder, "result.json"),
         *scenario = dc_path_absolute(scenario_path);
    json_t *old = NULL, *value;
    dc_json_load(&old, path, JSON_ALLOW_NUL, &(dc_error){ "" });
    json_t *old_files = dc_record_files(old), *files = dc_record_files(result);
    const char *name;
    json_object_foreach (old_files, name, value) {
        char *file = dc_path_resolve(folder, name), *absolute = dc_path_absolute(file);
        if (!json_object_get(files, name) && !dc_streq(absolute, scenario)) unlink(file);
        free(absolute);
        free(file);
    }
    json_decref(files);
    json_decref(old_files);
    json_decref(old);
    free(scenario);
    free(path);
}

/* Leaves `text` empty. */
static dc_status save(const char *folder, const char *name, dc_text *text, dc_error *err)
{
    char *path = dc_path_resolve(folder, name);
    dc_status st = dc_file_write(path, text->bytes, text->size, err);
    free(path);
    free(dc_text_take(text));
    return st;
}

/* One write, so that jobs side by side do not mix their lines. It is a courtesy to the CI system,
 * so its failure is told, and changes no exit status. */
static void append_to_step_summary(const dc_text *markdown)
{
    const char *path = getenv("GITHUB_STEP_SUMMARY");
    if (!path || !*path) return;
    int fd = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
    if (fd < 0 || !dc_fd_write(fd, markdown->bytes, markdown->size))
        dc_cli_error("%s: cannot append the summary (see GITHUB_STEP_SUMMARY): %s", path,
                     strerror(errno));
    if (fd >= 0) close(fd);
}

static void add_result(dc_text *out, const json_t *result)
{
    char *text = dc_json_format(result);
    dc_text_puts(out, text);
    free(text);
}

/* One that could not be replaced would pass for that of the new result. */
static void remove_rendering(const char *folder, const char *name)
{
    char *path = dc_path_resolve(folder, name);
    unlink(path);
    free(path);
}

dc_status dc_cli_save(const json_t *result, const char *folder, const char *scenario_path,
                      dc_error *err)
{
    static const struct {
        const char *name;
        void (*render)(dc_text *out, const json_t *result);
    } files[] = { { "result.json", add_result },
                  { "report.html", dc_report_html },
                  { "junit.xml", dc_report_junit },
                  { "summary.md", dc_report_markdown } };
    DC_TRY(dc_path_make_folders(folder, err));
    int lock = open(folder, O_RDONLY | O_CLOEXEC); /* so that all four are of one result */
    if (lock >= 0) flock(lock, LOCK_EX);
    remove_outdated_files(result, folder, scenario_path);
    dc_status st = DC_OK;
    for (int i = 0; i < DC_COUNT(files); i++) {
        dc_text text = { 0 };
        if (st == DC_OK) files[i].render(&text, result);
        if (st == DC_OK) st = save(folder, files[i].name, &text, err);
        if (st != DC_OK && i > 0) remove_rendering(folder, files[i].name);
    }
    if (lock >= 0) close(lock);
    return st;
}

/* The runs may have taken hours. */
static void save_elsewhere(const json_t *result, dc_error *err)
{
    char *folder = NULL;
    dc_error ignored;
    if (dc_path_make_scratch(&folder, &ignored) != DC_OK ||
        dc_cli_save(result, folder, "", &ignored) != DC_OK) {
        dc_path_remove_scratch(folder);
        return;
    }
    dc_error_set(err, "%s; the report is in %s instead", err->message, folder);
    free(folder);
}

/* The verdict is shown even if it cannot be saved. */
int dc_cli_publish(const json_t *result, const char *folder, const char *scenario_path)
{
    char *html_path = dc_path_resolve(folder, "report.html");
    dc_text screen = { 0 }, summary = { 0 };
    dc_error err;
    dc_status st = dc_cli_save(result, folder, scenario_path, &err);
    if (st != DC_OK) save_elsewhere(result, &err);
    dc_report_terminal(&screen, result, st == DC_OK ? html_path : NULL, dc_cli_colour());
    fputs(screen.bytes, stdout);
    fflush(stdout);
    size_t i;
    const json_t *error;
    json_array_foreach (dc_json_at(result, "errors"), i, error)
        if (json_is_string(error)) dc_cli_error("%s", json_string_value(error));
    dc_report_markdown(&summary, result);
    append_to_step_summary(&summary);
    free(summary.bytes);
    free(screen.bytes);
    free(html_path);
    return st == DC_OK ? dc_record_status(result) : dc_cli_error("%s", err.message);
}

dc_status dc_cli_lock(int *fd, const char *folder, dc_error *err)
{
    DC_TRY(dc_path_make_folders(folder, err));
    char *path = dc_path_resolve(folder, ".lock");
    *fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    dc_status st = *fd >= 0 && flock(*fd, LOCK_EX) == 0
                       ? DC_OK
                       : dc_fail(err, "%s: cannot lock: %s", path, strerror(errno));
    if (st != DC_OK && *fd >= 0) close(*fd);
    free(path);
    return st;
}

/* `own` is the scenario whose report lies in the folder itself, or NULL. */
static dc_status save_index(dc_text *markdown, const json_t *results, const char *folder,
                            const char *own, dc_error *err)
{
    int lock;
    DC_TRY(dc_cli_lock(&lock, folder, err));
    char *path = dc_path_resolve(folder, "history.json");
    json_t *history;
    dc_text text = { 0 };
    dc_status st = dc_history_load(&history, path, err);
    for (size_t i = 0; st == DC_OK && i < json_array_size(results); i++)
        dc_history_add(history, json_array_get(results, i));
    if (st == DC_OK) st = dc_json_save(path, history, err);
    if (st == DC_OK) dc_report_index_html(&text, history, folder, own);
    if (st == DC_OK) st = save(folder, "index.html", &text, err);
    if (st == DC_OK && !own) {
        dc_report_index_markdown(markdown, history);
        dc_text_add(&text, markdown->bytes, markdown->size);
        st = save(folder, "summary.md", &text, err);
    }
    json_decref(history);
    free(path);
    close(lock);
    return st;
}

dc_status dc_cli_index(const json_t *results, const char *folder, dc_error *err)
{
    dc_text markdown = { 0 };
    dc_status st = save_index(&markdown, results, folder, NULL, err);
    if (markdown.size) append_to_step_summary(&markdown);
    free(markdown.bytes);
    return st;
}

void dc_cli_remember(const json_t *result, const char *folder, bool is_own)
{
    json_t *results = json_pack("[O]", result);
    dc_text markdown = { 0 };
    dc_error err;
    if (dc_path_is_folder(folder) &&
        save_index(&markdown, results, folder, is_own ? dc_json_string(result, "scenario") : NULL,
                   &err) != DC_OK)
        dc_cli_error("%s", err.message);
    free(markdown.bytes);
    json_decref(results);
}
