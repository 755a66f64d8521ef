"""Records what a real server answers to detcheck, and plays it back without that server."""

import contextlib
import json
import re
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

FOLDER = Path(__file__).resolve().parent / "tapes"

# Both routes, cold and warm, one request at a time. The text is longer than a cache's block.
TEXT = "Count on: " + ", ".join(map(str, range(40))) + ","
PROMPTS = [TEXT, {"messages": [{"role": "user", "content": "Name ten fruits"}]}]
SETTINGS = ["--set", "vary={history: [cold, warm]}", "--set", "generate.max_tokens=3"]


def settings_for(name):
    prompts = PROMPTS[:1] if name == "triton" else PROMPTS
    return [*SETTINGS, "--set", f"prompts={json.dumps(prompts)}"]


def summary(result):
    fields = ["text", "output_ids", "logprobs", "finish", "prompt_tokens", "cached_tokens"]
    return {
        "verdict": result["verdict"],
        "axes": [finding["axis"] for finding in result["findings"]],
        "server": [result["environment"][key] for key in ("api", "version", "model")],
        "outputs": [
            {field: request.get(field) for field in fields}
            for run in result["runs"]
            for request in run["requests"]
        ],
    }


@contextlib.contextmanager
def serving(answer):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status, reply = answer(
                self.path, self.rfile.read(int(self.headers["Content-Length"] or 0))
            )
            self.send_response(status)
            self.end_headers()
            self.wfile.write(reply.encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def lasting(body):
    """A salt is fresh by design."""
    request = json.loads(body) if body else None
    return request | {"cache_salt": "SALT"} if "cache_salt" in (request or {}) else request


def abridged(path, reply):
    """Without the counters and the launch arguments that we never read."""
    if path == "/metrics":
        return "".join(line for line in reply.splitlines(True) if "prefix_cache" in line)
    if path.endswith("server_info"):
        kept = re.compile("version|determin|dtype|quantization|tp_size|attention_backend")
        return json.dumps({k: v for k, v in json.loads(reply).items() if kept.search(k)})
    return reply


@contextlib.contextmanager
def recording(url, hidden):
    exchanges = []

    def forward(path, body):
        headers = {"Content-Type": "application/json"}
        try:
            reply = urllib.request.urlopen(
                urllib.request.Request(url + path, body or None, headers)
            )
        except urllib.error.HTTPError as refusal:
            reply = refusal
        text = abridged(path, reply.read().decode()).replace(hidden, "engines")
        exchanges.append(
            {"path": path, "body": lasting(body), "status": reply.status, "reply": text}
        )
        return reply.status, text

    with serving(forward) as own_url:
        yield own_url, exchanges


def replaying(exchanges):
    """A request that the real server never saw is refused. A page can be got again and again."""
    left = list(exchanges)

    def play(path, body):
        fitting = [e for e in left if (e["path"], e["body"]) == (path, lasting(body))]
        if not fitting:
            return 400, f"this was not recorded: {path} {body!r}"
        if body or len(fitting) > 1:
            left.remove(fitting[0])
        return fitting[0]["status"], fitting[0]["reply"]

    return serving(play)


def save(name, tape):
    """The first line is what detcheck made of the exchanges, which follow."""
    lines = [tape["expected"], *tape["exchanges"]]
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def load(name):
    expected, *exchanges = map(json.loads, (FOLDER / f"{name}.jsonl").read_text().splitlines())
    return expected, exchanges
