"""detcheck_trace.h, compiled as C99 and as C++, writes what the safetensors package reads."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
from test_tracer_support import read

PROBES = Path(__file__).resolve().parents[2] / "probes"

# Each mistake is made after the good calls, and then the trace is saved all the same.
MISTAKES = {
    'row(&t, 0, "q", 2, DETCHECK_F32, f32, 2)': "layers.0.q: position 2 follows 2",
    'row(&t, 0, "q", 3, DETCHECK_F32, f32, 1)': "layers.0.q: a row of 1 F32 follows rows of 2 F32",
    'row(&t, 0, "q", 3, DETCHECK_I32, f32, 2)': "layers.0.q: a row of 2 I32 follows rows of 2 F32",
    'row(&t, 0, "q", 3, DETCHECK_F32, f32, 2)': "at position 3, and the last token is at 2",
    'row(&t, 0, "k", -1, DETCHECK_F32, f32, 2)': "layers.0.k: a row needs",
    'row(&t, 0, "k", 0, DETCHECK_F32, f32, 0)': "layers.0.k: a row needs",
    'row(&t, 0, "q.positions", 0, DETCHECK_F32, f32, 2)': "'q.positions' cannot name a tap",
    'row(&t, DETCHECK_NO_LAYER, "tokens", 0, DETCHECK_F32, f32, 2)': "'tokens' cannot name a tap",
    f'row(&t, 0, "{"x" * 60}", 0, DETCHECK_F32, f32, 2)': "cannot name a tap",
    "token(&t, -1)": "the token id -1 is negative",
    'metadata(&t, "dtype", "fp32")': "the metadata already has 'dtype'",
    'metadata(&t, "a b", "")': "'a b' cannot be a key",
    "free(&t)": "the trace has no tokens",
}
CASES = "\n".join(f"case {i}: detcheck_trace_{call}; break;" for i, call in enumerate(MISTAKES))

PROGRAM = r"""
#include "detcheck_trace.h"

/* "late" has no row at the first position. */
static int write_in_order(const char *path, const char *own_order)
{
    detcheck_trace t = DETCHECK_TRACE_INIT;
    const float x = 1;
    if (own_order) detcheck_trace_metadata(&t, "order", own_order);
    for (int p = 0; p < 2; p++) {
        detcheck_trace_token(&t, p);
        detcheck_trace_row(&t, 2, "z", p, DETCHECK_F32, &x, 1);
        if (p) detcheck_trace_row(&t, 2, "late", p, DETCHECK_F32, &x, 1);
        detcheck_trace_row(&t, 10, "a", p, DETCHECK_F32, &x, 1);
        detcheck_trace_row(&t, DETCHECK_NO_LAYER, "head", p, DETCHECK_F32, &x, 1);
    }
    bool saved = detcheck_trace_save(&t, path);
    detcheck_trace_free(&t);
    return saved ? 0 : 3;
}

