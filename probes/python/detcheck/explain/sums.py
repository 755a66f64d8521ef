"""A matmul, sum or mean as a black box: sums whose terms we choose, and whose results we read."""

import math
import time
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .calls import Element, OpCall, unravel
from .matmul import as_matmul

MOST_TERMS = 1 << 14  # in one sum
MOST_VALUES = 1 << 22  # in the terms of all the sums that are in use
CPU_SECONDS = 4.0  # for all the experiments on one call


class OutOfTime(Exception):
    """The call is too slow, or has too few outputs, for all that must be asked of it."""


@dataclass
class Sums:
    """Some outputs of a private copy of a call, which keeps its shapes and strides.

    Each output is a lane, which adds up terms of its own. In a matmul the lanes are columns of one
    row: the row's elements are `factors` of every lane's terms, and a bias is one more term.
    """

    call: OpCall
    slots: Tensor  # a view of an argument: the lanes' dimensions, then the terms'
    lane_shape: tuple[int, ...]
    target: int  # the lane that is to be explained
    first_output: int = 0  # the index of lane 0 in the output
    factors: Tensor | None = None  # a view of an argument, [K]
    bias: Tensor | None = None  # a view of an argument, [lanes]
    divisor: int = 1
    deadline: float = field(default_factory=lambda: time.thread_time() + CPU_SECONDS)

    @property
    def n_slots(self) -> int:
        return math.prod(self.slots.shape[len(self.lane_shape) :])

    @property
    def n_terms(self) -> int:
        return self.n_slots + (self.bias is not None)

    def lanes_near_target(self) -> Tensor:
        """As many as memory allows."""
        n_lanes = math.prod(self.lane_shape)
        count = min(n_lanes, MOST_VALUES // self.n_terms)
        start = min(max(0, self.target - count // 2), n_lanes - count)
        return torch.arange(start, start + count)

    def terms(self, lanes: Tensor) -> Tensor:
        """Those that the lanes hold now, without their factors: [lanes, n_terms]."""
        terms = self.slots[unravel(lanes, self.lane_shape)].reshape(len(lanes), -1)
        return (terms if self.bias is None else torch.cat([terms, self.bias[lanes, None]], 1)).cpu()

    def read(self, output: Tensor, lanes: Tensor) -> Tensor:
        return output.reshape(-1)[self.first_output + lanes].cpu().double()

    def run(self, lanes: Tensor, terms: Tensor, factors: Tensor | float = 1.0) -> Tensor:
        """The lanes' results, in fp64, for `terms` [lanes, n_terms]."""
        if time.thread_time() > self.deadline:
            raise OutOfTime
        terms = terms.to(self.slots)
        term_shape = self.slots.shape[len(self.lane_shape) :]
        at = unravel(lanes, self.lane_shape)
        self.slots[at] = terms[:, : self.n_slots].reshape(len(lanes), *term_shape)
        if self.bias is not None:
            self.bias[lanes] = terms[:, -1]
        if self.factors is not None:
            self.factors.copy_(torch.as_tensor(factors))
        return self.read(self.call.run(), lanes)


def sums_around(element: Element) -> Sums | None:
    """None unless the element is a sum of 2 to MOST_TERMS floats that can be set one by one."""
    call = element.call
    if call.name in ("aten.sum", "aten.mean"):
        sums = _of_reduction(_private_copy(call), element.index)
    elif as_matmul(call):
        sums = _of_matmul(_private_copy(call), element.index)
    else:
        return None
    views = [view for view in (sums.slots, sums.factors, sums.bias) if view is not None]
    if any(_is_broadcast(view) or not view.is_floating_point() for view in views):
        return None
    return sums if 2 <= sums.n_slots <= MOST_TERMS else None


def _of_reduction(call: OpCall, index: int) -> Sums:
    source = torch.atleast_1d(call.arguments["self"])
    reduced = sorted(dim % source.dim() for dim in call.arguments.get("dim") or range(source.dim()))
    kept = [dim for dim in range(source.dim()) if dim not in reduced]
    slots = source.permute(*kept, *reduced)[None]  # so that a total too has a dimension of lanes
    sums = Sums(call, slots, slots.shape[: 1 + len(kept)], target=index)
    if call.name == "aten.mean":
        sums.divisor = sums.n_slots
    return sums


def _of_matmul(call: OpCall, index: int) -> Sums:
    matmul = as_matmul(call)
    assert matmul
    n_columns = matmul.right.shape[-1]
    row, column = divmod(index, n_columns)
    left, right, bias = matmul.row(row)
    return Sums(call, right.mT, (n_columns,), column, row * n_columns, factors=left, bias=bias)


def _private_copy(call: OpCall) -> OpCall:
    def copy(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage().clone()
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.new_empty(0).set_(storage, *layout)

    return call.with_tensors([copy(tensor) for tensor in call.tensors])


def _is_broadcast(view: Tensor) -> bool:
    layout = zip(view.shape, view.stride(), strict=True)
    return any(size > 1 and stride == 0 for size, stride in layout)
