"""Which of a served model's tensors are taps, what they are called, and how ranks share them.

A server's rows lie along one dimension, so the first step shows it all: a tap is a tensor with a
row for each of that step's tokens.
"""

import weakref
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..probe import stream
from ..probe.hooks import Port
from ..probe.survey import IN_LAYER, STANDARD_NAMES
from .engine import Engine

IN_LAYERS = STANDARD_NAMES | {
    "self_attn.q_norm": "q_norm",
    "self_attn.k_norm": "k_norm",
    "post_attention_layernorm": "mlp_norm",
    "post_attention_layernorm:input": "attn_residual",
    "post_attention_layernorm[1]": "attn_residual",
}
IN_SANDWICH_LAYERS = {k: v for k, v in IN_LAYERS.items() if v != "attn_residual"} | {
    "pre_feedforward_layernorm:input": "attn_residual",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "mlp_norm",
    "pre_feedforward_layernorm[1]": "attn_residual",
    "post_feedforward_layernorm": "mlp_post_norm",
}
OUTSIDE_LAYERS = {"embed_tokens": "embed", "norm": "final_norm"}
FUSED = {"self_attn.qkv_proj": ("q", "k", "v"), "mlp.gate_up_proj": ("gate", "up")}
SHARDED = {"q", "k", "v", "q_norm", "k_norm", "q_rope", "k_rope", "attn", "gate", "up", "act"}

# An addition may be left to the next norm, which then returns the sum too. What that norm was given
# has the sum's name until then.
SUMS_OF_LAYERS = "input_layernorm[1]", "norm[1]"


@dataclass
class Tap:
    name: str
    columns: slice  # of the tensor on this rank
    port_name: str = ""  # unless that is its `name`
    module: str = ""
    classes: list[str] = field(default_factory=list)
    ops: list[str] = field(default_factory=list)
    n_shards: int = 1
    shard: int | None = 0  # which this rank records

    @property
    def is_standard(self) -> bool:
        return bool(self.port_name)

    @property
    def width(self) -> int:
        return int(self.columns.stop - self.columns.start) * self.n_shards

    def describe(self) -> dict[str, Any]:
        layers = [n for name in (self.name, self.module) if (n := _place_of(name)[0]) is not None]
        keys = "name", "width", "module", "classes", "ops"
        described = {key: getattr(self, key) for key in keys} | {"shards": self.n_shards}
        return described | ({"layer": layers[0]} if layers else {})


def has_rows(shape: torch.Size, n_rows: int) -> bool:
    return len(shape) > 1 and (shape[0] == n_rows or (shape[0] == 1 and shape[1] == n_rows))


class Part(NamedTuple):
    """Where a tap that this rank records is in its tensor."""

    offset: int  # of its index, from that of the tensor's first tap
    first: int  # column
    end: int
    shard: int
    n_shards: int

    def of(self, rows: Tensor) -> Tensor:
        """A shard goes among zeros, so that its words add up with the other shards'."""
        width = self.end - self.first
        own = rows if width == rows.shape[-1] else rows[..., self.first : self.end]
        margins = self.shard * width, (self.n_shards - self.shard - 1) * width
        return torch.nn.functional.pad(own, margins) if self.n_shards > 1 else own


def parts_of(taps: list[tuple[int, Tap]]) -> tuple[Part, ...]:
    return tuple(
        Part(offset, tap.columns.start, tap.columns.stop, tap.shard, tap.n_shards)
        for offset, (_, tap) in enumerate(taps)
        if tap.shard is not None
    )


@cache
def _place_of(name: str) -> tuple[int | None, str, str]:
    """Its layer, that layer's path, and the rest; or just its last part."""
    if inside := IN_LAYER.search(name):
        return int(inside[1]), name[: inside.end(1)], inside[2] or ""
    return None, "", name.rpartition(".")[2]


def hooked_modules(engine: Engine) -> dict[str, torch.nn.Module]:
    """One that several layers share, as RoPE does, would be blamed under the first one's name."""
    named = list(engine.model.named_modules(remove_duplicate=False))
    n_paths = Counter(module for _, module in named)
    return {
        path: module
        for path, module in named
        if path and n_paths[module] == 1 and not isinstance(module, engine.attention_class)
    }


