"""lmdeploy needs a GPU, so its own classes judge what we send it, and what our mock replies."""

import subprocess
import sys

from conftest import ENGINES, HERE, URL

# It loads the one file, since the package imports torch. pydantic drops unknown fields silently.
JUDGE = """
import json, pathlib, runpy, site, sys

path = pathlib.Path(site.getsitepackages()[0], "lmdeploy/serve/openai/protocol.py")
protocol = runpy.run_path(path)
CLASSES = {
    "/generate": ("GenerateReqInput", "GenerateReqOutput"),
    "/v1/chat/completions": ("ChatCompletionRequest", "ChatCompletionResponse"),
}
for line in map(json.loads, sys.stdin):
    for name, given in zip(CLASSES[line["path"]], (line["body"], line["reply"])):
        protocol[name].model_rebuild(_types_namespace=protocol)
        kept = protocol[name](**given).model_dump(mode="json", exclude_unset=True)
        assert kept == given, (kept, given)
        print(name)
"""


def test_requests_and_replies_fit_lmdeploys_classes(detcheck, tmp_path):
    mock = [sys.executable, "-B", HERE.parent / "mock" / "server.py", "8000", "--api", "lmdeploy"]
    settings = [
        "prompts=[Hi, {ids: [1, 2]}, {messages: [{role: user, content: Hi}]}]",
        "vary={repeats: 2}",
        "each={generate.temperature: [0, 0.7]}",
    ]
    sets = [word for setting in settings for word in ("--set", setting)]
    assert detcheck(URL, *sets, "--", *mock, "--log", "log")["verdict"] == "identical"
    with open(tmp_path / "log") as log:
        judge = [ENGINES / "lmdeploy" / "bin" / "python", "-c", JUDGE]
        done = subprocess.run(judge, stdin=log, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(set(done.stdout.split())) == 4
