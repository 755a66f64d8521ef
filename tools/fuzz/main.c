/* Usage: FUZZ_TARGET=name run-fuzzer CORPUS [libFuzzer's options]. run.sh sets the stage. */
#include "harness/report/history.h"
#include "harness/report/report.h"
#include "tools/fuzz/fuzz.h"

dc_error ignored;

void must(dc_status st)
{
    if (st == DC_OK) return;
    fprintf(stderr, "fuzz: %s\n", ignored.message);
    abort();
}

void save(const char *path, const char *bytes, size_t size)
{
    remove(path); /* some file systems flush a file that is truncated */
    FILE *file = fopen(path, "wbe");
    if (!file || fwrite(bytes, 1, size, file) != size || fclose(file) != 0) abort();
}

void render(const json_t *result)
{
    dc_text text = { 0 };
    json_t *history;
    must(dc_history_load(&history, "absent.json", &ignored));
    dc_history_add(history, result);
    dc_report_terminal(&text, result, "report.html", true);
    dc_report_html(&text, result);
    dc_report_junit(&text, result);
    dc_report_markdown(&text, result);
    dc_report_index_html(&text, history, ".", NULL);
    dc_report_index_markdown(&text, history);
    json_decref(history);
    free(text.bytes);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
#define ROW(name) { #name, fuzz_##name },
    static const struct {
        const char *name;
        void (*run)(const char *bytes, size_t size);
    } targets[] = { EACH_TARGET(ROW) };
    for (int i = 0; i < DC_COUNT(targets); i++) {
        if (!dc_streq(targets[i].name, getenv("FUZZ_TARGET"))) continue;
        targets[i].run((const char *)bytes, size);
        return 0;
    }
    must(dc_fail(&ignored, "FUZZ_TARGET names no target"));
    return 0;
}
