"""The trace format: a safetensors file for each sequence."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import save_file

# From the most precise to the least.
DTYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
FP8_NAMES = {torch.float8_e4m3fn: "fp8_e4m3", torch.float8_e5m2: "fp8_e5m2"}


@dataclass
class Sequence:
    """The tokens that were fed to the model, and the rows that it made of them."""

    tokens: list[int] = field(default_factory=list)
    metadata: dict[str, str] = field(default_factory=dict)
    taps: dict[str, list[tuple[torch.Tensor, torch.Tensor]]] = field(default_factory=dict)
    order: list[str] = field(default_factory=list)  # of execution, of the forward calls' taps

    def note_order(self, taps: Iterable[str]) -> None:
        """Takes the taps of one call. One that earlier calls lacked goes after its predecessor."""
        known, previous = set(self.order), None
        for tap in taps:
            if tap not in known:
                self.order.insert(self.order.index(previous) + 1 if previous else 0, tap)
            previous = tap

    def add(self, tap: str, positions: torch.Tensor, rows: torch.Tensor) -> None:
        """Positions ascend, also from one call to the next."""
        if len(positions):
            self.taps.setdefault(tap, []).append((positions, rows))

    def save(self, path: Path, metadata: dict[str, str]) -> None:
        order = [tap for tap in dict.fromkeys([*self.order, *self.taps]) if tap in self.taps]
        metadata = metadata | {"order": json.dumps(order)}
        tensors = {"tokens": torch.tensor(self.tokens, dtype=torch.int32, device="cpu")}
        while self.taps:  # emptied on the way, so that the rows are not held twice
            tap, pieces = self.taps.popitem()
            positions, tensors[tap] = (torch.cat(part) for part in zip(*pieces, strict=True))
            if len(positions) < len(self.tokens):
                tensors[f"{tap}.positions"] = positions.to(torch.int32)
        partial = path.with_name(path.name + ".partial")
        try:
            partial.touch()
            usual_mode = partial.stat().st_mode  # safetensors lets only the owner read its files
            save_file(tensors, partial, {"detcheck_trace": "1"} | metadata | self.metadata)
            partial.chmod(usual_mode)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def traces_in(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*.safetensors") if re.fullmatch(r"\d{4,}", path.stem)]


def replace_traces(folder: Path, sequences: list[Sequence], metadata: dict[str, str]) -> None:
    for path in traces_in(folder):
        path.unlink()
    for number, sequence in enumerate(sequences):
        sequence.save(folder / f"{number:04}.safetensors", metadata)
