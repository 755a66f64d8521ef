"""The default compiler and clang, in every instruction set, give the committed golden's bits."""

from pathlib import Path

import pytest

FLAGS = {"scalar": "", "avx2": "avx2", "avx512": "avx512vl", "avx512bf16": "avx512_bf16"}


@pytest.mark.parametrize("binary", ["detcheck", "clang/detcheck"])
def test_same_bits(binary, detcheck):
    processor = Path("/proc/cpuinfo").read_text()
    isas = ", ".join(isa for isa, flag in FLAGS.items() if flag in processor)
    settings = ["--set", f"vary={{isa: [{isas}]}}", "--set", "engine.backend=cpu"]
    done = detcheck("invariance", *settings, binary=binary)
    assert done.status == 0, done.out + done.err
    assert binary == "detcheck" or done.result["environment"]["compiler"].startswith("clang")
    assert done.result["golden"]["status"] == "match"
