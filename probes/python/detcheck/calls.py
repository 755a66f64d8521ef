"""Follows the calls that two functions make to a model, and pairs their sequences.

A sequence is the real tokens of one row of a batch, over the calls that continue it through a
cache. A row holds several where `position_ids` start again from 0.
"""

import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import product, takewhile
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map

from .errors import TraceError, TraceWarning
from .patching import around
from .plain import named_arguments, token_ids
from .probe import ops
from .probe.driver import Request, Row, Step, cache_in, logits_in
from .probe.job import Json
from .probe.recorder import Recorder

SEED = 0x646574  # which no function will choose for itself


@dataclass
class Sequence:
    tokens: list[int] = field(default_factory=list)
    n_given: int = 0  # in its first call
    scored: set[int] = field(default_factory=set)  # the positions that got logits
    hidden: dict[int, int] = field(default_factory=dict)  # the masked token before a position


class _Grid(NamedTuple):
    """What a cache held after a call: in each row, the beginning of a sequence."""

    cache: Any
    n_columns: int
    rows: list[tuple[int, int]]  # the sequence, and how many of its tokens


def _refuse_reordering(*_: Any, **__: Any) -> None:
    raise TraceError("beam search, which moves the rows of a cache, cannot be followed")


class _Follower:
    """A `Row`'s request is here the index of its sequence."""

    def __init__(self, model: torch.nn.Module, stack: ExitStack) -> None:
        self.model, self.stack = model, stack
        self.sequences: list[Sequence] = []
        self.grids: list[_Grid] = []
        self.fed: list[torch.Tensor] = []  # the ids of each call

    def _continued(self, cache: Any, size: int, n_past: int) -> list[tuple[int, int]]:
        fitting = [g for g in self.grids if len(g.rows) == size and g.n_columns == n_past]
        own = [grid for grid in fitting if grid.cache is cache]
        if not own and len({tuple(grid.rows) for grid in fitting}) != 1:
            raise TraceError("the model is given a cache that this function was not seen to fill")
        return (own or fitting)[-1].rows

    def _resume(self, index: int, length: int) -> int:
        """A cache that was copied or cut goes on as a sequence of its own."""
        if length == len(self.sequences[index].tokens):
            return index
        self.sequences.append(Sequence(self.sequences[index].tokens[:length], length))
        return len(self.sequences) - 1

    def begin(self, args: Any, kwargs: dict[str, Any]) -> Step:
        given = named_arguments(self.model.forward, args, kwargs)
        ids = token_ids(next(iter([*args, *given.values()]), None))
        size, length = ids.shape
        self.fed.append(ids.clone())
        self.cache = cache_in(given)
        mask, positions = given.get("attention_mask"), given.get("position_ids")
        if mask is not None and getattr(mask, "ndim", 0) != 2:
            if self.cache is not None or positions is None:
                raise TraceError("attention_mask must be [batch, length], to tell padding apart")
            mask = None
        n_past = 0 if mask is None else mask.shape[1] - length
        if mask is None and self.cache is not None:
            n_past = int(self.cache.get_seq_length())
        earlier = self._continued(self.cache, size, n_past) if n_past else [(-1, 0)] * size
        if positions is not None and positions.dim() == 2:
            positions = positions.expand(size, length).tolist()
        else:
            positions = [[None] * length] * size

        self.step, ends = Step(size, length, n_past > 0 and length == 1, []), []
        n_before = len(self.sequences)
        for i, tokens in enumerate(ids.tolist()):
            index = self._resume(*earlier[i]) if earlier[i][0] >= 0 else -1
            is_real = [True] * length if mask is None else mask[i, n_past:].tolist()
            for column in (c for c in range(length) if is_real[c]):
                if index < 0 or (positions[i][column] == 0 and not n_past):
                    index = len(self.sequences)
                    self.sequences.append(Sequence())
                own = self.sequences[index].tokens
                if column and not is_real[column - 1]:
                    self.sequences[index].hidden[len(own)] = tokens[column - 1]
                self.step.rows.append(Row(index, len(own), tokens[column], i * length + column))
                own.append(tokens[column])
            ends.append((index, len(self.sequences[index].tokens) if index >= 0 else 0))
        for sequence in self.sequences[n_before:]:
            sequence.n_given = sequence.n_given or len(sequence.tokens)
        self.grids.append(_Grid(self.cache, n_past + length, ends))
        return self.step

    def end(self, output: Any) -> dict[int, torch.Tensor]:
        """The logits by place. A model may leave out those of early columns."""
        cache = cache_in(output) if self.cache is None else self.cache
        if hasattr(cache, "reorder_cache") and all(g.cache is not cache for g in self.grids[:-1]):
            self.stack.enter_context(around(cache, "reorder_cache", _refuse_reordering))
        self.grids[-1] = self.grids[-1]._replace(cache=cache)
        logits, by_place = logits_in(output), {}
        for row in self.step.rows:
            i, column = divmod(row.place, self.step.length)
            if self.step.length - column <= logits.shape[1]:
                by_place[row.place] = logits[i, column - self.step.length]
                self.sequences[row.request].scored.add(row.position)
        return by_place


