"""One recording, on one rank. The first rank gathers each step from the others, and writes it."""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..errors import TraceError, describe
from ..patching import Function, Patches
from ..probe import ops, stream
from ..probe.digests import Cut, Digests
from ..probe.hooks import Hooks, Port
from ..probe.isolation import Isolation
from ..probe.weights import hash_weights
from ..probe.widening import in_fp64, pin
from .engine import Engine, Heads, Span
from .kernels import Kernels
from .ledger import Ledger
from .orders import Order
from .taps import Part, Survey, Tap, has_rows, hooked_modules, parts_of

BEFORE_FOCUS = 4  # taps, of which a step may lack some


class _Namer(TorchDispatchMode):  # type: ignore[misc]
    """Lists the ops that may round, as candidates for pins."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, op: ops.Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if ops.is_inexact(op) and not ops.is_foreign(op):
            self.names.add(ops.name_of(op))
        return ops.call(op, args, kwargs or {})

    def take(self) -> list[str]:
        names, self.names = sorted(self.names), set()
        return names


@contextmanager
def _buffers_kept(model: torch.nn.Module) -> Iterator[None]:
    """A module may replace a table by a copy in its input's dtype, which would stay widened."""
    buffers = [(module._buffers, dict(module._buffers)) for module in model.modules()]
    try:
        yield
    finally:
        for own, before in buffers:
            own.update(before)


