"""Each kind of report, and the index, as a reader meets them in Chromium."""

import json
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from conftest import BUILD, ROOT
from markdown_it import MarkdownIt
from playwright.sync_api import expect, sync_playwright

DESKTOP = {"width": 1280, "height": 720}
PHONE = {"width": 360, "height": 740}
HOSTILE = '</script></pre><img src=x onerror="alert(1)">[a](//b) **c** | `d` {{>head.html}}'
TINY = {"model": "builtin:tiny-llama", "prompts": ["Hello"], "generate": {"max_tokens": 8}}
SERVER = ["python3", "-B", f"{ROOT}/tests/mock/server.py", "${port}", "--api", "vllm"]
PROGRAM = ["python3", "-B", f"{ROOT}/tests/mock/command.py", "${in}", "${out}", "${batch}"]

# What the first screen of each kind must say.
KINDS = {
    "engine": ["as expected", "diverged", "2 K-splits added in bf16", "pin=[matmul,attention]"],
    "bug": ["bug in both", "layers.0.router_weights"],
    "passing": ["passed", "identical", "What was covered"],
    "server": ["failed", "1 of 1 answer changed"],
    "command": ["failed", "batch=4"],
    "traces": ["failed", "differs from"],
    "results": ["failed", "numerics was invariant and is now tuned"],
    "golden": ["failed", "MISMATCH"],
    "mismatch": ["failed", "a constant bias of -0.35", "output token 0 of row 1"],
    "error": ["the check could not be made"],
    "hostile": [HOSTILE],
    "huge": ["2 K-splits added in bf16"],
}
PAGES = [f"{kind}/report.html" for kind in KINDS] + ["site/index.html"]


def everywhere(value, text):
    """A result with `text` added to all of its strings."""
    if isinstance(value, dict):
        return {k: v if k == "dtype" else everywhere(v, text) for k, v in value.items()}
    if isinstance(value, list):
        return [everywhere(item, text) for item in value]
    return value + text if isinstance(value, str) else value


