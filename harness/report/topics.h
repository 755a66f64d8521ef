/* topics.h: what the files that put a finding into words have in common. */
#ifndef DC_TOPICS_H
#define DC_TOPICS_H

#include "harness/report/words.h"

static inline bool is(const json_t *finding, const char *key, const char *value)
{
    return dc_streq(dc_json_string(finding, key), value);
}

static inline double number_at(const json_t *value, const char *list, size_t i)
{
    return dc_json_to_double(json_array_get(dc_json_at(value, list), i));
}

/* NULL for a difference between two outputs. */
static inline const char *anomaly_of(const json_t *finding)
{
    return is(finding, "kind", "not_finite")       ? "a NaN or an infinity"
           : is(finding, "kind", "ranks_disagree") ? "ranks that disagree"
           : is(finding, "kind", "audit")          ? "an op outside its rounding bound"
                                                   : NULL;
}

static inline bool is_probed(const json_t *f)
{
    return dc_json_at(f, "steps") || dc_json_at(f, "inside");
}

/* Its tensor is one number that stands for a token, or for an ending. */
static inline bool is_choice(const json_t *f)
{
    return is(f, "op", "sample") || is(f, "op", "append") || is(f, "op", "stop");
}

static inline bool is_after_logits(const json_t *f)
{
    return is_choice(f) || is(f, "op", "scores") || is(f, "op", "logprob");
}

/* class_words.c */
void dc_say_class(dc_lines *lines, const json_t *finding);

/* effect_words.c */
void dc_say_flakiness(dc_lines *lines, const json_t *finding);
void dc_say_growth(dc_lines *lines, const json_t *finding);
void dc_say_output(dc_lines *lines, const json_t *finding);

/* fix_words.c */
void dc_say_fix(dc_lines *lines, const json_t *finding);
void dc_say_threshold(dc_lines *lines, const json_t *finding);
void dc_say_repro(dc_lines *lines, const json_t *finding);

#endif
