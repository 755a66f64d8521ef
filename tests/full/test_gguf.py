"""GGUF files mean to us what they mean to llama.cpp, to the gguf package and to transformers."""

import functools
import json
import shutil
import subprocess
import unicodedata

import gguf
import llama_cpp
import numpy
import pytest
import test_tokenizers
import tiny
import tokenizers
import torch
import transformers
from conftest import BUILD
from gguf_file import convert_and_rename, write_gguf
from test_diff import SMOLLM, TEXT, diff
from test_tracer_support import read_all
from test_transformers import LINEAR, LLAMA3, YARN, assert_agreement, load

# Rows of 256 take the K types, and rows of 96 or 64 those in blocks of 32.
NEOX = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 2}
NEOX |= {"num_attention_heads": 6, "max_position_embeddings": 400}
LLAMA = NEOX | {"num_key_value_heads": 2}
OWN_HEADS = LLAMA | {"head_dim": 32}
MIXTRAL = LLAMA | {"num_local_experts": 5, "num_experts_per_tok": 3}
QWEN3_MOE = LLAMA | {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
QWEN2_MOE = QWEN3_MOE | {"shared_expert_intermediate_size": 32}
GEMMA = OWN_HEADS | {"query_pre_attn_scalar": 32, "sliding_window": 17}
GEMMA3_ROPE = {
    "full_attention": LINEAR,
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
LONGROPE = {"rope_type": "longrope", "partial_rotary_factor": 0.5}
LONGROPE |= {"short_factor": [1.0, 1.1, 1.5, 2.5], "long_factor": [1.5, 4, 9, 30.5]}
DEEPSEEK = NEOX | {"num_key_value_heads": 6, "first_k_dense_replace": 1, "q_lora_rank": 32}
DEEPSEEK |= {"kv_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 16}
DEEPSEEK |= {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
DEEPSEEK |= {"moe_intermediate_size": 32}
HYBRID = OWN_HEADS | {"full_attention_interval": 2, "linear_num_key_heads": 2}
HYBRID |= {"linear_num_value_heads": 6, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
HYBRID_MOE = {
    key: value for key, value in (QWEN2_MOE | HYBRID).items() if key != "intermediate_size"
}

FAMILIES = {
    "llama": ("llama", OWN_HEADS | {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", LLAMA | {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "mixtral": ("mixtral", MIXTRAL),
    "qwen2": ("qwen2", LLAMA | {"rope_parameters": YARN}),
    "qwen3": ("qwen3", OWN_HEADS),
    "qwen2moe": ("qwen2_moe", QWEN2_MOE),
    "qwen3moe": ("qwen3_moe", QWEN3_MOE | {"norm_topk_prob": True}),
    "qwen35": ("qwen3_5_text", HYBRID),
    "qwen35moe": ("qwen3_5_moe_text", HYBRID_MOE),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0}),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 6, "rope_parameters": GEMMA3_ROPE}),
    "phi3": (
        "phi3",
        LLAMA
        | {"pad_token_id": 0, "original_max_position_embeddings": 31, "rope_parameters": LONGROPE},
    ),
    "gpt2": ("gpt2", tiny.GPT2 | {"n_embd": 96}),
    "gptneox": ("gpt_neox", NEOX | {"hidden_act": "gelu_new", "use_parallel_residual": False}),
    "gpt-oss": (
        "gpt_oss",
        MIXTRAL | {"head_dim": 32, "sliding_window": 17, "rope_parameters": YARN},
    ),
    "deepseek2": (
        "deepseek_v3",
        DEEPSEEK | {"rope_parameters": YARN | {"mscale": 0.8, "mscale_all_dim": 0.8}},
    ),
}
PROMPT = [(37 * i + 5) % tiny.VOCAB for i in range(41)]
INVARIANCE = {"tp": [1, 2, 3], "batch": [1, 3], "prefill_chunk": [512, 7]}


def quantise(path, kind, *options):
    out = path.with_name(f"{kind}.gguf")
    llama_cpp.run("llama-quantize", *options, path, out, kind, "1")
    return out


def take_dequantised(model, path):
    """The gguf package decodes each tensor, and its elements' numbers say where they came from."""
    stored = {t.name: t for t in gguf.GGUFReader(path).tensors if t.tensor_type.name != "F32"}
    for name, weights in model.named_parameters():
        numbers = torch.arange(weights.numel()).view(weights.shape)
        for own, places in convert_and_rename(model.config, name, numbers):
            if tensor := stored.pop(own, None):
                values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
                weights.data.view(-1)[places.flatten()] = values.flatten()
    assert not stored
    return model


def traces_of(path, folder, *arguments, **options):
    done = llama_cpp.trace(path, folder, *arguments, **options)
    assert done.returncode == 0, done.stderr
    return read_all(folder)


@pytest.mark.parametrize("name", FAMILIES)
def test_family(name, detcheck, tmp_path):
    """llama.cpp vouches for our converter, and transformers then for us."""
    source = tiny.save(tmp_path / "source", *FAMILIES[name])
    model, path = load(source), write_gguf(source, tmp_path / "f32.gguf")
    [theirs] = traces_of(path, tmp_path / "traces", ids=PROMPT, kv_type="f32", all_logits=True)
    with torch.inference_mode():
        logits = model(torch.tensor([PROMPT])).logits[0]
    torch.testing.assert_close(theirs.taps["logits"], logits, rtol=0, atol=2e-2)

    path = quantise(path, "MXFP4_MOE" if name == "gpt-oss" else "Q4_K_M")
    prompts = [{"ids": PROMPT}, {"ids": [7]}, {"random": {"length": 150}}]
    generate = {"max_tokens": 8, "ignore_eos": True}
    scenario = {"model": str(path), "prompts": prompts, "generate": generate}
    done = detcheck(scenario | {"vary": INVARIANCE})
    assert_agreement(take_dequantised(model, path), done.requests, 2e-4)
    assert done.result["notes"] == []


def trained_vocabulary(is_byte_level):
    """Its merges cross every boundary, so a text that is split elsewhere gets other ids."""
    pre = tokenizers.pre_tokenizers
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = test_tokenizers.SPELL if is_byte_level else pre.Metaspace(split=False)
    alphabet = {"initial_alphabet": pre.ByteLevel.alphabet()} if is_byte_level else {}
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1500,
        limit_alphabet=256 if is_byte_level else 60,
        show_progress=False,
        **alphabet,
    )
    tokenizer.train_from_iterator(texts(0, 2000), trainer)
    spec = json.loads(tokenizer.to_str())["model"]
    return sorted(spec["vocab"], key=spec["vocab"].get), [" ".join(m) for m in spec["merges"]]


def texts(seed, count):
    return [text.replace("\0", "") for text in test_tokenizers.strings(seed, count)]


def add_vocabulary(writer, kind):
    tokens, merges = trained_vocabulary(kind in PRE_TOKENIZERS)
    special = {"<unk>": "UNKNOWN", "<s>": "CONTROL", "</s>": "CONTROL", "<think>": "USER_DEFINED"}
    special |= {"<|endoftext|>": "CONTROL"}
    if kind in PRE_TOKENIZERS:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(kind)
        writer.add_token_merges(merges)
        writer.add_bos_token_id(1)
    else:
        writer.add_tokenizer_model("llama")
        special |= {f"<0x{byte:02X}>": "BYTE" for byte in range(256)}
        writer.add_token_scores([3.0 - i * 7919 % 997 // 2 for i in range(VOCAB)])  # with ties
        SENTENCEPIECES[kind](writer)
    tokens = [*special, *(token for token in tokens if token not in special)]
    tokens += [f"[PAD{i}]" for i in range(len(tokens), VOCAB)]
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType[special.get(token, "NORMAL")] for token in tokens])


VOCAB = 1800
PRE_TOKENIZERS = ["gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "qwen35", "tekken", "gpt-4o"]
PRE_TOKENIZERS += ["deepseek-v3", "default"]
SENTENCEPIECES = {
    "llama2": lambda writer: None,
    "gemma": lambda writer: (writer.add_add_space_prefix(False), writer.add_add_eos_token(True)),
    "phi3": lambda writer: (writer.add_name("Phi-3-mini"), writer.add_add_bos_token(False)),
}


def is_comparable(character, kind):
    """llama.cpp knows case and spaces in ASCII only, where we follow the models' own tokenizers."""
    category = "" if character.isascii() else unicodedata.category(character)
    if kind in ("tekken", "gpt-4o"):
        return category not in ("Lu", "Ll", "Mn")
    return kind != "phi3" or not (category and character.isspace())


@pytest.mark.parametrize("kind", [*PRE_TOKENIZERS, *SENTENCEPIECES])
def test_ids_are_those_of_llama_cpp(kind, detcheck, tmp_path):
    sizes = tiny.GPT2 | {"n_embd": 6, "n_layer": 1, "vocab_size": VOCAB}
    config = transformers.AutoConfig.for_model("gpt2", bos_token_id=0, eos_token_id=0, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "source")
    vocabulary = functools.partial(add_vocabulary, kind=kind)
    path = write_gguf(tmp_path / "source", tmp_path / "m.gguf", vocabulary=vocabulary)
    prompts = ["".join(c for c in text if is_comparable(c, kind)) for text in texts(1, 500)]
    arguments = [f"--prompt={text}" for text in prompts]
    theirs = traces_of(path, tmp_path / "traces", *arguments, taps="embed")
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, prompts)))
    scenario = {"model": str(path), "engine": {"batch": 64}, "generate": {"max_tokens": 1}}
    done = detcheck(scenario | {"prompts": [{"file": "p.jsonl"}]})
    for text, request, trace in zip(prompts, done.requests, theirs, strict=True):
        assert request["prompt_ids"] == trace.tokens, ascii(text)


