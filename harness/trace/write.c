#include "harness/trace/write.h"

#include "base/version.h"
#include "harness/run/parcels.h"
#include "harness/trace/trace.h"

char *dc_trace_path(const char *folder, int request)
{
    return dc_format("%s/%04d.safetensors", folder, request);
}

typedef DC_LIST(const dc_parcel *) parcels;

typedef struct {
    const dc_graph *taps;
    dc_dtype dtype;
    dc_ints tokens;
    const float **rows; /* [tap][position]; of one that was computed again, the first version */
} contents;

static int type_of(const contents *c, int tap)
{
    const dc_tap *t = &c->taps->taps.at[tap];
    return t->roles & DC_ROLE_INTEGER ? -1 : t->dtype >= 0 ? t->dtype : (int)c->dtype;
}

static dc_ints positions_of(const contents *c, int tap)
{
    dc_ints positions = { 0 };
    for (int i = 0; i < c->tokens.n; i++)
        if (c->rows[(size_t)tap * c->tokens.n + i]) DC_PUSH(positions, i);
    return positions;
}

static size_t element_size(int type)
{
    return type < 0 ? sizeof(int32_t) : dc_dtype_size(type);
}

static void write_header(FILE *file, const contents *c, int n_prompt)
{
    static const char *const names[] = { "I32", "F32", "F16", "BF16" };
    DC_LIST(dc_stored_tensor) tensors = { 0 };
    DC_PUSH(
        tensors,
        (dc_stored_tensor){
            dc_strdup("tokens"), "I32", 1, { c->tokens.n }, .size = c->tokens.n * sizeof(int) });
    for (int tap = 0; tap <= dc_graph_find_role(c->taps, DC_ROLE_CHOICE); tap++) {
        const dc_tap *t = &c->taps->taps.at[tap];
        dc_ints positions = positions_of(c, tap);
        size_t n = positions.n;
        DC_PUSH(tensors,
                (dc_stored_tensor){ dc_strdup(t->name),
                                    names[type_of(c, tap) + 1],
                                    2,
                                    { positions.n, t->width },
                                    .size = n * t->width * element_size(type_of(c, tap)) });
        if (positions.n < c->tokens.n)
            DC_PUSH(tensors, (dc_stored_tensor){ dc_format("%s.positions", t->name),
                                                 "I32",
                                                 1,
                                                 { positions.n },
                                                 .size = n * sizeof(int) });
        free(positions.at);
    }
    json_t *metadata =
        json_pack("{so ss ss so}", "detcheck_trace", json_sprintf("%d", DC_TRACE_FORMAT), "dtype",
                  dc_dtype_names[c->dtype], "engine", "detcheck " DC_VERSION, "prompt_tokens",
                  json_sprintf("%d", n_prompt));
    dc_text header = { 0 };
    dc_safetensors_add_header(&header, tensors.at, tensors.n, metadata);
    fwrite(header.bytes, 1, header.size, file);
    free(header.bytes);
    json_decref(metadata);
    for (int i = 0; i < tensors.n; i++)
        free(tensors.at[i].name);
    free(tensors.at);
}

static void write_tap(FILE *file, const contents *c, int tap)
{
    int width = c->taps->taps.at[tap].width, type = type_of(c, tap);
    int32_t *stored = dc_alloc(width, sizeof *stored);
    dc_ints positions = positions_of(c, tap);
    for (int i = 0; i < positions.n; i++) {
        const float *row = c->rows[(size_t)tap * c->tokens.n + positions.at[i]];
        for (int j = 0; j < width; j++)
            if (type < 0)
                stored[j] = (int32_t)row[j];
            else
                dc_store(stored, j, row[j], type);
        fwrite(stored, element_size(type), width, file);
    }
    if (positions.n && positions.n < c->tokens.n)
        fwrite(positions.at, sizeof(int), positions.n, file);
    free(positions.at);
    free(stored);
}

static dc_status write_trace(const char *path, contents *c, const parcels *own, int n_prompt,
                             dc_error *err)
{
    dc_draft draft;
    DC_TRY(dc_draft_begin(&draft, path, err));
    c->rows = dc_alloc((size_t)c->taps->taps.n * c->tokens.n, sizeof *c->rows);
    for (int i = own->n - 1; i >= 0; i--)
        c->rows[(size_t)own->at[i]->tap * c->tokens.n + own->at[i]->position] =
            dc_parcel_elements(own->at[i]);
    write_header(draft.file, c, n_prompt);
    fwrite(c->tokens.at, sizeof(int), c->tokens.n, draft.file);
    for (int tap = 0; tap <= dc_graph_find_role(c->taps, DC_ROLE_CHOICE); tap++)
        write_tap(draft.file, c, tap);
    free(c->rows);
    return dc_draft_commit(&draft, err);
}

dc_status dc_traces_write(const char *folder, const dc_subject *subject, const dc_outcome *outcome,
                          dc_dtype dtype, dc_error *err)
{
    parcels *by_request = dc_alloc(subject->prompts.n, sizeof *by_request);
    EACH_PARCEL (parcel, &outcome->parcels)
        if (parcel->tap >= 0) DC_PUSH(by_request[parcel->request], parcel);
    dc_status st = DC_OK;
    for (dc_track track = { outcome->recording, 0 }; track.request < subject->prompts.n;
         track.request++) {
        contents c = { &subject->model->graph, dtype };
        do
            DC_PUSH(c.tokens, dc_track_token(track, c.tokens.n));
        while (c.tokens.n < dc_track_length(track));
        char *path = dc_trace_path(folder, track.request);
        int n_prompt = dc_json_int(
            json_array_get(dc_json_at(outcome->json, "requests"), track.request), "prompt_tokens");
        if (st == DC_OK) st = write_trace(path, &c, &by_request[track.request], n_prompt, err);
        dc_file_drop_pages(&outcome->parcels);
        free(path);
        free(c.tokens.at);
        free(by_request[track.request].at);
    }
    free(by_request);
    return st;
}
