/* line.h: one line of JSON that is mostly numbers. jansson makes an object of each, which is too
 * slow for millions, so lists of numbers are lifted out first and jansson reads what is left. */
#ifndef DC_LINE_H
#define DC_LINE_H

#include "base/json.h"

typedef struct {
    const double *at; /* true is 1, false 0 and null DC_NO_LOGPROB; NULL if there is no such list */
    int n;
} dc_numbers;

/* Zeroed is ready, and it can be used for line after line. */
typedef struct {
    json_t *json; /* in which each such list is [K], where K is its place in `ends` */
    DC_LIST(double) numbers;
    dc_ints ends;
    dc_text rest;
} dc_json_line;

/* Python's NaN and Infinity are numbers too. */
dc_status dc_json_line_parse(dc_json_line *line, const dc_text *text, dc_error *err);
void dc_json_line_release(dc_json_line *line);

/* Of a value within line->json: a list of numbers, which may be the only element of another. */
dc_numbers dc_json_line_numbers(const dc_json_line *line, const json_t *value);

#endif
