#!/usr/bin/env python3
"""Shows that a server gives different replies to equal requests. It needs only Python.

Usage: python3 THIS_FILE [URL]

It sends the requests at the end of this file in two ways, and compares the replies to each prompt.
Timing decides which requests share a batch, so it tries a few times. It exits with 1 once replies
differ, with 0 if they never did, and with 2 if the server could not be asked.
"""

import json
import os
import sys
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Any

TRIES = 5


def follow(value: Any, steps: list[str]) -> Any:
    """A step is a key, an index, or * for every element."""
    if not steps or value is None:
        return value
    if steps[0] == "*":
        found = [follow(element, steps[1:]) for element in value]
        return found if any(element is not None for element in found) else None
    if isinstance(value, list):
        return follow(value[int(steps[0])], steps[1:]) if value else None
    return follow(value.get(steps[0]), steps[1:])


def pick(reply: Any, paths: Any) -> Any:
    found = [follow(reply, path.split(".")) for path in (paths if type(paths) is list else [paths])]
    return next((value for value in found if value is not None), None)


def first_difference(a: Any, b: Any, place: str = "") -> str:
    """Tool calls get a new id each time, so those are left out."""
    if isinstance(a, dict) and isinstance(b, dict):
        keys = [key for key in {**a, **b} if key != "id" or "tool_calls" not in place]
        pairs = [(a.get(key), b.get(key), f"{place}.{key}") for key in keys]
    elif isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        pairs = [(a[i], b[i], f"{place}[{i}]") for i in range(len(a))]
    else:
        are_close = type(a) is type(b) is float and abs(a - b) <= CASE["tolerance"]
        return "" if a == b or are_close else f"{place[1:]} is {a!r}, and then {b!r}"
    return next(filter(None, (first_difference(*pair) for pair in pairs)), "")


def send(url: str, request: Any, shared_salt: str) -> Any:
    """Requests share the server's prefix cache only if they have the same salt."""
    body = dict(request["body"])
    if body.get("cache_salt") in ("SHARED", "OWN"):
        body["cache_salt"] = shared_salt if body["cache_salt"] == "SHARED" else uuid.uuid4().hex
    headers = {"Content-Type": "application/json"}
    if "key_env" in CASE:
        headers["Authorization"] = "Bearer " + os.environ.get(CASE["key_env"], "")
    message = urllib.request.Request(url + request["path"], json.dumps(body).encode(), headers)
    with urllib.request.urlopen(message, timeout=300) as reply:
        return json.load(reply) if "prompt" in request else None


def play(url: str, side: Any) -> dict[int, Any]:
    """What is compared of the reply to each prompt. The requests of a wave leave together."""
    seen, salt = {}, uuid.uuid4().hex
    for wave in side["waves"]:
        with ThreadPoolExecutor(len(wave)) as pool:
            replies = [pool.submit(send, url, request, salt) for request in wave]
        for i, request in enumerate(wave):
            reply = replies[i].result()
            if "prompt" in request:
                paths = CASE["compared"][request["path"]]
                seen[request["prompt"]] = {name: pick(reply, paths[name]) for name in paths}
    return seen


def main() -> int:
    url = (sys.argv[1] if len(sys.argv) > 1 else CASE["url"]).rstrip("/").removesuffix("/v1")
    first, second = CASE["sides"]
    try:
        before = play(url, first)
        for _ in range(TRIES):
            play(url, CASE.get("between", {"waves": []}))
            after = play(url, second)
            found = {i: first_difference(before[i], after[i]) for i in sorted(before)}
            for i in filter(found.get, found):
                print(f"prompt {i}, in {first['name']} and then {second['name']}: {found[i]}")
            if any(found.values()):
                return 1
    except (OSError, ValueError) as error:
        print(f"{url}: {error}", file=sys.stderr)
        if "started_by" in CASE:
            print("Start the server, and give its URL:", CASE["started_by"], file=sys.stderr)
        return 2
    print(f"no reply differed in {TRIES} tries")
    return 0


# fmt: off
CASE = json.loads(r'''{"filled in": true}''')
# fmt: on

if __name__ == "__main__":
    sys.exit(main())
