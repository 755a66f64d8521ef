"""What an adapter tells the probe of its engine."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..patching import Patch


class Span(NamedTuple):
    """One request's rows in a step, as its scheduler means them. They follow the span before."""

    request: Hashable
    first: int  # position
    n_rows: int
    tokens: Callable[[int, int], list[int]]  # from one position up to another
    has_output: bool  # its last row predicts a token


class Heads(NamedTuple):
    """One layer's attention on this rank."""

    module: torch.nn.Module
    size: int  # of a head's query and key
    scale: float
    window: int | None  # positions that a row sees, with its own
    cap: float | None  # of the scores, by tanh
    oddity: str = ""  # by which it is more than this


# Gets Q, K and V with a row for each token, and the engine's kernel as a function of those.
Attend = Callable[[Heads, tuple[Tensor, Tensor, Tensor], Callable[..., Tensor]], Tensor]


class Ranks:
    """Those of tensor parallelism. All must call each method together."""

    def __init__(self, coordinator: Any) -> None:
        self.coordinator = coordinator
        self.n: int = coordinator.world_size
        self.own: int = coordinator.rank_in_group

    def share(self, value: Any) -> list[Any]:
        """Each rank's value."""
        values = [value] * self.n
        if self.n > 1:
            dist.all_gather_object(values, value, group=self.coordinator.cpu_group)
        return values

    def add(self, partial: Tensor) -> Tensor:
        """In any dtype, which the engine's own all-reduce may not take."""
        total = partial.cpu().clone()
        dist.all_reduce(total, group=self.coordinator.cpu_group)
        return total.to(partial.device)


@dataclass
class Engine:
    name: str  # with its version
    model: torch.nn.Module
    dtype: torch.dtype
    ranks: Ranks
    is_eager: bool  # or its modules are hidden in compiled code and graphs
    attention_class: type
    route_attention: Callable[[Attend], list[Patch]]
    refusal: str = ""  # why it cannot be recorded, as it was started
    natively: Callable[[], AbstractContextManager[Any]] = nullcontext  # around `forward_native`
