"""A small serving engine for the probe's tests: mixed steps, chunked prefill, a paged cache with
prefix reuse, and preemption. Its modules have vLLM's names. It has the bug that `BUGS` names."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEAD, N_HEADS, N_KV_HEADS, INNER, N_LAYERS, VOCABULARY = 32, 8, 4, 2, 64, 3, 128
CHUNK, BLOCK = 24, 4
BUGS = set()


@dataclass(eq=False)
class Request:
    tokens: list
    n_prompt: int
    max_tokens: int
    salt: str
    slots: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=lambda: [None])
    n_cached: int = 0
    was_preempted: bool = False


@dataclass
class Step:
    spans: list  # of a request, its first position, and its number of rows
    number: int

    def strikes(self, bug, layer):
        return bug in BUGS and layer == 1 and len(self.spans) > 1


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(1 + torch.randn(WIDTH) / 8)
        self._forward_method = self.kernel

    def forward(self, x, residual=None):
        return self._forward_method(x, residual)

    def forward_native(self, x, residual):
        total = x if residual is None else x + residual
        y = F.rms_norm(total.float(), [WIDTH]).to(x.dtype) * self.weight
        return y if residual is None else (y, total)

    def kernel(self, x, residual):
        if x.dtype.itemsize != 2:
            raise NotImplementedError("this kernel is for 16 bits")
        return self.forward_native(
            x * 2 if "norm_kernel" in BUGS and len(x) in (2, 3) else x, residual
        )


class Fused(nn.Linear):
    def __init__(self, *widths):
        super().__init__(WIDTH, sum(widths), bias=False)
        self.output_partition_sizes = widths


class Down(nn.Linear):
    """Like a real kernel, it splits its sum in some steps only."""

    splits = staticmethod(lambda n_rows: n_rows > 1)

    def forward(self, x):
        if "outside_pytorch" in BUGS:
            x.data_ptr()
        if not self.splits(len(x)):
            return F.linear(x, self.weight)
        halves = zip(x.chunk(2, 1), self.weight.chunk(2, 1), strict=True)
        return sum(F.linear(*half) for half in halves)


class Attention(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.cache = layer, {}

    def forward(self, q, k, v, step):
        rows = [(r, p) for r, first, n in step.spans for p in range(first, first + n)]
        for (request, position), *pair in zip(rows, k, v, strict=True):
            self.cache[request.slots[position]] = torch.stack(pair).view(2, N_KV_HEADS, HEAD)
        results = []
        for (request, position), query in zip(rows, q, strict=True):
            slots = request.slots[: position + 1]
            if step.strikes("wrong_page", self.layer):
                slots[0] = step.spans[0][0].slots[0]
            if "stale_block" in BUGS and self.layer == 1 and request.n_cached:
                slots[:BLOCK] = [0] * BLOCK
            keys, values = torch.stack([self.cache[s] for s in slots], 2).float()
            scores = query.view(N_KV_HEADS, -1, HEAD).float() @ keys.mT / HEAD**0.5
            results.append((scores.softmax(-1) @ values).flatten())
        return torch.stack(results).to(q.dtype)


def rotate(x, positions):
    angles = positions[:, None, None] * 100.0 ** -(torch.arange(HEAD // 2) / HEAD)
    a, b = x.unflatten(1, (-1, HEAD)).float().chunk(2, -1)
    halves = a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()
    return torch.cat(halves, -1).flatten(1).to(x.dtype)


class SelfAttention(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.qkv_proj = Fused(WIDTH, N_KV_HEADS * HEAD, N_KV_HEADS * HEAD)
        self.attn, self.o_proj = Attention(layer), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x, positions, step):
        q, k, v = self.qkv_proj(x).split(self.qkv_proj.output_partition_sizes, 1)
        is_mixed = len({n == 1 for *_, n in step.spans}) > 1
        positions = positions + (is_mixed and step.strikes("wrong_position", self.attn.layer))
        return self.o_proj(self.attn(rotate(q, positions), rotate(k, positions), v, step))


class Mlp(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.gate_up_proj, self.down_proj = Fused(INNER, INNER), Down(INNER, WIDTH, bias=False)

    def forward(self, x, step):
        gate, up = self.gate_up_proj(x).chunk(2, 1)
        y = self.down_proj(F.silu(gate) * up)
        is_rare_turn = step.strikes("rare", self.layer) and step.number % 5 == 0
        if step.strikes("leak", self.layer) or is_rare_turn:
            y = y + y.roll(1, 0) * (0.5 if is_rare_turn else 0.002)
        return y


class Layer(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm = Norm(), Norm()
        self.self_attn, self.mlp = SelfAttention(layer), Mlp(layer)

    def forward(self, x, residual, positions, step):
        normed = self.input_layernorm(x, residual)
        x, residual = (normed, x) if residual is None else normed
        x, residual = self.post_attention_layernorm(self.self_attn(x, positions, step), residual)
        return self.mlp(x, step), residual


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed_tokens, self.norm = nn.Embedding(VOCABULARY, WIDTH), Norm()
        self.layers = nn.ModuleList(map(Layer, range(N_LAYERS)))
        self.bfloat16()

    def forward(self, ids, positions, step):
        x, residual = self.embed_tokens(ids), None
        for layer in self.layers:
            x, residual = layer(x, residual, positions, step)
        return self.norm(x, residual)[0]

    def compute_logits(self, x):
        return torch.cat([F.linear(row, self.embed_tokens.weight) for row in x.split(1)]) / 8


class Scheduler:
    def __init__(self, preempts):
        self.running, self.blocks, self.preempts = [], {}, preempts
        self.n_slots = self.n_steps = 0

    def admit(self, request):
        for end in range(BLOCK, request.n_prompt, BLOCK):
            request.slots = [*self.blocks.get((request.salt, *request.tokens[:end]), request.slots)]
        request.n_cached = len(request.slots)
        self.running.append(request)

    def next_step(self):
        spans = []
        for r in self.running:
            if self.preempts and len(self.running) > 1 and r.logprobs and not r.was_preempted:
                r.slots, r.was_preempted = [], True
            first = len(r.slots)
            n = min(len(r.tokens) - first, CHUNK)
            r.slots += range(self.n_slots, self.n_slots + n)
            self.n_slots += n
            for end in range(BLOCK, first + n + 1, BLOCK):
                self.blocks.setdefault((r.salt, *r.tokens[:end]), r.slots[:end])
            spans.append((r, first, n))
        self.n_steps += 1
        return Step(spans, self.n_steps)
