"""Real servers, started on loopback: llama.cpp's, and that of transformers."""

import random
import re
import sys
from pathlib import Path

import llama_cpp
import pytest
import transformers
from conftest import ROOT
from gguf_file import write_gguf

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = (
    "The history of computing is a story of abstraction. Each generation of engineers built on the"
    " work of the last, and hid its details. The first thing that a student learns about it is"
)
URL = "http://127.0.0.1:${port}"
NO_SEARCH = {"threshold": False, "shrink": False}


@pytest.fixture(scope="module")
def llama_server(tmp_path_factory):
    """On SmolLM2's first four layers, since this build of llama.cpp has no fast kernels."""
    folder = tmp_path_factory.mktemp("model")
    load = transformers.AutoModelForCausalLM.from_pretrained
    load(SMOLLM, num_hidden_layers=4).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(folder)
    gguf = write_gguf(folder, folder / "model.gguf")
    program = llama_cpp.install() / "bin" / "llama-server"
    start = [
        program,
        "-m",
        gguf,
        "--host",
        "127.0.0.1",
        "--port",
        "${port}",
        "-t",
        1,
        "-c",
        2048,
        "${flags}",
    ]
    return {
        "server": {"url": URL, "api": "llama.cpp", "start": [str(word) for word in start]},
        "vars": {"flags": []},
        "prompts": [PROMPT],
        "generate": {"max_tokens": 6},
    }


def test_llama_server_restarts_are_identical(llama_server, detcheck):
    chat = {"messages": [{"role": "user", "content": "What is deep learning?"}]}
    scenario = llama_server | {"prompts": [PROMPT, chat], "vary": {"restarts": 2, "repeats": 2}}
    done = detcheck(scenario)
    assert done.status == 0, done.out + done.err
    assert done.result["compared"] == "logprobs"
    assert re.fullmatch(r"b\d+-\w+", done.result["environment"]["version"])
    assert len({run["observed"]["pid"] for run in done.result["runs"]}) == 2
    assert all(len(request["output_ids"]) == 6 for request in done.requests)


def test_llama_servers_cache_and_concurrency_are_found_and_a_launch_removes_one(
    llama_server, detcheck
):
    scenario = llama_server | {
        "vary": {"history": ["cold", "warm"], "batch": [1, 4], "repeats": 2},
        "each": {"vars.flags": [[], ["-np", "4", "-fa", "off", "-ub", "16"]]},
        "diagnose": NO_SEARCH,
    }
    done = detcheck(scenario)
    assert done.status == 1, done.out + done.err
    runs = {run["id"]: run for run in done.result["runs"]}
    found = {f["axis"]: f for f in done.result["findings"] if f["run"].startswith("vars.flags=[]/")}
    assert runs[found["history"]["run"]]["observed"]["cache_hits"] > 0
    assert runs[found["batch"]["run"]]["observed"]["max_batch"] > 1
    assert runs[found["batch"]["run"]]["observed"]["cache_hits"] == 0
    assert 0 < found["batch"]["logprobs"]["max_gap"] < 0.1
    fixes = [f["fix"] for f in found.values() if f["fix"]]
    assert fixes and all(
        fix["confirmed"] and "-ub" in fix["set"]["each.vars.flags"][0] for fix in fixes
    )


def test_llama_server_with_one_slot_does_not_pass_the_batch_axis(llama_server, detcheck):
    done = detcheck(llama_server | {"vars": {"flags": ["-np", "1"]}, "vary": {"batch": [1, 3]}})
    assert done.status == 2
    assert "served one at a time" in done.err


def test_llama_server_decodes_and_prefills_nearly_alike(llama_server, detcheck):
    scenario = llama_server | {"vary": {"decode_vs_prefill": True}, "compare": {"tolerance": 0.1}}
    done = detcheck(scenario)
    assert done.status == 0, done.out + done.err
    assert done.result["runs"][1]["observed"]["rescored_rows"] == 6


@pytest.mark.slow
def test_transformers_serve_is_compared_on_its_text(detcheck):
    program = str(Path(sys.executable).parent / "transformers")
    start = [program, "serve", "--host", "127.0.0.1", "--port", "${port}", "--device", "cpu"]
    done = detcheck(
        {
            "server": {"url": URL, "model": SMOLLM, "start": start, "health": "/health"},
            "prompts": [{"messages": [{"role": "user", "content": "What is deep learning?"}]}],
            "generate": {"max_tokens": 6},
            "vary": {"repeats": 2},
        }
    )
    assert done.status == 0, done.out + done.err
    assert done.requests[0]["text"].startswith("Deep learning")
    assert done.result["compared"] == "text"


@pytest.mark.slow
@pytest.mark.parametrize("slots", [1, 64])
@pytest.mark.parametrize("seed", range(20))
def test_only_a_server_that_batches_passes_the_batch_axis(seed, slots, detcheck):
    """The suite `overlap` has many more such mixes, on a simulated clock."""
    draw = random.Random(seed)
    mix = {
        "--slots": slots,
        "--latency": draw.choice([0, 0.1, 0.3]),
        "--jitter": draw.choice([0, 0.01, 0.04]),
        "--slow-starts": draw.choice([0, 2, 6]),
        "--seconds": draw.choice([0.03, 0.1]),
        "--token-seconds": draw.choice([0, 0.002, 0.01]),
    }
    start = [sys.executable, "-B", str(ROOT / "tests/mock/server.py"), "${port}"]
    start += [f"{flag}={value}" for flag, value in mix.items()]
    scenario = {"server": {"url": URL, "start": start}, "prompts": ["Hi"]}
    done = detcheck(scenario | {"vary": {"batch": [1, 4]}})
    assert done.status == (2 if slots == 1 else 0), mix
    assert (done.result["runs"][1]["observed"]["max_batch"] == 1) == (slots == 1)