class Survey:
    """Unless it `keeps_repeats`, a tensor that only passes from module to module is one tap: a
    standard one if it can be."""

    def __init__(self, engine: Engine, keeps_repeats: bool, only_standard: bool) -> None:
        self.engine, self.keeps_repeats, self.only_standard = engine, keeps_repeats, only_standard
        self.modules = dict(engine.model.named_modules(remove_duplicate=False))
        self.taps: list[Tap] = []
        self.by_port: dict[Port, tuple[int, list[tuple[int, Tap]]]] = {}  # the tensor's width too
        self.names: set[str] = set()
        self.sources: dict[tuple[int, int], tuple[Any, list[Tap]]] = {}  # by their memory
        self.layer = 0  # the latest

    def _standard_names(self, port: Port) -> tuple[str, ...]:
        path, call, slot = port
        if slot.startswith("="):
            return (f"layers.{self.layer}.{slot[1:]}",)
        number, layer, own = _place_of(path + slot)
        if call:
            return ()
        if own in SUMS_OF_LAYERS:
            before = self.layer if number is None else number - 1
            return (f"layers.{before}.out",) if before >= 0 else ()
        if number is None:
            return (OUTSIDE_LAYERS[own],) if own in OUTSIDE_LAYERS else ()
        self.layer = number
        is_sandwich = f"{layer}.pre_feedforward_layernorm" in self.modules
        names = IN_SANDWICH_LAYERS if is_sandwich else IN_LAYERS
        shorts = FUSED.get(own) or ((names[own],) if own in names else ())
        return tuple(f"layers.{self.layer}.{short}" for short in shorts)

    def _unname(self, name: str) -> None:
        """It was not the whole stream after all."""
        for tap in self.taps if name in self.names else ():
            if tap.name == name:
                tap.name, tap.port_name = tap.port_name, ""
        self.names.discard(name)

    def _split(self, port: Port, names: tuple[str, ...], width: int) -> list[Tap]:
        path, call, slot = port
        widths = [width]
        own = path + (f"#{call + 1}" if call else "") + slot
        if names and slot == "[1]":
            self._unname(names[0])
        if len(names) > 1:
            widths = getattr(self.modules[path], "output_partition_sizes", [])
        if len(widths) != len(names) or sum(widths) != width or self.names.intersection(names):
            return [Tap(own, slice(0, width))]
        ends = [sum(widths[: i + 1]) for i in range(len(widths))]
        return [Tap(n, slice(e - w, e), own) for n, w, e in zip(names, widths, ends, strict=True)]

    def _settle_shards(self, tap: Tap, tensor: Tensor, n_rows: int, width: int) -> bool:
        """False if ranks hold different things that make no whole, such as partial sums."""
        ranks = self.engine.ranks
        if ranks.n == 1:
            return True
        rows = tensor.reshape(-1, width)[:n_rows, tap.columns]
        words = ranks.share(stream.fingerprints(rows).tolist())
        owners = [r for r in range(ranks.n) if r == 0 or words[r] != words[r - 1]]
        tap.n_shards = len(owners)
        tap.shard = owners.index(ranks.own) if ranks.own in owners else None
        return len(owners) == 1 or (tap.is_standard and tap.name.rpartition(".")[2] in SHARDED)

    def add(
        self, port: Port, tensor: Tensor, n_rows: int, width: int, running: list[str]
    ) -> list[Tap]:
        """`running` has the modules around the tensor, from the outside in."""
        memory, storage = (tensor.data_ptr(), tensor.numel()), tensor.untyped_storage()
        owner, earlier = self.sources.get(memory, (lambda: None, []))
        is_repeat = not self.keeps_repeats and owner() is storage
        names = self._standard_names(port)
        if not names and (is_repeat or self.only_standard):
            return []
        taps = [
            tap
            for tap in self._split(port, names, width)
            if tap.is_standard or not (is_repeat or self.only_standard or tap.name in self.names)
            if self._settle_shards(tap, tensor, n_rows, width)
        ]
        for tap in taps:
            tap.module = running[-1] if running else ""
            tap.classes = [type(self.modules[p]).__name__ for p in running[::-1]]
            self.names.add(tap.name)
        for tap in earlier if is_repeat and taps else ():
            tap.shard = tap.shard if tap.is_standard else None
        if taps:
            self.sources[memory] = weakref.ref(storage), taps
            self.by_port[port] = width, list(enumerate(taps, len(self.taps)))
        self.taps += taps
        return taps
