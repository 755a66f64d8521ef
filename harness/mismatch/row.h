/* row.h: from the fields of one row of a dump to a rollout.
 *
 * Trainers lay a row out in three ways: a prompt beside a response; the whole sequence with
 * logprobs for its end (slime); or everything as long as the whole sequence, padding included, with
 * a mask (NeMo-RL). One rule reads them all: every list ends where the sequence ends. */
#ifndef DC_ROW_H
#define DC_ROW_H

#include "harness/mismatch/line.h"
#include "harness/mismatch/rollouts.h"

enum { DC_N_FIELDS = 13 };

/* The user's own names for fields. Zeroed is none; the strings are borrowed. */
typedef struct {
    const char *names[DC_N_FIELDS];
    unsigned met;     /* bit 1 << field for each that some row had */
    bool has_mask;    /* some row had one for its response, and not only for its padding */
    char used[2][64]; /* by side: where the latest row had its logprobs, or "" */
} dc_fields;

dc_status dc_fields_map(dc_fields *fields, const char *role_is_name, dc_error *err);
dc_status dc_fields_check_met(const dc_fields *fields, dc_error *err);
bool dc_fields_count_all(const dc_fields *fields); /* the user has said that there is no mask */

/* Every name that a row's own keys are looked up by, in lower case. */
void dc_fields_list(dc_strings *out, const dc_fields *fields);

/* `row` lies within `line`. Plain `logprobs` are those of `own_side`, unless another field has that
 * side. Release `out` whether or not this succeeds. */
dc_status dc_row_read(dc_rollout *out, const json_t *row, const dc_json_line *line,
                      dc_fields *fields, int own_side, dc_error *err);

#endif
