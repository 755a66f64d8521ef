#include "harness/report/record.h"

#include "base/digest.h"
#include "harness/result/verdict.h"

#include <string.h>

enum { MAX_NAME = 200 };

int dc_record_status(const json_t *record)
{
    const json_t *status = dc_json_at(record, "exit_status");
    json_int_t value = json_is_integer(status) ? json_integer_value(status) : DC_EXIT_ERROR;
    return value == DC_EXIT_PASSED || value == DC_EXIT_FAILED ? (int)value : DC_EXIT_ERROR;
}

static bool is_plain(const char *name)
{
    return *name && *name != '.' && !strchr(name, '/') && strlen(name) <= MAX_NAME;
}

static const char *file_at(const json_t *finding, const char *path, const char *suffix)
{
    const char *name = dc_json_string(finding, path);
    return is_plain(name) && dc_ends_with(name, suffix) ? name : NULL;
}

const char *dc_record_repro(const json_t *finding)
{
    return file_at(finding, "repro.file", ".yaml");
}

const char *dc_record_tensors(const json_t *finding)
{
    return file_at(finding, "tensors", ".safetensors");
}

const char *dc_record_script(const json_t *finding)
{
    return file_at(finding, "script", ".py");
}

json_t *dc_record_files(const json_t *result)
{
    json_t *files = json_object();
    size_t i;
    const json_t *finding;
    json_array_foreach (dc_json_at(result, "findings"), i, finding) {
        const char *names[] = { dc_record_repro(finding), dc_record_tensors(finding),
                                dc_record_script(finding) };
        for (int k = 0; k < DC_COUNT(names); k++)
            if (names[k]) json_object_set_new(files, names[k], json_true());
    }
    return files;
}

char *dc_record_folder(const char *scenario)
{
    static const char *const taken[] = { "index.html", "history.json", "summary.md", NULL };
    if (is_plain(scenario) && dc_name_index(taken, scenario) < 0) return dc_strdup(scenario);
    return dc_format("scenario-%.12s", dc_sha256(scenario, strlen(scenario)).hex);
}
