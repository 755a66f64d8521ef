"""Attention in fp64, from the keys and values that each request gave it, and never from the
engine's cache. A wrong page or a stale block then shows as a wrong result."""

from collections import defaultdict

import torch
from torch import Tensor

from ..errors import TraceError
from .engine import Heads
from .ledger import Stretch

QUERIES_AT_ONCE = 256


def _attend(heads: Heads, q: Tensor, k: Tensor, v: Tensor, first: int) -> Tensor:
    """Each is [position, width]: `q` from `first` on, and the others from 0."""
    n_groups = k.shape[1] // heads.size
    q = q.double().view(len(q), n_groups, -1, heads.size)
    k, v = (x.double().view(len(x), n_groups, -1) for x in (k, v))
    scores = torch.einsum("qghd,kgd->ghqk", q, k) * heads.scale
    if heads.cap:
        scores = heads.cap * torch.tanh(scores / heads.cap)
    distance = torch.arange(first, first + len(q))[:, None] - torch.arange(len(k))
    is_hidden = (distance < 0) | (distance >= (heads.window or len(k)))
    weights = scores.masked_fill(is_hidden.to(q.device), -torch.inf).softmax(-1)
    return torch.einsum("ghqk,kgd->qghd", weights, v).flatten(1)


class Mirror:
    """The keys and values of every request, by layer, in the host's memory."""

    def __init__(self) -> None:
        self.layers: dict[torch.nn.Module, dict[int, Tensor]] = defaultdict(dict)
        self.n_bytes = 0

    def extend(self, heads: Heads, stretches: list[Stretch], k: Tensor, v: Tensor) -> None:
        held, fresh = self.layers[heads.module], torch.cat([k, v], 1).cpu()
        for s in stretches:
            past = held.get(s.request, fresh[:0])[: s.first]
            if s.donor in held:
                past = torch.cat([past, held[s.donor][len(past) : s.first]])
            if len(past) < s.first:
                raise TraceError("a request read keys that were cached before the probe looked")
            self.n_bytes -= held[s.request].nbytes if s.request in held else 0
            held[s.request] = torch.cat([past, fresh[s.rows]])
            self.n_bytes += held[s.request].nbytes

    def attend(
        self, heads: Heads, stretches: list[Stretch], q: Tensor, n_keys: int, dtype: torch.dtype
    ) -> Tensor:
        """On operands that are rounded to `dtype`. A held row starts with `n_keys` of its key."""
        results = []
        for s in stretches:
            held = self.layers[heads.module][s.request].to(q.device).to(dtype)
            for i, part in enumerate(q[s.rows].to(dtype).split(QUERIES_AT_ONCE)):
                first = s.first + i * QUERIES_AT_ONCE
                seen = held[: first + len(part)]
                results.append(_attend(heads, part, seen[:, :n_keys], seen[:, n_keys:], first))
        return torch.cat(results)
