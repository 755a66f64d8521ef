/* parcels.h: whole tensors, streamed by a worker to a scratch file and mapped by its parent. The
 * format is private to one build. */
#ifndef DC_PARCELS_H
#define DC_PARCELS_H

#include "base/file.h"

#include <stdint.h>
#include <stdio.h>

/* Either one row of a tap, or one of the auditor's exhibits, which has a subject. */
typedef struct {
    char subject[16], name[40];
    int32_t tap, request, position;
    int32_t rows, width, element_size;
} dc_parcel;

void dc_parcel_write(FILE *file, const dc_parcel *parcel, const void *elements);

/* The one after `previous`, or the first if that is NULL; NULL at the end. */
const dc_parcel *dc_parcel_next(const dc_mapping *file, const dc_parcel *previous);

#define EACH_PARCEL(parcel, file) \
    for (const dc_parcel *parcel = NULL; ((parcel) = dc_parcel_next(file, parcel));)

static inline const void *dc_parcel_elements(const dc_parcel *parcel)
{
    return parcel + 1;
}

static inline size_t dc_parcel_size(const dc_parcel *parcel)
{
    return (size_t)parcel->rows * parcel->width * parcel->element_size;
}

/* The latest exhibit of that name about a subject, or NULL. */
const dc_parcel *dc_parcel_find(const dc_mapping *file, const char *subject, const char *name);

#endif
