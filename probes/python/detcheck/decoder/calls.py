"""Follows a model's forward calls. The KV cache tells which sequences a call continues."""

import inspect
import warnings
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers import Cache, DynamicCache, PreTrainedModel

from ..batch import Batch, Step
from ..errors import TraceError, TraceWarning
from ..names import as_list
from ..patching import Function, around
from ..plain import named_arguments, token_ids
from ..recorder import Recorder

# Any other tensor could change the rows, and a trace has no place for it.
_KNOWN_TENSORS = {"input_ids", "attention_mask", "position_ids", "cache_position", "labels"}


class Calls:
    def __init__(self, stack: ExitStack, recorder: Recorder, model: PreTrainedModel) -> None:
        self.recorder = recorder
        self.wants_logits = model.get_output_embeddings() is not None and recorder.claim("logits")
        self.takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        self.batch_of: WeakKeyDictionary[Cache, Batch] = WeakKeyDictionary()
        self.latest: Batch | None = None  # that of the last call
        self.generating: Batch | None = None  # that which `generate` is extending
        stack.enter_context(around(model, "forward", self._forward))
        for method in ("reorder_cache", "batch_select_indices"):
            stack.enter_context(around(Cache, method, self._reorder))

    def _reorder(self, method: Function, cache: Cache, *args: Any, **kwargs: Any) -> Any:
        self.batch_of.pop(cache, None)
        return method(cache, *args, **kwargs)

    def _forward(self, forward: Function, *args: Any, **kwargs: Any) -> Any:
        arguments = named_arguments(forward, args, kwargs)
        for name, value in arguments.items():
            if isinstance(value, torch.Tensor) and name not in _KNOWN_TENSORS:
                raise TraceError(f"a tensor for {name} cannot be traced: a trace holds token ids")
        ids = token_ids(arguments.get("input_ids"))
        cache = _cache_among(list(arguments.values()))
        batch, n_past = self._place(len(ids), cache)
        step = Step(batch, ids, arguments.get("attention_mask"), n_past)
        if self.takes_positions:
            _check_positions(step, arguments.get("position_ids"), n_past)

        with self.recorder.recording(step, ids.device):
            output = forward(*args, **kwargs)
            if self.wants_logits:
                self.recorder.record("logits", _logits_in(output))
        self.latest = batch
        for each in (cache, _cache_among(as_list(output))):
            if each is not None:
                self.batch_of[each] = batch
        return output

    def _place(self, size: int, cache: Cache | None) -> tuple[Batch, int]:
        """The batch that a call belongs to, and how many of its columns the call leaves out."""
        if cache is None and self.generating is not None:
            for sequence in self.generating.sequences:
                sequence.metadata["recomputed"] = "1"
            return self.generating, 0
        if cache is not None and not isinstance(cache, DynamicCache):
            raise TraceError(f"a {type(cache).__name__} cannot be traced; use a DynamicCache")
        if cache is None or cache.get_seq_length() == 0:
            return Batch(size), 0
        batch = self.batch_of.get(cache)
        if batch is None or batch.n_columns != cache.get_seq_length():
            raise TraceError(
                "the tokens in this KV cache are unknown: it was filled outside the block, or"
                " copied, cropped or reordered"
            )
        if batch is not self.generating and not batch.is_complete:
            raise TraceError("this KV cache holds tokens from after the end of a sequence")
        return batch, batch.n_columns


def _cache_among(values: list[Any]) -> Cache | None:
    return next((value for value in values if isinstance(value, Cache)), None)


def _logits_in(output: Any) -> torch.Tensor:
    """They come first, or after the loss."""
    return next(x for x in as_list(output) if isinstance(x, torch.Tensor) and x.dim() == 3)


def _check_positions(step: Step, given: torch.Tensor | None, n_past: int) -> None:
    default = torch.arange(n_past, n_past + step.ids.shape[1], device="cpu")
    used = (default if given is None else given.cpu()).expand_as(step.positions)
    if any((row[real].diff() <= 0).any() for row, real in zip(used, step.is_new, strict=True)):
        raise TraceError("position_ids start again within a row: packed sequences cannot be traced")
    if (used != step.positions)[step.is_new].any():
        warnings.warn(
            "the model's positions do not count each sequence's tokens from 0, so its tensors will"
            " differ from those of other runs. With padding on the left, pass"
            " position_ids=(attention_mask.cumsum(-1) - 1).clamp(min=0)",
            TraceWarning,
            stacklevel=1,
        )
