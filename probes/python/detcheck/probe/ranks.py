"""Tensor parallelism: a process for each rank, all on this machine.

Every rank plays the whole job, and gathers the shards of each tap. The first one's recording
stands for all, once they are seen to agree.
"""

import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ..errors import TraceError
from .processes import in_children

Json = dict[str, Any]


def count_sharded_weights(model: torch.nn.Module) -> int:
    """Those that this rank holds and some other does not."""
    return sum(
        weights.to_local().numel()
        for weights in model.parameters()
        if any(not place.is_replicate() for place in getattr(weights, "placements", ()))
    )


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Of a `DTensor`, which every rank must ask for. Any other is whole already."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def gather_columns(rows: torch.Tensor) -> torch.Tensor:
    """Every rank's columns side by side. They need not have equally many."""
    shards: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(shards, rows.cpu().clone())
    return torch.cat(shards, dim=1).to(rows.device)


def _join(store: str, rank: int, n_ranks: int) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(n_ranks))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if has_gpu := torch.cuda.is_available():
        if torch.cuda.device_count() < n_ranks:
            raise TraceError(f"tp={n_ranks} needs a GPU for each rank")
        torch.cuda.set_device(rank)
    backend = "nccl" if has_gpu else "gloo"
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=n_ranks)


def _merge(outcomes: list[Json]) -> Json:
    first = outcomes[0]
    for rank, outcome in enumerate(outcomes):
        if not outcome["observed"]["sharded_weights"]:
            raise TraceError(f"rank {rank} holds no shard of any weight, so it shared no work")
        if outcome["requests"] != first["requests"]:
            raise TraceError(f"ranks 0 and {rank} got different logits for the same tokens")
    observed = [outcome["observed"] for outcome in outcomes]
    work = [{key: own[key] for key in ("pid", "steps", "sharded_weights")} for own in observed]
    first["observed"] |= {"ranks": len(outcomes), "rank_work": work}
    if "isolation" in first:
        all_ranks = [outcome["isolation"] for outcome in outcomes]
        first["isolation"]["worst"] = max(own["worst"] for own in all_ranks)
        for key in ("violation", "unjudged"):
            first["isolation"][key] = next((own[key] for own in all_ranks if own[key]), None)
    return first


def on_ranks(run: Callable[[Json], Json], job: Json) -> Json:
    """The outcome of `run(job)`, in as many new processes as the job has ranks."""
    n_ranks = job["engine"]["tp"]
    if n_ranks == 1:
        return in_children(lambda _: run(job))[0]
    with tempfile.TemporaryDirectory(dir=os.path.dirname(job["recording"])) as folder:

        def run_rank(rank: int) -> Json:
            _join(f"{folder}/store", rank, n_ranks)
            outcome = run(job | {"recording": f"{folder}/{rank}"} if rank else job)
            dist.barrier()  # one that left early would take its connections along
            return outcome

        return _merge(in_children(run_rank, n_ranks))
