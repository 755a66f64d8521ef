"""`detcheck diff` on tiny models: fp8 caches, rounded RoPE, and what it tells without a model."""

import json
import subprocess

import detcheck
import pytest
import tiny
import torch
import transformers
from conftest import BUILD
from safetensors.torch import save_file
from test_tracer_support import read_all
from transformers.models.llama import modeling_llama

SIZES = {"hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 3}
LLAMA = SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2}
DEEPSEEK = SIZES | {"num_attention_heads": 4, "num_key_value_heads": 4, "kv_lora_rank": 32}
DEEPSEEK |= {"q_lora_rank": 48, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32}
DEEPSEEK |= {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
DEEPSEEK |= {"first_k_dense_replace": 1, "moe_intermediate_size": 32}


class Bench:
    """Builds seeded models, traces them on seeded tokens, and compares the traces."""

    def __init__(self, folder):
        self.folder = folder

    def build(self, model_type, sizes, dtype=torch.bfloat16, seed=0):
        torch.manual_seed(seed)
        special = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
        config = transformers.AutoConfig.for_model(
            model_type, vocab_size=tiny.VOCAB, **special, **sizes
        )
        model = transformers.AutoModelForCausalLM.from_config(config)
        with torch.no_grad():
            for weights in model.parameters():
                if weights.dim() > 1:
                    weights.normal_(0, weights.shape[-1] ** -0.5)
        model.bfloat16().save_pretrained(self.folder / "model")
        return self.load(dtype)

    def load(self, dtype):
        return transformers.AutoModelForCausalLM.from_pretrained(
            self.folder / "model", dtype=dtype, attn_implementation="eager"
        )

    def trace(self, name, model, n_tokens=60, **options):
        ids = torch.randint(tiny.VOCAB, (1, n_tokens), generator=torch.Generator().manual_seed(2))
        with torch.no_grad(), detcheck.trace(model, self.folder / name, overwrite=True, **options):
            model(ids)
        return read_all(self.folder / name)[0]

    def diff(self, *arguments):
        """The exit status and the finding, which has the terminal's text as `said`."""
        command = [BUILD / "detcheck", "diff", "a", "b", "--allow-rounding", "--out", "out"]
        done = subprocess.run(
            [*command, *arguments], cwd=self.folder, capture_output=True, text=True, timeout=300
        )
        assert done.returncode < 2, done.stderr
        [finding] = json.loads((self.folder / "out/result.json").read_text())["findings"]
        return done.returncode, finding | {"said": done.stdout}

    def passes(self, *arguments):
        status, finding = self.diff(*arguments)
        assert status == 0, finding["said"]
        return finding

    def fails_at(self, tensor, *arguments):
        status, finding = self.diff(*arguments)
        assert (status, finding["tensor"]) == (1, tensor), finding["said"]
        return finding


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


MODEL = ("--model", "model")
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def through(dtype, x, scale=1.0):
    return ((x.float() / scale).to(dtype).float() * scale).to(x.dtype)


def attention_in(dtype, scale=1.0):
    """As FlashAttention 3 has it: queries, keys, values and weights, all in fp8."""

    def attend(module, query, key, value, mask, scaling, **_):
        groups = module.num_key_value_groups
        k, v = (modeling_llama.repeat_kv(x, groups) for x in (key, value))
        q, k, v = (through(dtype, x.float(), scale) for x in (query, k, v))
        scores = q @ k.mT * scaling + mask
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        output = through(dtype, weights) @ v / weights.sum(-1, keepdim=True)
        return output.to(query.dtype).transpose(1, 2).contiguous(), None

    return attend


@pytest.mark.parametrize("model_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("dtype", "name", "scale"),
    [(E4M3, "fp8_e4m3", 1), (E5M2, "fp8_e5m2", 1), (E4M3, "fp8_e4m3", 30)],
)
def test_attention_in_fp8_is_noticed_and_is_rounding(
    dtype, name, scale, model_dtype, bench, monkeypatch
):
    model = bench.build("llama", LLAMA, model_dtype)
    assert "kv_dtype" not in bench.trace("a", model).metadata
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", attention_in(dtype, scale))
    assert bench.trace("b", model, kv_scale=scale).metadata["kv_dtype"] == name
    finding = bench.passes(*MODEL)
    assert (finding["class"], finding["tensor"]) == ("reordering", "layers.0.attn")
    bench.passes()
    bench.trace("b", model, kv_scale=scale, taps=["layers.*.out"])
    bench.passes()


def test_a_cache_that_rounds_by_itself_has_to_be_declared(bench, monkeypatch):
    model, update = bench.build("llama", LLAMA), transformers.DynamicCache.update
    bench.trace("a", model)

    def store(cache, keys, values, *args, **kwargs):
        return update(cache, through(E4M3, keys), through(E4M3, values), *args, **kwargs)

    monkeypatch.setattr(transformers.DynamicCache, "update", store)
    bench.trace("b", model)
    bench.fails_at("layers.0.k_rope", *MODEL)
    bench.trace("b", model, kv_dtype=E4M3)
    assert bench.passes(*MODEL)["class"] == "reordering"


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_fp8_number_is_read_as_torch_reads_it(dtype, bench):
    numbers = torch.arange(256, dtype=torch.uint8).view(dtype)
    numbers = numbers.view(torch.uint8)[numbers.float().isfinite()].view(dtype)[None]
    tokens = torch.tensor([1], dtype=torch.int32)
    for name, rows in (("a", numbers.float() * 0.37), ("b", numbers)):
        tensors = {"tokens": tokens, "layers.0.kv_cache": rows}
        save_file(tensors, bench.folder / name, {"detcheck_trace": "1", "kv_scale": "0.37"})
    subprocess.run([BUILD / "detcheck", "diff", "a", "b"], cwd=bench.folder, check=True)


@pytest.mark.parametrize("options", [{"kv_dtype": "int4"}, {"kv_scale": 0}])
def test_a_cache_that_traces_cannot_describe_is_refused(options, bench):
    with pytest.raises(detcheck.TraceError, match=f"{next(iter(options))} is "):
        bench.trace("a", bench.build("llama", LLAMA), **options)


def double_the_scale(layer):
    layer.self_attn.scaling *= 2


def see_the_next_token(layer):
    layer.self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: (
            args,
            kwargs | {"attention_mask": kwargs["attention_mask"].triu(2)},
        ),
        with_kwargs=True,
    )


