"""Plants each bug of mutants.toml in a copy of the project, and sees whether `make test` fails."""

import argparse
import os
import shutil
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

import tomllib

ROOT = Path(__file__).resolve().parents[2]
SECONDS_FOR_A_SUITE = 400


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


def passes(folder: Path, choice: dict[str, str]) -> bool:
    tests = subprocess.Popen(
        ["build/run-tests"],
        cwd=folder,
        env=os.environ | choice,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        return tests.wait(SECONDS_FOR_A_SUITE) == 0
    except subprocess.TimeoutExpired:
        os.killpg(tests.pid, signal.SIGTERM)
        return False


def find_killer(folder: Path, mutant: Mutant) -> str | None:
    path = folder / mutant.file
    source = path.read_text()
    if source.count(mutant.sound) != 1:
        raise SystemExit(f"{mutant.file} must have this once: {mutant.sound}")
    path.write_text(source.replace(mutant.sound, mutant.broken))
    try:
        build(folder)
        for suite in mutant.suites.split():
            if not passes(folder, {"CK_RUN_SUITE": suite}):
                return f"the suite {suite}"
        return None if passes(folder, {"WITHOUT_SUITES": mutant.suites}) else "another suite"
    finally:
        path.write_text(source)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the copy")
    parser.add_argument("names", nargs="*", help="of the mutants (default: all)")
    args = parser.parse_args()
    table = tomllib.loads(Path(__file__).with_name("mutants.toml").read_text())
    copy_project(args.folder)
    build(args.folder)
    if not args.names and not passes(args.folder, {}):
        raise SystemExit("the tests fail without any mutant")
    n_survivors = 0
    for name in args.names or table:
        killer = find_killer(args.folder, Mutant(**table[name]))
        n_survivors += killer is None
        print(f"{name}: {f'found by {killer}' if killer else 'SURVIVED'}", flush=True)
    return 1 if n_survivors else 0


raise SystemExit(main())
