"""The Python tracer records each tap of a transformers model, at the right sequence and row."""

import copy
import functools
import json

import detcheck
import pytest
import torch
import transformers
from test_tracer_support import (
    FAMILIES,
    assert_close,
    assert_order_is_causal,
    build,
    forward_in_fp64,
    read_all,
)

PROMPTS = [[5, 17, 42, 8, 99, 250, 3, 3, 71, 120, 9], [200, 31, 7], [64, 65, 66, 12, 13, 14, 2]]
GREEDY = {"do_sample": False, "max_new_tokens": 6, "pad_token_id": 0}


@pytest.fixture
def traced(tmp_path_factory):
    def run(model, call, **options):
        folder = tmp_path_factory.mktemp("traces")
        with detcheck.trace(model, folder, **options):
            result = call()
        return result, read_all(folder)

    return run


def padded(side):
    def pad(rows):
        rows = [torch.tensor(row) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)

    return {"input_ids": pad(PROMPTS), "attention_mask": pad([[1] * len(p) for p in PROMPTS])}


def assert_rows_are_right(model, trace):
    want = forward_in_fp64(model, trace.tokens)
    assert set(trace.taps) - {"scores", "token"} == set(want)
    assert_order_is_causal(trace)
    for tap, rows in want.items():
        assert_close(trace.taps[tap], rows[trace.positions[tap]], 1e-4, tap)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_tap_against_fp64(family, attention, traced):
    model = build(family, attn_implementation=attention)
    output, [trace] = traced(model, lambda: model(torch.tensor(PROMPTS[:1])))
    assert trace.tokens == PROMPTS[0]
    assert all(rows == list(range(len(PROMPTS[0]))) for rows in trace.positions.values())
    assert torch.equal(trace.taps["logits"], output.logits[0])
    assert_rows_are_right(model, trace)
    engine = f"transformers {transformers.__version__}, torch {torch.__version__}"
    buffers = json.loads(trace.metadata.pop("buffers", "{}"))
    assert [name.split(".")[-1] for name in buffers] == ([] if family == "gpt2" else ["inv_freq"])
    head_dim = trace.taps["layers.0.q"].shape[1] // model.config.num_attention_heads
    assert trace.metadata.pop("head_dim") == str(head_dim)
    assert trace.metadata == {"detcheck_trace": "1", "dtype": "fp32", "engine": engine}


@pytest.mark.parametrize("experts", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe"])
def test_each_way_to_run_experts(family, experts, traced):
    model = build(family, experts_implementation=experts)
    for prompts in (padded("left"), {"input_ids": torch.tensor(PROMPTS[:1])}):
        _, traces = traced(model, functools.partial(model.generate, **prompts, **GREEDY))
        assert len(traces) == len(prompts["input_ids"])
        for trace in traces:
            assert_rows_are_right(model, trace)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", ["gpt2", "mistral", "qwen2_moe"])
def test_padded_batch_against_single_runs(family, side, traced):
    model, batch = build(family), padded(side)
    positions = (batch["attention_mask"].cumsum(-1) - 1).clamp(min=0)
    _, together = traced(model, lambda: model(**batch, position_ids=positions))
    _, alone = traced(model, lambda: [model(torch.tensor([prompt])) for prompt in PROMPTS])
    assert [trace.tokens for trace in together] == [trace.tokens for trace in alone] == PROMPTS
    for got, want in zip(together, alone, strict=True):
        assert got.positions == want.positions
        for tap, rows in want.taps.items():
            assert_close(got.taps[tap], rows, 1e-4, tap)


def test_left_padding_without_positions_warns(traced):
    model = build("llama")
    with pytest.warns(detcheck.TraceWarning, match="pass position_ids="):
        _, traces = traced(model, lambda: model(**padded("left")))
    assert [trace.tokens for trace in traces] == PROMPTS


@pytest.mark.filterwarnings("error::detcheck.TraceWarning")
def test_a_model_without_position_ids_does_not_warn(traced):
    model = build("bloom")
    _, traces = traced(model, lambda: model(**padded("left")))
    assert [trace.tokens for trace in traces] == PROMPTS


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"prefill_chunk_size": 4}], ids=str)
@pytest.mark.parametrize("family", ["gpt2", "mistral", "gpt_neox", "mixtral"])
def test_generate_against_one_forward(family, options, traced):
    model = build(family)
    output, traces = traced(model, lambda: model.generate(**padded("left"), **GREEDY, **options))
    for prompt, new, trace in zip(PROMPTS, output[:, -6:].tolist(), traces, strict=True):
        assert trace.tokens == prompt + new[:-1]
        assert trace.metadata["prompt_tokens"] == str(len(prompt))
        assert ("recomputed" in trace.metadata) == ("use_cache" in options)
        generating = list(range(len(prompt) - 1, len(trace.tokens)))
        assert trace.positions["token"] == trace.positions["scores"] == generating
        assert trace.positions["logits"][-6:] == generating
        assert trace.taps["token"].flatten().tolist() == new
        assert len(trace.taps["embed"]) == len(trace.tokens)
        assert_rows_are_right(model, trace)