class Session:
    def __init__(self, engine: Engine, order: Order, folder: Path) -> None:
        self.engine, self.id = engine, order["id"]
        self.path, self.limit = folder / order["recording"], int(order["limit"])
        self.is_wide = "all" in order.all("pin")
        self.pins = [] if self.is_wide else order.all("pin")
        self.focus, self.captures_all = order["focus"], order["capture"] == "all"
        capture = [] if self.captures_all else [*map(int, order["capture"].split())]
        self.stride, self.captured = (capture[0], capture[1:]) if capture else (0, [])
        self.meddles = bool(self.is_wide or self.pins or self.focus)

        self.file = open(self.path, "wb") if engine.ranks.own == 0 else None  # noqa: SIM115
        self.lock = threading.Lock()  # of the file, which another thread closes
        self.failure = ""
        self.ledger, self.judge, self.namer = Ledger(), Isolation(may_repeat=False), _Namer()
        self.survey = Survey(engine, self.meddles, self.captures_all)
        self.hooks = Hooks(self._see)
        self.kernels = Kernels(engine, self.ledger, self.pins, self.judge)
        self.paths = {module: path for path, module in engine.model.named_modules()}
        self.modules = hooked_modules(engine)
        self.patches = self._patches()
        self.cuts: dict[tuple[int, tuple[Part, ...]], Cut] = {}
        self.plan: dict[Port, tuple[int, Cut]] = {}  # each tensor's first tap, once surveyed
        self.is_surveyed = False
        self.focus_index = -1
        self.calls: dict[int, dict[str, Any]] = {}  # that led to the focus, by step
        self.n_kept_bytes = 0

    def _patches(self, ports: Collection[Port] | None = None) -> Patches:
        patches = self.hooks.patches(self.modules, ports)
        patches += self.engine.route_attention(self._attend)
        return Patches(patches + (self.kernels.patches() if self.meddles else []))

    def _settle(self) -> None:
        """After the first step, a run that only records looks at nothing but its taps."""
        for port, (width, taps) in self.survey.by_port.items():
            if parts := parts_of(taps):
                self.plan[port] = taps[0][0], self._cut_for(width, parts)
        if not self.meddles:
            if not (self.captures_all or self.stride):
                self.hooks.see = self._only_digest
            self.patches = self._patches(self.plan)
        self.is_surveyed = True

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Around our own work. Its first failure ends the recording, and the server goes on."""
        try:
            with ops.unseen():
                yield
        except Exception as error:
            self.failure = self.failure or describe(error)

    def begin_step(self, spans: Callable[[], list[Span]], n_padded: int) -> None:
        with self.guard():
            self.spans = spans()
            self.ledger.begin_step(self.spans)
            self.hooks.begin_step()
            self.n_padded, self.n_rows = n_padded, len(self.ledger.rows)
            self.digests = Digests(stream.moments if self.is_wide else stream.fingerprints)
            self.values: list[tuple[int, int, int, bytes]] = []  # after tap, place and shard
            self.logits: Tensor | None = None
            self.sampled = self._sampled_places()
            self._expect(0)

    def _sampled_places(self) -> list[int]:
        return [
            place
            for s in (self.ledger.stretches if self.stride else ())
            if self.ledger.starts_with(s.request, self.captured)
            for place in range(s.rows.start, s.rows.stop)
            if self.ledger.rows[place].position % self.stride == 0
        ]

    @contextmanager
    def _modes(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.is_wide:
                stack.enter_context(_buffers_kept(self.engine.model))
                self.kernels.precision = stack.enter_context(in_fp64(self.engine.dtype))
            elif self.meddles:
                stack.enter_context(ops.whole_ops())
                if self.focus:
                    stack.enter_context(self.judge)
                if self.pins:
                    self.kernels.precision = stack.enter_context(pin(*self.pins))
                if not self.is_surveyed:
                    stack.enter_context(self.namer)
            yield
        if self.kernels.precision:
            self.kernels.used |= self.kernels.precision.used

    def run(self, method: Function, *args: Any, **kwargs: Any) -> Any:
        """Calls a part of the model, watched. If that fails, it calls it again as it is."""
        if not self.failure and self.engine.is_eager:
            try:
                with self.patches, self._modes():
                    return method(*args, **kwargs)
            except Exception as error:
                self.failure = self.failure or describe(error)
        args, kwargs = ops.map_floats(self.kernels.narrow, (args, kwargs))
        return method(*args, **kwargs)

    def _attend(self, heads: Heads, qkv: tuple[Tensor, ...], kernel: Function) -> Tensor:
        path, running, see = self.paths[heads.module], self.hooks.running, self.hooks.see
        see((path, 0, "=q_rope"), qkv[0])
        see((path, 0, "=k_rope"), qkv[1])
        if self.meddles:
            with ops.unseen():
                result = self.kernels.attend(heads, qkv, kernel)
        else:
            result = kernel(*qkv)
        running.append(path)
        see((path, 0, "=attn"), result)
        running.pop()
        return result

    def _only_digest(self, port: Port, tensor: Tensor) -> None:
        """Each call finds its code gone from the cache, so every line here is dear."""
        if planned := self.plan.get(port):
            self.digests.add(planned[0], tensor, planned[1])

    def _cut_for(self, width: int, parts: tuple[Part, ...]) -> Cut:
        if (width, parts) not in self.cuts:
            self.cuts[width, parts] = partial(self._cut, width, parts)
        return self.cuts[width, parts]

    def _cut(self, width: int, parts: tuple[Part, ...], stack: Tensor) -> list[tuple[int, Tensor]]:
        """Nothing, if the tensors have another shape in this step."""
        shape = stack.shape[1:]
        if not has_rows(shape, self.n_padded) or shape.numel() != self.n_padded * width:
            return []
        rows = stack.reshape(-1, self.n_padded, width)
        rows = rows if self.n_rows == self.n_padded else rows[:, : self.n_rows]
        return [(part.offset, part.of(rows)) for part in parts]

    def _see(self, port: Port, tensor: Tensor) -> None:
        if self.is_surveyed and port not in self.survey.by_port:
            return
        if not self.meddles:  # so there is no mode to keep away
            return self._take(port, tensor)
        with ops.unseen():
            self._take(port, tensor)

    def _take(self, port: Port, tensor: Tensor) -> None:
        if not has_rows(tensor.shape, self.n_padded):
            return
        own_width = tensor.numel() // self.n_padded
        if not self.is_surveyed and tensor.is_floating_point():
            found = self.survey.add(port, tensor, self.n_rows, own_width, self.hooks.running)
            names = self.namer.take() if found else []
            for tap in found:
                tap.ops = names
        width, taps = self.survey.by_port.get(port, (-1, []))
        if width != own_width:
            return
        if parts := parts_of(taps):
            self.digests.add(taps[0][0], tensor, self._cut_for(width, parts))
        for index, tap in taps if self.meddles or self.captures_all or self.sampled else ():
            if tap.shard is not None and self._is_kept(tap):
                rows = tensor.reshape(self.n_padded, width)[: self.n_rows, tap.columns]
                self._keep_values(index, tap, rows, range(self.n_rows))
            if self.meddles:
                self._pass(index, tap.name, is_last=tap is taps[-1][1])

    def _keeps_all(self, tap: Tap) -> bool:
        return self.captures_all or tap.name == self.focus

    def _is_kept(self, tap: Tap) -> bool:
        return self._keeps_all(tap) or bool(self.sampled and tap.name.endswith(".out"))

    def _keep_values(self, index: int, tap: Tap, rows: Tensor, places: Any) -> None:
        for place, row in zip(places, rows, strict=True):
            if self._keeps_all(tap) or place in self.sampled:
                self.values.append((index, place, tap.shard or 0, stream.bytes_of(row.float())))

    def _expect(self, index: int) -> None:
        """Forgets the calls so far, since that tap comes next."""
        is_near = not self.is_surveyed or 0 <= self.focus_index - index < BEFORE_FOCUS
        self.judge.keeps_calls = bool(self.focus) and is_near
        self.judge.calls, self.kernels.at_focus = [], {}

    def _pass(self, index: int, name: str, is_last: bool = True) -> None:
        """The kernels since the tap before are this one's."""
        violation = self.judge.violation
        if violation and "tap" not in violation:
            row = self.ledger.rows[min(violation["row"], self.n_rows - 1)]
            violation |= {"tap": index, "request": row.request, "position": row.position}
            violation["rank"] = self.engine.ranks.own if self.engine.ranks.n > 1 else None
        if name == self.focus:
            self.focus_index = index
            kept = {"calls": self.judge.calls, "kernels": self.kernels.at_focus}
            self.calls[self.ledger.n_steps] = kept
            self.n_kept_bytes += sum(call["output"].nbytes for call in self.judge.calls)
        if is_last:
            self._expect(index + 1)

    def see_logits(self, logits: Tensor) -> None:
        """With a row for each span, before the sampler changes them. Later ones are of prompts."""
        with self.guard():
            if not self.failure and self.logits is None:
                self.logits = logits[: len(self.spans)].clone()
                self._pass(len(self.survey.taps), "logits")

    def _own_part(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """This rank's words by [tap, row], and which of them it has."""
        assert self.logits is not None, "a step gave no logits"
        n, shape = len(self.survey.taps), (len(self.survey.taps) + 2, self.n_rows)
        words = torch.zeros(*shape, 2).double() if self.is_wide else torch.zeros(shape).long()
        is_held = self.digests.fill(words)[:, None].repeat(1, self.n_rows)
        if self.engine.ranks.own == 0 and self.outputs:
            have = [span.has_output for span in self.spans]
            tails = self.logits[have], tokens.reshape(len(tokens), -1)[: len(have), :1][have]
            for index, tap, rows in zip((n, n + 1), self._last_taps(), tails, strict=True):
                words[index, self.outputs] = self.digests.words_of(rows).cpu()
                is_held[index, self.outputs] = True
                if self._is_kept(tap):
                    self._keep_values(index, tap, rows, self.outputs)
        return words, is_held

    def _last_taps(self) -> list[Tap]:
        assert self.logits is not None
        logits = Tap("logits", slice(0, self.logits.shape[1]), ops=self.last_ops)
        return [logits, Tap("token", slice(0, 1))]

    def end_step(self, tokens: Callable[[], Tensor]) -> None:
        """Every rank takes part, whatever became of its own work."""
        part: dict[str, Any] = {}
        with self.guard():
            if not self.failure:
                pairs = zip(self.ledger.stretches, self.spans, strict=True)
                self.outputs = [s.rows.stop - 1 for s, span in pairs if span.has_output]
                self.last_ops = self.namer.take()
                part = {"table": self._own_part(tokens()), "values": self.values}
        with self.guard():
            own = part | {"failure": self.failure, "violation": self.judge.violation}
            parts = self.engine.ranks.share(own)
            if failure := next((p["failure"] for p in parts if p["failure"]), ""):
                raise TraceError(failure)
            self.judge.violation = next((p["violation"] for p in parts if p["violation"]), None)
            with self.lock:
                self._write(parts)
            if not self.is_surveyed:
                self._settle()
        with self.guard():  # a rank that stopped alone would leave the others in a collective
            self.failure = next(filter(None, self.engine.ranks.share(self.failure)), "")

    def _write(self, parts: list[dict[str, Any]]) -> None:
        if self.file and not self.is_surveyed:
            taps = [tap.describe() for tap in self.survey.taps + self._last_taps()]
            graph = {"dtype": stream.DTYPES[self.engine.dtype], "ranks": 0, "taps": taps}
            self.ledger.open(self.file, graph | {"sketched": self.is_wide})
        words = sum(part["table"][0] for part in parts)
        words = stream.sketches_of(words) if self.is_wide else words
        words = torch.where(parts[0]["table"][1], words, stream.ABSENT)
        whole: dict[tuple[int, int], bytes] = {}
        for tap, place, _, shard in sorted(value for part in parts for value in part["values"]):
            whole[tap, place] = whole.get((tap, place), b"") + shard
        self.ledger.end_step(words.T, [(*at, row) for at, row in whole.items()], self.outputs)
        size = self.kernels.mirror.n_bytes + self.n_kept_bytes
        if size + (self.file.tell() if self.file else 0) > self.limit:
            raise TraceError(f"the recording grew past {self.limit >> 20} MiB; see max_recording")

    def count(self) -> dict[str, Any]:
        if self.failure:
            raise TraceError(self.failure)
        return {"requests": len(self.ledger.requests)}

    def close(self) -> None:
        with self.lock:
            if self.file and self.ledger.stream:
                self.ledger.stream.add(stream.END, [])
            if self.file:
                self.file.close()
            self.file = self.ledger.stream = None

    def describe(self) -> dict[str, Any]:
        counts = self.count()
        if not self.is_surveyed or (self.engine.is_eager and not self.survey.taps):
            raise TraceError("nothing was recorded: no step ran through the probe's hooks")
        if self.focus:
            torch.save({"steps": self.calls, "threads": torch.get_num_threads()}, self.calls_path)
        found: dict[str, Any] = {
            "pin": sorted(self.kernels.used),
            "isolation": self.judge.describe(),
        }
        if self.is_wide and self.engine.ranks.n == 1:
            found["weights"] = hash_weights(self.engine.model)
        return counts | found

    @property
    def calls_path(self) -> Path:
        return self.path.with_suffix(".calls")
