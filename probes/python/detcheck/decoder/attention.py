"""What the attention function receives and returns. It is not a module, and neither is RoPE."""

import functools
from contextlib import ExitStack
from typing import Any

import torch
from transformers import AttentionInterface

from ..errors import TraceError
from ..fp8 import Fp8Watch
from ..patching import Function, around
from ..recorder import Recorder


def watch(
    stack: ExitStack, recorder: Recorder, layers: torch.nn.ModuleList, has_rope: bool
) -> None:
    if not hasattr(AttentionInterface, "get_interface"):
        raise TraceError("this version of transformers is too old to trace; upgrade it")
    kinds = ["kv_cache", "attn", *(["q_rope", "k_rope"] if has_rope else [])]
    taps_of: dict[torch.nn.Module, dict[str, str]] = {}
    for index, layer in enumerate(layers):
        taps = {kind: tap for kind in kinds if recorder.claim(tap := f"layers.{index}.{kind}")}
        taps_of |= dict.fromkeys(layer.modules(), taps)

    def attend(
        function: Function,
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        taps = taps_of.get(module)  # the function serves every model in the process
        if taps is None:
            return function(module, query, key, value, *args, **kwargs)

        def record(kind: str, tensor: torch.Tensor) -> None:
            if kind in taps:
                recorder.record(taps[kind], tensor)

        recorder.head_dims.add(query.shape[-1])
        # Each is [batch, heads, columns, head size], and a cache puts the new columns last.
        new = slice(-query.shape[2], None)
        q, k, v = (x[:, :, new].detach().transpose(1, 2).flatten(2) for x in (query, key, value))
        record("q_rope", q)
        record("k_rope", k)
        if "kv_cache" in taps:
            record("kv_cache", torch.cat([k, v], -1))
        with Fp8Watch(recorder.kv_dtypes):
            result = function(module, query, key, value, *args, **kwargs)
        record("attn", result[0])
        return result

    def get_interface(method: Function, *args: Any, **kwargs: Any) -> Function:
        return functools.partial(attend, method(*args, **kwargs))

    stack.enter_context(around(AttentionInterface, "get_interface", get_interface))
