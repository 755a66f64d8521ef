#include "base/json.h"
#include "harness/recording/stream.h"
#include "kernels/formats.h"

#include <string.h>

void dc_stream_add(FILE *file, dc_record_type type, const void *head, size_t head_size,
                   const void *body, size_t body_size)
{
    dc_record record = { type, head_size + body_size };
    fwrite(&record, sizeof record, 1, file);
    if (head_size) fwrite(head, 1, head_size, file);
    if (body_size) fwrite(body, 1, body_size, file);
    fwrite(&(uint64_t){ 0 }, 1, DC_ROUND_UP(record.size, 8) - record.size, file);
}

void dc_stream_begin(FILE *file, const dc_graph *graph, dc_dtype dtype, int n_ranks)
{
    json_t *taps = json_array();
    for (const dc_tap *t = graph->taps.at; t < graph->taps.at + graph->taps.n; t++)
        json_array_append_new(taps, json_pack("{ss ss si si sb}", "name", t->name, "op",
                                              dc_op_names[t->op], "width", t->width, "roles",
                                              (int)t->roles, "fp32", t->dtype == DC_FP32));
    json_t *json =
        json_pack("{ss si so}", "dtype", dc_formats[dtype].name, "ranks", n_ranks, "taps", taps);
    char *text = json_dumps(json, JSON_COMPACT);
    fputs(DC_STREAM_MAGIC, file);
    fwrite(&(uint64_t){ DC_STREAM_VERSION }, sizeof(uint64_t), 1, file);
    dc_stream_add(file, DC_RECORD_GRAPH, text, strlen(text), NULL, 0);
    free(text);
    json_decref(json);
}

void dc_stream_add_step(FILE *file, int number, const dc_plan *plans, int n)
{
    dc_step_record step = { .number = number };
    dc_plan *distinct = dc_alloc(n, sizeof *plans + sizeof(uint16_t));
    uint16_t *indices = dc_alloc(n, sizeof *indices);
    for (int i = 0; i < n; i++) {
        while (indices[i] < step.n_plans &&
               memcmp(&distinct[indices[i]], &plans[i], sizeof *plans) != 0)
            indices[i]++;
        if (indices[i] == step.n_plans) distinct[step.n_plans++] = plans[i];
    }
    memcpy(distinct + step.n_plans, indices, n * sizeof *indices);
    dc_stream_add(file, DC_RECORD_STEP, &step, sizeof step, distinct,
                  step.n_plans * sizeof *plans + n * sizeof *indices);
    free(indices);
    free(distinct);
}
