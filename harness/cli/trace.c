#include "harness/trace/trace.h"
#include "harness/check/session.h"
#include "harness/cli/cli.h"
#include "harness/trace/write.h"

#include <getopt.h>
#include <unistd.h>

static const char usage[] =
    "Usage: detcheck trace SCENARIO --out DIR [--set KEY=VALUE]...\n"
    "\n"
    "Runs the scenario's baseline, and writes every tap of each prompt to DIR/NNNN.safetensors,\n"
    "for 'detcheck diff' or for PyTorch. Traces that DIR holds under such names are replaced.\n";

/* Any that stayed, after a failure or with fewer prompts, would be compared along with new ones. */
static void remove_old_traces(const char *folder, int n_new)
{
    bool found = true;
    for (int i = 0; found || i <= n_new; i++) {
        char *path = dc_trace_path(folder, i);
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
        char *path = dc_trace_path(folder, i);
        dc_trace trace;
        st = dc_trace_open(&trace, path, err);
        dc_trace_close(&trace);
        free(path);
    }
    return st == DC_ERROR ? dc_fail(err, "%s; it is not replaced", err->message) : DC_OK;
}

static dc_status write_traces(dc_scenario *scenario, const dc_subject *subject, const char *folder,
                              dc_error *err)
{
    const dc_run_spec *spec = scenario->matrix.runs.at;
    dc_session s = { scenario, subject, { .folder = folder, .progress = dc_cli_progress() } };
    DC_TRY(check_replaceable(folder, subject->prompts.n, err));
    DC_TRY(dc_target_open(&s.options.target, scenario, subject, folder, err));
    dc_job job = dc_session_job(&s, &(dc_run){ spec->id, spec, &spec->settings }, 1);
    job.capture.scope = DC_CAPTURE_ALL;
    dc_outcome outcome;
    dc_catch_interrupts();
    dc_status st = dc_session_run(&outcome, &s, &job, "tracing", spec->id, err);
    dc_progress_show(s.options.progress, NULL, 1);
    if (st == DC_OK) remove_old_traces(folder, subject->prompts.n);
    if (st == DC_OK)
        st = dc_traces_write(folder, subject, &outcome, spec->settings.engine.dtype, err);
    if (st == DC_OK)
        printf("%d trace%s of %d taps written\n", subject->prompts.n, dc_plural(subject->prompts.n),
               dc_graph_find_role(&subject->model->graph, DC_ROLE_CHOICE) + 1);
    dc_outcome_release(&outcome);
    s.options.target->close(s.options.target);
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
    dc_subject subject = { 0 };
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
    if (st == DC_OK && !scenario->model)
        st =
            dc_fail(&err, "%s: only detcheck's own engine can be traced from here; see the tracers",
                    scenario->path);
    for (int i = 0; st == DC_OK && i < scenario->notes.n; i++)
        dc_cli_error("note: %s", scenario->notes.at[i]);
    if (st == DC_OK) st = dc_subject_load(&subject, scenario, dc_cli_progress(), &err);
    if (st == DC_OK) st = write_traces(scenario, &subject, out, &err);
    dc_subject_release(&subject);
    dc_scenario_free(scenario);
    dc_strings_free(&sets);
    return st == DC_OK ? DC_EXIT_PASSED : dc_cli_error("%s", err.message);
}
