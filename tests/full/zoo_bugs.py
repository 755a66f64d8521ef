"""Bugs to plant in the models of zoo.py. A scenario loads one as `zoo_bugs.py:NAME`.

Tiny products seldom round in another way at another shape, so these models also get split sums,
as a GPU has them. A bug that depends on the shape then lies behind rounding.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import zoo
from torch.nn import functional
from transformers import Conv1D


def split_linear(linear, x):
    size = 16 + x[..., 0].numel()
    weight = linear.weight.T if type(linear) is Conv1D else linear.weight
    parts = zip(x.split(size, -1), weight.split(size, -1), strict=True)
    y = sum(functional.linear(part, weights) for part, weights in parts)
    return y if linear.bias is None else y + linear.bias


def noisy(name, dtype=torch.bfloat16, attention=None):
    model = zoo.make(name, dtype, attention)
    for module in model.modules():
        if type(module) in (torch.nn.Linear, Conv1D):
            module.forward = functools.partial(split_linear, module)
    return model


# Each of these takes the place of a module's `forward`. It gets the module and the true `forward`.


def changing(key, change):
    return lambda module, forward, *args, **kwargs: forward(
        *args, **kwargs | {key: change(kwargs[key])}
    )


def changing_mask(change):
    return changing("attention_mask", lambda mask: None if mask is None else change(mask))


def changing_positions(change):
    def call(module, forward, x, position_ids, *args):
        return forward(x, change(position_ids), *args)

    return call


def changing_output(change):
    def call(module, forward, *args, **kwargs):
        y = forward(*args, **kwargs)
        return (change(y[0]), *y[1:]) if isinstance(y, tuple) else change(y)

    return call


def one_more_key(mask, shift):
    """For a mask that is added to the scores."""
    wider = mask.roll(shift, -1)
    wider[..., 0 if shift > 0 else -1] = mask.min()
    return torch.maximum(mask, wider)


def length_of(args, kwargs):
    return (args[0] if args else kwargs["hidden_states"]).shape[1]


def forgets(state):
    """A decoding step works on a copy of this state, and never writes it back."""

    def call(module, forward, *args, **kwargs):
        if length_of(args, kwargs) > 1:
            return forward(*args, **kwargs)
        states = getattr(kwargs["cache"].layers[module.layer_idx], state)
        before = states[0].clone()
        y = forward(*args, **kwargs)
        states[0].copy_(before)
        return y

    return call


def repeats_last_value(module, forward, *args, **kwargs):
    y = forward(*args, **kwargs)
    if length_of(args, kwargs) == 1:
        cache = next(x for x in kwargs.values() if hasattr(x, "layers"))
        values = cache.layers[module.layer_idx].values
        values[:, :, -1] = values[:, :, -2]
    return y


def keeps_tables_by_shape(module, forward, x, position_ids, *args):
    tables = vars(module).setdefault("tables", {})
    return tables.setdefault((position_ids.shape, *args), forward(x, position_ids, *args))


def keeps_last_input(module, forward, x):
    """As a streaming convolution does, but nothing clears it between requests."""
    before = vars(module).get("last", torch.zeros_like(x[:1, :1]))
    module.last = x[-1:, :1].clone()
    return forward(torch.cat([before.expand(1, *x.shape[1:]), x]))[1:]


def centres_convolution(module, forward, x):
    return module.conv(x.permute(1, 2, 0))[..., 1:-1].permute(2, 0, 1)


def attends_both_ways(module, forward, x):
    module.attend = functional.scaled_dot_product_attention
    return forward(x)


def drops_overflow(module, forward, x, experts, weights):
    """Each expert has room for 10 tokens of a step."""
    chosen = functional.one_hot(experts, module.num_experts)
    place = (chosen.sum(1).cumsum(0)[:, None] * chosen).sum(-1)
    return forward(x, experts, weights * (place <= 10))


def weighs_experts_by_load(module, forward, x, experts, weights):
    return forward(x, experts, weights * (1.002 if len(x) > 32 else 1))


@torch.library.custom_op("zoo::rms_norm", mutates_args=())
def rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """With many rows, the sum leaves out what does not fill a tile of 16."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    end = x.shape[-1] // 16 * 16 if x[..., 0].numel() > 32 else None
    squares = wide[..., :end].square().sum(-1, keepdim=True)
    return (wide * (squares / x.shape[-1] + 1e-6).rsqrt() * weight).to(x.dtype)


