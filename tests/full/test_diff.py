"""`detcheck diff` on real models: rounding raises no bug, and planted bugs are found behind it."""

import contextlib
import json
import subprocess

import llama_cpp
import pytest
import test_tracer_support as support
import torch
import transformers
from conftest import BUILD
from detcheck import trace
from gguf_file import write_gguf
from test_diff_causes import E4M3, attention_in
from transformers.models.llama import modeling_llama

GPT2, SMOLLM = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The history of computing is a story of abstraction. Each generation of engineers built on the"
    " work of the last, and hid its details from those who came after."
)


def diff(a, b, out, *arguments):
    command = [BUILD / "detcheck", "diff", a, b, "--allow-rounding", "--out", out, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode < 2, done.stderr
    result = json.loads((out / "result.json").read_text())
    return done.returncode, result["findings"][0], done.stdout


def record(model, ids, folder):
    with torch.no_grad(), trace(model, folder):
        model(torch.tensor([ids]), logits_to_keep=1)
    return folder


class Subject:
    """A real model in fp32 and bf16, with its trace in fp32."""

    def __init__(self, name, folder):
        self.name = name
        self.ids = transformers.AutoTokenizer.from_pretrained(name).encode(TEXT)
        load = transformers.AutoModelForCausalLM.from_pretrained
        self.narrow = load(name, dtype=torch.bfloat16, attn_implementation="eager")
        self.wide_trace = record(load(name, dtype=torch.float32), self.ids, folder / "fp32")


@pytest.fixture(scope="module")
def subjects(tmp_path_factory):
    return {name: Subject(name, tmp_path_factory.mktemp("traces")) for name in (GPT2, SMOLLM)}


def by_transformers(subject, folder):
    return record(subject.narrow, subject.ids, folder)


def by_llama_cpp(subject, folder):
    gguf = write_gguf(subject.name, folder.with_suffix(".gguf"), "f16")
    done = llama_cpp.trace(gguf, folder, ids=subject.ids, flash_attn="on", ubatch=16)
    assert done.returncode == 0, done.stderr
    gguf.unlink()
    return folder


def by_detcheck(subject, folder):
    engine = {"dtype": "bf16", "numerics": "tuned", "tp": 4}
    scenario = {"model": subject.name, "engine": engine, "prompts": [{"ids": subject.ids}]}
    path = folder.with_suffix(".yaml")
    path.write_text(json.dumps(scenario | {"generate": {"max_tokens": 1}}))
    subprocess.run([BUILD / "detcheck", "trace", path, "--out", folder], check=True)
    return folder


@pytest.mark.parametrize("name", [GPT2, SMOLLM])
@pytest.mark.parametrize("engine", [by_transformers, by_llama_cpp, by_detcheck])
def test_rounding_is_neither_a_bug_nor_a_jump(name, engine, subjects, tmp_path):
    subject = subjects[name]
    other = engine(subject, tmp_path / "other")
    status, finding, out = diff(subject.wide_trace, other, tmp_path / "out", "--model", name)
    assert (status, finding["class"]) == (0, "reordering"), out
    status, finding, out = diff(subject.wide_trace, other, tmp_path / "out")
    assert (status, finding["beyond_rounding"]) == (0, None), out


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "qwen3", "mistral", "gpt_neox"])
def test_other_families_and_rerouted_tokens_raise_no_bug(family, tmp_path):
    model = support.build(family)
    model.save_pretrained(tmp_path / "model")
    ids = torch.randint(300, (150,), generator=torch.Generator().manual_seed(1)).tolist()
    wide = record(model, ids, tmp_path / "fp32")
    load = transformers.AutoModelForCausalLM.from_pretrained
    narrow = record(load(tmp_path / "model", dtype=torch.bfloat16), ids, tmp_path / "bf16")
    for arguments in [("--model", tmp_path / "model"), ()]:
        status, finding, out = diff(wide, narrow, tmp_path / "out", *arguments)
        assert status == 0, out
        assert bool(finding.get("experts")) == (family in ("mixtral", "qwen2_moe"))


def changing_output(module, change):
    return module.register_forward_hook(lambda _, inputs, out: change(inputs[0], out))


def changing_arguments(module, change):
    return module.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | change(kwargs)), with_kwargs=True
    )


@contextlib.contextmanager
def changing_attribute(thing, name, change):
    old = getattr(thing, name)
    setattr(thing, name, change(old))
    yield
    setattr(thing, name, old)


