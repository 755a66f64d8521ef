"""Takes rounding out of a model: all of it, or that of chosen ops and modules.

Rounding shrinks with precision, and a bug does not. Widened, every op computes in fp64 and no cast
narrows its result. The weights stay as they are, and are converted op by op. The model's own code
is still told that its tensors have their usual dtype, so it takes the branches that it always does.

A pinned op computes in fp64 and rounds once, which gives the same bits at any shape. A pinned
module is widened inside, and its outputs are rounded once.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.modules import module as modules
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ..errors import TraceError
from . import ops

READERS_OF_MEMORY = torch.Tensor.data_ptr, torch.Tensor.__dlpack__
TO_NUMPY = torch.Tensor.numpy, torch.Tensor.__array__

# The relative error that code can leave which we cannot widen, by what it computes in.
FP32_NOISE, NARROW_NOISE = 1e-4, 2.0**-5


def _fits_16_bits(tensor: torch.Tensor) -> bool:
    """Zeros tell nothing."""
    x = tensor.double()
    return bool(x.any()) and any(x.equal(x.to(t).double()) for t in (torch.bfloat16, torch.half))


class Precision(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, pinned_ops: Iterable[str] = ()) -> None:
        super().__init__()
        self.pinned_ops = set(pinned_ops)
        self.dtypes: list[torch.dtype] = []  # while widened: that which each open scope stands for
        self.used: set[str] = set()
        self.narrowed_by = ""  # an op that had to round for a narrow tensor while widened
        self.opaque: dict[str, float] = {}  # code that got fp64 and may not keep to it: its noise
        self.wide_dtypes = {torch.float64}  # that are given as the one that they stand for

    def __torch_dispatch__(self, op: ops.Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.dtypes:
            return self._widen(op, args, kwargs)
        if ops.name_of(op) not in self.pinned_ops:
            return ops.call(op, args, kwargs)
        floats = [x for x in ops.tensors_in(args) if x.is_floating_point()]
        if not floats:
            return op(*args, **kwargs)
        self.used.add(ops.name_of(op))
        asked = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.dtype)]
        dtype = asked[0] if asked else floats[0].dtype
        return ops.map_floats(lambda y: y.to(dtype), ops.call_wide(op, args, kwargs))

    def _widen(self, op: ops.Op, args: Any, kwargs: dict[str, Any]) -> Any:
        short = op.overloadpacket.__name__
        if op is torch.ops.aten.view.dtype and args[0].dtype == torch.float64:
            if args[1] == self.dtypes[-1]:  # which it is said to have
                return args[0].view(args[0].shape)
            raise TraceError("the model reads the bits of a float, which cannot be done in fp64")
        if short in ops.CASTS and isinstance(args[0], torch.nn.Parameter):
            asked = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.dtype)]
            if asked[:1] == [args[0].dtype]:
                return op(*args, **kwargs)
        if short == "lift_fresh":  # as `torch.tensor` makes it
            return ops.widen(op(*args, **kwargs))
        if (op.is_view and short not in ops.CASTS) or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        rounded_by: list[str] = []
        result = ops.call_wide(op, args, kwargs, rounded_by)
        self.narrowed_by = rounded_by[0] if rounded_by else self.narrowed_by
        if ops.is_foreign(op) and ops.name_of(op) not in self.opaque:
            floats = [x for x in ops.outputs_of(op, args, kwargs, result) if x.is_floating_point()]
            is_narrow = any(map(_fits_16_bits, floats[:1]))
            self.opaque[ops.name_of(op)] = NARROW_NOISE if is_narrow else FP32_NOISE
        return result


class _Disguise(TorchFunctionMode):  # type: ignore[misc]
    """Gives a widened tensor's dtype as the one that it stands for."""

    def __init__(self, precision: Precision) -> None:
        super().__init__()
        self.precision = precision

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        precision, kwargs = self.precision, kwargs or {}
        if not precision.dtypes:
            return call(*args, **kwargs)
        if call is torch.tensor:  # which would round its numbers before any op sees them
            kwargs = kwargs | {"dtype": ops.widen(kwargs.get("dtype"))}
        result = call(*args, **kwargs)
        if call in TO_NUMPY and args[0].is_floating_point():
            precision.opaque["numpy"] = FP32_NOISE
        if call in READERS_OF_MEMORY and args[0].dtype == torch.float64:
            raise TraceError("a kernel outside PyTorch reads a tensor's memory, so fp64 is no use")
        is_wide = isinstance(result, torch.dtype) and result in precision.wide_dtypes
        return precision.dtypes[-1] if is_wide else result