def shrink_the_keys(layer):
    layer.self_attn.k_proj.register_forward_hook(lambda _, __, out: out * 0.95)


def shrink_the_mlp(layer):
    layer.mlp.register_forward_hook(lambda _, __, out: out * 0.95)


@pytest.mark.parametrize(
    ("plant", "tap"),
    [
        (double_the_scale, "attn"),
        (see_the_next_token, "attn"),
        (shrink_the_keys, "k"),
        (shrink_the_mlp, "mlp_out"),
    ],
)
def test_a_bug_behind_an_fp8_cache_is_a_bug(plant, tap, bench, monkeypatch):
    model = bench.build("llama", LLAMA)
    bench.trace("a", model)
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", attention_in(E4M3))
    plant(model.model.layers[1])
    bench.trace("b", model)
    finding = bench.fails_at(f"layers.1.{tap}", *MODEL)
    assert (finding["class"], finding["side"]) == ("bug", "run")


@pytest.mark.parametrize("n_tokens", [20, 300])
@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "bf16"), (torch.float16, "fp16")])
def test_a_cast_of_the_model_is_traced_to_its_frequencies(dtype, name, n_tokens, bench):
    model = bench.build("llama", LLAMA, dtype)
    bench.trace("a", bench.load(torch.float32), n_tokens)
    bench.trace("b", model, n_tokens)
    assert bench.passes(*MODEL)["class"] == "reordering"

    bench.trace("b", model.to(dtype), n_tokens)
    finding = bench.fails_at("layers.0.q_rope", *MODEL)
    assert (finding["class"], finding["side"]) == ("bug", "run")
    assert finding["violation"]["frequencies"] == name
    status, finding = bench.diff()
    assert status == 1
    assert f"the buffer model.rotary_emb.inv_freq was rounded to {name} in b" in finding["hints"]


def test_another_base_is_not_taken_for_rounded_frequencies(bench):
    model = bench.build("llama", LLAMA)
    bench.trace("a", model)
    model.model.rotary_emb.inv_freq **= 1.01
    bench.trace("b", model)
    finding = bench.fails_at("layers.0.q_rope", *MODEL)
    assert "frequencies" not in finding["violation"]
    assert "the buffer model.rotary_emb.inv_freq has other values" in finding["said"]