@pytest.fixture(scope="module")
def smollm(tmp_path_factory):
    llama_cpp.install()
    folder = tmp_path_factory.mktemp("smollm")
    path = write_gguf(SMOLLM, folder / "f16.gguf", "f16")
    yield functools.cache(lambda kind: quantise(path, kind))
    shutil.rmtree(folder)


@pytest.mark.parametrize("kind", [pytest.param("Q8_0", marks=pytest.mark.slow), "Q4_K_M"])
def test_smollm_runs_from_the_file_alone(kind, smollm, detcheck, tmp_path):
    path, chat = smollm(kind), [{"role": "user", "content": "What is the capital of France?"}]
    prompts = [{"messages": chat}, "In 2024, café prices<|im_end|>\n  rose"]
    scenario = {"model": str(path), "prompts": prompts, "generate": {"max_tokens": 8}}
    done = detcheck(scenario | {"vary": {"tp": [1, 3], "batch": [1, 2], "prefill_chunk": [512, 7]}})
    model = transformers.AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype=torch.float32
    )
    assert_agreement(model, done.requests, 2e-4)

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    prompts[0] = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    answer = done.requests[0]
    assert answer["text"].startswith("The capital of France is Paris.")
    arguments = [f"--prompt={text}" for text in prompts]
    theirs = traces_of(path, tmp_path / "traces", *arguments, taps="token", generate=8)
    for request, trace in zip(done.requests, theirs, strict=True):
        assert request["prompt_ids"] == trace.tokens[:-7]
    assert answer["output_ids"] == theirs[0].taps["token"].flatten().tolist()


