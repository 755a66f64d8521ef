"""Renders chat templates for detcheck, with the environment that transformers gives them.

It runs as `python3 -c SOURCE` and says that it is ready. The first line that it reads has the
checkpoint's "folder", or its tokenizer's "config", or neither for a builtin model. It answers each
further line, a request, with a line that has either "text" or "error".
"""

import datetime
import functools
import json
import os
import pathlib
import resource
import signal
import sys
from typing import Any, NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

BUILTIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
CPU_SECONDS_FOR_ONE = 5
MAX_MEMORY = 2 << 30
MAX_TEXT = 1 << 26
# A prompt that held the real date would leave its golden every night.
TODAY = datetime.datetime(2025, 1, 1)


class Generation(jinja2.ext.Extension):
    """{% generation %} marks text for training, and leaves it as it is."""

    tags = {"generation"}  # noqa: RUF012 (the base class has it so)

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def read_config(folder: pathlib.Path, has_tools: bool) -> dict[str, Any]:
    """A template in a file of its own goes before those of tokenizer_config.json."""
    config_file = folder / "tokenizer_config.json"
    config: dict[str, Any] = json.loads(config_file.read_bytes()) if config_file.exists() else {}
    for name in ["chat_template.jinja"] + has_tools * ["additional_chat_templates/tool_use.jinja"]:
        if (folder / name).exists():
            config["chat_template"] = (folder / name).read_text("utf-8")
    return config


def read_template(config: dict[str, Any], has_tools: bool) -> tuple[str, dict[str, str]]:
    """The template's source, and the special tokens that it may name."""
    source = config.get("chat_template")
    if isinstance(source, list):
        named = {entry["name"]: entry["template"] for entry in source}
        source = named.get("tool_use" if has_tools and "tool_use" in named else "default")
    if not source:
        refuse("the checkpoint has no chat template")
    tokens = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token") and isinstance(token, dict | str)
    }
    return source, tokens


@functools.cache
def load(first_line: bytes, has_tools: bool) -> tuple[jinja2.Template, set[str], str]:
    """Also the names that the template has in it, and what its text must start with."""
    where = json.loads(first_line)
    config = where.get("config", {"chat_template": BUILTIN})
    if "folder" in where:
        config = read_config(pathlib.Path(os.fsdecode(bytes(where["folder"]))), has_tools)
    source, tokens = read_template(config, has_tools)
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = to_json
    environment.globals.update(tokens, raise_exception=refuse, strftime_now=TODAY.strftime)
    names = {node.name for node in environment.parse(source).find_all(jinja2.nodes.Name)}
    start = tokens.get("bos_token", "") if config.get("starts_with_bos") else ""
    return environment.from_string(source), names, start


def render(first_line: bytes, request: dict[str, Any]) -> dict[str, Any]:
    given = request.pop("chat_template_kwargs", {}) | request
    template, names, start = load(first_line, bool(given.get("tools")))
    text = template.render(
        {"add_generation_prompt": True, "tools": None, "documents": None} | given
    )
    if len(text) > MAX_TEXT:
        refuse("its text is too long")
    text = start + text.removeprefix(start)
    return {"text": text, "unused": sorted(given.keys() - names - {"messages"})}


def main() -> None:
    limit, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    if limit == resource.RLIM_INFINITY or limit > MAX_MEMORY:
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, hard_limit))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends even a loop inside the interpreter
    print("{}", flush=True)
    first_line = sys.stdin.buffer.readline()
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_FOR_ONE)
        try:
            answer = render(first_line, json.loads(line))
        except Exception as error:  # a template can raise anything
            answer = {"error": str(error) or type(error).__name__}
        print(json.dumps(answer), flush=True)


main()
