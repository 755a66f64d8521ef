#include "harness/run/parcels.h"

void dc_parcel_write(FILE *file, const dc_parcel *parcel, const void *elements)
{
    size_t size = dc_parcel_size(parcel);
    fwrite(parcel, sizeof *parcel, 1, file);
    fwrite(elements, 1, size, file);
    fwrite(&(uint64_t){ 0 }, 1, DC_ROUND_UP(size, 8) - size, file);
}

const dc_parcel *dc_parcel_next(const dc_mapping *file, const dc_parcel *previous)
{
    size_t at = previous ? (const unsigned char *)(previous + 1) - file->bytes +
                               DC_ROUND_UP(dc_parcel_size(previous), 8)
                         : 0;
    return at < file->size ? (const dc_parcel *)(file->bytes + at) : NULL;
}

const dc_parcel *dc_parcel_find(const dc_mapping *file, const char *subject, const char *name)
{
    const dc_parcel *latest = NULL;
    EACH_PARCEL (parcel, file)
        if (dc_streq(parcel->subject, subject) && dc_streq(parcel->name, name)) latest = parcel;
    return latest;
}
