"""Says an order of summation in one sentence.

A chain is a running total that takes one term after another. The sentence gives the chains, and
then how their totals are added: "4 strided chains of 144 terms without FMA in fp32, added
pairwise".
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby, pairwise

from .calls import dtype_name
from .order import Order


@dataclass
class Part:
    """A subtree, as chains and the way in which they are added."""

    chains: list[list[int]]
    # (4, 2) adds groups of 4 chains in turn, and then 2 such groups. None if there is no such rule.
    stages: tuple[int, ...] | None = ()
    n_trailing: int = 0  # single terms that are added after all that

    @property
    def n_terms(self) -> int:
        return sum(map(len, self.chains)) + self.n_trailing


def describe(order: Order) -> str:
    whole, n_before_bias = _fold(order)
    clauses = [f"{_chains(whole.chains)}{_fusion(order)} in {dtype_name(order.accumulator)}"]
    if len(whole.chains) > 1:
        clauses.append(f"added {_stages(whole)}")
    if whole.n_trailing:
        clauses.append(f"then {_count(whole.n_trailing, 'more term')}")
    for dtype, count in Counter(order.narrowed.values()).items():
        clauses.append(f"with {_count(count, 'partial sum')} rounded to {dtype_name(dtype)}")
    if order.has_bias:
        places = {whole.n_terms: "last", 1: "first"}
        clauses.append(f"the bias {places.get(n_before_bias, f'after {n_before_bias} terms')}")
    if order.scaling:
        clauses.append(f"then {order.scaling.value.format(order.n_terms)}")
    n_alike, n_tried = order.n_lanes
    share = f" (in {n_alike} of the {n_tried} outputs tried)" if n_alike < n_tried else ""
    return ", ".join(clauses) + share


def _fold(order: Order) -> tuple[Part, int]:
    """The tree without its bias, and the number of terms in the sum that the bias is added to."""
    parts = {term: Part([[term]]) for term in range(order.n_terms)}
    bias = order.n_terms - 1 if order.has_bias else None
    n_before_bias = 0
    for node, (a, b) in enumerate(order.tree, order.n_terms):
        if bias in (a, b):
            parts[node] = parts.pop(b if a == bias else a)
            n_before_bias = parts[node].n_terms
        else:
            parts[node] = _join(parts.pop(a), parts.pop(b))
    return parts[2 * order.n_terms - 2], n_before_bias


def _join(a: Part, b: Part) -> Part:
    if a.n_terms == 1 and b.n_terms > 1:
        a, b = b, a
    if b.n_terms == 1 and len(a.chains) == 1:
        a.chains[0] += b.chains[0]
        return a
    if b.n_terms == 1:
        return Part(a.chains, a.stages, a.n_trailing + 1)
    if len(b.chains) > len(a.chains):
        a, b = b, a
    stages = None
    if a.stages is not None and b.stages is not None and not a.n_trailing + b.n_trailing:
        if a.stages == b.stages:
            stages = (*a.stages, 2)
        elif a.stages[:-1] == b.stages:
            stages = (*b.stages, a.stages[-1] + 1)
    return Part(a.chains + b.chains, stages, a.n_trailing + b.n_trailing)


def _chains(chains: list[list[int]]) -> str:
    steps = {b - a for chain in chains for a, b in pairwise(sorted(chain))}
    kind = "contiguous " if steps == {1} else "strided " if len(steps) == 1 else ""
    shortest, longest = min(map(len, chains)), max(map(len, chains))
    length = f"{shortest} to {longest}" if shortest < longest else str(longest)
    return f"{_count(len(chains), kind + 'chain')} of {length} terms{_direction(chains)}"


def _direction(chains: list[list[int]]) -> str:
    """The first two terms of a chain commute, so they say nothing of it."""
    ranks: dict[str, Callable[[int], int]] = {
        "": lambda term: term,
        " (taken backwards)": lambda term: -term,
        " (each pair swapped)": lambda term: term ^ 1,  # as x86's bf16 dot product takes them
    }
    for words, rank in ranks.items():
        if all(sorted(chain, key=rank)[2:] == chain[2:] for chain in chains):
            return words
    return " (not in ascending order)"


def _fusion(order: Order) -> str:
    if order.fused is None:
        return ""
    if not order.fused:
        return " without FMA"
    # A chain starts from a product that is rounded, since it is added to zero or to nothing.
    n_products = order.n_terms - order.has_bias
    n_starts = sum(max(pair) < n_products for pair in order.tree)
    if len(order.fused) >= n_products - n_starts:
        return " with FMA"
    return f" with FMA for {len(order.fused)} of the {n_products} products"


def _stages(whole: Part) -> str:
    if whole.stages is None:
        return "in an irregular tree"
    steps: list[tuple[str, int]] = []
    for size, run in groupby(whole.stages):
        n_stages = len(list(run))
        is_pairwise = size == 2 and n_stages > 1
        steps += [("pairwise", 2**n_stages)] if is_pairwise else [("in turn", size)] * n_stages
    *inner, (last, _) = steps
    text = ", then ".join([*(f"{how} in groups of {size}" for how, size in inner), last])
    starts = [min(chain) for chain in whole.chains]
    first, second = sorted(sorted(starts).index(start) for start in starts[:2])
    return text if second == first + 1 else f"{text} (chain {first} with chain {second} first)"


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