@pytest.mark.parametrize("use_cache", [True, False])
def test_rows_after_the_end_are_dropped(use_cache, traced):
    model = build("llama")
    generate = functools.partial(model.generate, **padded("left"), **GREEDY, use_cache=use_cache)
    outputs = generate()[:, -6:].tolist()
    end = outputs[1][2]
    _, traces = traced(model, lambda: generate(eos_token_id=end))
    kept = [new[: new.index(end) + 1] if end in new else new for new in outputs]
    assert min(map(len, kept)) < max(map(len, kept))
    assert [trace.taps["token"].flatten().tolist() for trace in traces] == kept
    assert [t.tokens for t in traces] == [p + k[:-1] for p, k in zip(PROMPTS, kept, strict=True)]


def test_scores_are_those_that_were_sampled_from(traced):
    model = build("llama")
    options = {"do_sample": True, "temperature": 0.7, "top_k": 5, "repetition_penalty": 1.3}
    options |= {"num_return_sequences": 2, "return_dict_in_generate": True, "output_scores": True}
    ids = torch.tensor(PROMPTS[:1])
    output, traces = traced(model, lambda: model.generate(ids, **GREEDY | options))
    for row, trace in zip(range(2), traces, strict=True):
        assert torch.equal(trace.taps["scores"], torch.stack(output.scores)[:, row])
        assert trace.taps["token"].flatten().tolist() == output.sequences[row, -6:].tolist()


def test_the_cache_tells_which_sequence_goes_on(traced):
    model = build("llama")

    def interleave():
        caches = [transformers.DynamicCache() for _ in range(2)]
        for start in (0, 2):
            for prompt, cache in zip(PROMPTS, caches, strict=False):
                model(torch.tensor([prompt[start : start + 2]]), cache=cache)

    _, traces = traced(model, interleave)
    assert [trace.tokens for trace in traces] == [PROMPTS[0][:4], PROMPTS[1]]
    for trace in traces:
        assert_rows_are_right(model, trace)


def test_a_second_turn_continues_the_sequence(traced):
    model = build("llama")

    def converse():
        cache = transformers.DynamicCache()
        first = model.generate(torch.tensor(PROMPTS[:1]), cache=cache, **GREEDY)
        both = torch.cat([first, torch.tensor(PROMPTS[1:2])], 1)
        return model.generate(both, cache=cache, **GREEDY)

    output, [trace] = traced(model, converse)
    assert trace.tokens == output[0, :-1].tolist()
    assert trace.positions["token"] == [*range(10, 16), *range(19, 25)]
    assert_rows_are_right(model, trace)


