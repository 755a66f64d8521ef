"""Judges a trace against a model of transformers, whatever its architecture.

The model runs on the trace's tokens, and is steered: each tap is compared with the trace's rows and
then overwritten by them. So every tap is judged from the trace's own inputs, and no error is handed
on. That is done twice. In fp64 it gives what those inputs mean, and in the trace's dtype, with
eager attention, it shows how much rounding adds to each tap.
"""

import re
from contextlib import ExitStack
from typing import Any

import torch
from safetensors import safe_open

from . import decoder
from .errors import TraceError
from .probe import loading, ops, stream
from .probe.widening import widened
from .recorder import Recorder

TIMES_OWN_ERROR = 4
LEAST_BOUND = {"bf16": 2.0**-5, "fp16": 2.0**-8, "fp32": 2.0**-15}  # a long sum in one chain fits


class _Steering(Recorder):
    def __init__(self, trace: dict[str, torch.Tensor]) -> None:
        super().__init__(["*"])
        self.trace = trace
        self.rows: dict[str, torch.Tensor] = {}  # as the model computed them, in order of execution

    def positions(self, tap: str) -> torch.Tensor:
        given = self.trace.get(f"{tap}.positions")
        return torch.arange(len(self.trace["tokens"])) if given is None else given.long()

    def record(self, tap: str, tensor: torch.Tensor) -> None:
        if tap not in self.trace:
            return
        with ops.unseen():
            theirs, positions = self.trace[tap], self.positions(tap).to(tensor.device)
            if tensor.numel() != len(self.trace["tokens"]) * theirs.shape[1]:
                raise TraceError(f"it is not of this model: its {tap} is {theirs.shape[1]} wide")
            rows = tensor.reshape(-1, theirs.shape[1])
            self.rows[tap] = rows[positions].cpu()
            tensor.copy_(rows.index_copy(0, positions, theirs.to(rows)).view_as(tensor))


def _steer(model: Any, trace: dict[str, torch.Tensor], is_wide: bool) -> _Steering:
    steering = _Steering(trace)
    with ExitStack() as stack:
        decoder.attach(stack, steering, model)
        stack.enter_context(widened(model) if is_wide else torch.no_grad())
        model(trace["tokens"].long()[None].to(model.device), use_cache=False)
    return steering


def _errors(rows: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """Of each row, over its size or, if that is larger, that of the median row."""
    gaps = (rows.double() - exact).where(rows != exact, 0).nan_to_num(1e300).norm(dim=1)
    sizes = exact.where(exact > stream.MASKED, 0).nan_to_num(0, 0, 0).norm(dim=1)
    return (gaps / sizes.clamp(min=max(float(sizes.median()), 1e-30))).clamp(max=1e30)


def _read(path: str) -> dict[str, torch.Tensor]:
    with safe_open(path, "pt") as file:
        if "8" in (file.metadata() or {}).get("kv_dtype", ""):
            raise TraceError("an fp8 cache can be checked only for the built-in engine's families")
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def judge_trace(job: dict[str, Any]) -> dict[str, Any]:
    """The taps that were judged and found sound, and the first that is not."""
    trace = _read(job["trace"])
    model: Any = loading.load(job["torch"] | {"attention": "eager"}).model
    if int(trace["tokens"].max()) >= model.get_input_embeddings().num_embeddings:
        raise TraceError("it is not of this model: a token lies outside the vocabulary")
    exact, usual = _steer(model, trace, True), _steer(model, trace, False)
    has_experts = any(re.search("expert|router|moe", name) for name, _ in model.named_modules())
    may_reroute = has_experts and not any(tap.endswith("router_experts") for tap in exact.rows)
    verdict: dict[str, Any] = {"family": model.config.model_type, "sound": [], "worst": 0.0}

    for tap, truth in exact.rows.items():
        theirs, own = trace[tap], usual.rows[tap]
        if not truth.is_floating_point():
            continue
        counts = torch.ones(len(truth), dtype=torch.bool)
        choice = tap.removesuffix("weights") + "experts"
        if tap.endswith("router_weights") and choice in exact.rows:  # a near tie may go either way
            chosen = (rows.sort().values for rows in (trace[choice], usual.rows[choice]))
            counts = torch.stack([*chosen]).eq(exact.rows[choice].sort().values).all(2).all(0)
            theirs, own, truth = (rows.sort().values for rows in (theirs, own, truth))
        noise = _errors(own, truth) * counts
        own_error = float(noise.median() if may_reroute else noise.max())
        bound = max(TIMES_OWN_ERROR * own_error, LEAST_BOUND[job["torch"]["dtype"]])
        errors = _errors(theirs, truth) * counts
        (outside,) = torch.where(errors > bound)
        if not len(outside) and counts.any() and bound < 1:
            verdict["sound"].append(tap)
            verdict["worst"] = max(verdict["worst"], float(errors.max()) / bound)
        elif len(outside) > (len(errors) // 2 if may_reroute else 0):
            position, error = int(exact.positions(tap)[outside[0]]), float(errors[outside[0]])
            violation = {"tensor": tap, "position": position, "error": error, "bound": bound}
            verdict.setdefault("violation", violation)
    return verdict
