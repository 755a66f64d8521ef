/* snapshot.h: a result.json made small and portable, so that it can be stored and compared.
 *
 * A snapshot has the shape of its result, with these changes:
 *  - What depends on the machine or the clock becomes "(any)". The field must still be there.
 *  - A list of objects becomes an object of columns, and "#" is its length. So "runs": [{"id": "a",
 *    "n": 1}, {"id": "b", "n": 1}] becomes "runs": {"#": 2, "id": ["a", "b"], "n": 1}. A value that
 *    all items share is given once, and "(absent)" stands for an item without the field.
 *    `findings` stays a list.
 *  - A long list becomes its length and a digest.
 * Only lists without objects are digested, so a new field changes nothing that is stored. */
#ifndef DC_SNAPSHOT_H
#define DC_SNAPSHOT_H

#include <jansson.h>

/* What these return lives until the test ends. */
json_t *snapshot_of(const json_t *result);
const char *snapshot_text(const json_t *snapshot);

/* A line for each field of `expected` that `actual` lacks or has otherwise; "" if there is none.
 * `actual` may have more fields, more taps, and more audited elements of the kind `other`. */
const char *snapshot_differences(const json_t *expected, const json_t *actual);

#endif
