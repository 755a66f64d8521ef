"""Two compilers, and every instruction set of each, give the bits of the committed golden."""

from pathlib import Path

import pytest

FLAGS = {"scalar": "", "avx2": "avx2", "avx512": "avx512vl", "avx512bf16": "avx512_bf16"}


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_same_bits(compiler, detcheck):
    processor = Path("/proc/cpuinfo").read_text()
    isas = ", ".join(isa for isa, flag in FLAGS.items() if flag in processor)
    settings = ["--set", f"vary={{isa: [{isas}]}}", "--set", "engine.backend=cpu"]
    done = detcheck("invariance", *settings, binary=f"{compiler}/detcheck")
    assert done.status == 0, done.out + done.err
    assert done.result["environment"]["compiler"].startswith(compiler)
    assert done.result["golden"]["status"] == "match"
