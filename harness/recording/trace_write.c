#include "harness/recording/trace.h"
#include "harness/scenario/settings.h"
#include "kernels/formats.h"

static dc_ints positions_of(const dc_track *track, int tap)
{
    dc_ints positions = { 0 };
    for (int i = 0; i < track->tokens.n; i++)
        if (dc_track_row(track, (dc_site){ tap, i }).values) DC_PUSH(positions, i);
    return positions;
}

static dc_stored_tensor vector_of(char *name, int n)
{
    return (dc_stored_tensor){ name, "I32", 1, { n }, .size = n * sizeof(int32_t) };
}

static json_t *as_text(json_t *value)
{
    char *text = json_dumps(value, JSON_COMPACT);
    json_t *string = json_string(text);
    json_decref(value);
    free(text);
    return string;
}

static void write_header(FILE *file, const dc_track *track, const char *engine)
{
    DC_LIST(dc_stored_tensor) tensors = { 0 };
    json_t *order = json_array();
    DC_PUSH(tensors, vector_of(dc_strdup("tokens"), track->tokens.n));
    for (int i = 0; i < track->graph->taps.n; i++) {
        const dc_tap *tap = &track->graph->taps.at[i];
        const dc_number_format *format = &dc_formats[dc_track_dtype(track, i)];
        dc_ints positions = positions_of(track, i);
        DC_PUSH(tensors,
                (dc_stored_tensor){ dc_strdup(tap->name),
                                    tap->roles & DC_ROLE_INTEGER ? "I32" : format->stored_name,
                                    2,
                                    { positions.n, tap->width },
                                    .size = format->size * positions.n * tap->width });
        if (positions.n < track->tokens.n)
            DC_PUSH(tensors, vector_of(dc_format("%s.positions", tap->name), positions.n));
        json_array_append_new(order, json_string(tap->name));
        free(positions.at);
    }
    json_t *metadata =
        json_pack("{so ss ss so so}", "detcheck_trace", json_sprintf("%d", DC_TRACE_FORMAT),
                  "dtype", dc_formats[track->dtype].name, "engine", engine, "prompt_tokens",
                  json_sprintf("%d", track->n_prompt), "order", as_text(order));
    if (track->generate)
        json_object_set_new(metadata, "generate",
                            as_text(dc_settings_to_json(
                                &(dc_settings){ .generate = *track->generate }, "generate")));
    if (dc_format_is_fp8(track->kv_dtype))
        dc_json_extend(metadata, json_pack("{ss so}", "kv_dtype", dc_formats[track->kv_dtype].name,
                                           "kv_scale", json_sprintf("%.9g", track->kv_scale)));
    if (track->is_recomputed)
        dc_json_extend(metadata, json_pack("{ss so}", "recomputed", "1", "recomputed_from",
                                           json_sprintf("%d", track->recomputed_from)));
    dc_text header = { 0 };
    dc_safetensors_add_header(&header, tensors.at, tensors.n, metadata);
    fwrite(header.bytes, 1, header.size, file);
    free(header.bytes);
    json_decref(metadata);
    for (int i = 0; i < tensors.n; i++)
        free(tensors.at[i].name);
    free(tensors.at);
}

static void write_tap(FILE *file, const dc_track *track, int index)
{
    const dc_tap *tap = &track->graph->taps.at[index];
    int32_t *stored = dc_alloc(tap->width, sizeof *stored);
    dc_ints positions = positions_of(track, index);
    for (int i = 0; i < track->tokens.n; i++) {
        const float *row = dc_track_row(track, (dc_site){ index, i }).values;
        if (!row) continue;
        for (int j = 0; j < tap->width; j++)
            if (tap->roles & DC_ROLE_INTEGER)
                stored[j] = (int32_t)row[j];
            else
                dc_store(stored, j, row[j], dc_track_dtype(track, index));
        fwrite(stored, dc_formats[dc_track_dtype(track, index)].size, tap->width, file);
    }
    if (positions.n && positions.n < track->tokens.n)
        fwrite(positions.at, sizeof(int), positions.n, file);
    free(positions.at);
    free(stored);
}

dc_status dc_trace_write(const char *path, const dc_track *track, const char *engine, dc_error *err)
{
    dc_draft draft;
    DC_TRY(dc_draft_begin(&draft, path, err));
    write_header(draft.file, track, engine);
    fwrite(track->tokens.at, sizeof(int), track->tokens.n, draft.file);
    for (int tap = 0; tap < track->graph->taps.n; tap++)
        write_tap(draft.file, track, tap);
    return dc_draft_commit(&draft, err);
}
