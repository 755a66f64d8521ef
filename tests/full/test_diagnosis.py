"""The founding cases, their reproductions, and the audit's false alarms and sensitivity."""

import json
import random
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from conftest import BUILD
from safetensors.torch import load_file

FOUNDING = [
    "moe-repeat",
    "restart-autotune",
    "tuning-import",
    "busy-neighbours",
    "async-load",
    "top-k-ties",
    "long-prompt",
]


def run_file(path, *arguments):
    command = [BUILD / "detcheck", "run", path.name, "--out", path.stem, *arguments]
    done = subprocess.run(command, cwd=path.parent, capture_output=True, text=True, timeout=900)
    saved = path.parent / path.stem / "result.json"
    assert saved.exists(), done.stderr
    return json.loads(saved.read_text())


def symptom(finding):
    return finding["class"], finding["axis"], finding["op"], finding["tensor"].split(".")[-1]


@pytest.mark.parametrize("name", FOUNDING)
def test_a_founding_case_is_explained_and_its_repro_stands_alone(name, detcheck, tmp_path):
    done = detcheck(name)
    assert done.status == 0, done.out + done.err
    for finding in done.result["findings"]:
        assert finding["repro"]["verified"]
        alone = tmp_path / "elsewhere" / finding["repro"]["file"]
        alone.parent.mkdir(exist_ok=True)
        shutil.copy(tmp_path / "out" / alone.name, alone)
        again = run_file(alone, "--set", "diagnose={fix: no, threshold: no, shrink: no}")
        assert symptom(again["findings"][0])[:3] == symptom(finding)[:3]
        assert finding["class"] != "bug" or symptom(again["findings"][0]) == symptom(finding)


@pytest.mark.slow
def test_the_threshold_follows_the_fault(detcheck):
    moved = ["engine.faults=[{long-prefill: 1200}]", "each=null", "diagnose.shrink=false"]
    done = detcheck("long-prompt", *(word for value in moved for word in ("--set", value)))
    threshold = done.result["findings"][0]["threshold"]
    assert (threshold["good"], threshold["bad"]) == (1200, 1201)
    assert done.status == 1  # since the scenario expects 1472


def test_pytorch_gets_the_exact_result_from_the_saved_tensors(detcheck, tmp_path):
    done = detcheck("batch-size", "--set", "diagnose={fix: no, threshold: no, shrink: no}")
    saved = load_file(tmp_path / "out" / done.result["findings"][0]["tensors"])
    exact = saved["weight"].double() @ saved["layers.0.attn_norm"].double()
    torch.testing.assert_close(saved["exact"], exact, rtol=1e-12, atol=1e-12)
    assert ((saved["output"] - exact).abs() <= saved["bound"]).all()
    assert ((saved["other_output"] - exact).abs() <= saved["other_bound"]).all()
    differing = (saved["output"] != saved["other_output"]).sum()
    assert differing == done.result["findings"][0]["elements"]["differing"]


def test_pytorch_sees_the_bug_in_the_saved_attention(detcheck, tmp_path):
    scenario = {
        "model": "builtin:tiny-llama",
        "engine": {"numerics": "tuned", "faults": ["lse-layout"], "dtype": "fp32"},
        "prompts": [{"random": {"length": 50}}],
        "vary": {"batch": [1, 4]},
        "diagnose": {"fix": False, "threshold": False, "shrink": False},
    }
    detcheck(scenario)
    saved = load_file(tmp_path / "out" / "op.safetensors")
    q, k, v = (
        saved[name].double().view(-1, heads, 16).transpose(0, 1)
        for name, heads in (("layers.0.q_rope", 8), ("keys", 2), ("values", 2))
    )
    exact = torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True).flatten()
    torch.testing.assert_close(saved["exact"], exact, rtol=1e-10, atol=1e-12)
    assert (saved["output"] - exact).abs().max() > 100 * saved["bound"].max()


def harmless_scenario(seed):
    """Tuned numerics and one varied axis, with no fault. One in twenty is on GPT-2."""
    r = random.Random(seed)
    is_real = seed % 20 == 0
    builtin = r.choice(["builtin:tiny-llama", "builtin:tiny-moe", "builtin:tiny-neox"])
    length = r.randint(5, 12 if is_real else 70)
    engine = {
        "numerics": "tuned",
        "dtype": ["fp32", "fp16", "bf16"][seed % 3],
        "tp": r.choice([1, 1, 2, 3, 4, 8]),
        "batch": r.choice([1, 1, 2, 5]),
        "matmul": r.choice(["own", "own", "own", "vendor"]),
    }
    axes = [
        {"batch": [1, r.randint(4, 12)]},
        {"tp": [r.choice([1, 2]), r.choice([3, 4, 8])]},
        {"prefill_chunk": ["whole", r.randint(1, 3)]},
        {"traffic": ["none", {"concurrency": 4, "arrivals": "random", "seed": seed}]},
        {"decode_vs_prefill": True},
        {"schedules": [seed + 1]},
        {"restarts": 2, "autotune": [True], "tuning": [{"clock": seed + 1}]},
    ]
    generate = r.choice([{}, {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1}])
    return {
        "model": "openai-community/gpt2" if is_real else builtin,
        "engine": engine,
        "prompts": [{"random": {"length": length, "seed": seed}}],
        "generate": generate | {"max_tokens": r.randint(3, 4 if is_real else 10)},
        "vary": r.choice(axes[:3] if is_real else axes),
        "diagnose": {"threshold": False, "shrink": False},
    }


def harmless_scenario_of_a_family(seed):
    """The same on the builtins with steps of their own, and with drafts and expert parallelism."""
    r = random.Random(-seed)
    scenario = harmless_scenario(seed + seed // 19 + 1)
    family = ["hybrid", "deepseek", "oss", "hybrid", "deepseek", "gemma", "phi"][seed % 7]
    scenario["model"] = f"builtin:tiny-{family}"
    scenario["engine"] |= {"expert_parallel": r.random() < 0.5, "speculate": r.choice([0, 0, 3])}
    return scenario


@pytest.mark.parametrize(
    ("make", "n"),
    [
        (harmless_scenario, 30),
        (harmless_scenario_of_a_family, 14),
        pytest.param(harmless_scenario, 200, marks=pytest.mark.slow),
        pytest.param(harmless_scenario_of_a_family, 70, marks=pytest.mark.slow),
    ],
)
def test_no_false_alarm(make, n, tmp_path):
    def check(seed):
        path = tmp_path / f"s{seed}.yaml"
        path.write_text(json.dumps(make(seed)))
        return run_file(path)

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(check, range(n)))
    assert [(r["scenario"], r["errors"]) for r in results if r["errors"]] == []
    findings = [(r["scenario"], f) for r in results for f in r["findings"]]
    n_diverged = sum(r["verdict"] == "diverged" for r in results)
    print(f"{n_diverged} of {len(results)} diverge, with {len(findings)} findings")
    assert n_diverged >= 0.75 * n
    assert [name for name, f in findings if f["class"] != "reordering"] == []
    assert [name for name, f in findings if not (f["fix"] or {}).get("confirmed")] == []


def test_a_twentieth_of_the_rms_is_a_bug_in_a_long_bf16_matmul(tmp_path):
    shape = tiny.LLAMA | {"intermediate_size": 4096, "num_hidden_layers": 1}
    command = [BUILD / "bench-sensitivity", "--invariant", tiny.save(tmp_path, "llama", shape)]
    table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rows = {cells[1].strip(): cells[2:5] for cells in (s.split("|") for s in table.splitlines())}
    assert float(rows["matmul"][2].strip(" %")) <= 5
