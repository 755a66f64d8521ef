"""A plugin that plants bugs in vLLM. The file that PLANTED names holds the one to have, so a test
can change it while the server runs. Those in the model are in a late layer, behind its noise."""

import os
from pathlib import Path
from types import SimpleNamespace

LAYER = 20
step = SimpleNamespace(bug="", batch=None, number=0, has_hit=False)


def wrap(owner, name):
    def install(wrapper):
        method = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: wrapper(method, *args, **kwargs))

    return install


def strikes(bug):
    return step.bug == bug and step.batch.num_reqs > 1


def plant_in_layer(layer):
    @wrap(layer.mlp, "forward")
    def _(forward, x):
        y = forward(x)
        if strikes("neighbours_row"):
            y[0, 0] = y[0, -1]
        if strikes("small_leak"):
            y = y + 0.002 * y.roll(1, 1)
        if strikes("once_in_20_steps") and step.number % 20 == 0:
            y = y.roll(1, 1)
        return y

    @wrap(layer.self_attn, "forward")
    def _(forward, *args, position_embeddings, **kwargs):
        is_mixed = step.batch.has_prefill and not step.batch.is_prefilling_np.all()
        if strikes("position_in_a_mixed_step") and is_mixed:
            position_embeddings = [table.roll(1, 1) for table in position_embeddings]
        return forward(*args, position_embeddings=position_embeddings, **kwargs)

    @wrap(layer.self_attn.attn, "forward")
    def _(forward, q, k, v):
        from vllm.forward_context import get_forward_context

        attention = layer.self_attn.attn
        metadata = get_forward_context().attn_metadata
        table = metadata[attention.layer_name].block_table if step.bug else None
        if step.bug == "stale_block" and step.has_hit:
            attention.kv_cache[table[0, 0]].zero_()
        if not strikes("wrong_page"):
            return forward(q, k, v)
        first = table[:2, 0].clone()
        table[:2, 0] = first.flip(0)
        result = forward(q, k, v)
        table[:2, 0] = first
        return result

    @wrap(layer.post_attention_layernorm, "_forward_method")
    def _(kernel, x, *rest):
        y = kernel(x, *rest)
        if strikes("norm_kernel_tail"):
            y[..., -1, -32:] = 0
        return y

    @wrap(layer.self_attn.o_proj, "forward")
    def _(forward, x):
        is_wrong = step.bug == "wrong_shard" and layer.self_attn.o_proj.tp_rank == 1
        return forward(x.roll(64, -1) if is_wrong else x)


def plant(runner):
    plant_in_layer(runner.get_model().model.layers[LAYER])

    @wrap(runner, "prepare_inputs")
    def _(prepare, output, *args):
        step.batch, step.bug = prepare(output, *args), Path(os.environ["PLANTED"]).read_text()
        step.has_hit = any(new.num_computed_tokens for new in output.scheduled_new_reqs)
        step.number += 1
        return step.batch

    @wrap(runner, "sample")
    def _(sample, *args):
        result = sample(*args)
        if step.batch and strikes("wrong_sampled_token"):
            result[0].sampled_token_ids[0] += 1
        return result


def install():
    from vllm.v1.worker.cpu_worker import CPUWorker

    @wrap(CPUWorker, "load_model")
    def _(load, worker, *args, **kwargs):
        load(worker, *args, **kwargs)
        step.batch = SimpleNamespace(num_reqs=0, has_prefill=False)
        plant(worker.model_runner)
