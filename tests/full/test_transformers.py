"""In fp32, our tokens and logprobs are those of transformers."""

import pytest
import tiny
import tokenizers
import torch
import transformers
from tiny import GPT2, LLAMA


def assert_agreement(source, requests, tolerance):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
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

TINY = {
    "gpt2": ("gpt2", GPT2, {}),
    "gpt2-erf-untied": (
        "gpt2",
        GPT2 | {"activation_function": "gelu", "n_inner": 77, "tie_word_embeddings": False},
        {},
    ),
    "llama": ("llama", LLAMA, {}),
    "llama-tied-sharded": ("llama", LLAMA | {"tie_word_embeddings": True}, {"shard_size": "99KB"}),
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


@pytest.mark.parametrize("name", ["gpt2", "smollm2"])
def test_shipped_scenario_on_real_weights(name, detcheck):
    shipped = detcheck(name)
    assert shipped.status == 0, shipped.out + shipped.err
    source = shipped.result["model"]["name"]

    plain = ["engine={dtype: fp32}", "vary={restarts: 2}", "expect=identical", "golden=null"]
    requests = detcheck(name, *(f"--set={setting}" for setting in plain)).requests
    assert_agreement(source, requests, 1e-3)
    tokenizer = tokenizers.Tokenizer.from_pretrained(source)
    for prompt, request in zip(shipped.result["prompts"], requests, strict=True):
        assert tokenizer.encode(prompt["text"]).ids == request["prompt_ids"]
        assert tokenizer.decode(request["output_ids"], skip_special_tokens=False) == request["text"]
