"""The probes, inside the real servers."""

import json
import shutil
import subprocess
import sys

import pytest
from conftest import BUILD, HERE, MODELS, URL, command_of, running

PROMPTS = [
    {"messages": [{"role": "user", "content": text}]}
    for text in ("Why is the sky blue?", "Write a short poem about a lighthouse in winter.")
]
STORY = "The ferry had stopped running in November, and the island settled into its habits. " * 10
CLASS_ONLY = {"fix": False, "threshold": False, "shrink": False, "budget": 1800}
NAMES = {"llama.cpp": "ggml.", "vllm": "aten.linear", "sglang": "aten.linear"}


@pytest.fixture
def check(detcheck, tmp_path):
    def run(server, **keys):
        usual = {"prompts": PROMPTS, "generate": {"max_tokens": 8}, "diagnose": CLASS_ONLY}
        scenario = usual | {"server": {"url": URL, "api": "vllm"} | server} | keys
        (tmp_path / "s.yaml").write_text(json.dumps(scenario, default=str))
        return detcheck(tmp_path / "s.yaml")

    return run


@pytest.mark.parametrize("name", NAMES)
def test_one_command_names_the_op_and_pins_it(name, detcheck, tmp_path):
    only_batch = ["--set", "vary.history=null", "--set", "combine=null"]
    no_remedies = ["--set", "diagnose.remedies=null", "--set", "vary.restarts=null"]
    result = detcheck(URL, *only_batch, *no_remedies, "--", *command_of(name))
    (finding,) = result["findings"]
    assert (finding["axis"], finding["class"]) == ("batch", "reordering"), finding.get("missing")
    assert finding["aten"]["op"].startswith(NAMES[name])
    assert finding["steps"][0]["rows"] != finding["steps"][1]["rows"]
    assert finding["pinned"]["held_out"]["diverged_before"]
    if name != "llama.cpp":
        python = MODELS.parent / name / "bin" / "python"
        script = [python, tmp_path / "out" / finding["op_script"]]
        assert subprocess.run(script).returncode == 1


@pytest.fixture(scope="class")
def planted(tmp_path_factory):
    """A vLLM that somebody else starts, with our probe and with a plugin that plants bugs."""
    folder = tmp_path_factory.mktemp("shared")
    scenario = {"server": {"url": URL, "api": "vllm", "probe": "."}, "prompts": ["Hi"]}
    (folder / "s.yaml").write_text(json.dumps(scenario | {"vary": {"repeats": 2}}))
    subprocess.run([BUILD / "detcheck", "run", "s.yaml"], cwd=folder)  # which unpacks the probe
    (bug := folder / "bug").write_text("")
    variables = [f"DETCHECK_PROBE={folder}", f"PYTHONPATH={folder}:{HERE / 'planted'}"]
    with running(["env", *variables, f"PLANTED={bug}", *command_of("vllm")], folder):
        yield bug


BATCH = {"batch": [1, 4]}
BUGS = {
    "neighbours_row": (BATCH, "layers.20.mlp"),
    "small_leak": (BATCH, "layers.20.mlp"),
    "once_in_20_steps": (BATCH | {"repeats": 2}, "layers.20.mlp"),
    "position_in_a_mixed_step": (BATCH | {"repeats": 2}, "layers.20.self_attn"),
    "wrong_page": (BATCH, "layers.20.self_attn.attn"),
    "stale_block": ({"history": ["cold", "warm"]}, "layers.20.self_attn.attn"),
    "norm_kernel_tail": (BATCH, "layers.20.post_attention_layernorm"),
    "wrong_sampled_token": (BATCH, ""),
}
HEALTHY = [
    BATCH,
    {"batch": [1, 2], "repeats": 2},
    {"history": ["cold", "warm"]},
    {"decode_vs_prefill": True},
    {"traffic": ["none", {"concurrency": 3}]},
]


