"""The llama.cpp tracer agrees with the transformers tracer, tap by tap."""

import functools

import detcheck
import llama_cpp
import pytest
import torch
import transformers
from gguf_file import write_gguf
from test_tracer_support import assert_close, assert_order_is_causal, build, read_all

PROMPT = [(37 * i + 5) % 301 for i in range(41)]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    llama_cpp.install()

    @functools.cache
    def convert(family, dtype="f32"):
        folder = tmp_path_factory.mktemp(family)
        build(family).save_pretrained(folder)
        return write_gguf(folder, folder / "model.gguf", dtype)

    return convert


@pytest.fixture
def run(tmp_path_factory):
    def trace(path, **options):
        folder = tmp_path_factory.mktemp("traces")
        done = llama_cpp.trace(path, folder, **options)
        assert done.returncode == 0, done.stderr
        [only] = read_all(folder)
        return only

    return trace


def assert_agreement(model, got, tolerance, folder):
    with detcheck.trace(model, folder):
        model(torch.tensor([got.tokens]))
    [want] = read_all(folder)
    assert set(got.taps) - {"token"} == {tap for tap in want.taps if "kv_cache" not in tap}
    for tap in set(got.taps) - {"token"}:
        assert_close(got.taps[tap], want.taps[tap][got.positions[tap]], tolerance, tap)


# The tolerances are a few roundings of the narrowest type that the metadata admits to.
@pytest.mark.parametrize(
    ("family", "weights", "options", "dtype", "kv_dtype", "tolerance"),
    [
        ("llama", "f32", {"kv_type": "f32"}, "fp32", None, 2e-5),
        ("llama", "f32", {"kv_type": "f32", "ubatch": 8, "threads": 2}, "fp32", None, 2e-5),
        ("llama", "f32", {}, "fp32", "fp16", 1e-2),
        ("llama", "f32", {"kv_type": "bf16"}, "fp32", "bf16", 5e-2),
        ("llama", "f32", {"kv_type": "f32", "flash_attn": "on"}, "fp32", "fp16", 1e-2),
        ("llama", "f16", {"ubatch": 20}, "fp16", None, 1e-2),
        ("gpt2", "f32", {"kv_type": "f32"}, "fp16", None, 2e-3),
        ("gpt2", "f16", {"ubatch": 1, "flash_attn": "on"}, "fp16", None, 1e-2),
    ],
)
def test_tiny_model(family, weights, options, dtype, kv_dtype, tolerance, converted, run, tmp_path):
    trace = run(converted(family, weights), ids=PROMPT, generate=4, **options)
    assert (trace.metadata["dtype"], trace.metadata.get("kv_dtype")) == (dtype, kv_dtype)
    assert trace.metadata["prompt_tokens"] == "41"
    assert trace.metadata["engine"].startswith("llama.cpp")

    assert_order_is_causal(trace)
    chosen = trace.taps["token"].flatten().tolist()
    assert chosen == trace.taps["logits"].argmax(-1).tolist()
    assert trace.tokens == PROMPT + chosen[:-1]
    for tap in ("layers.1.attn_residual", "layers.1.out", "final_norm", "logits", "token"):
        assert trace.positions[tap] == [40, 41, 42, 43]
    for tap in ("embed", "layers.0.out", "layers.1.q", "layers.1.attn_out"):
        assert trace.positions[tap] == list(range(44))
    assert_agreement(build(family), trace, tolerance, tmp_path)


def test_all_logits(converted, run, tmp_path):
    trace = run(converted("llama"), ids=PROMPT, all_logits=True, ubatch=16, kv_type="f32")
    assert all(positions == list(range(41)) for positions in trace.positions.values())
    assert_agreement(build("llama"), trace, 2e-5, tmp_path)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_recording_does_not_change_the_logits(family, converted, run):
    options = {"ids": PROMPT, "generate": 3}
    everything = run(converted(family), **options)
    logits_only = run(converted(family), taps="logits", **options)
    assert list(logits_only.taps) == ["logits"]
    assert torch.equal(everything.taps["logits"], logits_only.taps["logits"])
    assert everything.metadata == logits_only.metadata


def test_prompts_run_one_after_another_and_replace_only_on_request(converted, tmp_path):
    path, folder = converted("llama"), tmp_path / "new" / "folder"
    prompts = ["--ids", "5,17", "--ids", "9,8,7", "--ids", "5,17"]
    assert llama_cpp.trace(path, folder, *prompts).returncode == 0
    refused = llama_cpp.trace(path, folder, ids=[1])
    assert refused.returncode == 2 and "already holds traces" in refused.stderr

    first, second, third = read_all(folder)
    assert (first.tokens, second.tokens) == ([5, 17], [9, 8, 7])
    torch.testing.assert_close(first.taps, third.taps, rtol=0, atol=0)
    assert llama_cpp.trace(path, folder, ids=[1], overwrite=True).returncode == 0
    assert [trace.tokens for trace in read_all(folder)] == [[1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "a prompt are needed"),
        ({"ids": [301]}, "--ids: '301' is not a number from 0 to 300"),
        ({"ids": ","}, "has no tokens"),
        ({"prompt": "Hello"}, "the model has no vocabulary"),
        ({"ids": [1], "generate": 401}, "401 positions are needed, and the model has 400"),
        ({"ids": [1], "kv_type": "q8_0"}, "'q8_0' is not f32, f16 or bf16"),
        ({"ids": [1], "flash_attn": "auto"}, "'auto' is not on or off"),
        ({"ids": [1], "ubatch": 0}, "--ubatch: '0' is not a number"),
        ({"ids": [1], "taps": "logit"}, "no tap matches 'logit'"),
        ({"ids": [1], "model": __file__}, "cannot load"),
    ],
)
def test_mistakes_are_named(options, message, converted, tmp_path):
    done = llama_cpp.trace(converted("llama"), tmp_path, **options)
    assert done.returncode == 2 and message in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_real_model_with_its_vocabulary(run, tmp_path):
    llama_cpp.install()
    source, text = "HuggingFaceTB/SmolLM2-135M-Instruct", "In 2024, café prices<|im_end|>\n  rose"
    path = write_gguf(source, tmp_path / "model.gguf", "f16")
    trace = run(path, prompt=text, generate=2)
    path.unlink()
    assert trace.tokens[:-1] == transformers.AutoTokenizer.from_pretrained(source).encode(text)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    assert_agreement(model, trace, 2e-2, tmp_path)
