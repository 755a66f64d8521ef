"""The `torch` target as a scenario reaches it: axes, goldens, repros and bad input."""

import json
import os
import subprocess
import sys
import venv

import pytest
import tiny
import torch
from conftest import BUILD

ENV = os.environ | {"DETCHECK_PYTHON": sys.executable}
PROMPTS = [{"ids": [5, 80, 17, 200, 33, 9, 141]}, {"ids": [7, 3, 250, 41]}]
OWN = """
import os
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = torch.nn.Embedding(301, 40)
        self.twice = torch.nn.Linear(40, 40)
        self.register_buffer("scale", torch.linspace(0.5, 1.5, 40))
        self.head = torch.nn.Linear(40, 301)

    def forward(self, ids):
        x = self.twice(self.embed(ids).cumsum(1))
        return self.head(self.twice(x * self.scale))

def build():
    return Net()

def rounded():
    net = Net()
    net.scale = net.scale.half().float()
    return net

def crash():
    os.abort()

def fail():
    raise ValueError("no weights today")

def number():
    return 3
"""


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"), "llama", tiny.LLAMA, torch.float32)


@pytest.fixture
def check(detcheck, tmp_path):
    (tmp_path / "own.py").write_text(OWN)

    def run(target, vary, *arguments, **more):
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


def test_a_golden_holds_until_the_model_changes(check):
    golden = {"golden": "golden.json"}
    assert check({"load": "own.py:build"}, {"repeats": 2}, "--update-golden", **golden).status == 0
    done = check({"load": "own.py:build"}, {"restarts": 2}, **golden)
    assert done.status == 0, done.out
    assert len({run["observed"]["pid"] for run in done.result["runs"]}) == 2
    assert check({"load": "own.py:rounded"}, {"repeats": 2}, **golden).status == 1


@pytest.mark.parametrize(
    ("target", "vary", "cause"),
    [
        ({"load": "own.py:crash"}, {"repeats": 2}, "died of SIGABRT"),
        ({"load": "own.py:fail"}, {"repeats": 2}, "ValueError: no weights today"),
        ({"load": "own.py:number"}, {"repeats": 2}, "must return a torch.nn.Module"),
        ({"load": "own.py:build"}, {"dtype": ["fp32", "bf16"]}, "write torch.dtype"),
        ({"load": "own.py:build"}, {"tp": [1, 2]}, "has no axis tp"),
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
