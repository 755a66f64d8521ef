"""Notices an fp8 KV cache, which no tap shows if attention rounds its operands itself."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .files import FP8_NAMES
from .patching import Function


class Fp8Watch(TorchFunctionMode):  # type: ignore[misc]
    """While it is entered, adds each fp8 type that a torch function takes or gives to `seen`."""

    def __init__(self, seen: set[torch.dtype]) -> None:
        super().__init__()
        self.seen = seen

    def __torch_function__(
        self, function: Function, _: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        for value in (*args, result):
            if isinstance(value, torch.Tensor) and value.dtype in FP8_NAMES:
                self.seen.add(value.dtype)
        return result
