"""What gets installed: the tree, the packages, the man page, completions and the schema."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distributions
from pathlib import Path

import jsonschema
import pytest
from conftest import BUILD, ROOT
from detcheck import TraceError
from detcheck.program import find_program
from ruamel.yaml import YAML

PROGRAM = BUILD / "detcheck"
SCHEMA = json.loads((ROOT / "packaging" / "scenario.schema.json").read_text())


def output(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout


def commands():
    return re.findall(r"^  ([a-z]+) ", output(PROGRAM, "--help"), re.MULTILINE)


def test_the_package_runs_its_starter_in_an_empty_folder(tmp_path):
    output("make", "-s", "deb", f"BUILD={BUILD.relative_to(ROOT)}", cwd=ROOT)
    (package,) = BUILD.glob("detcheck_*.deb")
    assert "libjansson" in output("dpkg-deb", "--field", package, "Depends")
    output("dpkg-deb", "--extract", package, tmp_path / "root")
    path = {"PATH": f"{tmp_path}/root/usr/bin:/usr/bin:/bin"}
    shown = output(
        "sh", "-c", "detcheck init > s.yaml && detcheck run s.yaml", cwd=tmp_path, env=path
    )
    assert "reordering" in shown
    shipped = tmp_path / "root/usr/share/detcheck/scenarios/invariance-neox.yaml"
    assert "matches" in output("detcheck", "run", shipped, cwd=tmp_path, env=path)


def test_uninstall_removes_every_file_that_install_made(tmp_path):
    places = [f"BUILD={BUILD.relative_to(ROOT)}", f"DESTDIR={tmp_path}/a b", "PREFIX=/opt/x"]
    output("make", "-s", "install", *places, cwd=ROOT)
    assert output(tmp_path / "a b/opt/x/bin/detcheck", "--version").startswith("detcheck ")
    header = (tmp_path / "a b/opt/x/include/detcheck_trace.h").read_text()
    assert header == (ROOT / "probes/detcheck_trace.h").read_text()
    output("make", "-s", "uninstall", *places, cwd=ROOT)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


@pytest.mark.parametrize("name", ["detcheck_trace.h", "llama_cpp.c", "python/pyproject.toml"])
def test_the_source_archive_has_the_tracers_where_release_0_1_had_them(name, tmp_path):
    output("make", "-s", "dist", f"BUILD={tmp_path}", cwd=ROOT)
    (archive,) = tmp_path.glob("detcheck-*.tar.gz")
    output("tar", "-xf", archive, "--strip-components=1", cwd=tmp_path)
    assert (tmp_path / "tools/tracers" / name).samefile(tmp_path / "probes" / name)


PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
SYSTEM_ONLY = {"PATH": "/usr/bin:/bin"}


def pip_install(what, folder):
    """Into a new environment, which borrows torch from this one. Returns what was installed."""
    venv.create(folder, symlinks=True)
    output(*PIP, "--python", folder / "bin/python", "install", "--no-deps", what)
    (site,) = folder.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (installed,) = distributions(name="detcheck", path=[str(site)])
    return installed


def modules(installed):
    return {str(file) for file in installed.files if file.suffix in (".py", ".typed")}


def check_module_and_command(folder):
    """The module prefers its own command to one on PATH, and that command works."""
    script = "import detcheck.program as p; print(p.__file__); print(p.find_program())"
    path = {"PATH": f"{BUILD}:/usr/bin:/bin"}
    module, program = output(folder / "bin/python", "-c", script, cwd=folder, env=path).splitlines()
    assert Path(module).is_relative_to(folder)
    assert Path(program).samefile(folder / "bin/detcheck")
    (folder / "s.yaml").write_text(output(program, "init"))
    assert "reordering" in output(program, "run", "s.yaml", cwd=folder, env=SYSTEM_ONLY)


def test_the_wheel_has_the_command_and_the_module_that_also_installs_alone(tmp_path):
    places = [f"BUILD={BUILD.relative_to(ROOT)}", f"VENV={sys.prefix}"]
    output("make", "-s", "wheel", *places, cwd=ROOT)
    version = output(PROGRAM, "--version").split()[1]
    (wheel,) = BUILD.glob(f"detcheck-{version}-py3-none-linux_*.whl")
    whole = pip_install(wheel, tmp_path / "a b")
    check_module_and_command(tmp_path / "a b")

    # From a copy, since setuptools leaves its build folder in the source.
    shutil.copytree(ROOT / "probes", tmp_path / "probes", ignore=shutil.ignore_patterns("build"))
    (tmp_path / "tools").mkdir()
    shutil.copy(ROOT / "tools/tracers", tmp_path / "tools", follow_symlinks=False)
    alone = pip_install(tmp_path / "tools/tracers/python", tmp_path / "alone")
    assert not (tmp_path / "alone/bin/detcheck").exists()
    assert (alone.version, set(alone.requires)) == (whole.version, set(whole.requires))
    source = ROOT / "probes/python"
    expected = {str(path.relative_to(source)) for path in source.glob("detcheck/**/*.py")}
    assert modules(alone) == modules(whole) == expected | {"detcheck/py.typed"}


@pytest.mark.slow
def test_pip_builds_the_repository_from_its_url(tmp_path):
    pip_install(f"git+{ROOT.as_uri()}", tmp_path)
    check_module_and_command(tmp_path)


@pytest.mark.parametrize(
    ("variable", "package"), [("CC", "build-essential"), ("PKG_CONFIG_LIBDIR", "libjansson-dev")]
)
def test_pip_says_what_to_install(variable, package, tmp_path):
    env = os.environ | {"PKG_CONFIG_PATH": "", variable: str(tmp_path / "absent")}
    command = [*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT]
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    assert done.returncode == 1
    assert re.search(f"Cannot build the detcheck .*\n.*apt-get install .*{package}", done.stderr)


def test_the_module_finds_the_program_or_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.delenv("DETCHECK", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(TraceError, match=r"not on PATH.*`pip install \.`"):
        find_program()
    (tmp_path / "detcheck").symlink_to(PROGRAM)
    assert find_program() == tmp_path / "detcheck"

    monkeypatch.chdir(BUILD)
    monkeypatch.setenv("DETCHECK", "./detcheck")
    assert find_program() == PROGRAM
    monkeypatch.setenv("DETCHECK", str(ROOT / "README.md"))
    with pytest.raises(TraceError, match=r"README\.md', which is not a program"):
        find_program()


def test_the_man_page_has_every_command_and_option():
    page = (ROOT / "packaging" / "detcheck.1").read_text().replace("\\-", "-")
    assert len(commands()) == 8
    for command in commands():
        assert f".SS {command}\n" in page
        for option in re.findall(r"--[a-z-]+", output(PROGRAM, command, "--help")):
            assert option in page


@pytest.mark.parametrize(("words", "offered"), [("d", "diff doctor"), ("run --s", "--set --shard")])
def test_bash_completes(words, offered):
    script = f"""source packaging/completion.bash; COMP_WORDS=(detcheck {words})
        COMP_CWORD={len(words.split())}; _detcheck {PROGRAM}; echo "${{COMPREPLY[@]}}" """
    assert output("bash", "-c", script, cwd=ROOT).strip() == offered


def load(text):
    return YAML(typ="safe", pure=True).load(text)


def test_the_schema_takes_every_shipped_scenario_and_refuses_mistakes():
    validator = jsonschema.Draft7Validator(SCHEMA)
    validator.check_schema(SCHEMA)
    texts = [path.read_text() for path in (ROOT / "scenarios").glob("*.yaml")]
    texts += [output(PROGRAM, "init"), output(PROGRAM, "init", "--url", "http://127.0.0.1:1")]
    for scenario in [
        *map(load, texts),
        *(case["scenario"] for case in load((ROOT / "harness/cli/selftest.yaml").read_text())),
    ]:
        validator.validate(scenario)
    good = {"model": "builtin:tiny-llama", "prompts": ["Hi"]}
    for mistake in [
        {"vary": {"bach": [1]}},
        {"engine": {"tp": 0}},
        {"vary": {"numerics": ["tunde"]}},
    ]:
        assert not validator.is_valid(good | mistake)


@pytest.mark.parametrize(
    "section", [None, "engine", "generate", "server", "torch", "diagnose", "expect", "vary"]
)
def test_the_schema_has_the_keys_that_the_program_has(section, detcheck):
    """A key that is like none of them makes the program list them all."""
    target = {section: {}} if section in ("server", "torch") else {"model": "builtin:tiny-llama"}
    strange = {"zzzzzzzzzzzzzzzzzzzzzzzz": 1}
    done = detcheck(target | {"prompts": ["Hi"]} | ({section: strange} if section else strange))
    listed = set(re.split(r", | or ", re.search(r"keys are (.*)\.$", done.err.strip())[1]))
    node = SCHEMA["properties"][section] if section else SCHEMA
    assert set(node["properties"]) == listed
