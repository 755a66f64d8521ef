"""Recovers the order in which a call summed one element, and proves it by replay."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .calls import Element
from .experiments import Experiments
from .order import Order, Scaling, precision
from .sums import OutOfTime, Sums, sums_around

N_GROUPING_RUNS = 4
N_FRESH_SUMS = 128  # at least this many of each kind of random data must replay


@dataclass
class Evidence:
    """Sums that the call really made."""

    products: Tensor  # [n, n_terms], exact
    results: Tensor  # [n]


def recover_order(element: Element) -> Order | None:
    """None unless an order replays the recorded output and fresh random data, bit for bit."""
    sums = sums_around(element)
    if sums is None or sums.slots.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return None
    generator = torch.Generator().manual_seed(0)
    tried = sums.lanes_near_target()
    real_factors = None if sums.factors is None else sums.factors.to("cpu", copy=True)
    real_terms = sums.terms(tried)
    try:
        alike = _alike(sums, tried, generator)
        lanes = tried[alike]
        order = _measure(sums, lanes)
        if order is None:
            return None
        recorded = sums.read(element.call.output, lanes)
        evidence = [Evidence(_products(real_terms[alike], real_factors), recorded)]
        evidence += [_fresh(sums, lanes, generator, cancel) for cancel in (False, True)]
    except OutOfTime:
        return None
    for scaling in [None] if sums.divisor == 1 else list(Scaling):
        order = replace(order, scaling=scaling, n_lanes=(len(lanes), len(tried)))
        if all(torch.equal(order.replay(some.products), some.results) for some in evidence):
            return order
    return None


def _alike(sums: Sums, lanes: Tensor, generator: torch.Generator) -> Tensor:
    """Which lanes give the target's results from the same terms. One call may use several trees."""
    alike = torch.ones(len(lanes), dtype=torch.bool)
    for _ in range(N_GROUPING_RUNS):
        terms, factors = _draw(sums, 1, generator, cancel=True)
        results = sums.run(lanes, terms.expand(len(lanes), -1), factors)
        alike &= results == results[lanes == sums.target]
    return alike | (lanes == sums.target)


def _measure(sums: Sums, lanes: Tensor) -> Order | None:
    experiments = Experiments(sums, lanes)
    tree = experiments.find_tree()
    if tree is None:
        return None
    types = experiments.find_types(tree)
    accumulator = max(types.values(), key=precision, default=torch.float32)
    narrowed = {node: dtype for node, dtype in types.items() if dtype != accumulator}
    is_exact = sums.factors is None or precision(accumulator) >= 2 * precision(sums.slots.dtype)
    fused = None if is_exact else experiments.find_fused(tree)
    return Order(tree, accumulator, narrowed, fused, sums.call.output.dtype, sums.bias is not None)


def _fresh(sums: Sums, lanes: Tensor, generator: torch.Generator, cancel: bool) -> Evidence:
    products, results = [], []
    for _ in range(0, N_FRESH_SUMS, len(lanes)):
        terms, factors = _draw(sums, len(lanes), generator, cancel)
        products.append(_products(terms, None if sums.factors is None else factors))
        results.append(sums.run(lanes, terms, factors))
    return Evidence(torch.cat(products), torch.cat(results))


def _draw(
    sums: Sums, n_lanes: int, generator: torch.Generator, cancel: bool
) -> tuple[Tensor, Tensor]:
    """Random terms and factors.

    With `cancel`, they have many sizes and come in opposite pairs, so that the result is nothing
    but rounding error. Otherwise a 16-bit output would hide nearly all that its accumulator did.
    """
    terms = torch.randn(n_lanes, sums.n_terms, generator=generator)
    factors = torch.randn(sums.n_slots, generator=generator)
    if cancel:
        lowest = -8 if sums.slots.dtype == torch.float16 else -20
        terms *= 2.0 ** torch.randint(lowest, 7, (sums.n_terms,), generator=generator)
        shuffled = torch.randperm(sums.n_slots, generator=generator)
        half = sums.n_slots // 2
        first, second, odd_one = shuffled[:half], shuffled[half : 2 * half], shuffled[2 * half :]
        terms[:, second], factors[second] = -terms[:, first], factors[first]
        terms[:, odd_one] = 0
        terms[:, sums.n_slots :] *= 2.0**-16  # a bias has no partner, so keep it small
    return terms.to(sums.slots.dtype), factors.to(sums.slots.dtype)


def _products(terms: Tensor, factors: Tensor | None) -> Tensor:
    products = terms.double()
    if factors is not None:
        products[:, : len(factors)] *= factors.double()
    return products
