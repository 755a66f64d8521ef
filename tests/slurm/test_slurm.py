"""The manual's commands for Slurm, as an ordinary user types them. cluster.sh runs this file."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CLUSTER = Path(os.environ["CLUSTER"])
USER = {"user": "nobody", "group": "nogroup", "extra_groups": []}

MODEL = "model: builtin:tiny-llama\nprompts: [What is deep learning?]\n"
SHORT = MODEL + "generate: {max_tokens: 4}\n"
ENDLESS = MODEL + "generate: {max_tokens: 2000, ignore_eos: true}\nvary: {repeats: 100}\n"
AXES = "vary: {batch: [1, 2, 4, 9], tp: [1, 2, 4], prefill_chunk: [whole, 1, 7], restarts: 2}\n"
ON_MPI = "engine: {backend: cpu, tp: 8, collectives: mpi}\n"


def listing(page, word):
    """The page's one block of shell commands that has this word."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    (block,) = [block for block in blocks if word in block]
    return block


@pytest.fixture(autouse=True)
def home(monkeypatch):
    """A user's empty folder, with the program and the manual's two job scripts."""
    folder = Path(tempfile.mkdtemp(dir=CLUSTER))
    shutil.chown(folder, USER["user"])
    shutil.copy(ROOT / os.environ.get("DETCHECK_BUILD", "build") / "detcheck", folder)
    (folder / "shards.sbatch").write_text(listing("ci.md", "#SBATCH"))
    (folder / "ranks.sbatch").write_text(listing("mpi.md", "#SBATCH"))
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("PATH", f"{folder}:/usr/bin:/bin")
    yield
    shell("scancel --me")
    wait_until(lambda: not shell("squeue --noheader").stdout)


def shell(commands, status=0):
    done = subprocess.run(
        ["sh", "-ec", commands], capture_output=True, text=True, timeout=600, check=False, **USER
    )
    logs = "".join(path.read_text() for path in Path().glob("slurm-*.out"))
    assert done.returncode == status, done.stdout + done.stderr + logs
    return done


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def result_in(folder):
    return json.loads(Path(folder, "result.json").read_text())


def essence(result):
    of_runs = ["id", "against", "status", "requests"]
    of_findings = ["run", "runs", "against", "axis", "class", "tensor", "position", "cause"]
    return {
        "verdict": result["verdict"],
        "runs": [[run.get(key) for key in of_runs] for run in result["runs"]],
        "findings": [[found[key] for key in of_findings] for found in result["findings"]],
    }


def programs():
    """The command lines of all detchecks, ranks and Open MPI's daemons, on any host."""
    lines = shell("ps -e -o args=").stdout.splitlines()
    return [line for line in lines if re.match(r"\S*\b(detcheck|mpirun|orted)\b", line)]


@pytest.mark.parametrize(("numerics", "status"), [("invariant", 0), ("tuned", 1)])
def test_a_job_array_merges_into_one_whole_check(numerics, status):
    engine = f"engine: {{backend: cpu, numerics: {numerics}}}\n"
    Path("scenario.yaml").write_text(SHORT + engine + AXES)
    shell("detcheck run scenario.yaml --out whole", status)
    shell(listing("ci.md", "--dependency"), status)

    whole = result_in("whole")
    assert essence(result_in("reports/merged")) == essence(whole)
    assert bool(whole["findings"]) == (numerics == "tuned")
    shards = [result_in(folder) for folder in Path().glob("shards/*/*")]
    assert len(shards) == 8
    assert max(len(shard["runs"]) for shard in shards) < len(whole["runs"])
    for node in ["node1", "node2"]:
        assert "Launching batch job" in (CLUSTER / f"{node}.log").read_text()


def test_a_shard_that_is_cancelled_is_no_pass():
    Path("scenario.yaml").write_text(ENDLESS)
    submit, merge = listing("ci.md", "--dependency").splitlines()
    job = shell(f"{submit}; echo $job").stdout.strip()
    wait_until(lambda: any("worker" in line for line in programs()))
    shell(f"scancel {job}")
    merged = shell(f"job={job}; {merge}", status=2)
    assert re.search("interrupted|is missing", merged.stdout + merged.stderr)


@pytest.mark.parametrize("word", ["sbatch --wait", "salloc"])
def test_ranks_on_two_nodes_give_the_bits_of_one_process(word):
    Path("scenario.yaml").write_text(SHORT + ON_MPI + "vary: {batch: [1, 3]}\ngolden: g.json\n")
    shell("detcheck run scenario.yaml --set engine.collectives=local --update-golden --out local")
    shell(listing("mpi.md", word))

    result = result_in("reports/ranks")
    assert result["golden"]["status"] == "match"
    hosts = [run["observed"]["hosts"] for run in result["runs"]]
    assert hosts == 2 * [4 * ["node1"] + 4 * ["node2"]]


def test_a_cancelled_job_leaves_a_result_and_no_rank():
    Path("scenario.yaml").write_text(ENDLESS + ON_MPI)
    job = shell("sbatch --parsable ranks.sbatch").stdout.strip()
    wait_until(lambda: sum(bool(re.fullmatch(r"\S+ rank", line)) for line in programs()) == 8)
    shell(f"scancel {job}")
    wait_until(lambda: not programs())
    assert result_in("reports/ranks")["exit_status"] == 2


def test_srun_on_several_nodes_is_refused_and_does_not_hang():
    Path("scenario.yaml").write_text(SHORT + ON_MPI + "vary: {repeats: 2}\n")
    refused = shell("srun --nodes=2 detcheck run scenario.yaml --out out", status=2)
    assert "start detcheck once, with sbatch or salloc" in refused.stderr


def test_a_host_outside_the_job_is_not_dropped_in_silence():
    Path("scenario.yaml").write_text(SHORT + ON_MPI + "vary: {repeats: 2}\n")
    sets = "--set engine.tp=2 --set 'engine.hosts=[node1, node2]'"
    done = shell(f"salloc --nodelist=node1 --ntasks=2 detcheck run scenario.yaml {sets} --out out")
    assert result_in("out")["runs"][0]["observed"]["hosts"] == ["node1", "node1"]
    assert "on only 1 of the 2 hosts" in done.stdout
