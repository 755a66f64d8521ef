/* pair.h: the finding about two traces of one request. */
#ifndef DC_PAIR_H
#define DC_PAIR_H

#include "engine/model/model.h"

typedef struct {
    const char *paths[2], *names[2];
    const dc_model *model; /* to audit both against, or NULL */
    double coverage;       /* of that audit, or 0 to choose */
    json_t *result;        /* whose "audit" and "notes" it adds to, or NULL */
} dc_trace_pair;

/* Adds to `finding` all that the tensors show, with "only_rounding" if nothing is beyond that.
 * *is_found is false, and the finding is as it was, if they are equal and sound. It is an error if
 * they share no row. */
dc_status dc_trace_pair_compare(bool *is_found, json_t *finding, const dc_trace_pair *pair,
                                dc_error *err);

#endif
