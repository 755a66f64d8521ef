"""A server on loopback that speaks each api, and drifts or misbehaves as it is told."""

import argparse
import contextlib
import json
import os
import random
import select
import subprocess
import sys
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import dialects
import model
from tamper import tamper

parser = argparse.ArgumentParser()
parser.add_argument("port", type=int)
parser.add_argument("--api", default="openai")
parser.add_argument("--slots", "--parallel", type=int, default=64)
parser.add_argument("--seconds", type=float, default=0, help="that each request takes")
parser.add_argument("--token-seconds", type=float, default=0)
parser.add_argument("--latency", type=float, default=0, help="of a gateway before it")
parser.add_argument("--jitter", type=float, default=0)
parser.add_argument(
    "--slow-starts", type=int, default=0, help="requests that take five times as long"
)
parser.add_argument("--client", type=int, help="a pid, whose waves are then batched whole")
parser.add_argument("--drift", type=float, default=1e-3)
parser.add_argument("--batch-drifts-from", type=int, default=sys.maxsize)
parser.add_argument("--length-drifts-from", type=int, default=sys.maxsize)
parser.add_argument("--position-drifts-from", type=int, help="but only in a prefill")
parser.add_argument("--cache-drifts", action="store_true")
parser.add_argument("--cache-full", action="store_true", help="of every prompt, from the start")
parser.add_argument("--keeps-slot", action="store_true", help="the KV of its latest prompt")
parser.add_argument("--replicas", type=int, default=1, help="taken in turn; all but one drift")
parser.add_argument("--no-cache-prompt", action="store_true")
parser.add_argument("--ubatch-size", help="ends all drift, but for the prompt 'Count to twenty'")
parser.add_argument("--flash-attn")
parser.add_argument("--no-chat", action="store_true")
parser.add_argument("--deterministic", action="store_true", help="which it only claims")
parser.add_argument("--weights", default="q8")
parser.add_argument("--tamper")
parser.add_argument("--ready", help="a file to make once it listens")
parser.add_argument("--log", help="a file for each request and reply")
parser.add_argument("--restart-drifts", action="store_true")
parser.add_argument("--version", default="1.0", help="any other drifts")
parser.add_argument("--misbehave")
parser.add_argument("--api-key")
parser.add_argument("--hf-token")
args = parser.parse_args()

slots = threading.Semaphore(args.slots)
active, cache, replies, n_posts = [], set(), {}, 0
counters = {"queries": 0, "hits": 0}
slot = {"prompt": [], "drifts": False}
own = threading.local()
door, arriving = threading.Lock(), set()  # connections that are accepted, and not yet served


def is_wave_arriving():
    """A client sleeps only when it has opened all of a wave's connections."""
    with open(f"/proc/{args.client}/stat") as stat:
        is_asleep = stat.read().rpartition(")")[2].split()[0] == "S"
    with door:
        return not is_asleep or bool(arriving or select.select([server], [], [], 0)[0])


def serve(seconds):
    """Returns the most requests that were in it at once, meanwhile."""
    time.sleep(args.latency + random.uniform(0, args.jitter))
    own.held.enter_context(slots)  # until the reply is sent, or a stall could bunch two replies
    mine = [0]
    active.append(mine)
    for peak in list(active):
        peak[0] = max(peak[0], len(active))
    arriving.discard(own.connection)
    while args.client and mine[0] < args.slots and is_wave_arriving():
        time.sleep(0.005)
    time.sleep(seconds * (5 if own.number <= args.slow_starts else 1))
    active[:] = [peak for peak in active if peak is not mine]
    return mine[0]


