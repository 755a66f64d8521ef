"""detcheck.explain: which op is to blame, its order of summation, and its repro.

torch's own orders vary with the processor, so most tests use kernels whose order is written here.
"""

import ast
import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce

import pytest
import torch
from detcheck.explain import OpCall, explain, repro
from detcheck.explain.blame import find_blame
from detcheck.explain.calls import Element, thread_count
from detcheck.explain.order import Order, round_to
from detcheck.explain.recover import recover_order
from detcheck.explain.wording import describe
from torch.utils._python_dispatch import TorchDispatchMode

LINEAR = "aten.linear.default"
fp32, fp16, bf16 = torch.float32, torch.float16, torch.bfloat16


@pytest.fixture(autouse=True)
def one_thread_and_one_seed():
    torch.manual_seed(0)
    with thread_count(1):
        yield


@dataclass
class KernelCall(OpCall):
    """A call of an aten op that a kernel of ours carries out."""

    kernel: Callable

    def run(self):
        return self.kernel(*self.args)


def call(op, *args, kernel=None, **kwargs):
    made = KernelCall(op, args, kwargs, None, kernel) if kernel else OpCall(op, args, kwargs, None)
    made.output = made.run()
    return made


def nudged(original, *position):
    """The same call, as if its kernel had rounded one element the other way."""
    output = original.output.clone()
    output[position] = output[position].nextafter(output.new_tensor(torch.inf))
    return OpCall(original.op, original.args, original.kwargs, output)


def order_of(made, index=0):
    order = recover_order(Element(made, index))
    return order and describe(order)


def blame(ours, theirs):
    found = find_blame((ours, theirs))
    return found and (found[0].call.name, found[0].position, found[1].position)


# Kernels of known order. Each takes a list of exact products, in fp64.


def chain(terms, dtype=fp32, fma=False):
    total = terms[0].to(dtype)
    for term in terms[1:]:
        total = (total + term).to(dtype) if fma else total + term.to(dtype)
    return total


def pairwise(totals):
    half = len(totals) // 2
    return pairwise(totals[:half]) + pairwise(totals[half:]) if half else totals[0]


def strided(terms, n):
    return [chain(terms[start::n]) for start in range(n)]


def blocks(terms, size, **how):
    return [chain(terms[start : start + size], **how) for start in range(0, len(terms), size)]


def in_turn(totals):
    return reduce(torch.add, totals)


def linear_by(add):
    def kernel(x, weight, *bias):
        products = x.double()[..., None, :] * weight.double()
        return add(list(products.unbind(-1)), *bias).to(x.dtype)

    return kernel


def by_halves(totals):
    a, b, c, d = totals
    return (a + c) + (b + d)


ORDERS = {
    "1 contiguous chain of 48 terms without FMA in fp32": (fp32, 48, chain),
    "1 contiguous chain of 48 terms (taken backwards) without FMA in fp32": (
        fp32, 48, lambda t: chain(t[::-1])),
    "1 contiguous chain of 48 terms in fp64": (fp32, 48, lambda t: chain(t, torch.float64)),
    "4 strided chains of 12 terms without FMA in fp32, added pairwise": (
        fp32, 48, lambda t: pairwise(strided(t, 4))),
    "4 strided chains of 12 terms without FMA in fp32, added pairwise (chain 0 with chain 2 first)":
        (fp32, 48, lambda t: by_halves(strided(t, 4))),
    "3 contiguous chains of 16 terms with FMA in fp32, added in turn": (
        fp32, 48, lambda t: in_turn(blocks(t, 16, fma=True))),
    "2 contiguous chains of 24 terms with FMA for 23 of the 48 products in fp32, added in turn": (
        fp32, 48, lambda t: chain(t[:24], fma=True) + chain(t[24:])),
    "4 strided chains of 12 terms without FMA in fp32, added in turn, then 3 more terms": (
        fp32, 51, lambda t: chain([in_turn(strided(t[:48], 4)), *t[48:]])),
    "12 contiguous chains of 4 terms in fp32, added in turn in groups of 3, then pairwise": (
        fp16, 48, lambda t: pairwise([in_turn(blocks(t[i : i + 12], 4)) for i in (0, 12, 24, 36)])),
    "1 contiguous chain of 48 terms without FMA in fp16": (fp16, 48, lambda t: chain(t, fp16)),
    # More terms than bf16 can count.
    "1 contiguous chain of 300 terms (each pair swapped) in fp32": (
        bf16, 300, lambda t: chain([t[i ^ 1] for i in range(300)])),
    "2 contiguous chains of 24 terms in fp32, added in turn, with 2 partial sums rounded to bf16": (
        bf16, 48, lambda t: in_turn([total.to(bf16) for total in blocks(t, 24)])),
}  # fmt: skip


