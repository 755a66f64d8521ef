"""Renders chat templates for detcheck, with the environment that transformers gives them.

It runs as `python3 -c SOURCE FOLDER`, says that it is ready, and then answers each request's
line with a line that has either "text" or "error". An empty FOLDER is a builtin model.
"""

import datetime
import functools
import json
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


def read_template(folder: pathlib.Path, has_tools: bool) -> tuple[str, dict[str, str]]:
    """The template's source, and the special tokens that it may name."""
    config_file, own_file = folder / "tokenizer_config.json", folder / "chat_template.jinja"
    config = json.loads(config_file.read_bytes()) if config_file.exists() else {}
    source = own_file.read_text("utf-8") if own_file.exists() else config.get("chat_template")
    if isinstance(source, list):
        named = {entry["name"]: entry["template"] for entry in source}
        source = named.get("tool_use" if has_tools and "tool_use" in named else "default")
    for_tools = folder / "additional_chat_templates" / "tool_use.jinja"
    if has_tools and for_tools.exists():
        source = for_tools.read_text("utf-8")
    if not source:
        refuse("the checkpoint has no chat template")
    tokens = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token") and isinstance(token, dict | str)
    }
    return source, tokens


@functools.cache
def load(folder: str, has_tools: bool) -> tuple[jinja2.Template, set[str]]:
    """Also the names that the template has in it."""
    source, tokens = read_template(pathlib.Path(folder), has_tools) if folder else (BUILTIN, {})
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = to_json
    environment.globals.update(tokens, raise_exception=refuse, strftime_now=TODAY.strftime)
    names = {node.name for node in environment.parse(source).find_all(jinja2.nodes.Name)}
    return environment.from_string(source), names


def render(request: dict[str, Any]) -> dict[str, Any]:
    given = request.pop("chat_template_kwargs", {}) | request
    template, names = load(sys.argv[1], bool(given.get("tools")))
    text = template.render(
        {"add_generation_prompt": True, "tools": None, "documents": None} | given
    )
    if len(text) > MAX_TEXT:
        refuse("its text is too long")
    return {"text": text, "unused": sorted(given.keys() - names - {"messages"})}


def main() -> None:
    limit, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    if limit == resource.RLIM_INFINITY or limit > MAX_MEMORY:
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, hard_limit))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends even a loop inside the interpreter
    print("{}", flush=True)
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_FOR_ONE)
        try:
            answer = render(json.loads(line))
        except Exception as error:  # a template can raise anything
            answer = {"error": str(error) or type(error).__name__}
        print(json.dumps(answer), flush=True)


main()
