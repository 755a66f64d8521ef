"""Tiny models of many architectures, with random weights and awkward shapes.

A scenario loads one as `zoo.py:NAME`. Windows and chunks are shorter than the tests' prompts.
"""

import functools

import torch
import transformers
from torch import nn
from torch.nn import functional

VOCAB = 131
DENSE = {
    "hidden_size": 72,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
WINDOW = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
MAMBA = {"mamba_d_state": 8, "mamba_n_heads": 6, "mamba_chunk_size": 4}

OPTIONS = {
    "llama": DENSE,
    "gpt2": {"n_embd": 60, "n_head": 3, "n_layer": 2, "n_positions": 128},
    "gemma3_text": DENSE | WINDOW | {"head_dim": 20, "query_pre_attn_scalar": 20},
    "deepseek_v3": DENSE
    | {"num_key_value_heads": 6, "kv_lora_rank": 24, "q_lora_rank": 40, "v_head_dim": 10}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 12, "first_k_dense_replace": 1}
    | {"n_routed_experts": 6, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3}
    | {"moe_intermediate_size": 40},
    "qwen3_moe": DENSE | {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40},
    "qwen3_5_text": DENSE
    | {"head_dim": 24, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_key_head_dim": 12, "linear_value_head_dim": 10}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "gpt_oss": DENSE
    | WINDOW
    | {"head_dim": 12, "intermediate_size": 40, "num_local_experts": 5, "num_experts_per_tok": 2},
    "bamba": DENSE | MAMBA | {"attn_layer_indices": [1]},
    "jamba": DENSE
    | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 3, "mamba_d_state": 6},
    "mamba2": {"hidden_size": 72, "num_hidden_layers": 2, "num_heads": 6, "head_dim": 24}
    | {"state_size": 8, "n_groups": 2, "chunk_size": 4},
    "lfm2": DENSE | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "mixtral": DENSE | {"num_local_experts": 3, "intermediate_size": 40, "sliding_window": 5},
    "phi3": DENSE,
    "gpt_neox": DENSE,
    "bloom": {"hidden_size": 60, "n_head": 3, "n_layer": 2},
    "opt": DENSE | {"ffn_dim": 136, "word_embed_proj_dim": 40},
    "llama4_text": DENSE
    | {"head_dim": 12, "intermediate_size": 40, "intermediate_size_mlp": 136}
    | {"num_local_experts": 3, "no_rope_layer_interval": 2, "attention_chunk_size": 6},
}
NAMES = [*OPTIONS, "plain"]


def randomise(model):
    """Scales stay near what they were, since some models add 1 to theirs."""
    with torch.no_grad():
        for weights in model.parameters():
            if weights.dim() == 1:
                weights.add_(0.2 * torch.randn(weights.shape))
            else:
                weights.copy_(0.15 * torch.randn(weights.shape))
    return model


class Attention(nn.Module):
    """Takes [position, batch, width], as `nn.MultiheadAttention` does."""

    def __init__(self, width, n_heads):
        super().__init__()
        self.n_heads = n_heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def attend(self, q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.n_heads, -1)).permute(2, 1, 3, 0, 4)
        return self.out(self.attend(q, k, v).permute(2, 0, 1, 3).flatten(2))


class Mixer(nn.Module):
    """A causal convolution, which sees [batch, width, position]."""

    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv1d(width, width, 3, padding=2, groups=width)

    def forward(self, x):
        return self.conv(x.permute(1, 2, 0))[..., : len(x)].permute(2, 0, 1)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)  # called twice
        self.attention, self.mixer = Attention(width, 3), Mixer(width)
        self.mlp = nn.Sequential(nn.Linear(width, 267), nn.GELU(), nn.Linear(267, width))
        self.gate = nn.Linear(width, width)

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        x += self.mixer(x)
        x = x + self.mlp(self.norm(x).flatten(0, 1)).view_as(x)
        rows = x.flatten(0, 1)
        order = rows[:, 0].argsort()  # as for experts, so that a row's place tells nothing
        return x * self.gate(rows[order])[order.argsort()].view_as(x).sigmoid()


class Plain(nn.Module):
    """No cache, no mask, and nothing of transformers."""

    def __init__(self, width=60):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCAB, width), nn.Embedding(128, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(2))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, VOCAB)

    def forward(self, ids):
        x = self.tokens(ids.T) + self.positions(torch.arange(ids.shape[1]))[:, None]
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x)).transpose(0, 1)


def make(name, dtype=torch.bfloat16, attention=None):
    torch.manual_seed(1)
    if name == "plain":
        return randomise(Plain()).to(dtype)
    special = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(name, vocab_size=VOCAB, **special, **OPTIONS[name])
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=dtype, attn_implementation=attention
    )
    return randomise(model)


globals().update({name: functools.partial(make, name) for name in NAMES})
