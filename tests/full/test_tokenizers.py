"""Our ids and texts are those of the tokenizers library, for each kind of pipeline."""

import base64
import json
import random
from types import SimpleNamespace

import pytest
import tiktoken
import tiny
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre
from transformers.convert_slow_tokenizer import bytes_to_unicode

PARTS = [
    *["the", " quick", "Brown", " FOX", "don't", "I'LL", "we've", "'s", "naïve", "Straße", "_x"],
    *["深度学习", "是什么", "。", "日本語", "한국어", "\u1112\u1161\u11ab", "Привет", "مرحبا"],
    *["🙂", "👩\u200d👩\u200d👧", "🇩🇪", "❤\ufe0f"],
    *["e\u0301", "a\u0323\u0308", "\u0301", "\u212b", "\ufb01"],
    *[
        "0",
        "42",
        "1234567",
        "3.14",
        "٣٤",
        "²",
        "½",
        "\u3005",
        "\u3006",
        "\u3007",
        "\u2e80",
        "\u3001",
        "\u2167",
    ],
    *[" ", "  ", "     ", "\t", "\n", "\n\n", "\r\n", " \n "],
    *["\xa0", "\u3000", "\u180e", "\u2028", "\x85", "\x1c", "\x00", "\x7f", "\xad", "\u2581"],
    *["...", "!?", "->", "{}", "\\", '"', "<", "|>"],
    *["<s>", "<|endoftext|>", "<|im_start|>", "<think>", "<mask>", "<end>"],
]


def strings(seed, count):
    rng = random.Random(seed)
    return ["".join(rng.choices(PARTS, k=rng.randint(1, 12))) + "." for _ in range(count)]


def words(digits, behaviour="isolated", invert=False):
    return pre.Split(
        Regex(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
            + digits
            + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        ),
        behaviour,
        invert,
    )


SPELL = pre.ByteLevel(add_prefix_space=False, use_regex=False)
MARK = norm.Sequence([norm.Prepend("\u2581"), norm.Replace(" ", "\u2581")])
SPLITS = [
    pre.Split(".", "merged_with_previous"),
    pre.Split(" ", "merged_with_next"),
    pre.Split(Regex(r"\d"), "contiguous"),
    pre.Split("\u2581", "removed"),
    pre.Split(Regex("[a-z]"), "merged_with_next", invert=True),
]

# The normalizer, the pre-tokenizer and the options of each family's tokenizer.
PIPELINES = {
    "neox": (norm.NFC(), pre.ByteLevel(add_prefix_space=False), {}),
    "prefix-space": (norm.NFKC(), pre.ByteLevel(add_prefix_space=True), {}),
    "llama3": (None, pre.Sequence([words("{1,3}"), SPELL]), {"ignore_merges": True}),
    "qwen": (norm.NFC(), pre.Sequence([words(""), SPELL]), {}),
    "llama2": (MARK, None, {"byte_fallback": True}),
    "mistral": (None, pre.Metaspace(prepend_scheme="first", split=False), {"byte_fallback": True}),
    "gemma": (MARK[1], pre.Split(" ", "merged_with_previous"), {"byte_fallback": True}),
    "phi4": (None, pre.Sequence([words("{1,3}", "removed", invert=True), SPELL]), {}),
    "splits": (None, pre.Sequence([*SPLITS, SPELL]), {}),
    "unknowns": (None, pre.Metaspace(), {"byte_fallback": False}),
}


def train(name):
    normalizer, splitter, options = PIPELINES[name]
    is_byte_level = "byte_fallback" not in options
    unknown = {} if is_byte_level else {"unk_token": "<unk>", "fuse_unk": True}
    tokenizer = Tokenizer(models.BPE(**options, **unknown))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    alphabet = {"initial_alphabet": pre.ByteLevel.alphabet()} if is_byte_level else {}
    trainer = trainers.BpeTrainer(
        vocab_size=700, limit_alphabet=256 if is_byte_level else 60, show_progress=False, **alphabet
    )
    # No published vocabulary has a token with a NUL in it, and we refuse one that does.
    tokenizer.train_from_iterator((text.replace("\0", "") for text in strings(0, 500)), trainer)
    if not is_byte_level:
        spec = json.loads(tokenizer.to_str())
        for token in ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]:
            spec["model"]["vocab"][token] = len(spec["model"]["vocab"])
        tokenizer = Tokenizer.from_str(json.dumps(spec))
    unmark = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.ByteLevel() if is_byte_level else decoders.Sequence(unmark)
    stripping = [AddedToken("<mask>", lstrip=True), AddedToken("<end>", rstrip=True)]
    tokenizer.add_special_tokens(["<s>", *stripping])
    tokenizer.add_tokens(["<think>", "!?", "   "])
    start = [("<s>", tokenizer.token_to_id("<s>"))]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
    return tokenizer


