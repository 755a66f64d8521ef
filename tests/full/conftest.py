import json
import os
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("DETCHECK_BUILD", "build")


def pytest_configure(config):
    """Each worker keeps to its own cores: threads that share one mostly wait for each other."""
    if worker := getattr(config, "workerinput", None):
        cores, n = sorted(os.sched_getaffinity(0)), worker["workercount"]
        os.sched_setaffinity(0, cores[int(worker["workerid"].removeprefix("gw")) % len(cores) :: n])


@dataclass
class Command:
    status: int
    out: str
    err: str
    result: dict | None

    @property
    def requests(self):
        """Those of the baseline, in a check that passed."""
        assert self.status == 0, self.out + self.err
        return self.result["runs"][0]["requests"]


@pytest.fixture
def detcheck(tmp_path):
    """Runs a scenario, given as a shipped one's name or as a dict (JSON is YAML)."""

    def run(scenario, *arguments, binary="detcheck", env=None):
        if isinstance(scenario, str):
            path = ROOT / "scenarios" / f"{scenario}.yaml"
        else:
            path = tmp_path / "s.yaml"
            path.write_text(json.dumps({"vary": {"restarts": 2}} | scenario, ensure_ascii=False))
        saved = tmp_path / "out" / "result.json"
        saved.unlink(missing_ok=True)
        command = [BUILD / binary, "run", path, "--out", saved.parent, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=900)
        result = json.loads(saved.read_text()) if saved.exists() else None
        return Command(done.returncode, done.stdout, done.stderr, result)

    return run


@pytest.fixture(scope="session")
def torch_host():
    """For `torch.host`. The folder is not pytest's, since a socket's path must be short."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/host")
        listener.listen()
        process = subprocess.Popen(
            [sys.executable, ROOT / "tests/full/torch_host.py", str(listener.fileno())],
            pass_fds=[listener.fileno()],
            env=os.environ | {"PYTHONPATH": str(ROOT / "probes/python"), "OMP_NUM_THREADS": "1"},
        )
        listener.close()
        yield f"{folder}/host"
        process.kill()
        process.wait()
