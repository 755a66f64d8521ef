"""What invariance, recording, ranks and size cost in detcheck's own engine."""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from timing import MODEL, WORKLOADS, fetch, measure, ratio, start_detcheck

PAIRS = {
    "`invariant` against `tuned`": ("numerics=invariant", "numerics=tuned"),
    "recorder on against off": ("record=on", "record=off"),
    "8 ranks against 1": ("tp=8", "tp=1"),
}


def print_pairs(build: Path, folder: str, rounds: int) -> None:
    print(
        f"| Time, as a ratio | {' | '.join(work.name for work in WORKLOADS)} |\n|---|---|---|---|"
    )
    command = [str(build / "bench-engine"), folder, "backend=cpu", "threads=2"]
    for name, settings in PAIRS.items():
        timers = [start_detcheck([*command, setting])[1] for setting in settings]
        costs = [ratio(*reversed(measure(timers, work, rounds))) for work in WORKLOADS]
        print(f"| {name} | {' | '.join(f'{cost:.2f}' for cost in costs)} |", flush=True)


def proportional_size(pid: int) -> int:
    """Of a process and its descendants, in bytes; 0 for one that has just ended."""
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:
        return 0
    own = sum(int(line.split()[1]) << 10 for line in lines if line.startswith("Pss:"))
    return own + sum(proportional_size(int(child)) for child in children)


@dataclass
class Check:
    seconds: float
    peak_bytes: int
    result: Any


def check(build: Path, scenario: dict[str, Any]) -> Check:
    with tempfile.TemporaryDirectory() as out:
        path = Path(out, "s.yaml")
        path.write_text(json.dumps(scenario | {"engine": {"backend": "cpu", "threads": 2}}))
        start, peak = time.perf_counter(), 0
        process = subprocess.Popen(
            [build / "detcheck", "run", path, "--out", out], stdout=subprocess.DEVNULL
        )
        while process.poll() is None:
            peak = max(peak, proportional_size(process.pid))
            time.sleep(0.02)
        if process.returncode != 0:
            raise SystemExit("a check failed")
        return Check(
            time.perf_counter() - start, peak, json.loads(Path(out, "result.json").read_text())
        )


def sized(folder: str, prompts: int = 2, runs: int = 2, repeats: int = 1) -> dict[str, Any]:
    return {
        "model": folder,
        "prompts": [{"random": {"length": 32, "count": prompts}}],
        "generate": {"max_tokens": 4, "ignore_eos": True},
        "vary": {"restarts": runs, "repeats": repeats},
    }


def print_sizes(build: Path, folder: str) -> None:
    weights = sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))
    small = check(build, sized(folder))
    print("\n| Scenario | Time | Peak memory, in weights |\n|---|---|---|")
    print(f"| 2 prompts, 2 runs | {small.seconds:.1f} s | {small.peak_bytes / weights:.2f} |")
    for name, size in {"prompts": 20, "runs": 20, "repeats": 10}.items():
        large = check(build, sized(folder, **{name: size}))
        growth, peak = large.seconds / small.seconds, large.peak_bytes / weights
        print(f"| 10 times the {name} | {growth:.1f} times that | {peak:.2f} |", flush=True)
    runs = check(build, sized(folder, runs=7)).result["runs"]
    start = statistics.median(run["seconds"] - run["observed"]["step_seconds"] for run in runs)
    print(f"\nA worker takes {start:.2f} s to start and to end.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder with detcheck and bench-engine")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    folder = fetch(MODEL)
    print_pairs(args.build, folder, args.rounds)
    print_sizes(args.build, folder)


if __name__ == "__main__":
    main()
