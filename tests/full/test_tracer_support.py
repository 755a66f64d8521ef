"""For the tracers' tests: tiny models, a reader of traces, and every tap computed afresh."""

import itertools
import json
from dataclasses import dataclass

import tiny
import torch
import transformers
from safetensors import safe_open
from torch.nn import functional

NEOX = {key: value for key, value in tiny.LLAMA.items() if key != "num_key_value_heads"}
NEOX |= {"hidden_size": 96}
MOE = tiny.LLAMA | {"num_experts_per_tok": 3, "intermediate_size": 40}
QWEN_MOE = MOE | {"num_experts": 7, "moe_intermediate_size": 24, "mlp_only_layers": [0]}

FAMILIES = {
    "gpt2": ("gpt2", tiny.GPT2),
    "llama": ("llama", tiny.LLAMA | {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", tiny.LLAMA | {"sliding_window": 5}),
    "qwen2": ("qwen2", tiny.LLAMA),
    "qwen3": ("qwen3", tiny.LLAMA | {"head_dim": 18}),
    "mixtral": ("mixtral", MOE | {"num_local_experts": 5}),
    "qwen2_moe": ("qwen2_moe", QWEN_MOE | {"shared_expert_intermediate_size": 50}),
    "qwen3_moe": ("qwen3_moe", QWEN_MOE | {"norm_topk_prob": True}),
    "gpt_neox": ("gpt_neox", NEOX),
    "gpt_neox_serial": ("gpt_neox", NEOX | {"use_parallel_residual": False}),
}


def build(family, **options):
    """A seeded model that never ends a sequence. Other model types get a llama's sizes."""
    torch.manual_seed(1)
    model_type, sizes = FAMILIES.get(family, (family, tiny.LLAMA))
    special = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=tiny.VOCAB, **special, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config, **options)
    with torch.no_grad():
        for name, weights in model.named_parameters():
            is_scale = weights.dim() == 1 and not name.endswith("bias")
            weights.normal_(1 if is_scale else 0, 0.3 if weights.dim() == 1 else 0.15)
    return model.eval()


@dataclass
class Trace:
    tokens: list[int]
    taps: dict[str, torch.Tensor]
    positions: dict[str, list[int]]
    metadata: dict[str, str]  # without the order
    order: list[str] | None = None


def read(path):
    """Also checks the rules of the format."""
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        trace = Trace(tensors.pop("tokens").tolist(), {}, {}, file.metadata())
    assert trace.metadata["detcheck_trace"] == "1"
    every = torch.arange(len(trace.tokens), dtype=torch.int32)
    for name, rows in tensors.items():
        if not name.endswith(".positions"):
            positions = tensors.get(f"{name}.positions", every)
            assert positions.dtype == torch.int32
            assert positions.tolist() == sorted(set(positions.tolist()) & set(every.tolist()))
            assert rows.dim() == 2 and len(rows) == len(positions)
            trace.taps[name], trace.positions[name] = rows, positions.tolist()
    if "order" in trace.metadata:
        trace.order = json.loads(trace.metadata.pop("order"))
        assert sorted(trace.order) == sorted(trace.taps)
    return trace


def read_all(folder):
    paths = sorted(folder.iterdir())
    assert [path.name for path in paths] == [f"{i:04}.safetensors" for i in range(len(paths))]
    return [read(path) for path in paths]


# Each tap of a layer, and those that it is computed from.
INPUTS = {
    "q k v": "attn_norm",
    "q_norm q_rope": "q",
    "k_norm k_rope": "k",
    "q_rope": "q_norm",
    "k_rope": "k_norm",
    "kv_cache": "k k_rope v",
    "attn": "q q_rope k k_rope v kv_cache",
    "attn_out": "attn",
    "attn_post_norm": "attn_out",
    "attn_residual": "attn_out attn_post_norm",
    "mlp_norm": "attn_residual",
    "gate up router_logits shared_gate": "attn_residual mlp_norm",
    "act": "gate up",
    "router_experts router_weights": "router_logits",
    "expert_gate expert_up": "router_experts",
    "expert_act": "expert_gate expert_up",
    "expert_out": "expert_act",
    "experts": "expert_out router_weights",
    "shared_out": "act",
    "shared_expert": "shared_out shared_gate",
    "mlp_out": "act experts shared_expert",
    "mlp_post_norm": "mlp_out",
    "out": "attn_out mlp_out mlp_post_norm",
}


def assert_order_is_causal(trace):
    """In a trace of all the taps of two layers, each comes after its inputs."""
    place = {tap: i for i, tap in enumerate(trace.order)}
    ends = [tap for tap in ("final_norm", "logits", "scores", "token") if tap in place]
    assert trace.order[0] == "embed" and trace.order[-len(ends) :] == ends
    layers = [tap.split(".")[1] for tap in trace.order[1 : -len(ends)]]
    assert layers == sorted(layers)
    for outputs, inputs in INPUTS.items():
        for layer, output, source in itertools.product("01", outputs.split(), inputs.split()):
            before, after = (place.get(f"layers.{layer}.{kind}") for kind in (source, output))
            assert None in (before, after) or before < after, (source, output)


def assert_close(got, want, tolerance, tap):
    """The tolerance is a share of the tap's largest element."""
    assert got.shape == want.shape, tap
    error = (got.double() - want.double()).abs().max() / want.double().abs().max()
    assert error <= tolerance, f"{tap} is off by {error:.1e}"


@torch.no_grad()
def forward_in_fp64(model, tokens):
    """Every tap in order of execution. It reads the model's weights, and runs none of its code."""
    config, body, taps = model.config, model.base_model, {}
    ids = torch.tensor(tokens)
    x = model.get_input_embeddings().weight[ids].double()
    if config.model_type == "gpt2":
        x += body.wpe.weight[: len(ids)]
    taps["embed"] = x
    for index, layer in enumerate(part(body, "h", "layers")):
        t = {"attn_norm": norm(part(layer, "ln_1", "input_layernorm"), x)}
        attention(t, config, part(layer, "attn", "attention", "self_attn"))
        attended = x + t["attn_out"]
        if not getattr(config, "use_parallel_residual", False):
            x = t["attn_residual"] = attended
        t["mlp_norm"] = norm(part(layer, "ln_2", "post_attention_layernorm"), x)
        is_sparse = hasattr(layer.mlp, "experts")
        t["mlp_out"] = (mixture if is_sparse else mlp)(t, config, layer.mlp)
        x = t["out"] = attended + t["mlp_out"]
        taps |= {f"layers.{index}.{kind}": rows for kind, rows in t.items()}
    taps["final_norm"] = norm(part(body, "ln_f", "final_layer_norm", "norm"), x)
    taps["logits"] = linear(model.get_output_embeddings(), taps["final_norm"])
    return {tap: rows.flatten(1) for tap, rows in taps.items()}


def part(module, *names):
    return next(getattr(module, name) for name in names if hasattr(module, name))


def linear(module, x):
    weight = module.weight if type(module).__name__ == "Conv1D" else module.weight.T
    return x @ weight.double() + (0 if getattr(module, "bias", None) is None else module.bias)


def norm(module, x):
    if isinstance(module, torch.nn.LayerNorm):
        return functional.layer_norm(x, x.shape[-1:], eps=module.eps) * module.weight + module.bias
    return functional.rms_norm(x, x.shape[-1:], eps=module.variance_epsilon) * module.weight


def rope(x, theta, partial_rotary_factor=1, **_):
    half = int(x.shape[-1] * partial_rotary_factor) // 2
    angles = torch.arange(len(x))[:, None, None] * theta ** (-torch.arange(half).double() / half)
    turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * torch.exp(1j * angles)
    return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], -1)


