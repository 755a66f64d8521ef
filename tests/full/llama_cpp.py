"""llama.cpp for the tests: its programs, and our tracer on top of it."""

import fcntl
import functools
import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PREFIX = ROOT / "build" / "llama"
VERSION = "9222"


def install():
    """Returns the folder with llama.cpp's bin, lib and include. Skips the test if it cannot."""
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # against pytest's other workers
        if any(PREFIX.glob(f"conda-meta/llama.cpp-{VERSION}-*.json")):
            return PREFIX
        if not shutil.which("micromamba"):
            pytest.skip("llama.cpp is installed from conda-forge, and micromamba is missing")
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", PREFIX]
        package = f"llama.cpp={VERSION}=cpu_*"
        subprocess.run([*create, "--channel", "conda-forge", package], check=True)
    return PREFIX


def run(program, *arguments):
    """Runs one of its programs, and returns what that printed."""
    command = [install() / "bin" / program, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


@functools.cache
def tracer():
    """Compiles probes/llama_cpp.c, and returns the program."""
    prefix = install()
    program = ROOT / "build" / f"trace-llama-cpp-{os.environ.get('PYTEST_XDIST_WORKER', 'main')}"
    compiler = [os.environ.get("CC", "cc"), "-O2", "-Wall", "-Wextra", "-Wshadow", "-Werror"]
    source = [ROOT / "probes/llama_cpp.c", f"-I{prefix}/include"]
    libraries = [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lllama", "-lggml", "-lggml-base"]
    subprocess.run([*compiler, "-o", program, *source, *libraries], check=True)
    return program


def trace(model, out, /, *arguments, **options):
    """Runs the tracer. `ids=[5, 17], flash_attn="on"` gives `--ids 5,17 --flash-attn on`."""
    command = [tracer(), "--model", model, "--out", out, *arguments]
    for name, value in options.items():
        command.append("--" + name.replace("_", "-"))
        if value is not True:
            command.append(",".join(map(str, value)) if isinstance(value, list) else str(value))
    return subprocess.run(command, capture_output=True, text=True, timeout=300)
