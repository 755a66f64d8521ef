"""Functions for `torch.load`, as a user might write them, sound and otherwise."""

import os

import torch


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = torch.nn.Embedding(301, 40)
        self.twice = torch.nn.Linear(40, 40)
        self.register_buffer("scale", torch.linspace(0.5, 1.5, 40))
        self.head = torch.nn.Linear(40, 301)

    def forward(self, ids):
        x = self.twice(self.embed(ids).cumsum(1))
        return self.head(self.twice(x * self.scale))


def build():
    return Net()


def rounded():
    net = Net()
    net.scale = net.scale.half().float()
    return net


def unsharded(tp=1):
    return Net()


def fails_on_one_rank(tp=1):
    if tp > 1 and torch.distributed.get_rank() == 1:
        fail()
    if tp > 1:
        torch.distributed.recv(torch.zeros(1), 1)
    return Net()


def sharded(tp=1):
    """A Llama from the folder `model`, in which one activation's shards are 0.2% too large."""
    import transformers

    options = {"distributed_config": transformers.distributed.DistributedConfig(tp_size=tp)}
    folder = os.path.join(os.path.dirname(__file__), "model")
    model = transformers.LlamaForCausalLM.from_pretrained(folder, **options if tp > 1 else {})
    if tp > 1:
        model.model.layers[1].mlp.act_fn.register_forward_hook(lambda _, x, y: y * 1.002)
    return model


class Bytes:
    def encode(self, text):
        return list(text.encode())[::2]

    def decode(self, ids):
        return str(ids)


def late():
    """With 3 sequences or more, positions from 12 on are scaled."""

    def scale(module, args, y):
        return torch.cat([y[:, :12], y[:, 12:] * (1.01 if len(y) > 2 else 1)], 1)

    net = Net()
    net.embed.register_forward_hook(scale)
    return net, Bytes()


def crash():
    os.abort()


def fail():
    raise ValueError("no weights today")


def number():
    return 3
