"""Times detcheck's engine and llama.cpp in turn, on the same quantised GGUF files."""

import argparse
import ctypes
import tempfile
from pathlib import Path

import llama_cpp
from compare import start_llama_cpp
from costs import check, sized
from gguf_file import write_gguf
from timing import MODEL, WORKLOADS, fetch, measure, ratio, start_detcheck, summary

TYPES = {"Q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, "Q4_K_M": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M}


def quantise(source: Path, name: str) -> Path:
    """By the call that llama-quantize makes."""
    path = source.with_name(f"{name}.gguf")
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = TYPES[name]
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)) != 0:
        raise SystemExit("llama.cpp could not quantise the model")
    return path


def print_rates(args: argparse.Namespace, path: Path) -> None:
    command = [
        str(args.build / "bench-engine"),
        str(path),
        "backend=cpu",
        f"threads={args.threads}",
    ]
    ours = [start_detcheck([*command, f"dtype={dtype}"])[1] for dtype in ("fp32", "bf16")]
    theirs = [start_llama_cpp(path, args.threads, flash) for flash in (False, True)]
    for work in WORKLOADS:
        _, best = max((rates, i) for i, rates in enumerate(measure(theirs, work, 1)))
        peer, *own = measure([theirs[best], *ours], work, args.rounds)
        cells = [path.stem, work.name, summary(peer)]
        for rates in own:
            cells += [summary(rates), f"{ratio(rates, peer):.2f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder with detcheck and bench-engine")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    llama_cpp.llama_backend_init()
    llama_cpp._logger.set_verbose(False)
    print(llama_cpp.llama_print_system_info().decode())
    print(f"Tokens a second: the median of {args.rounds} rounds, and the range.\n")
    print("| File | Workload | llama.cpp | detcheck in fp32 | Ratio | In bf16 | Ratio |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        plain = write_gguf(fetch(args.model), Path(scratch, "f16.gguf"), "f16")
        paths = [quantise(plain, name) for name in TYPES]
        for path in paths:
            print_rates(args, path)
        for path in paths:
            share = check(args.build, sized(str(path))).peak_bytes / path.stat().st_size
            print(f"A whole check of {path.stem} peaks at {share:.2f} times the file.")


if __name__ == "__main__":
    main()
