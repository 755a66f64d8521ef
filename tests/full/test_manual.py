"""The manual's links lead somewhere, and its commands print what its pages show.

A `console` block is a session: `$ COMMAND`, and then some of the lines that it prints, in order,
where `...` marks a cut. A block after a line that ends in "`NAME`:" is saved as that file first.

The pages show real models, which take minutes. Here a tiny model stands in for SmolLM2, and the
mock for llama-server. So the words must match, but not the values: see VALUE.
"""

import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from conftest import BUILD, ROOT

PAGES = [ROOT / "README.md", ROOT / "reports/README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:`([\w.]+)`:\n\n)?^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOCK = f"""#!/bin/sh
# Called as: llama-server -m FILE --port PORT [FLAG]...
shift 3
case "$*" in *--ubatch-size*) ;; *) set -- "$@" --batch-drifts-from 2 --cache-drifts ;; esac
exec {sys.executable} -B {ROOT}/tests/mock/server.py "$@" --api llama.cpp --token-seconds 0.005
"""

# What depends on the model or the machine: a quoted token, a tensor, a module or an op, a list of
# pins, a dtype, a number.
VALUE = re.compile(
    r"""
    "[^"]*" | (?:model|layers|aten)\.[\w.]+ | \[[a-z".,_ ]+\] | \b(?:bf|fp)\d\d\b
    | -?\b\d[\d.]*(?:e-?\d+)?
    """,
    re.VERBOSE,
)

# After these, the words depend on the model too: whether a token changes, and which plans it has.
WORDED_BY_MODEL = re.compile(r"^ +(tokens|cause +the matmul went from) .*")


def prose_of(page):
    return BLOCK.sub("", page.read_text())


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert listed == {page.name for page in (ROOT / "docs").glob("*.md")}


def test_the_pages_that_the_code_names_exist():
    folders = ["audit", "base", "engine", "graph", "harness", "kernels", "probes", "tools"]
    sources = [p for f in folders for p in (ROOT / f).rglob("*") if p.suffix in (".c", ".h", ".py")]
    named = {name for p in sources for name in re.findall(r"docs/[\w-]+\.md", p.read_text())}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_messages_that_troubleshooting_quotes_exist():
    sources = [*(ROOT / "harness").rglob("*.c"), *(ROOT / "probes/python").rglob("*.py")]
    strings = re.sub(r'"\s+"', "", " ".join(path.read_text() for path in sources))
    rows = re.findall(r"^\| (.*?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    quotes = re.findall(r"`(.*?)`", " ".join(rows))
    assert quotes
    assert [quote for quote in quotes if quote not in strings] == []


def pattern_of(line, is_exact):
    def spell(words):
        return r"\s+".join(map(re.escape, re.split(r"\s+", words)))

    cuts = [[piece] if is_exact else VALUE.split(piece) for piece in line.strip().split("...")]
    return ".*".join(r"(?:\S+|\".*\"|\[.*\])".join(map(spell, words)) for words in cuts)


def assert_shows(printed, shown, is_exact):
    lines = iter(printed.splitlines())
    for line in shown.splitlines():
        if not is_exact:
            line = WORDED_BY_MODEL.sub(r"\1 ...", line)
        if line.strip(" ."):
            pattern = pattern_of(line, is_exact)
            assert any(re.fullmatch(pattern, p.strip()) for p in lines), f"{line}\nin:\n{printed}"


@pytest.mark.parametrize("shown", ["1 of 2 agree", "done\n1 of 2 differ", "1 of 2"])
def test_other_words_another_order_or_an_unmarked_cut_do_not_match(shown):
    printed = "3 of 4 differ\nin detail\ndone"
    assert_shows(printed, "1 of 2 differ\n...\nd...", is_exact=False)
    with pytest.raises(AssertionError):
        assert_shows(printed, shown, is_exact=False)


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    import tiny
    import torch
    import transformers

    folder = tmp_path_factory.mktemp("model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(1)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), **tiny.LLAMA)
    tiny.randomise(transformers.LlamaForCausalLM(config)).save_pretrained(folder)
    return folder


@pytest.fixture
def home(tmp_path, tiny_model, monkeypatch):
    """A folder in which the pages' commands work as they are written."""
    (tmp_path / MODEL).parent.mkdir()
    (tmp_path / MODEL).symlink_to(tiny_model)
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    (tmp_path / "llama-server").write_text(MOCK)
    (tmp_path / "llama-server").chmod(0o755)
    folders = [tmp_path, BUILD, Path(sys.executable).parent, os.environ["PATH"]]
    monkeypatch.setenv("PATH", ":".join(map(str, folders)))
    monkeypatch.setenv("DETCHECK_PYTHON", sys.executable)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "probes/python"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def start_server(command, request):
    server = subprocess.Popen(f"exec {command} --ready ready", shell=True)
    request.addfinalizer(lambda: (server.kill(), server.wait()))
    while not Path("ready").exists():
        assert server.poll() is None
        time.sleep(0.01)
    return server


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] if page.parent == ROOT else [])
        for page in PAGES
        if "```console" in page.read_text()
    ],
)
def test_the_commands_print_what_the_page_shows(page, home, request):
    port, server = free_port(), None
    for name, language, block in BLOCK.findall(page.read_text().replace("8080", str(port))):
        if language != "console":
            if name:
                (home / name).write_text(block)
            continue
        for command, shown in re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
            if command.endswith("&"):
                server = start_server(command.rstrip("&"), request)
            elif command == "kill %1":
                server.kill()
                server.wait()
            else:
                done = subprocess.run(command, shell=True, capture_output=True, text=True)
                assert done.returncode in (0, 1) and shown, done.stdout + done.stderr
                uses_no_model = not re.search(r"detcheck run|\.py", command)
                assert_shows(done.stdout, shown, is_exact=uses_no_model)


def test_the_demo_shows_rounding_its_fix_and_a_bug(tmp_path):
    (tmp_path / "scenarios").symlink_to(ROOT / "scenarios")
    command = [ROOT / "tools/demo.sh", BUILD / "detcheck"]
    printed = subprocess.run(
        command, cwd=tmp_path, check=True, capture_output=True, text=True
    ).stdout
    shown = """diverged: ...
        class reordering: ...
        fix --set 'engine.pin=[matmul,attention]', ...
        identical: ...
        diverged: ...
        class bug ..."""
    assert_shows(printed, shown, is_exact=True)
    assert (tmp_path / "reports/demo/report.html").exists()
