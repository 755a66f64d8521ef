"""One view of all the ops that multiply matrices."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .calls import OpCall, unravel

# The names of the left operand, the right operand and the bias.
OPERANDS = {
    "aten.linear": ("input", "weight", "bias"),
    "aten.matmul": ("self", "other", ""),
    "aten.mm": ("self", "mat2", ""),
    "aten.bmm": ("self", "mat2", ""),
    "aten.addmm": ("mat1", "mat2", "self"),
    "aten.baddbmm": ("batch1", "batch2", "self"),
}


@dataclass
class Matmul:
    """`left @ right + bias`, as views of a call's arguments, broadcast against each other."""

    left: Tensor  # [..., M, K]
    right: Tensor  # [..., K, N]
    bias: Tensor | None  # [..., M, N]

    def row(self, index: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """What one row of the output is made of: [K], [K, N] and [N]."""
        at = unravel(index, self.left.shape[:-1])
        return self.left[at], self.right[at[:-1]], None if self.bias is None else self.bias[at]


def as_matmul(call: OpCall) -> Matmul | None:
    """None for any other op, for one that scales its terms, and for a product with a vector."""
    if call.name not in OPERANDS:
        return None
    arguments = call.arguments
    left, right, bias = (arguments.get(name) for name in OPERANDS[call.name])
    assert left is not None and right is not None
    if arguments.get("alpha", 1) != 1 or arguments.get("beta", 1) != 1 or right.dim() < 2:
        return None
    if call.name == "aten.linear":
        right = right.mT
    left = torch.atleast_2d(left)
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    return Matmul(
        left.expand(*batch, -1, -1),
        right.expand(*batch, -1, -1),
        None if bias is None else bias.expand(*batch, left.shape[-2], right.shape[-1]),
    )
