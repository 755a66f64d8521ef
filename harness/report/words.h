/* words.h: the sentences of a report, made from a result alone, so that every renderer says the
 * same. They are plain text on one line, with untrusted bytes made visible. */
#ifndef DC_WORDS_H
#define DC_WORDS_H

#include "base/json.h"

typedef struct {
    char *label, *text;
} dc_line;

typedef DC_LIST(dc_line) dc_lines;
void dc_lines_release(dc_lines *lines);

DC_NONNULL char *dc_words_visible(char *text); /* takes it over */

#define DC_SAY(lines, label, ...) \
    DC_PUSH(*(lines), (dc_line){ dc_strdup(label), dc_words_visible(dc_format(__VA_ARGS__)) })

/* The caller frees each string. */
DC_NONNULL char *dc_words_headline(const json_t *result); /* what follows the verdict */
DC_NONNULL char *dc_words_subject(const json_t *result);  /* the model and where it ran */
DC_NONNULL char *dc_words_evidence(const json_t *run);    /* that its variation took place */
DC_NONNULL char *dc_words_finding_headline(const json_t *finding, const char *compared);
DC_NONNULL char *dc_words_finding_title(const json_t *finding);
DC_NONNULL char *dc_words_side(const json_t *finding, int side); /* 0 is what it is compared with */
DC_NONNULL char *dc_words_fix(const json_t *fix);                /* as flags for the command line */
DC_NONNULL char *dc_words_value(const json_t *value);

DC_NONNULL const char *dc_words_item(const json_t *list, size_t i); /* "" unless it is a string */
int dc_words_count_finished(const json_t *result);                  /* of its runs */
bool dc_words_is_diff(const char *axis);     /* of `detcheck diff`, which runs nothing */
const char *dc_words_grade(int exit_status); /* "passed", "failed" or "error" */

/* What can be said of a finding, in the order in which it is said. */
enum {
    DC_TOPIC_CLASS = 1 << 0, /* with the cause */
    DC_TOPIC_PLACE = 1 << 1,
    DC_TOPIC_PLANS = 1 << 2,
    DC_TOPIC_ELEMENTS = 1 << 3, /* with hints, and other places */
    DC_TOPIC_FLAKINESS = 1 << 4,
    DC_TOPIC_GROWTH = 1 << 5,
    DC_TOPIC_OUTPUT = 1 << 6,
    DC_TOPIC_CHANGES = 1 << 7,
    DC_TOPIC_FIX = 1 << 8,
    DC_TOPIC_THRESHOLD = 1 << 9,
    DC_TOPIC_REPRO = 1 << 10,
    DC_TOPIC_ALL = (1 << 11) - 1,
};

dc_lines dc_words_finding(const json_t *finding, unsigned topics);

enum {
    DC_OUTCOME_SUPPORT = 1 << 0,   /* controls, audit, limits and notes */
    DC_OUTCOME_JUDGEMENT = 1 << 1, /* golden and expectation, which decide the exit status */
    DC_OUTCOME_GAP = 1 << 2,       /* the statistics of a mismatch */
    DC_OUTCOME_ALL = (1 << 3) - 1,
};

dc_lines dc_words_outcome(const json_t *result, unsigned parts);
dc_lines dc_words_errors(const json_t *result);

/* Of a server, for a reader who has never used detcheck. The digest says what changed, under what,
 * and what to do next; it is empty for another target, and the headline is then NULL. */
char *dc_words_server_headline(const json_t *result);
dc_lines dc_words_digest(const json_t *result);
void dc_words_inside(dc_lines *lines,
                     const json_t *finding); /* the steps in which a probe saw it */

void dc_words_changes(dc_lines *lines, const char *label, const json_t *changes);

/* Eight digits that stand for all of a run's "tokens", or for the finest thing that it shows. */
const char *dc_words_finest(const json_t *result); /* "logits" or "logprobs" */
void dc_words_run_hash(char out[9], const json_t *run, const char *what);

#endif
