"""Inputs that make a sum give away its tree, its accumulator's type and its use of FMA."""

import math
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from .order import Tree, precision
from .sums import Sums

Terms = tuple[int, ...]


class Experiments:
    """Asks many questions in one call: one in each of `lanes`, which must share their order."""

    def __init__(self, sums: Sums, lanes: Tensor) -> None:
        self.sums = sums
        self.lanes = lanes
        self.n_terms = sums.n_terms
        self.dtype = min(sums.slots.dtype, sums.call.output.dtype, key=precision)

        # `huge` swallows the sum of `n_units` units, and the output can count that many.
        self.huge, self.unit = 2.0**100, 1.0
        self.n_units = 2 ** (precision(self.dtype) - (0 if sums.divisor == 1 else 2))
        if torch.float16 in (sums.slots.dtype, sums.call.output.dtype):
            self.huge = 2.0**15
            self.unit = 2.0 ** (math.ceil(math.log2(sums.divisor)) - 24)
            self.n_units = max(1, min(self.n_units, int(self.huge * 2**-25 / self.unit)))

    def find_tree(self) -> Tree | None:
        """None if the answers fit no tree.

        Take a subtree's terms, and one of them as the pivot. The others fall into groups by where
        they join the pivot. Those are subtrees too, and the pivot's path adds them one by one.
        """
        paths: dict[Terms, tuple[int, list[Terms]]] = {}
        pending = {tuple(range(self.n_terms)): 0}  # each subtree's terms, and its pivot
        while pending:
            joins, pending = self._find_joins(pending), {}
            for (terms, pivot), by_size in joins.items():
                paths[terms], n_joined = (pivot, []), 1
                for size, group in sorted(by_size.items()):
                    n_joined += len(group)
                    if size != n_joined:
                        return None
                    paths[terms][1].append(tuple(group))
                    if len(group) > 1:
                        # The first term is usually the deepest. If not, try the other end.
                        was_shallow = len(group) == len(terms) - 1 and pivot == terms[0]
                        pending[tuple(group)] = group[-1 if was_shallow else 0]

        tree: Tree = []
        roots: dict[Terms, int] = {(term,): term for term in range(self.n_terms)}
        for terms, (node, groups) in reversed(paths.items()):
            for subtree in groups:
                tree.append((node, roots[subtree]))
                node = self.n_terms + len(tree) - 1
            roots[terms] = node
        return tree

    def find_types(self, tree: Tree) -> dict[int, torch.dtype]:
        """The type that holds each partial sum but the last.

        Add a large and a small term there, and take the large one away in the next addition.
        """
        term_of, sibling_of = _relatives(tree)
        nodes = range(self.n_terms, 2 * self.n_terms - 2)
        places = [
            [*(term_of[child] for child in tree[node - self.n_terms]), term_of[sibling_of[node]]]
            for node in nodes
        ]
        types = dict.fromkeys(nodes, self.dtype)
        for wider, small in [(torch.float32, 2.0**-2), (torch.float64, 2.0**-20)]:
            if precision(wider) > precision(self.dtype):
                left = self._ask_sparse(places, [2.0**10, small, -(2.0**10)])
                types |= {node: wider for node, rest in zip(nodes, left, strict=True) if rest}
        return types

    def find_fused(self, tree: Tree) -> set[int]:
        """The terms whose products are added without being rounded first.

        Make a product (1 + e)(1 + e), where e * e is lost in rounding, and add -(1 + e) to it.
        """
        term_of, sibling_of = _relatives(tree)
        e = 2.0 ** -(precision(self.dtype) // 2 + 1)
        terms = range(self.sums.n_slots)
        places = [[term, term_of[sibling_of[term]]] for term in terms]
        left = self._ask_sparse(places, [1 + e, -1], factor=1 + e)
        return {term for term, rest in zip(terms, left, strict=True) if rest % e}

    def _find_joins(
        self, pivots: dict[Terms, int]
    ) -> dict[tuple[Terms, int], dict[float, list[int]]]:
        """For each subtree, its other terms by the number of terms under their join with the pivot.

        Make the terms 1, the pivot huge, and the other term its negative. The ones that meet either
        before they cancel are lost, and the result counts the rest. A narrow type cannot count far,
        so the ones are dealt out over several questions.
        """
        hands: list[Terms] = []
        questions: list[tuple[int, int, int]] = []  # a hand of ones, the pivot and the other term
        for terms, pivot in pivots.items():
            for start in range(0, len(terms) if len(terms) > 2 else 0, self.n_units):
                questions += [(len(hands), pivot, term) for term in terms if term != pivot]
                hands.append(terms[start : start + self.n_units])
        ones = torch.zeros(len(hands), self.n_terms, dtype=torch.bool)
        for row, hand in zip(ones, hands, strict=True):
            row[list(hand)] = True
        table = torch.tensor(questions)
        huge = torch.tensor([self.huge, -self.huge])

        def terms_for(some: slice) -> Tensor:
            units = ones[table[some, 0]].float() * self.unit
            return units.scatter_(1, table[some, 1:], huge.expand(len(units), 2))

        outside: dict[int, float] = defaultdict(float)
        for (_, _, term), rest in zip(questions, self._ask(len(table), terms_for), strict=True):
            outside[term] += round(rest / self.unit, 0)
        joins: dict[tuple[Terms, int], dict[float, list[int]]] = {}
        for terms, pivot in pivots.items():
            by_size = joins[terms, pivot] = defaultdict(list)
            for term in terms:
                if term != pivot:
                    by_size[len(terms) - outside[term]].append(term)
        return joins

    def _ask_sparse(
        self, places: list[list[int]], values: list[float], factor: float = 1.0
    ) -> list[float]:
        """Each question has `values` at its own places, and zeros elsewhere."""

        def terms_for(some: slice) -> Tensor:
            at = torch.tensor(places[some])
            terms = torch.zeros(len(at), self.n_terms, dtype=torch.float32)
            return terms.scatter_(1, at, terms.new_tensor(values).expand(at.shape))

        return self._ask(len(places), terms_for, factor)

    def _ask(
        self, n_questions: int, terms_for: Callable[[slice], Tensor], factor: float = 1.0
    ) -> list[float]:
        answers: list[float] = []
        for start in range(0, n_questions, len(self.lanes)):
            terms = terms_for(slice(start, start + len(self.lanes)))
            results = self.sums.run(self.lanes[: len(terms)], terms, factor)
            answers += (results * self.sums.divisor).tolist()
        return answers


def _relatives(tree: Tree) -> tuple[list[int], dict[int, int]]:
    """For each node, one term under it, and the node that it is added to."""
    term_of = list(range(len(tree) + 1))
    for a, _ in tree:
        term_of.append(term_of[a])
    return term_of, dict(tree) | {b: a for a, b in tree}
