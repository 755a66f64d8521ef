"""Hatch's build hook: has make build the program, and puts it in the wheel as a command.

DETCHECK_BUILD names make's build folder, so that a wheel reuses what is already compiled.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any, NoReturn

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

MODULE_ONLY = "For the Python module alone, install the repository's folder probes/python."


class ProgramHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        check_prerequisites(root)
        program = build_program(root, os.environ.get("DETCHECK_BUILD", "build"))
        build_data["shared_scripts"][str(program)] = "detcheck"
        # The program is not an extension, so the wheel suits any Python on this platform.
        platform = sysconfig.get_platform().replace("-", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")


def check_prerequisites(root: Path) -> None:
    if sys.platform != "linux":
        fail("It runs on Linux only.")
    if not shutil.which("make"):
        fail("It needs make and a C compiler (on Debian and Ubuntu: build-essential).")
    command = ["sh", "tools/packages.sh", "missing", "build"]
    missing = subprocess.check_output(command, cwd=root, text=True).strip()
    if missing:
        fail(
            "A compiler or a library is missing. On Debian and Ubuntu, install it with\n"
            f"    sudo apt-get install {missing}"
        )


def build_program(root: Path, build: str) -> Path:
    """A copy of the program without its debugging information."""
    program = f"{build}/stripped/detcheck"
    jobs = f"-j{len(os.sched_getaffinity(0))}"
    if subprocess.run(["make", jobs, f"BUILD={build}", program], cwd=root).returncode:
        fail("make failed, and its messages are above.")
    return root / program


def fail(reason: str) -> NoReturn:
    """Exits, since pip would bury an exception's message under a traceback."""
    sys.exit(f"Cannot build the detcheck command. {reason}\n{MODULE_ONLY}")
