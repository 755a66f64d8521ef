"""Quantised safetensors checkpoints, against the libraries that make and read them."""

import functools
import json
import subprocess
from pathlib import Path

import pytest
import quantisers as q
import safetensors.torch
import test_transformers as plain
import tiny
import torch
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
from conftest import BUILD
from test_diff import diff, record

# Heads of 24 make ranks start within a group, and within a run of 16.
WIDE = {"hidden_size": 96, "intermediate_size": 288, "num_attention_heads": 4, "head_dim": 24}
LLAMA = ("llama", tiny.LLAMA | WIDE, {})
MOE = ("qwen3_moe", plain.QWEN3_MOE | WIDE | {"moe_intermediate_size": 64, "num_hidden_layers": 2})
BLOCKS = q.fp8([16, 32])

CHECKPOINTS = {
    "fp8": (LLAMA, q.fp8()),
    "fp8-static": (LLAMA, q.fp8(activations="static")),
    "fp8-ragged-blocks": (plain.TINY["llama"], BLOCKS),
    "fp8-stacked-experts": ((*MOE, plain.FUSED), BLOCKS),
    "fp8-deepseek": (plain.TINY["deepseek"], q.fp8([8, 8], scale_fmt="ue8m0")),
    "fp8-hybrid": (plain.TINY["qwen3.5"], BLOCKS),
    "fp8-fused-projections": (plain.TINY["phi3"], BLOCKS),
    "awq": (LLAMA, q.awq(32)),
    "gptq": (LLAMA, q.gptq(-1)),
    "gptq-v2": (LLAMA, q.gptq(64, "gptq_v2")),
    "gptq-scattered-experts": ((*MOE, {}), q.gptq(32, is_scattered=True)),
    "ct-fp8": (LLAMA, q.compressed("FP8", "float-quantized")),
    "ct-fp8-channels": (LLAMA, q.compressed("FP8_DYNAMIC", "float-quantized")),
    "ct-fp8-blocks": (
        LLAMA,
        q.compressed("FP8_BLOCK", "float-quantized"),
    ),
    "ct-int4": ((*MOE, {}), q.compressed("W4A16", "pack-quantized", group_size=32)),
    "ct-int4-zeros": (LLAMA, q.compressed("W4A16_ASYM", "pack-quantized", group_size=32)),
    "ct-nvfp4": ((*MOE, {}), q.compressed("NVFP4", "nvfp4-pack-quantized")),
    "ct-mxfp4": (LLAMA, q.compressed("MXFP4A16", "mxfp4-pack-quantized")),
    "modelopt-nvfp4": (LLAMA, q.modelopt_nvfp4()),
    "gpt-oss-mxfp4": (("gpt_oss", plain.GPT_OSS | WIDE, {}), q.gpt_oss_mxfp4(), q.is_stacked),
}
SHORT = {
    "prompts": [{"random": {"length": n, "seed": n}} for n in (1, 19, 40)],
    "generate": {"max_tokens": 5, "ignore_eos": True},
}


def make(name, tmp_path):
    """Returns the quantised checkpoint and its twin."""
    (model_type, options, saving), *how = CHECKPOINTS[name]
    twin = Path(tiny.save(tmp_path / "twin", model_type, options, **saving))
    q.convert(twin, tmp_path / "model", *how)
    return tmp_path / "model", twin


