"""Real servers. `make test-engines` installs them, and runs this in a network namespace."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / os.environ.get("DETCHECK_BUILD", "build")
ENGINES = Path(os.environ.get("DETCHECK_ENGINES", BUILD / "engines")).resolve()
MODELS = ENGINES / "models"
URL = "http://127.0.0.1:8000"

# Each one's model, its arguments, and a page that it has once it is ready.
SERVERS = {
    "vllm": (MODELS / "smollm2", ["--served-model-name", "smollm2"], "/health"),
    "sglang": (MODELS / "smollm2", ["--served-model-name", "smollm2"], "/health"),
    "llama.cpp": (MODELS / "smollm2.gguf", ["--ctx-size", "4096"], "/health"),
    "ollama": (MODELS / "ollama", [], "/api/version"),
    "triton": (MODELS / "triton", [], "/v2/health/ready"),
}
MODELFILE = '''FROM {gguf}
PARAMETER num_thread 1
PARAMETER num_ctx 512
PARAMETER stop <|im_end|>
TEMPLATE """{{{{ range .Messages }}}}<|im_start|>{{{{ .Role }}}}
{{{{ .Content }}}}<|im_end|>
{{{{ end }}}}<|im_start|>assistant
"""
'''


@pytest.fixture(autouse=True, scope="session")
def only_loopback():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.exit("these servers listen on every address; run `make test-engines`", 1)


def command_of(name):
    model, arguments, _ = SERVERS[name]
    if name == "triton":
        (model / "words" / "1").mkdir(parents=True, exist_ok=True)
        shutil.copy(HERE / "triton_model.py", model / "words" / "1" / "model.py")
    return [HERE / "serve.sh", ENGINES, name, model, "8000", *arguments]


def add_model_to_ollama(folder):
    (folder / "Modelfile").write_text(MODELFILE.format(gguf=MODELS / "smollm2.gguf"))
    env = {"OLLAMA_HOST": URL, "OLLAMA_NO_CLOUD": "1", "HOME": str(ENGINES / "home")}
    create = [ENGINES / "ollama" / "bin" / "ollama", "create", "smollm2"]
    subprocess.run(create, cwd=folder, env=env, check=True, capture_output=True)


@contextlib.contextmanager
def running(command, folder, ready="/health"):
    with open(folder / "server.log", "w") as log:
        env = os.environ | {"OLLAMA_NUM_PARALLEL": "4"}
        server = subprocess.Popen(command, stdout=log, stderr=log, env=env, start_new_session=True)
    try:
        while True:
            assert server.poll() is None, (folder / "server.log").read_text()[-3000:]
            with contextlib.suppress(OSError), urllib.request.urlopen(URL + ready, timeout=30):
                break
            time.sleep(0.5)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@pytest.fixture(scope="class", params=SERVERS)
def live(request, tmp_path_factory):
    """The name of a server that somebody else has started."""
    name, folder = request.param, tmp_path_factory.mktemp("server")
    with running(command_of(name), folder, SERVERS[name][2]):
        if name == "ollama":
            add_model_to_ollama(folder)
        yield name


@pytest.fixture
def detcheck(tmp_path):
    """Runs `detcheck run`, and returns its result."""

    def run(url, *arguments):
        command = [BUILD / "detcheck", "run", url, "--out", tmp_path / "out", *arguments]
        status = subprocess.run(command, cwd=tmp_path, timeout=3600).returncode
        result = json.loads((tmp_path / "out" / "result.json").read_text())
        assert result["exit_status"] == status
        return result

    return run