@pytest.mark.parametrize("sentence", ORDERS)
def test_a_known_order_is_named(sentence):
    dtype, k, add = ORDERS[sentence]
    x, weight = torch.randn(2, k).to(dtype), torch.randn(96, k).to(dtype)
    assert order_of(call(LINEAR, x, weight, kernel=linear_by(add)), index=100) == sentence


@pytest.mark.parametrize(
    ("ending", "add"),
    [
        ("the bias first", lambda t, bias: chain([bias, *t])),
        ("the bias last", lambda t, bias: chain([*t, bias])),
        ("the bias after 8 terms", lambda t, bias: chain([*t[:8], bias, *t[8:]])),
    ],
)
def test_the_bias_has_a_place_in_the_order(ending, add):
    made = call(LINEAR, *map(torch.randn, [(2, 20), (64, 20), 64]), kernel=linear_by(add))
    assert order_of(made) == f"1 contiguous chain of 20 terms without FMA in fp32, {ending}"


@pytest.mark.parametrize(
    ("ending", "scale"),
    [
        ("divided by 24", lambda s: s / s.new_tensor([24])),
        ("multiplied by 1/24", lambda s: s * s.new_tensor([1 / 24])),
    ],
)
def test_a_mean_says_how_it_divides(ending, scale):
    def kernel(x, dims):
        return scale(pairwise(strided(x.unbind(dims[0]), 4)))

    made = call("aten.mean.dim", torch.randn(5, 24, 3), [1], kernel=kernel)
    assert order_of(made) == f"4 strided chains of 6 terms in fp32, added pairwise, then {ending}"


def test_each_column_gets_the_order_of_its_own_group():
    def add(terms):
        return torch.cat([chain(terms)[:, :56], pairwise(strided(terms, 4))[:, 56:]], 1)

    made = call(LINEAR, torch.randn(1, 32), torch.randn(64, 32), kernel=linear_by(add))
    assert order_of(made, 3) == (
        "1 contiguous chain of 32 terms without FMA in fp32 (in 56 of the 64 outputs tried)"
    )
    assert order_of(made, 60) == (
        "4 strided chains of 8 terms without FMA in fp32, added pairwise"
        " (in 8 of the 64 outputs tried)"
    )


def test_no_order_is_stated_that_does_not_replay():
    x, weight = torch.randn(1, 32), torch.randn(64, 32)

    def truncated(x, weight):  # gives away a perfect tree, and drops the inputs' last bit
        return linear_by(chain)(x, (weight.view(torch.int32) & ~1).view(fp32))

    def sorted_first(terms):  # has no tree
        return chain(torch.stack(terms).sort(0).values)

    assert order_of(call(LINEAR, x, weight, kernel=linear_by(sorted_first))) is None
    # These weights have no last bit, so that only fresh data can tell.
    assert order_of(call(LINEAR, x, weight.to(bf16).float(), kernel=truncated)) is None
    # And here only the real data can.
    made = call(LINEAR, x, weight, kernel=linear_by(chain))
    assert order_of(made)
    made.output = nudged(made, 0, 9).output
    assert order_of(made) is None


