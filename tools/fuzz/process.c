/* What other processes and the kernel write: MPI's ranks, logs, Python's JSON and cgroups. */
#include "base/capacity.h"
#include "base/python_json.h"
#include "harness/mismatch/line.h"
#include "harness/target/job.h"
#include "harness/target/logfile.h"
#include "harness/target/worker/mpirun.h"
#include "harness/target/worker/wire.h"
#include "tools/fuzz/fuzz.h"

#include <string.h>

void fuzz_wire(const char *bytes, size_t size)
{
    char *text = dc_strndup(bytes, size), *rest = text;
    dc_wire wire = { 0 };
    dc_frame frame;
    for (const char *line; (line = strsep(&rest, "\n"));)
        if (dc_wire_receive(&frame, &wire, line, &ignored) == DC_OK)
            dc_sha256(frame.bytes, frame.size);
    free(text);
}

/* As a worker and a rank read it. */
void fuzz_job(const char *bytes, size_t size)
{
    json_t *json = json_loadb(bytes, size, JSON_ALLOW_NUL, NULL);
    dc_job job;
    if (dc_job_from_json(&job, json, &ignored) == DC_OK) json_decref(dc_job_to_json(&job));
    dc_job_release(&job);
    json_decref(json);
}

void fuzz_log(const char *bytes, size_t size)
{
    static const char secret[] = "hunter2hunter2";
    char path[] = "program.log", *copy = dc_memdup(bytes, size, 1);
    dc_strings secrets = { 0 };
    dc_secrets_add(&secrets, secret);
    if (memmem(copy, dc_secrets_filter(copy, size, &secrets), secret, strlen(secret)))
        must(dc_fail(&ignored, "a secret reaches the log"));
    save(path, copy, size);
    dc_logfile_explain_end(&ignored, &(dc_logfile){ path }, &(dc_process){ 0 }, "it");
    free(dc_mpirun_complaint(path));
    dc_strings_free(&secrets);
    free(copy);
}

/* jansson is the oracle: whatever it reads, we read too, and mending leaves it as it is. */
void fuzz_json(const char *bytes, size_t size)
{
    dc_text text = { 0 };
    dc_json_line line = { 0 };
    dc_text_add(&text, bytes, size);
    json_t *standard = json_loadb(bytes, size, JSON_REJECT_DUPLICATES, NULL);
    if (dc_json_line_parse(&line, &text, &ignored) != DC_OK && standard) must(DC_ERROR);
    dc_python_json_mend(&text, size % 2 ? DC_NOT_FINITE_AS_NULL : DC_NOT_FINITE_AS_STRING);
    if (standard && (text.size != size || memcmp(text.bytes, bytes, size) != 0))
        must(dc_fail(&ignored, "standard JSON was rewritten"));
    json_decref(standard);
    dc_json_line_release(&line);
    free(text.bytes);
}

/* The input is each of the files at once. Their lines do not look alike. */
void fuzz_cgroup(const char *bytes, size_t size)
{
    static const char *const files[] = { "root/proc/self/cgroup", "root/proc/self/mountinfo",
                                         "root/c/cpu.max", "root/c/memory.max" };
    if (memmem(bytes, size, "..", 2) || memmem(bytes, size, "\\056", 4)) return; /* stay in root/ */
    must(dc_path_make_folders("root/proc/self", &ignored));
    must(dc_path_make_folders("root/c", &ignored));
    for (int i = 0; i < DC_COUNT(files); i++)
        save(files[i], bytes, size);
    dc_capacity capacity = dc_capacity_within_cgroups((dc_machine){ 1e9, 0, 4 }, "root/");
    if (capacity.n_cpus < 1 || capacity.n_cpus > 4 || !(capacity.memory_bytes <= 1e9))
        must(dc_fail(&ignored, "a cgroup gives more than the machine has"));
}
