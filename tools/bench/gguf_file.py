"""Converts a checkpoint for llama.cpp, as the benchmark and the tests need it."""

import functools
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

Tensors = Iterator[tuple[str, Any]]

FILE_TYPES = {"f32": "ALL_F32", "f16": "MOSTLY_F16", "bf16": "MOSTLY_BF16", "q8_0": "MOSTLY_Q8_0"}
ARCHITECTURES = {name: name for name in ("llama", "qwen2", "qwen3", "gemma2", "phi3", "gpt2")} | {
    "mixtral": "llama",
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "gpt_neox": "gptneox",
    "gpt_oss": "gpt-oss",
    "deepseek_v3": "deepseek2",
}

# Keys of config.json that go over as they are, and the GGUFWriter's add_* for each.
PLAIN_KEYS = {
    "vocab_size": "vocab_size",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "head_count",
    "rms_norm_eps": "layer_norm_rms_eps",
    "layer_norm_eps": "layer_norm_eps",
    "layer_norm_epsilon": "layer_norm_eps",
    "sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "q_lora_rank": "q_lora_rank",
    "kv_lora_rank": "kv_lora_rank",
    "first_k_dense_replace": "leading_dense_block_count",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    "linear_conv_kernel_dim": "ssm_conv_kernel",
    "linear_key_head_dim": "ssm_state_size",
    "linear_num_key_heads": "ssm_group_count",
    "linear_num_value_heads": "ssm_time_step_rank",
}


def write_gguf(
    source: str | Path,
    path: Path,
    dtype: str = "f32",
    vocabulary: Callable[[Any], None] | None = None,
) -> Path:
    """Converts a checkpoint, given as a folder or a hub id, and returns `path`.

    `dtype` (f32, f16, bf16 or q8_0) is that of the matrices whose rows are whole blocks of it.
    Without a tokenizer it takes only ids; `vocabulary` gives the writer another one.
    """
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    config = model.config
    writer = gguf.GGUFWriter(path, ARCHITECTURES[config.model_type])
    writer.add_file_type(gguf.LlamaFileType[FILE_TYPES[dtype]])
    describe(writer, config)
    if vocabulary:
        vocabulary(writer)
    else:
        add_vocabulary(writer, source)

    for name, parameter in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        for own, weights in convert_and_rename(config, name, parameter):
            is_matrix = weights.dim() > 1 and not any(
                word in own for word in ("position_embd", "gate_inp", "conv1d", ".bias")
            )
            stored = gguf.GGMLQuantizationType[dtype.upper() if is_matrix else "F32"]
            if weights.shape[-1] % gguf.GGML_QUANT_SIZES[stored][0]:
                stored = gguf.GGMLQuantizationType.F16
            values = gguf.quantize(weights.contiguous().numpy(), stored)
            writer.add_tensor(own, values, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@functools.cache
def name_map(architecture: str, n_layers: int) -> Any:
    [number] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    return gguf.get_tensor_name_map(number, n_layers)


def convert_and_rename(config: Any, name: str, parameter: Any) -> Tensors:
    names = name_map(ARCHITECTURES[config.model_type], config.num_hidden_layers)
    for part, weights in convert(config, name, parameter):
        yield names.get_name(part, try_suffixes=(".weight", ".bias")) or part, weights


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def describe(writer: Any, config: Any) -> None:
    kind = config.model_type
    for key, field in PLAIN_KEYS.items():
        if value := getattr(config, key, None):
            getattr(writer, f"add_{field}")(value)
    if kind == "gpt2":
        writer.add_feed_forward_length(config.n_inner or 4 * config.n_embd)
        return
    if n_experts := getattr(config, "num_local_experts", 0) or getattr(config, "num_experts", 0):
        writer.add_expert_count(n_experts)
    describe_rope(writer, config)
    if kind == "deepseek_v3":
        describe_deepseek(writer, config)
    elif kind == "gpt_neox":
        writer.add_parallel_residual(config.use_parallel_residual)
    else:
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(head_size(config))
        writer.add_value_length(head_size(config))
    if kind == "gpt_oss":
        writer.add_expert_feed_forward_length(config.intermediate_size)
    if kind.startswith("qwen3_5"):
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
        writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
        writer.add_rope_dimension_sections([11, 11, 10, 0])


def describe_rope(writer: Any, config: Any) -> None:
    rope = config.rope_parameters
    if "full_attention" in rope:
        writer.add_rope_freq_base_swa(rope["sliding_attention"]["rope_theta"])
        rope = rope["full_attention"]
    n_turned = int(head_size(config) * rope.get("partial_rotary_factor", 1))
    writer.add_rope_dimension_count(n_turned)
    writer.add_rope_freq_base(rope["rope_theta"])
    kind, original = rope["rope_type"], rope.get("original_max_position_embeddings")
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
    if kind in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(original)
    if kind == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, n_turned, 2) / n_turned)
        scaled, _ = ROPE_INIT_FUNCTIONS[kind](config)
        writer.add_tensor("rope_freqs.weight", (plain / scaled).numpy())
    if kind == "longrope":
        growth = math.log(config.max_position_embeddings / original, original)
        writer.add_rope_scaling_attn_factors(math.sqrt(1 + growth))
        for table in ("long", "short"):
            factors = torch.tensor(rope[f"{table}_factor"], dtype=torch.float32)
            writer.add_tensor(f"rope_factors_{table}.weight", factors.numpy())


