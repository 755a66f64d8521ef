"""The `torch` target as a scenario reaches it: axes, goldens, repros and bad input."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest
import tiny
import torch
from conftest import BUILD, ROOT
from ruamel.yaml import YAML

ENV = os.environ | {"DETCHECK_PYTHON": sys.executable}
PROMPTS = [{"ids": [5, 80, 17, 200, 33, 9, 141]}, {"ids": [7, 3, 250, 41]}]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"), "llama", tiny.LLAMA, torch.float32)


@pytest.fixture
def check(detcheck, tmp_path, torch_host):
    """Where a test names no `python`, it is spared the seconds that one takes to start."""
    shutil.copy(ROOT / "tests/full/own_models.py", tmp_path / "own.py")

    def run(target, vary, *arguments, **more):
        target = target if "python" in target else target | {"host": torch_host}
        scenario = {"torch": target, "prompts": PROMPTS, "generate": {"max_tokens": 3}}
        return detcheck(scenario | {"vary": vary} | more, *arguments, env=ENV)

    return run


def test_a_reordering_comes_with_pins_a_threshold_and_a_repro(check, llama, tmp_path):
    done = check({"model": llama}, {"batch": [1, 4]})
    (finding,) = done.result["findings"]
    assert (done.status, finding["class"]) == (1, "reordering"), done.out
    assert finding["module"].startswith("model.layers.0.")
    assert finding["fix"]["confirmed"] and finding["threshold"]["exact"]
    assert finding["repro"]["verified"]
    assert finding["aten"]["shapes"][0] != finding["aten"]["shapes"][1]

    again = [BUILD / "detcheck", "run", tmp_path / "out" / "repro.yaml", "--out", tmp_path / "o"]
    pins = f"torch.pin={json.dumps(finding['fix']['pin'])}"
    assert subprocess.run([*again, "--set", "diagnose=false"], env=ENV).returncode == 1
    assert subprocess.run([*again, "--set", pins], env=ENV).returncode == 0


def test_a_buffer_that_differs_is_named_and_a_second_call_has_a_tap_of_its_own(check):
    done = check({"load": "own.py:build"}, {"torch.load": ["own.py:build", "own.py:rounded"]})
    (finding,) = done.result["findings"]
    assert (finding["class"], finding["weight"]) == ("bug", "scale"), done.out
    assert finding["tensor"] == "twice#2:input"


def test_a_bug_that_shows_late_in_the_output_keeps_its_threshold_and_its_repro(check, tmp_path):
    more = {"prompts": ["A long text"], "generate": {"max_tokens": 10}}
    done = check({"load": "own.py:late"}, {"batch": [1, 4]}, **more)
    (finding,) = done.result["findings"]
    assert (finding["class"], finding["module"]) == ("bug", "embed"), done.out
    assert (finding["position"], finding["threshold"]["bad"]) == (12, 3)
    (prompt,) = YAML(typ="safe").load(tmp_path / "out/repro.yaml")["prompts"]
    assert finding["repro"]["verified"]
    assert finding["repro"]["prompt_tokens"] == len(prompt["text"][::2])


BATCH, DTYPES = {"batch": [1, 4]}, {"torch.dtype": ["fp32", "bf16"]}
ODD_MODELS = [
    ("masks_its_scaled_logits", BATCH, "bug", "still differ in fp64"),
    ("has_a_wrong_second_output", BATCH, "bug", "odd.pair"),
    ("branches_on_its_dtype", DTYPES, "bug", "in the module odd"),
    ("is_built_by_its_dtype", DTYPES, "bug", "in the module odd"),
    ("has_constants_in_its_dtype", DTYPES, "reordering", "agree when both are made in fp64"),
    ("narrows_in_a_kernel", BATCH, "unknown", "odd.product may round"),
    ("narrows_to_16_bits_in_a_kernel", BATCH, "unknown", "odd.product may round"),
    ("narrows_in_numpy", BATCH, "unknown", "numpy may round"),
    ("has_a_sharp_softmax", BATCH, "unknown", "rounding its inputs would move it"),
    ("plain", {"torch.widen": [True, False]}, "unknown", "only one run is in fp64"),
]
ODD = ROOT / "tests/full/odd_models.py"
ONLY_THE_CLASS = {"diagnose": {"fix": False, "threshold": False, "shrink": False}}


@pytest.mark.parametrize("name, vary, kind, said", ODD_MODELS, ids=[row[0] for row in ODD_MODELS])
def test_odd_code_gets_its_class(check, name, vary, kind, said):
    done = check({"load": f"{ODD}:{name}"}, vary, **ONLY_THE_CLASS)
    assert [finding["class"] for finding in done.result["findings"]] == [kind], done.out
    assert said in done.out


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    """A file of `torch.load` functions, beside the C++ extension that they call."""
    folder, root = tmp_path_factory.mktemp("extension"), torch.__path__[0]
    command = ["g++", "-std=c++20", "-w", "-shared", "-fPIC", ROOT / "tests/full/extension.cpp"]
    command += [f"-I{root}/include", f"-I{sysconfig.get_path('include')}", f"-L{root}/lib"]
    command += ["-ltorch_cpu", "-ltorch_python", "-lc10", "-o", folder / "extension.so"]
    subprocess.run(command, check=True)
    return shutil.copy(ODD, folder / "extended.py")


@pytest.mark.parametrize(
    "name, kind, said",
    [
        ("narrows_in_an_extension", "unknown", "extension.narrows is a kernel outside"),
        ("assumes_fp32_in_an_extension", "unknown", "extension.assumes_fp32 is a kernel outside"),
        ("keeps_its_tensors_from_an_extension", "reordering", "agree when both are made in fp64"),
    ],
)
def test_a_sound_extension_is_no_bug(check, extension, name, kind, said):
    done = check({"load": f"{extension}:{name}"}, BATCH, **ONLY_THE_CLASS)
    assert [finding["class"] for finding in done.result["findings"]] == [kind], done.out
    assert said in " ".join(done.out.split())


@pytest.mark.parametrize("name, status", [("ignores_attention", 2), ("heeds_attention", 0)])
def test_a_function_must_heed_its_attention(check, name, status):
    done = check({"load": f"{ODD}:{name}"}, {"torch.attention": ["eager", "sdpa"]})
    assert done.status == status, done.out + done.err
    assert ("ran the same ops" in done.err) == (status == 2)


@pytest.mark.slow
@pytest.mark.parametrize("vary", [{"restarts": 2}, BATCH], ids=["restarts", "control"])
def test_weights_that_are_drawn_at_each_start_are_named(check, vary):
    done = check({"load": f"{ODD}:unseeded", "python": sys.executable}, vary, **ONLY_THE_CLASS)
    (finding,) = done.result["findings"]
    assert (finding["class"], finding["weight"]) == ("bug", "embed.weight"), done.out


def test_a_pass_says_that_nothing_was_padded_or_cached(check):
    more = {"prompts": [{"ids": [5, 80]}, {"ids": [7, 3]}], "compare": "tokens", "diagnose": False}
    done = check({"load": "own.py:build"}, {"batch": [1, 2], "decode_vs_prefill": True}, **more)
    headline = done.out.splitlines()[0]
    assert done.status == 0 and "padding at batch=2" in headline and "from a cache" in headline


@pytest.mark.slow
def test_tensor_parallelism_is_rounding(check, llama):
    done = check({"model": llama}, {"tp": [1, 2]}, diagnose={"shrink": False})
    (finding,) = done.result["findings"]
    assert finding["class"] == "reordering", done.out


@pytest.mark.slow
def test_two_dtypes_differ_by_rounding_on_several_ranks_too(check, llama):
    done = check({"model": llama}, DTYPES | {"tp": [1, 2]}, combine="all", **ONLY_THE_CLASS)
    assert {finding["class"] for finding in done.result["findings"]} == {"reordering"}, done.out


def test_each_rank_does_its_own_work_and_a_bug_in_a_shard_is_found(check, tmp_path):
    tiny.save(tmp_path / "model", "llama", tiny.LLAMA, torch.bfloat16)
    done = check({"load": "own.py:sharded"}, {"tp": [1, 2]}, diagnose={"shrink": False})
    (finding,) = done.result["findings"]
    assert (finding["class"], finding["module"]) == ("bug", "model.layers.1.mlp.act_fn"), done.out
    work = done.result["runs"][1]["observed"]["rank_work"]
    assert len({rank["pid"] for rank in work if rank["sharded_weights"] > 0}) == 2


def test_a_golden_holds_until_the_model_changes(check):
    golden = {"golden": "golden.json"}
    model = {"load": "own.py:build", "threads": 1}  # on some CPUs, threads change a product's bits
    assert check(model, {"repeats": 2}, "--update-golden", **golden).status == 0
    done = check(model | {"python": sys.executable}, {"restarts": 2}, **golden)
    assert done.status == 0, done.out
    assert len({run["observed"]["pid"] for run in done.result["runs"]}) == 2
    done = check({"load": "own.py:rounded", "threads": 2}, {"repeats": 2}, **golden)
    assert done.status == 1
    assert "environment.threads was 1 and is now 2" in done.out


@pytest.mark.parametrize(
    ("target", "vary", "cause"),
    [
        ({"load": "own.py:crash"}, {"repeats": 2}, "died of SIGABRT"),
        ({"load": "own.py:fail"}, {"repeats": 2}, "ValueError: no weights today"),
        ({"load": "own.py:number"}, {"repeats": 2}, "must return a torch.nn.Module"),
        ({"load": "own.py:build"}, {"dtype": ["fp32", "bf16"]}, "write torch.dtype"),
        ({"load": "own.py:build"}, {"kv_blocks": [8, 16]}, "has no axis kv_blocks"),
        ({"load": "own.py:build"}, {"torch.cache": ["dynamic", "static"]}, "had no effect"),
        ({"load": "own.py:build"}, {"tp": [1, 2]}, "own.py:build to have a parameter 'tp'"),
        ({"load": "own.py:unsharded"}, {"tp": [1, 2]}, "rank 0 holds no shard of any weight"),
        ({"load": "own.py:fails_on_one_rank"}, {"tp": [1, 2]}, "rank 1: ValueError: no weights"),
        ({"dtype": "bf16"}, {"repeats": 2}, "torch needs one of model"),
    ],
)
def test_what_cannot_run_says_why(check, target, vary, cause):
    done = check(target, vary)
    assert done.status == 2 and cause in done.out + done.err


def test_a_python_without_torch_says_so(check, tmp_path):
    venv.create(tmp_path / "bare")
    done = check({"load": "own.py:build", "python": "bare/bin/python"}, {"repeats": 2})
    assert done.status == 2 and "has no torch; install it there" in done.out + done.err
