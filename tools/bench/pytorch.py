"""What the `torch` target costs on SmolLM2-135M in bf16: recording, a diagnosis, and memory.

Times are ratios to plain runs of the same model, in CPU time on one thread. Memory is what the
largest process adds to an idle interpreter, over the size of the weights. This process answers the
program's jobs as the probe's worker does, so that it can time each.
"""

import argparse
import json
import os
import random
import resource
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from timing import MODEL, fetch, summary

sys.path.insert(0, str(Path(__file__).parents[2] / "probes/python"))
from detcheck.checks import run_as_host
from detcheck.probe import loading
from detcheck.probe.job import Json, run_job
from detcheck.probe.processes import in_children
from detcheck.probe.worker import Worker

NEW_TOKENS = 32


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def children_megabytes() -> float:
    """The most that any child so far had resident."""
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6


def generate(model: Any, ids: list[int], n_tokens: int) -> None:
    options = {"min_new_tokens": n_tokens, "max_new_tokens": n_tokens, "do_sample": False}
    model.generate(torch.tensor([ids]), attention_mask=torch.ones(1, len(ids)).long(), **options)


def kind_of(job: Json) -> str:
    if "calls" in job or job["ops"] or job["focus"]["tap"] >= 0 or job["capture"]["scope"]:
        return "replays"
    return "fp64" if job["torch"].get("widen") else "pinned" if job["torch"].get("pin") else "plain"


def diagnose(worker: Worker, scenario: Json) -> list[tuple[Json, float]]:
    """Each job of a check, with its seconds. The first two are the pair that diverged."""
    jobs = []

    def answer(job: Json) -> Json:
        if "requests" in job:
            worker.survey(job)
        start = children_seconds()
        outcome = worker.answer(job)
        jobs.append((job, children_seconds() - start))
        return outcome

    with tempfile.TemporaryDirectory() as folder:
        _, said = run_as_host(scenario, answer, Path(folder))
        (finding,) = json.loads(Path(folder, "result.json").read_text())["findings"]
    if finding["class"] != "reordering" or not finding["fix"] or not finding["repro"]["verified"]:
        raise SystemExit(f"the diagnosis is not complete:\n{said}")
    return jobs


def recording_ratios(worker: Worker, job: Json, rounds: int) -> list[float]:
    """Of a recorded run to `generate` alone, in turns."""
    loaded, request = loading.load(job["torch"]), job["requests"][0]
    generate(loaded.model, request["ids"], 2)  # to warm up
    ratios = []
    for _ in range(rounds):
        start = time.process_time()
        generate(loaded.model, request["ids"], request["generate"]["max_tokens"])
        middle = time.process_time()
        with tempfile.NamedTemporaryFile() as file:
            run_job(loaded, worker.survey(job), job | {"recording": file.name})
        ratios.append((time.process_time() - middle) / (middle - start))
    return ratios


def measure(settings: Json, length: int, rounds: int, _: int) -> str:
    ids = random.Random(1).choices(range(1000, 20000), k=length)
    scenario = {
        "torch": dict(settings),
        "prompts": [{"ids": ids}],
        "generate": {"max_tokens": NEW_TOKENS, "ignore_eos": True},
        "vary": {"batch": [1, 4]},
        "diagnose": {"budget": 100000},
    }
    in_children(lambda _: None)
    idle = children_megabytes()
    weights = Path(settings["model"], "model.safetensors").stat().st_size / 1e6
    worker = Worker()
    jobs = diagnose(worker, scenario)
    peak = children_megabytes() - idle
    ratios = in_children(lambda _: recording_ratios(worker, jobs[0][0], rounds))[0]

    pair, parts = jobs[0][1] + jobs[1][1], defaultdict[str, float](float)
    for job, seconds in jobs[2:]:
        parts[kind_of(job)] += seconds / pair
    cells = [
        f"{len(ids)} + {NEW_TOKENS}",
        summary(ratios, 2),
        f"{pair:.1f} s",
        f"{sum(parts.values()):.1f}: " + ", ".join(f"{kind} {n:.1f}" for kind, n in parts.items()),
        f"{peak / weights:.2f} ({peak:.0f} MB)",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detcheck", help="the path of the program")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--lengths", type=int, nargs="+", default=[16, 448], help="of the prompt")
    args = parser.parse_args()
    os.environ["DETCHECK"] = args.detcheck
    torch.set_num_threads(1)
    settings = {"model": fetch(MODEL), "dtype": "bf16", "device": "cpu"}
    loading.import_ahead(settings)
    print("| Tokens | Recording | The pair | Diagnosis, in pairs | Memory |")
    print("|---|---|---|---|---|", flush=True)
    for length in args.lengths:  # each in a process of its own, which has had no larger child
        print(in_children(partial(measure, settings, length, args.rounds))[0], flush=True)


if __name__ == "__main__":
    main()