def test_a_sharp_softmax_makes_no_jump(bench):
    """As in Pythia, whose queries and keys share a huge offset that softmax cancels."""
    model = bench.build("llama", LLAMA)
    attention = model.model.layers[1].self_attn
    for projection in (attention.q_proj, attention.k_proj):
        offset = torch.zeros(projection.out_features // 32, 32, dtype=torch.bfloat16)
        offset[:, 15] = 60  # in the slowest pair
        projection.bias = torch.nn.Parameter(offset.flatten())
    bench.trace("a", model)
    model.set_attn_implementation("sdpa")
    bench.trace("b", model)
    assert "no op was checked" in bench.passes()["said"]
    bench.trace("b", model, taps=["layers.*.attn"])
    bench.fails_at("layers.1.attn")


def test_another_softmax_scale_is_found_behind_noise_without_the_model(bench):
    model = bench.build("llama", LLAMA)
    bench.trace("a", bench.load(torch.float32))
    model.model.layers[2].self_attn.scaling *= 1.2
    bench.trace("b", model)
    finding = bench.fails_at("layers.2.attn")
    assert finding["class"] == "unknown"
    assert "a has plain causal attention here, and b has another scale" in finding["missing"]


@pytest.mark.parametrize("scale", [1.001, 1.02, 1.05, 1.1, 1.5])
def test_a_scale_that_both_sides_share_is_no_finding(scale, bench):
    bench.build("llama", LLAMA)
    for name, dtype in (("a", torch.float32), ("b", torch.bfloat16)):
        model = bench.load(dtype)
        for layer in model.model.layers:
            layer.self_attn.scaling *= scale
        bench.trace(name, model)
    bench.passes()


def deepseek(bench, seed):
    model = bench.build("deepseek_v3", DEEPSEEK, seed=seed)
    for layer in model.model.layers[1:]:
        layer.mlp.gate.e_score_correction_bias.normal_(0, 0.1)
    bench.trace("a", model, 150)
    model.set_attn_implementation("sdpa")
    return model


@pytest.mark.parametrize("seed", range(3))
def test_a_near_tie_in_a_grouped_and_biased_router_passes(seed, bench):
    bench.trace("b", deepseek(bench, seed), 150)
    assert bench.passes()["experts"]


@pytest.mark.parametrize("model_type", ["olmoe", "llama4_text"])
def test_a_near_tie_in_a_plain_router_passes(model_type, bench):
    sizes = LLAMA | {"head_dim": 32, "num_local_experts": 16, "num_experts_per_tok": 2}
    bench.trace("a", bench.build(model_type, sizes | {"intermediate_size_mlp": 96}), 150)
    bench.trace("b", bench.load(torch.float32), 150)
    assert bench.passes()["experts"]


def drop_the_bias(router):
    router.e_score_correction_bias.zero_()


def ignore_the_groups(router):
    router.topk_group = router.num_group


@pytest.mark.parametrize(
    ("plant", "tap"), [(drop_the_bias, "router_scores"), (ignore_the_groups, "mlp_out")]
)
def test_a_wrong_choice_of_experts_is_no_near_tie(plant, tap, bench):
    model = deepseek(bench, 0)
    plant(model.model.layers[1].mlp.gate)
    bench.trace("b", model, 150)
    bench.fails_at(f"layers.1.{tap}")


JAMBA = LLAMA | {"attn_layer_period": 2, "attn_layer_offset": 0, "num_experts": 1}
NEXT = LLAMA | {"head_dim": 32, "num_experts": 0, "mlp_only_layers": [0, 1, 2]}
NEXT |= {"layer_types": ["full_attention", "linear_attention", "full_attention"]}


@pytest.mark.parametrize(
    ("model_type", "sizes", "mixer"),
    [("mamba", SIZES, "mixer"), ("jamba", JAMBA, "mamba"), ("qwen3_next", NEXT, "linear_attn")],
)
def test_a_bug_in_a_mixer_is_placed_at_the_mixer(model_type, sizes, mixer, bench):
    model = bench.build(model_type, sizes)
    bench.trace("a", model, 12)
    model.base_model.layers[1].get_submodule(mixer).out_proj.weight.data *= 2
    bench.trace("b", model, 12)
    bench.fails_at("layers.1.mixer_out")
