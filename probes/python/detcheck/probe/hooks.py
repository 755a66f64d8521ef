"""Shows every tensor that goes into a module or comes out of one, in order of execution."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch


class Port(NamedTuple):
    """One tensor of one call of a module."""

    module: str
    call: int  # from 0 in each step
    slot: str  # "" for its output, "[1]" for the next; ":input", or ":" and a keyword


def _leaves(value: Any, slot: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield slot, value
    elif isinstance(value, tuple | list | Mapping):
        for i, item in enumerate(value.values() if isinstance(value, Mapping) else value):
            yield from _leaves(item, f"{slot}[{i}]" if i else slot)


class Hooks:
    """`see` gets each tensor, while `running` has the modules that have begun and not returned."""

    def __init__(self, see: Callable[[Port, torch.Tensor], None]) -> None:
        self.see = see
        self.running: list[tuple[str, int]] = []
        self.n_calls: Counter[str] = Counter()

    def begin_step(self) -> None:
        self.running.clear()
        self.n_calls.clear()

    def _before(self, path: str, module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        call = self.n_calls[path]
        self.n_calls[path] += 1
        for slot, tensor in _leaves(args, ":input"):
            self.see(Port(path, call, slot), tensor)
        for key, value in kwargs.items():
            if isinstance(value, torch.Tensor | tuple):
                for slot, tensor in _leaves(value, f":{key}"):
                    self.see(Port(path, call, slot), tensor)
        self.running.append((path, call))

    def _after(self, module: Any, args: Any, output: Any) -> None:
        for slot, tensor in _leaves(output, ""):
            self.see(Port(*self.running[-1], slot), tensor)
        self.running.pop()

    @contextmanager
    def on(self, model: torch.nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for path, module in model.named_modules():
                if path:
                    before = partial(self._before, path)
                    stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(self._after))
            yield
