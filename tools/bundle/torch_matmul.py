"""Times PyTorch's copy, and its bf16 matmul on the layers of bench-kernels, on the first GPU."""

import itertools
import statistics
from collections.abc import Callable
from functools import partial

import torch

LAYERS = {"q": (4096, 4096), "k": (1024, 4096), "up": (14336, 4096), "down": (4096, 14336)}
UNCACHED_BYTES = 256 << 20


def seconds(calls: list[Callable[[], object]]) -> float:
    """The median for one of the calls. A graph takes Python out of the time."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(7)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    times = [start.elapsed_time(end) for start, end in itertools.pairwise(events)]
    return float(statistics.median(times)) / 1000 / len(calls)


def uniform(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").uniform_(-1, 1)


def main() -> None:
    halves = uniform(2, 1 << 29)
    rate = halves.nbytes / seconds([partial(halves[0].copy_, halves[1])]) / 1e9
    print(f"PyTorch {torch.__version__}: a copy of 1 GiB reads and writes {rate:.0f} GB/s.\n")
    print("| Layer | Rows | us | GB/s of weights | TFLOP/s |\n|---|---|---|---|---|")
    for name, (n, k) in LAYERS.items():
        weights = uniform(max(UNCACHED_BYTES // (2 * n * k), 8), n, k)
        for rows in (1, 32, 512, 2048):
            x = uniform(rows, k)
            time = seconds([partial(torch.nn.functional.linear, x, w) for w in weights])
            rates = f"{2 * n * k / time / 1e9:.0f} | {2 * n * k * rows / time / 1e12:.3g}"
            print(f"| {name} {n}x{k} | {rows} | {time * 1e6:.1f} | {rates} |")


if __name__ == "__main__":
    main()