def our_trace(path, ids, folder):
    scenario = {"model": str(path), "prompts": [{"ids": ids}], "generate": {"max_tokens": 1}}
    folder.with_suffix(".yaml").write_text(json.dumps(scenario))
    command = [BUILD / "detcheck", "trace", folder.with_suffix(".yaml"), "--out", folder]
    subprocess.run(command, check=True)
    return folder


@pytest.mark.parametrize(
    "kind", ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "MXFP4"]
)
def test_random_blocks_have_the_values_of_the_gguf_package(kind, tmp_path):
    """They are the embeddings. Blocks whose values would overflow are drawn again."""
    options = LLAMA | {"hidden_size": 512, "num_attention_heads": 8, "num_hidden_layers": 1}
    path = write_gguf(tiny.save(tmp_path / "source", "llama", options), tmp_path / "f32.gguf")
    path = quantise(path, "Q8_0", "--token-embedding-type", kind)
    [table] = [t for t in gguf.GGUFReader(path, "r+").tensors if t.name == "token_embd.weight"]
    assert table.tensor_type.name == kind
    blocks = table.data.reshape(-1, gguf.GGML_QUANT_SIZES[table.tensor_type][1])
    random, unfit = numpy.random.default_rng(1), numpy.ones(len(blocks), bool)
    while unfit.any():
        blocks[unfit] = random.integers(256, size=blocks[unfit].shape)
        with numpy.errstate(all="ignore"):
            values = gguf.dequantize(blocks, table.tensor_type)
        unfit = ~(abs(values) < 1e12).all(1)
    table.data.flush()
    [ours] = read_all(our_trace(path, list(range(tiny.VOCAB)), tmp_path / "ours"))
    assert ours.taps["embed"].numpy().tobytes() == values.tobytes()


