"""Functions for `torch.load` whose code is hard to see through, sound and otherwise.

In each, a product rounds by its number of rows, and the odd code comes after that.
"""

import numpy as np
import torch
from torch import nn
from torch.nn import functional


def split_product(x, weight):
    size = 8 + x[..., 0].numel() % 17
    return sum(map(functional.linear, x.split(size, -1), weight.split(size, -1)))


class Odd(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class Net(nn.Module):
    def __init__(self, function, seed=0):
        super().__init__()
        if seed is not None:
            torch.manual_seed(seed)
        self.embed, self.first = nn.Embedding(301, 64), nn.Linear(64, 64)
        self.odd, self.head = Odd(function), nn.Linear(64, 301)
        self.first.forward = lambda x: split_product(x, self.first.weight)

    def forward(self, ids):
        return self.head(self.odd(self.first(self.embed(ids).cumsum(1))))


def plain():
    return Net(torch.tanh)


def ignores_attention(attention):
    return Net(torch.tanh)


def heeds_attention(attention):
    """With other ops, to the same bits."""
    return Net(torch.tanh if attention == "eager" else lambda x: x.neg().neg().tanh())


def unseeded():
    return Net(torch.tanh, seed=None)


def masks_its_scaled_logits():
    def mask(module, args, y):
        return (y * (1.002 if len(y) > 1 else 1)).index_fill(-1, torch.tensor(300), -torch.inf)

    net = plain()
    net.head.register_forward_hook(mask)
    return net


def branches_on_its_dtype():
    net = Net(lambda x: x * (1.002 if net.head.weight.dtype == x.dtype == torch.bfloat16 else 1))
    return net


def is_built_by_its_dtype(dtype):
    return Net(torch.tanh if dtype == torch.float32 else torch.sigmoid).to(dtype)


def has_constants_in_its_dtype(dtype):
    net = Net(lambda x: x * net.tables[0] * torch.tensor(0.3, dtype=x.dtype)).to(dtype)
    net.tables = [torch.linspace(1, 2, 64).to(dtype)]
    return net


@torch.library.custom_op("odd::product", mutates_args=())
def product(x: torch.Tensor, weight: torch.Tensor, n_bits: int) -> torch.Tensor:
    dtype = torch.float32 if n_bits == 32 else torch.bfloat16
    return split_product(x.to(dtype), weight.to(dtype)).to(x.dtype)


def narrows_in_a_kernel(n_bits=32):
    net = Net(lambda x: product(x, net.first.weight, n_bits))
    return net


def narrows_to_16_bits_in_a_kernel():
    return narrows_in_a_kernel(16).bfloat16()


def narrows_in_numpy():
    def rescale(x):
        scale = np.float32(x[..., 0].numel())
        return torch.from_numpy(x.numpy().astype(np.float32) * scale / scale)

    return Net(rescale)


def narrows_in_an_extension():
    import extension

    return Net(extension.narrows)


def assumes_fp32_in_an_extension():
    import extension

    return Net(extension.assumes_fp32)


def keeps_its_tensors_from_an_extension():
    import extension

    return Net(lambda x: x * extension.count(2))


@torch.library.custom_op("odd::attention", mutates_args=())
def attention(x: torch.Tensor) -> torch.Tensor:
    """Sound, with its scores in the dtype."""
    scores = x @ x.roll(1, -1).mT
    return (scores + torch.full_like(scores, -torch.inf).triu(1)).softmax(-1) @ x


def has_a_sharp_softmax():
    return Net(lambda x: attention(x + 1)).bfloat16()


@torch.library.custom_op("odd::pair", mutates_args=())
def pair(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x * 2, x.flip(-1) if x.itemsize == 2 and len(x) > 1 else x.clone()


def has_a_wrong_second_output():
    return Net(lambda x: sum(pair(x))).bfloat16()
