#include "base/file.h"
#include "base/watch.h"
#include "harness/check/check.h"
#include "harness/check/shards.h"
#include "harness/cli/cli.h"
#include "harness/cli/starter.h"
#include "harness/report/record.h"
#include "harness/result/result.h"

#include <getopt.h>
#include <string.h>

static const char usage[] =
    "Usage: detcheck run SCENARIO... [--out DIR] [--set KEY=VALUE]... [--update-golden]\n"
    "                    [--shard I/N] [--bisect]\n"
    "       detcheck run URL [OPTION]... [-- COMMAND...]\n"
    "\n"
    "Runs each scenario's prompts under its variations, and compares the outputs. If they differ,\n"
    "it names the first tensor, says whether that is rounding or a bug, and confirms a fix.\n"
    "\n"
    "A URL is that of a server. It gets built-in prompts: repeated, under load, and from its "
    "prefix\n"
    "cache. With a COMMAND, detcheck starts it, restarts it, looks inside it, and tries the known\n"
    "remedies. The scenario that was used is saved beside the report.\n"
    "\n"
    "  --out DIR        where result.json and the reports go (default: reports/NAME); with\n"
    "                   several scenarios, each gets DIR/NAME, under DIR/index.html\n"
    "  --set KEY=VALUE  override a dotted key with a YAML value: --set vary.batch=[1,8]\n"
    "  --update-golden  write the baseline to the scenario's golden instead of checking it\n"
    "  --shard I/N      make only share I of the runs, from 1; 'detcheck report' merges them\n"
    "  --bisect         exit with 125 in place of 2, so that 'git bisect run' skips the commit\n"
    "\n"
    "Exit status: 0 as expected; 1 not as expected, or the golden does not match;\n"
    "2 the check could not be made.\n";

enum { BISECT_SKIP = 125, BISECT_ABORT = 130 };

/* A scenario of the command line. */
typedef struct {
    const char *path;
    dc_scenario *scenario; /* NULL if it cannot be loaded */
    char *name, *folder, *command;
    json_t *result; /* NULL until it is checked or refused */
} entry;

typedef struct {
    const char *out, *shard_text;
    dc_strings sets;
    char **start; /* the COMMAND, or NULL */
    bool update_golden, bisects;
    bool has_refusal; /* a scenario did not load */
    json_t *shard;
    entry *entries;
    int n_entries;
} request;

/* Secrets are crossed out word by word, before quoting can split one. */
static char *command_for(const char *path, const request *r)
{
    json_t *words = json_pack("[o]", dc_json_from_string(path)), *word;
    for (int i = 0; i < r->sets.n; i++) {
        json_array_append_new(words, json_string("--set"));
        json_array_append_new(words, dc_json_from_string(r->sets.at[i]));
    }
    for (char **at = r->start ? r->start - 1 : NULL; at && *at; at++)
        json_array_append_new(words, dc_json_from_string(at < r->start ? "--" : *at));
    dc_document document = { 0 };
    dc_strings secrets = { 0 };
    if (dc_is_url(path)) dc_secrets_collect(&secrets, dc_node_from_json(&document, words, "", 0));
    dc_secrets_hide_in_json(words, &secrets);
    dc_text line = { 0 };
    dc_text_puts(&line, "detcheck run");
    size_t i;
    json_array_foreach (words, i, word)
        dc_text_add_shell_word(&line, json_string_value(word));
    dc_strings_free(&secrets);
    dc_document_release(&document);
    json_decref(words);
    return dc_text_take(&line);
}

/* If that fails, so will the last save, which tells of it. */
static void keep(const json_t *result, const char *folder, const char *scenario_path)
{
    dc_cli_save(result, folder, scenario_path, &(dc_error){ "" });
}

/* A scenario that did not load cannot tell which values are secrets. So if there is one, all count
 * that a --set could give to a server or a command. */
static void hide_secrets(json_t *text, const request *r, const entry *e)
{
    dc_strings guessed = { 0 };
    for (int i = 0; r->has_refusal && i < r->sets.n; i++) {
        const char *set = r->sets.at[i], *equals = strchr(set, '=');
        if (equals && (dc_starts_with(set, "server") || dc_starts_with(set, "command") ||
                       dc_starts_with(set, "vars")))
            dc_secrets_add(&guessed, equals + 1);
    }
    dc_secrets_hide_in_json(text, &guessed);
    if (e->scenario) dc_secrets_hide_in_json(text, &e->scenario->secrets);
    dc_strings_free(&guessed);
}

/* A mistyped path gets no folder and no line in the index, where it would stay for good. */
static bool has_report(const request *r, const entry *e)
{
    return dc_path_exists(e->path) || dc_path_exists(e->folder) || (r->out && r->n_entries == 1);
}

/* Replaces the scenario's report by an error, so that an earlier pass does not stand for this
 * check. The caller owns the result. */
