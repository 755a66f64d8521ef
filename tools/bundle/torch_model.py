"""A causal model for the PyTorch probe, on a machine that cannot download one."""

import torch

VOCABULARY, WIDTH, HEADS = 256, 512, 8


class Model(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.embed = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.norm = torch.nn.LayerNorm(WIDTH)
        self.qkv = torch.nn.Linear(WIDTH, 3 * WIDTH)
        self.up = torch.nn.Linear(WIDTH, 8 * WIDTH)
        self.down = torch.nn.Linear(8 * WIDTH, WIDTH)
        self.head = torch.nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.embed(ids)
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + mixed.transpose(1, 2).flatten(2)
        logits: torch.Tensor = self.head(x + self.down(self.up(x).relu()))
        return logits


def load() -> torch.nn.Module:
    torch.manual_seed(0)
    return Model().bfloat16()
