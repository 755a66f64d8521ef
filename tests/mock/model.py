"""A pretend model for the mock server and the mock command: bytes in, letters out."""

import zlib


def score(context, token, drift=0.0):
    return -(zlib.crc32(bytes(i % 256 for i in [*context, token])) % 1000 + 1) / 512 - drift


def choose(context):
    return ord("a") + zlib.crc32(bytes(i % 256 for i in context)) % 26


def generate(prompt, n_tokens, drift=0.0):
    """Ids and logprobs. A drift moves every logprob, and from 0.5 on the third token too."""
    ids, logprobs = [], []
    for i in range(n_tokens):
        context = prompt + ids
        ids.append(choose(context) + (drift >= 0.5 and i == 2))
        logprobs.append(score(context, ids[-1], drift))
    return ids, logprobs


def score_prompt(prompt, drift=0.0):
    return [None] + [score(prompt[:i], prompt[i], drift) for i in range(1, len(prompt))]
