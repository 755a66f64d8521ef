"""What is known of aten ops, and how to compute any of them in fp64."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from ..errors import TraceError

Op = Any  # an OpOverload, as a TorchDispatchMode gets it

# Ops whose bits may depend on the shape of the call: through an order of summation, or through a
# vector loop whose tail takes another approximation.
PRODUCTS = {"linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "einsum", "_grouped_mm"}
PRODUCTS |= {"scaled_dot_product_attention", "conv1d", "convolution"}
SUMS = {"sum", "mean", "var", "cumsum", "logsumexp", "index_add_", "index_add", "scatter_add_"}
SUMS |= {"softmax", "log_softmax", "layer_norm", "rms_norm", "group_norm", "linalg_vector_norm"}
FUNCTIONS = {"silu", "gelu", "exp", "sigmoid", "tanh", "softplus", "rsqrt", "pow", "sin", "cos"}
LOOKUPS = {"embedding", "index", "index_select"}
CASTS = {"to", "_to_copy", "type_as"}
OWN_NAMESPACES = {"aten", "prim", "profiler", "c10d", "_c10d_functional", "_dtensor"}

WEIGHTS_AT_ONCE = 1 << 17  # which stay in the cache as fp64


@cache
def name_of(op: Op) -> str:
    """Without its overload: `aten.linear`."""
    return str(op.overloadpacket)


def is_foreign(op: Op) -> bool:
    return op.namespace not in OWN_NAMESPACES


@cache
def is_inexact(op: Op) -> bool:
    short = op.overloadpacket.__name__
    return is_foreign(op) or short in PRODUCTS or short in SUMS or short in FUNCTIONS


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def map_floats(function: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    return tree_map(
        lambda x: function(x) if isinstance(x, torch.Tensor) and x.is_floating_point() else x, tree
    )


def widen(value: Any) -> Any:
    """A tensor, a dtype or a list of them, in 64 bits a number. All else stays."""
    if isinstance(value, torch.Tensor):
        return value if value.dtype is torch.float64 else value.to(widen(value.dtype))
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    if isinstance(value, torch.dtype) and value.is_complex:
        return torch.complex128
    if isinstance(value, tuple):
        return (*map(widen, value),)
    if isinstance(value, list):
        return [*map(widen, value)]
    return value


def written_by(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[int | str, Any]:
    """The arguments that the op writes to, by their place or their keyword."""
    written: dict[int | str, Any] = {}
    for place, argument in enumerate(op._schema.arguments if op._schema.is_mutable else ()):
        if argument.alias_info and argument.alias_info.is_write:
            if place < len(args):
                written[place] = args[place]
            elif argument.name in kwargs:
                written[argument.name] = kwargs[argument.name]
    return written


def outputs_of(op: Op, args: Any, kwargs: dict[str, Any], result: Any) -> list[torch.Tensor]:
    """What it returned, or else what it wrote to."""
    return tensors_in(result) or tensors_in(written_by(op, args, kwargs))


def call(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """From inside a dispatch mode, with the kernel that the op has outside one.

    `matmul` folds a strided batch into one matrix if the weights' transpose requires a gradient.
    Inside a mode, a view would not inherit that.
    """
    if op.overloadpacket.__name__ not in PRODUCTS or op._schema.is_mutable:
        return op(*args, **kwargs)
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        return op(*args, **kwargs)


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
    """A slice of the weights at a time, so that they are never copied whole. All go through one
    buffer: between small results, each new one would take fresh memory."""
    at_once = WEIGHTS_AT_ONCE if weight.is_cpu else WEIGHTS_AT_ONCE << 8
    n = min(at_once // x.shape[-1] or 1, len(weight))
    columns = widen(x).reshape(-1, x.shape[-1]).T
    buffer, y = columns.new_empty(n, len(columns)), columns.new_empty(len(weight), columns.shape[1])
    for part, out in zip(weight.split(n), y.split(n), strict=True):
        torch.mm(buffer[: len(part)].copy_(part), columns, out=out)
    y = y.T.contiguous().view(*x.shape[:-1], len(weight))
    return y if bias is None else y + bias


def _grouped_mm(x: torch.Tensor, weights: torch.Tensor, offs: Any, *_: Any, **__: Any) -> Any:
    y = x.new_zeros(len(x), weights.shape[-1], dtype=torch.float64)
    ends = offs.tolist()
    for weight, first, end in zip(weights, [0, *ends], ends, strict=False):
        if end > first:
            y[first:end] = widen(x[first:end]) @ widen(weight)
    return y


def call_wide(
    op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], rounded_by: list[str] | None = None
) -> Any:
    """The op's result in fp64.

    A narrow tensor that it writes to gets that result, rounded. If that loses anything, the op is
    added to `rounded_by`.
    """
    short = op.overloadpacket.__name__
    if short == "linear" and args[1].dim() == 2:
        return _linear(*args, **kwargs)
    if short == "_grouped_mm" and args[0].dim() == 2 and args[1].dim() == 3:
        return _grouped_mm(*args, **kwargs)
    if short in LOOKUPS:
        return widen(op(*args, **kwargs))
    wide_args, wide_kwargs = widen(args), {key: widen(value) for key, value in kwargs.items()}
    try:
        result = op(*wide_args, **wide_kwargs)
    except (RuntimeError, NotImplementedError) as error:
        reason = str(error).partition("\n")[0]
        raise TraceError(f"{name_of(op)} cannot be computed in fp64: {reason}") from error
    for key, own in written_by(op, args, kwargs).items():
        copy = wide_args[key] if isinstance(key, int) else wide_kwargs[key]
        if isinstance(own, torch.Tensor) and copy is not own:
            own.copy_(copy)
            if rounded_by is not None and not torch.equal(widen(own), copy):
                rounded_by.append(name_of(op))
            result = own if result is copy else result
    return result


@contextmanager
def whole_ops() -> Iterator[None]:
    """Dispatch modes see `linear` and not its parts, and so cannot change which kernel it picks."""
    with torch.no_grad(), torch._C._AutoDispatchBelowAutograd():
        yield


class Census(TorchDispatchMode):  # type: ignore[misc]
    """Notes which ops run."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(name_of(op))
        return op(*args, **(kwargs or {}))


@contextmanager
def unseen() -> Iterator[None]:
    """For our own work inside a hook, which no mode may widen, pin or count."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


@contextmanager
def alone() -> Iterator[None]:
    """The same for work that enters modes of its own."""
    with _disable_current_modes():
        yield


def has_modes() -> bool:
    """Without any, a hook that runs a thousand times a step can spare itself `unseen`."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack())
