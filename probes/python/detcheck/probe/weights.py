"""Other weights are a cause by themselves."""

import hashlib

import torch

from . import ranks, stream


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
