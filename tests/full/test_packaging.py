"""What gets installed: the tree, the Debian package, the man page, completions and the schema."""

import json
import re
import subprocess

import jsonschema
import pytest
from conftest import BUILD, ROOT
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


def test_the_man_page_has_every_command_and_option():
    page = (ROOT / "packaging" / "detcheck.1").read_text().replace("\\-", "-")
    assert len(commands()) == 7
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
    "section", [None, "engine", "generate", "server", "diagnose", "expect", "vary"]
)
def test_the_schema_has_the_keys_that_the_program_has(section, detcheck):
    """A key that is like none of them makes the program list them all."""
    target = {"server": {}} if section == "server" else {"model": "builtin:tiny-llama"}
    strange = {"zzzzzzzzzzzzzzzzzzzzzzzz": 1}
    done = detcheck(target | {"prompts": ["Hi"]} | ({section: strange} if section else strange))
    listed = set(re.split(r", | or ", re.search(r"keys are (.*)\.$", done.err.strip())[1]))
    node = SCHEMA["properties"][section] if section else SCHEMA
    assert set(node["properties"]) == listed
