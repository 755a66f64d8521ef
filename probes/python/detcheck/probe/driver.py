"""Feeds a batch of requests to a model, the way its users would, and chooses their tokens.

A model of transformers goes through its own `generate`, padded on the left and with its own cache.
Any other module takes token ids and gives logits: it gets all tokens so far in each step, padded on
the right. Either way the tokens are chosen here, from the raw logits in fp64.
"""

import hashlib
import inspect
import random
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..errors import TraceError
from . import ops
from .stream import bytes_of


class Row(NamedTuple):
    request: int
    position: int
    token: int
    place: int  # among the step's n_sequences * length


class Step(NamedTuple):
    n_sequences: int
    length: int
    is_decode: bool
    rows: list[Row]  # of the requests that are compared
    cache: str | None = None  # the kind that `generate` gave the model


class Observer:
    def begin_step(self, step: Step) -> None:
        raise NotImplementedError

    def end_step(self, outputs: dict[int, tuple[torch.Tensor, int]]) -> None:
        """For each place that predicts a token: its logits, and the token that they chose."""
        raise NotImplementedError


@dataclass
class Request:
    index: int  # -1 if it is not compared
    prompt: list[int]
    settings: dict[str, Any] = field(default_factory=dict)  # the keys of `generate`
    forced: list[int] = field(default_factory=list)  # if any, the output, whatever is chosen
    eos: list[int] = field(default_factory=list)

    output: list[int] = field(default_factory=list)
    choices: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    margins: list[float] = field(default_factory=list)
    logits_digest: Any = field(default_factory=hashlib.sha256)
    finish: str = ""

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.output

    @property
    def max_tokens(self) -> int:
        return len(self.forced) or int(self.settings["max_tokens"])

    def _draw(self, logits: torch.Tensor) -> int:
        """The draw goes by the seed and the position alone."""
        top_k, top_p = self.settings.get("top_k"), self.settings.get("top_p")
        temperature = self.settings.get("temperature", 1 if top_k or top_p else 0)
        if not temperature:
            return int(logits.argmax())
        scores, ids = (logits / temperature).sort(descending=True, stable=True)
        shares = scores[:top_k].softmax(0)
        n_kept = int((shares.cumsum(0) - shares < (top_p or 2)).sum())
        weights = torch.zeros_like(logits).index_copy(0, ids[:n_kept], shares[:n_kept]).cumsum(0)
        chance = random.Random(f"{self.settings.get('seed', 0)} {len(self.tokens)}").random()
        return min(int((weights <= chance * weights[-1]).sum()), len(logits) - 1)

    def take(self, logits: torch.Tensor) -> int:
        """Appends the next token. Returns the one that the logits chose."""
        self.logits_digest.update(bytes_of(logits.float()))
        logits = logits.cpu().double()
        choice = self._draw(logits)
        token = self.forced[len(self.output)] if self.forced else choice
        best = logits.topk(min(2, len(logits))).values
        self.output.append(token)
        self.choices.append(choice)
        self.logprobs.append(float(logits[token] - logits.logsumexp(0)))
        self.margins.append(float(best[0] - best[-1]))
        if len(self.output) == self.max_tokens:
            self.finish = "length"
        if not self.forced and token in self.settings.get("stop_ids", ()):
            self.finish = "stop"
        if not self.forced and token in self.eos and not self.settings.get("ignore_eos"):
            self.finish = "eos"
        return choice


def logits_in(output: Any) -> torch.Tensor:
    logits = getattr(output, "logits", output)
    logits = logits[0] if isinstance(logits, tuple | list) else logits
    if not isinstance(logits, torch.Tensor) or logits.dim() != 3:
        raise TraceError("the model must return logits of the shape [batch, position, vocabulary]")
    return logits


def cache_in(values: Any) -> Any:
    """It has gone by several names."""
    items = values.values() if isinstance(values, Mapping) else values
    return next((item for item in items if hasattr(item, "get_seq_length")), None)


def _padded(texts: list[list[int]], on_left: bool, device: torch.device) -> dict[str, torch.Tensor]:
    """Any valid id serves as padding, since it is masked or comes last."""
    width = max(map(len, texts))

    def pad(text: list[int], value: int) -> list[int]:
        padding = [value] * (width - len(text))
        return padding + text if on_left else text + padding

    ids = [pad(text, texts[0][0]) for text in texts]
    mask = [pad([1] * len(text), 0) for text in texts]
    return {
        "input_ids": torch.tensor(ids, device=device),
        "attention_mask": torch.tensor(mask, device=device),
    }


