"""Scores rollouts as a trainer does: each in one prefill, with its softmax in fp32."""

import inspect
from typing import Any

import torch

from ..errors import TraceError
from . import loading
from .driver import logits_in
from .job import Json, prompt_ids
from .stream import DTYPES, bytes_of
from .widening import dtype_of

ROWS_AT_ONCE = 256  # of logits in fp32


def _logits(model: Any, prompt: list[int], response: list[int]) -> torch.Tensor:
    ids = torch.tensor([prompt + response[:-1]], device=model.device)
    keeps = "logits_to_keep" in inspect.signature(model.forward).parameters
    options = {"logits_to_keep": len(response)} if keeps else {}
    return logits_in(model(ids, use_cache=False, **options))[0, -len(response) :]


def _spell(folder: str, tokens: list[list[list[int]]]) -> Json:
    tokenizer = loading.Loaded(torch.nn.Module(), source=folder).find_tokenizer()
    if tokenizer is None:
        raise TraceError("the model has no tokenizer")
    texts = [[tokenizer.decode([id for id in ids if id >= 0]) for ids in t] for t in tokens]
    return {"texts": texts}


def score_rollouts(job: Json) -> Json:
    """Writes a row of fp32 for each token: its logprob under `score`, all logits under `logits`."""
    [(task, rollouts)] = job["rollouts"].items()
    if task == "spell":
        return _spell(job["torch"]["model"], rollouts)
    loaded, width = loading.load(job["torch"]), 1
    with open(job["recording"], "wb") as file, torch.no_grad():
        for prompt, response in rollouts:
            prompt_ids(loaded, {"ids": prompt + response})  # checks them against the vocabulary
            logits = _logits(loaded.model, prompt, response)
            ids = torch.tensor(response, device=logits.device)[:, None]
            for rows, own in zip(logits.split(ROWS_AT_ONCE), ids.split(ROWS_AT_ONCE), strict=True):
                rows = rows.float()
                rows = rows.log_softmax(-1).gather(1, own) if task == "score" else rows
                file.write(bytes_of(rows))
                width = rows.shape[1]
    return {"width": width, "dtype": DTYPES.get(dtype_of(loaded.model))}
