#include "harness/target/worker/member.h"

#include "engine/load/hash.h"
#include "harness/target/worker/driver.h"
#include "harness/target/worker/wire.h"
#include "kernels/mpi/share.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/utsname.h>
#include <unistd.h>

dc_status dc_member_program_hash(dc_hash *out, dc_error *err)
{
    dc_mapping program;
    DC_TRY(dc_file_map(&program, "/proc/self/exe", err));
    *out = dc_sha256(program.bytes, program.size);
    dc_file_unmap(&program);
    return DC_OK;
}

json_t *dc_member_order(const dc_job *job, const dc_hash *program, const dc_hash *model)
{
    dc_job sent = *job; /* for a process that may start in another folder */
    sent.model = dc_checkpoint_absolute(job->model);
    json_t *order = json_pack("{ss ss so}", "program", program->hex, "model", model->hex, "job",
                              dc_job_to_json(&sent));
    free(sent.model);
    return order;
}

static dc_status check_same(const json_t *order, const char *what, const char *name, dc_hash own,
                            dc_error *err)
{
    const char *wanted = dc_json_string(order, what);
    if (dc_streq(own.hex, wanted)) return DC_OK;
    return dc_fail(err, "%s is another %s here (SHA-256 %.12s) than where the run started (%.12s)",
                   name, what, own.hex, wanted);
}

static dc_status read_order(json_t **out, const dc_world *world, dc_error *err)
{
    json_t *own =
        world->rank ? NULL : json_loadf(stdin, JSON_ALLOW_NUL | JSON_DISABLE_EOF_CHECK, NULL);
    if (!own && !world->rank)
        return dc_fail(err, "no job came; mpirun must pass its standard input on to rank 0");
    *out = dc_share_json(world, 0, own);
    dc_hash program;
    DC_TRY(dc_member_program_hash(&program, err));
    return check_same(*out, "program", "detcheck", program, err);
}

static void report_step(void *wire, const char *label, double fraction)
{
    dc_wire_send(wire, DC_WIRE_STEP, &fraction, sizeof fraction);
}

static dc_status answer(dc_wire *wire, const dc_job *job, const dc_model *model, dc_error *err)
{
    FILE *streams[DC_WIRE_N_STREAMS];
    for (int c = 0; c < DC_WIRE_N_STREAMS; c++)
        streams[c] = dc_wire_open(wire, c);
    json_t *result;
    dc_status st = dc_drive(&result, job, model, NULL, streams[DC_WIRE_RECORDING],
                            &(dc_progress){ report_step, .context = wire }, err);
    bool is_sent = st == DC_OK && json_dumpf(result, streams[DC_WIRE_RESULT], JSON_COMPACT) == 0;
    json_decref(result);
    for (int c = 0; c < DC_WIRE_N_STREAMS; c++)
        is_sent &= fclose(streams[c]) == 0;
    DC_TRY(st);
    return is_sent && dc_wire_send(wire, DC_WIRE_END, "", 0)
               ? DC_OK
               : dc_fail(err, "cannot send the result: %s", strerror(errno));
}

static dc_status play(dc_wire *wire, const json_t *order, const dc_world *world, dc_error *err)
{
    dc_job job;
    dc_model *model = NULL;
    dc_status st = dc_job_from_json(&job, dc_json_at(order, "job"), err);
    job.settings.engine.world = world;
    if (st == DC_OK && world->size != job.settings.engine.tp)
        st = dc_fail(err, "engine.tp is %d, but mpirun started %d", job.settings.engine.tp,
                     world->size);
    if (st == DC_OK) st = dc_model_open(&model, job.model, err);
    if (st == DC_OK)
        st =
            check_same(order, "model", job.model, dc_checkpoint_hash(model->checkpoint, NULL), err);
    if (st == DC_OK) st = answer(wire, &job, model, err);
    dc_model_free(model);
    dc_job_release(&job);
    return st;
}

static void complain(dc_wire *wire, const dc_world *world, dc_error *err)
{
    struct utsname host;
    uname(&host);
    if (world->size)
        dc_error_set(err, "rank %d on %s: %s", world->rank, host.nodename, err->message);
    else
        dc_error_set(err, "on %s: %s", host.nodename, err->message);
    dc_wire_send(wire, DC_WIRE_ERROR, err->message, strlen(err->message));
}

int dc_member_main(void)
{
    if (!getenv("OMPI_COMM_WORLD_RANK")) {
        fputs("detcheck: 'rank' is for detcheck's own use, under Open MPI's mpirun\n", stderr);
        return 2;
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dc_wire wire = { dup(STDOUT_FILENO) }, nowhere = { open("/dev/null", O_WRONLY) };
    dup2(STDERR_FILENO, STDOUT_FILENO); /* what libraries print goes to the log */

    dc_world world = { 0 };
    json_t *order = NULL;
    dc_error err;
    dc_status st = dc_world_join(&world, &err);
    if (st == DC_OK) st = read_order(&order, &world, &err);
    if (st == DC_OK) st = play(world.rank ? &nowhere : &wire, order, &world, &err);
    json_decref(order);
    if (st == DC_OK)
        dc_world_leave();
    else
        complain(&wire, &world, &err);
    return st == DC_OK ? 0 : 2;
}
