"""What a probe's recording costs a live server, in time and in memory.

`make bench-probes` installs the servers, and runs this in a network namespace.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from timing import summary

SERVE = Path(__file__).resolve().parents[2] / "tests" / "engines" / "serve.sh"
URL = "http://127.0.0.1:8000"
MODELS = {"vllm": "smollm2", "sglang": "smollm2", "llama.cpp": "smollm2.gguf"}
WORKLOADS = {"decode": (1, 8, 32), "decode of 8": (8, 8, 32), "prefill": (1, 400, 1)}


def scenario_of(name: str, batch: int, length: int, n_tokens: int, n_prompts: int = 1) -> Any:
    """The ids are those of plain words: llama-server refuses a reply that is not UTF-8."""
    starts = range(500, 500 + batch * n_prompts)
    prompts = [{"ids": [first + k % 50 * 7 for k in range(length)]} for first in starts]
    return {
        "server": {"url": URL, "api": name},
        "prompts": prompts,
        "generate": {"max_tokens": n_tokens, "ignore_eos": True},
        "vary": {"batch": [batch], "repeats": 2},
        "diagnose": False,
    }


def start_check(
    detcheck: str, folder: Path, scenario: Any, probes: bool
) -> "subprocess.Popen[bytes]":
    server = scenario["server"] | ({"probe": "."} if probes else {})
    (folder / "s.yaml").write_text(json.dumps(scenario | {"server": server}))
    command = [detcheck, "run", str(folder / "s.yaml"), "--out", str(folder / "out")]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def seconds_of(detcheck: str, folder: Path, scenario: Any, probes: bool) -> float:
    start_check(detcheck, folder, scenario, probes).wait()
    result = json.loads((folder / "out" / "result.json").read_text())
    if result["errors"]:
        raise SystemExit(result["errors"][0])
    return float(result["runs"][0]["observed"]["step_seconds"])


def mebibytes_of(group: int) -> float:
    total = 0
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError, IndexError):
            if os.getpgid(int(status.parent.name)) == group:
                total += int(status.read_text().split("RssAnon:")[1].split()[0])
    return total / 1024


def peak_of(detcheck: str, folder: Path, scenario: Any, group: int) -> float:
    check, peak = start_check(detcheck, folder, scenario, True), 0.0
    while check.poll() is None:
        peak = max(peak, mebibytes_of(group))
        time.sleep(0.1)
    return peak


@contextlib.contextmanager
def serving(engines: Path, name: str, folder: Path) -> Iterator[int]:
    library = str(folder / "llama-server-probe.so")
    loads = {"LD_PRELOAD": library} if name == "llama.cpp" else {"PYTHONPATH": str(folder)}
    command = [SERVE, engines, name, engines / "models" / MODELS[name], "8000"]
    env = os.environ | loads | {"DETCHECK_PROBE": str(folder)}
    with open(folder / "server.log", "w") as log:
        server = subprocess.Popen(
            [*map(str, command)], env=env, stdout=log, stderr=log, start_new_session=True
        )
    try:
        while server.poll() is None:
            with contextlib.suppress(OSError), urllib.request.urlopen(f"{URL}/health"):
                break
            time.sleep(0.5)
        yield server.pid
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def measure(detcheck: str, engines: Path, name: str, folder: Path, rounds: int) -> list[str]:
    start_check(
        detcheck, folder, scenario_of(name, 1, 1, 1), True
    ).wait()  # which unpacks the probe
    cells = [name]
    with serving(engines, name, folder) as group:
        for workload in WORKLOADS.values():
            scenario, ratios = scenario_of(name, *workload), []
            for turn in range(rounds):
                sides = (False, True) if turn % 2 else (True, False)
                seconds = {side: seconds_of(detcheck, folder, scenario, side) for side in sides}
                ratios.append(seconds[True] / seconds[False])
            cells.append(summary(ratios, 2))
        scenarios = [scenario_of(name, 1, 100, 4, n_prompts) for n_prompts in (3, 30)]
        few, many = (peak_of(detcheck, folder, scenario, group) for scenario in scenarios)
    return [*cells, f"{many - few:+.0f} MiB on {few:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detcheck", help="the path of the program")
    parser.add_argument("engines", type=Path, help="the folder that the servers are in")
    parser.add_argument("--only", choices=MODELS)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    print(f"| Server | {' | '.join(WORKLOADS)} | Memory at ten times the tokens |\n{'|---' * 5}|")
    for name in [args.only] if args.only else MODELS:
        with tempfile.TemporaryDirectory() as folder:
            cells = measure(args.detcheck, args.engines.resolve(), name, Path(folder), args.rounds)
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
