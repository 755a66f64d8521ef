"""Chat messages become the ids that transformers makes of them."""

import json
import shutil

import pytest
import transformers
from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = [
    [{"role": "user", "content": "什么是深度学习?"}],
    [
        {"role": "system", "content": "Be <brief>."},
        {"role": "user", "content": " Hi\n"},
        {"role": "assistant", "content": "<think>hm</think>Hello"},
        {"role": "user", "content": "42"},
    ],
]
DEMANDING = """{% set state = namespace(n=0) %}
{{ bos_token }}
  {% for m in messages[::-1] %}
    {% if m.role == 'system' %}{% continue %}{% endif %}
    {% set state.n = state.n + 1 %}
{% generation %}{{ m.content.split('</think>')[-1].strip() }}{% endgeneration %}
{{ m | tojson }}{{ eos_token if loop.last }}
  {% endfor %}
{% if add_generation_prompt and not tools %}{{ state.n }}{% endif %}
"""


@pytest.fixture
def folder(tmp_path):
    files = ["config.json", "tokenizer*", "model.safetensors"]
    source = snapshot_download(MODEL, allow_patterns=files)
    return shutil.copytree(source, tmp_path / "model")


def run_chats(detcheck, model):
    prompts = [{"messages": chat} for chat in CHATS]
    return detcheck({"model": str(model), "prompts": prompts, "generate": {"max_tokens": 24}})


def assert_agreement(detcheck, model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    for chat, request in zip(CHATS, run_chats(detcheck, model).requests, strict=True):
        expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert request["prompt_ids"] == expected
        assert request["text"] == tokenizer.decode(request["output_ids"])


def test_the_published_template(detcheck):
    assert_agreement(detcheck, MODEL)


def test_a_demanding_template_in_its_own_file(detcheck, folder):
    (folder / "chat_template.jinja").write_text(DEMANDING)
    assert_agreement(detcheck, folder)


@pytest.mark.parametrize("target", ["model", pytest.param("torch", marks=pytest.mark.slow)])
def test_tools_and_arguments_reach_the_template(target, detcheck, folder, tmp_path):
    source = "{{ tools | tojson }}{{ messages[0].content }}{{ 'think' if enable_thinking }}"
    (folder / "chat_template.jinja").write_text(source)
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"z": 1.5, "a": "1"}}}]
    row = {"messages": CHATS[0], "tools": tools, "chat_template_kwargs": {"enable_thinking": True}}
    (tmp_path / "p.jsonl").write_text(json.dumps(row))
    model = {"model": str(folder)}
    scenario = {"prompts": {"file": "p.jsonl"}, "generate": {"max_tokens": 2}}
    done = detcheck(scenario | (model if target == "model" else {"torch": model}))
    expected = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        CHATS[0], tools=tools, enable_thinking=True
    )
    assert done.requests[0]["prompt_ids"] == expected["input_ids"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
        (None, "the checkpoint has no chat template"),
    ],
)
def test_a_template_that_fails(template, message, detcheck, folder):
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    done = run_chats(detcheck, folder)
    assert done.status == 2
    assert message in done.err
