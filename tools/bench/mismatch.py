"""The time and memory that `detcheck mismatch` takes for one and for ten million tokens."""

import argparse
import json
import math
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path

LENGTH, PROMPT, N_DISTINCT = 1000, 100, 200


def distinct_rows() -> list[dict[str, str]]:
    """Each list as JSON, with the 17 digits that Python writes."""
    chance, rows = random.Random(1), []
    for _ in range(N_DISTINCT):
        sampled = [-(chance.expovariate(1) ** 2) for _ in range(LENGTH)]
        lists = {
            "prompt_ids": chance.choices(range(150000), k=PROMPT),
            "output_ids": chance.choices(range(150000), k=LENGTH),
            "mask": [1] * LENGTH,
            "rollout_logprobs": sampled,
            "trainer_logprobs": [x + chance.gauss(0, 0.07) * math.expm1(x) for x in sampled],
        }
        rows.append({name: json.dumps(values) for name, values in lists.items()})
    return rows


def write(path: Path, rows: list[dict[str, str]], ids: range, without: str = "") -> Path:
    with path.open("w") as file:
        for id in ids:
            fields = rows[id % N_DISTINCT].items()
            text = "".join(f', "{name}": {values}' for name, values in fields if name != without)
            file.write(f'{{"id": {id}{text}}}\n')
    return path


def measure(program: str, files: list[Path], out: Path) -> tuple[float, float, float]:
    """Seconds, seconds of CPU, and the peak of resident memory in MB."""
    start = time.perf_counter()
    command = [program, "mismatch", *map(str, files), "--limit", "k3=0.01", "--out", str(out)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{program} failed")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    program, rows = parser.parse_args().program, distinct_rows()
    print(
        "| Tokens | Files | MB read | Seconds | Of CPU | Times a million's | Peak MB | Report, kB |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for n_files in 1, 2:
        times = []
        for n_tokens in 1_000_000, 10_000_000:
            with tempfile.TemporaryDirectory() as scratch:
                folder, ids = Path(scratch), range(n_tokens // LENGTH)
                files = [write(folder / "a.jsonl", rows, ids, "trainer_logprobs" * (n_files - 1))]
                if n_files == 2:
                    files.append(write(folder / "b.jsonl", rows, ids[::-1], "rollout_logprobs"))
                seconds, cpu, peak = measure(program, files, folder)
                times.append(cpu)
                size = sum(file.stat().st_size for file in files) / 1e6
                report = (folder / "report.html").stat().st_size / 1000
            print(
                f"| {n_tokens:,} | {n_files} | {size:.0f} | {seconds:.1f} | {cpu:.1f} "
                f"| {cpu / times[0]:.1f} | {peak:.0f} | {report:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
