"""Follows `generate`: the scores, the chosen tokens, and where each sequence ends."""

from contextlib import ExitStack
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel, StoppingCriteriaList

from ..errors import TraceError
from ..patching import Function, around
from ..recorder import Recorder
from .calls import Calls


class Generation:
    def __init__(
        self, stack: ExitStack, recorder: Recorder, model: PreTrainedModel, calls: Calls
    ) -> None:
        self.recorder, self.calls = recorder, calls
        self.taps = {tap for tap in ("scores", "token") if recorder.claim(tap)}
        stack.enter_context(around(model, "generate", self._generate))
        stack.enter_context(around(model, "_get_logits_processor", self._processors))
        stack.enter_context(around(model, "_get_stopping_criteria", self._criteria))

    def _generate(self, generate: Function, *args: Any, **kwargs: Any) -> Any:
        for name in ("assistant_model", "custom_generate"):
            if kwargs.get(name) is not None:
                raise TraceError(f"generate with {name} cannot be traced")
        if kwargs.get("cache_implementation") == "paged":
            raise TraceError("generate with a paged cache cannot be traced; use a DynamicCache")
        try:
            return generate(*args, **kwargs)
        finally:
            if self.calls.generating is not None:
                self.calls.generating.finished = torch.zeros_like(self.calls.generating.finished)
            self.calls.generating = None

    def _processors(
        self, method: Function, generation_config: GenerationConfig, **kwargs: Any
    ) -> Any:
        """Called before the first step, with the model's defaults merged into the settings."""
        mode = generation_config.get_generation_mode().value
        if mode not in ("greedy_search", "sample"):
            name = mode.replace("_", " ")
            raise TraceError(f"{name} cannot be traced, only greedy decoding and sampling")
        if generation_config.guidance_scale not in (None, 1):
            raise TraceError("generate with guidance_scale cannot be traced")
        processors = method(generation_config=generation_config, **kwargs)
        return type(processors)([*processors, self._on_scores])

    def _criteria(self, method: Function, *args: Any, **kwargs: Any) -> Any:
        on_token = self._on_token

        class Watched(StoppingCriteriaList):  # type: ignore[misc]
            def __call__(self, ids: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
                is_done = super().__call__(ids, *args, **kwargs)
                on_token(ids[:, -1:], is_done)
                return is_done

        return Watched(method(*args, **kwargs))

    def _on_scores(self, _: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self.calls.generating is None:
            self._on_prompt()
        self._add("scores", scores)
        return scores

    def _on_prompt(self) -> None:
        batch = self.calls.generating = self.calls.latest
        assert batch is not None
        if not batch.mask[:, -1].all():
            raise TraceError("generate would continue from padding; pad on the left")
        for sequence in batch.sequences:
            sequence.metadata.setdefault("prompt_tokens", str(len(sequence.tokens)))

    def _on_token(self, tokens: torch.Tensor, is_done: torch.Tensor) -> None:
        self._add("token", tokens)
        assert self.calls.generating is not None
        self.calls.generating.finished = self.calls.generating.finished | is_done.cpu()

    def _add(self, tap: str, rows: torch.Tensor) -> None:
        assert self.calls.generating is not None
        if tap in self.taps:
            self.calls.generating.add_last(tap, self.recorder.snapshot(tap, rows))
