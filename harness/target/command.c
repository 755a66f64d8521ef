/* The `command` target: a program that reads a run's requests from one file, and writes answers or
 * traces. docs/engines.md has the contract. */
#include "base/clock.h"
#include "base/file.h"
#include "harness/recording/trace.h"
#include "harness/target/answer.h"
#include "harness/target/asks.h"
#include "harness/target/logfile.h"
#include "harness/target/python.h"
#include "harness/target/target.h"

typedef struct {
    dc_target target;
    const dc_scenario *scenario;
    dc_logfile log;
    char *scratch; /* which keeps every run's traces to the end */
    int n_runs;
    dc_python python;
    const char *model; /* the folder of one that our engine lacks, or NULL */
} command;

static void add_lines(dc_text *text, int *n_lines, const json_t *asks)
{
    size_t i;
    json_t *ask;
    json_array_foreach (asks, i, ask) {
        json_t *numbered = json_pack("{si}", "id", (*n_lines)++);
        json_object_update(numbered, ask);
        char *line = json_dumps(numbered, JSON_COMPACT | JSON_REAL_PRECISION(15));
        dc_text_printf(text, "%s\n", line);
        free(line);
        json_decref(numbered);
    }
}

/* Fillers end the history's last batch, so that the prompts start one. */
static dc_status write_requests(int *n_lines, const char *path, const dc_asks *a, const dc_job *job,
                                dc_error *err)
{
    dc_text text = { 0 };
    for (int i = 0; json_array_size(a->earlier) % job->settings.engine.batch; i++)
        json_array_append_new(a->earlier, dc_ask_filler(job, i));
    add_lines(&text, n_lines, a->earlier);
    for (int pass = 0; pass < job->n_passes; pass++)
        add_lines(&text, n_lines, a->asks);
    dc_status st = dc_file_write(path, text.bytes, text.size, err);
    free(text.bytes);
    return st;
}

static dc_status execute(int *pid, command *c, const dc_launch *launch, const dc_watch *watch,
                         dc_error *err)
{
    dc_process process;
    DC_TRY(dc_logfile_start(&process, &c->log, launch, NULL, watch->progress, err));
    dc_status st = DC_OK;
    for (double deadline = dc_seconds() + launch->request_timeout;
         st == DC_OK && !dc_process_wait(&process, 100);) {
        dc_progress_show(watch->progress, watch->label, 0);
        st = dc_seconds() > deadline
                 ? dc_fail(err, "the command did not end in %d s (command.timeout)",
                           launch->request_timeout)
                 : dc_watch_check(watch, err);
    }
    if (st == DC_OK && process.status) {
        dc_logfile_explain_end(err, &c->log, &process, "the command");
        st = DC_ERROR;
    }
    *pid = process.pid;
    dc_process_stop(&process);
    return st;
}

static dc_status read_lines(json_t **out, const char *path, dc_error *err)
{
    dc_status st = dc_answers_load(out, path, "the command", err);
    if (st == DC_NOT_FOUND) return dc_fail(err, "the command wrote nothing to ${out}");
    for (size_t i = 0, n = json_array_size(*out); st == DC_OK && i < n; i++) {
        const json_t *id = dc_json_at(json_array_get(*out, i), "id");
        if (json_is_integer(id) && (size_t)json_integer_value(id) != i)
            st =
                dc_fail(err, "the command's answers do not have each id from 0 to %zu once", n - 1);
    }
    return st;
}

static dc_status collect(json_t *requests, int *max_batch, const json_t *answers, const dc_asks *a,
                         const dc_job *job, dc_error *err)
{
    dc_status st = DC_OK;
    for (size_t pass = 0, at = json_array_size(a->earlier);
         st == DC_OK && pass < (size_t)job->n_passes; pass++) {
        json_t *own = json_array();
        for (int i = 0; i < a->prompts.n; i++, at++) {
            json_array_append(own, json_array_get(answers, at));
            *max_batch = DC_MAX(*max_batch, dc_json_int(json_array_get(answers, at), "batch"));
        }
        st = dc_asks_collect(requests, a, job, own, err);
        json_decref(own);
    }
    return st;
}