def attention(t, config, block):
    """Holds q, k and v as [tokens, heads, head size]."""
    x, n_heads = t["attn_norm"], config.num_attention_heads
    if hasattr(block, "c_attn"):
        q, k, v = linear(block.c_attn, x).view(len(x), 3, n_heads, -1).unbind(1)
    elif hasattr(block, "query_key_value"):
        q, k, v = linear(block.query_key_value, x).view(len(x), n_heads, 3, -1).unbind(2)
    else:
        projections = (block.q_proj, block.k_proj, block.v_proj)
        q, k, v = (linear(p, x).view(len(x), -1, block.head_dim) for p in projections)
    t |= {"q": q, "k": k, "v": v}
    if hasattr(block, "q_norm"):
        q, k = t["q_norm"], t["k_norm"] = norm(block.q_norm, q), norm(block.k_norm, k)
    if options := getattr(config, "rope_parameters", None):
        q, k = (rope(each, options["rope_theta"], **options) for each in (q, k))
        t |= {"q_rope": q, "k_rope": k}
    t["kv_cache"] = torch.cat([k, v], 1)

    k, v = (each.repeat_interleave(n_heads // each.shape[1], 1) for each in (k, v))
    age = torch.arange(len(x))[:, None] - torch.arange(len(x))
    hidden = (age < 0) | (age >= (getattr(config, "sliding_window", None) or len(x)))
    scores = torch.einsum("ihd,jhd->hij", q, k) / q.shape[-1] ** 0.5
    t["attn"] = torch.einsum("hij,jhd->ihd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v)
    t["attn_out"] = linear(part(block, "c_proj", "dense", "o_proj"), t["attn"].flatten(1))


def mlp(t, config, block):
    if hasattr(block, "gate_proj"):
        t["gate"] = linear(block.gate_proj, t["mlp_norm"])
    t["up"] = linear(part(block, "c_fc", "dense_h_to_4h", "up_proj"), t["mlp_norm"])
    if "gate" in t:
        t["act"] = functional.silu(t["gate"]) * t["up"]
    else:
        is_gpt2 = config.model_type == "gpt2"
        t["act"] = functional.gelu(t["up"], approximate="tanh" if is_gpt2 else "none")
    return linear(part(block, "c_proj", "dense_4h_to_h", "down_proj"), t["act"])


def mixture(t, config, block):
    x = t["mlp_norm"]
    t["router_logits"] = linear(block.gate, x)
    weights, chosen = t["router_logits"].softmax(-1).topk(config.num_experts_per_tok)
    if getattr(config, "norm_topk_prob", True):
        weights = weights / weights.sum(-1, keepdim=True)
    t |= {"router_experts": chosen, "router_weights": weights}
    both = torch.einsum("tsod,td->tso", block.experts.gate_up_proj[chosen].double(), x)
    t["expert_gate"], t["expert_up"] = both.chunk(2, -1)
    t["expert_act"] = functional.silu(t["expert_gate"]) * t["expert_up"]
    down = block.experts.down_proj[chosen].double()
    t["expert_out"] = torch.einsum("tsod,tsd->tso", down, t["expert_act"])
    t["experts"] = (t["expert_out"] * weights[..., None]).sum(1)
    if not hasattr(block, "shared_expert"):
        return t["experts"]
    t["shared_out"] = mlp(t, config, block.shared_expert)
    t["shared_gate"] = linear(block.shared_expert_gate, x)
    t["shared_expert"] = t["shared_gate"].sigmoid() * t["shared_out"]
    return t["experts"] + t["shared_expert"]
