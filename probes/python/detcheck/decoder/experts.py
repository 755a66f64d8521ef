"""The tensors inside a mixture of experts, which come from torch functions and not modules.

They are picked from the calls that the block makes. Where those are not the expected ones, as with
a fused kernel, the taps are left out.
"""

import functools
from collections.abc import Container
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from ..patching import Function, around
from ..plain import named_arguments
from ..recorder import Recorder

_ROUTED = ("expert_gate", "expert_up", "expert_act", "expert_out")
_ROUTER = ("router_scores", "router_groups", "router_experts", "router_weights")


def watch(stack: ExitStack, recorder: Recorder, layers: torch.nn.ModuleList) -> None:
    for index, layer in enumerate(layers):
        block = layer.mlp
        if hasattr(block, "experts"):
            taps = {k: tap for k in _ROUTED if recorder.claim(tap := f"layers.{index}.{k}")}
            if taps:
                wrapper = functools.partial(_run_experts, recorder, taps)
                stack.enter_context(around(block.experts, "forward", wrapper))
        shared = f"layers.{index}.shared_expert"
        if hasattr(block, "shared_expert_gate") and recorder.claim(shared):
            wrapper = functools.partial(_run_block, recorder, shared)
            stack.enter_context(around(block, "forward", wrapper))


def watch_routers(stack: ExitStack, recorder: Recorder, layers: torch.nn.ModuleList) -> None:
    """For a family that we do not know: the choice of experts, and the scores that were ranked."""
    for index, layer in enumerate(layers):
        block = next((child for child in layer.children() if _has_experts(child)), None)
        if block is not None:
            taps = {k: tap for k in _ROUTER if recorder.claim(tap := f"layers.{index}.{k}")}
            if taps:
                router = _Router(recorder, taps)
                stack.enter_context(around(block, "forward", router.run_block))
                stack.enter_context(around(block.experts, "forward", router.run_experts))


def _has_experts(block: torch.nn.Module) -> bool:
    """In one module that is called for all of them."""
    experts = getattr(block, "experts", None)
    return isinstance(experts, torch.nn.Module) and not isinstance(experts, torch.nn.ModuleList)


class _Call(NamedTuple):
    name: str
    args: tuple[Any, ...]
    result: torch.Tensor


class _Spy(TorchFunctionMode):  # type: ignore[misc]
    """While it is entered, lists the calls of the torch functions with the given names."""

    def __init__(self, names: Container[str]) -> None:
        super().__init__()
        self.names = names
        self.calls: list[_Call] = []

    def __torch_function__(
        self, function: Function, _: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if (name := getattr(function, "__name__", "")) in self.names:
            self.calls.append(_Call(name, args, result))
        return result


class _Router:
    def __init__(self, recorder: Recorder, taps: dict[str, str]) -> None:
        self.recorder, self.taps = recorder, taps
        self.spy = _Spy({"topk"})

    def run_block(self, forward: Function, *args: Any, **kwargs: Any) -> Any:
        try:
            with self.spy:
                return forward(*args, **kwargs)
        finally:
            self.spy.calls.clear()

    def run_experts(self, forward: Function, *args: Any, **kwargs: Any) -> Any:
        match list(named_arguments(forward, args, kwargs).values()):
            case [_, torch.Tensor(ndim=2, dtype=torch.int64) as chosen, torch.Tensor() as weights]:
                ranked = [call.args[0] for call in self.spy.calls if call.args]
                self._record(_ranked_taps(ranked, len(chosen)))
                self._record({"router_experts": chosen, "router_weights": weights})
            case [_] if len(self.spy.calls) == 1:  # Llama 4's are not told the choice
                _, (scores, *_), (_, chosen) = self.spy.calls[0]
                self._record({"router_scores": scores, "router_experts": chosen})
        return forward(*args, **kwargs)

    def _record(self, tensors: dict[str, torch.Tensor]) -> None:
        for kind, tensor in tensors.items():
            if kind in self.taps:
                self.recorder.record(self.taps[kind], tensor)


def _ranked_taps(ranked: list[torch.Tensor], n_tokens: int) -> dict[str, torch.Tensor]:
    """A router ranks the experts; or those within each group, then the groups, then all again."""
    if any(len(tensor) != n_tokens for tensor in ranked):
        return {}
    match ranked:
        case [experts]:
            return {"router_scores": experts}
        case [in_groups, groups, experts] if in_groups.numel() == experts.numel():
            return {"router_scores": in_groups.flatten(1), "router_groups": groups}
    return {}


def _run_block(recorder: Recorder, tap: str, forward: Function, *args: Any, **kwargs: Any) -> Any:
    """The shared expert's gated output is the product that takes the block's only sigmoid."""
    with _Spy({"sigmoid", "mul"}) as spy:
        output = forward(*args, **kwargs)
    gates = [call.result for call in spy.calls if call.name == "sigmoid"]
    products = [call for call in spy.calls if gates and any(x is gates[-1] for x in call.args)]
    if len(products) == 1:
        recorder.record(tap, products[0].result)
    return output


# Each way to run the experts is known by its matmul, which takes the (token, slot) pairs in its own
# order. These give that order from the chosen experts, [tokens, slots], as indices into them.


def _by_token(chosen: torch.Tensor) -> torch.Tensor:
    return torch.arange(chosen.numel(), device=chosen.device)


def _by_expert(chosen: torch.Tensor) -> torch.Tensor:
    return chosen.flatten().sort().indices


def _by_expert_and_slot(chosen: torch.Tensor) -> torch.Tensor:
    by_slot = _by_token(chosen).view_as(chosen).T.flatten()
    return by_slot[chosen.T.flatten().sort(stable=True).indices]


_ORDERS = {
    "linear": _by_expert_and_slot,
    "bmm": _by_token,
    "_grouped_mm": _by_expert,
    "grouped_mm_fallback": _by_expert,
}


def _run_experts(
    recorder: Recorder,
    taps: dict[str, str],
    forward: Function,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    with _Spy(_ORDERS) as spy:
        output = forward(hidden_states, top_k_index, *args, **kwargs)
    for kind, tensor in _routed_taps(spy.calls, hidden_states, top_k_index).items():
        if kind in taps:
            recorder.record(taps[kind], tensor)
    return output


def _routed_taps(
    calls: list[_Call], inputs: torch.Tensor, chosen: torch.Tensor
) -> dict[str, torch.Tensor]:
    """Each as [tokens, slots * width]. The calls alternate: gate and up in one, then down."""
    if not calls or len(calls) % 2:
        return {}
    name = calls[0].name
    operand = 1 if name == "bmm" else 0

    def rows(tensors: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat([tensor.detach().flatten(1) for tensor in tensors])

    order = _ORDERS[name](chosen)
    fed = rows([call.args[operand] for call in calls[::2]])
    expected = inputs[order // chosen.shape[1]].to(fed.dtype)
    if fed.shape != expected.shape or not fed.allclose(expected, 0, 0, equal_nan=True):
        return {}
    gate, up = rows([call.result for call in calls[::2]]).chunk(2, -1)
    act = rows([call.args[operand] for call in calls[1::2]])
    out = rows([call.result for call in calls[1::2]])
    tensors = (x[order.argsort()].reshape(len(chosen), -1) for x in (gate, up, act, out))
    return dict(zip(_ROUTED, tensors, strict=True))