static json_t *describe(const command *c, json_t *requests, const dc_asks *asks, const dc_job *job,
                        int max_batch, int pid)
{
    dc_launch written;
    dc_launch_read(&written, c->scenario, &job->settings.vars, NULL, &(dc_error){ "" });
    json_t *launch = dc_launch_describe(&written),
           *json = dc_asks_outcome(requests, asks, job, launch, "command");
    int batch = job->settings.engine.batch;
    dc_json_extend(dc_json_at(json, "observed"),
                   json_pack("{si si}", "pid", pid, "max_batch", max_batch ? max_batch : batch));
    if (!max_batch && batch > 1)
        json_array_append_new(dc_json_at(json, "notes"),
                              json_string("the command's answers have no \"batch\", so detcheck "
                                          "cannot confirm that it used ${batch}"));
    json_decref(launch);
    dc_launch_release(&written);
    return json;
}

static dc_status run_command(dc_outcome *out, dc_target *target, const dc_job *job,
                             const dc_watch *watch, dc_error *err)
{
    command *c = (command *)target;
    if (!c->scratch) DC_TRY(dc_path_make_scratch(&c->scratch, err));
    char *in = dc_format("%s/%d.in.jsonl", c->scratch, c->n_runs),
         *path = dc_format("%s/%d.out", c->scratch, c->n_runs);
    c->n_runs++;
    json_t *own =
               json_pack("{ss ss si}", "in", in, "out", path, "batch", job->settings.engine.batch),
           *answers = NULL, *requests = json_array();
    dc_launch launch = { 0 };
    dc_asks asks;
    int n_lines = 0, pid = 0, max_batch = 0;
    dc_status st = dc_asks_plan(&asks, job, err);
    if (st == DC_OK) st = write_requests(&n_lines, in, &asks, job, err);
    if (st == DC_OK) st = dc_launch_read(&launch, c->scenario, &job->settings.vars, own, err);
    if (st == DC_OK) st = execute(&pid, c, &launch, watch, err);
    if (st == DC_OK)
        st = dc_path_is_folder(path) ? dc_traces_load_answers(&answers, path, err)
                                     : read_lines(&answers, path, err);
    if (st == DC_OK && json_array_size(answers) != (size_t)n_lines)
        st = dc_fail(err, "the command gave %zu answers to %d requests", json_array_size(answers),
                     n_lines);
    if (st == DC_OK) st = collect(requests, &max_batch, answers, &asks, job, err);
    if (st == DC_OK) *out = dc_outcome_of(describe(c, requests, &asks, job, max_batch, pid));
    dc_launch_release(&launch);
    dc_asks_release(&asks);
    json_decref(requests);
    json_decref(answers);
    json_decref(own);
    free(path);
    free(in);
    return st;
}

static dc_status judge_trace(const json_t **out, dc_target *target, const char *path,
                             const dc_watch *watch, dc_error *err)
{
    command *c = (command *)target;
    if (dc_python_judge_trace(out, &c->python, c->model, path, watch, err) == DC_OK) return DC_OK;
    return dc_fail(err, "transformers could not check a trace: %s", err->message);
}

static void close_command(dc_target *target)
{
    command *c = (command *)target;
    dc_python_release(&c->python);
    dc_path_remove_scratch(c->scratch);
    free(c->log.path);
    free(c);
}

dc_status dc_program_open(dc_target **out, const dc_scenario *scenario, const dc_inputs *inputs,
                          const char *folder, dc_error *err)
{
    for (int i = 0; i < scenario->matrix.runs.n; i++) {
        const dc_settings *run = &scenario->matrix.runs.at[i].settings;
        if (run->engine.batch > 1 && dc_vars_get(&run->vars, "batch"))
            return dc_node_fail(err, scenario->launch,
                                "the var 'batch' hides the batch size from the command; rename it");
    }
    command c = {
        { run_command, close_command, { .restart = true, .reprompt = true } },
        scenario,
        { dc_path_resolve(folder, "command.log") },
        .python = { .secrets = &scenario->secrets, { dc_path_resolve(folder, "torch.log") }, -1 },
        .model = inputs->refused_model
    };
    if (c.model && (scenario->diagnose.audit || scenario->audits))
        c.target.judge_trace = judge_trace;
    *out = dc_memdup(&c, 1, sizeof c);
    return DC_OK;
}