static json_t *save_error(const request *r, const entry *e, const char *why)
{
    json_t *result = dc_result_blank(e->name, e->command,
                                     e->scenario ? e->scenario->compare : (dc_compare){ 0 }),
           *expect = e->scenario ? json_incref(e->scenario->expect)
                                 : json_pack("{ss}", "verdict", "identical");
    dc_json_add_line(dc_json_at(result, "errors"), "%s", why);
    dc_verdict_settle(result, expect);
    json_decref(expect);
    hide_secrets(dc_json_at(result, "errors"), r, e);
    hide_secrets(dc_json_at(result, "command"), r, e);
    if (has_report(r, e)) keep(result, e->folder, e->path);
    return result;
}

static int run_one(const request *r, entry *e)
{
    json_t *shard = json_copy(r->shard);
    dc_error err;
    dc_status st = dc_check(&e->result, e->scenario,
                            &(dc_check_options){ r->update_golden, e->command, e->folder,
                                                 dc_cli_progress(), .shard = shard, .save = keep },
                            &err);
    json_decref(shard);
    if (st == DC_OK) return dc_cli_publish(e->result, e->folder, e->path);
    e->result = save_error(r, e, err.message);
    return dc_cli_error("%s", err.message);
}

static const char *out_folder(const request *r)
{
    return r->out ? r->out : "reports";
}

static int write_index(const request *r)
{
    json_t *results = json_array();
    for (int i = 0; i < r->n_entries; i++)
        if (has_report(r, &r->entries[i])) json_array_append(results, r->entries[i].result);
    bool is_empty = !json_array_size(results);
    dc_error err;
    dc_status st = is_empty ? DC_OK : dc_cli_index(results, out_folder(r), &err);
    json_decref(results);
    if (st != DC_OK) return dc_cli_error("%s", err.message);
    if (!is_empty) printf("\nAll scenarios: %s/index.html\n", out_folder(r));
    return DC_EXIT_PASSED;
}

/* Takes the COMMAND off the arguments. Only after a URL does -- start one. */
static char **split_off_command(int *argc, char **argv)
{
    int dashes = dc_name_index((const char *const *)argv, "--");
    for (int i = 1; i < dashes; i++) {
        if (!dc_is_url(argv[i])) continue;
        argv[ *argc = dashes] = NULL;
        return argv + dashes + 1;
    }
    return NULL;
}

static dc_status read_arguments(request *r, int argc, char **argv, dc_error *err)
{
    static const struct option options[] = {
        { "out", required_argument, NULL, 'o' },     { "set", required_argument, NULL, 's' },
        { "update-golden", no_argument, NULL, 'u' }, { "shard", required_argument, NULL, 'n' },
        { "bisect", no_argument, NULL, 'b' },        { 0 }
    };
    for (int option; (option = getopt_long(argc, argv, ":", options, NULL)) != -1;) {
        switch (option) {
        case 'o': r->out = optarg; break;
        case 's': DC_PUSH(r->sets, dc_strdup(optarg)); break;
        case 'u': r->update_golden = true; break;
        case 'b': r->bisects = true; break;
        case 'n': r->shard_text = optarg; break;
        default: return dc_cli_bad_option(option, argv, "run", err);
        }
    }
    if (r->out && !*r->out) return dc_fail(err, "--out needs a folder");
    if (r->start && (!*r->start || argc - optind != 1))
        return dc_fail(err, "-- goes between one URL and the command that starts its server");
    return optind < argc ? DC_OK : dc_fail(err, "which scenario or URL? See 'detcheck run --help'");
}

/* The name in the latest report that the file at `path` left; or NULL. The caller frees it. */
static char *name_in_reports(const request *r, const char *path)
{
    dc_strings folders = { 0 };
    DC_PUSH(folders, dc_strdup(out_folder(r)));
    dc_path_list(&folders, out_folder(r), "", &(dc_error){ "" });
    char *plain = command_for(path, &(request){ 0 }), *with_sets = dc_format("%s --set ", plain);
    json_t *latest = NULL, *result;
    for (int i = 0; i < folders.n; i++) {
        if (!dc_path_is_folder(folders.at[i]) ||
            dc_result_load(&result, folders.at[i], &(dc_error){ "" }) != DC_OK)
            continue;
        const char *command = dc_json_string(result, "command");
        bool is_it =
            (dc_streq(command, plain) || dc_starts_with(command, with_sets)) &&
            strcmp(dc_json_string(result, "started"), dc_json_string(latest, "started")) > 0;
        json_decref(is_it ? latest : result);
        if (is_it) latest = result;
    }
    char *name = latest ? dc_strdup(dc_json_string(latest, "scenario")) : NULL;
    json_decref(latest);
    free(with_sets);
    free(plain);
    dc_strings_free(&folders);
    return name;
}

