#include "engine/model/model.h"

#include "engine/load/gguf/vocabulary.h"
#include "engine/model/bind.h"
#include "engine/model/builder.h"
#include "kernels/packer.h"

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
    return dc_tokenizer_open(out, model->checkpoint->source, err);
}

size_t dc_model_size(const dc_model *model, dc_dtype dtype)
{
    size_t size = 0;
    for (int i = 0; i < model->graph.taps.n; i++) {
        const dc_tap *tap = &model->graph.taps.at[i];
        if (tap->op == DC_OP_MATMUL && tap->matmul.is_tied) continue;
        bool is_routed = dc_tap_is_routed(tap); /* the first expert stands for all */
        dc_packed plan;
        if (dc_packer_plan(&plan, is_routed ? tap->weight.parts : &tap->weight))
            size += plan.size * (is_routed ? tap->matmul.n_experts : 1);
        else
            size += (size_t)tap->weight.n * tap->weight.k * dc_dtype_size(dtype);
    }
    return size;
}
