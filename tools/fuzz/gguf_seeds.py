"""Writes seeds/*.gguf again: the smallest models of the architectures with layouts of their own.

Run it from the project's root, with tools/bench in PYTHONPATH.
"""

import tempfile
from pathlib import Path
from typing import Any

import gguf
import transformers
from gguf_file import write_gguf

TOKENS = ["<unk>", "<s>", "</s>", "a", "b", "ab", "\u2581", "<0x0A>"]
SIZES = {"vocab_size": len(TOKENS), "hidden_size": 4, "intermediate_size": 4}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 16}
HEADS = {"num_key_value_heads": 2, "head_dim": 2}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8}
LATENT = {"q_lora_rank": 2, "kv_lora_rank": 3, "qk_rope_head_dim": 2, "qk_nope_head_dim": 2}
LATENT |= {"v_head_dim": 2, "num_key_value_heads": 2, "first_k_dense_replace": 0, "n_group": 1}
LATENT |= {"topk_group": 1, "n_routed_experts": 2, "num_experts_per_tok": 1}
DELTA = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 2}
DELTA |= {"linear_value_head_dim": 2, "num_hidden_layers": 2, "full_attention_interval": 2}
MODELS: dict[str, dict[str, Any]] = {
    "llama": HEADS | {"hidden_size": 32, "rope_parameters": LLAMA3},
    "gpt_neox": {"hidden_size": 16},
    "gpt_oss": HEADS | EXPERTS,
    "deepseek_v3": LATENT | {"moe_intermediate_size": 2},
    "qwen3_5_text": HEADS | DELTA | {"head_dim": 8},
}


def add_vocabulary(writer: Any) -> None:
    writer.add_tokenizer_model("llama" if writer.arch == "llama" else "gpt2")
    writer.add_tokenizer_pre("gpt-4o")
    writer.add_token_list(TOKENS)
    writer.add_token_types([gguf.TokenType[n] for n in ["CONTROL"] * 3 + ["NORMAL"] * 5])
    writer.add_token_scores([-1.0] * len(TOKENS))
    writer.add_token_merges(["a b"])
    writer.add_chat_template("{{ bos_token }}")


for kind, options in MODELS.items():
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weights in model.parameters():
        weights.data.fill_(0.25)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        write_gguf(folder, Path(f"tools/fuzz/seeds/{kind}.gguf"), "q8_0", add_vocabulary)
