"""A recorded aten call, and how to run it again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor


@dataclass
class OpCall:
    """One aten call as a TorchDispatchMode saw it. Tensors are copies that keep their strides."""

    op: str  # such as "aten.linear.default"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Tensor  # its first tensor result

    @property
    def name(self) -> str:
        """The op without its overload: "aten.linear"."""
        return ".".join(self.op.split(".")[:2])

    @property
    def function(self) -> Any:
        namespace, name, *overload = self.op.split(".")
        return getattr(getattr(getattr(torch.ops, namespace), name), *overload or ["default"])

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments that were given, by their names in the op's schema."""
        names = (argument.name for argument in self.function._schema.arguments)
        return dict(zip(names, self.args, strict=False)) | self.kwargs

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors among the arguments, in the order in which `mapped` visits them."""
        found: list[Any] = []
        self.mapped(found.append)
        return [value for value in found if isinstance(value, Tensor)]

    @property
    def shapes(self) -> list[list[int]]:
        return [list(tensor.shape) for tensor in self.tensors]

    def mapped(self, change: Callable[[Any], Any]) -> "OpCall":
        """This call with `change` applied to every argument, and to every item of a list."""

        def visit(value: Any) -> Any:
            return list(map(visit, value)) if isinstance(value, list | tuple) else change(value)

        args = tuple(map(visit, self.args))
        return replace(self, args=args, kwargs={k: visit(v) for k, v in self.kwargs.items()})

    def with_tensors(self, tensors: list[Any]) -> "OpCall":
        """This call with others in place of `self.tensors`."""
        rest = iter(tensors)
        return self.mapped(lambda value: next(rest) if isinstance(value, Tensor) else value)

    def run(self) -> Tensor:
        """The first result of running it now. An op that works in place changes its arguments."""
        result = self.function(*self.args, **self.kwargs)
        return result if isinstance(result, Tensor) else result[0]


@dataclass
class Element:
    """One element of a call's output."""

    call: OpCall
    index: int  # in row-major order

    @property
    def position(self) -> tuple[int, ...]:
        return unravel(self.index, self.call.output.shape)


def unravel(index: Any, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """The coordinates of a row-major index, or of a tensor of them."""
    coordinates = []
    for size in reversed(shape):
        coordinates.append(index % size)
        index = index // size
    return tuple(reversed(coordinates))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.").replace("bfloat", "bf").replace("float", "fp")


@contextmanager
def thread_count(n_threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(n_threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
