"""Faults planted in real bf16 rollouts of SmolLM2, which transformers samples and scores."""

import functools
import json
import subprocess
import sys

import pytest
import rollouts
import torch
from conftest import BUILD
from test_mismatch import run, write_lines
from transformers import AutoConfig, AutoModelForCausalLM

pytestmark = pytest.mark.slow
load = functools.cache(rollouts.load)


@functools.cache
def sample(seed, **sampler):
    return rollouts.sample(*load(), 8, 48, seed, **sampler)


def rescored(row, prompt=None, **options):
    scores = rollouts.score(load()[0], prompt or row["prompt_ids"], row["output_ids"], **options)
    return row | {"trainer_logprobs": scores}


def edited(change):
    rows = enumerate(sample(0))
    return [row | {"trainer_logprobs": change(k, row["trainer_logprobs"])} for k, row in rows]


def with_spikes():
    return edited(lambda k, t: [x - 4 * (k < 3 and i == 5 + 9 * k) for i, x in enumerate(t)])


def with_other_prompts():
    rows = sample(0)
    return [
        rescored(r, rows[k - 1]["prompt_ids"]) if k in (2, 5) else r for k, r in enumerate(rows)
    ]


def with_the_trainers_temperature():
    """As vLLM reports raw logprobs by default, and a trainer divides by the temperature."""
    return [rescored(r, temperature=0.7) for r in sample(104, reports_raw=True, temperature=0.7)]


def near(value, error):
    return pytest.approx(value, abs=error)


FAULTS = {
    "0.9": (lambda: sample(100, temperature=0.9), {"temperature": near(0.9, 0.02)}),
    "0.6": (lambda: sample(101, temperature=0.6), {"temperature": near(0.6, 0.03)}),
    "trainer": (with_the_trainers_temperature, {"temperature": near(0.7, 0.03)}),
    "top-k": (lambda: sample(102, top_k=20), {"top_k": near(20, 3)}),
    "top-p": (lambda: sample(103, top_p=0.9), {"top_p": near(0.9, 0.02)}),
    "both": (
        lambda: sample(105, temperature=0.6, top_p=0.95, top_k=20),
        {"temperature": near(0.6, 0.03), "top_p": near(0.95, 0.02)},
    ),
    "shift": (lambda: edited(lambda k, t: [0, *t[:-1]]), {"shift": 1}),
    "bias": (lambda: edited(lambda k, t: [x + 0.35 for x in t]), {"bias": near(0.35, 0.01)}),
    "small bias": (lambda: edited(lambda k, t: [x - 0.02 for x in t]), {"bias": near(-0.02, 3e-3)}),
    "spikes": (with_spikes, {"spikes": 3}),
    "window": (lambda: [rescored(row, window=64) for row in sample(0)], {"onset": 65}),
    "prompts": (with_other_prompts, {"bad_rollouts": 2}),
}


def gap_of(folder, rows, *arguments):
    write_lines(folder / "a.jsonl", rows)
    done = run(folder, "a.jsonl", *arguments)
    assert done.status == 1, done.err
    return done.result["mismatch"]


@pytest.mark.parametrize("arguments", [[], ["--model", rollouts.MODEL]], ids=["alone", "model"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named(tmp_path, fault, arguments):
    make, want = FAULTS[fault]
    patterns = gap_of(tmp_path, make(), *arguments)["patterns"]
    want = dict.fromkeys(want) if fault in ("top-k", "both") and not arguments else want
    assert {pattern["name"]: pattern.get("value") for pattern in patterns} == want
    assert patterns[0].get("side", "rollout") == ("trainer" if fault == "trainer" else "rollout")


@pytest.mark.parametrize("seed", range(20))
def test_an_honest_sample_has_no_pattern(tmp_path, seed):
    for arguments in [], ["--model", rollouts.MODEL]:
        gap = gap_of(tmp_path, sample(seed), *arguments)
        assert (gap["patterns"], gap["noise"]["dtype"]) == ([], "bf16")


def test_both_scorers_stand_in_for_the_trainer(tmp_path):
    rows, arguments = FAULTS["0.9"][0](), ["--field=trainer=", "--model", rollouts.MODEL]
    given = gap_of(tmp_path, rows)
    for scorer, error in ("transformers", 1e-6), ("engine", 0.02):
        gap = gap_of(tmp_path, rows, *arguments, "--scorer", scorer)
        assert gap["mean_abs"] == near(given["mean_abs"], error)
        assert gap["patterns"][0]["value"] == near(0.9, 0.02)
        worst = gap["worst"][0]
        assert worst["texts"] == [load()[1].decode(ids) for ids in worst["ids"]]


def test_transformers_scores_a_model_that_the_engine_cannot_read(tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "n_head": 2}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("bloom", **sizes)).eval()
    model.save_pretrained(tmp_path / "model")
    prompt, ids = [5, 6, 7], [*range(20, 40)]
    logprobs = rollouts.score(model, prompt, ids)
    logprobs[11] -= 3
    rows = [{"prompt_ids": prompt, "output_ids": ids, "logprobs": logprobs}]
    gap = gap_of(tmp_path, rows, "--model", "model")
    assert (gap["mean_abs"], gap["worst"][0]["index"]) == (near(3 / 20, 1e-5), 11)

    command = [BUILD / "detcheck", "run", "out/worst.yaml", "--out", "next"]
    command += ["--set", f"torch.python={sys.executable}", "--set", "diagnose=false"]
    assert subprocess.run(command, cwd=tmp_path).returncode in (0, 1)
    request = json.loads((tmp_path / "next/result.json").read_text())["runs"][0]["requests"][0]
    assert request["prompt_ids"] == prompt + ids[:11]
