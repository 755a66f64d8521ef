"""Turns what the hooks see into a recording, a step at a time."""

import math
import weakref
from typing import Any, BinaryIO

import torch

from . import ops, ranks, stream
from .digests import Digests
from .driver import Observer, Step
from .hooks import Hooks, Port
from .isolation import Isolation
from .survey import IN_LAYER, Layout, Tap

Plan = dict[Port, tuple[int, Layout, tuple[int, ...] | None]]  # each tap, and its usual shape


def _describe(tap: Tap) -> dict[str, Any]:
    layer = IN_LAYER.search(tap.module) or IN_LAYER.search(tap.port[0])
    about = {"module": tap.module, "ops": tap.ops, "classes": tap.classes}
    described = {"name": tap.name, "width": tap.layouts[0].width} | about
    return described | ({"layer": int(layer[1])} if layer else {})


class Recorder(Observer):
    def __init__(
        self, file: BinaryIO, taps: list[Tap], last_ops: list[str], dtype: torch.dtype, job: Any
    ) -> None:
        self.file, self.taps, self.last_ops, self.dtype = file, taps, last_ops, dtype
        self.is_wide: bool = job["torch"].get("widen", False)
        self.focus, self.capture = job["focus"], job["capture"]
        self.words_of = stream.sketches if self.is_wide else stream.fingerprints
        self.has_ranks = job["engine"]["tp"] > 1
        scope = taps if self.capture["stride"] else []
        self.captured = {i for i, tap in enumerate(scope) if tap.name.endswith(".out")}
        self.plans: dict[tuple[int, int, bool], Plan] = {}  # for steps of the latest form
        self.plan: Plan = {}
        self.hooks = Hooks(self._see)
        self.isolation = Isolation() if job["ops"] or self.focus["tap"] >= 0 else None
        self.calls: list[dict[str, Any]] = []  # that led to the focus
        self.stream: stream.Stream | None = None
        self.steps: list[Step] = []
        self.step = Step(0, 0, False, [])
        self.n_steps = 0
        self.latest: tuple[str, torch.Tensor] | None = None  # output, until the stream is open
        self.head = ""  # the module whose output the logits are

    def begin_step(self, step: Step) -> None:
        self.hooks.begin_step()
        self.step = step
        form = step.n_sequences, step.length, step.is_decode
        if form not in self.plans:
            self.plans = {form: self._plan(step)}
        self.plan = self.plans[form] if step.rows else {}
        self.places = [row.place for row in step.rows]
        self.places_on: dict[torch.device, torch.Tensor] = {}
        self.has_all_places = self.places == [*range(step.n_sequences * step.length)]
        self.digests = Digests(self.words_of)
        self.seen: dict[int, tuple[Any, int, Layout, int]] = {}  # by a tensor's id
        self.repeats: dict[int, int] = {}  # the tap that each of these is, unchanged
        self.values: list[tuple[int, int, bytes]] = []
        self.wanted = self.captured | ({self.focus["tap"]} if self._has_focus() else set())
        if self.isolation:
            self.isolation.keeps_calls = self._has_focus() and self.focus["tap"] == 0

    def _plan(self, step: Step) -> Plan:
        return {
            tap.port: (index, layout, layout.usual_shape(step.n_sequences, step.length))
            for index, tap in enumerate(self.taps)
            if (layout := tap.layouts[step.is_decode])
        }

    def _has_focus(self) -> bool:
        return bool(self.focus["tap"] >= 0 and self.focus["step"] == self.n_steps)

    def _see(self, port: Port, tensor: torch.Tensor) -> None:
        if not self.stream and not port[2]:
            self.latest = port[0], tensor
        if not (planned := self.plan.get(port)):
            return
        index, layout, usual_shape = planned
        known = self.seen.get(id(tensor)) if index not in self.wanted else None
        if known and known[0]() is tensor and known[1] == tensor._version and known[2] == layout:
            self.repeats[index] = known[3]
        elif ops.has_modes():
            with ops.unseen():
                self._take(index, layout, usual_shape, tensor)
        else:
            self._take(index, layout, usual_shape, tensor)
        if self.isolation:
            self._pass_tap(index)

    def _rows_of(self, layout: Layout, tensor: torch.Tensor) -> torch.Tensor | None:
        """None if it has another shape after all, or if ranks' shards do not add up to it."""
        shape = self.step.n_sequences, self.step.length
        rows = layout.rows(tensor, *shape)
        if rows is None and self.has_ranks:
            own = layout._replace(width=tensor.numel() // math.prod(shape)).rows(tensor, *shape)
            rows = None if own is None else ranks.gather_columns(own)
        return rows[None] if rows is not None and rows.shape[1] == layout.width else None

    def _compared(self, rows: torch.Tensor) -> torch.Tensor:
        """From [..., sequence, position, width], the rows that the step lists."""
        rows = rows.flatten(-3, -2)
        if self.has_all_places:
            return rows
        if rows.device not in self.places_on:  # since each copy to a device waits for it
            self.places_on[rows.device] = torch.tensor(self.places, device=rows.device)
        return rows.index_select(-2, self.places_on[rows.device])

    def _cut(self, stack: torch.Tensor) -> list[tuple[int, torch.Tensor]]:
        return [(0, self._compared(stack))]

    def _take(self, index: int, layout: Layout, usual_shape: Any, tensor: torch.Tensor) -> None:
        rows = tensor if tensor.shape == usual_shape else self._rows_of(layout, tensor)
        if rows is None:
            return
        if not tensor.is_inference():  # which does not count its changes
            self.seen[id(tensor)] = weakref.ref(tensor), tensor._version, layout, index
        if index in self.wanted:
            self._keep_values(index, self._compared(rows))
        self.digests.add(index, rows, self._cut)

    def _keep_values(self, index: int, rows: torch.Tensor) -> None:
        capture = self.capture
        for row, values in zip(self.step.rows, rows, strict=True):
            is_focus = index == self.focus["tap"] and row.place == self.focus["row"]
            is_captured = capture["stride"] and row.request == capture["request"]
            if is_focus or (is_captured and row.position % capture["stride"] == 0):
                self.values.append((index, row.place, stream.bytes_of(values.float())))

    def _pass_tap(self, index: int) -> None:
        """The calls that lead to the focus are those since the tap before it."""
        isolation = self.isolation
        if isolation and isolation.violation and "tap" not in isolation.violation:
            row = self.step.rows[0]
            isolation.violation |= {"tap": index, "request": row.request, "position": row.position}
        if isolation and self._has_focus():
            if index == self.focus["tap"]:
                self.calls = isolation.calls
            isolation.calls = []
            isolation.keeps_calls = self.focus["tap"] - 8 <= index < self.focus["tap"]

    def open(self, vocabulary: int) -> None:
        """Before the first rows are written. Their logits do it, if they have any."""
        if self.stream:
            return
        logits = {"name": "logits", "width": vocabulary, "module": self.head, "ops": self.last_ops}
        taps = [*map(_describe, self.taps), logits, {"name": "token", "width": 1}]
        graph = {"dtype": stream.DTYPES.get(self.dtype, "fp32"), "ranks": 0, "taps": taps}
        self.stream = stream.Stream(self.file, graph | {"sketched": self.is_wide})

    def _find_head(self, logits: torch.Tensor) -> None:
        """It is seldom a tap, since `generate` gives it only the last position."""
        if self.latest and self.latest[1].untyped_storage() is logits.untyped_storage():
            self.head = self.latest[0]
        self.latest = None

    def end_step(self, outputs: dict[int, tuple[torch.Tensor, int]]) -> None:
        rows, n = self.step.rows, len(self.taps)
        if rows:
            self._pass_tap(n)
            table = torch.full((n + 2, len(rows)), stream.ABSENT)
            self.digests.fill(table)
            table[list(self.repeats)] = table[list(self.repeats.values())]
            for i, row in enumerate(rows):
                if row.place in outputs:
                    logits, token = outputs[row.place]
                    self._find_head(logits)
                    self.open(len(logits))
                    table[n, i] = self.words_of(logits[None])[0]
                    table[n + 1, i] = self.words_of(torch.tensor([[token]]))[0]
                    if self._has_focus() and self.focus["tap"] == n:
                        self.values.append((n, row.place, stream.bytes_of(logits.float())))
            self._write(table.T, outputs)
            self.steps.append(self.step._replace(rows=[]))
        self.n_steps += 1

    def _write(self, table: torch.Tensor, outputs: dict[int, Any]) -> None:
        assert self.stream
        for index, place, values in self.values:
            self.stream.add(stream.VALUES, [index, place], values)
        self.stream.add(stream.STEP, [self.n_steps, 0])
        for row, words in zip(self.step.rows, table, strict=True):
            output = row.place if row.place in outputs else -1
            fields = [row.request, row.position, row.token, -1, row.place, output]
            self.stream.add(stream.ROW, fields, stream.bytes_of(words))

    def close(self) -> None:
        assert self.stream
        self.stream.add(stream.END, [])
