"""The probe inside vLLM and SGLang, which load it as a plugin.

An adapter tells `Probe` of each step. While the program has ordered a recording, a `Session`
watches those steps; otherwise the engine's code runs as it is. docs/probes.md has the method.

Every process of a server runs these entry points, so they import nothing until they are called.
"""

import os
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from .orders import Order, answer_in_background

TESTED = {"vllm": "vLLM 0.35.0", "sglang": "SGLang 1.0.1"}


def guarded(engine: str, attach: Callable[[Path], None]) -> None:
    """If the engine is not as the adapter expects, every order gets that as its answer."""
    try:
        attach(Path(os.environ["DETCHECK_PROBE"]))
    except Exception as error:
        why = f"the probe does not fit this server ({type(error).__name__}: {error})"
        refusal = {"error": f"{why}; it was tested with {TESTED[engine]}"}

        def refuse(_: Order) -> dict[str, str]:
            return refusal

        answer_in_background(Path(os.environ["DETCHECK_PROBE"]), refuse)


def _load(engine: str) -> None:
    if "DETCHECK_PROBE" in os.environ:
        guarded(engine, lambda _: import_module(f".in_{engine}", __name__).install())


def in_vllm_plugin() -> None:
    _load("vllm")


def in_sglang_plugin() -> None:
    _load("sglang")
