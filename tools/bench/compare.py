"""Times detcheck's engine and transformers in turn, on the same weights and threads."""

import argparse
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from huggingface_hub import snapshot_download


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


def start_transformers(folder: str) -> Timer:
    """A bare loop over the model, which is faster than `generate`."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)

    def timer(work: Workload) -> tuple[float, float]:
        ids = torch.randint(model.config.vocab_size, (work.sequences, work.prompt_tokens))
        cache = None
        times = [time.perf_counter()]
        with torch.inference_mode():
            for _ in range(work.new_tokens):
                out = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
                ids, cache = out.logits.argmax(-1), out.past_key_values
                times.append(time.perf_counter())
        return times[1] - times[0], times[-1] - times[1]

    return timer


def measure(timers: list[Timer], work: Workload, rounds: int) -> list[list[float]]:
    """Rates by timer. The first round only warms up."""
    rates: list[list[float]] = [[] for _ in timers]
    for _ in range(rounds + 1):
        for timer, own in zip(timers, rates, strict=True):
            time.sleep(0.3)  # until the previous engine's threads have stopped spinning
            own.append(work.rate(*timer(work)))
    return [own[1:] for own in rates]


def summary(rates: list[float]) -> str:
    return f"{statistics.median(rates):.0f} ({min(rates):.0f} to {max(rates):.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", help="the path of bench-engine")
    parser.add_argument("settings", nargs="*", help="engine keys, such as isa=avx2")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    folder = snapshot_download(args.model, allow_patterns=["config.json", "model*.safetensors*"])
    torch.set_num_threads(args.threads)
    command = [args.engine, folder, "backend=cpu", f"threads={args.threads}", *args.settings]
    device, ours = start_detcheck(command)
    theirs = start_transformers(folder)

    print(f"{args.model}, bf16, {args.threads} threads, {device}")
    print(f"transformers {transformers.__version__}, torch {torch.__version__}")
    print(f"Tokens a second: the median of {args.rounds} rounds, and the range.\n")
    print("| Workload | detcheck | transformers | Ratio |\n|---|---|---|---|")
    for work in WORKLOADS:
        a, b = measure([ours, theirs], work, args.rounds)
        ratio = statistics.median(a) / statistics.median(b)
        print(f"| {work.name} | {summary(a)} | {summary(b)} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
