"""A model's vectors of constants, such as RoPE's frequencies, for `detcheck diff` to compare."""

import hashlib
import struct

import torch

from .files import DTYPE_NAMES


def describe_buffers(model: torch.nn.Module) -> dict[str, dict[str, str]]:
    """Buffers of other shapes are left out, since they may be masks or a KV cache."""
    return {
        name: _describe(buffer.detach().to("cpu", torch.float32))
        for name, buffer in model.named_buffers()
        if buffer.dim() == 1 and buffer.dtype in DTYPE_NAMES and not buffer.is_meta
        if not name.endswith("original_inv_freq")  # transformers' spare copy, which no op reads
    }


def _describe(values: torch.Tensor) -> dict[str, str]:
    """By its values alone, since one that was rounded may have been widened again."""
    exact_in = [
        name for dtype, name in DTYPE_NAMES.items() if torch.equal(values.to(dtype).float(), values)
    ]
    digest = hashlib.sha256(struct.pack(f"<{len(values)}f", *values.tolist()))
    return {"exact_in": exact_in[-1] if exact_in else "fp32", "sha256": digest.hexdigest()[:16]}
