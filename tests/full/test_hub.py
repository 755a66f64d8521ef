"""Downloads, against a stand-in hub and CDN on the loopback interface."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import llama_cpp
import pytest
import tiny
from conftest import BUILD
from gguf_file import write_gguf

COMMIT = "c0ffee" + "0" * 34
SCENARIO = {"model": "org/tiny", "prompts": [{"ids": [1, 2]}], "generate": {"max_tokens": 2}}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, headers):
        self.send_response(status)
        for name, value in ({"Content-Length": 0} | headers).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()

    def do_HEAD(self):
        hub, name = self.server.hub, re.sub(r"^/cdn/|.*/resolve/[^/]*/", "", self.path)
        at_cdn = self.path.startswith("/cdn/")
        hub.log.append((self.command, self.path, dict(self.headers)))
        if hub.refusal:
            return self.answer(*hub.refusal)
        if self.path.startswith("/org/renamed/"):
            return self.answer(307, {"Location": self.path.replace("renamed", "tiny")})
        if self.path == "/api/models/org/tiny/revision/main":
            listing = json.dumps({"siblings": [{"rfilename": name} for name in hub.files]})
            self.answer(200, {"Content-Length": len(listing)})
            return self.wfile.write(listing.encode())
        if name not in hub.files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        data = hub.files[name]
        if name.endswith((".safetensors", ".gguf")) and not at_cdn:
            etag = hashlib.sha256(data).hexdigest()
            linked = {"X-Linked-Etag": f'"{etag}"', "X-Linked-Size": len(data), "ETag": '"cdn"'}
            location = {"Location": f"{hub.cdn}/cdn/{name}", "X-Repo-Commit": COMMIT}
            return self.answer(302, linked | location)
        etag = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
        wanted = self.headers.get("Range") if hub.honours_range else None
        body = data[int(wanted[6:-1]) :] if wanted else data
        headers = {"ETag": f'W/"{etag}"', "X-Repo-Commit": COMMIT, "Content-Length": len(body)}
        if self.command == "HEAD" and not hub.tells_size:
            headers["Content-Length"] = None
        self.answer(206 if wanted else 200, headers)
        if self.command == "GET":
            self.wfile.write(hub.damage(body) if at_cdn else body)

    do_GET = do_HEAD


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.save(folder, "llama", tiny.LLAMA, max_shard_size="500KB")
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def hub(files, tmp_path):
    servers = [ThreadingHTTPServer((host, 0), Handler) for host in ("127.0.0.1", "127.0.0.2")]
    url, cdn = ("http://{}:{}".format(*server.server_address) for server in servers)
    env = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    env |= {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path / "home"), "HF_TOKEN": "sesame"}
    hub = SimpleNamespace(files=files, cdn=cdn, env=env, log=[], refusal=None, honours_range=True)
    hub.damage, hub.tells_size = lambda body: body, True
    hub.cache = tmp_path / "home" / "hub" / "models--org--tiny"
    for server in servers:
        server.hub = hub
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield hub
    for server in servers:
        server.shutdown()
        server.server_close()


def assert_whole(hub):
    snapshot = hub.cache / "snapshots" / COMMIT
    assert {path.name: path.read_bytes() for path in snapshot.iterdir()} == hub.files
    assert not list(hub.cache.glob("blobs/*.incomplete"))


def test_the_cache_is_the_standard_one_and_is_reused(hub, detcheck):
    assert detcheck(SCENARIO, env=hub.env).requests
    assert_whole(hub)
    for _, path, headers in hub.log:
        assert headers.get("Authorization") == (None if "/cdn/" in path else "Bearer sesame")

    offline = hub.env | {"HF_HUB_OFFLINE": "1"}
    load = "import transformers; transformers.AutoModel.from_pretrained('org/tiny')"
    subprocess.run([sys.executable, "-c", load], env=offline, check=True)
    hub.log.clear()
    assert detcheck(SCENARIO, env=offline).requests
    assert hub.log == []
    assert detcheck(SCENARIO, env=hub.env).requests
    assert [method for method, _, _ in hub.log] == ["HEAD"]

    hub.refusal = (503, {})
    assert "is the cached commit c0ffee" in detcheck(SCENARIO, env=hub.env).result["notes"][0]


@pytest.mark.parametrize("honours_range", [True, False])
def test_a_download_that_was_cut_short_is_continued(honours_range, hub, detcheck):
    hub.damage = lambda body: body[:1000]
    cut = detcheck(SCENARIO, env=hub.env)
    assert cut.status == 2
    assert "the download failed 4 times" in cut.err
    assert [path.stat().st_size for path in hub.cache.glob("blobs/*.incomplete")] == [4000]
    assert not (hub.cache / "refs").exists()

    hub.damage, hub.honours_range = lambda body: body, honours_range
    hub.log.clear()
    assert detcheck(SCENARIO, env=hub.env).requests
    assert any(headers.get("Range") == "bytes=4000-" for _, _, headers in hub.log)
    assert_whole(hub)


def test_a_corrupt_download_never_enters_the_cache(hub, detcheck):
    hub.damage = lambda body: body[:-1] + bytes([body[-1] ^ 1])
    done = detcheck(SCENARIO, env=hub.env)
    assert done.status == 2
    assert "its checksum is" in done.err
    assert not list(hub.cache.glob("snapshots/*/*.safetensors"))


def test_a_mirror_need_not_tell_a_files_size(hub, detcheck):
    hub.tells_size = False
    assert detcheck(SCENARIO, env=hub.env).requests
    assert_whole(hub)


def test_checks_at_once_download_each_file_once(hub, tmp_path):
    scenario = tmp_path / "s.yaml"
    scenario.write_text(json.dumps(SCENARIO | {"vary": {"repeats": 2}}))
    command = [BUILD / "detcheck", "run", scenario, "--out", tmp_path / "out"]
    checks = [subprocess.Popen(command, env=hub.env, stdout=subprocess.DEVNULL) for _ in range(4)]
    assert [check.wait() for check in checks] == [0] * 4
    assert_whole(hub)
    fetched = [path for method, path, _ in hub.log if method == "GET"]
    assert len(fetched) == len(set(fetched))


@pytest.mark.parametrize("name", ["../../escaped.safetensors", "/escaped.safetensors"])
def test_an_index_cannot_name_a_file_outside_the_cache(name, hub, detcheck):
    index = json.dumps({"weight_map": {"a": name}}).encode()
    hub.files = hub.files | {"model.safetensors.index.json": index}
    done = detcheck(SCENARIO, env=hub.env)
    assert done.status == 2
    assert "must be in a .safetensors file of the same folder" in done.err
    assert not any("escaped" in path for _, path, _ in hub.log)


def test_a_commit_cannot_lead_outside_the_cache(hub, detcheck):
    hub.refusal = (200, {"X-Repo-Commit": "../" * 13 + "x"})
    assert "does not answer like a Hugging Face hub" in detcheck(SCENARIO, env=hub.env).err


def test_a_renamed_repository_and_a_revision(hub, detcheck):
    assert detcheck(SCENARIO | {"model": "org/renamed@refs/pr/1"}, env=hub.env).requests
    assert hub.log[0][1] == "/org/renamed/resolve/refs%2Fpr%2F1/config.json"


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (401, "", "the hub has no model org/tiny, or it is private"),
        (403, "GatedRepo", "org/tiny is gated"),
        (404, "RevisionNotFound", "org/tiny has no revision 'main'"),
        (200, "", "does not answer like a Hugging Face hub"),
    ],
)
def test_a_refusal_is_explained(status, code, message, hub, detcheck):
    hub.refusal = (status, {"X-Error-Code": code})
    done = detcheck(SCENARIO, env=hub.env)
    assert done.status == 2
    assert message in done.err
    assert "sesame" not in done.err


@pytest.fixture(scope="module")
def gguf_files(tmp_path_factory):
    """One model as a single file and in three, among files that must not be taken for it."""
    folder = tmp_path_factory.mktemp("gguf")
    whole = write_gguf(tiny.save(folder / "source", "llama", tiny.LLAMA), folder / "m-f16.gguf")
    (folder / "F32").mkdir()
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", "8", whole, folder / "F32/m-F32")
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.gguf")}
    assert len(files) == 4
    return files | dict.fromkeys(
        ["mmproj-f16.gguf", "m-bf16.gguf", "a-Q8_0.gguf", "b.Q8_0.gguf"], b""
    )


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("org/tiny/m-f16.gguf", "m-f16"),
        ("org/tiny:F16", "m-f16"),
        ("org/tiny/F32/m-F32-00001-of-00003.gguf@main", "F32/"),
        ("org/tiny:f32@main", "F32/"),
    ],
)
def test_a_gguf_model_is_fetched_by_path_or_by_tag(name, prefix, gguf_files, hub, detcheck):
    hub.files, scenario = gguf_files, SCENARIO | {"model": name}
    done = detcheck(scenario, env=hub.env)
    assert done.requests
    wanted = {path: gguf_files[path] for path in sorted(gguf_files) if path.startswith(prefix)}
    snapshot = hub.cache / "snapshots" / COMMIT
    fetched = {str(p.relative_to(snapshot)): p.read_bytes() for p in snapshot.rglob("*.gguf")}
    assert fetched == wanted
    assert done.result["model"]["sha256"] == hashlib.sha256(b"".join(wanted.values())).hexdigest()

    hub.log.clear()
    assert detcheck(scenario, env=hub.env | {"HF_HUB_OFFLINE": "1"}).requests
    assert hub.log == []
    hub.refusal = (503, {})
    assert "is the cached commit c0ffee" in detcheck(scenario, env=hub.env).result["notes"][0]


@pytest.mark.parametrize(
    ("name", "refusal", "message"),
    [
        ("org/tiny", None, "org/tiny has no config.json; of a repository of GGUF files, name one"),
        ("org/tiny:Q4_0", None, "has no GGUF file for Q4_0; it has m-f16.gguf, F32/m-F32-00001-of"),
        ("org/tiny:Q8_0", None, "name one as org/tiny/FILE: a-Q8_0.gguf, b.Q8_0.gguf"),
        (
            "org/tiny/x.gguf",
            None,
            "org/tiny/x.gguf is not a local file, and org/tiny has no x.gguf",
        ),
        ("org/tiny/../x.gguf", None, "there is no file"),
        ("org/x.gguf", None, "there is no file"),
        ("org/tiny:F16", (401, {}), "the hub has no model org/tiny"),
        ("org/tiny:F16", (503, {}), "cannot reach"),
        ("org/tiny:F16", (200, {}), "does not list files like a Hugging Face hub"),
    ],
)
def test_a_gguf_model_that_is_not_there(name, refusal, message, gguf_files, hub, detcheck):
    hub.files, hub.refusal = gguf_files, refusal
    done = detcheck(SCENARIO | {"model": name}, env=hub.env)
    assert done.status == 2
    assert message in done.err
