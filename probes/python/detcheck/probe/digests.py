"""Makes the word of each row of each tap in a step, on the device.

Rows wait in heaps of one shape, since a few large ops cost far less than many small ones.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

ELEMENTS_AT_ONCE = 1 << 16  # which stay in the cache as 64-bit words
MOST_WAITING = 1 << 19


class Digests:
    """`select` turns a stack of taps into [tap, row, width]."""

    def __init__(
        self, words_of: Callable[[Tensor], Tensor], select: Callable[[Tensor], Tensor] = lambda x: x
    ) -> None:
        self.words_of, self.select = words_of, select
        self.heaps: dict[Any, tuple[list[int], list[Tensor]]] = defaultdict(lambda: ([], []))
        self.n_waiting = 0
        self.words: list[tuple[list[int], Tensor]] = []

    def add(self, index: int, rows: Tensor) -> None:
        size = rows.numel()
        if size > ELEMENTS_AT_ONCE:
            self._digest([index], rows[None])
            return
        indices, heap = self.heaps[rows.shape, rows.dtype, rows.device]
        indices.append(index)
        heap.append(rows.clone())  # which is safe from ops in place
        self.n_waiting += size
        if self.n_waiting > MOST_WAITING:
            self._digest_heaps()

    def _digest(self, indices: list[int], stack: Tensor) -> None:
        rows = self.select(stack).flatten(0, 1)
        at_once = ELEMENTS_AT_ONCE if rows.is_cpu else MOST_WAITING
        words = torch.cat([*map(self.words_of, rows.split(at_once // rows.shape[1] or 1))])
        self.words.append((indices, words.unflatten(0, (len(indices), -1))))

    def _digest_heaps(self) -> None:
        for indices, heap in self.heaps.values():
            self._digest(indices, torch.stack(heap))
        self.heaps.clear()
        self.n_waiting = 0

    def fill(self, table: Tensor) -> Tensor:
        """Writes the words to their places, by [tap, row]."""
        self._digest_heaps()
        for indices, words in self.words:
            table[indices] = words.cpu()
        return table
