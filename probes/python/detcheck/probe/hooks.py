"""Shows every tensor that goes into a module or comes out of one, in order of execution.

This runs a thousand times a step, so it wraps each module's call: PyTorch's own hooks would send
every call down a path that costs more than all the rest.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ..patching import Function, Patch, Patches

# One tensor of one call of a module: the module's path; the call, from 0 in each step; and "" for
# its output or "[1]" for the next, and ":input", or ":" and a keyword, for an input.
Port = tuple[str, int, str]

SEQUENCES = tuple, list
KEYWORD_VALUES = Tensor, tuple  # a list or a mapping there is a cache, as a rule


class Hooks:
    """`see` gets each tensor, while `running` has the modules that have begun and not returned."""

    def __init__(self, see: Callable[[Port, Tensor], None]) -> None:
        self.see = see
        self.running: list[str] = []
        self.n_calls: dict[str, int] = {}

    def begin_step(self) -> None:
        self.running.clear()
        self.n_calls.clear()

    def _show(self, path: str, call: int, slot: str, value: Any) -> None:
        if isinstance(value, Tensor):
            self.see((path, call, slot), value)
        elif isinstance(value, SEQUENCES):
            for i, item in enumerate(value):
                self._show(path, call, f"{slot}[{i}]" if i else slot, item)
        elif value is not None and isinstance(value, Mapping):
            self._show(path, call, slot, list(value.values()))

    def _wrap(self, path: str, method: Function, shows_inputs: bool) -> Function:
        see, show, running, n_calls = self.see, self._show, self.running, self.n_calls

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            call = n_calls.get(path, 0)
            n_calls[path] = call + 1
            if shows_inputs:
                if len(args) == 1 and type(args[0]) is Tensor:
                    see((path, call, ":input"), args[0])
                else:
                    show(path, call, ":input", args)
                for key, value in kwargs.items():
                    if isinstance(value, KEYWORD_VALUES):
                        show(path, call, f":{key}", value)
            running.append(path)
            try:
                output = method(*args, **kwargs)
                if type(output) is Tensor:
                    see((path, call, ""), output)
                else:
                    show(path, call, "", output)
                return output
            finally:
                running.pop()

        return wrapped

    def patches(
        self, modules: Mapping[str, torch.nn.Module], ports: Collection[Port] | None = None
    ) -> list[Patch]:
        """With `ports`, it leaves out modules, and their inputs, that have none of those."""
        paths = modules if ports is None else {path for path, _, _ in ports}
        inputs = modules if ports is None else {path for path, _, slot in ports if ":" in slot}
        return [
            (module, "_call_impl", self._wrap(path, module._call_impl, path in inputs))
            for path, module in modules.items()
            if path in paths
        ]

    def on(self, model: torch.nn.Module) -> AbstractContextManager[None]:
        modules = {path: module for path, module in model.named_modules() if path}
        return Patches(self.patches(modules))
