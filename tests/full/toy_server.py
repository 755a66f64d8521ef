"""Usage: toy_server.py PORT [FLAG]... Serves toy_engine.py in vLLM's dialect, with an adapter of
its own for the probe. `GET /plant/BUG,...` replaces its bugs, once it is idle."""

import json
import os
import queue
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import entry_points
from pathlib import Path
from types import SimpleNamespace

import torch
import toy_engine as toy

sys.path.append(str(Path(__file__).resolve().parents[1] / "mock"))
import dialects

FLAGS = sys.argv[2:]
HAS_GRAPHS = "--graphs" in FLAGS and not {"--enforce-eager", "-cc.cudagraph_mode=NONE"} & {*FLAGS}
IS_COMPILED = "--compiled" in FLAGS and "--enforce-eager" not in FLAGS
if "--only-graphs-split" in FLAGS or "--only-compiled-splits" in FLAGS:
    splits = HAS_GRAPHS if "--only-graphs-split" in FLAGS else IS_COMPILED
    toy.Down.splits = staticmethod(lambda n_rows: splits and n_rows > 1)

torch.set_num_threads(1)
model, scheduler, arrivals = toy.Model(), toy.Scheduler("--preempts" in FLAGS), queue.Queue()
if "--half" in FLAGS:
    model.half().layers[0].mlp.down_proj.weight.data *= 1 + 2**-9  # as if from more digits
if "--tuned" in FLAGS:
    model.layers[1].mlp.down_proj.weight.data *= 2


def attach_probe():
    from detcheck_probe.patching import wrapping
    from detcheck_probe.served.engine import Engine, Heads, Ranks
    from detcheck_probe.served.probe import Probe

    def route_attention(attend):
        def call(forward, q, k, v, step):
            heads = Heads(forward.__self__, toy.HEAD, toy.HEAD**-0.5, None, None)
            return attend(heads, (q, k, v), lambda *qkv: forward(*qkv, step))

        return [wrapping(layer.self_attn.attn, "forward", call) for layer in model.layers]

    ranks = Ranks(SimpleNamespace(world_size=1, rank_in_group=0))
    is_eager = not (HAS_GRAPHS or IS_COMPILED)
    engine = Engine(
        "toy 1", model, model.norm.weight.dtype, ranks, is_eager, toy.Attention, route_attention
    )
    return Probe(engine, Path(os.environ["DETCHECK_PROBE"]))


def spans_of(step):
    from detcheck_probe.served.engine import Span

    return [
        Span(r, first, n, lambda a, b, r=r: r.tokens[a:b], first + n == len(r.tokens))
        for r, first, n in step.spans
    ]


def forward(step, ids, positions):
    """The logits of every row."""
    if not probe or "unhooked" in toy.BUGS:
        return model.compute_logits(model(ids, positions, step))
    probe.begin_step(lambda: spans_of(step), len(ids))
    logits = probe.run(model.compute_logits, probe.run(model.forward, ids, positions, step))
    probe.see_logits(logits[torch.tensor([n for *_, n in step.spans]).cumsum(0) - 1])
    return logits


@torch.inference_mode()
def take_step():
    step = scheduler.next_step()
    rows = [(r, p) for r, first, n in step.spans for p in range(first, first + n)]
    ids, positions = torch.tensor([(r.tokens[p], p) for r, p in rows]).T
    scores = forward(step, ids, positions).float().log_softmax(-1)
    chosen = []
    for (request, first, n), own in zip(
        step.spans, scores.split([n for *_, n in step.spans]), strict=True
    ):
        for row, token in zip(own, request.tokens[first + 1 : request.n_prompt], strict=False):
            request.prompt_logprobs.append(float(row[token]))
        chosen.append(int(own[-1].argsort(stable=True)[-1 - step.strikes("wrong_token", 1)]))
        if first + n == len(request.tokens):
            request.tokens.append(chosen[-1])
            request.logprobs.append(float(own[-1, chosen[-1]]) - step.strikes("wrong_logprob", 1))
    if probe and "unhooked" not in toy.BUGS:
        probe.end_step(lambda: torch.tensor(chosen))
    for request in [r for r in scheduler.running if len(r.logprobs) == r.max_tokens]:
        scheduler.running.remove(request)
        request.done.set()


def run(prompt, n_tokens, salt, _):
    if not isinstance(prompt[0], int):
        text = prompt if isinstance(prompt, str) else prompt[-1]["content"]
        prompt = [byte % toy.VOCABULARY for byte in text.encode()]
    r = toy.Request([*prompt], len(prompt), n_tokens, salt)
    r.done = threading.Event()
    arrivals.put(r)
    r.done.wait()
    scores = r.prompt_logprobs[: len(prompt)]
    return dialects.Output(prompt, r.tokens[len(prompt) :], r.logprobs, scores, r.n_cached)


class Handler(BaseHTTPRequestHandler):
    def reply(self, content):
        body = json.dumps(content).encode()
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        if self.path.startswith("/plant/"):
            run([1], 1, "", None)
            while scheduler.running:
                time.sleep(0.002)
            toy.BUGS.clear()
            toy.BUGS.update(self.path.removeprefix("/plant/").split(","))
        self.reply({"data": [{"id": "toy", "owned_by": "vllm"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.reply(dialects.vllm(body, run))

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64


probe = None
if "--not-as-expected" in FLAGS:
    for plugin in entry_points(group="vllm.general_plugins"):
        plugin.load()()
elif "DETCHECK_PROBE" in os.environ:
    probe = attach_probe()
threading.Thread(target=Server(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever).start()
while True:
    if not scheduler.running:
        scheduler.admit(arrivals.get())
        time.sleep(0.01)
    while not arrivals.empty():
        scheduler.admit(arrivals.get())
    take_step()
