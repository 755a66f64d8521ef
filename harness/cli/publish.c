/* From a result to its files, and to the terminal. */
#include "base/file.h"
#include "harness/cli/cli.h"
#include "harness/report/report.h"

#include <string.h>
#include <unistd.h>

static bool names_file(const json_t *result, const char *name)
{
    size_t i;
    const json_t *finding;
    json_array_foreach (dc_json_at(result, "findings"), i, finding)
        if (dc_streq(dc_json_string(finding, "repro.file"), name) ||
            dc_streq(dc_json_string(finding, "tensors"), name))
            return true;
    return false;
}

/* The files of the findings that the new report replaces would pass for its own. */
static void remove_outdated_files(const json_t *result, const char *folder,
                                  const char *scenario_path)
{
    char *path = dc_path_resolve(folder, "result.json"),
         *scenario = dc_path_absolute(scenario_path);
    json_t *old = NULL;
    dc_json_load(&old, path, JSON_ALLOW_NUL, &(dc_error){ "" });
    for (size_t i = 0; i < 2 * json_array_size(dc_json_at(old, "findings")); i++) {
        const char *name = dc_json_string(json_array_get(dc_json_at(old, "findings"), i / 2),
                                          i % 2 ? "tensors" : "repro.file");
        char *file = dc_path_resolve(folder, name), *absolute = dc_path_absolute(file);
        if (*name && !strchr(name, '/') && !names_file(result, name) &&
            !dc_streq(absolute, scenario))
            unlink(file);
        free(absolute);
        free(file);
    }
    json_decref(old);
    free(scenario);
    free(path);
}

/* The verdict is shown even if it cannot be saved. */
int dc_cli_publish(const json_t *result, const char *folder, const char *scenario_path)
{
    remove_outdated_files(result, folder, scenario_path);
    char *json_path = dc_path_resolve(folder, "result.json"),
         *html_path = dc_path_resolve(folder, "report.html");
    dc_text html = { 0 }, screen = { 0 };
    dc_error err;
    dc_report_html(&html, result);
    dc_status st = dc_json_save(json_path, result, &err);
    if (st == DC_OK) st = dc_file_write(html_path, html.bytes, html.size, &err);
    dc_report_terminal(&screen, result, st == DC_OK ? html_path : NULL, dc_cli_colour());
    fputs(screen.bytes, stdout);
    fflush(stdout);
    size_t i;
    const json_t *error;
    json_array_foreach (dc_json_at(result, "errors"), i, error)
        dc_cli_error("%s", json_string_value(error));
    free(screen.bytes);
    free(html.bytes);
    free(html_path);
    free(json_path);
    return st == DC_OK ? dc_json_int(result, "exit_status") : dc_cli_error("%s", err.message);
}