def state_of(model):
    """All that the tracer touches."""
    hooks = [(dict(m._forward_hooks), dict(m._forward_pre_hooks)) for m in model.modules()]
    methods = [{k: v for k, v in vars(m).items() if callable(v)} for m in model.modules()]
    classes = [dict(vars(c)) for c in (transformers.AttentionInterface, transformers.Cache)]
    return hooks, methods, classes


@pytest.mark.parametrize("family", FAMILIES)
def test_results_are_unchanged_and_nothing_stays_attached(family, traced):
    model = build(family, dtype=torch.bfloat16)

    def generate():
        torch.manual_seed(3)
        options = {"do_sample": True, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(**padded("left"), **GREEDY | options)

    want, before = generate(), state_of(model)
    got, [trace, *_] = traced(model, generate)
    assert torch.equal(got.sequences, want.sequences)
    assert torch.equal(torch.stack(got.logits), torch.stack(want.logits))
    assert state_of(model) == before
    assert trace.metadata["dtype"] == "bf16"
    assert trace.taps["layers.1.attn"].dtype == torch.bfloat16
    assert trace.taps["token"].dtype == torch.int32


def test_autocast_counts_even_if_no_tap_shows_it(traced):
    model = build("llama")
    with torch.autocast("cpu", torch.bfloat16):
        _, [trace] = traced(model, lambda: model(torch.tensor(PROMPTS[:1])), taps=["embed"])
    assert (trace.taps["embed"].dtype, trace.metadata["dtype"]) == (torch.float32, "bf16")


def test_training_with_checkpoints_records_the_forward_pass_once(traced):
    model, ids = build("llama").train(), torch.tensor(PROMPTS[:1])
    model.activation_checkpointing_enable()
    _, [trace] = traced(model, lambda: model(ids, labels=ids).loss.backward())
    assert model.lm_head.weight.grad.abs().sum() > 0
    assert_rows_are_right(model, trace)


def test_another_model_in_the_block_is_not_recorded(traced):
    model, other = build("llama"), build("llama")
    ids = [torch.tensor([prompt]) for prompt in PROMPTS]
    _, [trace] = traced(model, lambda: (other(ids[0]), model(ids[1]), other(ids[2])))
    assert trace.tokens == PROMPTS[1]


def double_frequencies(model, _):
    model.model.rotary_emb.inv_freq *= 2


def swap_heads(model, _):
    def swap(_, inputs):
        return inputs[0].unflatten(-1, (6, -1))[..., [1, 0, 2, 3, 4, 5], :].flatten(-2)

    model.model.layers[1].self_attn.o_proj.register_forward_pre_hook(swap)


def halve_expert_activation(model, monkeypatch):
    activation = model.model.layers[1].mlp.experts.act_fn
    monkeypatch.setattr(activation, "forward", lambda x: torch.nn.functional.silu(x) / 2)


@pytest.mark.parametrize(
    ("plant", "tap"),
    [
        (double_frequencies, "layers.0.q_rope"),
        (swap_heads, "layers.1.attn"),
        (halve_expert_activation, "layers.1.expert_act"),
    ],
)
def test_a_planted_bug_shows_first_at_its_own_tap(plant, tap, traced, monkeypatch):
    model = build("mixtral")
    want = forward_in_fp64(model, PROMPTS[0])
    plant(model, monkeypatch)
    _, [trace] = traced(model, lambda: model(torch.tensor(PROMPTS[:1])))
    assert next(t for t, rows in want.items() if (trace.taps[t] - rows).abs().max() > 1e-2) == tap


@pytest.mark.parametrize(
    ("model_type", "kinds"),
    [
        ("gemma", "attn_norm q k v q_rope k_rope kv_cache attn attn_out gate up act mlp_out out"),
        ("phi3", "attn_norm q_rope k_rope kv_cache attn attn_out act mlp_out out"),
        ("opt", "q k v kv_cache attn attn_out out"),
        ("bloom", "attn_norm mlp_out out"),
    ],
)
def test_other_families_get_the_taps_that_are_certain(model_type, kinds, traced):
    model = build(model_type)
    output, [trace] = traced(model, lambda: model.generate(torch.tensor(PROMPTS[:1]), **GREEDY))
    assert {tap[9:] for tap in trace.taps if tap.startswith("layers.1.")} == set(kinds.split())
    want = model(output[:, :-1], output_hidden_states=True)
    assert_close(trace.taps["embed"], want.hidden_states[0][0], 1e-4, "embed")
    assert_close(trace.taps["layers.0.out"], want.hidden_states[1][0], 1e-4, "out")
    assert_close(trace.taps["logits"], want.logits[0, -6:], 1e-4, "logits")


SANDWICHES = ["gemma2", "gemma3_text", "olmo2", "olmo3"]


@pytest.mark.parametrize("n_tokens", [6, 11])  # as many as the heads, and not
@pytest.mark.parametrize("model_type", SANDWICHES)
def test_each_tap_around_a_post_norm_follows_from_those_before(model_type, n_tokens, traced):
    model = build(model_type)
    _, [trace] = traced(model, lambda: model(torch.tensor([PROMPTS[0][:n_tokens]])))
    assert_order_is_causal(trace)
    layer, stream = model.model.layers[1], trace.taps["layers.0.out"]
    t = {tap[9:]: rows for tap, rows in trace.taps.items() if tap.startswith("layers.1.")}
    want = {
        "attn_post_norm": layer.post_attention_layernorm(t["attn_out"]),
        "attn_residual": stream + t["attn_post_norm"],
        "mlp_out": layer.mlp(t.get("mlp_norm", t["attn_residual"])),
        "mlp_post_norm": layer.post_feedforward_layernorm(t["mlp_out"]),
        "out": t["attn_residual"] + t["mlp_post_norm"],
    }
    if model_type.startswith("gemma"):
        want["attn_norm"] = layer.input_layernorm(stream)
        want["mlp_norm"] = layer.pre_feedforward_layernorm(t["attn_residual"])
    for kind in "qk" if model_type != "gemma2" else "":
        norm = getattr(layer.self_attn, f"{kind}_norm")
        want[f"{kind}_norm"] = norm(t[kind].unflatten(1, (-1, len(norm.weight)))).flatten(1)
    others = [
        "q",
        "k",
        "v",
        "q_rope",
        "k_rope",
        "kv_cache",
        "attn",
        "attn_out",
        "gate",
        "up",
        "act",
    ]
    assert set(t) == {*want, *others}
    for kind, rows in want.items():
        assert_close(t[kind], rows.detach(), 1e-5, kind)


@pytest.mark.parametrize(
    ("module", "kind"),
    [
        ("post_attention_layernorm", "attn_post_norm"),
        ("post_feedforward_layernorm", "mlp_post_norm"),
    ],
)
@pytest.mark.parametrize("model_type", SANDWICHES)
def test_a_fault_in_a_post_norm_shows_first_there(model_type, module, kind, traced):
    model, ids = build(model_type), torch.tensor(PROMPTS[:1])
    _, [good] = traced(model, lambda: model(ids))
    getattr(model.model.layers[1], module).weight.data[3] += 0.5
    _, [bad] = traced(model, lambda: model(ids))
    first = next(tap for tap in bad.order if not torch.equal(good.taps[tap], bad.taps[tap]))
    assert first == f"layers.1.{kind}"


def test_the_order_is_that_of_execution_even_for_a_tap_that_only_a_later_call_has(traced):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.last, self.decode, self.first = (torch.nn.Identity() for _ in range(3))

        def forward(self, ids):
            x = self.first(ids[..., None].float())
            return self.last(self.decode(x) if ids.shape[1] == 1 else x)

    model, names = Model(), {"last": "a", "decode": "b", "first": "c"}
    calls = [torch.tensor([[1, 2]]), torch.tensor([[3]])]
    _, [trace] = traced(model, lambda: list(map(model, calls)), names=names, incremental=True)
    assert trace.order == ["c", "b", "a"]


def test_filter_and_names_beside_the_built_in_ones(traced):
    model = build("llama")
    names = {"model.layers.*.mlp.act_fn": "layers.*.act"}
    options = {"names": names, "taps": ["layers.1.act", "layers.*.gate"]}
    _, [trace] = traced(model, lambda: model(torch.tensor(PROMPTS[:1])), **options)
    assert set(trace.taps) == {"layers.0.gate", "layers.1.gate", "layers.1.act"}
    silu = torch.nn.functional.silu(trace.taps["layers.1.gate"])
    assert_close(trace.taps["layers.1.act"], silu, 1e-6, "act")


IDS = torch.tensor([[5, 17, 42, 8], [9, 8, 7, 6]])


def resume(change, **options):
    @torch.no_grad()
    def run(model):
        cache = model(IDS).cache
        model(IDS[:, :1], cache=change(cache) or cache, **options)

    return run


def resume_after_the_end(model):
    cache = transformers.DynamicCache()
    end = model(IDS).logits[0, -1].argmax().item()
    model.generate(IDS, cache=cache, eos_token_id=end, **GREEDY)
    model(IDS[:, :1], cache=cache)


def call_from_a_processor(model):
    def processor(ids, _):
        return model(ids + 1).logits[:, -1] if ids.shape[1] > 4 else _

    model.generate(IDS, logits_processor=[processor], **GREEDY)


REFUSED = [
    ("beam search cannot", lambda m: m.generate(IDS, num_beams=2, **GREEDY)),
    ("assisted generation", lambda m: m.generate(IDS[:1], prompt_lookup_num_tokens=2, **GREEDY)),
    ("assistant_model", lambda m: m.generate(IDS[:1], assistant_model=m, **GREEDY)),
    ("guidance_scale", lambda m: m.generate(IDS, guidance_scale=2.0, **GREEDY)),
    ("StaticCache", lambda m: m.generate(IDS, cache_implementation="static", **GREEDY)),
    ("pad on the left", lambda m: m.generate(**padded("right"), **GREEDY)),
    ("inputs_embeds", lambda m: m(inputs_embeds=torch.zeros(1, 3, 72))),
    ("inputs_embeds", lambda m: m.generate(inputs_embeds=torch.zeros(1, 3, 72), **GREEDY)),
    ("logits_to_keep", lambda m: m(IDS, logits_to_keep=torch.tensor([1]))),
    (r"must be \[2, 4\]", lambda m: m(IDS, attention_mask=torch.zeros(2, 1, 4, 4))),
    ("packed sequences", lambda m: m(IDS, position_ids=torch.tensor([[0, 1, 0, 1]]))),
    ("tokens in this KV cache are unknown", resume(copy.deepcopy)),
    ("tokens in this KV cache are unknown", resume(lambda c: c.crop(-1))),
    (
        "tokens in this KV cache are unknown",
        resume(lambda c: c.reorder_cache(torch.tensor([1, 0]))),
    ),
    ("has changed", resume(lambda _: None, attention_mask=torch.tensor([[0, 1, 1, 1, 1]] * 2))),
    ("after the end of a sequence", resume_after_the_end),
    ("other tokens in the middle", call_from_a_processor),
    ("traces hold float32", lambda m: m.double()(IDS)),
    ("nothing was recorded", lambda m: m.model(IDS)),
]


@pytest.mark.parametrize(("message", "call"), REFUSED)
def test_refusal_writes_nothing_and_detaches(message, call, tmp_path):
    model = build("llama")
    model(IDS)
    before = state_of(model)
    with pytest.raises(detcheck.TraceError, match=message), detcheck.trace(model, tmp_path):
        call(model)
    assert list(tmp_path.iterdir()) == []
    assert state_of(model) == before
