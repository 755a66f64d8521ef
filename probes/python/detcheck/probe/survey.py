"""Finds a model's taps: the tensors that have a row for each position, and how those lie in them.

Shapes alone do not tell. A batch of 4 with 4 heads looks the same either way round, and an expert
may get as many tokens as the step has. So the model runs twice, on 3 prompts of 7 tokens and on 2
of 11, with one text in both. A dimension that follows those numbers is the batch or the time. The
rows of that text must then be alike in both runs, or they were not its rows, or there is a bug.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..errors import TraceError
from . import ops
from .driver import Observer, Request, Step, run_batch
from .hooks import Hooks, Port
from .widening import widened

SHAPES = (3, 7), (2, 11)
ALIKE = 0.3  # as a relative error
ALIKE_IN_FP64 = 1e-8

STANDARD_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "q",
    "self_attn.k_proj": "k",
    "self_attn.v_proj": "v",
    "self_attn.o_proj:input": "attn",
    "self_attn.o_proj": "attn_out",
    "mlp.gate_proj": "gate",
    "mlp.up_proj": "up",
    "mlp.down_proj:input": "act",
    "mlp.down_proj": "mlp_out",
    "": "out",
}
IN_LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(0|[1-9]\d*)(?:\.(.+))?$")


class Layout(NamedTuple):
    """The dimensions that go by sequence and by position. One may do both, or none either."""

    batch: int | None
    time: int | None
    width: int
    is_time_major: bool = False  # where one does both

    def usual_shape(self, n_sequences: int, length: int) -> tuple[int, ...] | None:
        """That in which a tensor is its `rows` as it stands, if there is one."""
        is_usual = self.batch == 0 and (self.time == 1 or (self.time is None and length == 1))
        return (n_sequences, length, self.width) if is_usual else None

    def rows(self, tensor: torch.Tensor, n_sequences: int, length: int) -> torch.Tensor | None:
        """[n_sequences * length, width]; None if the tensor is not of this shape after all."""
        dims = list(dict.fromkeys(d for d in (self.batch, self.time) if d is not None))
        n_rows = (n_sequences if self.batch is not None else 1) * length
        if self.batch == 0 != self.time and tensor.shape[:1] == (1,):  # it is broadcast this time
            tensor = tensor.expand(n_sequences, *tensor.shape[1:])
        if tensor.numel() != n_rows * self.width or tensor.dim() <= max(dims, default=-1):
            return None
        if math.prod(tensor.shape[d] for d in dims) != n_rows:
            return None
        if dims != [0, 1][: len(dims)]:
            tensor = tensor.movedim(dims, [0, 1][: len(dims)])
        if self.is_time_major:
            tensor = tensor.unflatten(0, (length, n_sequences)).transpose(0, 1)
        rows = tensor.reshape(n_rows, self.width)
        return rows if self.batch is not None else rows.repeat(n_sequences, 1)


@dataclass
class Tap:
    port: Port
    name: str
    module: str  # whose own code made the tensor
    layouts: tuple[Layout, Layout | None]  # in a prefill, and in a decoding step
    ops: list[str] = field(default_factory=list)  # since the tap before, that may round
    classes: list[str] = field(default_factory=list)  # of that module and of those around it


@dataclass
class _Sight:
    tensor: torch.Tensor
    running: list[str]
    ops: list[str]


class _Surveyor(TorchDispatchMode, Observer):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.hooks = Hooks(self._see)
        self.steps: list[tuple[Step, dict[Port, _Sight]]] = []
        self.ops: list[str] = []
        self.last_ops: list[str] = []

    def __torch_dispatch__(self, op: ops.Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if ops.is_inexact(op) and any(x.is_floating_point() for x in ops.tensors_in(args)):
            self.ops.append(ops.name_of(op))
        return op(*args, **(kwargs or {}))

    def _see(self, port: Port, tensor: torch.Tensor) -> None:
        if tensor.is_floating_point() or tensor.dtype in (torch.int64, torch.int32):
            running = [*self.hooks.running]
            self.steps[-1][1][port] = _Sight(tensor.detach().clone(), running, self.ops)
            self.ops = []

    def begin_step(self, step: Step) -> None:
        self.hooks.begin_step()
        self.steps.append((step, {}))
        self.ops = []

    def end_step(self, outputs: dict[int, tuple[torch.Tensor, int]]) -> None:
        self.last_ops += self.ops


def _layout(first: torch.Size, second: torch.Size, is_decode: bool) -> Layout | None:
    if len(first) != len(second):
        return None
    (b1, t1), (b2, t2) = SHAPES
    kinds = {(b1, b2): "b"} | ({} if is_decode else {(t1, t2): "t", (b1 * t1, b2 * t2): "bt"})
    sizes = list(zip(first, second, strict=True))
    moving = {d: kinds.get(pair, "?") for d, pair in enumerate(sizes) if pair[0] != pair[1]}
    if "".join(sorted(moving.values())) not in (("b", "") if is_decode else ("bt", "t")):
        return None
    batch, time = (next((d for d, kind in moving.items() if c in kind), None) for c in "bt")
    width = math.prod(m for m, n in sizes if m == n)
    return Layout(batch, time, width) if width else None


def _rows_of(layout: Layout, tensors: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    for tensor, shape in zip(tensors, SHAPES, strict=True):
        rows = layout.rows(tensor, *shape)
        assert rows is not None
        yield rows.double().nan_to_num(0, 0, 0)


def _error(layout: Layout, tensors: list[torch.Tensor]) -> float:
    """Of the text's median row, since a near tie may send a few to other experts."""
    short, long = _rows_of(layout, tensors)
    a, b = long[: SHAPES[0][1]], short[-SHAPES[0][1] :]
    return float(((a - b).norm(dim=-1) / a.norm(dim=-1).clamp(min=1e-30)).median())


