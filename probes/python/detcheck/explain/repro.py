"""Writes a Python file that shows one op giving two results, and checks that it does."""

import base64
import math
import subprocess
import sys
import tempfile
import textwrap
import zlib
from dataclasses import replace
from pathlib import Path
from string import Template
from typing import Any

import torch
from torch import Tensor

from .blame import same_but_for_rounding
from .calls import Element, thread_count
from .exact import exact_output, exact_row
from .matmul import as_matmul
from .shrink import Excerpt, rebuild, shrink

MOST_BYTES = 1 << 20  # of embedded inputs
TIMEOUT_SECONDS = 120
VERDICT = "The results differ."

SCRIPT = Template('''\
"""$op gives two results for an element that has one value in fp64, $exact.

The inputs are zero wherever that element does not depend on them.
Seen with torch $version. Exits with 1 while the results differ.
"""

import base64
import sys
import zlib

import torch


def tensor(shape, strides, dtype, device, box, data):
    """Zeros, but for `data` in the `box`, which has a (start, stop) for each dimension."""
    result = torch.empty_strided(shape, strides, dtype=dtype, device=device).zero_()
    part = result[tuple(slice(*ends) for ends in box)]
    if part.numel():
        values = torch.frombuffer(bytearray(zlib.decompress(base64.b64decode(data))), dtype=dtype)
        part.copy_(values.view(part.shape))
    return result


def run(label, threads, element, op, args, kwargs):
    torch.set_num_threads(threads)
    with torch.inference_mode():
        output = op(*args, **kwargs)
    output = output if isinstance(output, torch.Tensor) else output[0]
    value = output[element].item()
    device = torch.cuda.get_device_name(output.device) if output.is_cuda else output.device
    shapes = [list(arg.shape) for arg in args if isinstance(arg, torch.Tensor)]
    print(f"{label!a}: {op} of {shapes}, {output.dtype}, on {device}, threads: {threads}")
    print(f"    output{list(element)} = {value!r} ({value.hex()})")
    return value


$data
print("torch", torch.__version__, torch.backends.cpu.get_cpu_capability())
$settings$runs
print("The results are equal." if a == b else "$verdict")
sys.exit(int(a != b))
''')

RUN = Template("""\
$name = run(
    label=$label,
    threads=$threads,
    element=$element,
    op=torch.ops.$op,
    args=[
$args    ],
    kwargs={$kwargs},
)
""")


class Unwritable(Exception):
    """An argument has no literal, or is too large."""


class Literals:
    """Writes arguments as Python. Data that both sides share is written once, under one name."""

    def __init__(self) -> None:
        self.names: dict[bytes, str] = {}

    def of(self, value: Any) -> str:
        if isinstance(value, Excerpt):
            return self._of_excerpt(value)
        if isinstance(value, list):
            return f"[{', '.join(map(self.of, value))}]"
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        if isinstance(value, torch.device):
            return f"torch.device('{value}')"
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return str(value)
        if value is None or isinstance(value, int | float | str):
            return ascii(value)
        raise Unwritable

    def definitions(self) -> str:
        lines = []
        for data, name in self.names.items():
            text = textwrap.fill(base64.b64encode(zlib.compress(data)).decode(), 100)
            lines.append(f'{name} = """\n{text}\n"""\n')
        return "".join(lines)

    def _of_excerpt(self, excerpt: Excerpt) -> str:
        source, values = excerpt.source, excerpt.values
        if values.nbytes + sum(map(len, self.names)) > MOST_BYTES:
            raise Unwritable
        packed = torch.empty(values.numel(), dtype=values.dtype).copy_(values.reshape(-1))
        data = bytes(packed.view(torch.uint8).tolist())
        name = self.names.setdefault(data, f"DATA_{len(self.names)}")
        box = [(ends.start, ends.stop) for ends in excerpt.box]
        layout = f"{list(source.shape)}, {list(source.stride())}"
        return f"tensor({layout}, {source.dtype}, '{source.device}', {box}, {name})"


def write_repro(
    blame: tuple[Element, Element], labels: tuple[str, str], threads: tuple[int, int]
) -> str | None:
    """None unless the file shows the difference in a new process."""
    literals = Literals()
    runs, exact = [], []
    try:
        for name, element, label, n_threads in zip("ab", blame, labels, threads, strict=True):
            with thread_count(n_threads):
                excerpts = shrink(element)
            exact.append(_exact_value(replace(element, call=rebuild(element.call, excerpts))))
            runs.append(_write_run(name, element, excerpts, label, n_threads, literals))
    except (Unwritable, RuntimeError):  # the latter from an op that refuses the zeros
        return None
    ours, theirs = (element.call.output[element.position].cpu() for element in blame)
    if not same_but_for_rounding((exact[0], exact[1]), (ours, theirs)):
        return None
    script = SCRIPT.substitute(
        op=blame[0].call.name,
        exact=exact[0].item(),
        version=torch.__version__,
        data=literals.definitions(),
        settings=_settings(),
        runs="".join(runs),
        verdict=VERDICT,
    )
    return script if _reproduces(script) else None


def _exact_value(element: Element) -> Tensor:
    if matmul := as_matmul(element.call):
        row, column = divmod(element.index, matmul.right.shape[-1])
        return exact_row(matmul, row)[column].cpu()
    output = exact_output(element.call)
    if output is None:
        raise Unwritable
    return output[element.position].cpu()


def _write_run(
    name: str,
    element: Element,
    excerpts: list[Excerpt],
    label: str,
    n_threads: int,
    literals: Literals,
) -> str:
    call = element.call.with_tensors(excerpts)
    return RUN.substitute(
        name=name,
        label=ascii(label),
        threads=n_threads,
        element=element.position,
        op=call.op,
        args="".join(f"        {literals.of(value)},\n" for value in call.args),
        kwargs=", ".join(f"{key!a}: {literals.of(value)}" for key, value in call.kwargs.items()),
    )


def _settings() -> str:
    """Those of this process that choose kernels, where they are not the defaults."""
    lines = []
    if not torch.backends.mkldnn.enabled:
        lines.append("torch.backends.mkldnn.enabled = False\n")
    if torch.are_deterministic_algorithms_enabled():
        lines.append("torch.use_deterministic_algorithms(True, warn_only=True)\n")
    return "".join(lines)


def _reproduces(script: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "repro.py")
        path.write_text(script)
        try:
            command = [sys.executable, str(path)]
            done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
        except (OSError, subprocess.TimeoutExpired):
            return False
    return done.returncode == 1 and VERDICT in done.stdout.splitlines()  # a crash exits with 1 too
