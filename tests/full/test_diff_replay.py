"""Traces that transformers judges: under `diff --model`, `command.model`, and a `torch` model."""

import json
import subprocess
import sys

import pytest
import tiny
import torch
from conftest import BUILD
from test_diff_causes import DEEPSEEK, LLAMA, Bench

QWEN = LLAMA | {"head_dim": 32, "layer_types": ["linear_attention"] * 2 + ["full_attention"]}
QWEN |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
MODEL = "--model", "model"


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setenv("DETCHECK_PYTHON", sys.executable)
    return Bench(tmp_path)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("qwen3_5_text", QWEN), pytest.param("deepseek_v3", DEEPSEEK, marks=pytest.mark.slow)],
)
def test_another_dtype_is_rounding(bench, family, sizes):
    bench.trace("a", bench.build(family, sizes, torch.float32))
    bench.trace("b", bench.load(torch.bfloat16))
    finding = bench.passes(*MODEL)
    assert finding["class"] == "reordering", finding["said"]
    assert "transformers replayed the traces" in finding["said"]


SMALL = LLAMA | {"head_dim": 32, "sliding_window": 20}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32}
BY_FAMILY = {
    "gemma2": (SMALL | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": None}, False),
    "gemma2 with capped logits": (SMALL, True),
    "gemma3_text": (SMALL | {"sliding_window_pattern": 2}, False),
    "qwen3_moe": (SMALL | EXPERTS, False),
    "phi3": (SMALL, True),
    "gpt_oss": (SMALL | EXPERTS, True),
}


@pytest.mark.parametrize("family", BY_FAMILY)
def test_the_engine_judges_the_families_that_are_traced_in_full(bench, family):
    sizes, is_replayed = BY_FAMILY[family]
    bench.trace("a", bench.build(family.split()[0], sizes, torch.float32))
    model = bench.load(torch.bfloat16)
    bench.trace("b", model)
    finding = bench.passes(*MODEL)
    assert finding["class"] == "reordering", finding["said"]
    assert ("transformers replayed the traces" in finding["said"]) == is_replayed
    if not is_replayed:
        model.model.layers[1].self_attn.scaling *= 1.5
        bench.trace("b", model)
        assert bench.fails_at("layers.1.attn", *MODEL)["class"] == "bug"


def test_a_wrong_scale_behind_noise_is_a_bug_in_that_trace(bench):
    bench.trace("a", bench.build("deepseek_v3", DEEPSEEK, torch.float32))
    model = bench.load(torch.bfloat16)
    model.model.layers[2].self_attn.scaling *= 1.2
    bench.trace("b", model)
    status, finding = bench.diff(*MODEL)
    assert (status, finding["class"], finding["side"]) == (1, "bug", "run"), finding["said"]
    assert finding["tensor"] == "layers.2.attn"


def test_a_bug_that_equal_traces_share_is_found(bench):
    model = bench.build("qwen3_5_text", QWEN)
    model.model.layers[1].linear_attn.A_log.data += 1
    bench.trace("a", model)
    bench.trace("b", model)
    status, finding = bench.diff(*MODEL)
    assert (status, finding["class"], finding["side"]) == (1, "bug", "both"), finding["said"]
    assert finding["tensor"] == "layers.1.mixer_out"


def test_a_commands_traces_are_judged_too(bench, detcheck):
    bench.trace("fp32", bench.build("deepseek_v3", DEEPSEEK, torch.float32))
    model = bench.load(torch.bfloat16)
    tokens = bench.trace("bf16", model).tokens
    model.model.layers[2].self_attn.scaling *= 1.2
    bench.trace("sharp", model)
    script = 'mkdir "$2"; for i in $(seq $(wc -l < "$0")); do cp "$1"/* "$2/$i.safetensors"; done'
    run = ["sh", "-c", script, "${in}", "${build}", "${out}"]
    scenario = {"command": {"run": run, "model": "model"}, "prompts": [{"ids": tokens}]}
    scenario |= {"vary": {"vars.build": ["fp32", "bf16", "sharp"]}, "diagnose": {"shrink": False}}
    done = detcheck(scenario, "--set", "diagnose.fix=false")
    found = {f["runs"][0]: (f["class"], f["tensor"]) for f in done.result["findings"]}
    assert found.pop("vars.build=sharp") == ("bug", "layers.2.attn"), done.out
    assert [kind for kind, _ in found.values()] == ["reordering"], done.out


@pytest.mark.parametrize("rope_theta", [10000, 20000])
def test_a_torch_model_is_held_to_another_engines_traces(rope_theta, bench, detcheck, tmp_path):
    def save(name, theta):
        rope = {"rope_parameters": {"rope_type": "default", "rope_theta": theta}}
        return tiny.save(tmp_path / name, "llama", tiny.LLAMA | rope, torch.bfloat16)

    shared = {"prompts": [{"ids": list(range(5, 45))}], "generate": {"max_tokens": 4}}
    (tmp_path / "t.yaml").write_text(json.dumps(shared | {"model": save("served", rope_theta)}))
    trace = [BUILD / "detcheck", "trace", "t.yaml", "--out", "sampler"]
    subprocess.run(trace, cwd=tmp_path, check=True)
    trainer = {"torch": {"model": save("trained", 10000)}, "reference": "sampler", "vary": {}}
    done = detcheck(shared | trainer)
    (finding,) = done.result["findings"]
    if rope_theta == 10000:
        assert finding["class"] == "reordering", done.out
    else:
        assert (finding["class"], finding["side"]) == ("bug", "against"), done.out
        assert finding["tensor"] == "layers.0.q_rope"
