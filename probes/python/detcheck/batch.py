"""Undoes batching and padding.

A model sees a grid with a row for each sequence, and is fed some columns at a time. A trace has a
row for each position, and a token's position is the number of real tokens to its left.
"""

import torch

from .errors import TraceError
from .files import Sequence


class Batch:
    """The sequences that share forward calls, and the grid as far as it has been fed."""

    def __init__(self, size: int) -> None:
        self.sequences = [Sequence() for _ in range(size)]
        self.ids = torch.zeros(size, 0, dtype=torch.long, device="cpu")
        self.mask = torch.zeros(size, 0, dtype=torch.bool, device="cpu")  # false for padding
        self.finished = torch.zeros(size, dtype=torch.bool, device="cpu")

    @property
    def n_columns(self) -> int:
        return int(self.mask.shape[1])

    @property
    def is_complete(self) -> bool:
        """Whether every token that was fed is recorded. Those after a sequence's end are not."""
        return bool(self.mask.sum(1).tolist() == [len(each.tokens) for each in self.sequences])

    def add_last(self, tap: str, rows: torch.Tensor) -> None:
        """Adds one row to each unfinished sequence, at the last position that was fed."""
        for sequence, row, finished in zip(self.sequences, rows, self.finished, strict=True):
            if not finished:
                position = torch.tensor([len(sequence.tokens) - 1], device="cpu")
                sequence.add(tap, position, row[None])


class Step:
    """One forward call, which leaves its batch as it was until `commit`.

    `ids` are the columns after the first `n_past`, and `mask` covers both. Columns that the batch
    has had before keep their first rows, from which its tokens were chosen.
    """

    def __init__(
        self, batch: Batch, ids: torch.Tensor, mask: torch.Tensor | None, n_past: int
    ) -> None:
        size, n_columns = len(ids), n_past + ids.shape[1]
        if size != len(batch.sequences):
            raise TraceError(f"a call with {size} rows continues one with {len(batch.sequences)}")
        if mask is None:
            mask = torch.ones(size, n_columns, device="cpu")
        if mask.shape != (size, n_columns) or not ((mask == 0) | (mask == 1)).all():
            raise TraceError(
                f"attention_mask must be [{size}, {n_columns}], with 1 for each token so far and 0"
                f" for padding; this one is {list(mask.shape)}"
            )
        self.batch = batch
        self.ids = ids.to("cpu", torch.long, copy=True)
        self.all_ids = torch.cat([batch.ids[:, :n_past], self.ids], 1)
        self.mask = mask.cpu() != 0
        if not torch.equal(self.all_ids[:, : batch.n_columns], batch.ids):
            raise TraceError("the model was called with other tokens in the middle of generate")
        if not torch.equal(self.mask[:, : batch.n_columns], batch.mask):
            raise TraceError("attention_mask has changed for tokens that were fed earlier")
        self.positions = (self.mask.cumsum(1) - 1)[:, n_past:]
        self.is_new = self.mask[:, n_past:] & ~batch.finished[:, None]
        self.is_new[:, : batch.n_columns - n_past] = False
        self.taps: dict[str, torch.Tensor] = {}

    def add(self, tap: str, tensor: torch.Tensor) -> None:
        """Takes [batch, columns, ...] or [batch * columns, ...]. Logits may lack early columns."""
        size, n_columns = self.ids.shape
        if tap in self.taps:
            raise TraceError(f"{tap} is computed twice in one call; leave it out with taps=")
        if tensor.dim() >= 3 and tensor.shape[:2] == (size, n_columns):
            self.taps[tap] = tensor.flatten(2)
        elif tensor.dim() >= 2 and len(tensor) == size * n_columns:
            self.taps[tap] = tensor.reshape(size, n_columns, -1)
        elif tap == "logits" and tensor.dim() == 3 and len(tensor) == size:
            self.taps[tap] = tensor
        else:
            raise TraceError(
                f"{tap} is {list(tensor.shape)}, and should be [{size}, {n_columns}, ...] or"
                f" [{size * n_columns}, ...] to have a row for each token"
            )

    def commit(self) -> None:
        self.batch.ids, self.batch.mask = self.all_ids, self.mask
        for row, sequence in enumerate(self.batch.sequences):
            sequence.tokens += self.ids[row, self.is_new[row]].tolist()
            sequence.note_order(self.taps)
            for tap, tensor in self.taps.items():
                columns = slice(self.ids.shape[1] - tensor.shape[1], None)
                keep = self.is_new[row, columns]
                sequence.add(tap, self.positions[row, columns][keep], tensor[row, keep])