def _is_shuffled(layout: Layout, tensors: list[torch.Tensor]) -> bool:
    """Whether the rows that should be the text's are far nearer to others of the other run."""
    short, long = _rows_of(layout, tensors)
    own = short[-SHAPES[0][1] :]
    gaps = torch.cdist(own, long).amin(1) / own.norm(dim=-1).clamp(min=1e-30)
    return float(gaps.median()) < ALIKE / 3


def _name(port: Port, taken: set[str]) -> str:
    path, call, slot = port
    own = path + (f"#{call + 1}" if call else "") + slot
    if match := IN_LAYER.search(own):
        short = STANDARD_NAMES.get(match[2] or "")
        if short and f"layers.{match[1]}.{short}" not in taken:
            return f"layers.{match[1]}.{short}"
    return f"{own}:output" if own in taken else own


def _run(model: torch.nn.Module, text: list[int], which: int, is_wide: bool = False) -> _Surveyor:
    """The text is the last prompt of the first run, and the first of the second."""
    _, length = SHAPES[which]
    requests = [Request(-1, (text[i:] + text[:i])[:length], forced=text[:2]) for i in (1, 2)]
    own = Request(0, text[:length], forced=text[length : length + 2])
    surveyor = _Surveyor()
    with ops.whole_ops(), surveyor.hooks.on(model), widened(model) if is_wide else surveyor:
        run_batch(model, [own, requests[0]] if which else [*requests, own], surveyor)
    return surveyor


def _agrees_in_fp64(model: torch.nn.Module, text: list[int], tap: Tap) -> bool | None:
    try:
        runs = [_run(model, text, which, is_wide=True) for which in (0, 1)]
    except TraceError:
        return None
    tensors = [run.steps[0][1][tap.port].tensor for run in runs]
    return _error(tap.layouts[0], tensors) < ALIKE_IN_FP64


def _without_mixed_rows(
    model: torch.nn.Module, text: list[int], taps: list[Tap], tensors: list[list[torch.Tensor]]
) -> list[Tap]:
    """A tensor whose rows are mixed up in one run is put right by the end. A bug is not."""
    errors = [_error(tap.layouts[0], pair) for tap, pair in zip(taps, tensors, strict=True)]
    if max(errors, default=0) < ALIKE:
        return taps
    is_put_right = _agrees_in_fp64(model, text, taps[-1])
    if is_put_right or (is_put_right is None and errors[-1] < ALIKE):
        return [tap for tap, error in zip(taps, errors, strict=True) if error < ALIKE]

    # There is a bug, so only those go that hold other rows, and leave no mark on the next tap.
    kept: list[Tap] = []
    doubtful: list[Tap] = []
    worst = 0.0
    for tap, pair, error in zip(taps, tensors, errors, strict=True):
        if error >= ALIKE and _is_shuffled(tap.layouts[0], pair):
            doubtful.append(tap)
        else:
            kept += [*doubtful, tap] if error > worst + ALIKE / 3 else [tap]
            doubtful, worst = [], max(worst, error)
    return kept + doubtful


def survey(model: torch.nn.Module, ids: list[int]) -> tuple[list[Tap], list[str]]:
    """The taps in order of execution, and the ops between the last and the logits.

    `ids` are some tokens that the model takes.
    """
    text = [ids[i * i % len(ids)] for i in range(SHAPES[1][1] + 2)]
    short, long = _run(model, text, 0), _run(model, text, 1)
    decodes = short.steps[1][0].is_decode
    taps: list[Tap] = []
    tensors: list[list[torch.Tensor]] = []
    taken = {"logits", "token"}
    pending: list[str] = []
    for port, sight in short.steps[0][1].items():
        later = [run.steps[1][1].get(port) if decodes else None for run in (short, long)]
        pending += sight.ops + (later[0].ops if later[0] else [])
        other = long.steps[0][1].get(port)
        layout = _layout(sight.tensor.shape, other.tensor.shape, False) if other else None
        if not other or not layout:
            continue
        tensors.append([sight.tensor, other.tensor])
        if layout.batch == layout.time:
            turned = layout._replace(is_time_major=True)
            if _error(turned, tensors[-1]) < min(_error(layout, tensors[-1]), ALIKE):
                layout = turned
        one, two = later
        decoding = _layout(one.tensor.shape, two.tensor.shape, True) if one and two else None
        row = decoding.rows(one.tensor, SHAPES[0][0], 1) if decoding and one else None
        is_same = row is not None and row.shape[1] == layout.width
        classes = [type(model.get_submodule(path)).__name__ for path in reversed(sight.running)]
        module = sight.running[-1] if sight.running else ""
        layouts = layout, decoding if is_same else None
        taps.append(Tap(port, _name(port, taken), module, layouts, sorted({*pending}), classes))
        taken.add(taps[-1].name)
        pending = []
    return _without_mixed_rows(model, text, taps, tensors), sorted({*pending, *short.last_ops})
