"""Usage: command.py IN OUT BATCH MODE. An engine that is a program."""

import json
import os
import sys
from itertools import chain

import model
import traces

requests_path, out, batch, mode = sys.argv[1:]
drift = 1e-3 * (int(batch) >= 3)


def write_trace(path, prompt, ids):
    """A drift changes `layers.1.out` from position 1 on."""
    tokens = prompt + ids[:-1]
    rows = [[p + 1.0, t + drift * (p > 0)] for p, t in enumerate(tokens)]
    logits = [[(i == chosen) * (1 + drift) for i in range(128)] for chosen in ids]
    tensors = {
        "tokens": ("I32", [len(tokens)], tokens),
        "layers.0.out": ("F32", [len(tokens), 1], tokens),
        "layers.1.out": ("F32", [len(tokens), 2], list(chain(*rows))),
        "logits": ("F32", [len(ids), 128], list(chain(*logits))),
        "logits.positions": ("I32", [len(ids)], range(len(prompt) - 1, len(tokens))),
    }
    traces.save(path, tensors)


def write_own_taps(path, prompt, ids):
    """No logits, and names that sort otherwise as text than as numbers or as standard taps."""
    tokens = prompt + ids[:-1]
    names = ["blocks.2", "blocks.10", "logprob", "next_token", "finish", "layers.0.out", "aux"]
    tensors = {
        name: ("F32", [len(tokens), 1], [t + i + drift for t in tokens])
        for i, name in enumerate(names)
    }
    traces.save(path, {"tokens": ("I32", [len(tokens)], tokens)} | tensors)


answers = []
with open(requests_path) as file:
    for request in map(json.loads, file):
        prompt = request.get("ids") or list(request["prompt"].encode())
        ids, logprobs = model.generate(prompt, request["max_tokens"], drift)
        answers.append(
            {
                "id": request["id"],
                "output_ids": ids,
                "logprobs": logprobs,
                "batch": int(batch),
                "prompt_ids": prompt,
            }
        )
        if request.get("prompt_logprobs"):
            answers[-1]["prompt_logprobs"] = model.score_prompt(prompt, 1e-3 * (len(prompt) > 37))
        if mode in ("traces", "own-taps"):
            os.makedirs(out, exist_ok=True)
            write = write_trace if mode == "traces" else write_own_taps
            write(f"{out}/{request['id']}.safetensors", prompt, ids)

if mode == "fail":
    sys.exit("no such device")
if mode in ("lines", "short"):
    with open(out, "w") as file:
        file.writelines(
            json.dumps(answer) + "\n"
            for answer in reversed(answers[: -1 if mode == "short" else None])
        )
