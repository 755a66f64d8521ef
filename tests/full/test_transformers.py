"""In fp32, our tokens and logprobs are those of transformers."""

import json

import pytest
import safetensors.torch
import tiny
import tokenizers
import torch
import transformers
from tiny import GPT2, LLAMA


def load(source, dtype=torch.float32, kind=transformers.AutoModelForCausalLM):
    return kind.from_pretrained(
        source, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )


def assert_agreement(model, requests, tolerance):
    worst = 0
    for request in requests:
        prompt, output = request["prompt_ids"], request["output_ids"]
        with torch.inference_mode():
            logits = model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1]
        # If each token is the argmax after those before it, greedy decoding gives these tokens.
        assert logits.argmax(-1).tolist() == output
        logprobs = logits.double().log_softmax(-1)[range(len(output)), output]
        worst = max(worst, (logprobs - torch.tensor(request["logprobs"])).abs().max().item())
    print(f"largest logprob gap: {worst:.1e}")
    assert worst < tolerance


LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 100,
}
LINEAR = {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}

NEOX = {key: value for key, value in LLAMA.items() if key != "num_key_value_heads"}
NEOX |= {"hidden_size": 96}
WINDOWS = {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 1}
MIXTRAL = LLAMA | {"num_local_experts": 5, "num_experts_per_tok": 3, "intermediate_size": 43}
QWEN_MOE = LLAMA | {
    "num_hidden_layers": 4,
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 37,
    "shared_expert_intermediate_size": 50,
}
QWEN3_MOE = {key: value for key, value in QWEN_MOE.items() if not key.startswith("shared")}
QWEN3_MOE |= {"head_dim": 18}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100}
PHI3 = LLAMA | {"pad_token_id": 0}
# The longest prompt of these tests takes the long table, and the others the short one.
LONGROPE = PHI3 | {"original_max_position_embeddings": 31}
TABLES = {"short_factor": [1.0, 1.1, 1.2, 1.5, 2.0, 2.5], "long_factor": [1.5, 2, 4, 9, 20, 30.5]}
HALVES = {key: factors[:3] for key, factors in TABLES.items()} | {"partial_rotary_factor": 0.5}
GEMMA = LLAMA | {"head_dim": 18, "query_pre_attn_scalar": 25, "sliding_window": 37}
GEMMA |= {"num_hidden_layers": 3}
GEMMA3 = GEMMA | {"sliding_window_pattern": 3}
GEMMA3_ROPE = {
    "rope_theta": 9000,
    "rope_local_base_freq": 300,
    "rope_scaling": {"rope_type": "linear", "factor": 8},
}
GPT_OSS = MIXTRAL | {"head_dim": 18, "sliding_window": 37, "swiglu_limit": 1.5}
DEEPSEEK = LLAMA | {"num_key_value_heads": 6, "num_hidden_layers": 3, "first_k_dense_replace": 1}
DEEPSEEK |= {"q_lora_rank": 29, "kv_lora_rank": 21, "qk_rope_head_dim": 10, "qk_nope_head_dim": 13}
DEEPSEEK |= {"v_head_dim": 11, "n_routed_experts": 15, "n_group": 5, "topk_group": 2}
DEEPSEEK |= {"num_experts_per_tok": 4, "moe_intermediate_size": 19, "rms_norm_eps": 0.01}
KIMI = DEEPSEEK | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827}
PLAINEST = {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}
HYBRID = LLAMA | {"head_dim": 24, "num_hidden_layers": 3, "full_attention_interval": 2}
HYBRID |= {"linear_num_key_heads": 3, "linear_num_value_heads": 6}
HYBRID |= {"linear_key_head_dim": 10, "linear_value_head_dim": 7}
HYBRID_MOE = {
    key: value for key, value in (QWEN_MOE | HYBRID).items() if key != "intermediate_size"
}
HYBRID_MOE |= {
    "linear_num_value_heads": 9,
    "linear_value_head_dim": 14,
    "linear_conv_kernel_dim": 3,
}
FUSED = {"save_original_format": False}

