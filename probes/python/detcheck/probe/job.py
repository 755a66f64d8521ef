"""Plays one of the program's jobs to a loaded model, and describes what came of it."""

import hashlib
import json
import math
import os
import random
import struct
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from ..errors import TraceError
from ..tracing import trace
from . import ops, ranks, stream
from .driver import Request, has_generate, run_batch
from .loading import Loaded
from .recorder import Recorder
from .survey import Tap
from .weights import hash_weights
from .widening import dtype_of, pin, widened

Json = dict[str, Any]
Survey = tuple[list[Tap], list[str]]
Player = Callable[[Loaded, Json, Recorder], list[tuple[Request, int]]]

CAPTURE_ALL = 3
COMPILED = (
    "torch.compile hides the model's modules and ops. To tell rounding from a bug, run again with"
    " torch.dtype=fp32, where rounding is thousands of times smaller and a bug is not; to see"
    " inside, vary the other axes without torch.compile"
)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def prompt_ids(loaded: Loaded, request: Json, cut: int | None = None) -> list[int]:
    ids = request["ids"] or loaded.encode(request["given"])
    if not ids:
        raise TraceError("a prompt has no tokens")
    embeddings = getattr(loaded.model, "get_input_embeddings", lambda: None)()
    if max(ids) >= getattr(embeddings, "num_embeddings", math.inf):
        raise TraceError(f"the token {max(ids)} is outside the model's vocabulary")
    return list(ids[:cut])


def _fillers(requests: list[Request], n: int, context: float) -> list[Request]:
    """The first is longer than any prompt, so that those are padded. The others are shorter."""
    chance, ids = random.Random(1), [token for request in requests for token in request.prompt]
    longest = max(len(request.prompt) for request in requests)
    n_tokens = max(request.max_tokens for request in requests)
    lengths = [int(min(longest + 5, context - n_tokens))]
    lengths += chance.choices(range(1, longest + 1), k=n)
    texts = [random.Random(i).choices(ids, k=lengths[i] + n_tokens) for i in range(n)]
    return [Request(-1, text[:-n_tokens], forced=text[-n_tokens:]) for text in texts]


def play_prompts(loaded: Loaded, job: Json, recorder: Recorder) -> list[tuple[Request, int]]:
    """Each request, by pass and by prompt, with the size of its batch."""
    model, batch, n = loaded.model, job["engine"]["batch"], len(job["requests"])
    scores, cut = job["workload"].get("decode_vs_prefill", False), job["workload"].get("length")
    context = getattr(getattr(model, "config", None), "max_position_embeddings", None) or math.inf
    cache = job["torch"].get("cache")
    for earlier in job["earlier"]:
        request = Request(-1, prompt_ids(loaded, earlier), earlier["generate"], eos=loaded.eos())
        run_batch(model, [request], recorder, cache=cache)
    played = []
    for number in range(job["passes"]):
        forces = scores or number == job["passes"] - 1
        requests = [
            Request(number * n + i, prompt_ids(loaded, r, cut), r["generate"], eos=loaded.eos())
            for i, r in enumerate(job["requests"])
        ]
        for request, given in zip(requests, job["requests"], strict=True):
            request.forced = given["forced"] if forces else []
        for first in range(0, n, batch):
            wave = [requests[i] for i in job["order"][first : first + batch]]
            fillers = _fillers(requests, batch - len(wave), context)
            run_batch(model, fillers[:1] + wave + fillers[1:], recorder, scores=scores, cache=cache)
        played += [(request, batch) for request in requests]
    return played


