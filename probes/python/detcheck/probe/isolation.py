"""Judges the kernels that really ran, which widening replaces along with any bug that they have.

Products and custom ops are computed again in fp64 from their own inputs: the first few calls at
each shape, and all that lead up to the tap in question. Those calls are kept, to be explained.
An overflow is gone in fp64 too, and is no rounding, so every op in fp16 is watched for one.
"""

from collections import Counter
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from ..errors import TraceError
from . import ops

CALLS_AT_EACH_SHAPE = 2
ROUNDINGS = 8  # of a 16-bit result
FP32_BOUND = 2.0**-9  # which TF32 keeps too
N_NUDGES = 4
ARITHMETIC = {"add", "sub", "mul", "div", "pow", "square"} | ops.PRODUCTS | ops.SUMS | ops.CASTS
ILL_CONDITIONED = (
    "{} is far from its result in fp64, but rounding its inputs would move it as far; try fp32"
)


def _copy(value: Any) -> Any:
    """With its strides, since a kernel may go by those. Weights do not change, and are large."""
    if not isinstance(value, torch.Tensor) or isinstance(value, torch.nn.Parameter):
        return value.detach() if isinstance(value, torch.Tensor) else value
    storage = value.untyped_storage().clone()
    return value.new_empty(0).set_(storage, value.storage_offset(), value.shape, value.stride())