def describe_deepseek(writer: Any, config: Any) -> None:
    """llama.cpp absorbs the keys' and values' projections, and so has one large head of each."""
    writer.add_head_count_kv(1)
    writer.add_key_length(config.kv_lora_rank + config.qk_rope_head_dim)
    writer.add_value_length(config.kv_lora_rank)
    writer.add_key_length_mla(config.qk_nope_head_dim + config.qk_rope_head_dim)
    writer.add_value_length_mla(config.v_head_dim)
    writer.add_expert_weights_norm(config.norm_topk_prob)
    writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    if mscale := config.rope_parameters.get("mscale_all_dim"):
        writer.add_rope_scaling_yarn_log_mul(mscale / 10)


def regroup(weights: Any, *sizes: int, axis: int = 0) -> Any:
    """Splits an axis into `sizes`, and has the last two of those but one change places."""
    last = axis + len(sizes) - 1
    return weights.unflatten(axis, sizes).transpose(last - 2, last - 1).flatten(axis, last)


def convert(config: Any, name: str, weights: Any) -> Tensors:
    """Lays a tensor out as llama.cpp wants it, under names that the gguf package knows."""
    kind = config.model_type
    if kind.startswith(("gemma", "qwen3_5")) and name.endswith("norm.weight"):
        weights = weights if ".linear_attn." in name else weights + 1
    if ".experts." in name:
        yield from convert_experts(config, name, weights)
    elif ".linear_attn." in name:
        yield convert_delta_net(config, name, weights)
    elif kind in ("llama", "mixtral") and (".q_proj." in name or ".k_proj." in name):
        # llama.cpp rotates neighbours, and transformers the two halves of a head.
        yield name, regroup(weights, -1, 2, head_size(config) // 2, 1)
    elif ".query_key_value." in name:
        yield name, regroup(weights, -1, 3, head_size(config))
    elif ".kv_b_proj." in name:
        sizes = [config.qk_nope_head_dim, config.v_head_dim]
        keys, values = weights.unflatten(0, (-1, sum(sizes))).split(sizes, dim=1)
        yield name.replace("kv_b", "k_b"), keys.mT
        yield name.replace("kv_b", "v_b"), values
    elif kind == "gpt2" and weights.dim() == 2 and ".h." in name:
        yield name, weights.T  # Conv1D holds its matrix transposed
    else:
        name = name.replace("correction_bias", "correction.bias")
        yield name.replace(".sinks", ".sinks.weight"), weights


def convert_experts(config: Any, name: str, weights: Any) -> Tensors:
    layer, suffix = name.split(".")[2], "bias" if name.endswith("_bias") else "weight"
    is_oss = config.model_type == "gpt_oss"
    if is_oss and suffix == "weight":
        weights = weights.mT
    parts = {"down": weights}
    if "gate_up" in name:
        halves = (weights[:, ::2], weights[:, 1::2]) if is_oss else weights.chunk(2, dim=1)
        parts = dict(zip(("gate", "up"), halves, strict=True))
    for part, values in parts.items():
        yield f"blk.{layer}.ffn_{part}_exps.{suffix}", values


def convert_delta_net(config: Any, name: str, weights: Any) -> tuple[str, Any]:
    """In llama.cpp, the key heads take turns among the value heads."""
    n_keys = config.linear_num_key_heads
    sizes = (n_keys, config.linear_num_value_heads // n_keys, -1)
    if ".conv1d." in name or ".in_proj_qkv." in name:
        n = 2 * n_keys * config.linear_key_head_dim
        weights = torch.cat([weights[:n], regroup(weights[n:], *sizes)]).squeeze()
    elif ".norm." not in name:
        weights = regroup(weights, *sizes, axis=int(".out_proj." in name))
    if name.endswith(".A_log"):
        weights = -weights.exp()
    return name.replace(".dt_bias", ".dt_proj.bias"), weights


def add_vocabulary(writer: Any, source: str | Path) -> None:
    """Byte-level BPE, split as GPT-2 or SmolLM does."""
    if Path(source).is_dir() and not (Path(source) / "tokenizer.json").exists():
        writer.add_tokenizer_model("none")
        return
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    stages = json.loads(tokenizer.backend_tokenizer.to_str())
    assert stages["decoder"]["type"] == "ByteLevel", "only byte-level BPE is converted"
    added = {
        token["id"]: gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        for token in stages["added_tokens"]
    }
    ids = range(len(tokenizer))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm" if "Digits" in str(stages["pre_tokenizer"]) else "gpt-2")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_token_types([added.get(i, gguf.TokenType.NORMAL) for i in ids])
    writer.add_token_merges([" ".join(pair) for pair in stages["model"]["merges"]])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(tokenizer.encode("") == [tokenizer.bos_token_id])
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
