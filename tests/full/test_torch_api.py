"""`detcheck.compare`, `assert_reproducible` and `pin`, on models that this process holds."""

import copy
import subprocess
import sys

import detcheck
import pytest
import tiny
import torch
import transformers
from conftest import BUILD

PROMPT = [5, 80, 17, 200, 33, 9, 141, 60, 12]
OTHER = [7, 3, 250, 41, 99, 18, 4, 77, 130, 2, 11, 64, 19]


@pytest.fixture(autouse=True)
def built_command(monkeypatch):
    monkeypatch.setenv("DETCHECK", str(BUILD / "detcheck"))


def load(folder, kind, options):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny.save(folder, kind, options))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return load(tmp_path_factory.mktemp("llama"), "llama", tiny.LLAMA)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return load(tmp_path_factory.mktemp("gpt2"), "gpt2", tiny.GPT2)


def alone(model):
    return model(torch.tensor([PROMPT])).logits[0]


def padded():
    n = len(OTHER) - len(PROMPT)
    mask = torch.tensor([[0] * n + [1] * len(PROMPT), [1] * len(OTHER)])
    return {"input_ids": torch.tensor([[0] * n + PROMPT, OTHER]), "attention_mask": mask}


def token_by_token(model):
    cache, rows = None, []
    for token in PROMPT:
        output = model(torch.tensor([[token]]), cache=cache, use_cache=True)
        cache = output.past_key_values
        rows.append(output.logits[0, 0])
    return torch.stack(rows)


def generate(model, **inputs):
    inputs = inputs or {"input_ids": torch.tensor([PROMPT])}
    return model.generate(**inputs, max_new_tokens=3, min_new_tokens=3, pad_token_id=0)


def test_the_same_calls_are_identical(llama, tmp_path):
    assert detcheck.compare(llama, alone, lambda: alone(llama), out=tmp_path) is None
    assert (tmp_path / "report.html").exists()


def test_a_control_in_the_users_process_claims_no_fresh_one(llama):
    assert "baseline, run again, gave" in str(detcheck.compare(llama, alone, token_by_token))


def test_decoding_differs_by_rounding_and_the_pins_work_in_the_users_code(llama, tmp_path):
    with torch.no_grad():
        assert not torch.equal(alone(llama), token_by_token(llama))
    finding = detcheck.compare(llama, alone, token_by_token, out=tmp_path)
    assert finding.classification == finding["class"] == "reordering", str(finding)
    assert finding.module.startswith("model.layers.0.")
    with detcheck.pin(*finding.pins):
        assert torch.equal(alone(llama), token_by_token(llama))
    repro = subprocess.run([sys.executable, tmp_path / finding["script"]], capture_output=True)
    assert repro.returncode == 1 and not repro.stderr, repro
    assert finding["script"] in finding.report.read_text()


def test_left_padding_without_positions_is_a_bug_at_the_position_embedding(gpt2):
    finding = detcheck.compare(gpt2, alone, lambda model: model(**padded()))
    assert finding.classification == "bug"
    assert "wpe" in finding.tensor and finding.position == 0
    assert finding.report.exists() and str(finding.report) in str(finding)


def test_generate_gives_padding_its_positions(gpt2):
    finding = detcheck.compare(gpt2, generate, lambda: generate(gpt2, **padded()))
    assert finding is None or finding.classification == "reordering", str(finding)


@pytest.mark.parametrize("keeps_apart", [True, False])
def test_packed_sequences_are_found_and_a_leak_between_them_is_a_bug(llama, keeps_apart):
    ids = torch.tensor([OTHER + PROMPT])
    positions = torch.tensor([[*range(len(OTHER)), *range(len(PROMPT))]])
    mask = None if keeps_apart else torch.ones_like(ids)

    def packed():
        llama(ids, position_ids=positions, attention_mask=mask, use_cache=False)

    finding = detcheck.compare(llama, alone, packed)
    if keeps_apart:
        assert finding is None or finding.classification == "reordering", str(finding)
    else:
        assert (finding.classification, finding.module) == ("bug", "model.layers.0.self_attn")


