#include "harness/report/record.h"
#include "harness/report/report.h"
#include "harness/report/words.h"

#include <string.h>

enum { MAX_RUNS_SHOWN = 24, MAX_FINDINGS_SHOWN = 3, MAX_LABEL = 16, MAX_COLUMN = 100 };

typedef struct {
    dc_text *out;
    bool colour;
    const char *finest;
} screen;

/* In bold, and in the colour of `status` if it has one. */
static void add_strong(screen s, const char *text, const char *status)
{
    const char *code = dc_streq(status, "identical") || dc_streq(status, "passed")  ? "1;32"
                       : dc_streq(status, "diverged") || dc_streq(status, "failed") ? "1;31"
                       : dc_streq(status, "error")                                  ? "1;33"
                                                                                    : "1";
    if (s.colour) dc_text_printf(s.out, "\033[%sm", code);
    dc_text_add_visible(s.out, text, strlen(text));
    if (s.colour) dc_text_puts(s.out, "\033[0m");
}

static void add_lines(screen s, dc_lines lines, const char *indent)
{
    int width = 0;
    for (int i = 0; i < lines.n; i++)
        if (strlen(lines.at[i].label) <= MAX_LABEL)
            width = DC_MAX(width, (int)strlen(lines.at[i].label));
    for (int i = 0; i < lines.n; i++)
        dc_text_printf(s.out, "%s%-*s  %s\n", indent, width, lines.at[i].label, lines.at[i].text);
    dc_lines_release(&lines);
}

static void add_run(screen s, const json_t *run, int id_width, int status_width)
{
    char logits[9], tokens[9], *id = dc_words_value(dc_json_at(run, "id")),
                               *evidence = dc_words_evidence(run);
    const char *status = dc_json_string(run, "status");
    dc_words_run_hash(logits, run, s.finest);
    dc_words_run_hash(tokens, run, "tokens");
    dc_text_printf(s.out, "  %-*s  %-8s  %-8s  ", id_width, id, logits, tokens);
    add_strong(s, status, status);
    dc_text_printf(s.out, "%*s  %s\n", DC_MAX(status_width - (int)strlen(status), 0), "", evidence);
    free(evidence);
    free(id);
}

/* Of a long list, the runs that have something to say. */
static void add_runs(screen s, const json_t *runs)
{
    size_t i, n_shown = 0;
    const json_t *run;
    int width = 3, status_width = 9;
    json_array_foreach (runs, i, run) {
        width = DC_MAX(width, (int)strnlen(dc_json_string(run, "id"), MAX_COLUMN));
        status_width = DC_MAX(status_width, (int)strnlen(dc_json_string(run, "status"), MAX_LABEL));
    }
    if (json_array_size(runs))
        dc_text_printf(s.out, "\n  %-*s  %-8s  tokens\n", width, "run", s.finest);
    json_array_foreach (runs, i, run) {
        bool is_dull = json_array_size(runs) > MAX_RUNS_SHOWN &&
                       dc_streq(dc_json_string(run, "status"), "identical");
        if (is_dull || n_shown == MAX_RUNS_SHOWN) continue;
        add_run(s, run, width, status_width);
        n_shown++;
    }
    if (n_shown < json_array_size(runs))
        dc_text_printf(s.out, "  ... and %zu more in the report\n",
                       json_array_size(runs) - n_shown);
}

void dc_report_terminal(dc_text *out, const json_t *result, const char *html_path, bool colour)
{
    screen s = { out, colour, dc_words_finest(result) };
    const char *verdict = dc_json_string(result, "verdict");
    char *headline = dc_words_headline(result), *subject = dc_words_subject(result);
    add_strong(s, verdict, verdict);
    dc_text_printf(out, ": %s\n  %s\n", headline, subject);
    free(subject);
    free(headline);
    dc_lines digest = dc_words_digest(result);
    dc_text_puts(out, digest.n ? "\n" : "");
    add_lines(s, digest, "");
    add_runs(s, dc_json_at(result, "runs"));

    const json_t *findings = dc_json_at(result, "findings");
    size_t n_findings = json_array_size(findings);
    bool has_said_remedies = dc_json_at(result, "remedies") && digest.n;
    for (size_t i = 0; i < DC_MIN(n_findings, MAX_FINDINGS_SHOWN); i++) {
        const json_t *f = json_array_get(findings, i);
        unsigned topics = has_said_remedies && !dc_json_at(f, "pinned")
                              ? DC_TOPIC_ALL & ~DC_TOPIC_FIX
                              : DC_TOPIC_ALL;
        char *title = dc_words_finding_title(f);
        dc_text_puts(out, "\n");
        add_strong(s, title, "");
        dc_text_puts(out, "\n");
        add_lines(s, dc_words_finding(f, topics), "  ");
        free(title);
    }
    if (n_findings > MAX_FINDINGS_SHOWN)
        dc_text_printf(out, "\n... and %zu more in the report\n", n_findings - MAX_FINDINGS_SHOWN);

    dc_lines outcome = dc_words_outcome(result, DC_OUTCOME_ALL);
    if (html_path) DC_SAY(&outcome, "report", "%s", html_path);
    dc_text_puts(out, "\n");
    add_lines(s, outcome, "");
}

void dc_report_terminal_list(dc_text *out, const json_t *results, const char *index_path,
                             bool colour)
{
    const char *name;
    const json_t *result;
    int width = 0;
    json_object_foreach ((json_t *)results, name, result)
        width = DC_MAX(width, (int)strnlen(name, MAX_COLUMN));
    json_object_foreach ((json_t *)results, name, result) {
        const char *grade = dc_words_grade(dc_record_status(result));
        char *headline = dc_words_headline(result), *shown = dc_words_visible(dc_strdup(name));
        add_strong((screen){ out, colour }, grade, grade);
        dc_text_printf(out, "%*s%-*s  %s\n", 8 - (int)strlen(grade), "", width, shown, headline);
        free(shown);
        free(headline);
    }
    dc_lines lines = { 0 };
    if (index_path) DC_SAY(&lines, "index", "%s", index_path);
    dc_text_puts(out, index_path ? "\n" : "");
    add_lines((screen){ out, colour }, lines, "");
}
