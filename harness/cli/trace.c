#include "harness/recording/trace.h"
#include "base/version.h"
#include "harness/cli/cli.h"
#include "harness/runner/runner.h"

#include <getopt.h>
#include <unistd.h>

static const char usage[] =
    "Usage: detcheck trace SCENARIO --out DIR [--set KEY=VALUE]...\n"
    "\n"
    "Runs the scenario's baseline, and writes every tap of each prompt to DIR/NNNN.safetensors,\n"
    "for 'detcheck diff' or for PyTorch. Traces that DIR holds under such names are replaced.\n"
    "The scenario is of the built-in engine, or of a server with a probe.\n";

static char *trace_path(const char *folder, int request)
{
    return dc_format("%s/%04d.safetensors", folder, request);
}

/* Any that stayed, after a failure or with fewer prompts, would be compared along with new ones. */
static void remove_traces(const char *folder, int n_new)
{
    bool found = true;
    for (int i = 0; found || i <= n_new; i++) {
        char *path = trace_path(folder, i);
        dc_trace trace;
        found = dc_trace_open(&trace, path, &(dc_error){ "" }) == DC_OK && unlink(path) == 0;
        dc_trace_close(&trace);
        free(path);
    }
}

static dc_status check_replaceable(const char *folder, int n, dc_error *err)
{
    dc_status st = DC_OK;
    for (int i = 0; i < n && st != DC_ERROR; i++) {
        char *path = trace_path(folder, i);
        dc_trace trace;
        st = dc_trace_open(&trace, path, err);
        dc_trace_close(&trace);
        free(path);
    }
    return st == DC_ERROR ? dc_fail(err, "%s; it is not replaced", err->message) : DC_OK;
}

/* A trace has one scale for all its caches, which only sizes the least step. */
static void declare_fp8_cache(dc_track *track, const dc_graph *model)
{
    track->kv_dtype = DC_E4M3;
    track->kv_scale = 1;
    for (const dc_tap *tap = model->taps.at; tap < model->taps.at + model->taps.n; tap++)
        if (tap->op == DC_OP_KV_WRITE)
            track->kv_scale =
                fmax(track->kv_scale, fmaxf(tap->cache.scales[0], tap->cache.scales[1]));
}

/* A part of the traces would pass for all of them, so after a failure none stays. */
static dc_status write_traces(const dc_runner *r, const dc_run *run, dc_error *err)
{
    int n = r->inputs->prompts.n, n_taps = 0;
    const char *served_by = dc_json_string(run->outcome.observed, "probe");
    dc_status st = DC_OK;
    remove_traces(r->folder, n);
    for (int i = 0; i < n && st == DC_OK; i++) {
        char *path = trace_path(r->folder, i);
        dc_side side = dc_runner_side(r, run, 0, i);
        dc_recording_make_whole(&side.track);
        if (*served_by) side.track.generate = NULL; /* its sampler is not ours */
        if (run->settings.engine.has_fp8_cache && r->inputs->model)
            declare_fp8_cache(&side.track, &r->inputs->model->graph);
        n_taps = side.track.graph->taps.n;
        st = dc_is_interrupted()
                 ? dc_fail(err, "interrupted")
                 : dc_trace_write(path, &side.track,
                                  *served_by ? served_by : "detcheck " DC_VERSION, err);
        free(path);
    }
    if (st != DC_OK) remove_traces(r->folder, n);
    DC_TRY(st);
    printf("%d trace%s of %d taps written\n", n, dc_plural(n), n_taps);
    return DC_OK;
}

static dc_status trace(const dc_scenario *scenario, const dc_inputs *inputs, const char *folder,
                       dc_error *err)
{
    dc_runner r = { scenario, inputs, .folder = folder, .progress = dc_cli_progress() };
    DC_TRY(check_replaceable(folder, inputs->prompts.n, err));
    DC_TRY(dc_target_open(&r.target, scenario, inputs, folder, err));
    dc_run *run = dc_runner_add(&r, scenario->matrix.runs.at, NULL);
    if (scenario->has_probe) run->settings.probing = DC_PROBED_EAGERLY;
    dc_job job = dc_runner_job(&r, run, 1);
    job.capture.scope = DC_CAPTURE_ALL;
    dc_catch_interrupts();
    dc_status st = dc_runner_launch(&r, run, &job, "tracing", err);
    dc_progress_show(r.progress, NULL, 1);
    if (st == DC_OK) st = write_traces(&r, run, err);
    dc_runner_release(&r);
    r.target->close(r.target);
    return st;
}

int dc_command_trace(int argc, char **argv)
{
    static const struct option options[] = { { "out", required_argument, NULL, 'o' },
                                             { "set", required_argument, NULL, 's' },
                                             { 0 } };
    if (dc_cli_help(argc, argv, usage)) return DC_EXIT_PASSED;
    const char *out = "";
    dc_strings sets = { 0 };
    dc_scenario *scenario = NULL;
    dc_inputs inputs = { 0 };
    dc_error err;
    dc_status st = DC_OK;
    for (int option; st == DC_OK && (option = getopt_long(argc, argv, ":", options, NULL)) != -1;) {
        if (option == 'o')
            out = optarg;
        else if (option == 's')
            DC_PUSH(sets, dc_strdup(optarg));
        else
            st = dc_cli_bad_option(option, argv, "trace", &err);
    }
    if (st == DC_OK && (argc - optind != 1 || !*out))
        st = dc_fail(&err, "trace needs one scenario and --out; see 'detcheck trace --help'");
    if (st == DC_OK) st = dc_scenario_load(&scenario, argv[optind], &sets, &err);
    if (st == DC_OK && scenario->target != DC_TARGET_ENGINE && !scenario->has_probe)
        st = dc_fail(&err,
                     "%s: only detcheck's own engine and a server with a probe can be traced from "
                     "here; see the tracers",
                     scenario->path);
    for (int i = 0; st == DC_OK && i < scenario->notes.n; i++)
        dc_cli_error("note: %s", scenario->notes.at[i]);
    if (st == DC_OK) st = dc_inputs_load(&inputs, scenario, dc_cli_progress(), &err);
    if (st == DC_OK) st = trace(scenario, &inputs, out, &err);
    dc_inputs_release(&inputs);
    dc_scenario_free(scenario);
    dc_strings_free(&sets);
    return st == DC_OK ? DC_EXIT_PASSED : dc_cli_error("%s", err.message);
}
