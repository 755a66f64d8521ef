""".ci/run, with a `make` that only uses some CPU time, or fails."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT

STEPS = ["test", "aarch64", "lint", "sanitizers", "test-full"]
MAKE = f"""#!{sys.executable}
import os, sys, time
while sys.argv[1] == "test-aarch64" and time.process_time() < 2.1:
    pass
sys.exit(7 if sys.argv[1] == os.environ["FAILING"] else 0)
"""


@pytest.mark.parametrize(("failing", "status", "n_steps"), [("", 0, 5), ("lint", 7, 3)])
def test_each_step_is_timed_and_a_failure_ends_the_run(failing, status, n_steps, tmp_path):
    nothing = "#!/bin/sh\n"
    stubs = dict.fromkeys(["bin/nvdisasm", "tools/packages.sh", "tools/venv.sh"], nothing)
    stubs["bin/make"] = MAKE
    for name, text in stubs.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    shutil.copytree(ROOT / ".ci", tmp_path / ".ci")
    env = os.environ | {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "FAILING": failing}
    done = subprocess.run([tmp_path / ".ci/run"], env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    summary = done.stdout.partition("Times of the steps:")[2]
    rows = re.findall(r"(\S+) +(\w+) in +(\d+) s, with +(\d+) s of CPU", summary)
    assert [row[:2] for row in rows] == [
        (name, "FAILED" if name == failing else "passed") for name in STEPS[:n_steps]
    ]
    assert int(rows[1][2]) >= 2 and int(rows[1][3]) >= 2
    assert int(rows[2][3]) < 2  # its own time, and not that of all steps so far
