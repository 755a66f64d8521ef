"""The probe inside a real llama-server: through `detcheck run`, and by giving it orders."""

import fcntl
import functools
import os
import subprocess
import time

import llama_probe
import numpy
import pytest
from llama_probe import ABSENT, PROBE, WINDOW, Server, prompt

SHORT, LONG, OTHER = prompt(0, 12), prompt(1, 70), prompt(2, 5)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def make(**options):
        path = tmp_path_factory.mktemp("model") / "model.gguf"
        llama_probe.write_model(path, **options)
        return path

    return make


@pytest.fixture(scope="module")
def bugs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bugs")
    return llama_probe.compile_library(folder / "bugs.so", llama_probe.BUGS)


@pytest.fixture(scope="module")
def server(tmp_path_factory, model):
    with Server(tmp_path_factory.mktemp("probe"), model()) as running:
        yield running


def fingerprints(rows):
    return [row.fingerprints for row in rows]


# ---- Through detcheck ----


def scenario(path, vary, *flags, env=None):
    start = llama_probe.command(path, "${port}", *flags)
    launch = {"url": "http://127.0.0.1:${port}", "api": "llama.cpp", "start": start, "probe": True}
    return {
        "server": launch | ({"env": env} if env else {}),
        "prompts": [{"ids": prompt(3, 40)}],
        "generate": {"max_tokens": 24, "ignore_eos": True},
        "vary": vary,
        "diagnose": {"threshold": False, "shrink": False, "fix": False},
    }


def only_finding(done):
    assert done.status == 1, done.out + done.err
    (finding,) = done.result["findings"]
    return finding


def test_a_batch_is_a_reordering(model, bugs, detcheck):
    """Without flash attention, the order of a sum depends on which cells a request got.

    Small batches keep timing from deciding which rows get BLAS, and whether prompts meet.
    """
    env = {"LD_PRELOAD": str(bugs), "BUG": "none"}
    check = scenario(model(), {"batch": [1, 4]}, "-fa", "off", "-b", 32, "-ub", 16, env=env)
    check["prompts"] = [{"ids": prompt(seed, 40)} for seed in range(4)]
    finding = only_finding(detcheck(check))
    assert finding["class"] == "reordering", finding["missing"]
    assert finding["aten"]["op"] in ("ggml.mul_mat", "ggml.attention")


@pytest.mark.parametrize("dtype", ["F32", "Q4_0"])
def test_a_cache_hit_is_a_reordering_that_names_the_back_ends(dtype, model, detcheck):
    done = detcheck(scenario(model(dtype=dtype), {"history": ["cold", "warm"]}))
    finding = only_finding(done)
    assert (finding["class"], finding["tensor"]) == ("reordering", "layers.0.q"), done.out
    assert "BLAS" in finding["cause"] and "CPU" in finding["cause"]
    assert done.result["runs"][1]["observed"]["cache_hits"] > 0


@pytest.mark.parametrize(
    ("bug", "tensor", "kernel"),
    [
        ("matmul", "layers.0.up", "ggml.mul_mat"),
        ("activation", "layers.0.act", None),
        ("mask", "layers.0.attn", "ggml.flash_attn_ext"),
        ("cell", "layers.0.attn", "ggml.flash_attn_ext"),
    ],
)
def test_a_planted_bug_is_found_behind_the_rounding(bug, tensor, kernel, model, bugs, detcheck):
    env = {"LD_PRELOAD": str(bugs), "BUG": bug, "SHARE": "0.001"}
    finding = only_finding(detcheck(scenario(model(), {"batch": [1, 4]}, env=env)))
    assert (finding["class"], finding["tensor"]) == ("bug", tensor), finding["missing"]
    assert (finding.get("kernel") or {}).get("op") == kernel


# ---- Recording ----


def test_recording_changes_no_bits(server, model, tmp_path):
    with Server(tmp_path, model(), preload=()) as stock:
        expected = stock.ask(SHORT) + stock.ask(LONG)
    assert server.ask(SHORT) + server.ask(LONG) == expected
    for lines in [], ["capture all"], ["focus layers.1.attn"]:
        assert server.record(lines, [SHORT], [LONG]).answers == expected
    assert server.record(["pin all"], [SHORT], [LONG]).answers != expected
    assert server.ask(SHORT) + server.ask(LONG) == expected


