"""Finds the first op whose output differs between two runs where its fp64 output does not.

Nothing says which rows of two calls correspond, so they are paired by their fp64 values. Each
vector along the last dimension is reduced to a sketch, its projections on a few fixed random
directions, and one side's sketches are looked up among the other's, sorted.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import torch
from torch import Tensor

from .calls import Element, OpCall
from .exact import BLOCK, exact_output, exact_projection, exact_row
from .matmul import as_matmul

TOLERANCE = 1e-11  # relative: far above fp64's rounding, and far below fp32's
N_DIRECTIONS = 4
N_CANDIDATES = 32  # pairs of vectors that are compared in full, for each pair of calls
WINDOW = 4  # where the vectors' lengths differ, runs of this many elements are paired instead

# Ops that only move numbers. Widening their arguments would copy whole tables and caches.
MOVERS = {"aten.embedding", "aten.index", "aten.index_select", "aten.cat", "aten.clone"}


@dataclass
class Vectors:
    """A call's output, cut into vectors of one length."""

    real: Tensor  # [n, length]
    sketches: Tensor  # [n, N_DIRECTIONS]
    hashes: Tensor  # [n], of the real values
    exact: Callable[[int], Tensor]  # one vector, in fp64
    start: Callable[[int], int]  # where a vector starts in the output

    @cached_property
    def index(self) -> tuple[Tensor, Tensor, Tensor]:
        """The first projections in ascending order, their vectors, and their runs of one hash."""
        keys, by_key = self.sketches[:, 0].nan_to_num().sort(stable=True)
        return keys, by_key, self.hashes[by_key].unique_consecutive(return_inverse=True)[1]


def find_blame(sides: tuple[list[OpCall], list[OpCall]]) -> tuple[Element, Element] | None:
    """An element from each side, of the first call of `sides[0]` that is to blame."""
    known: dict[tuple[int, int], Vectors | None] = {}

    def vectors(call: OpCall, length: int) -> Vectors | None:
        if (id(call), length) not in known:
            known[id(call), length] = _cut(call, length)
        return known[id(call), length]

    for a in filter(_computes, sides[0]):
        for b in sides[1]:
            if b.name != a.name or not _computes(b) or b.output.dtype != a.output.dtype:
                continue
            lengths = _width(a), _width(b)
            length = lengths[0] if lengths[0] == lengths[1] else min(WINDOW, *lengths)
            ours, theirs = vectors(a, length), vectors(b, length)
            if ours and theirs and (found := _differing_element(ours, theirs)):
                return Element(a, found[0]), Element(b, found[1])
    return None


def same_but_for_rounding(exact: tuple[Tensor, Tensor], real: tuple[Tensor, Tensor]) -> bool:
    """Whether fp64 has none of the gaps between the real values.

    Each element is held to its own size, since one huge value (a mask's) would hide the others'
    errors. One that has cancelled to nearly nothing is held to the size of its real gap.
    """
    allowed = TOLERANCE * exact[0].abs() + 1e-6 * (real[0].double() - real[1].double()).abs()
    return bool(((exact[0] - exact[1]).abs() <= allowed).all())


def _computes(call: OpCall) -> bool:
    """Whether the output is floats that the op worked out from its inputs."""
    if not call.output.is_floating_point() or not call.output.numel():
        return False
    if call.name in MOVERS or "empty" in call.name:
        return False
    is_random = torch.Tag.nondeterministic_seeded in call.function.tags
    may_drop_out = "scaled_dot_product" in call.name
    if is_random and (not may_drop_out or call.arguments.get("dropout_p")):
        return False
    return not call.function.is_view


def _width(call: OpCall) -> int:
    return int(call.output.shape[-1]) if call.output.dim() else 1


def _cut(call: OpCall, length: int) -> Vectors | None:
    """Every run of `length` elements along the last dimension."""
    width = _width(call)
    per_row = width - length + 1
    if per_row > 1 and call.output.numel() > BLOCK:
        return None

    def runs(output: Tensor) -> Tensor:
        return output.reshape(-1, width).unfold(1, length, 1).reshape(-1, length)

    def start(index: int) -> int:
        return index // per_row * width + index % per_row

    generator = torch.Generator().manual_seed(0)
    directions = torch.randn(length, N_DIRECTIONS, generator=generator, dtype=torch.float64)
    directions = directions.to(call.output.device)
    real = runs(call.output)
    matmul = as_matmul(call)
    if matmul and per_row == 1 and matmul.left.numel():
        sketches = exact_projection(matmul, directions).reshape(-1, N_DIRECTIONS).cpu()
        return Vectors(real, sketches, _hash(real), lambda i: exact_row(matmul, i), start)
    output = exact_output(call)
    if output is None:
        return None
    exact = runs(output).double().nan_to_num(0, 0, 0)
    return Vectors(real, (exact @ directions).cpu(), _hash(real), exact.__getitem__, start)


def _hash(vectors: Tensor) -> Tensor:
    """By value: a padded row that is multiplied by 0 keeps its signs, through no fault of mul."""
    length = vectors.shape[1]
    weights = torch.randint(1 << 62, (length,), generator=torch.Generator().manual_seed(0)) | 1
    weights = weights.to(vectors.device)
    blocks = (block.float().nan_to_num() + 0.0 for block in vectors.split(BLOCK // length or 1))
    return torch.cat([(block.view(torch.int32) * weights).sum(1) for block in blocks]).cpu()


def _candidates(a: Vectors, b: Vectors) -> Iterator[tuple[int, int]]:
    """Pairs of vectors that have equal sketches and different values."""
    keys, by_key, runs = b.index
    slack = TOLERANCE * a.sketches.norm(dim=1)
    nearest = torch.searchsorted(keys, a.sketches[:, 0] - slack).clamp(max=len(keys) - 1)
    # A vector may have many twins, such as rows of padding. Step over those of its own value.
    next_run = torch.searchsorted(runs, runs[nearest] + 1).clamp(max=len(keys) - 1)
    twins = by_key[torch.where(b.hashes[by_key[nearest]] == a.hashes, next_run, nearest)]
    close = (a.sketches - b.sketches[twins]).norm(dim=1) <= slack
    for index in (close & (a.hashes != b.hashes[twins])).nonzero().flatten():
        yield int(index), int(twins[index])


def _differing_element(a: Vectors, b: Vectors) -> tuple[int, int] | None:
    for i, j in islice(_candidates(a, b), N_CANDIDATES):
        ours, theirs = a.real[i].cpu(), b.real[j].cpu()
        differing = ((ours != theirs) & ours.isfinite() & theirs.isfinite()).nonzero().flatten()
        exact = a.exact(i).cpu()[differing], b.exact(j).cpu()[differing]
        if len(differing) and same_but_for_rounding(exact, (ours[differing], theirs[differing])):
            # One from the middle: at the edges, a kernel handles leftovers in other ways.
            column = int(differing[len(differing) // 2])
            return a.start(i) + column, b.start(j) + column
    return None
