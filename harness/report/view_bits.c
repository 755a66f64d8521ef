/* The elements in which two rows differ, as sign, exponent and mantissa. */
#include "harness/report/view.h"

enum { MAX_ELEMENTS = 8 };

typedef struct {
    const char *dtype;
    int widths[3];
} layout;

static const layout layouts[] = { { "fp32", { 1, 8, 23 } },
                                  { "fp16", { 1, 5, 10 } },
                                  { "bf16", { 1, 8, 7 } } };

static unsigned long bits_of(const json_t *element, int side)
{
    const char *hex = json_string_value(json_array_get(dc_json_at(element, "bits"), side));
    return hex ? strtoul(hex, NULL, 16) : 0;
}

static json_t *side_view(const layout *l, const json_t *element, int side)
{
    unsigned long own = bits_of(element, side), flipped = own ^ bits_of(element, !side);
    json_t *fields = json_array();
    int place = l->widths[0] + l->widths[1] + l->widths[2];
    for (int field = 0; field < 3; field++) {
        json_t *digits = json_array();
        for (int end = place - l->widths[field]; place > end;) {
            place--;
            json_array_append_new(digits, json_pack("{si sb}", "digit", (int)(own >> place & 1),
                                                    "differs", (int)(flipped >> place & 1)));
        }
        json_array_append_new(fields, json_pack("{so}", "digits", digits));
    }
    double value = dc_json_to_float(json_array_get(dc_json_at(element, "values"), side));
    return json_pack("{sb so sO* so}", "leads", side == 0, "value", json_sprintf("%.9g", value),
                     "hex", json_array_get(dc_json_at(element, "bits"), side), "fields", fields);
}

json_t *dc_view_bits(const json_t *elements)
{
    const json_t *listed = dc_json_at(elements, "first");
    const layout *l = NULL;
    for (int i = 0; i < DC_COUNT(layouts); i++)
        if (dc_streq(layouts[i].dtype, dc_json_string(elements, "dtype"))) l = &layouts[i];
    if (!l || !json_array_size(listed)) return NULL;
    json_t *rows = json_array();
    for (size_t i = 0; i < DC_MIN(json_array_size(listed), MAX_ELEMENTS); i++) {
        const json_t *element = json_array_get(listed, i);
        json_array_append_new(rows,
                              json_pack("{si sI s[oo]}", "index", dc_json_int(element, "index"),
                                        "ulps", (json_int_t)dc_json_long(element, "ulps"), "sides",
                                        side_view(l, element, 0), side_view(l, element, 1)));
    }
    return json_pack("{ss si si so}", "dtype", l->dtype, "n_listed", (int)json_array_size(rows),
                     "n_differing", dc_json_int(elements, "differing"), "elements", rows);
}
