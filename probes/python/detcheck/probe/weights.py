"""Other weights are a cause by themselves."""

import hashlib

import torch
from torch.utils._pytree import keystr, tree_flatten_with_path

from . import ranks, stream

ROUNDED = 2.0**-6  # how far two dtypes' copies of a tensor may be apart, relative to its size
TINY = torch.finfo(torch.float16).tiny  # below which fp16 has fewer digits


def _floats_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters, buffers, and the tables that a module keeps as plain attributes."""
    return {
        name + keystr(path): value
        for name, module in model.named_modules()
        for path, value in tree_flatten_with_path(vars(module))[0]
        if isinstance(value, torch.Tensor) and value.is_floating_point()
    }


def _differ_by_rounding(own: torch.Tensor, other: torch.Tensor) -> bool:
    a, b = (ranks.whole(x.detach()).double().clamp(min=stream.MASKED) for x in (own, other))
    return a.shape == b.shape and bool((a - b).norm() <= ROUNDED * (b.abs() + TINY).norm())


def borrow_weights(model: torch.nn.Module, lender: torch.nn.Module) -> None:
    """Takes from the same model in another dtype each tensor that only rounding sets apart."""
    lent = _floats_of(lender)
    pairs = {id(own): (own, lent[name]) for name, own in _floats_of(model).items() if name in lent}
    for own, other in pairs.values():
        if not _differ_by_rounding(own, other):
            continue
        if hasattr(own, "to_local"):  # a DTensor's `data` is not its shard
            torch.utils.swap_tensors(own, other)
        else:
            own.data = other.data


def hash_weights(model: torch.nn.Module) -> dict[str, str]:
    """Of each parameter and buffer, on its device: the sums of its words by row and by column."""
    hashes = {}
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        data = ranks.whole(tensor.detach()).contiguous().flatten().view(torch.uint8)
        whole = len(data) // 8192 * 8192 if data.storage_offset() % 8 == 0 else 0
        columns = data[:whole].view(torch.int64).view(-1, 1024) if whole else torch.zeros(0, 1)
        parts = columns.sum(0), columns.sum(1), data[whole:]
        hashes[name] = hashlib.sha256(b"".join(map(stream.bytes_of, parts))).hexdigest()[:16]
    return hashes
