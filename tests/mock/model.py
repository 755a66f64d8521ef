"""A pretend model for the mock server and the mock command: bytes in, letters out.

Its state is a running checksum. It has to be quick: Python's threads take turns, so all the time
that it takes makes a batching server look like a serial one.
"""

import zlib


def extend(state, token):
    return zlib.crc32(bytes([token % 256]), state)


def score(state, drift):
    """Of the latest token."""
    return -(state % 1000 + 1) / 512 - drift


def generate(prompt, n_tokens, drift=0.0):
    """Ids and logprobs. A drift moves every logprob, and from 0.5 on the third token too."""
    state, ids, logprobs = zlib.crc32(bytes(i % 256 for i in prompt)), [], []
    for i in range(n_tokens):
        ids.append(ord("a") + state % 26 + (drift >= 0.5 and i == 2))
        state = extend(state, ids[-1])
        logprobs.append(score(state, drift))
    return ids, logprobs


def score_prompt(prompt, drift=0.0):
    state = 0
    scores = [score(state := extend(state, token), drift) for token in prompt]
    return [None, *scores[1:]]