def with_wrong_scale(path, out, name, row):
    """One block of one row gets a scale that is a sixteenth too large."""
    shutil.copy(path, out)
    [tensor] = [t for t in gguf.GGUFReader(out, "r+").tensors if t.name == name]
    size = gguf.GGML_QUANT_SIZES[tensor.tensor_type][1]
    at = 2 * size - 2 if tensor.tensor_type.name == "Q6_K" else size
    tensor.data[row, at : at + 2].view(numpy.float16)[:] *= 17 / 16
    tensor.data.flush()
    return out


@pytest.mark.parametrize(
    ("kind", "tensor", "tap"),
    [
        pytest.param("Q8_0", "blk.7.ffn_up.weight", "layers.7.up", marks=pytest.mark.slow),
        ("Q4_K_M", "blk.12.ffn_down.weight", "layers.12.mlp_out"),
    ],
)
def test_llama_cpp_is_audited_on_smollm(kind, tensor, tap, smollm, tmp_path):
    """A pass of 32 rows goes to BLAS with its inputs as they are, and the next quantises them."""
    path, ids = (
        smollm(kind),
        transformers.AutoTokenizer.from_pretrained(SMOLLM).encode(TEXT + " So it goes."),
    )
    assert len(ids) > 32
    ours, theirs, out = (
        our_trace(path, ids, tmp_path / "ours"),
        tmp_path / "theirs",
        tmp_path / "out",
    )
    traces_of(path, theirs, ids=ids, ubatch=32)
    status, finding, said = diff(ours, theirs, out, "--model", path)
    assert (status, finding["class"]) == (0, "reordering"), said
    status, finding, said = diff(ours, theirs, out)
    assert (status, finding["beyond_rounding"]) == (0, None), said

    damaged = with_wrong_scale(path, tmp_path / "damaged.gguf", tensor, row=101)
    traces_of(damaged, theirs, ids=ids, ubatch=16, overwrite=True)
    damaged.unlink()
    status, finding, said = diff(ours, theirs, out, "--model", path)
    assert (status, finding["class"], finding["beyond_rounding"]["tensor"]) == (1, "bug", tap), said


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *[("llama", kind) for kind in ("Q4_0", "Q4_1", "Q5_0", "Q5_1")],
        *[("llama", kind) for kind in ("Q4_K", "Q5_K", "Q6_K", "MXFP4")],
        *[(name, "Q8_0") for name in ("llama3", "qwen2", "qwen3", "gpt2")],
    ],
)
def test_every_product_of_llama_cpp_is_within_its_envelope(name, kind, tmp_path):
    source = tiny.save(tmp_path / "source", *FAMILIES[name])
    path, ids = write_gguf(source, tmp_path / "f32.gguf"), PROMPT * 8
    path = quantise(path, "Q8_0", "--tensor-type", f"ffn_down={kind}")
    assert kind in {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    ours = our_trace(path, ids, tmp_path / "ours")
    traces_of(path, tmp_path / "theirs", ids=ids, ubatch=16)
    arguments = ["--model", path, "--coverage", "1"]
    status, finding, said = diff(ours, tmp_path / "theirs", tmp_path / "out", *arguments)
    assert (status, finding["class"]) == (0, "reordering"), said


def test_the_angles_of_llama_cpp_stay_within_their_envelope_far_into_a_sequence(tmp_path):
    """It gets each pair's angle by multiplying that of the pair before."""
    sizes = {"head_dim": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
    source = tiny.save(
        tmp_path / "source", "llama", LLAMA | sizes | {"max_position_embeddings": 2048}
    )
    path, ids = write_gguf(source, tmp_path / "m.gguf", "q8_0"), PROMPT * 40
    traces_of(path, tmp_path / "theirs", ids=ids, taps="layers.0.[qk]*")
    arguments = [tmp_path / "theirs"] * 2 + ["--model", path, "--out", tmp_path / "out"]
    done = subprocess.run([BUILD / "detcheck", "diff", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "checked against fp64" in done.stdout
