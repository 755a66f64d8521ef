"""Turns what the hooks see into a recording, a step at a time."""

import weakref
from collections import defaultdict
from typing import Any, BinaryIO

import torch

from . import ops, stream
from .driver import Observer, Step
from .hooks import Hooks, Port
from .isolation import Isolation
from .survey import IN_LAYER, Tap

ELEMENTS_AT_ONCE = 1 << 19
DTYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


def _describe(tap: Tap) -> dict[str, Any]:
    layer = IN_LAYER.search(tap.module) or IN_LAYER.search(tap.port.module)
    about = {"module": tap.module, "ops": tap.ops, "classes": tap.classes}
    described = {"name": tap.name, "width": tap.layouts[0].width} | about
    return described | ({"layer": int(layer[1])} if layer else {})


class Recorder(Observer):
    """Rows wait in heaps of one shape, since a few large ops cost far less than many small ones."""

    def __init__(
        self, file: BinaryIO, taps: list[Tap], last_ops: list[str], dtype: torch.dtype, job: Any
    ) -> None:
        self.file, self.taps, self.last_ops, self.dtype = file, taps, last_ops, dtype
        self.is_wide: bool = job["torch"].get("widen", False)
        self.focus, self.capture = job["focus"], job["capture"]
        self.words_of = stream.sketches if self.is_wide else stream.fingerprints
        self.by_port = {tap.port: i for i, tap in enumerate(taps)}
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
        self.places: dict[torch.device, torch.Tensor] = {}
        self.heaps: dict[Any, list[tuple[int, torch.Tensor]]] = defaultdict(list)
        self.n_waiting = 0
        self.words: list[tuple[list[int], torch.Tensor]] = []
        self.seen: dict[int, tuple[Any, Any, int]] = {}  # by a tensor's id
        self.repeats: dict[int, int] = {}  # the tap that each of these is, unchanged
        self.values: list[tuple[int, int, bytes]] = []
        if self.isolation:
            self.isolation.keeps_calls = self._has_focus() and self.focus["tap"] == 0

    def _has_focus(self) -> bool:
        return bool(self.focus["tap"] >= 0 and self.focus["step"] == self.n_steps)

    def _see(self, port: Port, tensor: torch.Tensor) -> None:
        if not self.stream and not port.slot:
            self.latest = port.module, tensor
        index = self.by_port.get(port)
        layout = None if index is None else self.taps[index].layouts[self.step.is_decode]
        if index is None or layout is None or not self.step.rows:
            return
        with ops.unseen():
            state = layout, 0 if tensor.is_inference() else tensor._version
            known = self.seen.get(id(tensor))
            is_repeat = known and known[0]() is tensor and known[1] == state
            if known and is_repeat and not tensor.is_inference() and not self._is_wanted(index):
                self.repeats[index] = known[2]
            elif self._take(index, layout.rows(tensor, self.step.n_sequences, self.step.length)):
                self.seen[id(tensor)] = weakref.ref(tensor), state, index
            self._pass_tap(index)

    def _is_wanted(self, index: int) -> bool:
        return (self._has_focus() and index == self.focus["tap"]) or (
            self.capture["scope"] and self.taps[index].name.endswith(".out")
        )

    def _take(self, index: int, rows: torch.Tensor | None) -> bool:
        if rows is None:
            return False
        if rows.device not in self.places:
            places = [row.place for row in self.step.rows]
            self.places[rows.device] = torch.tensor(places, device=rows.device)
        rows = rows.index_select(0, self.places[rows.device])  # a copy, safe from ops in place
        if self._is_wanted(index):
            self._keep_values(index, rows)
        self.heaps[rows.shape[1], rows.dtype, rows.device].append((index, rows))
        self.n_waiting += rows.numel()
        if self.n_waiting > ELEMENTS_AT_ONCE:
            self._digest()
        return True

    def _keep_values(self, index: int, rows: torch.Tensor) -> None:
        capture = self.capture
        for row, values in zip(self.step.rows, rows, strict=True):
            is_focus = index == self.focus["tap"] and row.place == self.focus["row"]
            is_captured = capture["scope"] and row.request == capture["request"]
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

    def _digest(self) -> None:
        for heap in self.heaps.values():
            rows = torch.stack([rows for _, rows in heap]) if len(heap) > 1 else heap[0][1][None]
            parts = rows.split(max(ELEMENTS_AT_ONCE // rows[:, 0].numel(), 1), dim=1)
            words = torch.cat([self.words_of(part) for part in parts], dim=1)
            self.words.append(([index for index, _ in heap], words))
        self.heaps.clear()
        self.n_waiting = 0

    def open(self, vocabulary: int) -> None:
        """Before the first rows are written. Their logits do it, if they have any."""
        if self.stream:
            return
        logits = {"name": "logits", "width": vocabulary, "module": self.head, "ops": self.last_ops}
        taps = [*map(_describe, self.taps), logits, {"name": "token", "width": 1}]
        graph = {"dtype": DTYPES.get(self.dtype, "fp32"), "ranks": 0, "taps": taps}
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
            self._digest()
            table = torch.full((n + 2, len(rows)), stream.ABSENT)
            for indices, words in self.words:
                table[indices] = words.cpu()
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