class TestSomebodyElsesVllm:
    @pytest.mark.parametrize("bug", BUGS)
    def test_a_planted_bug_is_found_in_its_module(self, bug, planted, check):
        planted.write_text(bug)
        vary, module = BUGS[bug]
        prompts = [STORY] if bug == "stale_block" else PROMPTS
        finding = check({"probe": planted.parent}, vary=vary, prompts=prompts)["findings"][0]
        assert finding["class"] == "bug", finding.get("missing")
        assert finding["module"] == (module and f"model.{module}")

    @pytest.mark.parametrize("number", range(20))
    def test_a_healthy_one_has_no_bug(self, number, planted, check):
        planted.write_text("")
        prompts = [f"{number}. {STORY[: 40 * (number + 2)]}", f"{number} + 7 is what?"]
        prompts += [STORY] * ("history" in HEALTHY[number % 5])
        keys = {"vary": HEALTHY[number % 5], "prompts": prompts}
        keys["generate"] = {"max_tokens": 8, "ignore_eos": True}  # or the sum ends before a batch
        result = check({"probe": planted.parent}, **keys)
        assert not result["errors"]
        assert [f.get("missing") for f in result["findings"] if f["class"] != "reordering"] == []
        print(result["verdict"], [finding["tensor"] for finding in result["findings"]])

    def test_a_lone_request_keeps_its_bits(self, planted, check):
        planted.write_text("")
        runs = [
            check(keys, vary={"repeats": 2})["runs"] for keys in ({"probe": planted.parent}, {})
        ]
        with_probe, without = ([r["logprobs"] for r in run[0]["requests"]] for run in runs)
        assert with_probe == without


@pytest.mark.parametrize("bug", ["wrong_shard", ""])
def test_tensor_parallelism(bug, check, tmp_path):
    (tmp_path / "bug").write_text(bug)
    start = [*command_of("vllm"), "--tensor-parallel-size", "${tp}"]
    env = {"PYTHONPATH": HERE / "planted", "PLANTED": tmp_path / "bug"}
    server = {"start": start, "env": env, "probe": True}
    diagnose = CLASS_ONLY | {"fix": not bug}
    result = check(server, vars={"tp": 1}, vary={"vars.tp": [1, 3]}, diagnose=diagnose)
    (finding,) = result["findings"]
    expected = ("bug", "layers.20.attn_out") if bug else ("reordering", "layers.0.attn_out")
    assert (finding["class"], finding["tensor"]) == expected, finding.get("missing")
    assert bug or "RowParallelLinear" in finding["pinned"]["pin"]


@pytest.mark.parametrize("rope_theta", [None, 20000])
def test_vllm_against_transformers_and_our_engine(rope_theta, detcheck, tmp_path):
    model = served = MODELS / "smollm2"
    if rope_theta:
        served = shutil.copytree(model, tmp_path / "model")
        config = json.loads((model / "config.json").read_text()) | {"rope_theta": rope_theta}
        (served / "config.json").write_text(json.dumps(config))
    start = [served if word == model else word for word in command_of("vllm")]
    server = {"url": URL, "api": "vllm", "start": start, "probe": True}
    shared = {"prompts": PROMPTS, "generate": {"max_tokens": 8}}
    (tmp_path / "s.yaml").write_text(json.dumps(shared | {"server": server}, default=str))
    trace = [BUILD / "detcheck", "trace", "s.yaml", "--out", "sampler"]
    subprocess.run(trace, cwd=tmp_path, check=True)
    trainer = {"torch": {"model": str(model), "dtype": "bf16", "python": sys.executable}}
    for target in trainer, {"model": str(model)}:
        (tmp_path / "s.yaml").write_text(json.dumps(shared | target | {"reference": "sampler"}))
        (finding,) = detcheck(tmp_path / "s.yaml")["findings"]
        assert finding["class"] == ("bug" if rope_theta else "reordering"), finding.get("missing")
        assert finding["tensor"] == "layers.0.q_rope" if rope_theta else finding["tensor"]
