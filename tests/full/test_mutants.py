"""The runner of `make mutants`, on a project whose one source file is its test program."""

import shutil
import subprocess
import sys

import pytest
from conftest import ROOT

tomllib = pytest.importorskip("tomllib")

MAKEFILE = """
.PHONY: build/run-tests
all check-kernels:
build/run-tests:
\tinstall -D link/tests.sh $@
"""
TESTS = """#!/bin/sh
fail() { echo 't.c:1:F:s:t:0: Assertion failed'; }
crash() { echo 't.c:1:E:s:t:0: (after this point) Received signal 11 (Segmentation fault)'; }
expire() { echo 't.c:1:E:s:t:0: (after this point) Test timeout expired'; }
case ${CK_RUN_SUITE:-other} in
SOUND) ;;
esac
"""


def run_mutant(project, broken, seconds):
    """`broken` has the branches of the test program's `case`."""
    (project / "tools/mutants").mkdir(parents=True)
    runner = shutil.copy(ROOT / "tools/mutants/run.py", project / "tools/mutants")
    (project / "tools/mutants/mutants.toml").write_text(
        f'[m]\nfile = "src/tests.sh"\nsound = "SOUND)"\nbroken = "{broken}"\nsuites = "a b"\n'
    )
    (project / "Makefile").write_text(MAKEFILE)
    (project / "src").mkdir()
    (project / "src/tests.sh").write_text(TESTS)
    (project / "link").symlink_to("src")
    subprocess.run(["git", "init", "-q"], cwd=project, check=True)
    command = [sys.executable, runner, project.parent / "copy", "m", "--seconds", str(seconds)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (project.parent / "copy/src/tests.sh").read_text() == TESTS, done.stderr
    return done.returncode, done.stdout


@pytest.mark.parametrize(
    ("broken", "status", "said"),
    [
        ("none)", 1, "SURVIVED"),
        ("b) fail; exit 1", 0, "found by the suite b"),
        ("other) crash; exit 1", 0, "found by another suite"),
        ("a) exit 1", 0, "found by the suite a"),
        ("a) sleep 600", 1, "TIMED OUT in the suite a, and no test failed"),
        ("other) sleep 600", 1, "TIMED OUT in another suite, and no test failed"),
        ("b) expire; exit 1", 1, "TIMED OUT in the suite b, and no test failed"),
        ("b) expire; fail; exit 1", 0, "found by the suite b"),
        ("a) fail; sleep 600", 0, "found by the suite a"),
        ("a) sleep 600 ;; b) fail; exit 1", 0, "found by the suite b"),
    ],
)
def test_only_a_failed_test_finds_a_mutant(broken, status, said, tmp_path):
    seconds = 2 if "sleep" in broken else 600
    assert run_mutant(tmp_path / "project", broken, seconds) == (status, f"m: {said}\n")


def test_every_mutant_still_fits_its_source():
    table = tomllib.loads((ROOT / "tools/mutants/mutants.toml").read_text())
    counts = {name: (ROOT / m["file"]).read_text().count(m["sound"]) for name, m in table.items()}
    assert counts == dict.fromkeys(table, 1)