def run(prompt, n_tokens, salt=None, uses_cache=None):
    if prompt is None:
        cache.clear()
        slot["prompt"] = []
        return {}
    if not isinstance(prompt[0], int):
        prompt = list((prompt if isinstance(prompt, str) else prompt[-1]["content"]).encode())
    own.n_active = serve(args.seconds + n_tokens * args.token_seconds)
    uses_cache = not args.no_cache_prompt if uses_cache is None else uses_cache
    is_cached = args.cache_full or (uses_cache and (salt, *prompt) in cache)
    cache.add((salt, *prompt))
    counters["queries"] += len(prompt)
    counters["hits"] += is_cached * len(prompt)
    drifts = own.n_active >= args.batch_drifts_from or len(prompt) >= args.length_drifts_from
    drifts |= (is_cached and args.cache_drifts) or args.version != "1.0" or args.weights != "q8"
    drifts |= own.number % args.replicas > 0
    if args.keeps_slot and slot["prompt"][: len(prompt) - 1] == prompt[:-1]:
        drifts = slot["drifts"]
    slot.update(prompt=prompt, drifts=drifts)
    drifts &= not args.ubatch_size or prompt == list(b"Count to twenty")
    drift = args.drift * drifts + args.restart_drifts * os.getpid() * 1e-9
    n_tokens = 0 if prompt == list(b"Bye") else n_tokens
    ids, logprobs = model.generate(prompt, n_tokens, drift)
    if args.misbehave == "nan":
        logprobs = ["nan"] * n_tokens
    if args.misbehave == "floor":
        logprobs[1:2] = [-9999.0] * (n_tokens > 1)
    scores = model.score_prompt(prompt, drift)
    for position in range(args.position_drifts_from or len(prompt), len(prompt)):
        scores[position] -= args.drift
    return dialects.Output(prompt, ids, logprobs, scores, is_cached * len(prompt))


def answer(path, body):
    key = json.dumps(body)
    if args.misbehave == "replay" and key in replies:
        return replies[key]
    dialects.demand(not (args.no_chat and "messages" in body), "this model has no chat template")
    reply = replies[key] = dialects.ROUTES[args.api][path](body, run)
    if "choices" in reply:
        reply["id"] = "1" if args.misbehave == "one-id" else uuid.uuid4().hex
    if args.replicas > 1:
        reply["system_fingerprint"] = str(own.number % args.replicas)
    if args.tamper and body["max_tokens"] > 1:
        tamper(reply, args.tamper, own.n_active > 1)
    if args.log:
        with open(args.log, "a") as log:
            log.write(json.dumps({"path": path, "body": body, "reply": reply}) + "\n")
    return reply


def is_crowded():
    time.sleep(args.seconds / 2)
    return bool(active)


class Handler(BaseHTTPRequestHandler):
    def reply(self, status, content, length=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", length or len(body))
        self.end_headers()
        self.wfile.write(body)

    def is_refused(self):
        if args.api_key and self.headers["Authorization"] != f"Bearer {args.api_key}":
            self.reply(401, {"error": "wrong key"})
            return True
        return False

    def do_GET(self):
        page = dialects.describe(args, counters).get(self.path)
        if not self.is_refused():
            self.reply(503 if args.misbehave == "loading" else 200 if page else 404, page or {})

    def do_POST(self):
        global n_posts
        own.number = n_posts = n_posts + 1
        own.connection = self.connection
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.is_refused():
            return
        if args.misbehave == "hang":
            print("hanging with the key", args.api_key, flush=True)
            time.sleep(600)
        elif args.misbehave == "turn-away" and body.get("prompt") == "Hello there" and is_crowded():
            self.reply(429, {"error": "overloaded"})
        elif args.misbehave == "die":
            self.reply(200, b'{"choices": [', length=999)
            print("out of memory", flush=True)
            os._exit(3)
        elif args.misbehave == "busy" or (args.misbehave == "busy-once" and n_posts == 2):
            self.reply(429, {"error": "overloaded"})
        elif args.misbehave == "html":
            self.reply(200, b"<html>\x1b[2J<h1>Sign in</h1></html>")
        elif args.misbehave == "huge":
            self.reply(200, b" " * (3 << 20))
        elif args.misbehave == "strange":
            self.reply(200, {"choices": [{"text": 5}]})
        elif args.misbehave == "tell":
            print("got", self.headers["Authorization"], flush=True)
            self.reply(500, {"error": self.headers["Authorization"]})
        else:
            try:
                with contextlib.ExitStack() as own.held:
                    self.reply(200, answer(self.path, body))
            except (dialects.Refused, KeyError) as error:
                self.reply(422, {"error": repr(error)})

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def get_request(self):
        with door:
            connection, address = super().get_request()
            arriving.add(connection)
        return connection, address

    def close_request(self, connection):
        arriving.discard(connection)
        super().close_request(connection)


server = Server(("127.0.0.1", args.port), Handler)
if args.ready:
    open(args.ready, "w").close()
else:
    # Like a real server, it has a worker process, which must not outlive the check either.
    worker = subprocess.Popen(["sleep", "600"])
    with open("pids", "a") as file:
        print(os.getpid(), worker.pid, file=file)
server.serve_forever()
