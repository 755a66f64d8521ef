"""The gap between a sampler's and a trainer's logprobs, measured by the `detcheck` command."""

import json
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .errors import TraceError
from .program import find_program


class Mismatch(Mapping[str, float]):
    """The statistics by name, ready for a logger: `stats["k3"]`, or `stats.k3`.

    Attributes:
        passed: there is no difference, or every limit holds.
        patterns: what the gap looks like, as result.json lists it.
        report: the path of the HTML report, if `out` was given.
    """

    def __init__(self, result: dict[str, Any], text: str, report: Path | None) -> None:
        gap = result["mismatch"]
        self._values = {
            name: float(value) if isinstance(value, str) else value
            for name, value in gap.items()
            if type(value) in (int, float) or value in ("nan", "inf", "-inf")
        }
        self._text = text
        self.passed: bool = result["exit_status"] == 0
        self.patterns: list[dict[str, Any]] = gap["patterns"]
        self.report = report

    def __getitem__(self, name: str) -> float:
        return self._values[name]

    def __getattr__(self, name: str) -> float:
        if name.startswith("_") or name not in self._values:
            raise AttributeError(name)
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Mismatch({self._values})"

    def __str__(self) -> str:
        return self._text


def _rows(values: Any) -> list[Any]:
    """One sequence is a batch of one. A tensor leaves its device in one copy."""
    values = values.detach().cpu() if hasattr(values, "detach") else values
    is_flat = len(values) > 0 and not getattr(values[0], "ndim", hasattr(values[0], "__len__"))
    return [values] if is_flat else list(values)


def mismatch(
    rollout_logprobs: Any,
    trainer_logprobs: Any,
    mask: Any = None,
    *,
    limits: Mapping[str, float] | None = None,
    tokens: Any = None,
    dtype: str | None = None,
    out: str | Path | None = None,
) -> Mismatch:
    """Measures the gap between two sets of logprobs for the same sampled tokens.

    Args:
        rollout_logprobs, trainer_logprobs: tensors or arrays of `[sequences, tokens]`, one
            sequence, or lists of sequences of any lengths.
        mask: 1 for each token that counts, and 0 for prompts and padding. By default all count.
        limits: such as `{"k3": 1e-3}`. They decide `passed`; without any, every difference fails.
        tokens: the ids of each sequence, ending where its logprobs end. With them the report shows
            the worst tokens, and with their prompts it gets a scenario.
        dtype: "bf16", "fp16" or "fp32": the less precise of those that the two sides compute in.
        out: the folder for the report. By default none is kept.

    Raises:
        TraceError: if the shapes do not fit, or no token counts.
    """
    given = {
        "rollout_logprobs": rollout_logprobs,
        "trainer_logprobs": trainer_logprobs,
        "mask": mask,
        "tokens": tokens,
    }
    columns = {name: _rows(values) for name, values in given.items() if values is not None}
    if len({len(rows) for rows in columns.values()}) > 1:
        sizes = ", ".join(f"{name} has {len(rows)}" for name, rows in columns.items())
        raise TraceError(f"the numbers of sequences differ: {sizes}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(out or scratch).absolute()
        with Path(scratch, "tensors").open("w") as file:
            for row in zip(*columns.values(), strict=True):
                fields = dict(zip(columns, row, strict=True))
                print(json.dumps(fields, default=lambda values: values.tolist()), file=file)
        command = [str(find_program()), "mismatch", "tensors", "--out", str(folder)]
        command += [f"--limit={name}={value}" for name, value in (limits or {}).items()]
        command += [f"--dtype={dtype}"] * bool(dtype)
        done = subprocess.run(command, cwd=scratch, capture_output=True, encoding="utf-8")
        if done.returncode not in (0, 1):
            raise TraceError(done.stderr.strip().removeprefix("detcheck: "))
        result = json.loads((folder / "result.json").read_bytes())
    lines = done.stdout.strip().splitlines()
    kept = [line for line in lines if out or not line.lstrip().startswith(("report ", "next "))]
    return Mismatch(result, "\n".join(kept), folder / "report.html" if out else None)