def save_json(tokenizer, folder):
    tokenizer.save(str(folder / "tokenizer.json"))


def assert_agreement(tokenizer, detcheck, tmp_path, save=save_json):
    folder = tmp_path / "model"
    shape = tiny.GPT2 | {"n_embd": 6, "n_layer": 1, "vocab_size": tokenizer.get_vocab_size()}
    config = transformers.AutoConfig.for_model("gpt2", bos_token_id=0, eos_token_id=0, **shape)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    save(tokenizer, folder)
    texts = strings(1, 2000)
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, texts)))
    done = detcheck(
        {
            "model": str(folder),
            "engine": {"batch": 64},
            "prompts": [{"file": "p.jsonl"}],
            "generate": {"max_tokens": 1},
        }
    )
    for text, request, prompt in zip(texts, done.requests, done.result["prompts"], strict=True):
        ids = tokenizer.encode(text).ids
        assert request["prompt_ids"] == ids, ascii(text)
        assert prompt["text"] == tokenizer.decode(ids, skip_special_tokens=False), ascii(text)


@pytest.mark.parametrize("name", PIPELINES)
def test_trained_pipeline(name, detcheck, tmp_path):
    assert_agreement(train(name), detcheck, tmp_path)


def test_ranks_of_the_first_qwen(detcheck, tmp_path):
    spec = json.loads(train("qwen").to_str()) | {"added_tokens": [], "post_processor": None}
    spec["model"]["ignore_merges"] = True
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    tokenizer.add_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens([f"<|extra_{i}|>" for i in range(205)])

    def save_ranks(_, folder):
        byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
        with open(folder / "qwen.tiktoken", "w") as file:
            for token, rank in sorted(spec["model"]["vocab"].items(), key=lambda item: item[1]):
                print(base64.b64encode(bytes(map(byte_of.get, token))).decode(), rank, file=file)

    assert_agreement(tokenizer, detcheck, tmp_path, save_ranks)
    second_line = "qwen.tiktoken:2: expected a new token in base64, and the rank 1"
    for text, error in {
        "YQ== 0\nYg== 2\n": second_line,
        "YQ== 0\n\0Yg== 1\n": second_line,
        "YQ==\n": "qwen.tiktoken:1: expected a new token in base64, and the rank 0",
        f"YQ== 0\n{'YWFh' * 1_000_000} 1\n": "token 1 is too long",
    }.items():
        (tmp_path / "model/qwen.tiktoken").write_text(text)
        refused = detcheck({"model": str(tmp_path / "model"), "prompts": ["a"]})
        assert refused.status == 2
        assert error in refused.err


def test_ranks_of_kimi(detcheck, tmp_path):
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    vocab = json.loads(train("llama3").to_str())["model"]["vocab"]
    ranks = {bytes(map(byte_of.get, token)): rank for token, rank in vocab.items()}
    named = {len(ranks): "<s>", len(ranks) + 9: "<|im_start|>"}
    ids = range(len(ranks), len(ranks) + 256)
    upper, lower = (
        rf"[{kinds}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for kinds in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
    )
    lead, ending = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    pattern = rf"\p{{Han}}+|{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}"
    pattern += r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    specials = {named.get(i, f"<|reserved_token_{i}|>"): i for i in ids}
    oracle = tiktoken.Encoding(
        "kimi", pat_str=pattern, mergeable_ranks=ranks, special_tokens=specials
    )
    tokenizer = SimpleNamespace(
        get_vocab_size=lambda: oracle.n_vocab,
        encode=lambda text: SimpleNamespace(ids=oracle.encode(text, allowed_special="all")),
        decode=lambda ids, skip_special_tokens: oracle.decode(ids),
    )

    def save_ranks(_, folder):
        lines = (
            f"{base64.b64encode(t).decode()} {ranks[t]}\n" for t in sorted(ranks, key=ranks.get)
        )
        (folder / "tiktoken.model").write_text("".join(lines))
        decoder = {i: {"content": name} for i, name in named.items()}
        (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": decoder}))

    assert_agreement(tokenizer, detcheck, tmp_path, save_ranks)


@pytest.mark.parametrize(
    "source",
    ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"],
)
def test_published_tokenizer(source, detcheck, tmp_path):
    assert_agreement(Tokenizer.from_pretrained(source), detcheck, tmp_path)