def _number(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


def _describe(loaded: Loaded, request: Request, batch: int, shows_choices: bool) -> Json:
    ids = request.choices if shows_choices else request.output
    described = {
        "prompt_tokens": len(request.prompt),
        "prompt_ids": request.prompt,
        "output_ids": ids,
        "logprobs": [*map(_number, request.logprobs)],
        "margins": [*map(_number, request.margins)],
        "finish": request.finish,
        "batch": batch,
        "tokens_sha256": hashlib.sha256(struct.pack(f"<{len(ids)}i", *ids)).hexdigest(),
        "logits_sha256": request.logits_digest.hexdigest(),
    }
    if tokenizer := loaded.find_tokenizer():
        described["text"] = tokenizer.decode(ids)
        described["pieces"] = [tokenizer.decode([token]) for token in ids]
    return described


def _attention_of(model: torch.nn.Module) -> str | None:
    return getattr(getattr(model, "config", None), "_attn_implementation", None)


def _observe(loaded: Loaded, job: Json, recorder: Recorder, played: list[Any]) -> Json:
    model, settings = loaded.model, job["torch"]
    compiled = (
        torch._dynamo.utils.counters["stats"]["unique_graphs"] if settings.get("compile") else 0
    )
    scores = job["workload"].get("decode_vs_prefill", False)
    return {
        "pid": os.getpid(),
        "steps": len(recorder.steps),
        "steps_digest": _digest([job["order"], recorder.steps]),
        "max_batch": max(batch for _, batch in played),
        "max_prompt": max(len(request.prompt) for request, _ in played),
        "rescored_rows": sum(len(request.output) - 1 for request, _ in played if scores),
        "history": {"requests": len(job["earlier"]), "digest": _digest(job["earlier"])},
        "source": settings.get("load") or settings.get("model"),
        "dtype": stream.DTYPES.get(recorder.dtype, str(recorder.dtype)),
        "attention": _attention_of(model) or settings.get("attention"),
        "cache": next((step.cache for step in recorder.steps if step.cache), None),
        "compiled": compiled > 0,
        "threads": torch.get_num_threads(),
        "device": str(next((p.device for p in model.parameters()), "cpu")),
        "widened": recorder.is_wide,
    }


def _environment(device: str, threads: int) -> Json:
    is_gpu = device.startswith("cuda")
    kernels = f"CUDA {torch.version.cuda}" if is_gpu else torch.backends.cpu.get_cpu_capability()
    return {
        "backend": "torch",
        "device": torch.cuda.get_device_name(device) if is_gpu else device,
        "kernels": f"torch {torch.__version__}, {kernels}",
        "threads": threads,
        "simulated": False,
    }


def _trace(model: torch.nn.Module, request: Request, folder: str) -> str:
    """In one pass over the prompt and the output, as a trainer makes it."""
    tokens = torch.tensor([request.prompt + request.output[:-1]], device=model.device)
    with trace(model, folder), torch.no_grad():
        model(tokens)
    return f"{folder}/0000.safetensors"


def _untested(model: torch.nn.Module, job: Json, requests: list[Request]) -> list[str]:
    """What a pass of this run would seem to speak for, and does not."""
    batch, lengths = job["engine"]["batch"], {len(request.prompt) for request in requests}
    cases = {
        "tensors before the logits, which torch.compile hides": job["torch"].get("compile"),
        "decoding from a cache, since the model has no generate() of transformers": (
            job["workload"].get("decode_vs_prefill") and not has_generate(model)
        ),
        f"padding at batch={batch}, which prompts of one length fill": (
            batch > 1 and len(job["requests"]) % batch == 0 and len(lengths) == 1
        ),
    }
    return [words for words, applies in cases.items() if applies]


def run_job(loaded: Loaded, survey: Survey, job: Json, play: Player = play_prompts) -> Json:
    model, settings = loaded.model, job["torch"]
    is_compiled = settings.get("compile", False)
    traces = job["capture"]["scope"] == CAPTURE_ALL
    if traces and (
        is_compiled or settings.get("pin") or settings.get("widen") or job["engine"]["tp"] > 1
    ):
        raise TraceError("only a plain model on one rank can be traced; use compare: logprobs")
    weights = hash_weights(model) if settings.get("widen") else None  # to explain what is left
    with open(job["recording"], "wb") as file, ExitStack() as stack:
        dtype = loaded.dtype or dtype_of(model)
        recorder = Recorder(file, *(([], []) if is_compiled else survey), dtype, job)
        precision = census = None
        if "threads" in settings:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(settings["threads"])
        if is_compiled and (recorder.is_wide or settings.get("pin")):
            raise TraceError(COMPILED)
        if is_compiled:
            stack.callback(delattr, model, "forward")
            model.forward = torch.compile(model.forward)
        threads = torch.get_num_threads()
        with ExitStack() as modes:
            modes.enter_context(torch.no_grad() if is_compiled else ops.whole_ops())
            if not is_compiled:
                modes.enter_context(recorder.hooks.on(model))
            if recorder.isolation and not is_compiled:
                modes.enter_context(recorder.isolation)
            if recorder.is_wide:
                precision = modes.enter_context(widened(model, dtype))
            elif settings.get("pin"):
                precision = modes.enter_context(pin(*settings["pin"]))
            elif "attention" in settings and not _attention_of(model) and not is_compiled:
                census = modes.enter_context(ops.Census())
            start = time.perf_counter()
            played = play(loaded, job, recorder)
            seconds = time.perf_counter() - start
        recorder.close()
        observed = _observe(loaded, job, recorder, played)
    if recorder.is_wide and precision and precision.narrowed_by:
        raise TraceError(f"{precision.narrowed_by} writes to a tensor that was made before the run")
    observed |= {
        "step_seconds": round(seconds, 6),
        "pin": sorted(precision.used if precision else ()),
    }
    if census:  # the only sign that a `load` function heeded the setting
        logits = [request.logits_digest.hexdigest() for request, _ in played]
        observed["work_digest"] = _digest([sorted(census.names), logits])
    if job["engine"]["tp"] > 1:
        observed["sharded_weights"] = ranks.count_sharded_weights(model)
    shows_choices = job["workload"].get("decode_vs_prefill", False) or play is not play_prompts
    outcome: Json = {
        "requests": [_describe(loaded, *item, shows_choices) for item in played],
        "observed": observed,
        "environment": _environment(observed["device"], observed["threads"]),
        "weights": weights,
    }
    for i, (request, _) in enumerate(played if traces else ()):
        outcome["requests"][i]["trace"] = _trace(model, request, f"{job['recording']}.{i}")
    if untested := _untested(model, job, [request for request, _ in played]):
        outcome["switched_off"] = "; ".join(untested)
    if recorder.is_wide and precision and precision.opaque:
        name, noise = max(precision.opaque.items(), key=lambda item: item[1])
        outcome["opaque"] = {"name": name, "noise": noise}
    if (isolation := recorder.isolation) and not is_compiled:
        calls = job["recording"] + ".calls"
        torch.save({"calls": recorder.calls, "threads": threads}, calls)
        outcome["isolation"] = isolation.describe() | {"calls": calls}
    return outcome


def explain_calls(job: Json) -> Json:
    """For the calls that two replays kept: the op that is to blame, or else how the ops differ."""
    from ..explain import OpCall, contrast, explain

    a, b = (torch.load(path, weights_only=True) for path in job["calls"])
    sides = [OpCall(**call) for call in a["calls"]], [OpCall(**call) for call in b["calls"]]
    labels = tuple(job["labels"])
    return explain(sides, labels, (a["threads"], b["threads"])) or {
        "cause": contrast(sides, labels)
    }
