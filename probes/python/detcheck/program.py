"""Finds the `detcheck` command."""

import os
import shutil
from collections.abc import Iterator
from importlib.metadata import distributions
from pathlib import Path

from .errors import TraceError


def find_program() -> Path:
    """The one that DETCHECK names, or else the one installed with this module, or else PATH's."""
    if chosen := os.environ.get("DETCHECK"):
        found = shutil.which(chosen)
        if not found:
            raise TraceError(
                f"DETCHECK is {chosen!r}, which is not a program that can be run. "
                "Set it to the path of the detcheck command, or unset it."
            )
        return Path(found).absolute()
    for candidate in [*_installed_commands(), "detcheck"]:
        if found := shutil.which(candidate):
            return Path(found).absolute()
    raise TraceError(
        "The detcheck command was not installed with this module, and is not on PATH. "
        "In a checkout of detcheck, `pip install .` installs both. "
        "If you have built the command, set DETCHECK to its path."
    )


def _installed_commands() -> Iterator[str]:
    """The installer's record says where it is, even in an environment that is not activated."""
    for distribution in distributions(name="detcheck"):
        for file in distribution.files or []:
            if file.name == "detcheck":
                yield os.path.realpath(file.locate())