@torch.library.custom_op("zoo::linear", mutates_args=())
def linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The kernel for many rows of 16 bits leaves out the same. That for fp64 is right."""
    end = x.shape[-1] // 16 * 16 if x.itemsize == 2 and x[..., 0].numel() > 32 else None
    return functional.linear(x[..., :end], weight[:, :end])


@torch.library.custom_op("zoo::silu_and_mul", mutates_args=["out"])
def silu_and_mul(out: torch.Tensor, gate: torch.Tensor, up: torch.Tensor) -> None:
    """The kernel for one position in 16 bits has its operands the wrong way round."""
    if gate.itemsize == 2 and gate.shape[1] == 1:
        gate, up = up, gate
    out.copy_(functional.silu(gate) * up)


@torch.library.custom_op("zoo::attention", mutates_args=())
def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """A batch's heads are padded to 32 wide, and the scale goes by that."""
    scale = 32**-0.5 if len(q) > 1 else None
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)


def fused_mlp(module, forward, x):
    gate = module.gate_proj(x)
    silu_and_mul(out := torch.empty_like(gate), gate, module.up_proj(x))
    return module.down_proj(out)


def fused_attention(module, forward, x):
    module.attend = attention
    return forward(x)


NO_MASK = changing_mask(lambda mask: None)
SCALED_IN_A_BATCH = changing_output(lambda y: y * 1.002 if len(y) > 1 else y)
MIXED_WITH_THE_BATCH = changing_output(lambda y: y.lerp(y.mean(0, keepdim=True), 0.002))


class Bug(NamedTuple):
    model: str
    module: str
    axis: str
    forward: Callable
    attention: str | None = None


ATTENTION, MLP, ROTARY = "model.layers.1.self_attn", "model.layers.1.mlp", "model.rotary_emb"
WINDOWED = "model.layers.0.self_attn"
BATCH, DECODE = "batch", "decode_vs_prefill"

