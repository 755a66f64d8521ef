"""The probe inside a server, on a toy engine. tests/engines has vLLM and SGLang themselves."""

import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
from conftest import BUILD, ROOT
from safetensors import safe_open

SERVER = [sys.executable, str(ROOT / "tests/full/toy_server.py")]
PROMPTS = ["Hello there", "A prompt that is longer than one chunk is."]
CLASS_ONLY = {"fix": False, "threshold": False, "shrink": False}


def scenario_of(server, **keys):
    usual = {"prompts": PROMPTS, "generate": {"max_tokens": 6}, "vary": {"batch": [1, 3]}}
    return usual | {"server": {"api": "vllm"} | server, "diagnose": CLASS_ONLY} | keys


def started(*flags, probe=True):
    start = [*SERVER, "${port}", *flags]
    return {"url": "http://127.0.0.1:${port}", "start": start, "probe": probe}


class Shared:
    """A server that somebody else starts, by the line that detcheck prints."""

    def __init__(self, folder):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            self.port = free.getsockname()[1]
        self.folder = folder
        self.keys = {"url": f"http://127.0.0.1:{self.port}", "probe": str(folder)}

    def start(self, **variables):
        self.process = subprocess.Popen([*SERVER, str(self.port)], env=os.environ | variables)
        while self.process.poll() is None:
            try:
                return self.plant("")
            except OSError:
                time.sleep(0.05)
        raise AssertionError("the server has ended")

    def plant(self, bug):
        urllib.request.urlopen(f"{self.keys['url']}/plant/{bug}").close()

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    server = Shared(folder / "with space")
    server.start()
    (folder / "s.yaml").write_text(json.dumps(scenario_of(server.keys, diagnose=False)))
    command = [BUILD / "detcheck", "run", "s.yaml"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    server.stop()
    assert done.returncode == 2
    variables = dict(re.findall(r"'(DETCHECK_PROBE|PYTHONPATH)=([^']+)'", done.stderr))
    assert variables == dict.fromkeys(["DETCHECK_PROBE", "PYTHONPATH"], str(server.folder))
    server.start(**variables)
    yield server
    server.stop()


@pytest.fixture
def shared(running):
    running.plant("")
    return running


def only_finding(done):
    assert done.status == 1, done.out + done.err
    (finding,) = done.result["findings"]
    return finding


def test_rounding_is_located_judged_pinned_and_shrunk(shared, detcheck, tmp_path):
    done = detcheck(scenario_of(shared.keys, diagnose={}))
    finding = only_finding(done)
    assert (finding["class"], finding["tensor"]) == ("reordering", "layers.0.mlp_out")
    assert finding["module"] == "layers.0.mlp.down_proj"
    assert [step["rows"] > 1 for step in finding["steps"]] == [False, True]
    assert finding["steps"][1]["requests"] == done.result["runs"][1]["observed"]["max_batch"] == 3
    assert finding["pinned"]["pin"] == ["Down"]
    assert finding["fix"] is None
    assert (finding["threshold"]["good"], finding["threshold"]["bad"]) == (1, 2)
    assert len(finding["growth"]["cells"]) == 3
    assert finding["repro"]["verified"]
    assert "by rounding that starts at layers.0.mlp_out" in done.out
    pinned = detcheck(scenario_of(shared.keys), "--set", "server.pin=[Down]")
    assert pinned.status == 0, pinned.out
    assert pinned.result["coverage"]["rows"] > 1000
    assert not list(shared.folder.glob("recording*"))


BUGS = {
    "leak": ("layers.1.mlp", "layers.1.mlp"),
    "rare": ("layers.1.mlp", "layers.1.mlp"),
    "wrong_position": ("layers.1.q_rope", "layers.1.self_attn"),
    "wrong_page": ("layers.1.attn", "layers.1.self_attn.attn"),
    "stale_block": ("layers.1.attn", "layers.1.self_attn.attn"),
    "norm_kernel": ("layers.0.mlp_norm", "layers.0.post_attention_layernorm"),
    "wrong_token": ("token", ""),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_found_behind_the_noise(bug, shared, detcheck):
    shared.plant(bug)
    vary = {"history": ["cold", "warm"]} if bug == "stale_block" else {"batch": [1, 3]}
    done = detcheck(scenario_of(shared.keys, vary=vary, compare={"allow_rounding": True}))
    finding = only_finding(done)
    assert (finding["class"], finding["tensor"], finding["module"]) == ("bug", *BUGS[bug])


def test_a_fault_after_the_model_is_not_called_rounding(shared, detcheck):
    shared.plant("wrong_logprob")
    finding = only_finding(detcheck(scenario_of(shared.keys, compare={"allow_rounding": True})))
    assert finding["class"] == "unknown"
    assert "after the model" in finding["missing"]


@pytest.mark.parametrize("axis", ["decode_vs_prefill", "traffic"])
def test_a_healthy_server_has_only_rounding(axis, shared, detcheck):
    vary = {axis: ["none", {"concurrency": 2}] if axis == "traffic" else True}
    finding = only_finding(detcheck(scenario_of(shared.keys, vary=vary)))
    assert (finding["class"], finding["tensor"]) == ("reordering", "layers.0.mlp_out")


def test_cached_rows_pair_up_and_are_counted(shared, detcheck):
    done = detcheck(scenario_of(shared.keys, vary={"history": ["cold", "warm"]}))
    cold, warm = done.result["runs"]
    assert done.status == 0, done.out
    assert [r["cached_tokens"] for r in cold["requests"] + warm["requests"]] == [0, 0, 8, 40]


def test_the_probe_leaves_a_lone_request_as_it_is(shared, detcheck):
    hashes = [
        [r["logprobs"] for r in detcheck(scenario_of(keys, vary={"repeats": 2})).requests]
        for keys in (shared.keys, {"url": shared.keys["url"]})
    ]
    assert hashes[0] == hashes[1]


def test_a_kernel_that_cannot_be_widened_gives_unknown_and_the_server_lives(shared, detcheck):
    shared.plant("outside_pytorch")
    finding = only_finding(detcheck(scenario_of(shared.keys)))
    assert (finding["class"], finding["tensor"]) == ("unknown", "layers.0.mlp_out")
    assert "outside PyTorch" in finding["missing"]
    assert shared.process.poll() is None


def test_recording_nothing_is_an_error(shared, detcheck):
    shared.plant("unhooked")
    done = detcheck(scenario_of(shared.keys, vary={"repeats": 2}))
    assert done.status == 2
    assert "nothing was recorded" in done.err


def test_a_recording_has_a_limit(shared, detcheck):
    keys = shared.keys | {"max_recording": 1}
    done = detcheck(scenario_of(keys, vary={"repeats": 2}, prompts=["word " * 200] * 2))
    assert done.status == 2
    assert "grew past 1 MiB" in done.err
    assert detcheck(scenario_of(keys, vary={"repeats": 2})).status == 0


def test_a_killed_check_leaves_no_pin_behind(shared, detcheck, tmp_path):
    def plain():
        done = detcheck(scenario_of({"url": shared.keys["url"]}, vary={"repeats": 2}))
        return [request["logprobs"] for request in done.requests]

    def await_reply(text):
        while text not in (shared.folder / "reply").read_text():
            time.sleep(0.002)

    before = plain()
    (shared.folder / "reply").write_text("")
    widened = scenario_of(shared.keys | {"widen": True}, vary={"repeats": 500}, diagnose=False)
    (tmp_path / "long.yaml").write_text(json.dumps(widened))
    with subprocess.Popen([BUILD / "detcheck", "run", "long.yaml"], cwd=tmp_path) as check:
        await_reply("requests")
        second = detcheck(scenario_of(shared.keys))
        check.kill()
    assert "another check is using this probe" in second.err
    await_reply("abandoned")
    shared.plant("")
    assert plain() == before
    for left in shared.folder.glob("recording*"):
        left.unlink()


def test_a_server_can_be_traced_under_standard_names(shared, tmp_path):
    (tmp_path / "s.yaml").write_text(json.dumps(scenario_of(shared.keys, diagnose=False)))
    subprocess.run([BUILD / "detcheck", "trace", "s.yaml", "--out", "t"], cwd=tmp_path, check=True)
    with safe_open(tmp_path / "t" / "0000.safetensors", "pt") as trace:
        tap = {name.removeprefix("layers.1."): trace.get_tensor(name) for name in trace.keys()}  # noqa: SIM118
    assert [tap[name].shape[1] for name in ("q", "k", "v", "gate", "up")] == [32, 16, 16, 64, 64]
    assert tap["out"].equal(tap["attn_residual"] + tap["mlp_out"])
    assert tap["token"].flatten().equal(tap["logits"].argmax(1).int())


def test_a_probe_is_loaded_once_there_is_a_finding_and_follows_preemption(detcheck):
    done = detcheck(
        scenario_of(
            started("--preempts", "--graphs", probe="auto"), compare={"allow_rounding": True}
        )
    )
    finding = only_finding(done)
    assert "probe" not in done.result["runs"][0]["observed"]
    assert (finding["class"], finding["tensor"]) == ("reordering", "layers.0.mlp_out")
    assert finding["inside"]["added_flags"] == ["--enforce-eager"]
    assert not finding["excused"]


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--only-graphs-split", "graphs"),
        pytest.param("--only-compiled-splits", "compilation", marks=pytest.mark.slow),
    ],
)
def test_what_eager_mode_lacks_is_blamed_on_graphs_or_compilation(flag, cause, detcheck):
    done = detcheck(scenario_of(started("--graphs", "--compiled", flag)))
    finding = only_finding(done)
    assert (finding["class"], finding["tensor"]) == ("unknown", "logits")
    assert finding["not_in_eager_mode"]["cause"] == cause
    assert f"{cause}: with --enforce-eager it is gone" in done.out


@pytest.mark.slow
def test_other_weights_are_named_and_another_dtype_is_no_bug(detcheck):
    launches = {
        "vars": {"flag": "--plain"},
        "vary": {"vars.flag": ["--plain", "--half", "--tuned"]},
    }
    done = detcheck(scenario_of(started("${flag}"), **launches))
    tuned, half = done.result["findings"]
    assert (tuned["class"], tuned["weight"]) == ("bug", "layers.1.mlp.down_proj.weight")
    assert half["class"] == "unknown"
    assert "two dtypes" in half["missing"]


def test_an_engine_that_is_not_as_expected_names_the_tested_version(detcheck):
    done = detcheck(scenario_of(started("--not-as-expected")))
    assert done.status == 2
    assert "does not fit this server" in done.err
    assert "tested with vLLM 0.35.0" in done.err
