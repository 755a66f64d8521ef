/* python_json.h: Python writes NaN, Infinity and integers of any size into JSON, and jansson reads
 * none of them. */
#ifndef DC_PYTHON_JSON_H
#define DC_PYTHON_JSON_H

#include "base/text.h"

typedef enum {
    DC_NOT_FINITE_AS_STRING, /* "nan", "inf" or "-inf", as dc_json_to_double reads them */
    DC_NOT_FINITE_AS_NULL,   /* where it stands for an empty cell, as in pandas */
} dc_not_finite;

/* Rewrites the text as standard JSON, on the same lines. An integer beyond 64 bits gets quotes. */
void dc_python_json_mend(dc_text *text, dc_not_finite spelling);

#endif
