"""The probe of one rank. The first takes the orders, and tells the others at each step."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import TraceError
from ..explain import OpCall, contrast, explain
from ..explain.calls import dtype_name
from ..patching import Function, around_for_good
from ..probe import ops
from .engine import Engine, Span
from .orders import Order, answer_in_background
from .session import Session


class Probe:
    def __init__(self, engine: Engine, folder: Path) -> None:
        self.engine, self.folder = engine, folder
        self.ordered: tuple[Order, Session] | None = None  # on the first rank
        self.session: Session | None = None  # of the step under way
        if engine.ranks.own == 0:
            answer_in_background(folder, self._answer)

    @classmethod
    def attached(cls, engine: Engine, folder: Path, hooks: list[tuple[Any, Function]]) -> "Probe":
        """Puts each hook around its owner's method of the same name: all of them, or none."""
        for owner, hook in hooks:
            getattr(owner, hook.__name__)
        probe = cls(engine, folder)
        for owner, hook in hooks:
            around_for_good(owner, hook.__name__, hook)
        if engine.is_eager:
            around_for_good(engine.model, "forward", probe.run)
        return probe

    def _answer(self, order: Order) -> dict[str, Any]:
        if self.engine.refusal:
            raise TraceError(f"the probe cannot follow {self.engine.refusal}")
        if order["do"] == "explain":
            return self._explain(order)
        session = self.ordered[1] if self.ordered else None
        if session and order["do"] != "mark":
            self.ordered = None
            session.close()
        if order["do"] == "begin":
            self.ordered = order, Session(self.engine, order, self.folder)
            return {"engine": self.engine.name, "eager": self.engine.is_eager}
        if not session:
            raise TraceError("no recording has begun")
        return session.count() if order["do"] == "mark" else session.describe()

    def _explain(self, order: Order) -> dict[str, Any]:
        steps, threads = [], []
        for name, number in map(str.split, order.all("step")):
            saved = torch.load((self.folder / name).with_suffix(".calls"), weights_only=True)
            steps.append(saved["steps"][int(number)])
            threads.append(saved["threads"])
        a, b = ([OpCall(**call) for call in step["calls"]] for step in steps)
        labels = order.all("label")[0], order.all("label")[1]
        if blamed := explain((a, b), labels, (threads[0], threads[1])):
            return blamed
        kernels = [step["kernels"] for step in steps]
        if name := next((name for name in kernels[0] if name in kernels[1]), ""):
            shapes = [own[name] for own in kernels]
            return {"op": name, "shapes": shapes, "dtype": dtype_name(self.engine.dtype)}
        alone = [
            f"only {label} calls {name} on {shapes}"
            for label, own in zip(labels, kernels, strict=True)
            for name, shapes in own.items()
        ]
        return {"cause": "; ".join(filter(None, [*alone, contrast((a, b), labels)])) or None}

    def begin_step(self, spans: Callable[[], list[Span]], n_padded: int) -> None:
        """Ranks switch together, since a session makes collectives of its own."""
        order, session = self.ordered or (None, None)
        order = self.engine.ranks.share(order)[0]
        if order and not session:
            is_same = self.session and self.session.id == order["id"]
            session = self.session if is_same else Session(self.engine, order, self.folder)
        self.session = session
        if session:
            session.begin_step(spans, n_padded)

    def run(self, method: Function, *args: Any, **kwargs: Any) -> Any:
        """Around the model's forward pass."""
        if self.session:
            return self.session.run(method, *args, **kwargs)
        return method(*args, **kwargs)

    def see_logits(self, logits: Tensor) -> Tensor:
        """Returns them in a dtype that the sampler takes."""
        if not self.session:
            return logits
        self.session.see_logits(logits)
        return ops.map_floats(lambda x: x.float() if x.dtype == torch.float64 else x, logits)

    def end_step(self, tokens: Callable[[], Tensor]) -> None:
        if self.session:
            self.session.end_step(tokens)
