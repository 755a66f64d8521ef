"""What a call would have given in fp64, from its own inputs."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .calls import OpCall
from .matmul import Matmul

BLOCK = 1 << 21  # elements of a large tensor that are widened at a time
LARGEST = 1 << 25  # elements in a call that is widened whole


def exact_output(call: OpCall) -> Tensor | None:
    """None if the call is too large, or if the op has no fp64 form."""
    try:
        if call.name == "aten._grouped_mm":
            return _grouped_mm(call.arguments)
        if sum(tensor.numel() for tensor in [*call.tensors, call.output]) > LARGEST:
            return None
        wide = call.mapped(_widen)
        output = _attention(wide.arguments) if "scaled_dot_product" in call.name else wide.run()
    except (RuntimeError, AttributeError):  # no such kernel, or no such op
        return None
    return output if output.shape == call.output.shape else None


def exact_row(matmul: Matmul, index: int) -> Tensor:
    left, right, bias = matmul.row(index)
    row = _times(left, right)
    return row if bias is None else row + bias.double()


def exact_projection(matmul: Matmul, directions: Tensor) -> Tensor:
    """The fp64 output times `directions` [N, D], without forming that output: [..., M, D]."""
    total = matmul.left.double() @ _project(matmul.right, directions)
    return total if matmul.bias is None else total + _project(matmul.bias, directions)


def _widen(value: Any) -> Any:
    if isinstance(value, Tensor):  # always a copy, since the op may work in place
        return value.to(torch.float64 if value.is_floating_point() else value.dtype, copy=True)
    return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value


def _attention(arguments: dict[str, Any]) -> Tensor:
    """Stands in for all the fused kernels, most of which have no fp64 form."""
    query, key, value = (arguments[name] for name in ("query", "key", "value"))
    if query.dim() > 2 and query.shape[-3] > key.shape[-3]:
        group = query.shape[-3] // key.shape[-3]
        key, value = key.repeat_interleave(group, -3), value.repeat_interleave(group, -3)
    return torch.nn.functional.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=arguments.get("attn_mask", arguments.get("attn_bias")),
        is_causal=arguments.get("is_causal", False),
        scale=arguments.get("scale"),
    )


def _grouped_mm(arguments: dict[str, Any]) -> Tensor | None:
    """The form that experts use: consecutive groups of rows, each times a matrix of its own."""
    rows, matrices, ends = arguments["self"], arguments["mat2"], arguments.get("offs")
    if rows.dim() != 2 or matrices.dim() != 3 or ends is None:
        return None
    groups = rows.tensor_split(ends.tolist())
    if len(groups[-1]):  # rows of no group, whose output is undefined
        return None
    return torch.cat([_times(*pair) for pair in zip(groups[:-1], matrices, strict=True)])


def _column_blocks(matrix: Tensor) -> Iterator[slice]:
    n_columns = matrix.shape[-1]
    step = max(1, BLOCK * n_columns // matrix.numel())
    return (slice(start, start + step) for start in range(0, n_columns, step))


def _times(left: Tensor, right: Tensor) -> Tensor:
    left = left.double()
    return torch.cat([left @ right[:, block].double() for block in _column_blocks(right)], -1)


def _project(matrices: Tensor, directions: Tensor) -> Tensor:
    """A matrix that is broadcast is projected once, and the result is broadcast in turn."""
    once = matrices[tuple(slice(None if stride else 1) for stride in matrices.stride()[:-2])]
    return sum(once[..., block].double() @ directions[block] for block in _column_blocks(once))
