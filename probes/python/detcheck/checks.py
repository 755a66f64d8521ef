"""Checks a model that this process has already: the `detcheck` command asks, and we run it."""

import json
import select
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from .calls import Calls
from .errors import TraceError
from .probe.job import Json, Player, Survey, explain_calls, play_prompts, prompt_ids, run_job
from .probe.loading import Loaded
from .probe.survey import survey
from .probe.worker import serve
from .program import find_program

TORCH_AXES = "attention", "cache", "compile", "threads"


@dataclass(frozen=True)
class Finding:
    """The gravest difference of a check. `finding["class"]` reads any field of result.json's."""

    classification: str  # "reordering", "bug", "sampling" or "unknown"
    module: str | None  # whose code made the first tensor that differs
    tensor: str | None
    position: int | None
    pins: list[str]  # for `detcheck.pin`, if a run confirmed them
    report: Path
    text: str = field(repr=False)  # all that the command printed
    fields: Json = field(repr=False)

    def __getitem__(self, key: str) -> Any:
        return self.fields[key]

    def __str__(self) -> str:
        return self.text


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    were_training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in were_training:
            module.training = True


def _answerer(loaded: Loaded, play: Player) -> Callable[[Json], Json]:
    model, surveys = loaded.model, dict[str | None, Survey]()

    def answer(job: Json) -> Json:
        if "calls" in job:
            return explain_calls(job)
        attention = job["torch"].get("attention")
        with ExitStack() as stack:
            if attention and not hasattr(model, "set_attn_implementation"):
                raise TraceError("only a model of transformers can be told which attention to use")
            if attention:
                stack.callback(model.set_attn_implementation, model.config._attn_implementation)
                model.set_attn_implementation(attention)
            if attention not in surveys:
                with _evaluating(model):
                    surveys[attention] = survey(model, prompt_ids(loaded, job["requests"][0]))
            return run_job(loaded, surveys[attention], job, play)

    return answer


def run_as_host(scenario: Json, answer: Callable[[Json], Json], folder: Path) -> tuple[int, str]:
    """The command's exit status, and what it printed."""
    with tempfile.TemporaryDirectory() as scratch, socket.socket(socket.AF_UNIX) as listener:
        host, path, out, err = (Path(scratch, n) for n in ("host", "scenario.yaml", "out", "err"))
        listener.bind(str(host))
        listener.listen()
        scenario["torch"]["host"] = str(host)
        path.write_text(json.dumps(scenario, ensure_ascii=False), encoding="utf-8")
        command = [str(find_program()), "run", str(path), "--out", str(folder)]
        with out.open("wb") as stdout, err.open("wb") as stderr, ExitStack() as stack:
            process = stack.enter_context(subprocess.Popen(command, stdout=stdout, stderr=stderr))
            stack.callback(process.terminate)
            while process.poll() is None:
                if select.select([listener], [], [], 0.05)[0]:
                    connection = listener.accept()[0]
                    with suppress(ConnectionError), connection, connection.makefile("rb") as jobs:
                        serve(jobs, connection.makefile("wb", buffering=0), answer)
        shown = [out] if process.returncode in (0, 1) else [out, err]
        return process.returncode, "".join(file.read_text(encoding="utf-8") for file in shown)


def _check(loaded: Loaded, scenario: Json, play: Player, out: str | Path | None) -> Finding | None:
    folder = Path(out or tempfile.mkdtemp(prefix="detcheck-")).absolute()
    status, text = run_as_host(scenario, _answerer(loaded, play), folder)
    if status not in (0, 1):
        raise TraceError(f"the check could not be made\n{text.strip()}")
    if status == 0:
        if not out:
            shutil.rmtree(folder)
        return None
    findings = json.loads((folder / "result.json").read_bytes())["findings"]
    first = min(findings, key=lambda f: (f["class"] != "bug", f["class"] == "reordering"))
    return Finding(
        first["class"],
        first.get("module"),
        first.get("tensor"),
        first.get("position"),
        (first.get("fix") or {}).get("pin") or [],
        folder / "report.html",
        text.strip(),
        first,
    )


def compare(
    model: torch.nn.Module,
    run_a: Callable[..., Any],
    run_b: Callable[..., Any],
    *,
    out: str | Path | None = None,
) -> Finding | None:
    """Compares what the model computes for the same tokens under two functions. None if identical.

    Args:
        run_a, run_b: functions that call the model or its `generate`, with no argument or with the
            model as their only one. Each is called several times, without gradients.
        out: the folder for the report. By default a finding gets a new temporary one.

    Raises:
        TraceError: if the check could not be made.
    """
    calls = Calls(model, {"run_a": run_a, "run_b": run_b})
    scenario = {
        "name": type(model).__name__,
        "torch": {"load": "run_a", "calls": True},
        "prompts": calls.prompts(),
        "vary": {"torch.load": ["run_a", "run_b"]},
        "diagnose": {"shrink": False, "threshold": False},
    }
    finding = _check(Loaded(model), scenario, calls.play, out)
    if not finding and (position := calls.where_tokens_part()) is not None:
        raise TraceError(
            f"the model gives both functions the same logits, yet they feed it different tokens at"
            f" position {position}: they differ in how they choose"
        )
    return finding


def assert_reproducible(
    model: torch.nn.Module,
    prompts: Iterable[str | Iterable[int] | list[Json]],
    *,
    tokenizer: Any = None,
    max_tokens: int = 8,
    allow_rounding: bool = False,
    out: str | Path | None = None,
    **axes: Any,
) -> None:
    """Fails unless the model gives the same logits for the prompts under every variation.

    Args:
        prompts: lists of token ids, texts, or chats as lists of messages.
        tokenizer: for text. By default, the one saved with a model of transformers.
        allow_rounding: fail only on what is not proved to be rounding.
        out: the folder for the report. By default a failure gets a new temporary one.
        axes: as under a scenario's `vary`, such as `batch=[1, 4]`, which is the default, or
            `decode_vs_prefill=True`. Leave out `torch.`, as in `attention=["eager", "sdpa"]`.

    Raises:
        AssertionError: with the finding and the path of its report.
        TraceError: if the check could not be made.
    """
    __tracebackhide__ = True
    for name in ("dtype", "device", "restarts", "tp"):
        if name in axes:
            raise TraceError(f"{name} needs a model that is loaded afresh: write a scenario")
    vary = {f"torch.{key}" if key in TORCH_AXES else key: value for key, value in axes.items()}
    scenario = {
        "name": type(model).__name__,
        "torch": {"load": type(model).__name__},
        "prompts": [*map(_prompt, [prompts] if isinstance(prompts, str) else prompts)],
        "generate": {"max_tokens": max_tokens},
        "vary": vary or {"batch": [1, 4]},
        "compare": {"allow_rounding": allow_rounding},
        "diagnose": {"shrink": False},
    }
    has_text = any("ids" not in prompt for prompt in scenario["prompts"])
    loaded = Loaded(model, tokenizer, getattr(model, "name_or_path", "") if has_text else "")
    with _evaluating(model):
        finding = _check(loaded, scenario, play_prompts, out)
    if finding:
        raise AssertionError(f"the model is not reproducible\n{finding}")


def _prompt(given: Any) -> Json:
    if isinstance(given, str):
        return {"text": given}
    items = list(given)
    is_chat = any(isinstance(item, dict) for item in items)
    return {"messages": items} if is_chat else {"ids": [*map(int, items)]}