def test_the_emulation_rounds_once():
    # In fp64 each of these sums becomes a tie, which a second rounding would break the wrong way.
    order = Order([(0, 1)], fp32, narrowed={}, fused={1}, output=fp32)
    terms = [[1, 2**-24 + 2**-70], [-1 - 2**-23, -(2**-24) + 2**-70]]
    assert order.replay(torch.tensor(terms, dtype=torch.float64)).tolist() == [
        1 + 2**-23,
        -1 - 2**-23,
    ]
    for dtype, unit in [(bf16, Fraction(1, 2**7)), (fp16, Fraction(1, 2**10))]:
        above_a_tie = torch.tensor([float(1 + unit / 2) + 2**-40], dtype=torch.float64)
        assert round_to(above_a_tie, dtype).item() == 1 + unit


@pytest.mark.parametrize("dtype", [fp32, bf16, fp16])
def test_the_order_of_torchs_own_sum_replays_other_data(dtype):
    made = call("aten.sum.dim_IntList", torch.randn(7, 200).to(dtype), [-1])
    x = torch.randn(7, 200).to(dtype)
    assert torch.equal(recover_order(Element(made, 0)).replay(x.double()), x.sum(-1).double())


def test_torchs_linear_at_two_row_counts_is_named_replayed_and_reproduced(tmp_path):
    x, weight = torch.randn(4, 30, 576), torch.randn(1536, 576)
    alone, batched = call(LINEAR, x[2:3, 7:8].clone(), weight), call(LINEAR, x, weight)
    if torch.equal(alone.output[0, 0], batched.output[2, 7]):
        pytest.skip("this BLAS gives the same bits at 1 row and at 120")
    labels = ('"""\nraise SystemExit(7) # $op \\', "lot à 4")
    found = json.loads(json.dumps(explain(([alone], [batched]), labels, (1, 1))))
    assert (found["op"], found["dtype"]) == ("aten.linear", "fp32")
    assert found["shapes"] == [[[1, 1, 576], [1536, 576]], [[4, 30, 576], [1536, 576]]]
    assert all("chain" in sentence for sentence in found["orders"])

    for element in find_blame(([alone], [batched])):
        *row, column = element.position
        products = element.call.args[0][tuple(row)].double() * weight[column].double()
        real = element.call.output[element.position]
        assert recover_order(element).replay(products[None]) == real

    assert len(found["repro"]) < 10_000
    texts = {n.value for n in ast.walk(ast.parse(found["repro"])) if isinstance(n, ast.Constant)}
    assert texts >= set(labels)
    (tmp_path / "repro.py").write_text(found["repro"])
    done = subprocess.run(
        [sys.executable, "repro.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (1, "")
    for fact in [torch.__version__, "on cpu", "[[4, 30, 576], [1536, 576]]", "output[2, 7, "]:
        assert fact in done.stdout


def test_a_repro_keeps_the_strides_that_cause_the_difference():
    """On every processor, torch sums along a contiguous dimension in another order."""
    x = torch.randn(40, 300)
    ours, theirs = (call("aten.sum.dim_IntList", t, [1]) for t in (x, x.T.contiguous().T))
    found = explain(([ours], [theirs]), ("rows", "columns"), (1, 1))
    assert found["orders"][0] != found["orders"][1] and all(found["orders"])
    assert "tensor([40, 300], [1, 40], torch.float32" in found["repro"]
    assert len(found["repro"]) < 6_000  # one row of the 40, and that only once


def test_a_repro_that_does_not_reproduce_is_withheld():
    x, weight = torch.randn(2, 8), torch.randn(8, 8)
    ours, theirs = (
        call(LINEAR, x, weight, kernel=linear_by(add)) for add in (chain, lambda t: chain(t[::-1]))
    )
    found = explain(([ours], [theirs]), ("a", "b"), (1, 1))
    assert all(found["orders"]) and found["repro"] is None
    assert not repro._reproduces("raise RuntimeError")


def test_explaining_changes_nothing(monkeypatch):
    monkeypatch.setattr(repro, "_reproduces", lambda script: True)
    x = torch.randn(6, 40)
    in_place = OpCall("aten.mul_.Scalar", (x, 2.0), {}, x * 2)
    dropout = call("aten.native_dropout.default", x, 0.5, True)
    total = call("aten.sum.dim_IntList", x, [1])
    before, state = x.clone(), torch.get_rng_state()
    sides = [in_place, dropout, total], [in_place, dropout, nudged(total, 2)]
    assert explain(sides, ("a", "b"), (2, 2))["op"] == "aten.sum"
    assert torch.equal(x, before) and torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == 1


def test_the_first_op_to_blame_is_found_whatever_the_layout():
    x, weight = torch.randn(4, 30, 32), torch.randn(48, 32)

    def run(x, add):
        scaled = call("aten.mul.Scalar", x, 3.0)
        projected = call(LINEAR, scaled.output, weight, kernel=linear_by(add))
        return [scaled, projected, call("aten.silu.default", projected.output)]

    alone = run(x[2, 8:], chain)
    batched = run(x.transpose(0, 1), lambda terms: chain(terms[::-1]))
    name, (row, column), theirs = blame(alone, batched)
    assert (name, theirs) == ("aten.linear", (8 + row, 2, column))
    assert blame(alone[:2], run(x.transpose(0, 1), chain)[:2]) is None


def test_one_differing_row_is_found_among_its_twins():
    x = torch.randn(1, 16).expand(500, 16)
    many = OpCall("aten.neg.default", (x,), {}, -x)
    assert blame([many], [nudged(many, 321, 5)])[2] == (321, 5)


def test_rows_that_padding_made_longer_are_paired():
    scores = torch.randn(3, 22)
    padded = torch.cat([torch.full((3, 8), -torch.inf), scores], 1)
    short = call("aten._softmax.default", scores, -1, False)
    long = OpCall(short.op, (padded, -1, False), {}, torch.nn.functional.pad(short.output, (8, 0)))
    assert blame([short], [long]) is None
    assert blame([short], [nudged(long, 1, 20)]) == ("aten._softmax", (1, 12), (1, 20))


def test_kernels_without_an_fp64_form_can_be_blamed():
    q, k, v = torch.randn(1, 4, 5, 8), torch.randn(1, 2, 5, 8), torch.randn(1, 2, 5, 8)
    output = torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    flash = OpCall("aten._scaled_dot_product_flash_attention.default", (q, k, v), {}, output)
    assert blame([flash], [nudged(flash, 0, 3, 2, 1)])[2] == (0, 3, 2, 1)

    rows, experts, ends = torch.randn(6, 8), torch.randn(2, 8, 4), torch.tensor([2, 6])
    output = torch.cat([rows[:2] @ experts[0], rows[2:] @ experts[1]])
    grouped = OpCall("aten._grouped_mm.default", (rows, experts, ends), {}, output)
    assert blame([grouped], [nudged(grouped, 4, 3)])[2] == (4, 3)


def test_an_op_is_not_blamed_for_what_its_inputs_did():
    x, weight = torch.randn(3, 16), torch.randn(5000, 16)
    one_off = nudged(call("aten.alias.default", x), slice(None), 4).output
    other_weight = weight.clone()
    other_weight[1234] *= 1.001
    mask = torch.zeros(16).index_fill(0, torch.tensor([0]), torch.finfo(fp32).min)
    for op, ours, theirs in [
        (LINEAR, (x, weight), (one_off, weight)),
        (LINEAR, (x, weight), (x, other_weight)),
        ("aten.add.Tensor", (x, mask), (one_off, mask)),  # the mask dwarfs the difference
        ("aten.mul.Scalar", (x, 0.0), (-x, 0.0)),  # zeros of either sign
    ]:
        assert blame([call(op, *ours)], [call(op, *theirs)]) is None


def test_a_wide_head_is_never_widened_whole():
    class Largest(TorchDispatchMode):
        n_bytes = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not func.is_view:
                self.n_bytes = max(self.n_bytes, result.nbytes)
            return result

    head = call(LINEAR, torch.randn(128, 128), torch.randn(60_000, 128))
    other = nudged(head, 100, 59_000)
    with Largest() as largest:
        assert blame([head], [other]) == ("aten.linear", (100, 59_000), (100, 59_000))
    assert 0 < largest.n_bytes < head.args[1].nbytes
