"""`detcheck mismatch` and `detcheck.mismatch` against NumPy, from every form of file."""

import gzip
import json
import os
import pickle
import subprocess
import sys

import detcheck
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from conftest import BUILD, Command
from safetensors.torch import save_file


def run(folder, *arguments):
    saved = folder / "out" / "result.json"
    saved.unlink(missing_ok=True)
    done = subprocess.run(
        [BUILD / "detcheck", "mismatch", *arguments, "--out", "out"],
        cwd=folder,
        env=os.environ | {"DETCHECK_PYTHON": sys.executable},
        capture_output=True,
        text=True,
    )
    result = json.loads(saved.read_text()) if saved.exists() else None
    return Command(done.returncode, done.stdout, done.stderr, result)


def write_lines(path, rows, opener=open):
    with opener(path, "wt") as file:
        file.writelines(json.dumps(row, default=np.ndarray.tolist) + "\n" for row in rows)


# Six rollouts, padded on the right. One has a tool's answer in its middle, one is all masked, and
# one has a gap that is clamped. What is masked holds values that would spoil every statistic.
RANDOM = np.random.default_rng(1)
LENGTHS, PROMPTS, WIDTH = [40, 7, 23, 31, 1, 12], [3, 9, 5, 5, 2, 4], 40
MASK = np.arange(WIDTH) < np.array(LENGTHS)[:, None]
MASK[2, 6:11] = MASK[5] = False
R = -RANDOM.exponential(1.5, MASK.shape).astype(np.float32)
T = np.minimum(R + RANDOM.normal(-0.02, 0.2, MASK.shape), 0).astype(np.float32)
R[3, 4] -= 22
R[~MASK], T[~MASK] = 0, -50
IDS = RANDOM.integers(1, 50000, MASK.shape)
PROMPT_IDS = [RANDOM.integers(1, 50000, n) for n in PROMPTS]


def expected(r, t, mask):
    r, t = np.asarray(r, np.float64), np.asarray(t, np.float64)
    sums = np.where(mask, t - r, 0).sum(1)[mask.any(1)]
    r, t = r[mask], t[mask]
    d, w = t - r, np.exp(t - r)
    return {
        "tokens": mask.sum(),
        "sequences": len(sums),
        "mean": d.mean(),
        "mean_abs": np.abs(d).mean(),
        "max_abs": np.abs(d).max(),
        "k1": (-d).mean(),
        "k3": (w - d - 1).mean(),
        "mult_error": np.exp(np.abs(d)).mean(),
        "prob_gap": np.abs(np.exp(t) - np.exp(r)).mean(),
        "chi2_token": (np.exp(np.clip(d, -20, 20)) ** 2).mean() - 1,
        "chi2_seq": np.exp(2 * np.clip(sums, -20, 20)).mean() - 1,
        "ess": w.mean() ** 2 / (w**2).mean(),
        "pearson": np.corrcoef(np.exp(t), np.exp(r))[0, 1],
    }


def check(stats, r, t=T, mask=MASK):
    want = expected(r, t, mask)
    assert {name: stats[name] for name in want} == pytest.approx(want, rel=1e-10)


def ragged(r, **names):
    columns = {"r": r, "t": T, "mask": MASK.astype(int), "ids": IDS}
    for i, n in enumerate(LENGTHS):
        row = {key: column[i, :n] for key, column in columns.items()}
        row |= {"id": f"r{i}", "n": n, "prompt": PROMPT_IDS[i]}
        row["all"] = np.concatenate([row["prompt"], row["ids"]])
        yield {name: np.asarray(row[key]).tolist() for name, key in names.items()}


def ours(r):
    names = {"rollout_logprobs": "r", "trainer_logprobs": "t"}
    return ragged(r, id="id", prompt_ids="prompt", output_ids="ids", mask="mask", **names)


def verl(r):
    return {"responses": IDS, "response_mask": MASK, "rollout_log_probs": r, "old_log_probs": T}


def jsonl(folder, r):
    write_lines(folder / "a.jsonl", ours(r))
    return ["a.jsonl"]


def gzipped(folder, r):
    write_lines(folder / "a.jsonl.gz", ours(r), gzip.open)
    return ["a.jsonl.gz"]


def by_id(folder, r):
    write_lines(folder / "a.jsonl", ragged(r, id="id", logprobs="r"))
    write_lines(folder / "b.jsonl", [*ragged(r, id="id", logprobs="t", mask="mask")][::-1])
    return ["a.jsonl", "b.jsonl"]


def by_tokens(folder, r):
    write_lines(folder / "a.jsonl", [*ragged(r, output_ids="ids", logprobs="r", mask="mask")][::-1])
    np.savez(folder / "b.npz", responses=IDS, log_probs=T, response_mask=MASK)
    return ["a.jsonl", "b.npz"]


def mapped(folder, r):
    write_lines(folder / "a.jsonl", ragged(r, vllm="r", fsdp="t", keep="mask"))
    return ["a.jsonl", "--field=rollout=vllm", "--field=trainer=fsdp", "--field=mask=keep"]


def nemo_rl(folder, r):
    def spanning(i, values, prompt):
        return [np.concatenate([prompt, values[i], np.zeros(9 - len(prompt), values.dtype)])]

    rows = [
        {
            "content": ["a [1, 2]"],
            "token_ids": spanning(i, IDS, PROMPT_IDS[i]),
            "token_loss_mask": spanning(i, MASK.astype(int), [0] * n),
            "generation_logprobs": spanning(i, r, [0] * n),
            "prev_logprobs": spanning(i, T, [0] + [-7] * (n - 1)),
        }
        for i, n in enumerate(PROMPTS)
    ]
    write_lines(folder / "train_data_step1.jsonl", rows)
    return ["train_data_step1.jsonl"]