def _errors_of(result: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """Of each row, over its RMS or, if that is larger, the whole tensor's."""
    result, exact = torch.atleast_2d(result.double()), torch.atleast_2d(exact)
    is_finite = exact.isfinite() & (exact.abs() < torch.finfo(torch.float16).max)
    exact = exact.where(is_finite, 0)
    gaps = (result.where(is_finite, 0) - exact).nan_to_num(torch.inf).square().mean(-1)
    sizes = exact.square().mean(-1).clamp(min=max(float(exact.square().mean()), 2.0**-28))
    return (gaps / sizes).sqrt().flatten()


def _bound_of(output: torch.Tensor) -> float:
    return max(ROUNDINGS * float(torch.finfo(output.dtype).eps) / 2, FP32_BOUND)


def _in_fp64(op: ops.Op, inputs: Any) -> list[torch.Tensor]:
    args, kwargs = ops.map_floats(ops.widen, inputs) if op._schema.is_mutable else inputs
    return ops.outputs_of(op, args, kwargs, ops.call_wide(op, args, kwargs))


def _is_ill_conditioned(
    op: ops.Op, inputs: Any, index: int, output: torch.Tensor, exact: torch.Tensor
) -> bool:
    """Whether one rounding of the inputs moves the exact result as far as the kernel is off, in
    each row that is over the bound. So it is with a sharp softmax, or with terms that cancel."""
    errors, unit = _errors_of(output, exact), torch.finfo(output.dtype).eps / 2
    chance = torch.Generator().manual_seed(0)

    def nudge(x: torch.Tensor) -> torch.Tensor:
        noise = torch.randn(x.shape, generator=chance, dtype=torch.float32).to(x.device)
        return x.double() * (1 + unit * noise.double())

    moves = [_in_fp64(op, ops.map_floats(nudge, inputs))[index] for _ in range(N_NUDGES)]
    reach = torch.stack([_errors_of(moved, exact) for moved in moves]).amax(0)
    return bool((errors <= (ROUNDINGS / 2 * reach).clamp(min=_bound_of(output))).all())


def _overflows(op: ops.Op, result: Any, inputs: Any) -> bool:
    """Masks go to minus infinity on purpose, and `1 / (1 + exp(x))` is right through plus."""
    if not isinstance(result, torch.Tensor) or result.dtype != torch.float16 or not result.numel():
        return False
    short = op.overloadpacket.__name__.rstrip("_")
    if short not in ARITHMETIC or not result.isposinf().any():
        return False
    return not any(x.isposinf().any() for x in ops.tensors_in(inputs) if x is not result)


class Isolation(TorchDispatchMode):  # type: ignore[misc]
    """Unless it `may_repeat` them, custom ops are left alone: a server's have side effects."""

    def __init__(self, may_repeat: bool = True) -> None:
        super().__init__()
        self.may_repeat = may_repeat
        self.n_seen: Counter[Any] = Counter()
        self.n_judged = 0
        self.worst = 0.0  # of the errors that were admitted, as a share of their bound
        self.violation: dict[str, Any] | None = None
        self.unjudged = ""
        self.keeps_calls = False
        self.calls: list[dict[str, Any]] = []

    def __torch_dispatch__(self, op: ops.Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._call(op, args, kwargs or {})
        if not self.unjudged and _overflows(op, result, args):
            self.unjudged = f"{ops.name_of(op)} overflows in fp16, which is no rounding; try bf16"
        return result

    def _call(self, op: ops.Op, args: Any, kwargs: dict[str, Any]) -> Any:
        if not ops.is_inexact(op):
            return op(*args, **kwargs)
        if ops.is_foreign(op) and not self.may_repeat:
            if self.keeps_calls:
                self.unjudged = self.unjudged or f"{ops.name_of(op)} cannot be checked"
            return op(*args, **kwargs)
        shapes = [list(x.shape) for x in ops.tensors_in((args, kwargs))]
        is_product = ops.is_foreign(op) or op.overloadpacket.__name__ in ops.PRODUCTS
        if not self.keeps_calls and not (is_product and self._is_due(op, shapes)):
            return ops.call(op, args, kwargs)

        inputs = tree_map(_copy, (args, kwargs))
        result = ops.call(op, args, kwargs)
        outputs = ops.outputs_of(op, args, kwargs, result)
        if not outputs or not outputs[0].is_floating_point() or not outputs[0].numel():
            return result
        if self.keeps_calls:
            call = {"op": str(op), "args": inputs[0], "kwargs": inputs[1]}
            self.calls.append(call | {"output": outputs[0].clone()})
        if is_product:
            self._judge(op, inputs, outputs, shapes)
        return result

    def _judge(self, op: ops.Op, inputs: Any, outputs: list[torch.Tensor], shapes: Any) -> None:
        """An output of another dtype than the first may be scratch space, and is left out."""
        try:
            exacts = _in_fp64(op, inputs)
        except TraceError as error:
            self.unjudged = self.unjudged or str(error)
            return
        for i, (output, exact) in enumerate(zip(outputs, exacts, strict=False)):
            if output.dtype != outputs[0].dtype or not output.numel():
                continue
            is_off = self.may_repeat and _errors_of(output, exact).max() > _bound_of(output)
            if is_off and _is_ill_conditioned(op, inputs, i, output, exact):
                self.unjudged = self.unjudged or ILL_CONDITIONED.format(ops.name_of(op))
            else:
                self.hold(ops.name_of(op), shapes, output, exact)

    def _is_due(self, kernel: Any, shapes: Any) -> bool:
        """Counts a call, and says whether it is among the first at its shape."""
        self.n_seen[kernel, str(shapes)] += 1
        return self.n_seen[kernel, str(shapes)] <= CALLS_AT_EACH_SHAPE

    def hold(self, name: str, shapes: Any, output: torch.Tensor, exact: torch.Tensor) -> None:
        """Holds a kernel's output to the bound."""
        bound, errors = _bound_of(output), _errors_of(output, exact)
        gap = float(errors.max())
        self.n_judged += 1
        if gap <= bound:
            self.worst = max(self.worst, gap / bound)
        elif not self.violation:
            self.violation = {"op": name, "shapes": shapes, "bound": bound}
            self.violation |= {"error": min(gap, 1e300), "row": int(errors.argmax())}

    def describe(self) -> dict[str, Any]:
        return {
            "judged": self.n_judged,
            "worst": self.worst,
            "violation": self.violation,
            "unjudged": self.unjudged or None,
        }
