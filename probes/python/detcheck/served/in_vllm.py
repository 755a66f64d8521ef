"""Where the probe hooks into vLLM: a worker's model runner."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import vllm
from vllm.v1.worker.worker_base import WorkerWrapperBase

from ..patching import Function, Patch, around_for_good, wrapping
from . import guarded
from .engine import Attend, Engine, Heads, Ranks, Span
from .probe import Probe


def _heads_of(layer: Any) -> Heads:
    oddities = {
        "sinks": layer.has_sink,
        "ALiBi": getattr(layer.impl, "alibi_slopes", None) is not None,
        "a cache in another dtype": layer.kv_cache_torch_dtype != layer.dtype,
        "another layer's cache": layer.kv_sharing_target_layer_name,
        "a mask that is not causal": layer.attn_type != "decoder" or layer.use_mm_prefix,
        "chunks": type(layer).__name__ != "Attention",
    }
    cap = getattr(layer.impl, "logits_soft_cap", None)
    oddity = next((name for name, is_so in oddities.items() if is_so), "")
    return Heads(layer, layer.head_size, layer.impl.scale, layer.sliding_window, cap, oddity)


@contextmanager
def _natively() -> Iterator[None]:
    """Even `forward_native` may choose a kernel."""
    with ExitStack() as stack:
        for op in vllm.ir.op.IrOp.registry.values():
            stack.enter_context(op.set_priority(["native"]))
        yield


def _describe(runner: Any) -> Engine:
    from vllm.distributed import get_tp_group
    from vllm.model_executor.layers.attention import Attention

    config, model = runner.vllm_config, runner.get_model()
    layers = [_heads_of(module) for module in model.modules() if isinstance(module, Attention)]

    def route_attention(attend: Attend) -> list[Patch]:
        def call(
            heads: Heads, forward: Function, q: Any, k: Any, v: Any, *rest: Any, **kw: Any
        ) -> Any:
            return attend(heads, (q, k, v), lambda *qkv: forward(*qkv, *rest, **kw))

        return [wrapping(heads.module, "forward", partial(call, heads)) for heads in layers]

    refusals = {
        "speculative decoding": config.speculative_config,
        "pipeline parallelism": config.parallel_config.pipeline_parallel_size > 1,
        "data parallelism": config.parallel_config.data_parallel_size > 1,
        "a sharded sampler": getattr(runner, "batch_sharder", None),
    }
    compilation = config.compilation_config
    return Engine(
        f"vLLM {vllm.__version__}",
        model,
        config.model_config.dtype,
        Ranks(get_tp_group()),
        compilation.mode.name == "NONE" and compilation.cudagraph_mode.name == "NONE",
        Attention,
        route_attention,
        next((name for name, is_so in refusals.items() if is_so), ""),
        _natively,
    )


def _spans_of(runner: Any, batch: Any) -> list[Span]:
    table = runner.req_states.all_token_ids  # which the GPU's runner keeps on both sides

    def tokens(index: int, first: int, end: int) -> list[int]:
        return list(getattr(table, "gpu", table)[index, first:end].tolist())

    counts = batch.num_computed_tokens_np, batch.num_scheduled_tokens, batch.prefill_len_np
    columns = batch.req_ids, *(c.tolist() for c in (batch.idx_mapping_np, *counts))
    return [
        Span(request, first, n, partial(tokens, index), first + n >= n_prompt)
        for request, index, first, n, n_prompt in zip(*columns, strict=True)
    ]


def _attach(runner: Any, folder: Path) -> None:
    def prepare_inputs(method: Function, *args: Any, **kwargs: Any) -> Any:
        batch = method(*args, **kwargs)
        probe.begin_step(partial(_spans_of, runner, batch), batch.num_tokens_after_padding)
        return batch

    def compute_logits(method: Function, *args: Any, **kwargs: Any) -> Any:
        return probe.see_logits(probe.run(method, *args, **kwargs))

    def sample(method: Function, *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        probe.end_step(lambda: result[0].sampled_token_ids)
        return result

    engine = _describe(runner)
    hooks = [(runner, prepare_inputs), (runner, sample), (engine.model, compute_logits)]
    probe = Probe.attached(engine, folder, hooks)


def install() -> None:
    def load_model(method: Function, worker: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        guarded("vllm", lambda folder: _attach(worker.model_runner, folder))
        return result

    def await_model(worker: Any) -> None:
        around_for_good(worker, "load_model", lambda f, *a, **kw: load_model(f, worker, *a, **kw))

    def init_device(method: Function, wrapper: Any) -> None:
        method(wrapper)
        guarded("vllm", lambda _: await_model(wrapper.worker))

    around_for_good(WorkerWrapperBase, "init_device", init_device)