def slime(folder, r):
    samples = ragged(r, tokens="all", response_length="n", loss_mask="mask", rollout_log_probs="r")
    torch.save({"rollout_id": 0, "samples": [*samples]}, folder / "rollout.pt")
    trained = [{"log_probs": torch.tensor(T[i, :n])} for i, n in enumerate(LENGTHS)]
    torch.save({"rollout_id": 0, "samples": trained}, folder / "train.pt")
    return ["rollout.pt", "train.pt"]


def torch_columns(folder, r):
    torch.save({name: torch.tensor(array) for name, array in verl(r).items()}, folder / "a.pt")
    return ["a.pt"]


def safetensors(folder, r):
    save_file({name: torch.tensor(a) for name, a in verl(r).items()}, folder / "a.safetensors")
    return ["a.safetensors"]


def npz(folder, r):
    np.savez_compressed(folder / "a.npz", step=3, **verl(r))
    return ["a.npz"]


def npy(folder, r):
    np.save(folder / "a.npy", r)
    rows = np.zeros(len(T), [("logprobs", "f4", WIDTH), ("mask", "?", WIDTH)])
    rows["logprobs"], rows["mask"] = T, MASK
    np.save(folder / "b.npy", rows)
    return ["a.npy", "b.npy"]


def parquet(folder, r):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([*ours(r)]), folder / "a.parquet")
    return ["a.parquet"]


FORMS = [jsonl, gzipped, by_id, by_tokens, mapped, nemo_rl, slime, npz, npy, parquet]
FORMS += [pytest.param(form, marks=pytest.mark.slow) for form in (torch_columns, safetensors)]
MILD = np.where(R < -20, R + 22, R)  # or that one gap would decide every mean of weights


@pytest.mark.parametrize("form", FORMS)
def test_each_statistic_equals_numpys(tmp_path, form):
    done = run(tmp_path, *form(tmp_path, MILD))
    assert done.status == 1, done.err
    check(done.result["mismatch"], MILD)


def test_a_large_gap_is_clamped_only_in_chi2(tmp_path):
    check(run(tmp_path, *jsonl(tmp_path, R)).result["mismatch"], R)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    ("name", "save", "cause"),
    [
        ("a.pt", torch.save, "loading it would run"),
        ("a.npy", lambda data, path: np.save(path, np.array([data])), "it needs pickle"),
        ("a.npz", lambda data, path: np.savez(path, logprobs=np.array([data])), "it needs pickle"),
        ("a.pkl", lambda data, path: path.write_bytes(pickle.dumps(data)), "a pickle can run code"),
        ("a.parquet", lambda data, path: path.write_text("{}"), "a.parquet: cannot read it"),
    ],
)
def test_no_code_runs_from_a_file(tmp_path, name, save, cause):
    save({"logprobs": Touches(tmp_path / "ran")}, tmp_path / name)
    (tmp_path / "json.py").write_text("import os; os.mkdir('ran')")
    done = run(tmp_path, name)
    assert (done.status, cause in done.err) == (2, True), done.err
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def program(monkeypatch):
    monkeypatch.setenv("DETCHECK", str(BUILD / "detcheck"))


def test_tensors_arrays_and_lists_give_the_same(program):
    r, t = torch.tensor(MILD), torch.tensor(T, requires_grad=True)
    check(detcheck.mismatch(r, t, torch.tensor(MASK).float()), MILD)
    check(detcheck.mismatch(MILD, T, MASK), MILD)
    check(detcheck.mismatch(*([a[i][MASK[i]].tolist() for i in range(6)] for a in (MILD, T))), MILD)
    check(detcheck.mismatch(r[0], t[0]), MILD[:1], T[:1], MASK[:1])
    r, t = r.bfloat16(), t.detach().bfloat16()
    check(detcheck.mismatch(r, t, MASK), r.double().numpy(), t.double().numpy())


def test_the_function_judges_noise_by_its_dtype(program):
    noisy = R + np.random.default_rng(0).normal(0, 0.002, R.shape) * np.minimum(-R, 1)
    assert "a guess at your dtype" in str(detcheck.mismatch(R, noisy, MASK))
    assert "too much for this dtype" in str(detcheck.mismatch(R, noisy, MASK, dtype="fp32"))


def test_the_function_has_limits_patterns_and_a_report(program, tmp_path):
    stats = detcheck.mismatch(R, R - 0.35, MASK, limits={"mean": 0.4}, tokens=IDS, out=tmp_path)
    assert stats.passed and stats.k1 == pytest.approx(0.35) and stats.report.exists()
    assert [pattern["name"] for pattern in stats.patterns] == ["bias"]
    assert "a constant bias of -0.35" in str(stats)
    assert not detcheck.mismatch(R, R - 0.35, MASK, limits={"mean": 0.3}).passed
    assert not detcheck.mismatch(R, T, MASK).passed
    assert detcheck.mismatch(R, R).passed
    with pytest.raises(detcheck.TraceError, match="numbers of sequences differ"):
        detcheck.mismatch(R, T[:2])
    with pytest.raises(detcheck.TraceError, match="has 40 values and 'trainer_logprobs' has 39"):
        detcheck.mismatch(R, T[:, 1:])
