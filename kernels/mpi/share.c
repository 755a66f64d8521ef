#include "kernels/mpi/share.h"

#include <string.h>

json_t *dc_share_json(const dc_world *world, int from, json_t *own)
{
    char *text = world->rank == from ? json_dumps(own, JSON_COMPACT) : NULL;
    size_t size = text ? strlen(text) : 0;
    dc_world_share(world, from, &size, sizeof size);
    if (!text) text = dc_alloc(size + 1, 1);
    dc_world_share(world, from, text, size);
    json_t *shared = json_loadb(text, size, JSON_ALLOW_NUL, NULL);
    free(text);
    json_decref(own);
    return shared;
}

json_t *dc_share_all_json(const dc_world *world, json_t *own)
{
    json_t *all = json_array();
    for (int from = 0; from < world->size; from++)
        json_array_append_new(all, dc_share_json(world, from, json_incref(own)));
    json_decref(own);
    return all;
}
