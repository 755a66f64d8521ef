#include "engine/model/model.h"

#include "base/file.h"
#include "engine/load/gguf/vocabulary.h"
#include "engine/model/bind.h"
#include "engine/model/builder.h"

dc_status dc_model_build(dc_model *model, dc_error *err)
{
    dc_graph_release(&model->graph);
    model->config.family->build(&(dc_builder){ &model->graph, &model->config, .layer = -1 });
    return dc_bind_weights(model, err);
}

dc_status dc_model_open(dc_model **out, const char *source, dc_error *err)
{
    dc_model *model = dc_alloc(1, sizeof *model);
    dc_status st = dc_checkpoint_open(&model->checkpoint, source, err);
    if (st == DC_OK) st = dc_config_read(&model->config, &model->notes, model->checkpoint, err);
    if (st == DC_OK) st = dc_model_build(model, err);
    if (st != DC_OK) dc_model_free(model);
    *out = st == DC_OK ? model : NULL;
    return st;
}

void dc_model_free(dc_model *model)
{
    if (!model) return;
    dc_checkpoint_free(model->checkpoint);
    dc_strings_free(&model->notes);
    for (int i = 0; i < model->parts.n; i++)
        free(model->parts.at[i]);
    free(model->parts.at);
    dc_config_release(&model->config);
    dc_graph_release(&model->graph);
    free(model);
}

dc_status dc_model_tokenizer(dc_tokenizer **out, const dc_model *model, dc_error *err)
{
    if (dc_checkpoint_is_builtin(model->checkpoint)) {
        *out = dc_tokenizer_of_bytes();
        return DC_OK;
    }
    if (model->checkpoint->is_gguf) {
        json_t *spec;
        *out = NULL;
        DC_TRY(dc_gguf_tokenizer(&spec, model->checkpoint->files.at, err));
        return dc_tokenizer_new(out, spec, model->checkpoint->source, err);
    }
    char *path = dc_format("%s/tokenizer.json", model->checkpoint->source),
         *ranks = dc_format("%s/" DC_QWEN_RANKS, model->checkpoint->source);
    dc_status st =
        dc_tokenizer_load(out, !dc_path_exists(path) && dc_path_exists(ranks) ? ranks : path, err);
    free(ranks);
    free(path);
    return st;
}

size_t dc_model_n_weights(const dc_model *model)
{
    size_t n = 0;
    for (int i = 0; i < model->graph.taps.n; i++) {
        const dc_tap *tap = &model->graph.taps.at[i];
        if (tap->op != DC_OP_MATMUL || !tap->matmul.is_tied)
            n += (size_t)tap->weight.n * tap->weight.k;
    }
    return n;
}
