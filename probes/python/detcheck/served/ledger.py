"""Writes steps into a recording: numbers the requests, and finds whose rows a cache gave them.

A row is known by a hash of its request's tokens so far. That is also how a prefix cache knows it,
and such a cache keeps the first copy that it got.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

import torch

from ..probe import stream
from .engine import Span


class Row(NamedTuple):
    request: int
    position: int
    token: int


class Stretch(NamedTuple):
    """A span, in the recording's terms."""

    request: int
    first: int
    rows: slice  # of the step
    donor: int | None  # the request that computed the positions before `first`, if another did


@dataclass
class _Request:
    number: int
    tokens: list[int] = field(default_factory=list)
    hashes: list[int] = field(default_factory=lambda: [0])  # of each prefix, the empty one too

    def extend(self, tokens: list[int]) -> None:
        for token in tokens:
            self.tokens.append(token)
            self.hashes.append(hash((self.hashes[-1], token)))


class Ledger:
    def __init__(self) -> None:
        self.requests: dict[Hashable, _Request] = {}
        self.computed: dict[int, tuple[int, int]] = {}  # the slot and request of each prefix
        self.n_rows = self.n_steps = 0
        self.stream: stream.Stream | None = None
        self.n_taps = 0

        # Of the step under way:
        self.rows: list[Row] = []
        self.stretches: list[Stretch] = []
        self.cached: list[tuple[Row, int | None]] = []  # with the slot that each came from

    def open(self, file: BinaryIO, graph: dict[str, Any]) -> None:
        self.stream, self.n_taps = stream.Stream(file, graph), len(graph["taps"])

    def begin_step(self, spans: list[Span]) -> None:
        self.rows, self.stretches, self.cached = [], [], []
        fresh: dict[int, tuple[int, int]] = {}
        for span in spans:
            request = self.requests.setdefault(span.request, _Request(len(self.requests)))
            known, end = len(request.tokens), span.first + span.n_rows
            request.extend(span.tokens(known, end) if known < end else [])
            donor = None
            for position in range(known, span.first):
                slot, donor = self.computed.get(request.hashes[position + 1], (None, None))
                self.cached.append((Row(request.number, position, request.tokens[position]), slot))
            rows = slice(len(self.rows), len(self.rows) + span.n_rows)
            self.stretches.append(Stretch(request.number, span.first, rows, donor))
            for position in range(span.first, end):
                fresh.setdefault(
                    request.hashes[position + 1], (self.n_rows + len(self.rows), request.number)
                )
                self.rows.append(Row(request.number, position, request.tokens[position]))
        for prefix, source in fresh.items():
            self.computed.setdefault(prefix, source)

    def starts_with(self, number: int, prompt: list[int]) -> bool:
        """As far as that request is known yet."""
        tokens = next(r.tokens for r in self.requests.values() if r.number == number)
        return tokens[: len(prompt)] == prompt[: len(tokens)]

    def _write_cached(self, out: stream.Stream) -> None:
        blank = stream.bytes_of(torch.full([self.n_taps], stream.ABSENT))
        for row, slot in self.cached:
            if slot is None:
                out.add(stream.STEP, [-1, 0])
                out.add(stream.ROW, [*row, -1, 0, -1], blank)
            else:
                out.add(stream.INHERIT, [row.request, row.position, slot, 1])

    def end_step(
        self, words: torch.Tensor, values: list[tuple[int, int, bytes]], outputs: list[int]
    ) -> None:
        """`words` go by [row, tap]. `values` are whole rows, each after its tap and its place."""
        if out := self.stream:
            self._write_cached(out)
            for tap, place, row in values:
                out.add(stream.VALUES, [tap, place], row)
            out.add(stream.STEP, [self.n_steps, 0])
            table, size = stream.bytes_of(words), words.shape[1] * words.itemsize
            for place, own in enumerate(self.rows):
                fields = [self.n_rows + place, place, place if place in outputs else -1]
                out.add(stream.ROW, [*own, *fields], table[place * size : (place + 1) * size])
        self.n_rows += len(self.rows)
        self.n_steps += 1
