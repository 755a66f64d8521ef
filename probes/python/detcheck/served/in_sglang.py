"""Where the probe hooks into SGLang: a rank's model worker."""

from functools import partial
from pathlib import Path
from typing import Any

import sglang
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from ..patching import Function, Patch, wrapping
from . import guarded
from .engine import Attend, Engine, Heads, Ranks, Span
from .probe import Probe


def _heads_of(runner: Any, layer: Any, extras: dict[str, Any]) -> Heads:
    oddities = {
        ", ".join(extras): extras,
        "a cache in another dtype": runner.kv_cache_dtype != runner.dtype,
        "a mask that is not causal": layer.is_cross_attention or layer.attn_type.name != "DECODER",
        "chunks": layer.use_irope,
        "latent keys": runner.use_mla_backend,
        # Its back ends count a window with a row's own position, or without.
        "a sliding window": layer.sliding_window_size > 0,
    }
    oddity = next((name for name, is_so in oddities.items() if is_so), "")
    return Heads(layer, layer.qk_head_dim, layer.scaling, None, layer.logit_cap, oddity)


def _describe(runner: Any) -> Engine:
    from sglang.srt.distributed import get_tp_group
    from sglang.srt.layers.radix_attention import RadixAttention

    def route_attention(attend: Attend) -> list[Patch]:
        """A layer may apply RoPE itself, so this goes by its call of the back end."""

        def call(
            forward: Function, q: Any, k: Any, v: Any, layer: Any, *rest: Any, **kw: Any
        ) -> Any:
            heads = _heads_of(runner, layer, {key: x for key, x in kw.items() if x is not None})
            return attend(heads, (q, k, v), lambda *qkv: forward(*qkv, layer, *rest, **kw))

        return [wrapping(runner.attn_backend, "forward", call)]

    arguments = runner.server_args
    refusals = {
        "speculative decoding": arguments.speculative_algorithm,
        "pipeline parallelism": arguments.pp_size > 1,
        "data parallelism": arguments.dp_size > 1,
    }
    graphs = runner.decode_cuda_graph_runner, runner.prefill_cuda_graph_runner
    return Engine(
        f"SGLang {sglang.__version__}",
        runner.model,
        runner.dtype,
        Ranks(get_tp_group()),
        all(graph is None or graph is runner.eager_runner for graph in graphs),
        RadixAttention,
        route_attention,
        next((name for name, is_so in refusals.items() if is_so), ""),
    )


def _spans_of(requests: list[Any], batch: Any) -> list[Span]:
    """A request may learn its latest token only after the step that takes it."""
    ids, ends = batch.input_ids.tolist(), batch.seq_lens.tolist()
    counts = [1] * len(ends) if batch.forward_mode.is_decode() else batch.extend_seq_lens_cpu
    spans, n_before = [], 0
    for request, end, n in zip(requests, ends, counts, strict=True):
        n_before += n
        tokens = partial(_tokens_of, request, ids[n_before - 1])
        spans.append(Span(request.rid, end - n, n, tokens, end >= len(request.origin_input_ids)))
    return spans


def _tokens_of(request: Any, latest: int, first: int, end: int) -> list[int]:
    return [*request.origin_input_ids, *request.output_ids, latest][first:end]


def _attach(worker: Any, folder: Path) -> None:
    runner, requests = worker.model_runner, list[Any]()

    def forward_batch_generation(method: Function, batch: Any, *args: Any, **kwargs: Any) -> Any:
        requests[:] = getattr(batch, "reqs", [])
        result = method(batch, *args, **kwargs)
        probe.end_step(lambda: result.next_token_ids)
        return result

    def forward(method: Function, batch: Any, *args: Any, **kwargs: Any) -> Any:
        probe.begin_step(partial(_spans_of, requests, batch), len(batch.input_ids))
        result = method(batch, *args, **kwargs)
        output = result.logits_output
        output.next_token_logits = probe.see_logits(output.next_token_logits)
        return result

    engine = _describe(runner)
    hooks = [(worker, forward_batch_generation), (runner, forward)]
    probe = Probe.attached(engine, folder, hooks)


def install() -> None:
    def init_cuda_graphs(method: Function, worker: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(worker, *args, **kwargs)
        guarded("sglang", partial(_attach, worker))
        return result

    target = "sglang.srt.managers.tp_worker.TpModelWorker.init_cuda_graphs"
    HookRegistry.register(target, init_cuda_graphs, HookType.AROUND)
