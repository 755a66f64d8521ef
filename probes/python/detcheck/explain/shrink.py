"""Cuts a call's inputs down to the part that one element of its output depends on.

The rest becomes zeros, and the shapes and strides stay, since they choose the kernel.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .calls import Element, OpCall

SMALL = 64  # elements of a tensor that is kept whole


@dataclass
class Excerpt:
    """A tensor that is zero outside a box."""

    source: Tensor
    box: tuple[slice, ...]

    @classmethod
    def whole(cls, source: Tensor) -> "Excerpt":
        """Along a dimension that is broadcast, one element stands for all."""
        layout = zip(source.shape, source.stride(), strict=True)
        return cls(source, tuple(slice(0, size if stride else 1) for size, stride in layout))

    @property
    def values(self) -> Tensor:
        return self.source[self.box]

    def narrowed(self, dim: int, index: int) -> "Excerpt":
        return replace(self, box=(*self.box[:dim], slice(index, index + 1), *self.box[dim + 1 :]))

    def tensor(self) -> Tensor:
        source = self.source
        tensor = source.new_empty_strided(source.shape, source.stride()).zero_()
        tensor[self.box] = self.values
        return tensor


def shrink(element: Element) -> list[Excerpt]:
    """One excerpt for each of the call's tensors.

    Where a dimension of an input is as long as one of the output, it may be that dimension. Keep
    only the element's own index along it, if that leaves the element as it was.
    """
    call, position = element.call, element.position
    excerpts = [Excerpt.whole(tensor) for tensor in call.tensors]
    coordinates = list(zip(call.output.shape, position, strict=True))
    for i, tensor in enumerate(call.tensors):
        for dim, size in enumerate(excerpts[i].values.shape):
            if size == 1 or tensor.numel() <= SMALL:
                continue
            for index in sorted({index for length, index in coordinates if length == size}):
                trial = [*excerpts[:i], excerpts[i].narrowed(dim, index), *excerpts[i + 1 :]]
                if torch.equal(rebuild(call, trial).run()[position], call.output[position]):
                    excerpts = trial
                    break
    return excerpts


def rebuild(call: OpCall, excerpts: list[Excerpt]) -> OpCall:
    return call.with_tensors([excerpt.tensor() for excerpt in excerpts])
