"""Stands in for an engine's own kernels, which have no fp64 form: attention, collectives, and
fused modules such as a norm. The real one runs, and is held to the stand-in's result in fp64. That
result then takes its place if the run is widened, or if the kernel is pinned."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..errors import TraceError
from ..patching import Function, Patch, wrapping
from ..probe import ops
from ..probe.isolation import Isolation
from ..probe.widening import Precision, in_fp64
from .attention import Mirror
from .engine import Engine, Heads
from .ledger import Ledger


def _copied(tree: Any, change: Callable[[Tensor], Tensor] = lambda x: x) -> Any:
    """A fused kernel may work in place."""
    return ops.map_floats(lambda x: change(x).clone(), tree)


class Kernels:
    def __init__(self, engine: Engine, ledger: Ledger, pins: list[str], judge: Isolation) -> None:
        self.engine, self.ledger, self.pins, self.judge = engine, ledger, pins, judge
        self.precision: Precision | None = None  # while a mode widens or pins
        self.mirror = Mirror()
        self.used: set[str] = set()
        self.at_focus: dict[str, list[list[int]]] = {}  # the shapes of each, in this step

    def patches(self) -> list[Patch]:
        ranks, patches = self.engine.ranks, []
        collectives = {
            "all_reduce": self._all_reduce,
            "all_gather": self._join,
            "gather": self._join,
        }
        if ranks.n > 1:
            patches += [wrapping(ranks.coordinator, *item) for item in collectives.items()]
        for module in self.engine.model.modules():
            if getattr(module, "_forward_method", None) and hasattr(module, "forward_native"):
                patches.append(wrapping(module, "_forward_method", self._fused_in(module)))
        return patches

    def _is_wide(self) -> bool:
        return bool(self.precision and self.precision.dtypes)

    def narrow(self, x: Tensor) -> Tensor:
        return x.to(self.engine.dtype) if x.dtype == torch.float64 else x

    def _hold(self, name: str, inputs: Any, real: Any, exact: Any) -> None:
        shapes = [list(x.shape) for x in ops.tensors_in(inputs)]
        if self.judge.keeps_calls:
            self.at_focus[name] = shapes
        for own, wanted in zip(ops.tensors_in(real), ops.tensors_in(exact), strict=True):
            if own.is_floating_point():
                self.judge.hold(name, shapes, own.reshape(wanted.shape), wanted)

    def attend(self, heads: Heads, qkv: tuple[Tensor, ...], kernel: Function) -> Tensor:
        """Its caller keeps all modes away."""
        name, stretches = type(heads.module).__name__, self.ledger.stretches
        is_wide, is_pinned = self._is_wide(), name in self.pins
        narrow = [self.narrow(x) for x in qkv]
        real = kernel(*narrow)
        if heads.oddity and (is_wide or is_pinned or self.judge.keeps_calls):
            raise TraceError(f"the probe cannot compute attention with {heads.oddity}")
        if heads.oddity:
            return real
        q, k, v = (x.flatten(1)[: len(self.ledger.rows)] for x in qkv)
        self.mirror.extend(heads, stretches, k, v)
        if not (is_wide or is_pinned or self.judge.keeps_calls):
            return real
        exact = self.mirror.attend(heads, stretches, q, k.shape[1], narrow[0].dtype)
        self._hold(name, narrow, real[: len(q)], exact)
        if is_wide:
            real, exact = (
                real.double(),
                self.mirror.attend(heads, stretches, q, k.shape[1], q.dtype),
            )
        if is_wide or is_pinned:
            self.used.add(name)
            real[: len(q)] = exact.view_as(real[: len(q)])
        return real

    def _all_reduce(self, kernel: Function, partial: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Every call is judged, since ranks must not differ in the collectives that they make."""
        is_wide = self._is_wide()
        with ops.unseen():
            narrow = self.narrow(partial)
            exact = self.engine.ranks.add(narrow.double())
            real = kernel(narrow.clone() if is_wide else narrow, *args, **kwargs)
            self._hold("all_reduce", narrow, real, exact)
            return self.engine.ranks.add(partial.double()) if is_wide else real

    def _join(self, kernel: Function, shard: Tensor, *args: Any, **kwargs: Any) -> Any:
        """A rank that the engine gives nothing gets nothing."""
        is_wide = self._is_wide()
        with ops.unseen():
            real = kernel(self.narrow(shard), *args, **kwargs)
            shards = self.engine.ranks.share(shard.cpu().clone()) if is_wide else []
            if real is None or not is_wide:
                return real
            dim = next(d for d, size in enumerate(shard.shape) if real.shape[d] != size)
            whole = torch.cat(shards, dim).to(shard.device)
            self._hold("all_gather", shard, real, whole.double())
            return whole

    def _fused_in(self, module: torch.nn.Module) -> Function:
        name = type(module).__name__

        def natively(args: Any, kwargs: dict[str, Any]) -> Any:
            with self.engine.natively():
                return module.forward_native(*args, **kwargs)

        def fused(kernel: Function, *args: Any, **kwargs: Any) -> Any:
            is_wide = self._is_wide()
            with ops.unseen():
                if not (is_wide or self.judge.keeps_calls):
                    return kernel(*args, **kwargs)
                given = _copied((args, kwargs), self.narrow)
                own = _copied(given) if is_wide else (args, kwargs)
                real = kernel(*own[0], **own[1])
            with ops.alone(), in_fp64(self.engine.dtype):
                exact = natively(*_copied(given, ops.widen))
            with ops.unseen():
                self._hold(name, given, real, exact)
            return natively(args, kwargs) if is_wide else real

        return fused
