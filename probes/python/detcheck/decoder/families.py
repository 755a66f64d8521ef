"""Where each family of models keeps its taps. A name that a model lacks is passed over."""

from dataclasses import dataclass

import torch
from transformers import PretrainedConfig

from ..names import Fused, Names


@dataclass(frozen=True)
class Family:
    names: Names
    has_rope: bool = False
    has_experts: bool = False


def family_of(config: PretrainedConfig, path: str, layers: torch.nn.ModuleList) -> Family:
    """`path` leads from the model's body to its list of layers."""
    match config.model_type:
        case "gpt2":
            return Family(_names(path, _GPT2, "ln_f"))
        case "gpt_neox":
            return Family(_names(path, _neox(config), "final_layer_norm"), has_rope=True)
        case "llama" | "mistral" | "qwen2" | "qwen3":
            return Family(_names(path, _LLAMA, "norm"), has_rope=True)
        case "gemma2" | "gemma3_text":
            return Family(_names(path, _GEMMA, "norm"), has_rope=True)
        case "olmo2" | "olmo3":
            return Family(_names(path, _OLMO, "norm"), has_rope=True)
        case "mixtral" | "qwen2_moe" | "qwen3_moe":
            return Family(_names(path, _LLAMA | _MOE, "norm"), has_rope=True, has_experts=True)
    has_rope = getattr(config, "rope_parameters", None) is not None
    return Family(_names(path, {**_USUAL, **_mixers(layers), **_OTHER_MLPS}, "norm"), has_rope)


def _mixers(layers: torch.nn.ModuleList) -> Names:
    """What mixes positions in place of attention, or beside it: a Mamba, a delta net and so on."""
    blocks = {
        name for layer in layers for name, child in layer.named_children() if list(child.children())
    }
    ends = {":input": "mixer_in", "": "mixer_out"}
    return {name + end: tap for name in _MIXERS if name in blocks for end, tap in ends.items()}


def _names(path: str, in_layer: Names, final_norm: str) -> Names:
    ends = {f"{path}.0:input": "embed", f"{path}.*": "layers.*.out", final_norm: "final_norm"}
    return ends | {
        f"{path}.*.{module}": tap if isinstance(tap, Fused) else f"layers.*.{tap}"
        for module, tap in in_layer.items()
    }


_QKV = {"layers.*.q": 1, "layers.*.k": 1, "layers.*.v": 1}

_GPT2: Names = {
    "ln_1": "attn_norm",
    "attn.c_attn": Fused(_QKV),
    "attn.c_proj:input": "attn",
    "attn": "attn_out",
    "ln_2:input": "attn_residual",
    "ln_2": "mlp_norm",
    "mlp.c_fc": "up",
    "mlp.c_proj:input": "act",
    "mlp": "mlp_out",
}

# These mean the same in every family that has them.
_USUAL = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "q",
    "self_attn.k_proj": "k",
    "self_attn.v_proj": "v",
    "self_attn.o_proj:input": "attn",
    "self_attn": "attn_out",
    "mlp.gate_proj": "gate",
    "mlp.up_proj": "up",
    "mlp.down_proj:input": "act",
    "mlp": "mlp_out",
}

_MIXERS = ("mixer", "mamba", "linear_attn", "conv", "temporal_block")
_OTHER_MLPS = {"feed_forward": "mlp_out"}

# These do not: Gemma 2's post_attention_layernorm, for one, comes before the residual sum.
_LLAMA = _USUAL | {
    "self_attn.q_norm": "q_norm",
    "self_attn.k_norm": "k_norm",
    "post_attention_layernorm:input": "attn_residual",
    "post_attention_layernorm": "mlp_norm",
}

_POST_NORMS = {
    "post_attention_layernorm": "attn_post_norm",
    "post_feedforward_layernorm": "mlp_post_norm",
}


class _HeadsFirst(Fused):
    """One tap, from a tensor that is [batch, heads, columns, head size]."""

    def split(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        return [tensor.transpose(1, 2)]


# Each branch has a norm before it and a norm after it.
_GEMMA: Names = {
    **_USUAL,
    **_POST_NORMS,
    "self_attn.q_norm": _HeadsFirst({"layers.*.q_norm": 1}),
    "self_attn.k_norm": _HeadsFirst({"layers.*.k_norm": 1}),
    "pre_feedforward_layernorm:input": "attn_residual",
    "pre_feedforward_layernorm": "mlp_norm",
}

# Each branch reads the stream itself, and has only a norm after it.
_OLMO = {
    **_USUAL,
    **_POST_NORMS,
    "self_attn.q_norm": "q_norm",
    "self_attn.k_norm": "k_norm",
    "mlp:input": "attn_residual",
}

_MOE = {
    "mlp.gate": "router_logits",
    "mlp.experts:input[1]": "router_experts",
    "mlp.experts:input[2]": "router_weights",
    "mlp.experts": "experts",
    "mlp.shared_expert.gate_proj": "gate",
    "mlp.shared_expert.up_proj": "up",
    "mlp.shared_expert.down_proj:input": "act",
    "mlp.shared_expert": "shared_out",
    "mlp.shared_expert_gate": "shared_gate",
}


def _neox(config: PretrainedConfig) -> Names:
    names: dict[str, str | Fused] = {
        "input_layernorm": "attn_norm",
        "attention.query_key_value": Fused(_QKV, groups=config.num_attention_heads),
        "attention.dense:input": "attn",
        "attention": "attn_out",
        "post_attention_layernorm": "mlp_norm",
        "mlp.dense_h_to_4h": "up",
        "mlp.dense_4h_to_h:input": "act",
        "mlp": "mlp_out",
    }
    # A parallel layer adds its two branches first, and never forms this sum.
    if not config.use_parallel_residual:
        names["post_attention_layernorm:input"] = "attn_residual"
    return names
