"""Times detcheck's engine, llama.cpp and transformers in turn, on the same weights and threads."""

import argparse
import itertools
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import llama_cpp
import torch
import transformers
from gguf_file import write_gguf
from timing import MODEL, WORKLOADS, Timer, Workload, fetch, measure, ratio, start_detcheck, summary
from torch_timer import start_transformers


def start_llama_cpp(gguf: Path, threads: int, flash_attention: bool) -> Timer:
    """Through its C API, as llama-bench drives it: no sampling, and only the last logits."""
    model = llama_cpp.llama_model_load_from_file(
        bytes(gguf), llama_cpp.llama_model_default_params()
    )
    contexts = {}
    for sequences in {work.sequences for work in WORKLOADS}:
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_seq_max = max(1024, 256 * sequences), sequences
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type, options.kv_unified = int(flash_attention), False
        contexts[sequences] = llama_cpp.llama_init_from_model(model, options)
    batch = llama_cpp.llama_batch_init(2048, 0, 1)

    def step(sequences: int, positions: range) -> float:
        batch.n_tokens = sequences * len(positions)
        for i, (sequence, position) in enumerate(itertools.product(range(sequences), positions)):
            batch.token[i], batch.pos[i] = random.randrange(1000), position
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
            batch.logits[i] = position == positions[-1]
        start = time.perf_counter()
        if llama_cpp.llama_decode(contexts[sequences], batch) != 0:
            raise SystemExit("llama.cpp failed")
        llama_cpp.llama_synchronize(contexts[sequences])
        return time.perf_counter() - start

    def timer(work: Workload) -> tuple[float, float]:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(contexts[work.sequences]), False)
        later = range(work.prompt_tokens, work.prompt_tokens + work.new_tokens - 1)
        prefill = step(work.sequences, range(work.prompt_tokens))
        return prefill, sum(step(work.sequences, range(p, p + 1)) for p in later)

    return timer


def llama_cpp_variants(folder: str, scratch: Path, threads: int) -> dict[str, Timer]:
    llama_cpp.llama_backend_init()
    llama_cpp._logger.set_verbose(False)
    variants = {}
    for dtype in ("f16", "bf16"):
        gguf = write_gguf(folder, scratch / f"{dtype}.gguf", dtype)
        variants[dtype] = start_llama_cpp(gguf, threads, False)
        variants[f"{dtype}, flash attention"] = start_llama_cpp(gguf, threads, True)
    return variants


def print_limits(build: Path, folder: str, threads: int, rates: list[float]) -> None:
    """A token reads each weight once, and makes one multiply-add with it."""
    command = [str(build / "bench-limits"), str(threads)]
    bandwidth, fma_rate = map(float, subprocess.check_output(command, text=True).split())
    size = sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))
    print(f"\nMemory gives {bandwidth / 1e9:.1f} GB/s; {fma_rate / 1e9:.0f} G FMA/s in fp32.")
    print(f"Decoding one sequence reaches {rates[1] * size / bandwidth:.0%} of the first.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder with bench-engine and bench-limits")
    parser.add_argument("settings", nargs="*", help="engine keys, such as isa=avx2")
    parser.add_argument("--model", default=MODEL, help="a llama, with 16-bit weights")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    folder = fetch(args.model)
    torch.set_num_threads(args.threads)
    settings = ["backend=cpu", f"threads={args.threads}", *args.settings]
    device, ours = start_detcheck([str(args.build / "bench-engine"), folder, *settings])
    torch_timer = start_transformers(folder)
    with tempfile.TemporaryDirectory() as scratch:
        variants = llama_cpp_variants(folder, Path(scratch), args.threads)

    print(f"{args.model}, {args.threads} threads, {device}")
    print(f"transformers {transformers.__version__}, torch {torch.__version__}")
    print(
        f"llama-cpp-python {llama_cpp.__version__}: {llama_cpp.llama_print_system_info().decode()}"
    )
    print(f"Tokens a second: the median of {args.rounds} rounds, and the range.\n")
    print("| Workload | detcheck | llama.cpp | Its best setting | Ratio | transformers | Ratio |")
    print("|---|---|---|---|---|---|---|")
    medians = []
    for work in WORKLOADS:
        tried = dict(zip(variants, measure(list(variants.values()), work, 1), strict=True))
        best = max(tried, key=lambda name: max(tried[name]))
        a, b, c = measure([ours, variants[best], torch_timer], work, args.rounds)
        cells = [
            work.name,
            summary(a),
            summary(b),
            best,
            f"{ratio(a, b):.2f}",
            summary(c),
            f"{ratio(a, c):.2f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
        medians.append(statistics.median(a))
    print_limits(args.build, folder, args.threads, medians)


if __name__ == "__main__":
    main()