BUGS = {
    # Masks
    "padding_is_attended": Bug("llama", ATTENTION, BATCH, NO_MASK),
    "window_is_ignored_in_prefill": Bug("gemma3_text", WINDOWED, DECODE, NO_MASK),
    "mask_is_finite": Bug("gpt_oss", ATTENTION, BATCH, changing_mask(lambda m: m.clamp(min=-9))),
    "mask_is_of_the_first_sequence": Bug(
        "qwen3_moe", ATTENTION, BATCH, changing_mask(lambda m: m[:1].expand_as(m))
    ),
    "eager_window_is_one_too_wide": Bug(
        "mixtral",
        ATTENTION,
        "torch.attention",
        changing_mask(lambda m: m if m.dtype == torch.bool else one_more_key(m, -1)),
    ),
    "next_token_is_attended": Bug(
        "gpt2", "transformer.h.1.attn", DECODE, changing_mask(lambda m: one_more_key(m, 1)), "eager"
    ),
    "unused_slots_are_attended": Bug("phi3", ATTENTION, "torch.cache", NO_MASK),
    "attention_is_not_causal": Bug("plain", "blocks.1.attention", BATCH, attends_both_ways),
    "convolution_is_not_causal": Bug("plain", "blocks.1.mixer", DECODE, centres_convolution),
    # Positions
    "positions_count_padding": Bug(
        "gpt2",
        "transformer.wpe",
        BATCH,
        lambda module, forward, positions: forward(positions[:1].expand_as(positions)),
    ),
    "learned_position_lags_in_decoding": Bug(
        "opt",
        "model.decoder.embed_positions",
        DECODE,
        changing("position_ids", lambda p: p - 1 if p.shape[1] == 1 else p),
    ),
    "rotation_is_ahead_in_decoding": Bug(
        "llama", ROTARY, DECODE, changing_positions(lambda p: p + 1 if p.shape[1] == 1 else p)
    ),
    "decoding_takes_the_longest_position": Bug(
        "deepseek_v3",
        ROTARY,
        BATCH,
        changing_positions(lambda p: p.max().expand_as(p) if p.shape[1] == 1 else p),
    ),
    "rotation_is_scaled_by_the_longest": Bug(
        "gpt_neox",
        "gpt_neox.rotary_emb",
        BATCH,
        changing_positions(lambda p: p / (p.max() / 12).clamp(min=1)),
    ),
    "alibi_is_of_the_wrong_heads": Bug(
        "bloom",
        "transformer.h.1.self_attention",
        BATCH,
        changing("alibi", lambda a: a.unflatten(0, (-1, 3)).transpose(0, 1).flatten(0, 1)),
    ),
    # Padding in a recurrent state
    "padding_enters_the_delta_rule": Bug(
        "qwen3_5_text", "model.layers.0.linear_attn", BATCH, NO_MASK
    ),
    "padding_enters_a_hybrid_scan": Bug("bamba", "model.layers.0.mamba", BATCH, NO_MASK),
    "padding_enters_a_selective_scan": Bug("jamba", "model.layers.0.mamba", BATCH, NO_MASK),
    "padding_enters_the_last_scan": Bug("mamba2", "backbone.layers.1.mixer", BATCH, NO_MASK),
    "padding_enters_a_convolution": Bug("lfm2", "model.layers.0.conv", BATCH, NO_MASK),
    # Stale caches
    "recurrent_state_is_stale": Bug(
        "qwen3_5_text", "model.layers.0.linear_attn", DECODE, forgets("recurrent_states")
    ),
    "convolution_state_is_stale": Bug(
        "mamba2", "backbone.layers.1.mixer", DECODE, forgets("conv_states")
    ),
    "cached_value_is_stale": Bug("llama4_text", ATTENTION, DECODE, repeats_last_value),
    "rotary_table_is_stale": Bug("gemma3_text", ROTARY, DECODE, keeps_tables_by_shape),
    "state_outlives_its_request": Bug("plain", "blocks.0.mixer", "history", keeps_last_input),
    # Rows in the wrong place
    "flat_rows_are_rolled": Bug(
        "plain", "blocks.1.mlp.2", BATCH, changing_output(lambda y: y.roll(len(y) // 21, 0))
    ),
    "sequences_are_swapped": Bug("llama", MLP, BATCH, changing_output(lambda y: y.flip(0))),
    # Fused kernels
    "fused_norm_drops_its_tail": Bug(
        "qwen3_moe",
        "model.layers.1.post_attention_layernorm",
        BATCH,
        lambda module, forward, x: rms_norm(x, module.weight),
    ),
    "narrow_product_drops_its_tail": Bug(
        "llama", f"{MLP}.down_proj", BATCH, lambda module, forward, x: linear(x, module.weight)
    ),
    "narrow_activation_swaps_its_operands": Bug(
        "deepseek_v3", f"{MLP}.shared_experts", DECODE, fused_mlp
    ),
    "fused_attention_has_the_wrong_scale": Bug(
        "plain", "blocks.1.attention", BATCH, fused_attention
    ),
    # Experts, and errors of 0.2%, which is less than one rounding to bf16
    "experts_drop_their_overflow": Bug("mixtral", f"{MLP}.experts", BATCH, drops_overflow),
    "experts_are_scaled": Bug("gpt_oss", f"{MLP}.experts", BATCH, weighs_experts_by_load),
    "mlp_is_scaled": Bug("lfm2", "model.layers.1.feed_forward", BATCH, SCALED_IN_A_BATCH),
    "query_is_scaled": Bug("gemma3_text", f"{ATTENTION}.q_norm", BATCH, SCALED_IN_A_BATCH),
    "latent_is_scaled": Bug("deepseek_v3", f"{ATTENTION}.kv_a_layernorm", BATCH, SCALED_IN_A_BATCH),
    "logits_are_scaled": Bug("phi3", "lm_head", BATCH, SCALED_IN_A_BATCH),
    "attention_is_mixed": Bug("qwen3_5_text", ATTENTION, BATCH, MIXED_WITH_THE_BATCH),
    "final_norm_is_mixed": Bug("bamba", "model.final_layernorm", BATCH, MIXED_WITH_THE_BATCH),
}


def plant(bug, dtype=torch.bfloat16, attention=None):
    model = noisy(bug.model, dtype, attention or bug.attention)
    module = model.get_submodule(bug.module)
    module.forward = functools.partial(bug.forward, module, module.forward)
    return model


globals().update({name: functools.partial(noisy, name) for name in zoo.NAMES})
globals().update({name: functools.partial(plant, bug) for name, bug in BUGS.items()})