def wrong_rope_base_from_20(model):
    def change(kwargs):
        angles = torch.arange(20, 999)[:, None] * 10000.0 ** -torch.linspace(0, 31 / 32, 32).repeat(
            2
        )
        tables = [table.clone() for table in kwargs["position_embeddings"]]
        for table, wrong in zip(tables, (angles.cos(), angles.sin()), strict=True):
            table[0, 20:] = wrong[: table.shape[1] - 20]
        return {"position_embeddings": tuple(tables)}

    return changing_arguments(model.model.layers[7].self_attn, change)


def positions_off_by_one(model):
    def change(kwargs):
        return {"position_embeddings": tuple(t.roll(-1, 1) for t in kwargs["position_embeddings"])}

    return changing_arguments(model.model.layers[3].self_attn, change)


def mask_off_by_one(model):
    def change(kwargs):
        mask = kwargs["attention_mask"]
        return {"attention_mask": mask.triu(2)}

    return changing_arguments(model.model.layers[2].self_attn, change)


def window_of_12(model):
    def change(kwargs):
        mask = kwargs["attention_mask"]
        return {"attention_mask": mask + torch.full_like(mask, -1e4).tril(-12)}

    return changing_arguments(model.model.layers[11].self_attn, change)


def two_heads_swapped(model):
    def change(_, out):
        return torch.cat([out[..., 64:128], out[..., :64], out[..., 128:]], -1)

    return changing_output(model.model.layers[5].self_attn.v_proj, change)


def unscaled_scores(model):
    return changing_attribute(model.model.layers[9].self_attn, "scaling", lambda old: 2 * old)


def gelu_for_silu(model):
    return changing_output(
        model.model.layers[14].mlp.act_fn, lambda x, _: torch.nn.functional.gelu(x)
    )


def norm_of_another_layer(model):
    layers = model.model.layers
    return changing_attribute(
        layers[20].post_attention_layernorm,
        "weight",
        lambda _: layers[4].post_attention_layernorm.weight,
    )


def neighbours_rotated(model):
    def rotate(x):
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)

    return changing_attribute(modeling_llama, "rotate_half", lambda _: rotate)


def dropped_bias(model):
    projection = model.transformer.h[6].mlp.c_proj
    return changing_output(projection, lambda _, out: out - projection.bias)


def stale_row_at_17(model):
    def change(_, out):
        return torch.cat([out[:, :17], out[:, 16:17], out[:, 18:]], 1)

    return changing_output(model.transformer.h[9].attn.c_proj, change)


BUGS = [
    (SMOLLM, wrong_rope_base_from_20, "layers.7.q_rope", 20),
    (SMOLLM, positions_off_by_one, "layers.3.q_rope", 0),
    (SMOLLM, mask_off_by_one, "layers.2.attn", 0),
    (SMOLLM, window_of_12, "layers.11.attn", 12),
    (SMOLLM, two_heads_swapped, "layers.5.v", 0),
    (SMOLLM, unscaled_scores, "layers.9.attn", 1),
    (SMOLLM, gelu_for_silu, "layers.14.act", 0),
    (SMOLLM, norm_of_another_layer, "layers.20.mlp_norm", 0),
    (SMOLLM, neighbours_rotated, "layers.0.q_rope", 1),
    (GPT2, dropped_bias, "layers.6.mlp_out", 0),
    (GPT2, stale_row_at_17, "layers.9.attn_out", 17),
]


@pytest.mark.parametrize(("name", "plant", "tensor", "position"), BUGS)
def test_a_planted_bug_is_found_behind_bf16(name, plant, tensor, position, subjects, tmp_path):
    subject = subjects[name]
    with plant(subject.narrow):
        buggy = by_transformers(subject, tmp_path / "buggy")
    status, found, out = diff(subject.wide_trace, buggy, tmp_path / "out", "--model", name)

    assert (status, found["class"], found["side"]) == (1, "bug", "run"), out
    assert (found["tensor"], found["position"]) == (tensor, position), out


def test_fp8_attention_is_rounding_and_hides_no_gross_bug(subjects, tmp_path, monkeypatch):
    subject = subjects[SMOLLM]
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", attention_in(E4M3))
    sound = by_transformers(subject, tmp_path / "sound")
    status, found, out = diff(subject.wide_trace, sound, tmp_path / "out", "--model", SMOLLM)
    assert (status, found["class"]) == (0, "reordering"), out
    with unscaled_scores(subject.narrow):
        buggy = by_transformers(subject, tmp_path / "buggy")
    status, found, out = diff(subject.wide_trace, buggy, tmp_path / "out", "--model", SMOLLM)
    assert (status, found["class"], found["tensor"]) == (1, "bug", "layers.9.attn"), out
