"""Replies that real servers gave, played back. `make test-engines REWRITE=1` records them."""

import json
import subprocess

import pytest
import tapes
from conftest import BUILD


@pytest.mark.parametrize("name", ["vllm", "sglang", "llama.cpp", "ollama", "triton"])
def test_a_real_servers_replies_are_read_as_they_were_live(name, tmp_path):
    expected, exchanges = tapes.load(name)
    with tapes.replaying(exchanges) as url:
        command = [BUILD / "detcheck", "run", url, "--out", tmp_path, *tapes.settings_for(name)]
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode < 2, done.stderr
    summary = tapes.summary(json.loads((tmp_path / "result.json").read_text()))
    assert summary == expected
    assert summary["server"][0] == name
    replies = "".join(exchange["reply"] for exchange in exchanges)
    for output in summary["outputs"]:
        assert len(output["logprobs"]) == 3
        assert all(
            f"{logprob:.9f}"[:6] in replies for logprob in output["logprobs"] if logprob < -1e-3
        )
