"""An order of summation, and its exact emulation."""

import math
from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor

# Terms are the nodes 0 to n - 1. Entry i is node n + i, the sum of two earlier nodes.
Tree = list[tuple[int, int]]


class Scaling(Enum):
    """How a sum becomes a mean."""

    DIVIDE = "divided by {}"
    MULTIPLY = "multiplied by 1/{}"
    ROUND_AND_DIVIDE = "rounded and divided by {}"


@dataclass
class Order:
    tree: Tree
    accumulator: torch.dtype
    narrowed: dict[int, torch.dtype]  # partial sums that are then rounded to a narrower type
    fused: set[int] | None  # terms whose product is not rounded; None where none needs rounding
    output: torch.dtype
    has_bias: bool = False  # which is then the last term
    scaling: Scaling | None = None
    n_lanes: tuple[int, int] = (1, 1)  # the outputs that have this order, and those that were tried

    @property
    def n_terms(self) -> int:
        return len(self.tree) + 1

    def replay(self, terms: Tensor) -> Tensor:
        """The sum of each row of `terms`, which are the exact products. Both are fp64."""
        values = dict(enumerate(terms.T.contiguous()))
        if self.fused is not None:
            for term in set(values) - self.fused:
                values[term] = round_to(values[term], self.accumulator)
        for node, (a, b) in enumerate(self.tree, self.n_terms):
            total = _add(values.pop(a), values.pop(b), self.accumulator)
            values[node] = round_to(total, self.narrowed[node]) if node in self.narrowed else total
        (total,) = values.values()
        return round_to(self._scale(total), self.output)

    def _scale(self, total: Tensor) -> Tensor:
        if self.scaling is None:
            return total
        if self.scaling is Scaling.MULTIPLY:
            reciprocal = round_to(total.new_tensor(1 / self.n_terms), self.accumulator)
            return round_to(total * reciprocal, self.accumulator)
        if self.scaling is Scaling.ROUND_AND_DIVIDE:
            total = round_to(total, self.output)
        return round_to(total / self.n_terms, self.accumulator)


def precision(dtype: torch.dtype) -> int:
    """The bits of its significand: 24 for fp32."""
    return 1 - round(math.log2(torch.finfo(dtype).eps))


def round_to(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds fp64 once, to nearest even. torch's casts to 16 bits round twice, through fp32."""
    if dtype.itemsize >= 4:
        return values.to(dtype).double()
    # Adding a number whose last bit is worth one unit of `dtype` leaves the rounding to fp64.
    exponents = values.abs().clamp(min=torch.finfo(dtype).tiny).view(torch.int64) & (0x7FF << 52)
    shift = exponents.view(torch.float64) * (1.5 * 2.0 ** (53 - precision(dtype)))
    return ((values + shift) - shift).to(dtype).double()


def _add(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """`a + b`, rounded once to `dtype`, as an FMA does it."""
    total = a + b
    if dtype == torch.float64:
        return total
    # Round to odd in fp64, which makes the second rounding harmless. `error` is exact (TwoSum).
    from_b = total - a
    error = (a - (total - from_b)) + (b - from_b)
    bits = total.view(torch.int64) - (error * total < 0).long()
    return round_to((bits | (error != 0)).view(torch.float64), dtype)
