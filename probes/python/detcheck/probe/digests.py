"""Makes the word of each row of each tap in a step, on the device, which it waits for only once.

Tensors wait in heaps of one shape, since a few large ops cost far less than many small ones. All
that can be done to a whole heap is left until then, even finding the rows.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

# In bytes, on a CPU. On another device a launch costs more and memory less.
LARGEST_WAITING = 1 << 17
MOST_WAITING = 1 << 22
DEVICE_FACTOR = 8

# From a stack of tensors, each tap in them as [tensor, row, width], after how far its index is from
# the tensor's. Only tensors that were given the same function share a heap.
Cut = Callable[[Tensor], Iterable[tuple[int, Tensor]]]


class Digests:
    def __init__(self, words_of: Callable[[Tensor], Tensor]) -> None:
        self.words_of = words_of
        self.heaps: dict[Any, tuple[list[int], list[Tensor]]] = defaultdict(lambda: ([], []))
        self.n_waiting = 0
        self.words: dict[Any, tuple[list[int], list[Tensor]]] = defaultdict(lambda: ([], []))

    def add(self, index: int, tensor: Tensor, cut: Cut) -> None:
        size = tensor.nbytes if tensor.is_cpu else tensor.nbytes // DEVICE_FACTOR
        if size > LARGEST_WAITING:
            self._digest([index], tensor[None], cut)
            return
        indices, heap = self.heaps[cut, tensor.shape, tensor.dtype, tensor.device]
        indices.append(index)
        heap.append(tensor.clone())  # which is safe from ops in place
        self.n_waiting += size
        if self.n_waiting > MOST_WAITING:
            self._digest_heaps()

    def _digest(self, indices: list[int], stack: Tensor, cut: Cut) -> None:
        taps, words = self.words[stack.device]
        for offset, rows in cut(stack):
            taps += [index + offset for index in indices]
            words.append(self.words_of(rows.flatten(0, 1)))

    def _digest_heaps(self) -> None:
        for (cut, *_), (indices, heap) in self.heaps.items():
            self._digest(indices, torch.stack(heap), cut)
        self.heaps.clear()
        self.n_waiting = 0

    def fill(self, table: Tensor) -> Tensor:
        """Writes the words to their places, by [tap, row]. Returns which taps had any."""
        self._digest_heaps()
        has_words = torch.zeros(len(table), dtype=torch.bool)
        for taps, words in self.words.values():
            if taps:
                places = torch.tensor(taps)
                table[places] = torch.cat(words).cpu().unflatten(0, (len(taps), -1))
                has_words[places] = True
        return has_words