static void choose_folder(entry *e, const request *r)
{
    char *folder = e->scenario ? dc_strdup(e->name) : dc_record_folder(e->name);
    e->folder =
        r->out && r->n_entries == 1 ? dc_strdup(r->out) : dc_format("%s/%s", out_folder(r), folder);
    free(folder);
}

static dc_status load_file(entry *e, const request *r, dc_error *err)
{
    dc_status st = dc_scenario_load(&e->scenario, e->path, &r->sets, err);
    e->name = st == DC_OK ? dc_strdup(e->scenario->name) : dc_scenario_peek_name(e->path, &r->sets);
    if (!e->name) e->name = name_in_reports(r, e->path);
    if (!e->name) e->name = dc_path_stem(e->path);
    choose_folder(e, r);
    return st;
}

static dc_status load_url(entry *e, const request *r, dc_error *err)
{
    e->name = dc_scenario_peek_name("", &r->sets);
    if (!e->name) e->name = dc_starter_name(e->path);
    choose_folder(e, r);
    return dc_starter_load(&e->scenario, &(dc_starter){ e->path, r->start, &r->sets, e->folder },
                           err);
}

/* The entry gets its name and its folder even if this fails. */
static dc_status load_entry(entry *e, const request *r, const char *path, dc_error *err)
{
    *e = (entry){ .path = path, .command = command_for(path, r) };
    dc_status st = (dc_is_url(path) ? load_url : load_file)(e, r, err);
    for (const entry *other = r->entries; st == DC_OK && other < e; other++)
        if (dc_streq(other->name, e->name))
            st =
                dc_fail(err, "%s and %s are both named '%s', so one report would replace the other",
                        other->path, path, e->name);
    return st;
}

/* All are read before any runs, so that a typing error in the last does not cost an hour. `err`
 * gets the first error. */
static dc_status load_entries(request *r, char **paths, dc_error *err)
{
    dc_status st = r->shard_text ? dc_shard_parse(&r->shard, r->shard_text, err) : DC_OK;
    r->entries = dc_alloc(r->n_entries, sizeof *r->entries);
    for (int i = 0; i < r->n_entries; i++) {
        entry *e = &r->entries[i];
        dc_error own;
        if (load_entry(e, r, paths[i], &own) == DC_OK) continue;
        r->has_refusal = true;
        e->result = save_error(r, e, own.message);
        if (st == DC_OK) st = dc_fail(err, "%s", own.message);
    }
    return st;
}

static int run_all(request *r, char **paths)
{
    dc_error err;
    dc_status st = load_entries(r, paths, &err);
    int worst = st == DC_OK ? DC_EXIT_PASSED : dc_cli_error("%s", err.message);
    entry *end = r->entries + r->n_entries;
    for (entry *e = r->entries; st == DC_OK && e < end; e++)
        json_decref(
            save_error(r, e, "the check did not finish: detcheck was killed, or is still running"));
    for (entry *e = r->entries; st == DC_OK && e < end && !dc_is_interrupted(); e++) {
        if (e > r->entries) puts("");
        int status = run_one(r, e);
        worst = DC_MAX(worst, status);
    }
    dc_error_set(&err, "this scenario was not run: %s",
                 st == DC_OK ? "detcheck was interrupted" : err.message);
    for (entry *e = r->entries; e < end; e++)
        if (!e->result) e->result = save_error(r, e, err.message);
    int status = r->n_entries > 1 && !r->shard_text ? write_index(r) : DC_EXIT_PASSED;
    if (r->n_entries == 1 && !r->shard_text && has_report(r, r->entries))
        dc_cli_remember(r->entries->result, out_folder(r), r->out != NULL);
    return DC_MAX(worst, status);
}

int dc_command_run(int argc, char **argv)
{
    char **start = split_off_command(&argc, argv);
    if (dc_cli_help(argc, argv, usage)) return DC_EXIT_PASSED;
    /* --bisect covers an error in the options before it, too. */
    request r = { .start = start,
                  .bisects = dc_name_index((const char *const *)argv, "--bisect") >= 0 };
    dc_error err;
    if (read_arguments(&r, argc, argv, &err) == DC_OK) r.n_entries = argc - optind;
    int worst = r.n_entries ? run_all(&r, argv + optind) : dc_cli_error("%s", err.message);
    for (int i = 0; i < r.n_entries; i++) {
        entry *e = &r.entries[i];
        dc_scenario_free(e->scenario);
        json_decref(e->result);
        free(e->name);
        free(e->folder);
        free(e->command);
    }
    free(r.entries);
    dc_strings_free(&r.sets);
    json_decref(r.shard);
    if (!r.bisects) return dc_is_interrupted() ? DC_EXIT_ERROR : worst;
    return dc_is_interrupted() ? BISECT_ABORT : worst == DC_EXIT_ERROR ? BISECT_SKIP : worst;
}
