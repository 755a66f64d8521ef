"""Names the aten op that made two runs differ, each run's order of summation, and a repro.

Needs only torch. docs/summation.md has the method and its limits.
"""

from typing import Any

import torch

from .blame import find_blame
from .calls import OpCall, dtype_name, thread_count
from .recover import recover_order
from .repro import write_repro
from .wording import describe

__all__ = ["OpCall", "contrast", "explain"]

MOST_LISTED = 4


def explain(
    sides: tuple[list[OpCall], list[OpCall]], labels: tuple[str, str], threads: tuple[int, int]
) -> dict[str, Any] | None:
    """The first op of `sides[0]` that rounds the same sum differently from its twin in `sides[1]`.

    Each side lists the ops of one run, which had `threads[i]` threads and is called `labels[i]`.
    Returns None if no op is to blame. An order or a repro that could not be verified is None.
    """
    with torch.inference_mode():
        blame = find_blame(sides)
        if blame is None:
            return None
        orders = []
        for element, n_threads in zip(blame, threads, strict=True):
            with thread_count(n_threads):
                order = recover_order(element)
            orders.append(describe(order) if order else None)
        call = blame[0].call
        return {
            "op": call.name,
            "shapes": [element.call.shapes for element in blame],
            "dtype": dtype_name(call.output.dtype),
            "orders": orders,
            "repro": write_repro(blame, labels, threads),
        }


def contrast(sides: tuple[list[OpCall], list[OpCall]], labels: tuple[str, str]) -> str | None:
    """Names the ops that only one side has, as eager attention does against a fused one."""
    clauses = []
    for own, other, label in zip(sides, reversed(sides), labels, strict=True):
        shared = {call.name for call in other}
        shapes: dict[str, list[list[int]]] = {}
        for call in own:
            if call.name not in shared:
                shapes.setdefault(call.name, call.shapes)
        listed = [f"{name} on {shapes[name]}" for name in shapes][:MOST_LISTED]
        listed += [f"and {len(shapes) - len(listed)} more"] * (len(shapes) > len(listed))
        clauses += [f"only {label} calls {', '.join(listed)}"] * bool(listed)
    return "; ".join(clauses) or None
