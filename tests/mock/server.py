"""A server on loopback that speaks each api, and drifts or misbehaves as it is told."""

import argparse
import json
import os
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import dialects
import model

parser = argparse.ArgumentParser()
parser.add_argument("port", type=int)
parser.add_argument("--api", default="openai")
parser.add_argument("--slots", type=int, default=64)
parser.add_argument("--seconds", type=float, default=0, help="that each request takes")
parser.add_argument("--drift", type=float, default=1e-3)
parser.add_argument("--batch-drifts-from", type=int, default=1000)
parser.add_argument("--length-drifts-from", type=int, default=1000)
parser.add_argument("--cache-drifts", action="store_true")
parser.add_argument("--restart-drifts", action="store_true")
parser.add_argument("--version", default="1.0", help="any other drifts")
parser.add_argument("--misbehave")
parser.add_argument("--api-key")
args = parser.parse_args()

slots = threading.Semaphore(args.slots)
active, cache, n_posts = [], set(), 0


def run(prompt, n_tokens, salt=None, uses_cache=True):
    if prompt is None:
        cache.clear()
        return {}
    if not isinstance(prompt[0], int):
        prompt = list((prompt if isinstance(prompt, str) else prompt[-1]["content"]).encode())
    with slots:
        active.append(prompt)
        time.sleep(args.seconds / 2)
        n_active = len(active)
        time.sleep(args.seconds / 2)
        active.remove(prompt)
    is_cached = uses_cache and (salt, *prompt) in cache
    cache.add((salt, *prompt))
    drifts = n_active >= args.batch_drifts_from or len(prompt) >= args.length_drifts_from
    drifts |= (is_cached and args.cache_drifts) or args.version != "1.0"
    drift = args.drift * drifts + args.restart_drifts * os.getpid() * 1e-9
    n_tokens = 0 if prompt == list(b"Bye") else n_tokens
    ids, logprobs = model.generate(prompt, n_tokens, drift)
    if args.misbehave == "nan":
        logprobs = ["nan"] * n_tokens
    if args.misbehave == "floor":
        logprobs[1:2] = [-9999.0] * (n_tokens > 1)
    return dialects.Output(
        prompt, ids, logprobs, model.score_prompt(prompt, drift), is_cached * len(prompt)
    )


class Handler(BaseHTTPRequestHandler):
    def reply(self, status, content, length=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", length or len(body))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.reply(503 if args.misbehave == "loading" else 200, {"version": args.version})

    def do_POST(self):
        global n_posts
        n_posts += 1
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if args.misbehave == "hang":
            print("hanging", flush=True)
            time.sleep(600)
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
                self.reply(200, dialects.ROUTES[args.api][self.path](body, run))
            except (dialects.Refused, KeyError) as error:
                self.reply(422, {"error": repr(error)})

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256


# Like a real server, it has a worker process, which must not outlive the check either.
worker = subprocess.Popen(["sleep", "600"])
with open("pids", "a") as file:
    print(os.getpid(), worker.pid, file=file)
Server(("127.0.0.1", args.port), Handler).serve_forever()