def test_taps_hold_what_transformers_would(tmp_path):
    weights = llama_probe.write_model(tmp_path / "model.gguf")
    with Server(tmp_path, tmp_path / "model.gguf") as server:
        made = server.record(["capture all"], [SHORT, OTHER], n=3)
    in_layer = "attn_norm q q_rope v k k_rope attn attn_out attn_residual mlp_norm gate up act"
    names = [f"layers.{i}.{x}" for i in (0, 1) for x in f"{in_layer} mlp_out out".split()]
    assert [tap["name"] for tap in made.taps] == ["embed", *names, "final_norm", "logits", "token"]
    assert made.taps[2]["module"] == "Qcur-0" and made.taps[2]["ops"] == ["ggml.mul_mat"]

    (rows,) = made.of(SHORT)
    tokens = made.answers[0][0]
    assert [row.token for row in rows] == SHORT + tokens[:-1]
    for position, row in enumerate(rows):
        assert (row.values["embed"] == weights["token_embd"][row.token]).all()
        for name in "qkv":
            exact = weights[f"blk.1.attn_{name}"] @ row.values["layers.1.attn_norm"]
            assert numpy.allclose(row.values[f"layers.1.{name}"], exact, atol=1e-4)
        if position < len(SHORT) - 1:
            assert row.fingerprints["layers.1.out"] == row.fingerprints["token"] == ABSENT
            continue
        chosen = tokens[position + 1 - len(SHORT)]
        assert row.values["token"] == [chosen] and row.fingerprints["token"] != ABSENT
        assert numpy.argsort(-row.values["logits"]).tolist().index(chosen) <= 1  # the end is banned


def test_a_stream_is_captured_only_in_its_request(server):
    made = server.record([f"capture 4 {' '.join(map(str, SHORT))}"], [SHORT, LONG], n=1)
    captured = [[i for i, row in enumerate(made.of(p)[0]) if row.values] for p in (SHORT, LONG)]
    assert captured == [[0, 4, 8], [0]]  # they share their first token
    assert list(made.of(SHORT)[0][4].values) == ["layers.0.out"]


@pytest.mark.parametrize("flags", [[], ["-np", 1]], ids=["in its slot", "from RAM"])
def test_a_cached_prefix_is_inherited(flags, model, tmp_path):
    with Server(tmp_path, model(), *flags) as server:
        made = server.record(["pin all"], [LONG], [prompt(4, 50)], [LONG], cache_prompt=True)
        later = server.record(["pin all"], [LONG], cache_prompt=True)
    assert [row.request for row in made.requests[2][: len(LONG)]] == [0] * (len(LONG) - 1) + [2]
    assert fingerprints(made.requests[2]) == fingerprints(made.requests[0])
    assert not made.report["opaque"] and "violation" not in made.report["isolation"]

    assert [row.token for row in later.requests[0][: len(LONG)]] == [-1] * 69 + LONG[-1:]
    assert list(later.report["opaque"]) == ["layers.0.attn", "layers.1.attn"]
    assert "violation" not in later.report["isolation"]


def test_equal_tokens_are_told_apart_by_their_sequence(model, tmp_path):
    """A step has positions 0 to 15 of one request, and 16 to 31 of another with the same prompt."""
    with Server(tmp_path, model(), "-np", 2, "-ub", 32) as server:
        made = server.record([], [LONG[:16]], [LONG, LONG], n=1, cache_prompt=True)
    fresh, resumed = sorted(made.of(LONG), key=lambda rows: -rows[0].step)
    assert resumed[15].request == 0
    assert fresh[0].step == fresh[15].step == resumed[16].step != fresh[16].step


def test_rejected_drafts_are_retracted(model, tmp_path):
    draft = ["-md", model(dtype="Q4_0"), "--spec-type", "draft-simple", "--spec-draft-p-min", 0]
    with Server(tmp_path, model(), "--no-warmup", *draft) as server:
        made = server.record(["pin all"], [SHORT], n=20, n_probs=0)
    (rows,) = made.requests.values()
    assert [row.token for row in rows] == SHORT + made.answers[0][0][:-1]
    assert len({row.step for row in rows}) < 20
    assert "violation" not in made.report["isolation"]


# ---- Pinning and judging ----

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({}, ""),
        ({"dtype": "F16"}, "-fa off -np 4 -ub 48"),
        ({"dtype": "Q8_0"}, "-ctk q8_0 -ctv q4_0"),
        ({"dtype": "Q4_1"}, "-np 4 -ub 48"),
        ({"dtype": "BF16"}, "-fa off -ctk bf16 -ctv bf16"),
        ({"experts": 4}, ""),
        ({"architecture": "gemma3"}, ""),
        slow({"dtype": "Q5_0"}, "-t 2 -ctk f32 -ctv f32"),
        slow({"dtype": "Q5_1"}, "-fa off -ctk q4_1 -b 32 -ub 32"),
        slow({"architecture": "gemma3"}, "-fa off -np 4"),
    ],
    ids=str,
)
def test_pinned_rows_are_the_same_in_any_batch(options, flags, model, tmp_path):
    batches = [SHORT], [OTHER, SHORT, LONG, SHORT]
    with Server(tmp_path, model(**options), *flags.split()) as server:
        plain, pinned = server.record([], *batches), server.record(["pin all"], *batches)
    alone, *in_batch = map(fingerprints, pinned.of(SHORT))
    assert in_batch == [alone, alone] and len(alone) > WINDOW
    assert len({rows[-1].step for rows in pinned.requests.values()}) < 5
    if "-np" not in flags and "-ub" not in flags:
        assert fingerprints(plain.of(SHORT)[0]) != fingerprints(plain.of(SHORT)[1])
    for pinned_answer, answer in zip(pinned.answers, plain.answers, strict=True):
        assert pinned_answer[1][0] == pytest.approx(answer[1][0], abs=0.3)
    report = pinned.report
    assert report["exact"] and not report["opaque"]
    assert report["isolation"].keys() == {"judged", "worst"}
    assert 0.01 < report["isolation"]["worst"] < 1


