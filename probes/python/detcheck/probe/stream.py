"""Writes a recording, as docs/formats.md has it, and makes the word that stands for each row."""

import ctypes
import json
import struct
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, BinaryIO

import torch

END, GRAPH, STEP, ROW, INHERIT, _, VALUES = range(7)
ABSENT = -1  # the word of a row that a step does not have
DTYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}

Words = Callable[[torch.Tensor], torch.Tensor]  # of [row, width], for each row
AT_ONCE_ON_A_CPU = 1 << 16  # elements, which stay in the cache as 64-bit numbers
AT_ONCE_ON_A_DEVICE = 1 << 22
MASKED = -1e4  # or less, as for tokens that must not be chosen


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


def _in_parts(words_of: Words) -> Words:
    """For a function that copies its rows into 64 bits an element."""

    @wraps(words_of)
    def in_parts(rows: torch.Tensor) -> torch.Tensor:
        at_once = AT_ONCE_ON_A_CPU if rows.is_cpu else AT_ONCE_ON_A_DEVICE
        if rows.numel() <= at_once:
            return words_of(rows)
        return torch.cat([*map(words_of, rows.split(at_once // rows.shape[1] or 1))])

    return in_parts


@_in_parts
def _by_integers(rows: torch.Tensor) -> torch.Tensor:
    bits = rows.float().contiguous().view(torch.int32).long()
    return bits.bitwise_and_(0xFFFFFFFF).mul_(_keys(rows.shape[1], rows.device)).sum(1)


def _digits_of(keys: torch.Tensor, n_bits: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys as [key, digit], and what each digit is worth. A bf16 fills the top 16 of fp32's
    bits, so only 48 of a key's count."""
    shifts = torch.arange(0, 48, n_bits, device=keys.device)
    return keys[:, None] >> shifts & (1 << n_bits) - 1, 1 << shifts + 16


@cache
def _fp64_keys(width: int) -> tuple[torch.Tensor, torch.Tensor]:
    digits, worth = _digits_of(_keys(width, torch.device("cpu")), 24)
    return digits.double().T.contiguous().T, worth


@_in_parts
def _by_fp64(rows: torch.Tensor) -> torch.Tensor:
    """Of bf16. fp64 sums 8,192 such products exactly in any order, and faster than integers do."""
    digits, worth = _fp64_keys(rows.shape[1])
    return (rows.view(torch.uint16).double() @ digits).long().mv(worth)


@cache
def _byte_keys(width: int) -> tuple[torch.Tensor, torch.Tensor]:
    keys = _keys(width, torch.device("cpu"))
    digits, worth = _digits_of(torch.stack([keys, keys << 8], 1).flatten(), 6)
    return digits.to(torch.int8).T.contiguous().T, worth


def _by_bytes(rows: torch.Tensor) -> torch.Tensor:
    """Of bf16, read where it lies. With digits of 6 bits, 65,536 elements fit in 32 bits, and two
    products fit in the 16 at which some of oneDNN's kernels saturate."""
    digits, worth = _byte_keys(rows.shape[1])
    if rows.stride(1) != 1 or rows.stride(0) < rows.shape[1]:
        rows = rows.clone(memory_format=torch.contiguous_format)
    return torch._int_mm(rows.view(torch.uint8), digits).long().mv(worth)


@cache
def _multiplies_bytes() -> bool:
    """Without VNNI, PyTorch takes a slow loop. Its function is private, and older versions refuse
    unsigned bytes, so it is tried first."""
    rows = torch.linspace(-9, 9, 1000, device="cpu").bfloat16().view(5, -1)[:, 3:]
    try:
        is_fast = torch.backends.mkldnn.is_available() and torch.cpu._is_vnni_supported()
        return bool(is_fast and _by_bytes(rows).equal(_by_integers(rows)))
    except (AttributeError, RuntimeError):
        return False


def fingerprints(rows: torch.Tensor) -> torch.Tensor:
    """Any change to one element's bits changes its row's. All three ways give the same words."""
    if rows.is_cpu and rows.dtype == torch.bfloat16:
        if rows.shape[1] <= 1 << 16 and _multiplies_bytes():
            return _by_bytes(rows)
        if rows.shape[1] <= 1 << 13:
            return _by_fp64(rows)
    return _by_integers(rows)


@_in_parts
def moments(rows: torch.Tensor) -> torch.Tensor:
    """A random projection of each row, and its squared length. Those of its shards add up.

    What is masked or not finite counts as a small number, or it would drown the rest of its row.
    """
    rows = rows.double().nan_to_num(2, 1)
    rows = rows.where(rows > MASKED, -1)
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