def test_a_copied_cache_is_followed_and_a_stale_value_in_it_is_a_bug(llama):
    def from_a_prefix():
        cache = copy.deepcopy(llama(torch.tensor([PROMPT[:4]])).past_key_values)
        cache.layers[1].values[:, :, 2] *= 1.002
        llama(torch.tensor([PROMPT[4:]]), cache=cache)

    finding = detcheck.compare(llama, alone, from_a_prefix)
    assert (finding.classification, finding.module) == ("bug", "model.layers.1.self_attn")
    assert finding.position == 4


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        (lambda: None, "run_b does not call the model"),
        (lambda model: model(torch.tensor([OTHER])), "no logits for the same tokens"),
        (lambda model: generate(model, inputs=torch.tensor([PROMPT]), num_beams=2), "beam search"),
    ],
)
def test_what_cannot_be_compared_is_no_pass(llama, run, cause):
    with pytest.raises(detcheck.TraceError, match=cause):
        detcheck.compare(llama, alone, run)


def test_other_choices_from_the_same_logits_are_no_pass(llama):
    def feed(token):
        cache = llama(torch.tensor([PROMPT])).past_key_values
        llama(torch.tensor([[token]]), cache=cache)

    with pytest.raises(detcheck.TraceError, match=f"different tokens at position {len(PROMPT)}"):
        detcheck.compare(llama, lambda: feed(1), lambda: feed(2))


def test_dropout_that_is_left_on_is_a_bug_unless_the_functions_set_a_seed(gpt2):
    def seeded(model):
        torch.manual_seed(0)
        alone(model)

    model = copy.deepcopy(gpt2).train()
    finding = detcheck.compare(model, alone, alone)
    assert (finding.classification, finding.module) == ("bug", "transformer.drop")
    assert detcheck.compare(model, seeded, seeded) is None


def test_a_bug_in_decoding_is_found_though_fp64_would_choose_other_tokens(llama):
    def by_last_bits(ids, scores):  # as at a near tie
        return scores.roll(int(scores[0, 5] * 1e12) % 97, -1)

    def sample():
        return generate(model, input_ids=torch.tensor([PROMPT]), logits_processor=[by_last_bits])

    model = copy.deepcopy(llama)
    model.model.layers[1].mlp.register_forward_hook(
        lambda module, args, y: y * 1.002 if y.shape[1] == 1 else y
    )
    rollout = sample()
    finding = detcheck.compare(model, lambda: model(rollout), sample)
    assert (finding.classification, finding.module) == ("bug", "model.layers.1.mlp"), str(finding)


def test_a_prompt_without_a_partner_is_not_passed_over_in_silence(llama):
    def each(*prompts):
        return lambda: [llama(torch.tensor([prompt])) for prompt in prompts]

    with pytest.raises(detcheck.TraceError, match="if that is padding"):
        detcheck.compare(llama, each(PROMPT, OTHER), lambda: llama(padded()["input_ids"]))
    with pytest.warns(detcheck.TraceWarning, match="no partner"):
        assert detcheck.compare(llama, each(PROMPT, [1, 2]), each(PROMPT, [3, 4])) is None


def hiding(token, *prompts):
    ids = torch.tensor(prompts)
    return lambda model: model(ids, attention_mask=ids != token)


def fed(*prompts):
    return lambda model: [model(torch.tensor([prompt])) for prompt in prompts]


def prefilled(*prompts):
    """Then the prompt is the first three tokens, and the rest is its response."""

    def run(model):
        for prompt in prompts:
            cache = model(torch.tensor([prompt[:3]])).past_key_values
            model(torch.tensor([prompt[3:]]), cache=cache)

    return run