@pytest.mark.parametrize("is_mapped", [True, False])
def test_repacked_weights_are_read_from_their_file(is_mapped, model, tmp_path):
    """ggml repacks for AVX2, and has plain C kernels for that layout too."""
    avx2 = llama_probe.compile_library(
        tmp_path / "avx2.so", "int ggml_cpu_has_avx2() { return 1; }"
    )
    flags = [] if is_mapped else ["--no-mmap"]
    with Server(tmp_path, model(dtype="Q4_0"), *flags, preload=(PROBE, avx2)) as server:
        report = server.record(["pin all"], [SHORT, OTHER]).report
    assert "violation" not in report["isolation"]
    assert ("ggml.mul_mat" in report["pin"]) == is_mapped
    assert ("--no-repack" in report["opaque"].get("layers.0.q", "")) != is_mapped


def test_one_op_can_be_pinned(server):
    made = server.record(["pin ggml.mul_mat"], [SHORT], [LONG, SHORT])
    alone, in_batch = (rows[5].fingerprints for rows in made.of(SHORT))
    assert made.report["pin"] == ["ggml.mul_mat"]
    assert next(tap for tap in alone if alone[tap] != in_batch[tap]) == "layers.0.attn"


def test_a_wrong_cell_shows_even_within_the_bound(model, bugs, tmp_path):
    """One more among 400 cells moves the output less than a sum in fp16 may."""
    a, b = prompt(5, 400), prompt(6, 400)
    with Server(tmp_path, model(), preload=(PROBE, bugs), env={"BUG": "mask"}) as server:
        made = server.record(["focus layers.0.attn"], [a], [b], [a, b], cache_prompt=True)
    violation = made.report["isolation"]["violation"]
    assert violation["bound"] == 0 < violation["error"]
    assert (made.taps[violation["tap"]]["name"], violation["position"]) == ("layers.0.attn", 399)
    assert "the 401 cells" in violation["cause"]


def test_a_neighbours_row_shows_through_quantisation(model, bugs, tmp_path):
    env = {"BUG": "matmul", "SHARE": "0.2"}
    with Server(tmp_path, model(dtype="Q8_0"), preload=(PROBE, bugs), env=env) as server:
        made = server.record(["focus layers.0.up"], [SHORT, OTHER])
    violation = made.report["isolation"]["violation"]
    assert violation["op"] == "ggml.mul_mat" and violation["error"] > violation["bound"] > 0


# ---- Failing safely ----


@pytest.mark.parametrize(
    ("lines", "error"),
    [
        (["limit 9000"], "over its limit of 9000 bytes"),
        (["limit 60000", "pin all"], "over its limit of 60000 bytes"),  # only with the mirror
        (["focus layers.9.q"], "no tap layers.9.q"),
    ],
)
def test_a_failure_ends_the_recording_and_not_the_server(lines, error, server):
    made = server.record(lines, [LONG])
    assert error in made.report["error"]
    assert made.answers == server.ask(LONG)
    assert server.record(["limit 60000"], [LONG]).report["requests"] == 1


def test_a_recording_ends_when_its_check_is_gone(server):
    with open(server.folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        server.order("begin", "recording x", "pin all")
        time.sleep(0.3)
        assert "error" not in server.order("mark")
    while "error" not in (reply := server.order("mark")):
        time.sleep(0.3)
    (server.folder / "lock").unlink()
    assert "its check has ended" in reply["error"]


def test_a_full_disk_is_an_error(server):
    server.order("begin", "recording /dev/full")
    server.ask(SHORT)
    assert "No space left" in server.order("mark")["error"]


def test_empty_recordings_and_bad_orders_are_errors(server):
    assert "computed nothing" in server.record([]).report["error"]
    assert "lacks a line 'recording'" in server.order("begin")["error"]
    assert "a number belongs" in server.order("begin", "recording x", "capture 0")["error"]
    assert "does not know" in server.order('"dance"')["error"]


def test_an_unknown_layout_leaves_the_server_alone(server, model, tmp_path):
    source = 'const char *ggml_get_data(const void *t) { return "elsewhere"; }'
    other = llama_probe.compile_library(tmp_path / "other.so", source)
    with Server(tmp_path, model(), preload=(PROBE, other)) as unfit:
        assert "build 9222" in unfit.order("begin", "recording x")["error"]
        assert unfit.ask(SHORT) == server.ask(SHORT)


def test_only_a_server_takes_orders(tmp_path):
    env = os.environ | {"LD_PRELOAD": str(PROBE), "DETCHECK_PROBE": str(tmp_path)}
    (tmp_path / "order").write_text("id 0\ndo mark\n")
    subprocess.run(["sh", "-c", "sleep 0.1"], env=env, check=True)
    assert not (tmp_path / "reply").exists()

    with subprocess.Popen(["llama-server"], executable="cat", stdin=subprocess.PIPE, env=env):
        assert "from a shared library" in llama_probe.order(tmp_path, 1, "mark")["error"]
