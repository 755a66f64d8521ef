"""The `torch` target on many architectures: rounding is never a bug, and a planted bug is found."""

import sys
from pathlib import Path

import pytest
import zoo
import zoo_bugs

HERE = Path(__file__).parent
SCENARIO = {
    "prompts": [{"ids": [5, 17, 42, 99, 3, 8, 77, 120, 64]}],
    "generate": {"max_tokens": 4, "ignore_eos": True},
    "diagnose": {"threshold": False, "shrink": False, "budget": 600},
}
AXES = {
    "batch": [1, 4],
    "decode_vs_prefill": True,
    "torch.attention": ["sdpa", "eager"],
    "torch.cache": ["dynamic", "static"],
}
LACKS = {
    "plain": ["torch.attention", "torch.cache"],
    "mamba2": ["torch.attention", "torch.cache"],
    "gpt_oss": ["torch.attention"],
    "bloom": ["torch.attention"],
}
REAL = [
    ("openai-community/gpt2", "bf16"),  # in fp16, its `addmm` takes minutes on many CPUs
    ("EleutherAI/pythia-70m", "bf16"),
    ("EleutherAI/pythia-70m", "fp16"),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "bf16"),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "fp16"),
]
QUICK = {"plain-bf16", "deepseek_v3-bf16", "gemma3_text-fp16", "jamba-fp16", "plain"}
QUICK |= {"mask_is_finite", "rotation_is_ahead_in_decoding", "padding_enters_the_delta_rule"}
QUICK |= {"convolution_state_is_stale", "state_outlives_its_request", "flat_rows_are_rolled"}
QUICK |= {"narrow_product_drops_its_tail", "experts_drop_their_overflow", "logits_are_scaled"}


def case(*values):
    name = "-".join(values)
    return pytest.param(*values, id=name, marks=[] if name in QUICK else [pytest.mark.slow])


@pytest.fixture
def check(detcheck, torch_host):
    def run(load, vary, **settings):
        settings |= {"load": f"{HERE}/{load}", "host": torch_host}
        done = detcheck(SCENARIO | {"torch": settings, "vary": vary})
        assert done.status in (0, 1), done.out + done.err
        return done

    return run


def assert_is_rounding(done):
    fixed = []
    for finding in done.result["findings"]:
        assert finding["class"] == "reordering", done.out
        assert finding["fix"] and finding["fix"]["confirmed"], done.out
        fixed += finding["fix"]["runs"]
    compared = [run for run in done.result["runs"] if run["against"]]
    assert compared and all(run["status"] == "identical" or run["id"] in fixed for run in compared)


@pytest.mark.slow
def test_a_saved_model_in_a_python_of_its_own(detcheck, tmp_path):
    zoo.make("qwen3_5_text").save_pretrained(tmp_path / "model")
    settings = {"model": "model", "python": sys.executable, "threads": 1}
    vary = {"torch.attention": AXES["torch.attention"]}
    done = detcheck(SCENARIO | {"torch": settings, "vary": vary})
    assert done.status == 1, done.out + done.err
    assert_is_rounding(done)


@pytest.mark.parametrize(
    "name, dtype", [case(name, dtype) for dtype in ("bf16", "fp16") for name in zoo.NAMES]
)
def test_a_healthy_model_differs_by_rounding_that_a_pin_removes(check, name, dtype):
    vary = {axis: values for axis, values in AXES.items() if axis not in LACKS.get(name, ())}
    done = check(f"zoo.py:{name}", vary, dtype=dtype)
    assert_is_rounding(done)


@pytest.mark.parametrize("name", [case(name) for name in ("plain", "gpt_oss", "bamba", "bloom")])
def test_split_sums_alone_are_rounding(check, name):
    done = check(f"zoo_bugs.py:{name}", {"batch": [1, 4], "decode_vs_prefill": True})
    assert [run["status"] for run in done.result["runs"][1:]] == ["diverged"] * 2
    assert_is_rounding(done)


@pytest.mark.parametrize("name", [case(name) for name in zoo_bugs.BUGS])
def test_a_planted_bug_is_found_at_its_module(check, name):
    bug = zoo_bugs.BUGS[name]
    values = (AXES | {"history": ["cold", "warm"]})[bug.axis]
    done = check(f"zoo_bugs.py:{name}", {bug.axis: values})
    found = [(finding["class"], finding["module"]) for finding in done.result["findings"]]
    assert found == [("bug", bug.module)], done.out
    if ".1." in bug.module and bug.axis in ("batch", "decode_vs_prefill"):
        assert done.result["findings"][0]["first_difference"]["layer"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("model, dtype", REAL)
def test_a_real_model_differs_by_rounding_that_a_pin_removes(detcheck, torch_host, model, dtype):
    settings = {"model": model, "dtype": dtype, "host": torch_host}
    scenario = SCENARIO | {"torch": settings, "prompts": ["The capital of France is Paris, and"]}
    overflows = (model, dtype) == ("EleutherAI/pythia-70m", "fp16")  # in its eager attention
    if overflows:
        done = detcheck(scenario | {"vary": {"torch.attention": AXES["torch.attention"]}})
        assert "torch.attention=eager has a NaN or an infinity" in done.out
    done = detcheck(scenario | {"vary": AXES | ({"torch.attention": None} if overflows else {})})
    assert done.status in (0, 1), done.out + done.err
    assert_is_rounding(done)