def edit(folder, change):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    change(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")


def trace_of(folder, out, **engine):
    scenario = SHORT | {"model": str(folder), "engine": engine, "vary": {"restarts": 2}}
    out.with_suffix(".yaml").write_text(json.dumps(scenario))
    subprocess.run(
        [BUILD / "detcheck", "trace", out.with_suffix(".yaml"), "--out", out], check=True
    )
    return safetensors.torch.load_file(max(out.glob("*.safetensors")))


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_weights_are_the_oracles_bit_for_bit(name, detcheck, tmp_path):
    folder, twin = make(name, tmp_path)
    for dtype in "fp32", "bf16":
        ours = trace_of(folder, tmp_path / "a", dtype=dtype, quantize_activations=False)
        for tap, rows in trace_of(twin, tmp_path / "b", dtype=dtype).items():
            assert torch.equal(ours[tap], rows), (tap, dtype)

    engine = {"dtype": "fp32", "quantize_activations": False}
    tuned = {"numerics": "tuned", "tp": 4, "batch": 3}
    done = detcheck(SHORT | {"model": str(folder), "engine": engine | tuned, "audit": True})
    plain.assert_agreement(plain.load(twin), done.requests, 2e-4)

    vary = {"tp": [1, 3, 8], "batch": [1, 3], "prefill_chunk": ["whole", 7]}
    engine = {"dtype": "bf16", "kv_dtype": "fp8"}
    served = detcheck(SHORT | {"model": str(folder), "engine": engine, "vary": vary, "audit": True})
    assert served.status == 0, served.out + served.err


@pytest.mark.parametrize(
    "name, preset, fixed",
    [
        ("ct-fp8", "FP8", 0.011),
        ("fp8-static", "FP8", 0.011),
        ("ct-fp8-channels", "FP8_DYNAMIC", None),
        ("fp8", "FP8_DYNAMIC", None),
        ("fp8-stacked-experts", "FP8_BLOCK", None),
        ("ct-nvfp4", "NVFP4", 300.0),
        ("modelopt-nvfp4", "NVFP4", 256.0),
    ],
)
def test_activations_are_those_of_compressed_tensors(name, preset, fixed, tmp_path):
    trace = trace_of(make(name, tmp_path)[0], tmp_path / "a", dtype="fp32", tp=3)
    args = q.scheme_of(preset).input_activations
    whole = torch.tensor([fixed]) if preset == "NVFP4" else None
    for source, rounded in ("attn_norm", "q_input"), ("attn", "attn_out_input"):
        x = trace[f"layers.1.{source}"][None]
        scale = torch.tensor([fixed or 0])
        if args.dynamic:
            scale, _ = compute_dynamic_scales_and_zp(x, args, None, whole)
        expected = fake_quantize(x, scale, None, args, global_scale=whole)
        assert not torch.equal(expected, x)
        assert torch.equal(trace[f"layers.1.{rounded}"][None], expected)


def restate(folder, quantization):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


def in_fp8(x, scale):
    return (x / scale).clamp(-448, 448).to(q.FP8).float() * scale


def test_stacked_experts_get_the_largest_of_their_static_scales(tmp_path):
    """The tensors are named as transformers names them."""
    twin = Path(tiny.save(tmp_path / "twin", *MOE, **plain.FUSED))
    q.convert(twin, tmp_path / "model", q.fp8([16, 32], "static"), q.is_stacked)
    scales = torch.tensor([1, 2, 3, 9, 4, 5, 6]) / 700

    def give_each_its_own(tensors):
        for name in [name for name in tensors if name.endswith("input_scale")]:
            del tensors[name]
            own = scales * (1 if "gate_up" in name else 3)
            tensors[name.replace("input_scale", "_activation_scale")] = own

    edit(tmp_path / "model", give_each_its_own)
    trace = trace_of(tmp_path / "model", tmp_path / "a", dtype="fp32")
    for source, rounded, factor in ("mlp_norm", "expert_gate", 1), ("expert_act", "expert_out", 3):
        expected = in_fp8(trace[f"layers.1.{source}"], scales.max() * factor)
        assert torch.equal(trace[f"layers.1.{rounded}_input"], expected)


def test_experts_of_two_formats_are_noted_and_keep_their_scales_apart(detcheck, tmp_path):
    folder, twin = tmp_path / "model", Path(tiny.save(tmp_path / "twin", *MOE))
    q.convert(twin, folder, q.fp8(activations="static"))
    restate(folder, {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"})
    odd, _ = q.modelopt_nvfp4()[0](torch.empty(64, 96))
    named = {f"model.layers.1.mlp.experts.2.gate_proj.{part}": odd[part] for part in odd}
    edit(folder, lambda tensors: tensors.update(named))
    trace = trace_of(folder, tmp_path / "a", dtype="fp32")
    expected = in_fp8(trace["layers.1.mlp_norm"], 0.011)
    assert torch.equal(trace["layers.1.expert_gate_input"], expected)
    (note,) = detcheck(SHORT | {"model": str(folder)}).result["notes"]
    assert "several formats" in note


def test_a_checkpoint_for_weights_alone_leaves_its_input_scales_unused(tmp_path):
    folder, twin = make("modelopt-nvfp4", tmp_path)
    restate(folder, {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"})
    ours, theirs = trace_of(folder, tmp_path / "a"), trace_of(twin, tmp_path / "b")
    assert torch.equal(ours["logits"], theirs["logits"])


def test_an_fp8_cache_has_pytorchs_values_at_the_checkpoints_scales(detcheck, tmp_path):
    folder, _ = make("fp8-static", tmp_path)
    scales = {"model.layers.1.self_attn.k_proj.k_scale": torch.tensor(0.007)}
    edit(folder, lambda tensors: tensors.update(scales))
    trace = trace_of(folder, tmp_path / "a", dtype="fp32", kv_dtype="fp8")
    keys, values = in_fp8(trace["layers.1.k_rope"], 0.007), in_fp8(trace["layers.1.v"], 1)
    assert torch.equal(trace["layers.1.kv_cache"], torch.cat([keys, values], 1))
    (note,) = detcheck(SHORT | {"model": str(folder)}).result["notes"]
    assert "kv_dtype: fp8" in note


def test_a_cache_that_clips_at_the_checkpoints_scales_is_no_bug(tmp_path):
    folder, _ = make("fp8-static", tmp_path)
    scales = {f"model.layers.1.self_attn.{part}_scale": torch.tensor(0.003) for part in "kv"}
    edit(folder, lambda tensors: tensors.update(scales))
    assert trace_of(folder, tmp_path / "a")["layers.1.v"].abs().max() > 2 * 448 * 0.003
    trace_of(folder, tmp_path / "b", kv_dtype="fp8")
    _, finding, out = diff(tmp_path / "a", tmp_path / "b", tmp_path / "out", "--model", folder)
    assert finding["class"] == "reordering", out

    for path in tmp_path.glob("[ab]/*.safetensors"):  # as from a tracer that cannot see the cache
        path.write_bytes(path.read_bytes().replace(b".kv_cache", b".kv_other"))
    _, finding, out = diff(tmp_path / "a", tmp_path / "b", tmp_path / "out", "--model", folder)
    assert finding["class"] == "unknown", out


def with_rounded_inputs(model, preset, whole):
    args = q.scheme_of(preset).input_activations

    def forward(linear, x):
        scale, _ = compute_dynamic_scales_and_zp(x, args, None, whole)
        rounded = fake_quantize(x, scale, None, args, global_scale=whole)
        return torch.nn.functional.linear(rounded.to(x.dtype), linear.weight)

    for linear in model.model.layers.modules():
        if isinstance(linear, torch.nn.Linear):
            linear.forward = functools.partial(forward, linear)
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "name, preset, whole",
    [
        ("ct-fp8-blocks", "FP8_BLOCK", None),
        ("ct-fp8-channels", "FP8_DYNAMIC", None),
        ("modelopt-nvfp4", "NVFP4", torch.tensor([256.0])),
    ],
)
def test_another_engines_trace_is_judged(name, preset, whole, dtype, tmp_path):
    """It does not hold the rounded inputs."""
    folder, twin = make(name, tmp_path)
    ids = list(range(3, 290, 7))
    base = record(plain.load(twin), ids, tmp_path / "plain")
    model = with_rounded_inputs(plain.load(twin, dtype), preset, whole)
    healthy = record(model, ids, tmp_path / "healthy")
    _, finding, out = diff(base, healthy, tmp_path / "out", "--model", folder)
    assert finding["class"] != "bug", out
    model.model.layers[1].mlp.down_proj.weight.data[16:32, 32:64] *= 3
    wrong = record(model, ids, tmp_path / "wrong")
    _, finding, out = diff(healthy, wrong, tmp_path / "out", "--model", folder)
    assert (finding["class"], finding["tensor"]) == ("bug", "layers.1.mlp_out"), out


def put(name, value):
    return lambda tensors: tensors.update({f"model.layers.1.mlp.up_proj.{name}": value})


def drop(name, module="up_proj"):
    return lambda tensors: tensors.pop(f"model.layers.1.mlp.{module}.{name}")


def narrow_bias(tensors):
    name = "model.layers.1.mlp.experts.down_proj_bias"
    tensors |= {name: tensors[name].to(q.FP8), f"{name}_scale": torch.tensor(1.0)}


@pytest.mark.parametrize(
    "name, change, message",
    [
        ("fp8", drop("weight_scale"), "lacks the tensor 'layers.1.mlp.up_proj.weight_scale'"),
        ("fp8-static", drop("input_scale"), "lacks the tensor 'layers.1.mlp.up_proj.input_scale'"),
        ("fp8-static", put("input_scale", torch.tensor(0.0)), "a scale must be positive"),
        ("fp8", put("weight_scale", torch.ones(7, 5)), "has the shape [7, 5]"),
        ("fp8", put("weight_scale", torch.ones(1).byte()), "is U8"),
        ("fp8", put("weight", torch.ones(288, 96).char()), "is I8"),
        ("awq", drop("qzeros"), "lacks the tensor 'layers.1.mlp.up_proj.qzeros'"),
        ("awq", put("scales", torch.ones(2, 288)), "[2, 288], but config.json implies [3, 288]"),
        ("gptq", put("g_idx", torch.full([96], 5).int()), "names the group 5, but there are 1"),
        ("gptq", put("bias", torch.ones(288)), "has no place"),
        ("gptq-scattered-experts", drop("g_idx", "experts.2.up_proj"), "up_proj.g_idx'"),
        ("gpt-oss-mxfp4", narrow_bias, "down_proj_bias' is F8_E4M3"),
        ("ct-int4-zeros", drop("weight_zero_point"), "lacks the tensor"),
        ("modelopt-nvfp4", drop("weight_scale_2"), "lacks the tensor"),
    ],
)
def test_a_damaged_checkpoint_names_the_tensor(name, change, message, detcheck, tmp_path):
    folder, _ = make(name, tmp_path)
    edit(folder, change)
    refused = detcheck(SHORT | {"model": str(folder)})
    assert refused.status == 2
    assert message in refused.err