def _refuse_extensions(frame: Any, event: str, called: Any) -> None:
    """A profile function, since no mode sees a call of a C++ extension. One that is given fp64 may
    sum it in fp32, or take it for fp32. pybind11 writes a function's types into its docstring."""
    if event != "c_call" or (called.__module__ or "torch").partition(".")[0] == "torch":
        return
    if "torch.Tensor" in (called.__doc__ or "") and torch._C._is_torch_function_mode_enabled():
        name = f"{called.__module__}.{called.__name__}"
        raise TraceError(f"{name} is a kernel outside PyTorch, so fp64 is no use")


@contextmanager
def _wide_scope(precision: Precision, dtype: torch.dtype) -> Iterator[None]:
    default, profile = torch.get_default_dtype(), sys.getprofile()
    torch.set_default_dtype(torch.float64)
    sys.setprofile(_refuse_extensions)
    precision.dtypes.append(dtype)
    try:
        yield
    finally:
        precision.dtypes.pop()
        sys.setprofile(profile if callable(profile) else None)  # cProfile's is not
        torch.set_default_dtype(default)


def dtype_of(module: torch.nn.Module, inputs: Any = ()) -> torch.dtype:
    """The narrowest that it computes in."""
    with ops.unseen():
        tensors = [*ops.tensors_in(inputs), *module.parameters()]
        dtypes = {x.dtype for x in tensors if x.is_floating_point() and x.itemsize > 1}
    return min(dtypes, key=lambda dtype: dtype.itemsize, default=torch.float32)


@contextmanager
def in_fp64(dtype: torch.dtype) -> Iterator[Precision]:
    """`dtype` is that which the code is told."""
    precision = Precision()
    with ops.whole_ops(), _wide_scope(precision, dtype), precision, _Disguise(precision):
        yield precision


@contextmanager
def widened(model: torch.nn.Module, told: torch.dtype | None = None) -> Iterator[Precision]:
    """Buffers may be state that the model writes to, so those are widened for the time.

    The code is `told` that dtype, of its weights too. By default it is told their own.
    """
    own = dtype_of(model)
    buffers = [(buffer, buffer.data) for buffer in model.buffers() if buffer.is_floating_point()]
    for buffer, data in buffers:
        buffer.data = data.double()
    try:
        with in_fp64(told or own) as precision:
            precision.wide_dtypes.add(own)
            yield precision
    finally:
        for buffer, data in buffers:
            buffer.data = data


@contextmanager
def pin(*names: str) -> Iterator[Precision]:
    """Makes these ops and modules give the same bits whatever their batch. For inference only.

    Args:
        names: ops, as in `"aten.linear"`, and classes of modules, as in `"LlamaAttention"`. A
            finding's `fix` lists those that it needs.
    """
    precision = Precision(name for name in names if "." in name)
    classes = {name for name in names if "." not in name}
    scopes: list[tuple[torch.nn.Module, ExitStack]] = []

    def enter(module: torch.nn.Module, args: Any) -> None:
        if type(module).__name__ in classes and not scopes:
            precision.used.add(type(module).__name__)
            scopes.append((module, ExitStack()))
            scopes[0][1].enter_context(_wide_scope(precision, dtype_of(module, args)))

    def leave(module: torch.nn.Module, args: Any, output: Any) -> Any:
        if not scopes or scopes[0][0] is not module:
            return output
        dtype = precision.dtypes[-1]
        scopes.pop()[1].close()
        return ops.map_floats(lambda y: y.to(dtype), output)

    with ops.whole_ops(), precision, ExitStack() as stack:
        if classes:
            stack.enter_context(_Disguise(precision))
            stack.callback(modules.register_module_forward_pre_hook(enter).remove)
            stack.callback(modules.register_module_forward_hook(leave, always_call=True).remove)
        yield precision
