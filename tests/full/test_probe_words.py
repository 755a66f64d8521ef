"""The words that a probe records, on the CPU and on a GPU if there is one."""

import json
import struct
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import toy_engine as toy
from detcheck.probe import stream
from detcheck.probe.digests import Digests
from detcheck.served.engine import Engine, Ranks, Span
from detcheck.served.orders import Order
from detcheck.served.session import Session
from detcheck.served.taps import Part
from torch import nn

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]


def expected(rows):
    bits = rows.cpu().float().contiguous().numpy().view(np.uint32).astype(np.uint64)
    keys = stream._keys(rows.shape[1], torch.device("cpu")).numpy().view(np.uint64)
    return (bits * keys).sum(1).view(np.int64).tolist()


def awkward_rows(width, dtype):
    rows = torch.randn(4, width + 3, generator=torch.Generator().manual_seed(1)).to(dtype)
    rows[1] = torch.finfo(dtype).min  # which has nearly all bits set
    rows[2, ::2], rows[2, 1::2] = -0.0, torch.inf
    return rows


@pytest.mark.parametrize("width", [1, 2, 577, 8192, 8193, 65536, 65537])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("device", DEVICES)
def test_a_fingerprint_is_the_sum_of_bits_times_keys(device, dtype, width):
    wider = awkward_rows(width, dtype).to(device)
    part = wider[:, 1 : 1 + width]
    for rows in part, part[:1], part.contiguous(), part.T.contiguous().T:
        assert stream.fingerprints(rows).tolist() == expected(rows)


@pytest.mark.parametrize("width", [2, 577, 8192, 8193])
def test_a_cpu_that_cannot_multiply_bytes_gives_the_same(width, monkeypatch):
    monkeypatch.setattr(stream, "_multiplies_bytes", lambda: False)
    rows = awkward_rows(width, torch.bfloat16)[:, :width].repeat(5, 1)
    assert stream.fingerprints(rows).tolist() == expected(rows)


@pytest.mark.parametrize("device", DEVICES)
def test_the_words_of_shards_add_up(device):
    rows = awkward_rows(93, torch.bfloat16).to(device)
    fused = [torch.cat([rows[:, :5], shard], 1) for shard in rows.chunk(3, 1)]
    words = [stream.fingerprints(Part(1, 5, 37, i, 3).of(own)) for i, own in enumerate(fused)]
    assert sum(words).tolist() == expected(rows)


@pytest.mark.parametrize("words_of", [stream.fingerprints, stream.moments])
def test_nothing_is_read_from_a_device_before_the_step_ends(words_of):
    """A tensor on `meta` has nothing to read, so an attempt raises."""
    digests = Digests(words_of)
    for index, n_rows in enumerate([1, 500, 20000] * 10):
        rows = torch.empty(n_rows, 1000, dtype=torch.bfloat16, device="meta")
        digests.add(index, rows, whole)
    with pytest.raises(NotImplementedError, match="meta"):
        digests.fill(torch.zeros(30, 1))


def whole(stack):
    return [(0, stack)]


class Layer(nn.Module):
    """It overwrites its tensors once it has used them, as fused kernels do."""

    def __init__(self):
        super().__init__()
        self.input_layernorm, self.mlp, self.pool = toy.Norm(), toy.Mlp(0), nn.Tanh()

    def forward(self, x):
        normed = self.input_layernorm(x)
        y = self.mlp(normed, toy.Step([], 0))
        self.pool(y[:4] + 1)  # which has a row for each token only in a step of 4
        normed.zero_()
        return x + y.mul_(2)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Layer(), Layer())

    def forward(self, x):
        return self.layers(x)


def watch(model, seen):
    """By PyTorch's own hooks."""

    def keep(*names):
        def hook(module, args, output):
            seen.update(zip(names, output.clone().chunk(len(names), 1), strict=True))

        return hook

    for i, layer in enumerate(model.layers):
        layer.input_layernorm.register_forward_hook(keep(f"layers.{i}.attn_norm"))
        layer.mlp.gate_up_proj.register_forward_hook(keep(f"layers.{i}.gate", f"layers.{i}.up"))
        layer.mlp.down_proj.register_forward_hook(keep(f"layers.{i}.mlp_out"))
        layer.register_forward_hook(keep(f"layers.{i}.out"))


def steps_in(path):
    """Each step's words, by tap."""
    data, at, steps = path.read_bytes(), 16, []
    while at < len(data):
        kind, size = struct.unpack_from("<QQ", data, at)
        body, at = data[at + 16 : at + 16 + size], at + 16 + size + -size % 8
        if kind == stream.GRAPH:
            names = [tap["name"] for tap in json.loads(body)["taps"]]
        elif kind == stream.STEP:
            steps.append([])
        elif kind == stream.ROW:
            steps[-1].append(np.frombuffer(body[24:], np.int64))
    return [dict(zip(names, np.array(rows).T.tolist(), strict=True)) for rows in steps]


@contextmanager
def without_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("device", DEVICES)
@torch.inference_mode()
def test_a_served_step_has_each_tensor_as_it_was_and_waits_for_none(device, tmp_path):
    torch.manual_seed(0)
    model, seen, wanted = Model().to(device, torch.bfloat16), {}, []
    watch(model, seen)
    ranks = Ranks(SimpleNamespace(world_size=1, rank_in_group=0))
    engine = Engine("toy", model, torch.bfloat16, ranks, True, toy.Attention, lambda _: [])
    session = Session(engine, Order(f"id 1\nrecording r\nlimit {1 << 30}"), tmp_path)
    for number, (n_rows, n_padded) in enumerate([(4, 4), (1, 1), (5, 8), (9000, 9001), (3, 4)]):
        x = torch.randn(n_padded, toy.WIDTH).to(device, torch.bfloat16)
        spans = [Span(number, 0, n_rows, lambda first, end: [7] * (end - first), True)]
        session.begin_step(spans.copy, n_padded)
        with without_waiting() if device == "cuda" and number else nullcontext():
            logits = session.run(model.forward, x)[n_rows - 1 : n_rows]
            session.see_logits(logits)
        session.end_step(lambda: torch.tensor([9], device=device))
        assert not session.failure
        wanted.append({name: expected(rows[:n_rows]) for name, rows in seen.items()})
        for name, row in ("logits", logits), ("token", torch.tensor([[9]])):
            wanted[-1][name] = [stream.ABSENT] * (n_rows - 1) + expected(row)
    session.close()
    steps = steps_in(tmp_path / "r")
    assert len(seen) == 10
    for step, words in zip(steps, wanted, strict=True):
        assert {name: step[name] for name in words} == words
    has_pool = [stream.ABSENT not in step["layers.1.pool"] for step in steps]
    assert has_pool == [True, True, False, False, True]
    assert not any("_call_impl" in vars(module) for module in model.modules())
