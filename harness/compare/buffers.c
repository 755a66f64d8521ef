#include "harness/compare/buffers.h"

/* The narrowest type that holds all its values, whatever it is stored in. */
static int precision_of(const json_t *buffer)
{
    return DC_MAX(dc_dtype_by_name(dc_json_string(buffer, "exact_in")), DC_FP32);
}

static bool differ(const json_t *a, const json_t *b)
{
    return a && b && !dc_streq(dc_json_string(a, "sha256"), dc_json_string(b, "sha256"));
}

static void blame_rounding(dc_finding *f, const char *buffer, const char *run, int dtype)
{
    dc_finding_hint(f, "the buffer %s was rounded to %s in %s", buffer, dc_dtype_names[dtype], run);
    if (!dc_may_be_rounding(&f->facts)) return;
    f->facts.is_accounted_for = DC_NO;
    dc_finding_lacks(f, "the traces use different RoPE frequencies, which is more than noise; load "
                        "the model in its dtype instead of casting it");
}

void dc_buffers_examine(dc_finding *f, const dc_pair *pair)
{
    json_t *buffers[2], *first;
    for (int side = 0; side < 2; side++) {
        const char *text = pair->sides[side].track.buffers;
        buffers[side] = text ? json_loads(text, 0, NULL) : NULL;
    }
    const char *name, *other = NULL;
    bool is_blamed = false;
    json_object_foreach (buffers[0], name, first) {
        const json_t *second = json_object_get(buffers[1], name);
        if (!differ(first, second)) continue;
        int dtypes[] = { precision_of(first), precision_of(second) }, side = dtypes[1] > dtypes[0];
        if (dtypes[0] == dtypes[1] || !dc_ends_with(name, "inv_freq")) {
            if (!other) other = name;
        } else if (!is_blamed) {
            blame_rounding(f, name, pair->sides[side].id.run, dtypes[side]);
            is_blamed = true;
        }
    }
    if (other) dc_finding_hint(f, "the buffer %s has other values in the two models", other);
    json_decref(buffers[0]);
    json_decref(buffers[1]);
}