def _device_of(model: torch.nn.Module) -> torch.device:
    return next((p.device for p in model.parameters()), torch.device("cpu"))


def _rows(requests: list[Request], texts: list[list[int]], length: int, on_left: bool) -> list[Row]:
    """Of the last `length` columns of the padded texts."""
    rows = []
    for i, (request, text) in enumerate(zip(requests, texts, strict=True)):
        first = len(text) - length if on_left else 0
        if request.index >= 0 and not request.finish:
            for position in range(max(first, 0), len(text)):
                place = i * length + position - first
                rows.append(Row(request.index, position, text[position], place))
    return rows


def _are_done(requests: list[Request]) -> bool:
    """Fillers are not waited for."""
    awaited = [request for request in requests if request.index >= 0] or requests
    return all(request.finish for request in awaited)


def _call_whole(
    model: torch.nn.Module, requests: list[Request], seer: Observer, scores: bool
) -> None:
    """One step without a cache. If it `scores`, the forced tokens are there from the start."""
    texts = [r.prompt + r.forced[:-1] if scores else r.tokens for r in requests]
    inputs = _padded(texts, False, _device_of(model))
    ids = inputs.pop("input_ids")
    length = ids.shape[1]
    takes_mask = "attention_mask" in inspect.signature(model.forward).parameters
    seer.begin_step(Step(len(texts), length, False, _rows(requests, texts, length, False)))
    logits = logits_in(model(ids, **(inputs if takes_mask else {})))
    with ops.unseen():
        outputs = {}
        for i, request in enumerate(requests):
            for position in range(len(request.tokens) - 1, len(texts[i])):
                if not request.finish:
                    row = logits[i, position]
                    outputs[i * length + position] = row, request.take(row)
        seer.end_step(outputs)


def _generate(model: Any, requests: list[Request], seer: Observer, cache: str | None) -> None:
    from transformers import GenerationConfig

    lengths: list[int] = []

    def before(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        length = (args[0] if args else kwargs["input_ids"]).shape[1]
        rows = _rows(requests, [request.tokens for request in requests], length, True)
        given = cache_in(kwargs)
        kind = None if given is None else "static" if "Static" in str(type(given)) else "dynamic"
        seer.begin_step(Step(len(requests), length, bool(lengths) and length == 1, rows, kind))
        lengths.append(length)

    def after(module: Any, args: Any, output: Any) -> None:
        with ops.unseen():
            last = logits_in(output)[:, -1]
            going = [(i, request) for i, request in enumerate(requests) if not request.finish]
            seer.end_step({(i + 1) * lengths[-1] - 1: (last[i], r.take(last[i])) for i, r in going})

    def impose(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        chosen = torch.tensor([[r.tokens[-1]] for r in requests], device=scores.device)
        return torch.zeros_like(scores).scatter(1, chosen, 1.0)

    def are_done(ids: torch.Tensor, scores: torch.Tensor, **_: Any) -> torch.Tensor:
        return torch.full((len(requests),), _are_done(requests), device=ids.device)

    with ExitStack() as stack:
        stack.enter_context(model.register_forward_pre_hook(before, with_kwargs=True))
        stack.enter_context(model.register_forward_hook(after))
        stack.callback(setattr, model, "generation_config", model.generation_config)
        model.generation_config = GenerationConfig(
            max_new_tokens=max(request.max_tokens for request in requests),
            do_sample=False,
            cache_implementation=cache,
            disable_compile=True,
        )
        model.generate(
            **_padded([request.prompt for request in requests], True, _device_of(model)),
            logits_processor=[impose],
            stopping_criteria=[are_done],
        )


def has_generate(model: torch.nn.Module) -> bool:
    return hasattr(model, "generation_config") and hasattr(model, "generate")


def run_batch(
    model: torch.nn.Module,
    requests: list[Request],
    observer: Observer,
    *,
    scores: bool = False,
    cache: str | None = None,
) -> None:
    """Until all have finished. If it `scores`, their forced tokens go in as part of the prompt."""
    if has_generate(model) and not scores:
        _generate(model, requests, observer, cache)
    while not _are_done(requests):
        _call_whole(model, requests, observer, scores)
