"""`detcheck run URL`, as a new user would type it. TRIES=5 repeats the first test."""

import json
import os
import random
import shlex
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import tapes
from conftest import ENGINES, URL, command_of, running


class TestSomebodyElsesServer:
    def test_its_replies_can_be_replayed(self, live, detcheck, tmp_path):
        """REWRITE=1 keeps the tape, for tests/full/test_tapes.py."""
        with tapes.recording(URL, hidden=str(ENGINES)) as (url, exchanges):
            result = detcheck(url, *tapes.settings_for(live))
        assert not result["errors"]
        tape = {"expected": tapes.summary(result), "exchanges": exchanges}
        with tapes.replaying(exchanges) as url:
            assert tapes.summary(detcheck(url, *tapes.settings_for(live))) == tape["expected"]
        if os.environ.get("REWRITE"):
            tapes.save(live, tape)

    @pytest.mark.parametrize("attempt", range(int(os.environ.get("TRIES", 1))))
    def test_its_url_alone_shows_the_divergence(self, live, attempt, detcheck, tmp_path):
        result = detcheck(URL)
        print(f"{live}: {result['seconds']} s, {result['load']}")
        assert (result["verdict"], result["exit_status"]) == ("diverged", 1), result["errors"]
        assert result["environment"]["api"] == live
        assert result["environment"]["version"]
        assert ("words" if live == "triton" else "smollm2") in result["environment"]["model"]
        assert result["compared"] == "logprobs"
        runs = {run["id"]: run for run in result["runs"]}
        assert runs["batch=8"]["observed"]["max_batch"] > 1
        assert runs["batch=8"]["status"] != "identical"
        if live not in ("ollama", "triton"):
            assert runs["history=warm"]["observed"]["cache_hits"] > 0
        if attempt == 0:
            script = tmp_path / "out" / result["findings"][0]["script"]
            assert subprocess.run([sys.executable, "-I", script]).returncode == 1


def test_tritons_restarts_differ_only_if_its_model_does(detcheck, monkeypatch):
    alone = [URL, "--set", "vary.batch=null", "--", *command_of("triton")]
    steady = detcheck(*alone)
    assert steady["verdict"] == "identical", steady["errors"]
    pids = {run["id"]: run["observed"]["pid"] for run in steady["runs"]}
    assert pids["baseline"] != pids["restarts=2"]
    monkeypatch.setenv("SUM_IN_SET_ORDER", "1")
    assert "restarts" in [finding["axis"] for finding in detcheck(*alone)["findings"]]


def ask(prompt):
    """A request that has nothing of detcheck's in it."""
    body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0}
    body |= {"max_tokens": 8, "logprobs": True, "top_logprobs": 2}
    request = urllib.request.Request(f"{URL}/v1/chat/completions", json.dumps(body).encode())
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)["choices"]


def count_differences(n_requests):
    prompts = ["Hi", "2+2?", "Who painted the ceiling of the Sistine Chapel?"]
    prompts += [f"Sort these numbers: {list(range(n, 0, -3))}" for n in (9, 30, 75)]
    alone = {prompt: ask(prompt) for prompt in prompts}
    sent = random.Random(0).choices(prompts, k=n_requests)
    with ThreadPoolExecutor(6) as pool:
        return sum(alone[p] != reply for p, reply in zip(sent, pool.map(ask, sent), strict=True))


def test_llama_servers_remedy_holds_for_plain_requests_under_load(detcheck, tmp_path):
    with running(command_of("llama.cpp"), tmp_path):
        assert count_differences(20) > 0
    result = detcheck(URL, "--", *command_of("llama.cpp"))
    assert result["verdict"] == "diverged"
    with running(shlex.split(result["findings"][0]["fix"]["start"]), tmp_path):
        assert count_differences(200) == 0
