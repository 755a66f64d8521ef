"""Workloads, and engines that are timed on them in turn."""

import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def fetch(model: str) -> str:
    return str(snapshot_download(model, allow_patterns=["*.json", "model*.safetensors"]))


@dataclass(frozen=True)
class Workload:
    name: str
    sequences: int
    prompt_tokens: int
    new_tokens: int

    def rate(self, prefill_s: float, decode_s: float) -> float:
        """Tokens a second, in the phase that the workload is about."""
        if self.new_tokens == 1:
            return self.sequences * self.prompt_tokens / prefill_s
        return self.sequences * (self.new_tokens - 1) / decode_s


WORKLOADS = [
    Workload("prefill of 512 tokens", 1, 512, 1),
    Workload("decode of 1 sequence", 1, 64, 33),
    Workload("decode of 32 sequences", 32, 64, 17),
]

Timer = Callable[[Workload], tuple[float, float]]


def start_detcheck(command: list[str]) -> tuple[str, Timer]:
    """Returns the device's name and a timer. The process ends when its input closes."""
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def read_line() -> str:
        line = process.stdout.readline() if process.stdout else ""
        if not line:
            raise SystemExit(f"{command[0]} failed")
        return line.strip()

    def timer(work: Workload) -> tuple[float, float]:
        print(work.sequences, work.prompt_tokens, work.new_tokens, file=process.stdin, flush=True)
        prefill, decode = read_line().split()[-2:]
        return float(prefill), float(decode)

    return read_line(), timer


def measure(timers: list[Timer], work: Workload, rounds: int) -> list[list[float]]:
    """Rates by timer. The first round only warms up."""
    rates: list[list[float]] = [[] for _ in timers]
    for _ in range(rounds + 1):
        for timer, own in zip(timers, rates, strict=True):
            time.sleep(0.3)  # until the previous engine's threads have stopped spinning
            own.append(work.rate(*timer(work)))
    return [own[1:] for own in rates]


def summary(values: Sequence[float], decimals: int = 0) -> str:
    form = f".{decimals}f"
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def ratio(ours: list[float], theirs: list[float]) -> float:
    """The median over rounds, each of which timed both under the same load."""
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