TINY = {
    "mistral": ("mistral", LLAMA | {"sliding_window": 21}, {}),
    "mistral-no-window": ("mistral", LLAMA | {"sliding_window": None, "head_dim": 20}, {}),
    "qwen2": ("qwen2", LLAMA | {"tie_word_embeddings": True}, {}),
    "qwen2-windows": ("qwen2", LLAMA | WINDOWS, {}),
    "qwen2-windows-old": ("qwen2", LLAMA | WINDOWS, {"old_spelling": {"rope_theta": 1e6}}),
    "qwen3": ("qwen3", LLAMA | {"head_dim": 18}, {}),
    "neox": ("gpt_neox", NEOX, {}),
    "neox-serial": ("gpt_neox", NEOX | {"use_parallel_residual": False}, {}),
    "neox-old": ("gpt_neox", NEOX, {"old_spelling": {"rotary_pct": 0.5, "rotary_emb_base": 900}}),
    "mixtral": ("mixtral", MIXTRAL, {}),
    "mixtral-fused": ("mixtral", MIXTRAL | {"sliding_window": 50}, FUSED),
    "qwen2-moe": ("qwen2_moe", QWEN_MOE | {"mlp_only_layers": [0, 2]}, {}),
    "qwen2-moe-fused": (
        "qwen2_moe",
        QWEN_MOE | {"decoder_sparse_step": 2, "norm_topk_prob": True, "qkv_bias": False},
        FUSED,
    ),
    "qwen2-moe-windows-old": ("qwen2_moe", QWEN_MOE | WINDOWS, {"old_spelling": {}}),
    "gpt2": ("gpt2", GPT2, {}),
    "gpt2-erf-untied": (
        "gpt2",
        GPT2 | {"activation_function": "gelu", "n_inner": 77, "tie_word_embeddings": False},
        {},
    ),
    "llama": ("llama", LLAMA, {}),
    "llama-tied-sharded": (
        "llama",
        LLAMA | {"tie_word_embeddings": True},
        {"max_shard_size": "99KB"},
    ),
    "llama-biases": ("llama", LLAMA | {"attention_bias": True, "mlp_bias": True}, {}),
    "llama-own-head-size": ("llama", LLAMA | {"head_dim": 22, "num_key_value_heads": 1}, {}),
    "llama-saved-in-fp16": ("llama", LLAMA, {"dtype": torch.float16}),
    "llama-linear": ("llama", LLAMA | {"rope_parameters": LINEAR}, {}),
    "llama-llama3": ("llama", LLAMA | {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}}, {}),
    "llama-linear-old": (
        "llama",
        LLAMA,
        {"old_spelling": {"rope_theta": 700, "rope_scaling": {"type": "linear", "factor": 2.0}}},
    ),
    "llama-llama3-old": ("llama", LLAMA, {"old_spelling": {"rope_scaling": LLAMA3}}),
    "qwen3-moe": ("qwen3_moe", QWEN3_MOE | {"norm_topk_prob": True, "mlp_only_layers": [1]}, {}),
    "qwen3-moe-fused": ("qwen3_moe", QWEN3_MOE | WINDOWS | {"attention_bias": True}, FUSED),
    "qwen3-yarn-old": ("qwen3", LLAMA | {"head_dim": 18}, {"old_spelling": {"rope_scaling": YARN}}),
    "llama-yarn": (
        "llama",
        LLAMA
        | {
            "rope_parameters": YARN
            | {"truncate": False, "beta_fast": 8, "mscale": 2.0, "mscale_all_dim": 0.7}
        },
        {},
    ),
    "gemma2": (
        "gemma2",
        GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0},
        {},
    ),
    "gemma2-uncapped-old": (
        "gemma2",
        GEMMA | {"attn_logit_softcapping": None, "final_logit_softcapping": None},
        {"old_spelling": {}},
    ),
    "gemma3": ("gemma3_text", GEMMA3, {}),
    "gemma3-old": (
        "gemma3_text",
        GEMMA3,
        {"old_spelling": GEMMA3_ROPE | {"sliding_window_pattern": 2}},
    ),
    "gpt-oss": ("gpt_oss", GPT_OSS, {}),
    "gpt-oss-square": (
        "gpt_oss",
        GPT_OSS | {"intermediate_size": 72, "rope_parameters": YARN},
        {"old_spelling": {}},
    ),
    "deepseek": (
        "deepseek_v3",
        DEEPSEEK | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.8}},
        {},
    ),
    "deepseek-plain-fused": ("deepseek_v3", DEEPSEEK | PLAINEST | {"n_shared_experts": 2}, FUSED),
    "qwen3.5": ("qwen3_5_text", HYBRID | {"attention_bias": True}, {}),
    "qwen3.5-moe-fused": ("qwen3_5_moe_text", HYBRID_MOE, FUSED),
    "phi3": ("phi3", PHI3 | {"sliding_window": 47}, {}),
    "phi3-longrope": (
        "phi3",
        LONGROPE | {"rope_parameters": {"rope_type": "longrope"} | HALVES},
        {},
    ),
    "phi3-su-old": (
        "phi3",
        LONGROPE,
        {
            "old_spelling": {
                "rope_scaling": {"type": "su", "original_max_position_embeddings": 31} | TABLES
            }
        },
    ),
}


