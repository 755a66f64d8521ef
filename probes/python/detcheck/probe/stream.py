"""Writes a recording, as docs/formats.md has it, and makes the word that stands for each row."""

import ctypes
import json
import struct
from functools import cache
from typing import Any, BinaryIO

import torch

END, GRAPH, STEP, ROW, INHERIT, _, VALUES = range(7)
ABSENT = -1  # the word of a row that a step does not have
DTYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


def bytes_of(tensor: torch.Tensor) -> bytes:
    tensor = tensor.detach().cpu().contiguous()
    return ctypes.string_at(tensor.data_ptr(), tensor.numel() * tensor.element_size())


def _signed(word: int) -> int:
    return word - (word >> 63 << 64)


@cache
def _keys(width: int, device: torch.device) -> torch.Tensor:
    """Those of kernels/fingerprint.h: SplitMix64, in integers that wrap as unsigned ones do."""
    z = torch.arange(1, width + 1) * _signed(0x9E3779B97F4A7C15) + 0x646574636865636B
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        z = (z ^ z >> shift & (1 << 64 - shift) - 1) * _signed(factor)
    return (z | 1).to(device)


@cache
def _key_halves(width: int) -> torch.Tensor:
    """A bf16 fills the top 16 of fp32's bits, so only 48 of a key's count. With 24 of those at a
    time, fp64 sums 8,192 products exactly in any order, and far faster than integers do."""
    keys = _keys(width, torch.device("cpu"))
    return torch.stack([keys & 0xFFFFFF, keys >> 24 & 0xFFFFFF]).double().T


def fingerprints(rows: torch.Tensor) -> torch.Tensor:
    """Over the last dimension. Any change to one element's bits changes it."""
    if rows.is_cpu and rows.dtype == torch.bfloat16 and rows.shape[-1] <= 1 << 13:
        halves = rows.view(torch.uint16).double() @ _key_halves(rows.shape[-1])
        low, high = halves.long().unbind(-1)
        return (low << 16) + (high << 40)
    bits = rows.float().contiguous().view(torch.int32).long()
    return bits.bitwise_and_(0xFFFFFFFF).mul_(_keys(rows.shape[-1], rows.device)).sum(-1)


def moments(rows: torch.Tensor) -> torch.Tensor:
    """A random projection of each row, and its squared length. Those of its shards add up."""
    rows = rows.double().nan_to_num(1e30, 1e30, -1e30)
    projection = rows @ (_keys(rows.shape[-1], rows.device).double() / 2.0**63)
    return torch.stack([projection, rows.square().sum(-1)], -1)


def sketches_of(moments: torch.Tensor) -> torch.Tensor:
    """The bits of an fp64 that moves by about as much as the row does, relative to its size.

    It is the projection of the row's direction, plus the logarithm of its length.
    """
    size = moments[..., 1].sqrt().clamp(min=1e-100)
    return (moments[..., 0] / size + size.log()).view(torch.int64)


def sketches(rows: torch.Tensor) -> torch.Tensor:
    return sketches_of(moments(rows))


class Stream:
    def __init__(self, file: BinaryIO, graph: dict[str, Any]) -> None:
        self.file = file
        file.write(b"DCRECORD" + struct.pack("<Q", 1))
        self.add(GRAPH, [], json.dumps(graph).encode())

    def add(self, kind: int, fields: list[int], body: bytes = b"") -> None:
        payload = struct.pack(f"<{len(fields)}i", *fields) + body
        self.file.write(struct.pack("<QQ", kind, len(payload)) + payload + bytes(-len(payload) % 8))
