"""Converts a checkpoint for llama.cpp, as the benchmark and the tests need it."""

import json
from pathlib import Path
from typing import Any

import gguf
import torch
import transformers


def write_gguf(source: str | Path, path: Path, dtype: str = "f32") -> Path:
    """Converts a llama or gpt2 checkpoint, given as a folder or a hub id, and returns `path`.

    `dtype` (f32, f16 or bf16) is that of the matrices. Without a tokenizer it takes only ids.
    """
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    config = model.config
    describe, convert = ARCHITECTURES[config.model_type]
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_file_type(gguf.LlamaFileType[FILE_TYPES[dtype]])
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    describe(writer, config)
    add_vocabulary(writer, source)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], 1000)
    for name, parameter in model.named_parameters():  # without a tied head, as llama.cpp expects
        weights = convert(config, name, parameter.detach()).contiguous()
        name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        is_matrix = weights.dim() == 2 and name != "position_embd.weight"
        stored = gguf.GGMLQuantizationType[dtype.upper() if is_matrix else "F32"]
        writer.add_tensor(name, gguf.quantize(weights.numpy(), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def describe_llama(writer: Any, config: Any) -> None:
    rope = config.rope_parameters
    assert rope["rope_type"] == "default", "scaled RoPE is not converted"
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def convert_llama(config: Any, name: str, weights: Any) -> Any:
    """llama.cpp rotates neighbours, and transformers the two halves of a head."""
    if ".q_proj." not in name and ".k_proj." not in name:
        return weights
    return weights.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)


def describe_gpt2(writer: Any, config: Any) -> None:
    writer.add_feed_forward_length(config.n_inner or 4 * config.n_embd)
    writer.add_layer_norm_eps(config.layer_norm_epsilon)


def convert_gpt2(config: Any, name: str, weights: Any) -> Any:
    """Conv1D holds its matrix transposed."""
    return weights.T if weights.dim() == 2 and ".h." in name else weights


ARCHITECTURES = {"llama": (describe_llama, convert_llama), "gpt2": (describe_gpt2, convert_gpt2)}
FILE_TYPES = {"f32": "ALL_F32", "f16": "MOSTLY_F16", "bf16": "MOSTLY_BF16"}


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
