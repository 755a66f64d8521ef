"""Plants each bug of mutants.toml in a copy of the project, and sees whether `make test` fails."""

import argparse
import os
import re
import shutil
import signal
import subprocess
import tempfile
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import tomllib

ROOT = Path(__file__).resolve().parents[2]
# Check prints FILE:LINE:F:SUITE:TEST:ROW: MESSAGE for an assertion, and E for a crash or a timeout.
FAILURE = re.compile(r"^\S+:\d+:([FE]):(.*)", re.MULTILINE)
CHECK_TIMEOUT = "Test timeout expired"


class Outcome(Enum):
    PASSED = "pass"
    FAILED = "fail"
    TIMED_OUT = "time out"


@dataclass
class Mutant:
    file: str
    sound: str
    broken: str
    suites: str


def copy_project(folder: Path) -> None:
    """Files that are up to date are left alone, so that make has little to do."""
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(command, cwd=ROOT, text=True).splitlines():
        source, copy = ROOT / name, folder / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        if source.is_symlink():
            if copy.is_dir() and not copy.is_symlink():
                shutil.rmtree(copy)
            copy.unlink(missing_ok=True)
            copy.symlink_to(source.readlink())
        elif source.exists() and not (copy.exists() and copy.read_bytes() == source.read_bytes()):
            shutil.copy(source, copy)


def build(folder: Path) -> None:
    command = [
        "make",
        f"-j{os.cpu_count()}",
        "BUILD=build",
        "all",
        "check-kernels",
        "build/run-tests",
    ]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)


def run_tests(folder: Path, choice: dict[str, str], seconds: float) -> Outcome:
    """Running out of time is no failure: a busy machine does that to sound code too."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        tests = subprocess.Popen(
            ["build/run-tests"],
            cwd=folder,
            env=os.environ | choice | {"THOROUGH": "1"},
            stdout=log,
            start_new_session=True,
        )
        try:
            if tests.wait(seconds) == 0:
                return Outcome.PASSED
            is_late = False
        except subprocess.TimeoutExpired:
            os.killpg(tests.pid, signal.SIGTERM)  # Check passes it on to the running test
            tests.wait()
            is_late = True
        log.seek(0)
        failures = FAILURE.findall(log.read())
    if is_late:
        # An error may be that of a test which the signal ended. A failed assertion cannot.
        return Outcome.FAILED if any(kind == "F" for kind, _ in failures) else Outcome.TIMED_OUT
    if failures and all(CHECK_TIMEOUT in message for _, message in failures):
        return Outcome.TIMED_OUT
    return Outcome.FAILED


def try_mutant(folder: Path, mutant: Mutant, seconds: float) -> tuple[Outcome, str]:
    """The outcome, and where the tests failed or else ran out of time."""
    path = folder / mutant.file
    source = path.read_text()
    if source.count(mutant.sound) != 1:
        raise SystemExit(f"{mutant.file} must have this once: {mutant.sound}")
    choices = {f"the suite {suite}": {"CK_RUN_SUITE": suite} for suite in mutant.suites.split()}
    choices["another suite"] = {"WITHOUT_SUITES": mutant.suites}
    path.write_text(source.replace(mutant.sound, mutant.broken))
    try:
        build(folder)
        late = []
        for where, choice in choices.items():
            outcome = run_tests(folder, choice, seconds)
            if outcome is Outcome.FAILED:
                return outcome, where
            if outcome is Outcome.TIMED_OUT:
                late.append(where)
        return Outcome.TIMED_OUT if late else Outcome.PASSED, " and ".join(late)
    finally:
        path.write_text(source)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the copy")
    parser.add_argument("names", nargs="*", help="of the mutants (default: all)")
    parser.add_argument("--seconds", type=float, default=2400, help="for one run of the tests")
    args = parser.parse_intermixed_args()
    table = tomllib.loads(Path(__file__).with_name("mutants.toml").read_text())
    copy_project(args.folder)
    build(args.folder)
    if not args.names and (outcome := run_tests(args.folder, {}, args.seconds)) != Outcome.PASSED:
        raise SystemExit(f"the tests {outcome.value} without any mutant")
    n_missed = 0
    for name in args.names or table:
        outcome, where = try_mutant(args.folder, Mutant(**table[name]), args.seconds)
        n_missed += outcome is not Outcome.FAILED
        said = {
            Outcome.FAILED: f"found by {where}",
            Outcome.TIMED_OUT: f"TIMED OUT in {where}, and no test failed",
            Outcome.PASSED: "SURVIVED",
        }
        print(f"{name}: {said[outcome]}", flush=True)
    return 1 if n_missed else 0


raise SystemExit(main())
