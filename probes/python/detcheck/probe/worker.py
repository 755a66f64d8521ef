"""Answers the program's jobs: one line of JSON in, and one byte out once the result is written.

Started by the program, it imports what is slow to import and runs no op itself. Each job gets a
forked process that loads the model afresh, so no run sees what an earlier one did.
"""

import gc
import importlib
import json
import os
from collections.abc import Callable
from io import RawIOBase
from pathlib import Path
from typing import BinaryIO

from ..errors import describe
from . import loading
from .job import Json, Survey, explain_calls, prompt_ids, run_job
from .processes import in_children
from .ranks import on_ranks
from .scoring import score_rollouts
from .survey import survey


def serve(jobs: BinaryIO, replies: BinaryIO | RawIOBase, answer: Callable[[Json], Json]) -> None:
    for line in jobs:
        job = json.loads(line)
        try:
            outcome = answer(job)
        except Exception as error:
            outcome = {"error": describe(error)}
        Path(job["result"]).write_text(json.dumps(outcome))
        replies.write(b"\n")
        replies.flush()


def _look(job: Json) -> tuple[Survey, list[str]]:
    """Also the files of transformers that the model is made of, to be imported only once."""
    loaded = loading.load(job["torch"])
    files = {type(module).__module__ for module in loaded.model.modules()}
    shared = sorted(name for name in files if name.startswith("transformers.models."))
    return survey(loaded.model, prompt_ids(loaded, job["requests"][0])), shared


class Worker:
    def __init__(self) -> None:
        self.surveys: dict[str, Survey] = {}

    def survey(self, job: Json) -> Survey:
        model = json.dumps([job["torch"].get(key) for key in ("model", "load", "attention")])
        if model not in self.surveys:
            loading.import_ahead(job["torch"])
            self.surveys[model], shared = in_children(lambda _: _look(job))[0]
            for name in shared:
                importlib.import_module(name)
            gc.freeze()  # or a child's collections would copy every page
        return self.surveys[model]

    def answer(self, job: Json) -> Json:
        if "calls" in job:
            return in_children(lambda _: explain_calls(job))[0]
        if "rollouts" in job:
            loading.import_ahead(job["torch"])
            return in_children(lambda _: score_rollouts(job))[0]
        if "trace" in job:
            from ..steering import judge_trace

            loading.import_ahead(job["torch"])
            return in_children(lambda _: judge_trace(job))[0]
        taps = self.survey(job)
        return on_ranks(lambda own: run_job(loading.load_for(own), taps, own), job)


def main() -> None:
    jobs, replies = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(2, 1)  # what the model prints goes to the log
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    serve(jobs, replies, Worker().answer)