def check(detcheck, folder, model):
    """Returns the notes."""
    scenario = {
        "model": str(folder),
        "engine": {"dtype": "fp32"},
        "prompts": [{"random": {"length": n, "seed": n}} for n in (1, 19, 300)],
        "generate": {"max_tokens": 12, "ignore_eos": True},
    }
    invariant = detcheck(scenario | {"vary": {"tp": [1, 2, 4, 8], "batch": [1, 5]}})
    assert_agreement(model, invariant.requests, 2e-4)
    tuned = detcheck(
        scenario | {"audit": True},
        "--set",
        "engine={dtype: fp32, numerics: tuned, tp: 4, batch: 3}",
    )
    assert_agreement(model, tuned.requests, 2e-4)
    return invariant.result["notes"]


@pytest.mark.parametrize("name", TINY)
def test_tiny_checkpoint(name, detcheck, tmp_path):
    model_type, options, saving = TINY[name]
    folder = tiny.save(tmp_path / "model", model_type, options, **saving)
    assert check(detcheck, folder, load(folder)) == []


MROPE = {
    "rope_type": "default",
    "rope_theta": 700,
    "mrope_section": [3, 3, 3],
    "mrope_interleaved": True,
}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
QWEN_VISION |= {"out_hidden_size": 72, "deepstack_visual_indexes": [0]}
VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
MULTIMODAL = {
    "qwen3_vl": (LLAMA | {"head_dim": 18, "rope_parameters": MROPE}, QWEN_VISION),
    "qwen3_vl_moe": (QWEN3_MOE | {"rope_parameters": MROPE}, QWEN_VISION),
    "gemma3": (GEMMA3, VISION),
    "qwen3_5_moe": (HYBRID_MOE, QWEN_VISION),
    "llava": (LLAMA, VISION),
    "mistral3": (LLAMA | {"model_type": "mistral", "sliding_window": None}, VISION),
}


# Two spellings of the tensors: as the models were published, and as transformers holds them.
@pytest.mark.parametrize("is_original", [True, False])
@pytest.mark.parametrize("name", MULTIMODAL)
def test_text_model_of_a_multimodal_checkpoint(name, is_original, detcheck, tmp_path):
    text, vision = MULTIMODAL[name]
    text = text | {"vocab_size": tiny.VOCAB}
    config = transformers.AutoConfig.for_model(name, text_config=text, vision_config=dict(vision))
    torch.manual_seed(1)
    kind, folder = transformers.AutoModelForImageTextToText, tmp_path / "model"
    tiny.randomise(kind.from_config(config)).save_pretrained(
        folder, save_original_format=is_original
    )
    if name == "qwen3_vl_moe" and is_original:
        path = folder / "model.safetensors"
        tensors = safetensors.torch.load_file(path)
        for key, tensor in tensors.items():
            if key.endswith(("experts.gate_up_proj", "experts.down_proj")):
                is_turned = tensor.shape[1] == (72 if "gate_up" in key else 37)
                tensors[key] = tensor if is_turned else tensor.transpose(1, 2).contiguous()
        safetensors.torch.save_file(tensors, path)
    (note,) = check(detcheck, folder, load(folder, kind=kind))
    assert "the vision weights" in note


@pytest.mark.parametrize("width", [36, 72])
def test_transposed_experts_of_which_one_matrix_is_square(width, detcheck, tmp_path):
    text, vision = MULTIMODAL["qwen3_vl_moe"]
    text = text | {"vocab_size": tiny.VOCAB, "moe_intermediate_size": width}
    config = transformers.AutoConfig.for_model(
        "qwen3_vl_moe", text_config=text, vision_config=dict(vision)
    )
    torch.manual_seed(1)
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    tensors = {
        name: tensor.transpose(1, 2).contiguous() if ".experts." in name else tensor
        for name, tensor in tiny.randomise(model).state_dict().items()
    }
    config.save_pretrained(tmp_path / "model")
    safetensors.torch.save_file(tensors, tmp_path / "model/model.safetensors")
    check(detcheck, tmp_path / "model", model.eval())


def test_kimi(detcheck, tmp_path):
    """K2 is DeepSeek-V3 by another name, and K2.5 wraps it."""
    twin = tiny.save(tmp_path / "twin", "deepseek_v3", KIMI)
    text = json.loads((tmp_path / "twin/config.json").read_text()) | {"model_type": "kimi_k2"}
    text |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    tensors = safetensors.torch.load_file(tmp_path / "twin/model.safetensors")
    tensors = {f"language_model.{name}": tensor for name, tensor in tensors.items()}
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "kimi_k25", "text_config": text}))
    safetensors.torch.save_file(
        tensors | {"mm_projector.proj.0.bias": torch.ones(1)}, folder / "model.safetensors"
    )
    (note,) = check(detcheck, folder, load(twin))
    assert "the vision weights" in note


