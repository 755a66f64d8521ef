"""In fp32, our tokens and logprobs are those of transformers."""

import pytest
import tiny
import tokenizers
import torch
import transformers
from tiny import GPT2, LLAMA


def assert_agreement(source, requests, tolerance, dtype=torch.float32):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=dtype, experts_implementation="eager"
    )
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
}


@pytest.mark.parametrize("name", TINY)
def test_tiny_checkpoint(name, detcheck, tmp_path):
    model_type, options, saving = TINY[name]
    folder = tiny.save(tmp_path / "model", model_type, options, **saving)
    scenario = {
        "model": folder,
        "engine": {"dtype": "fp32"},
        "prompts": [{"random": {"length": n, "seed": n}} for n in (1, 19, 300)],
        "generate": {"max_tokens": 12, "ignore_eos": True},
    }
    invariant = detcheck(scenario | {"vary": {"tp": [1, 2, 4, 8], "batch": [1, 5]}})
    assert_agreement(folder, invariant.requests, 2e-4)
    assert invariant.result["notes"] == []
    tuned = detcheck(scenario, "--set", "engine={dtype: fp32, numerics: tuned, tp: 4, batch: 3}")
    assert_agreement(folder, tuned.requests, 2e-4)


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
    assert_agreement(source, requests, 1e-3)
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
    assert_agreement(source, requests, 1e-3, torch.float64)