int main(int argc, char **argv)
{
    detcheck_trace t = DETCHECK_TRACE_INIT;
    const float f32[] = { 0.5f, -0.0f, 1.5f, 2, 2.5f, 3 };
    const uint16_t one_in_f16 = 0x3c00, two_in_bf16 = 0x4000;
    const uint8_t one_in_e4m3 = 0x38, one_in_e5m2 = 0x3c;
    const int32_t chosen = 7;
    if (argc > 2 && argv[2][0] == 'o') return write_in_order(argv[1], argv[3]);
    detcheck_trace_metadata(&t, "engine", "a \"b\"\\\n caf\xc3\xa9");
    detcheck_trace_metadata(&t, "dtype", "bf16");
    for (int p = 0; p < 3; p++) {
        detcheck_trace_token(&t, 10 + p);
        detcheck_trace_row(&t, DETCHECK_NO_LAYER, "embed", p, DETCHECK_F16, &one_in_f16, 1);
        for (int layer = 0; layer < 40; layer++)
            detcheck_trace_row(&t, layer, "q", p, DETCHECK_F32, f32 + 2 * p, 2);
        if (p != 1) detcheck_trace_row(&t, 1, "out", p, DETCHECK_BF16, &two_in_bf16, 1);
        detcheck_trace_row(&t, 1, "k_rope", p, DETCHECK_F8_E5M2, &one_in_e5m2, 1);
        detcheck_trace_row(&t, 1, "kv_cache", p, DETCHECK_F8_E4M3, &one_in_e4m3, 1);
    }
    detcheck_trace_row(&t, DETCHECK_NO_LAYER, "token", 2, DETCHECK_I32, &chosen, 1);
    switch (argc > 2 ? atoi(argv[2]) : -1) { CASES }
    bool saved = detcheck_trace_save(&t, argv[1]);
    fputs(t.error, stdout);
    detcheck_trace_free(&t);
    return saved ? 0 : 3;
}
""".replace("CASES", CASES)


@pytest.fixture(scope="module", params=["cc -xc -std=c99", "c++ -xc++ -std=c++11"])
def write(request, tmp_path_factory):
    program = tmp_path_factory.mktemp("header") / "write"
    strict = ["-O1", "-pedantic", "-Wall", "-Wextra", "-Wshadow", "-Wconversion", "-Werror"]
    command = [*request.param.split(), *strict, f"-I{PROBES}", "-o", program, "-"]
    subprocess.run(command, input=PROGRAM, text=True, check=True)
    return lambda *arguments: subprocess.run([program, *arguments], capture_output=True, text=True)


def test_rows_come_back(write, tmp_path):
    path = tmp_path / "0000.safetensors"
    path.write_text("replaced")
    assert write(path).returncode == 0
    assert list(tmp_path.iterdir()) == [path]

    trace = read(path)
    assert trace.tokens == [10, 11, 12]
    assert trace.order is None  # since layer 1 came after layer 39
    assert trace.metadata == {"detcheck_trace": "1", "engine": 'a "b"\\\n café', "dtype": "bf16"}
    want = {f"layers.{i}.q": torch.tensor([[0.5, -0.0], [1.5, 2], [2.5, 3]]) for i in range(40)}
    want["embed"] = torch.ones(3, 1, dtype=torch.float16)
    want["layers.1.out"] = torch.full((2, 1), 2, dtype=torch.bfloat16)
    want["layers.1.k_rope"] = torch.ones(3, 1).to(torch.float8_e5m2)
    want["layers.1.kv_cache"] = torch.ones(3, 1).to(torch.float8_e4m3fn)
    want["token"] = torch.tensor([[7]], dtype=torch.int32)
    torch.testing.assert_close(trace.taps, want, rtol=0, atol=0)
    assert (trace.positions["layers.1.out"], trace.positions["token"]) == ([0, 2], [2])

    data = path.read_bytes()
    size = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + size])
    assert "embed.positions" not in header
    wide = [entry for entry in header.values() if entry["dtype"] in ("F32", "I32")]
    assert all((8 + size + entry["data_offsets"][0]) % 4 == 0 for entry in wide)


def test_the_order_is_that_of_the_calls_unless_one_is_given(write, tmp_path):
    path, order = (
        tmp_path / "0000.safetensors",
        ["layers.2.z", "layers.2.late", "layers.10.a", "head"],
    )
    assert write(path, "order").returncode == 0
    assert read(path).order == order
    assert write(path, "order", json.dumps(order[::-1])).returncode == 0
    assert read(path).order == order[::-1]


def test_a_mistake_is_reported_and_leaves_the_old_file(write, tmp_path):
    path = tmp_path / "0000.safetensors"
    path.write_text("kept")
    for number, (call, message) in enumerate(MISTAKES.items()):
        done = write(path, str(number))
        assert done.returncode == 3 and message in done.stdout, call
        assert list(tmp_path.iterdir()) == [path] and path.read_text() == "kept"


def test_a_path_that_cannot_be_written(write, tmp_path):
    missing, folder = tmp_path / "missing" / "t", tmp_path / "folder"
    folder.mkdir()
    assert write(missing).stdout == f"cannot write {missing}: No such file or directory"
    assert write(folder).stdout == f"cannot write {folder}: Is a directory"
    assert list(tmp_path.iterdir()) == [folder]
