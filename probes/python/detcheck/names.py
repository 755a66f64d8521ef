"""Name maps: which module's input or output is which tap."""

import re
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from .errors import TraceError
from .recorder import Recorder


@dataclass(frozen=True)
class Fused:
    """A tensor that holds several taps side by side, in the given proportions.

    With `groups`, the pattern repeats that many times along a row, as it does once for each head
    in GPT-NeoX: `Fused({"layers.*.q": 1, "layers.*.k": 1, "layers.*.v": 1}, groups=n_heads)`.
    """

    shares: Mapping[str, int]
    groups: int = 1

    def split(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        unit, rest = divmod(tensor.shape[-1], self.groups * sum(self.shares.values()))
        if rest:
            raise TraceError(f"{tensor.shape[-1]} columns do not divide into {self}")
        widths = [unit * share for share in self.shares.values()]
        parts = tensor.unflatten(-1, (self.groups, -1)).split(widths, -1)
        return [part.flatten(-2) for part in parts]


Names = Mapping[str, str | Fused]

_KEY = re.compile(r"(?P<path>[^:\[\]]*)(?P<input>:input)?(?:\[(?P<index>\d+)\])?")


def hook_modules(
    stack: ExitStack, recorder: Recorder, root: torch.nn.Module, names: Names
) -> list[str]:
    """Records what `names` lists until `stack` closes. Returns the keys that fit no module."""
    modules = dict(root.named_modules(remove_duplicate=False))
    unmatched = []
    for key, target in names.items():
        source = _KEY.fullmatch(key)
        if source is None:
            raise TraceError(f"names: '{key}' should be PATH, PATH[N], PATH:input or PATH:input[N]")
        fused = target if isinstance(target, Fused) else Fused({target: 1})
        if any(tap.count("*") != key.count("*") for tap in fused.shares) or key.count("*") > 1:
            raise TraceError(f"names: '{key}' and its tap must both have one *, or neither")
        path = re.compile(re.escape(source["path"]).replace(r"\*", r"(\d+)"))
        matches = [match for match in map(path.fullmatch, modules) if match]
        if not matches:
            unmatched.append(key)
        for match in matches:
            taps = [tap.replace("*", "".join(match.groups())) for tap in fused.shares]
            hook = _Hook(recorder, key, int(source["index"] or 0), fused, taps)
            if hook.claimed:
                stack.enter_context(hook.attach(modules[match[0]], bool(source["input"])))
    return unmatched


class _Hook:
    def __init__(
        self, recorder: Recorder, key: str, index: int, fused: Fused, taps: list[str]
    ) -> None:
        self.recorder, self.key, self.index, self.fused = recorder, key, index, fused
        self.claimed = {tap: part for part, tap in enumerate(taps) if recorder.claim(tap)}

    def attach(self, module: torch.nn.Module, is_input: bool) -> torch.utils.hooks.RemovableHandle:
        if is_input:
            return module.register_forward_pre_hook(self._on_input, with_kwargs=True)
        return module.register_forward_hook(self._on_output)

    def _on_input(self, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._record([*args, *kwargs.values()])

    def _on_output(self, _: object, __: object, output: Any) -> None:
        self._record(as_list(output))

    def _record(self, values: list[Any]) -> None:
        if self.index >= len(values) or not isinstance(values[self.index], torch.Tensor):
            found = ", ".join(type(value).__name__ for value in values)
            raise TraceError(f"names: '{self.key}' is not a tensor; the module has ({found})")
        parts = self.fused.split(values[self.index])
        for tap, part in self.claimed.items():
            self.recorder.record(tap, parts[part])


def as_list(output: Any) -> list[Any]:
    """What a module returned, be it one value, a tuple or a mapping."""
    if isinstance(output, Mapping):
        return list(output.values())
    return list(output) if isinstance(output, tuple | list) else [output]