def enlarged(result):
    """80 layers by 8,192 positions, in stripes."""
    row = [10.0 ** -(1 + i // 126 * 7 % 5) for i in range(2 * 8192)]
    growth = {
        "positions": list(range(8192)),
        "by_layer": [0.001 * layer for layer in range(80)],
        "cells": [row[99 * layer :][:8192] for layer in range(80)],
    }
    return result | {"findings": [result["findings"][0] | {"growth": growth, "layer": 40}]}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")

    def detcheck(status, *arguments):
        done = subprocess.run(
            [BUILD / "detcheck", *arguments], cwd=folder, capture_output=True, text=True, timeout=99
        )
        assert done.returncode == status, done.stdout + done.stderr

    def write(name, content):
        (folder / name).write_text(json.dumps(content))
        return name

    def run(status, name, scenario, *arguments):
        detcheck(status, "run", write(f"{name}.yaml", scenario), "--out", name, *arguments)

    on_cpu = ["--set", "engine.backend=cpu"]
    tuned = ["--set", "engine.numerics=tuned", "--set", "engine.matmul=own"]
    plain = TINY | {"engine": {"dtype": "bf16", "backend": "cpu"}, "vary": {"restarts": 2}}
    quick = {"prompts": ["Hello"], "generate": {"max_tokens": 4}, "diagnose": False}
    server = {"url": "http://127.0.0.1:${port}/v1", "api": "vllm", "model": "m"}
    server["start"] = [*SERVER, "--cache-drifts", "--drift", "0.5"]
    detcheck(0, "run", ROOT / "scenarios/batch-size.yaml", "--out", "engine", *on_cpu)
    detcheck(0, "run", ROOT / "scenarios/moe-repeat.yaml", "--out", "bug", *on_cpu)
    run(0, "passing", plain | {"golden": "g.json"}, "--update-golden")
    run(1, "golden", plain | {"golden": "g.json"}, *tuned)
    run(1, "server", quick | {"server": server, "vary": {"history": ["cold", "warm"]}})
    run(1, "command", quick | {"command": [*PROGRAM, "traces"], "vary": {"batch": [1, 4]}})
    run(2, "error", quick | {"command": ["false", "${in}", "${out}"], "vary": {"restarts": 2}})
    detcheck(0, "trace", "passing.yaml", "--out", "a")
    detcheck(0, "trace", "passing.yaml", "--out", "b", *tuned)
    detcheck(1, "diff", "a", "b", "--model", TINY["model"], "--out", "traces")
    detcheck(1, "diff", "passing", "golden", "--out", "results")
    logprobs = [-(i % 7) / 2 for i in range(64)]
    rollout = {"logprobs": logprobs, "trainer_logprobs": [-0.5] + [x - 0.35 for x in logprobs[1:]]}
    rollout["pieces"] = [HOSTILE] * len(logprobs)
    detcheck(1, "mismatch", write("rollouts.jsonl", rollout), "--out", "mismatch")

    engine = json.loads((folder / "engine/result.json").read_text())
    hostile = everywhere(engine, HOSTILE + "\x1b[2J\u202e\0")
    detcheck(0, "report", write("hostile.json", hostile), "--out", "hostile")
    detcheck(0, "report", write("huge.json", enlarged(engine)), "--out", "huge")
    nights = []
    for day, (status, driver) in enumerate([(0, "550"), (0, "550"), (1, "560"), (1, "560")], 1):
        night = {"scenario": "nightly", "started": f"2026-03-0{day}T02:00:00Z"}
        night |= {"exit_status": status, "environment": {"driver": driver}}
        nights.append(write(f"night-{day}.json", engine | night))
    detcheck(2, "report", "engine", "passing", "error", "hostile", *nights, "--out", "site")
    return folder


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    assert program, "tools/packages.sh install browser"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser, reports):
    """Opens a page, which must log nothing, and ask for nothing but pages of the reports."""

    @contextmanager
    def opened(path, **options):
        page = browser.new_page(**{"viewport": DESKTOP, "offline": True} | options)
        trouble, requests = [], []
        for event in "console", "pageerror", "dialog":
            page.on(event, lambda happening: trouble.append(str(happening)))
        page.on("request", lambda request: requests.append(request))
        page.goto((reports / path).as_uri())
        yield page
        assert trouble == []
        for request in requests:
            assert request.is_navigation_request() and request.url.startswith(reports.as_uri())
        page.close()

    return opened


def tab_to(page, selector):
    for _ in range(30):
        page.keyboard.press("Tab")
        if page.locator(f"{selector}:focus").count():
            return
    pytest.fail(f"the Tab key does not reach {selector}")


def background(page):
    return page.evaluate("getComputedStyle(document.body).backgroundColor")


@pytest.mark.parametrize("path", PAGES)
def test_a_page_is_quiet_says_its_verdict_first_and_fits_a_phone(visit, path):
    with visit(path) as page:
        for words in KINDS.get(path.split("/")[0], ["could not be checked"]):
            expect(page.get_by_text(words).first).to_be_in_viewport(ratio=1)
        assert page.locator("img, script:not(head script)").count() == 0
        page.set_viewport_size(PHONE)
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_a_passing_page_is_short(visit):
    with visit("passing/report.html") as page:
        assert page.evaluate("document.documentElement.scrollHeight") < 1.5 * DESKTOP["height"]


@pytest.mark.parametrize("path", ["engine/report.html", "site/index.html"])
def test_the_theme_follows_the_system_until_it_is_toggled(visit, path):
    with visit(path, color_scheme="dark") as page:
        dark = background(page)
        expect(page.locator("#theme")).to_have_attribute("aria-pressed", "true")
        tab_to(page, "#theme")
        page.keyboard.press("Enter")
        assert background(page) != dark
        expect(page.locator("#theme")).to_have_attribute("aria-pressed", "false")
        page.keyboard.press("Space")
        assert background(page) == dark


def test_the_controls_work_by_keyboard(visit, reports):
    result = json.loads((reports / "engine/result.json").read_text())
    growth = result["findings"][0]["growth"]
    with visit("engine/report.html") as page:
        tab_to(page, ".map")
        expect(page.locator("output")).to_contain_text("Layer 0, position 0:")
        for key in "ArrowDown", "ArrowRight", "ArrowRight":
            page.keyboard.press(key)
        place = f"Layer 1, position {growth['positions'][2]}"
        expect(page.locator("output")).to_have_text(
            f"{place}: relative error {growth['cells'][1][2]:.2g}"
        )
        page.keyboard.press("End")
        expect(page.locator("output")).to_contain_text(f"position {growth['positions'][-1]}:")
        tab_to(page, ".copy")
        page.keyboard.press("Enter")
        assert page.evaluate("getSelection().toString()").strip() == result["command"]


def test_the_pictures_show_the_result_without_javascript(visit, reports):
    finding = json.loads((reports / "engine/result.json").read_text())["findings"][0]
    with visit("engine/report.html", java_script_enabled=False) as page:
        assert page.locator("button:visible").count() == 0
        expect(page.locator(".runs td:nth-child(3) .chip")).to_have_text(["A", "B", "C"])
        expect(page.locator("pre mark")).to_have_text(finding["token"]["texts"])
        expect(page.locator(".origin")).to_be_visible()
        expect(page.locator(".search .edge b")).to_have_text(str(finding["threshold"]["bad"]))
        bits = [int(each, 16) for each in finding["elements"]["first"][0]["bits"]]
        row, digits = page.locator(".bits tbody tr").first, f"{bits[0]:016b}"
        expect(row.locator(".field")).to_have_text([digits[0], digits[1:9], digits[9:]])
        expect(row.locator("mark")).to_have_count((bits[0] ^ bits[1]).bit_count())
        for link in page.locator("a").all():
            assert (reports / "engine" / link.get_attribute("href")).is_file()
        tab_to(page, "details:last-of-type:not(.finding) > summary")
        page.keyboard.press("Enter")
        expect(page.get_by_text("builtin:tiny-llama", exact=True)).to_be_visible()


def test_flaky_outputs_are_grouped(visit, reports):
    flaky = json.loads((reports / "bug/result.json").read_text())["findings"][0]["flaky"]
    with visit("bug/report.html") as page:
        groups = page.get_by_label("Groups of equal hashes").locator(".hash")
        expect(groups).to_have_text([group["logits_sha256"][:8] for group in flaky["groups"]])


@pytest.mark.parametrize("has_script", [True, False])
def test_the_index_says_what_changed_and_leads_to_the_reports(visit, has_script):
    with visit("site/index.html", java_script_enabled=has_script) as page:
        nightly = page.locator("article", has_text="nightly").locator("> dl")
        expect(nightly).to_contain_text("2026-03-03 02:00; it passed on 2026-03-02 02:00")
        expect(nightly).to_contain_text("driver was 550 and is now 560")
        tab_to(page, "a[href^=nightly]")
        page.keyboard.press("Enter")
        expect(page).to_have_title("nightly: diverged, failed · detcheck")


@pytest.mark.parametrize("path", ["hostile/summary.md", "site/summary.md"])
def test_hostile_text_is_text_to_a_markdown_parser(reports, path):
    blocks = MarkdownIt("commonmark").enable("table").parse((reports / path).read_text())
    spans = [span for block in blocks for span in block.children or []]
    assert {span.type for span in spans} <= {"text", "strong_open", "strong_close"}
    assert not any(block.type == "html_block" for block in blocks)
    assert any(HOSTILE in span.content for span in spans)