TWIN = PROMPT[:3] + OTHER[:6]
CONTEXTS = {
    "packed": (fed(PROMPT, OTHER), fed(PROMPT + OTHER), "feeds 9 tokens before"),
    "packed group": (prefilled(PROMPT, TWIN), fed(PROMPT + TWIN), "feeds 9 tokens before"),
    "padded": (prefilled(PROMPT, OTHER), fed([0, 0, *PROMPT], OTHER), "feeds 2 tokens before"),
    "first hidden": (fed(PROMPT, OTHER[:9]), hiding(5, PROMPT, OTHER[:9]), "5 at position 0"),
    "prompt hidden": (fed(PROMPT, OTHER[:9]), hiding(17, PROMPT, OTHER[:9]), "17 at position 2"),
    "response hidden": (prefilled(PROMPT), hiding(9, PROMPT), "9 at position 5"),
}


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("case", CONTEXTS)
def test_a_prompt_with_other_tokens_in_view_is_no_rounding(llama, case, step):
    *runs, cause = CONTEXTS[case]
    with pytest.raises(detcheck.TraceError, match=cause):
        detcheck.compare(llama, *runs[::step])


def test_other_requests_may_be_parts_of_the_prompt(llama):
    assert detcheck.compare(llama, fed(PROMPT), fed(PROMPT, PROMPT[2:], PROMPT[3:6])) is None


def test_assert_reproducible_shows_the_finding_and_its_report(llama, tmp_path):
    detcheck.assert_reproducible(llama, [PROMPT], max_tokens=3, repeats=2)
    options = {"max_tokens": 3, "decode_vs_prefill": True, "out": tmp_path}
    with pytest.raises(AssertionError, match="reordering") as failure:
        detcheck.assert_reproducible(llama, [PROMPT], **options)
    assert str(tmp_path / "report.html") in str(failure.value)
    detcheck.assert_reproducible(llama, [PROMPT], allow_rounding=True, **options)


def test_allowing_rounding_lets_no_bug_pass_and_leaves_the_model_as_it_was(llama):
    def leak(module, args, output):
        return output * 1.002 if len(output) > 1 else output

    model = copy.deepcopy(llama).to(torch.bfloat16).train()
    model.model.layers[1].mlp.register_forward_hook(leak)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(AssertionError, match=r"bug(.|\n)*layers\.1"):
        detcheck.assert_reproducible(model, [PROMPT], max_tokens=3, allow_rounding=True)
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_two_kinds_of_attention_have_their_ops_named(llama):
    with pytest.raises(AssertionError, match="reordering") as failure:
        detcheck.assert_reproducible(llama, [PROMPT], max_tokens=2, attention=["sdpa", "eager"])
    said = str(failure.value)
    assert "only baseline calls aten.scaled_dot_product_attention on [[1, 6, 9, 12]" in said
    assert "only torch.attention=eager calls aten.matmul on" in said


def test_an_overflow_that_fp64_hides_does_not_pass_as_rounding(llama):
    def rescale(module, args, output):
        return (output * 6e4).nan_to_num() / 6e4 if len(output) > 1 else output

    model = copy.deepcopy(llama).half()
    model.model.layers[1].mlp.register_forward_hook(rescale)
    with pytest.raises(AssertionError, match=r"aten\.mul overflows in fp16"):
        detcheck.assert_reproducible(model, [PROMPT], max_tokens=2, allow_rounding=True)


@pytest.mark.parametrize(
    ("prompts", "axes", "cause"),
    [
        ([PROMPT], {"bach": [1, 2]}, "batch"),
        ([PROMPT], {"dtype": ["fp32", "bf16"]}, "write a scenario"),
        (["Hello"], {}, "needs a tokenizer"),
        ([[1, 999]], {}, "outside the model's vocabulary"),
    ],
)
def test_bad_input_is_an_error_and_no_failure(llama, prompts, axes, cause):
    with pytest.raises(detcheck.TraceError, match=cause):
        detcheck.assert_reproducible(llama, prompts, **axes)
