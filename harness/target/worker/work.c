#include "harness/target/worker/work.h"

#include "base/file.h"
#include "harness/target/worker/driver.h"
#include "harness/target/worker/handover.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

/* All that outlasts a job. */
typedef struct {
    dc_model *model;
    dc_resident weights;
} loaded;

static void report_step(void *context, const char *label, double fraction)
{
    dc_fd_write(DC_WORKER_SOCKET, &fraction, sizeof fraction);
}

static dc_status fail_to_record(dc_error *err)
{
    return dc_fail(err, "cannot write the recording (see TMPDIR): %s", strerror(errno));
}

static dc_status work(json_t **result, loaded *l, const dc_handover *handover, FILE *recording,
                      dc_error *err)
{
    dc_job job;
    json_t *json = dc_json_read_fd(handover->files[DC_JOB_FILE]);
    dc_status st = dc_job_from_json(&job, json, err);
    if (st == DC_OK && !l->model) st = dc_model_open(&l->model, job.model, err);
    if (st == DC_OK)
        st = dc_drive(result, &job, l->model, handover->stays ? &l->weights : NULL, recording,
                      &(dc_progress){ report_step }, err);
    if (st == DC_OK && (fflush(recording) != 0 || ferror(recording))) st = fail_to_record(err);
    if (st == DC_OK && l->weights.counts.n_overwritten)
        json_object_set_new(*result, "overwritten", json_integer(l->weights.counts.n_overwritten));
    dc_job_release(&job);
    json_decref(json);
    return st;
}

typedef enum { STAYS, LEAVES, CANNOT_ANSWER } ending;

static ending carry_out(loaded *l, const dc_handover *handover)
{
    json_t *result = NULL;
    dc_error err;
    FILE *recording = fdopen(handover->files[DC_RECORDING_FILE], "wb");
    dc_status st = recording ? work(&result, l, handover, recording, &err) : fail_to_record(&err);
    if (st != DC_OK) {
        json_decref(result);
        result = json_pack("{so}", "error", dc_json_from_string(err.message));
    }
    bool is_delivered = dc_json_write_fd(handover->files[DC_RESULT_FILE], result);
    if (!is_delivered) fprintf(stderr, "detcheck: %s\n", strerror(errno));
    json_decref(result);
    if (recording) fclose(recording);
    close(handover->files[DC_RESULT_FILE]);
    close(handover->files[DC_JOB_FILE]);
    if (!is_delivered) return CANNOT_ANSWER;
    return st == DC_OK && handover->stays ? STAYS : LEAVES;
}

int dc_worker_main(void)
{
    dc_handover handover;
    if (!dc_handover_receive(&handover, DC_WORKER_SOCKET)) {
        fputs("detcheck: 'worker' is for detcheck's own use\n", stderr);
        return 2;
    }
    loaded l = { 0 };
    ending end;
    while ((end = carry_out(&l, &handover)) == STAYS) {
        report_step(NULL, "", DC_JOB_DONE);
        if (!dc_handover_receive(&handover, DC_WORKER_SOCKET)) break;
    }
    dc_resident_release(&l.weights);
    dc_model_free(l.model);
    return end == CANNOT_ANSWER ? 2 : 0;
}