def _feeding(ids: torch.Tensor, model: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    """The arguments with these ids in place of their own, if they have the same shape."""
    own = next(iter([*args, *named_arguments(model.forward, args, kwargs).values()]))
    if ids.shape != own.shape:
        return args, kwargs
    return tree_map(lambda value: ids.clone() if value is own else value, (args, kwargs))


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with ExitStack() as stack:
        with ops.unseen():
            stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count())))
            torch.manual_seed(seed)
        yield


@contextmanager
def _following(
    model: torch.nn.Module,
    side: int,
    forced: list[torch.Tensor],
    begin_step: Callable[[Step], None] = lambda step: None,
    end_step: Callable[[dict[int, torch.Tensor]], None] = lambda logits: None,
) -> Iterator[_Follower]:
    """Random numbers start alike each time, so that a function that samples can be repeated.

    Those that the model itself draws, as for dropout, differ between the sides as they would in
    use, unless the function sets a seed. The model's calls get the `forced` ids, while they last.
    """
    with ExitStack() as stack:
        follower = _Follower(model, stack)

        def forward(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with ops.unseen():
                if (n_calls := len(follower.fed)) < len(forced):
                    args, kwargs = _feeding(forced[n_calls], model, args, kwargs)
                begin_step(follower.begin(args, kwargs))
            with _seeded(SEED + 1 + side) if torch.initial_seed() == SEED else nullcontext():
                output = method(*args, **kwargs)
            with ops.unseen():
                end_step(follower.end(output))
            return output

        stack.enter_context(around(model, "_call_impl", forward))
        stack.enter_context(_seeded(SEED))
        yield follower


class Pair(NamedTuple):
    """A sequence of each function, and what is compared of them."""

    sequences: tuple[int, int]
    tokens: list[int]  # that both begin with
    first: int  # from this position on, both have logits


def _find(one: Sequence, other: Sequence, start: int) -> int | None:
    """Where one's prompt stands among the tokens that the other was given, from `start` on."""
    prompt = one.tokens[: one.n_given]
    places = range(start, other.n_given - len(prompt) + 1) if len(prompt) > 1 else ()
    return next((at for at in places if other.tokens[at : at + len(prompt)] == prompt), None)


def _is_masked_at(at: int, one: Sequence, other: Sequence) -> bool:
    """Whether the two part there only because the other's mask hides some token."""
    if at >= len(one.tokens) or other.hidden.get(at) != one.tokens[at]:
        return False
    rest = [token for token in one.tokens[at : max(one.n_given, at + 2)] if token != one.tokens[at]]
    return bool(rest) and other.tokens[at : at + len(rest)] == rest


class Calls:
    """Two functions that call a model. Making this runs each once, to see what it feeds."""

    def __init__(self, model: torch.nn.Module, functions: dict[str, Callable[..., Any]]) -> None:
        self.model, self.functions = model, functions
        followers = []
        for side, name in enumerate(functions):
            with torch.no_grad(), _following(model, side, []) as follower:
                self._call(name)
            if not follower.sequences:
                raise TraceError(
                    f"{name} does not call the model, as in model(ids). To compare two models,"
                    " vary torch.load in a scenario"
                )
            followers.append(follower)
        self.a, self.b = (follower.sequences for follower in followers)
        self.fed = [follower.fed for follower in followers]
        indices = {(i, self._nearest(one, self.b)) for i, one in enumerate(self.a)}
        indices |= {(self._nearest(one, self.a), j) for j, one in enumerate(self.b)}
        self.pairs = [pair for i, j in sorted(indices) if (pair := self._pair(i, j))]

        # A prompt that is fed with more or fewer tokens in view gets no partner, or one that ends
        # early. That is the fault, and the other pairs would call it rounding.
        for refuse, side in product((self._refuse_hidden_tokens, self._refuse_prefixes), (0, 1)):
            refuse(side)
        if not self.pairs:
            raise TraceError("the two functions get no logits for the same tokens")
        n_a, n_b = (
            len(own) - len({pair.sequences[side] for pair in self.pairs})
            for side, own in enumerate((self.a, self.b))
        )
        if n_a and n_b:  # on one side alone, they are other requests in a batch
            counts = f"{n_a} sequences of run_a and {n_b} of run_b"
            warnings.warn(f"{counts} have no partner, and are not compared", TraceWarning, 3)

    def _couples(self, side: int) -> Iterator[tuple[tuple[int, Sequence], tuple[int, Sequence]]]:
        """Each sequence of that side with each of the other."""
        own, others = (self.b, self.a) if side else (self.a, self.b)
        return product(enumerate(own), enumerate(others))

    def _refuse_hidden_tokens(self, side: int) -> None:
        names = list(self.functions)
        for (_, one), (_, other) in self._couples(side):
            at = len(self._shared(one, other))
            if _is_masked_at(at, one, other):
                raise TraceError(
                    f"{names[side]} attends to the token {one.tokens[at]} at position {at}, and"
                    f" the attention_mask of {names[1 - side]} hides it. Padding needs a mask on"
                    " both sides, and one made from the ids hides real uses of the pad token too"
                )

    def _refuse_prefixes(self, side: int) -> None:
        """Rollouts of one prompt that are packed in a row all have that row as their partner."""
        names = list(self.functions)
        pairs = [(p.sequences[side], p.sequences[1 - side], len(p.tokens)) for p in self.pairs]
        n_partners = Counter(j for _, j, _ in pairs)
        has_own_partner = {i for i, j, _ in pairs if n_partners[j] == 1}
        n_compared = {j: n for _, j, n in sorted(pairs, key=lambda pair: pair[2])}
        for (i, one), (j, other) in self._couples(side):
            if i not in has_own_partner and (at := _find(one, other, n_compared.get(j, 1))):
                raise TraceError(
                    f"{names[1 - side]} feeds {at} tokens before a prompt that {names[side]}"
                    " begins with; if that is padding, it needs an attention_mask, and packed"
                    " sequences need position_ids that start again from 0"
                )

    def _call(self, name: str) -> None:
        function = self.functions[name]
        parameters = inspect.signature(function).parameters.values()
        needs_model = any(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters)
        function(*[self.model][:needs_model])

    @staticmethod
    def _shared(a: Sequence, b: Sequence) -> list[int]:
        both = zip(a.tokens, b.tokens, strict=False)
        return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], both)]

    def _nearest(self, one: Sequence, others: list[Sequence]) -> int:
        ranks = [(len(self._shared(one, other)), -len(other.tokens)) for other in others]
        return ranks.index(max(ranks))

    def _pair(self, i: int, j: int) -> Pair | None:
        a, b = self.a[i], self.b[j]
        tokens = self._shared(a, b)
        first = len(tokens)
        while first - 1 in a.scored and first - 1 in b.scored:
            first -= 1
        is_one_prompt = len(tokens) >= min(a.n_given, b.n_given)
        return Pair((i, j), tokens, first) if is_one_prompt and first < len(tokens) else None

    def where_tokens_part(self) -> int | None:
        """The first position at which the functions feed a pair different tokens."""
        for (i, j), tokens, _ in self.pairs:
            if len(tokens) < min(len(self.a[i].tokens), len(self.b[j].tokens)):
                return len(tokens)
        return None

    def prompts(self) -> list[Json]:
        return [
            {"ids": tokens[: first + 1], "generate": {"max_tokens": len(tokens) - first}}
            for _, tokens, first in self.pairs
        ]

    def play(self, _: Any, job: Json, recorder: Recorder) -> list[tuple[Request, int]]:
        settings, n = job["torch"], len(self.pairs)
        played = [self._play_once(settings, i * n, recorder) for i in range(job["passes"])]
        return [(request, 1) for requests in played for request in requests]

    def _play_once(self, settings: Json, offset: int, recorder: Recorder) -> list[Request]:
        """A pair is recorded for as long as it is fed the tokens that it was at first.

        In another precision a function would choose others, so there it is made to feed those.
        """
        name, is_forced = settings["load"], settings.get("widen") or settings.get("pin")
        side = list(self.functions).index(name)
        requests = [
            Request(offset + k, tokens[: first + 1], forced=[*tokens[first + 1 :], 0])
            for k, (_, tokens, first) in enumerate(self.pairs)
        ]
        going: dict[int, list[int]] = {}  # a sequence's pairs
        for k, pair in enumerate(self.pairs):
            going.setdefault(pair.sequences[side], []).append(k)

        def begin_step(step: Step) -> None:
            rows = []
            for row in step.rows:
                at = slice(row.position, row.position + 1)
                pairs = going.get(row.request, [])
                pairs = [k for k in pairs if self.pairs[k].tokens[at] == [row.token]]
                going[row.request] = pairs
                rows += [row._replace(request=offset + k) for k in pairs]
            recorder.begin_step(step._replace(rows=rows))

        def end_step(logits: dict[int, torch.Tensor]) -> None:
            outputs = {}
            for row in recorder.step.rows:
                if row.position >= self.pairs[row.request - offset].first and row.place in logits:
                    own = logits[row.place]
                    outputs[row.place] = own, requests[row.request - offset].take(own)
            if logits:
                recorder.open(len(next(iter(logits.values()))))
            recorder.end_step(outputs)

        forced = self.fed[side] if is_forced else []
        with _following(self.model, side, forced, begin_step, end_step):
            self._call(name)
        if is_forced and not all(request.finish for request in requests):
            raise TraceError(f"{name} ended before it had fed all the tokens that it did at first")
        return requests
