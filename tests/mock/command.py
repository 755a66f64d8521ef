"""Usage: command.py IN OUT BATCH MODE. An engine that is a program."""

import json
import os
import struct
import sys
from itertools import chain

import model

requests_path, out, batch, mode = sys.argv[1:]
drift = 1e-3 * (int(batch) >= 3)


def write_trace(path, prompt, ids):
    """The format in ten lines. A drift changes `layers.1.out` from position 1 on."""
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
    header, data = {"__metadata__": {"detcheck_trace": "1"}}, b""
    for name, (dtype, shape, values) in tensors.items():
        packed = struct.pack(f"<{len(values)}{dtype[0].lower()}", *values)
        header[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [len(data), len(data + packed)],
        }
        data += packed
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(json.dumps(header))) + json.dumps(header).encode() + data)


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
        if mode == "traces":
            os.makedirs(out, exist_ok=True)
            write_trace(f"{out}/{request['id']}.safetensors", prompt, ids)

if mode == "fail":
    sys.exit("no such device")
if mode in ("lines", "short"):
    with open(out, "w") as file:
        file.writelines(
            json.dumps(answer) + "\n"
            for answer in reversed(answers[: -1 if mode == "short" else None])
        )