def test_first_qwen(detcheck, tmp_path):
    """transformers lacks it. Within `seq_length` it is Qwen2 without GQA, under other names."""
    twin = load(tiny.save(tmp_path / "twin", "qwen2", LLAMA | {"num_key_value_heads": 6}))
    old, tensors = twin.state_dict(), {}
    names = {
        "lm_head": "lm_head",
        "transformer.wte": "model.embed_tokens",
        "transformer.ln_f": "model.norm",
    }
    parts = {
        "ln_1": "input_layernorm",
        "ln_2": "post_attention_layernorm",
        "attn.c_proj": "self_attn.o_proj",
    }
    parts |= {"mlp.w1": "mlp.up_proj", "mlp.w2": "mlp.gate_proj", "mlp.c_proj": "mlp.down_proj"}
    for i in range(2):
        names |= {f"transformer.h.{i}.{a}": f"model.layers.{i}.{b}" for a, b in parts.items()}
        for kind in ("weight", "bias"):
            qkv = [old[f"model.layers.{i}.self_attn.{x}_proj.{kind}"] for x in "qkv"]
            tensors[f"transformer.h.{i}.attn.c_attn.{kind}"] = torch.cat(qkv)
    tensors |= {f"{a}.weight": old[f"{b}.weight"] for a, b in names.items()}
    config = {"model_type": "qwen", "architectures": ["QWenLMHeadModel"], "no_bias": True}
    config |= {"auto_map": {"AutoModelForCausalLM": "modeling_qwen.QWenLMHeadModel"}}
    config |= {"vocab_size": tiny.VOCAB, "hidden_size": 72, "intermediate_size": 2 * 267}
    config |= {
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "kv_channels": 12,
        "seq_length": 312,
    }
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    (note,) = check(detcheck, folder, twin)
    assert "the context ends at seq_length, 312" in note
    too_long = detcheck({"model": str(folder), "prompts": [{"random": {"length": 300}}]})
    assert too_long.status == 2
    assert "context holds 312" in too_long.err


def test_the_scenario_that_is_offered_for_another_family_runs(detcheck, tmp_path, torch_host):
    folder = tiny.save(tmp_path / "model", "olmo2", LLAMA)
    refused = detcheck({"model": folder, "prompts": [{"ids": [1]}]})
    assert refused.status == 2
    path = tmp_path / "offered.yaml"
    path.write_text(refused.err[refused.err.index("{torch:") :])
    settings = [
        f"torch.host={torch_host}",
        "prompts=[{ids: [1, 2]}]",
        "compare=tokens",
        "generate.max_tokens=2",
    ]
    done = detcheck(str(path.with_suffix("")), *(f"--set={setting}" for setting in settings))
    assert done.status == 0, done.out + done.err


@pytest.mark.parametrize(
    "name, arguments", [("gpt2", []), ("smollm2", ["--set=generate.max_tokens=6"])]
)
def test_shipped_scenario_on_real_weights(name, arguments, detcheck):
    """A diagnosis makes many runs, so those of SmolLM2 are short. `make nightly` has it whole."""
    shipped = detcheck(name, *arguments)
    assert shipped.status == 0, shipped.out + shipped.err
    source = shipped.result["model"]["name"]

    plain = ["engine={dtype: fp32}", "vary={restarts: 2}", "expect=identical", "golden=null"]
    requests = detcheck(name, *(f"--set={setting}" for setting in plain)).requests
    assert_agreement(load(source), requests, 1e-3)
    tokenizer = tokenizers.Tokenizer.from_pretrained(source)
    for prompt, request in zip(shipped.result["prompts"], requests, strict=True):
        assert tokenizer.encode(prompt["text"]).ids == request["prompt_ids"]
        assert tokenizer.decode(request["output_ids"], skip_special_tokens=False) == request["text"]


@pytest.mark.slow
def test_pythia(detcheck):
    source = "EleutherAI/pythia-70m"
    prompts = ["The quickest way to find a bug is to", "def f(x):\n        return cafe\u0301"]
    scenario = {"model": source, "engine": {"dtype": "fp32"}, "prompts": prompts}
    requests = detcheck(scenario | {"vary": {"tp": [1, 3]}}).requests
    # This model magnifies fp32's rounding: transformers is 6e-4 from its own fp64 result.
    assert_agreement(load(source, torch.float64), requests, 1e-3)
