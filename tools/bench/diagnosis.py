"""Times a diagnosis against the pair of runs that called for it."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from timing import summary

SCENARIO = {
    "engine": {"numerics": "tuned", "backend": "cpu", "dtype": "bf16"},
    "prompts": ["What is deep learning?"],
    "generate": {"max_tokens": 48, "ignore_eos": True},
    "vary": {"batch": [1, 4]},
    "expect": "diverged",
}
MODELS = ["builtin:tiny-llama", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]


def run_and_time_workers(command: list[str]) -> float:
    """The CPU seconds of its children, which /proc has until the process itself is reaped."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


def check(detcheck: str, scenario: dict[str, Any], threads: int | None) -> Any:
    """The result, with the "cpu_seconds" of its workers."""
    sets = ["--set", f"engine.threads={threads}"] if threads else []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "s.yaml")
        path.write_text(json.dumps(scenario))
        seconds = run_and_time_workers([detcheck, "run", str(path), "--out", folder, *sets])
        return json.loads(Path(folder, "result.json").read_text()) | {"cpu_seconds": seconds}


def run_round(detcheck: str, model: str, threads: int | None) -> tuple[Any, Any, float]:
    """The results without and with a diagnosis, and its cost in pairs by CPU time."""
    plain = SCENARIO | {"model": model, "diagnose": False}
    steps = {"threshold": False, "shrink": False, "budget": 3600}
    located = check(detcheck, plain, threads)
    diagnosed = check(detcheck, plain | {"diagnose": steps}, threads)

    # A control repeats the baseline, so the two orders make three pairs between them.
    mirrored = check(detcheck, plain | {"vary": {"batch": [4, 1]}}, threads)
    cpu_of_pair = (located["cpu_seconds"] + mirrored["cpu_seconds"]) / 3
    return located, diagnosed, (diagnosed["cpu_seconds"] - located["cpu_seconds"]) / cpu_of_pair


def measure(detcheck: str, model: str, rounds: int, threads: int | None) -> str:
    (located, *_), results, cpu_ratios = zip(
        *(run_round(detcheck, model, threads) for _ in range(rounds)), strict=True
    )
    extra_runs = located["launches"] - len(located["runs"]) - len(located["controls"])
    pairs = [sum(run["seconds"] for run in result["runs"]) for result in results]
    ratios = [r["diagnosis"]["seconds"] / pair for r, pair in zip(results, pairs, strict=True)]
    finding, matmul = results[0]["findings"][0], results[0]["audit"]["elements"]["matmul"]
    cells = [
        model,
        f"{statistics.median(pairs):.2f} s",
        f"{extra_runs}, to {located['findings'][0]['tensor']}",
        summary(ratios, 1),
        summary(cpu_ratios, 1),
        str(results[0]["workers"]),
        f"{matmul['judged'] / matmul['computed']:.0%}",
        ", ".join(finding["fix"]["pin"]),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detcheck", help="the path of the program")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, help="with 1, no CPU time goes into waiting")
    parser.add_argument("--model", action="append", help="in place of the usual three")
    args = parser.parse_args()
    print("| Model | The pair | Runs to locate | Audit and fix, in pairs | By CPU time ", end="")
    print("| Workers | Matmul judged | Pins |")
    print("|---|---|---|---|---|---|---|---|")
    for model in args.model or MODELS:
        print(measure(args.detcheck, model, args.rounds, args.threads), flush=True)


if __name__ == "__main__":
    main()
